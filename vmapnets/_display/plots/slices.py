"""Draws the score against each field that varies, with a dot for each configuration."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from vmapnets._display import tables, views
from vmapnets._display.plots import shared
from vmapnets._scoring.ranking import has_failed, higher_is_better
from vmapnets._state.record import Record
from vmapnets._util.arrays import ENTRIES, Floats, Ints, Mask, N, Values
from vmapnets._util.grouping import combinations, group_means, groups

_ACROSS, _PANEL_INCHES = 4, 2.9
_MOST_TICKS = 12  # Up to this many numbers get a tick each. More lie on a continuous scale.
_JITTER, _TREND_POINTS = 0.2, 6
_CHARACTERS_ACROSS = 24


class _Dots(NamedTuple):
    score: Floats[ENTRIES]  # NaN where a configuration has no score
    is_shown: Mask[ENTRIES]  # whether it is on the scale
    is_off: Mask[ENTRIES]  # whether it has diverged, or is far worse than the rest
    best: int
    is_gain: bool


def draw(record: Record, axes: Sequence[Axes] | None, value: str | None) -> Values[N]:
    value, scores, diverged = shared.chosen(record, value)
    if not (fields := views.varied_fields(record.roster)):
        raise ValueError("No field varies in this study, other than the seed, so it has no slices.")
    settings = record.roster.settings.configurations()[record.roster.members["settings"]]
    first, config = combinations(settings)
    of_fields = tables.field_columns(record.roster.take(first))
    columns = {name: of_fields[name] for name in fields}
    count = None if axes is None else np.size(np.array(axes, object))
    if count != len(fields):  # An Axes for each field leaves `hidden` in one panel.
        columns = _with_depth_and_width(columns)
    if count not in (None, len(columns)):
        raise ValueError(f"axes must be {len(columns)} Axes, one for each of {', '.join(columns)}.")
    if not np.isfinite(scores).any():
        raise ValueError(f"No member of this study has a {value} to draw.")
    means = group_means(config, np.where(np.isfinite(scores), scores, np.nan))
    has_diverged = np.bincount(config, diverged) > 0
    failures = np.bincount(config, has_failed(record))
    dots = _dots(means, has_diverged, failures, higher_is_better(record, value))

    panels = _new_panels(len(columns)) if axes is None else np.array(axes, object).reshape(-1)
    for ax, name in zip(panels, columns, strict=True):
        _draw_panel(ax, *_lay_out_x(ax, name, columns[name]), dots)
        if axes is not None or ax.get_subplotspec().is_first_col():
            ax.set_ylabel(value, parse_math=False)
    if axes is None:
        handles, texts = panels[0].get_legend_handles_labels()
        figure, ncols = panels[0].figure, min(4, 2 * len(columns))
        figure.legend(handles, texts, loc="outside upper center", ncols=ncols, fontsize="small")
    return panels


def _with_depth_and_width(columns: dict[str, Values[ENTRIES]]) -> dict[str, Values[ENTRIES]]:
    """Replace a `hidden` of too many shapes to list by their number of layers and mean width."""
    shapes = list(columns.get("hidden", ()))
    if len(set(shapes)) <= _MOST_TICKS or None in shapes:  # A custom Network has None.
        return columns
    depth = np.array(list(map(len, shapes)))
    width = np.array(list(map(sum, shapes))) / np.maximum(depth, 1)
    varied = {name: own for name, own in (("depth", depth), ("width", width)) if np.ptp(own)}
    others = {name: own for name, own in columns.items() if name != "hidden"}
    return varied | others if varied else columns


def _dots(
    means: Floats[ENTRIES], has_diverged: Mask[ENTRIES], failures: Values[ENTRIES], is_gain: bool
) -> _Dots:
    """Choose the dots to show. As in the ranking, the best has the fewest failures."""
    losses = -means if is_gain else means
    is_sound = ~np.isnan(means) & ~has_diverged
    is_sound = is_sound if is_sound.any() else ~np.isnan(means)
    is_shown = is_sound & (losses <= shared.worst_shown(losses[is_sound]))
    is_off = ~is_shown & (has_diverged | ~np.isnan(means))
    best = int(np.lexsort((losses, failures, ~is_shown))[0])
    return _Dots(means, is_shown, is_off, best, is_gain)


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


def _lay_out_x(
    ax: Axes, name: str, column: Values[ENTRIES]
) -> tuple[Floats[ENTRIES], Floats[ENTRIES], Ints[ENTRIES]]:
    """Label the axis. Return each value's position, its dot's x, and its point of the trend."""
    levels, level = tables.natural_levels(column)
    segment = level if len(levels) <= _MOST_TICKS else level * _TREND_POINTS // len(levels)
    if len(levels) > _MOST_TICKS and all(map(tables.is_number, levels)):
        numbers = np.array(levels, float)
        # Use a logarithmic scale if that spreads the numbers more evenly.
        low, high, middle = (
            shared.least_for_a_logarithm(numbers, 10),
            numbers[-1],
            np.median(numbers),
        )
        if low and middle < (math.sqrt(low * high) + (low + high) / 2) / 2:
            if numbers[0] == 0:  # The scale is linear only up to the least other value.
                ax.set_xscale("symlog", linthresh=low, linscale=0.5)
            else:
                ax.set_xscale("log")
        ax.set_xlabel(name)
        return numbers[level], numbers[level], segment
    step = -(-len(levels) // _MOST_TICKS)
    ticks = np.arange(0, len(levels), step)
    shared.set_ticks(ax.xaxis, name, ticks, shared.labels(levels[::step]), _CHARACTERS_ACROSS)
    ax.set_xlim(-0.6, len(levels) - 0.4)
    jitter = np.random.default_rng(0).uniform(-_JITTER, _JITTER, len(level))
    return level.astype(float), level + jitter, segment


def _draw_panel(
    ax: Axes, position: Floats[ENTRIES], x: Floats[ENTRIES], segment: Ints[ENTRIES], dots: _Dots
) -> None:
    score, is_shown, is_off, best, is_gain = dots
    alpha = float(np.clip(6 / np.sqrt(len(score)), 0.1, 0.8))
    shown = score[is_shown]
    ax.scatter(x[is_shown], shown, 14, "C0", alpha=alpha, linewidths=0, label="configuration")
    # In a median, the configurations that are off the scale count as the worst.
    counted = np.flatnonzero(is_shown | is_off)
    ranked = np.where(is_shown, score, -np.inf if is_gain else np.inf)
    parts = (counted[group] for group in groups(segment[counted]))
    trend = sorted((np.median(position[part]), np.median(ranked[part])) for part in parts)
    ax.plot(*np.array(trend).T, "_-", color="black", linewidth=1, markersize=12, label="median")
    ax.scatter(
        x[best], score[best], 130, "C1", marker="*", edgecolors="white", zorder=3, label="best"
    )
    if is_off.any():
        marker, height = ("v", 0.02) if is_gain else ("^", 0.98)
        edge, label = np.full(is_off.sum(), height), "off the scale, or diverged"
        plot = partial(ax.plot, transform=ax.get_xaxis_transform())  # Heights run from 0 to 1.
        plot(x[is_off], edge, marker, color="C3", markersize=4, alpha=alpha, label=label)
    shared.fit_height(ax, shown, margin=0.08)
