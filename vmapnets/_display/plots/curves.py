"""Draws the loss by epoch: the crowd of all members in grey, and the leaders in colour."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from vmapnets._display import tables, views
from vmapnets._display.plots import shared
from vmapnets._model.roster import Roster
from vmapnets._model.vectors import Vectors
from vmapnets._scoring.ranking import Leaderboard
from vmapnets._state.record import Record
from vmapnets._util import checks
from vmapnets._util.arrays import EPOCHS, MEMBERS, Floats, Ints, N
from vmapnets._util.grouping import combinations, offsets

_MOST_LEADERS, _MOST_LINES, _MOST_NAMED_FIELDS = 5, 2000, 4


def draw(record: Record, ax: Axes | None, loss: str | None) -> Axes:
    state = record.state
    histories = {"train_loss": state.train_losses, "val_loss": state.val_losses}
    if loss is None:
        loss = "val_loss" if state.val_losses.lengths.any() else "train_loss"
    curves = histories[checks.choice("loss", loss, histories)]
    crowd = np.flatnonzero(curves.lengths)
    if not len(crowd):
        raise ValueError(f"No member of this study has a {loss} to draw.")
    if len(crowd) > _MOST_LINES:
        # The sample is random, since a stride could fall in step with an axis of the grid.
        crowd = np.sort(np.random.default_rng(0).choice(crowd, _MOST_LINES, replace=False))
    leaders, title = _leaders(record, curves)

    ax = shared.axes(ax)
    _draw_crowd(ax, curves.take(crowd))
    medians = Vectors.of(_median(curves.take(members)) for members in leaders)
    _draw_leaders(ax, record, leaders, medians, title)
    _fit_limits(ax, Vectors.joined([curves.take(crowd), medians]), medians)
    ax.set(xlabel="epoch", ylabel=loss)
    return ax


def _leaders(record: Record, curves: Vectors) -> tuple[list[Ints[MEMBERS]], str]:
    """Return the members of each leading configuration that have a curve, and a title."""
    leaderboard, epochs = Leaderboard.of(record, None, warn=False), curves.lengths
    ranked = np.argsort(leaderboard.place, kind="stable")
    ranked = ranked[np.bincount(leaderboard.entry, epochs)[ranked] > 0]
    problem = record.roster.problem[leaderboard.first[ranked]]
    title = "Best configurations"
    if np.ptp(problem) > 0:  # Keys and targets do not compete, so show the winners of a few.
        winners = ranked[combinations(problem)[0]]
        drawn = np.flatnonzero(epochs)
        lowest = np.full(len(leaderboard.first), np.inf)
        each = np.fmin.reduceat(curves.flat(), offsets(epochs)[drawn])
        np.fmin.at(lowest, leaderboard.entry[drawn], each)
        count = min(_MOST_LEADERS, len(winners))
        steps = np.linspace(0, len(winners) - 1, count).round().astype(int)
        ranked = winners[np.argsort(lowest[winners], kind="stable")][steps]
        title = f"The best for each {' and '.join(tables.problem_columns(record.roster))}"
        if count < len(winners):
            title += f": {count} of {len(winners):,},\nfrom the lowest loss to the highest"
    shown = ranked[:_MOST_LEADERS]
    return [np.flatnonzero(epochs * (leaderboard.entry == entry)) for entry in shown], title


def _median(curves: Vectors) -> Floats[EPOCHS]:
    """Return the median at each epoch that at least half of the members have reached."""
    epochs = np.sort(curves.lengths)[len(curves) // 2]
    losses = np.ma.masked_invalid(curves.padded(curves.lengths.max(), np.nan)[:, :epochs])
    return np.ma.median(losses, axis=0).filled(np.nan)


def _points(curve: Floats[EPOCHS]) -> Floats[EPOCHS, N]:
    return np.column_stack([np.arange(1, len(curve) + 1), curve])


def _draw_crowd(ax: Axes, curves: Vectors) -> None:
    alpha = float(np.clip(2.5 / np.sqrt(len(curves)), 0.05, 0.6))
    lines = [_points(curve) for curve in curves]
    ax.add_collection(LineCollection(lines, colors="0.45", linewidths=0.6, alpha=alpha))


def _draw_leaders(
    ax: Axes, record: Record, leaders: list[Ints[MEMBERS]], curves: Vectors, title: str
) -> None:
    """Draw the leaders' curves, with the best on top and a dot at the median kept epoch."""
    lines, by_member = [], record.state.progress["kept_epoch"]
    kept_epochs = [int(np.median(by_member[members])) for members in leaders]
    plot = partial(ax.plot, linewidth=1.6, marker="o", markeredgecolor="white")
    for rank, (curve, kept) in enumerate(zip(curves, kept_epochs, strict=True)):
        dot = [kept - 1] if 0 < kept <= len(curve) else []
        lines += plot(*_points(curve).T, markevery=dot, zorder=2.5 - rank / 100)
    names = _describe(record.roster, np.array([members[0] for members in leaders]))
    legend = ax.legend(
        lines, names, title=title, fontsize="small", title_fontsize="small", loc="upper right"
    )
    for line, text in zip(lines, legend.get_texts(), strict=True):
        line.set_label(text.get_text())
        text.set_parse_math(False)


def _describe(roster: Roster, leaders: Ints[MEMBERS]) -> list[str]:
    """Label each leader by key, target and a few fields, preferably ones where leaders differ."""
    chosen = roster.take(leaders)
    fields = tables.field_columns(chosen)
    names = list(dict.fromkeys(views.varied_fields(chosen) + views.varied_fields(roster)))
    names = names[:_MOST_NAMED_FIELDS] or views.shape_fields(roster)
    columns = tables.problem_columns(chosen) | {n: fields[n] for n in fields if n in names}
    parts = [[f"{name}={text}" for text in shared.labels(list(v))] for name, v in columns.items()]
    return [", ".join(row) for row in zip(*parts, strict=True)]


def _fit_limits(ax: Axes, curves: Vectors, leaders: Vectors) -> None:
    """Set the limits of the axes. They cut off the curves that blow up, but never a leader's."""
    ax.set_xlim(1, max(2, curves.lengths.max()) * 1.02)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    values, starts = curves.flat().astype(float), np.array([c[0] for c in curves])
    if not np.isfinite(starts).any():
        return
    values, starts = values[np.isfinite(values)], starts[np.isfinite(starts)]
    labelled = leaders.flat()
    high = labelled.max(initial=-np.inf, where=np.isfinite(labelled))
    high = max(high, shared.ceiling(values, float(np.median(starts))))
    shared.fit_height(ax, values[values <= high])
