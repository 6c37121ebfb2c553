"""The score against each field that varies, with a dot for each configuration."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from vmapnets._display import tables, views
from vmapnets._display.figures import shared
from vmapnets._scoring.ranking import has_failed, higher_is_better
from vmapnets._state.record import Record
from vmapnets._util.arrays import ENTRIES, Floats, Ints, Mask, N, Values
from vmapnets._util.grouping import combinations, group_means, groups

_ACROSS, _PANEL_INCHES = 4, 2.9
_MOST_PLACES = 12  # numbers that are each given a place and a label; more lie on a scale
_JITTER, _TREND_POINTS = 0.2, 6
_CHARACTERS_ACROSS = 24


class _Dots(NamedTuple):
    score: Floats[ENTRIES]  # NaN for none
    is_shown: Mask[ENTRIES]  # the others have diverged, or are far worse than the rest
    best: int
    is_gain: bool


def draw(record: Record, axes: Sequence[Axes] | None, value: str | None) -> Values[N]:
    value, scores, diverged = shared.chosen(record, value)
    if not (fields := views.varied_fields(record.roster)):
        raise ValueError("No field varies in this study, other than the seed, so it has no slices.")
    if axes is not None and np.size(np.array(axes, object)) != len(fields):
        raise ValueError(f"axes must be {len(fields)} Axes, one for each of {', '.join(fields)}.")
    if not np.isfinite(scores).any():
        raise ValueError(f"No member of this study has a {value} to draw.")
    settings = record.roster.settings.configurations()[record.roster.members["settings"]]
    first, config = combinations(settings)
    means = group_means(config, np.where(np.isfinite(scores), scores, np.nan))
    has_diverged = np.bincount(config, diverged) > 0
    failures = np.bincount(config, has_failed(record))
    dots = _dots(means, has_diverged, failures, higher_is_better(record, value))
    is_off = ~dots.is_shown & (has_diverged | ~np.isnan(means))

    panels = _new_panels(len(fields)) if axes is None else np.array(axes, object).reshape(-1)
    columns = tables.field_columns(record.roster.take(first))
    for ax, name in zip(panels, fields, strict=True):
        _draw_panel(ax, *_placed(ax, name, columns[name]), dots, is_off)
        spec = ax.get_subplotspec()
        if axes is not None or spec.is_first_col():
            ax.set_ylabel(value, parse_math=False)
    if axes is None:
        handles, texts = panels[0].get_legend_handles_labels()
        panels[0].figure.legend(
            handles,
            texts,
            loc="outside upper center",
            ncols=min(4, 2 * len(fields)),
            fontsize="small",
        )
    return panels


def _dots(
    means: Floats[ENTRIES], has_diverged: Mask[ENTRIES], failures: Values[ENTRIES], is_gain: bool
) -> _Dots:
    """As in the ranking, the best is one of those with the fewest failures."""
    losses = -means if is_gain else means
    is_sound = ~np.isnan(means) & ~has_diverged
    is_sound = is_sound if is_sound.any() else ~np.isnan(means)
    is_shown = is_sound & (losses <= shared.worst_shown(losses[is_sound]))
    return _Dots(means, is_shown, int(np.lexsort((losses, failures, ~is_shown))[0]), is_gain)


def _new_panels(count: int) -> Values[N]:
    from matplotlib import pyplot

    rows = math.ceil(count / _ACROSS)
    columns = math.ceil(count / rows)
    size = 1 + columns * _PANEL_INCHES, 0.6 + rows * _PANEL_INCHES
    _, panels = pyplot.subplots(
        rows, columns, figsize=size, sharey=True, squeeze=False, layout="constrained"
    )
    for spare in panels.flat[count:]:
        spare.remove()
    return panels.reshape(-1)[:count]


def _placed(
    ax: Axes, name: str, column: Values[ENTRIES]
) -> tuple[Floats[ENTRIES], Floats[ENTRIES], Ints[ENTRIES]]:
    """Labels the axis. Returns each value's place, its dot's place, and its point of the trend."""
    levels, place = tables.natural_levels(column)
    stretch = place if len(levels) <= _MOST_PLACES else place * _TREND_POINTS // len(levels)
    if len(levels) > _MOST_PLACES and all(map(tables.is_number, levels)):
        numbers = np.array(levels, float)
        # A logarithmic scale, if that spreads them more evenly.
        middle = np.median(numbers)
        if (
            numbers[0] > 0
            and middle < (math.sqrt(numbers[0] * numbers[-1]) + numbers[[0, -1]].mean()) / 2
        ):
            ax.set_xscale("log" if numbers[-1] > 10 * numbers[0] else "linear")
        ax.set_xlabel(name)
        return numbers[place], numbers[place], stretch
    step = -(-len(levels) // _MOST_PLACES)
    ticks = np.arange(0, len(levels), step)
    shared.set_ticks(ax.xaxis, name, ticks, shared.labels(levels[::step]), _CHARACTERS_ACROSS)
    ax.set_xlim(-0.6, len(levels) - 0.4)
    jitter = np.random.default_rng(0).uniform(-_JITTER, _JITTER, len(place))
    return place.astype(float), place + jitter, stretch


def _draw_panel(
    ax: Axes,
    place: Floats[ENTRIES],
    x: Floats[ENTRIES],
    stretch: Ints[ENTRIES],
    dots: _Dots,
    is_off: Mask[ENTRIES],
) -> None:
    score, is_shown, best, is_gain = dots
    alpha = float(np.clip(6 / np.sqrt(len(score)), 0.1, 0.8))
    ax.scatter(
        x[is_shown], score[is_shown], 14, "C0", alpha=alpha, linewidths=0, label="configuration"
    )
    # Those that are off the scale count in a median as the worst.
    counted = np.flatnonzero(is_shown | is_off)
    ranked = np.where(is_shown, score, -np.inf if is_gain else np.inf)
    parts = (counted[group] for group in groups(stretch[counted]))
    trend = sorted((np.median(place[part]), np.median(ranked[part])) for part in parts)
    ax.plot(*np.array(trend).T, "_-", color="black", linewidth=1, markersize=12, label="median")
    ax.scatter(
        x[best], score[best], 130, "C1", marker="*", edgecolors="white", zorder=3, label="best"
    )
    if is_off.any():
        edge = np.full(is_off.sum(), 0.02 if is_gain else 0.98)
        ax.plot(
            x[is_off],
            edge,
            "v" if is_gain else "^",
            color="C3",
            markersize=4,
            alpha=alpha,
            transform=ax.get_xaxis_transform(),
            label="off the scale, or diverged",
        )
    shared.fit_height(ax, score[is_shown].min(), score[is_shown].max(), margin=0.08)
