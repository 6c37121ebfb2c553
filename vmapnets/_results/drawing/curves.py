"""Loss by epoch: a grey crowd, and the leaders in colour."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from vmapnets._arrays import EPOCHS, MEMBERS, Floats, Ints, N
from vmapnets._members.record import Record, Roster
from vmapnets._members.vectors import Vectors
from vmapnets._results import tables, views
from vmapnets._results.drawing import scales
from vmapnets._results.standings import Standings
from vmapnets._settings import checks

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
        # At random, since a stride could fall in step with an axis of the grid.
        crowd = np.sort(np.random.default_rng(0).choice(crowd, _MOST_LINES, replace=False))
    leaders = _leaders(record, curves)

    ax = scales.axes(ax)
    _draw_crowd(ax, curves.take(crowd))
    _draw_leaders(ax, record, leaders, curves.take(leaders))
    _fit_limits(ax, curves.take(np.union1d(crowd, leaders)))
    ax.set(xlabel="epoch", ylabel=loss)
    return ax


def _leaders(record: Record, curves: Vectors) -> Ints[MEMBERS]:
    """The longest run of each of the best configurations: a mean would jump as members stop."""
    standings, epochs = Standings.of(record, None, warn=False), curves.lengths
    ranked = np.argsort(standings.place, kind="stable")
    ranked = ranked[np.bincount(standings.entry, epochs)[ranked] > 0]
    return np.array([(epochs * (standings.entry == e)).argmax() for e in ranked[:_MOST_LEADERS]])


def _points(curve: Floats[EPOCHS]) -> Floats[EPOCHS, N]:
    return np.column_stack([np.arange(1, len(curve) + 1), curve])


def _draw_crowd(ax: Axes, curves: Vectors) -> None:
    alpha = float(np.clip(2.5 / np.sqrt(len(curves)), 0.05, 0.6))
    lines = [_points(curve) for curve in curves]
    ax.add_collection(LineCollection(lines, colors="0.45", linewidths=0.6, alpha=alpha))


def _draw_leaders(ax: Axes, record: Record, leaders: Ints[MEMBERS], curves: Vectors) -> None:
    lines, kept_epochs = [], record.state.progress["kept_epoch"][leaders].tolist()
    for place, (curve, kept) in enumerate(zip(curves, kept_epochs, strict=True)):
        lines += ax.plot(
            *_points(curve).T,
            linewidth=1.6,
            marker="o",
            markevery=[kept - 1] if 0 < kept <= len(curve) else [],
            markeredgecolor="white",
            zorder=2.5 - place / 100,  # the best on top
        )
    names = _describe(record.roster, leaders)
    legend = ax.legend(
        lines, names, title="Best configurations", fontsize="small", loc="upper right"
    )
    for line, text in zip(lines, legend.get_texts(), strict=True):
        line.set_label(text.get_text())
        text.set_parse_math(False)


def _describe(roster: Roster, leaders: Ints[MEMBERS]) -> list[str]:
    """Each leader by its problem and a few settings, preferring those in which leaders differ."""
    chosen = roster.take(leaders)
    fields = tables.field_columns(chosen)
    names = list(dict.fromkeys(views.varied_fields(chosen) + views.varied_fields(roster)))
    names = names[:_MOST_NAMED_FIELDS] or ["hidden"]
    columns = tables.problem_columns(chosen) | {n: fields[n] for n in fields if n in names}
    parts = [[f"{name}={text}" for text in scales.labels(list(v))] for name, v in columns.items()]
    return [", ".join(row) for row in zip(*parts, strict=True)]


def _fit_limits(ax: Axes, curves: Vectors) -> None:
    ax.set_xlim(1, max(2, curves.lengths.max()) * 1.02)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    values, starts = curves.flat().astype(float), np.array([c[0] for c in curves])
    if not np.isfinite(starts).any():
        return
    values, starts = values[np.isfinite(values)], starts[np.isfinite(starts)]
    low, high = values.min(), scales.ceiling(values, float(np.median(starts)))
    if 0 < 5 * low < high:
        margin = (high / low) ** 0.05
        ax.set(yscale="log", ylim=(low / margin, high * margin))
        locator, formatter = scales.logarithmic_ticks(low, high)
        ax.yaxis.set(major_locator=locator, major_formatter=formatter, minor_formatter="")
    elif low < high:
        margin = 0.05 * (high - low)
        ax.set_ylim(low - margin, high + margin)
