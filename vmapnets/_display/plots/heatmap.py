"""Draws a heatmap of a score over two columns of a study's table."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib import colors
from matplotlib.axes import Axes
from matplotlib.axis import XAxis, YAxis
from matplotlib.image import AxesImage

from vmapnets._display import tables, views
from vmapnets._display.plots import shared
from vmapnets._scoring.ranking import higher_is_better
from vmapnets._state.record import Record
from vmapnets._util import checks
from vmapnets._util.arrays import LEVELS, MEMBERS, Floats, Ints, Mask, N, Values
from vmapnets._util.checks import require_memory
from vmapnets._util.grouping import combinations

_MOST_TICKS, _MOST_NAMED_TICKS, _SPARSE_TICKS = 12, 25, 6
_MOST_WRITTEN_COLUMNS, _MOST_WRITTEN_ROWS = 8, 12
_CHARACTERS_ACROSS = 54  # of tick labels, side by side under a figure of the default size
# A map that has less than _LEAST_FILLED of its cells filled comes from a random search, and is
# drawn with up to _MOST_BINS bins along an axis and about _POINTS_IN_A_BIN points in a cell.
_LEAST_FILLED, _MOST_BINS, _POINTS_IN_A_BIN = 0.75, 8, 4
_DIVERGED_COLOUR = "0.8"


class _Axis(NamedTuple):
    name: str
    levels: list[object]
    cell: Ints[MEMBERS]  # each member's position along the axis
    firsts: Ints[N] | None = None  # the index of each bin's first level, if there are bins

    @property
    def cells(self) -> int:
        return len(self.levels if self.firsts is None else self.firsts)


def draw(record: Record, x: str, y: str, ax: Axes | None, value: str | None) -> Axes:
    table = tables.member_table(record)
    if checks.choice("x", x, table.columns) == checks.choice("y", y, table.columns):
        raise ValueError(f"x and y must be different columns; got {x!r} for both.")
    value, scores, has_diverged = shared.chosen(record, value)
    across, up = _binned([_Axis(name, *tables.natural_levels(table[name])) for name in (x, y)])
    shape = up.cells, across.cells
    require_memory("The map", 32.0 * np.prod(shape), "A heatmap needs a grid of settings.")

    def total(amounts: Floats[MEMBERS] | Mask[MEMBERS]) -> Values[LEVELS, LEVELS]:
        return np.bincount(up.cell * shape[1] + across.cell, amounts, np.prod(shape)).reshape(shape)

    known = np.isfinite(scores)
    counts, diverged = total(known), total(has_diverged)
    means = total(np.where(known, scores, 0)) / np.where(counts > 0, counts, np.nan)

    ax = shared.axes(ax)
    is_lost = (counts == 0) & (diverged > 0)
    image = _draw_cells(ax, means, is_lost, value, higher_is_better(record, value))
    if across.cells <= _MOST_WRITTEN_COLUMNS and up.cells <= _MOST_WRITTEN_ROWS:
        _write_cells(ax, image, means, diverged)
    _label_axis(ax.xaxis, across)
    _label_axis(ax.yaxis, up)
    return ax


def _binned(axes: list[_Axis]) -> list[_Axis]:
    """If the map would be sparse, put each axis of many numbers or shapes in equally full bins."""
    points = len(combinations(*(axis.cell for axis in axes))[0])
    is_fine = [
        axis.cells > _MOST_BINS
        and axis.name != "key"
        and all(isinstance(level, int | float | tuple | None) for level in axis.levels)
        for axis in axes
    ]
    if points > _LEAST_FILLED * axes[0].cells * axes[1].cells or not any(is_fine):
        return axes
    others = math.prod(axis.cells for axis, fine in zip(axes, is_fine, strict=True) if not fine)
    bins = round((points / _POINTS_IN_A_BIN / others) ** (1 / sum(is_fine)))
    bins = min(max(bins, 2), _MOST_BINS)
    return [_in_bins(a, bins) if fine else a for a, fine in zip(axes, is_fine, strict=True)]


def _in_bins(axis: _Axis, bins: int) -> _Axis:
    firsts = np.arange(bins) * len(axis.levels) // bins
    return axis._replace(cell=np.searchsorted(firsts, axis.cell, "right") - 1, firsts=firsts)


def _draw_cells(
    ax: Axes, means: Floats[LEVELS, LEVELS], is_lost: Mask[LEVELS, LEVELS], name: str, is_gain: bool
) -> AxesImage:
    """Colour the cells. One without a mean stays blank, or is grey if its members diverged."""
    norm, extend = _colour_scale(means[np.isfinite(means)], is_gain)
    show = partial(ax.imshow, origin="lower", aspect="auto", interpolation="nearest")
    image = show(means, cmap="viridis" if is_gain else "viridis_r", norm=norm)
    if is_lost.any():
        show(np.where(is_lost, 0.0, np.nan), cmap=colors.ListedColormap([_DIVERGED_COLOUR]))
    bar = ax.figure.colorbar(image, ax=ax, extend=extend)
    bar.set_label(f"{name} (grey: diverged)" if is_lost.any() else name, parse_math=False)
    if isinstance(norm, colors.LogNorm):
        bar.locator, bar.formatter = shared.logarithmic_ticks(*image.get_clim())
        bar.minorticks_off()
    return image


def _colour_scale(shown: Floats[N], is_gain: bool) -> tuple[colors.Normalize, str]:
    """Return a scale that leaves out the outlying worst cells, and the end where it does so."""
    if not len(shown):
        return colors.Normalize(0, 1), "neither"
    losses = -shown if is_gain else shown
    best, worst = losses.min(), shared.worst_shown(losses)
    is_cut = worst < losses.max()
    if is_gain:
        return colors.Normalize(-worst, -best), "min" if is_cut else "neither"
    least = shared.least_for_a_logarithm(losses[losses <= worst], 10)
    norm = colors.LogNorm(least, worst, clip=best == 0) if least else colors.Normalize(best, worst)
    return norm, "max" if is_cut else "neither"


def _write_cells(
    ax: Axes, image: AxesImage, means: Values[LEVELS, LEVELS], diverged: Floats[LEVELS, LEVELS]
) -> None:
    for (row, column), mean in np.ndenumerate(means):
        if np.isnan(mean):
            text, colour = "diverged" if diverged[row, column] else "", "0.4"
        else:
            # The mean of the survivors alone would flatter a cell.
            lost = int(diverged[row, column])
            text = views.score_text(mean, 3) + (f"\n{lost:,} diverged" if lost else "")
            colour = "black" if sum(image.to_rgba(mean)[:3]) > 1.3 else "white"
        if text:
            size = "x-small" if "diverged" in text else "small"
            ax.text(column, row, text, ha="center", va="center", fontsize=size, color=colour)


def _label_axis(drawn: XAxis | YAxis, axis: _Axis) -> None:
    name, levels, _, firsts = axis
    positions: Values[N]
    are_numbers = all(map(tables.is_number, levels))
    if firsts is not None and are_numbers:  # The ticks are at the edges of the bins.
        edges = [levels[first] for first in (*firsts, -1)]
        positions, texts = np.arange(len(edges)) - 0.5, shared.labels(edges, digits=2)
    elif firsts is not None:
        lows = shared.labels([levels[i] for i in firsts])
        highs = shared.labels([levels[i] for i in np.roll(firsts, -1) - 1])
        positions = np.arange(len(firsts))
        texts = [a if a == b else f"{a} to {b}" for a, b in zip(lows, highs, strict=True)]
    elif len(levels) > _MOST_TICKS and are_numbers:
        positions, texts = _round_ticks(np.array(levels, float))
    else:
        step = -(-len(levels) // _MOST_NAMED_TICKS)
        positions, texts = np.arange(0, len(levels), step), shared.labels(levels[::step])
    shared.set_ticks(drawn, name, positions, texts, _CHARACTERS_ACROSS)


def _round_ticks(levels: Floats[LEVELS]) -> tuple[Values[N], list[str]]:
    """Return ticks at a few round numbers, placed among the levels however those are spaced."""
    cells, ticks = np.arange(len(levels)), []
    for cell in np.linspace(0, len(levels) - 1, _SPARSE_TICKS).round().astype(int):
        for digits in range(1, 18):
            tick = float(f"{levels[cell]:.{digits}g}")
            position = np.interp(tick, levels, cells, left=np.inf, right=np.inf)
            if abs(position - cell) <= len(levels) / 25:
                break
            if digits == 3 and np.isinf(position):
                break  # This is an end of the axis, rounded outwards by too little to see.
        ticks.append(tick)
    return np.interp(ticks, levels, cells), [f"{tick:.15g}" for tick in ticks]
