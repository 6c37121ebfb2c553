"""A score over two columns of the table."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps, colors
from matplotlib.axes import Axes
from matplotlib.axis import XAxis, YAxis
from matplotlib.image import AxesImage

from vmapnets._arrays import LEVELS, MEMBERS, Floats, Ints, Mask, N, Values
from vmapnets._members.record import Record
from vmapnets._results import tables, views
from vmapnets._results.drawing import scales
from vmapnets._results.standings import higher_is_better, measures
from vmapnets._rules.stopping import DIVERGED
from vmapnets._settings import checks

if TYPE_CHECKING:
    import pandas as pd

_MOST_TICKS, _MOST_NAMED_TICKS, _SPARSE_TICKS = 12, 25, 6
_MOST_WRITTEN_COLUMNS, _MOST_WRITTEN_ROWS = 8, 12
_CHARACTERS_ACROSS = 54  # of tick labels, side by side under a figure of the default size


def draw(record: Record, x: str, y: str, ax: Axes | None, value: str | None) -> Axes:
    table, scores = tables.member_table(record), measures(record)
    if checks.choice("x", x, table.columns) == checks.choice("y", y, table.columns):
        raise ValueError(f"x and y must be different columns; got {x!r} for both.")
    if table.empty:
        raise ValueError("This study has no members to draw.")
    if value is None:
        value = _default_value(record, scores)
    checks.choice("value", value, scores)
    (columns, across), (rows, up) = _levels(table[x]), _levels(table[y])
    shape = len(rows), len(columns)
    checks.require_memory("The map", 32.0 * np.prod(shape), "A heatmap needs a grid of settings.")

    def total(amounts: Floats[MEMBERS] | Mask[MEMBERS]) -> Values[LEVELS, LEVELS]:
        return np.bincount(up * shape[1] + across, amounts, np.prod(shape)).reshape(shape)

    known = np.isfinite(scores[value])
    # Weights can stay finite while a score overflows.
    diverged = total((record.state.status == DIVERGED) | np.isinf(scores[value]))
    counts = total(known)
    means = total(np.where(known, scores[value], 0)) / np.where(counts > 0, counts, np.nan)

    ax = scales.axes(ax)
    empty = counts == 0
    label = f"{value} (grey: diverged)" if empty.any() and diverged[empty].all() else value
    image = _draw_cells(ax, means, label, higher_is_better(record, value))
    if len(columns) <= _MOST_WRITTEN_COLUMNS and len(rows) <= _MOST_WRITTEN_ROWS:
        _write_cells(ax, image, means, diverged)
    _label_axis(ax.xaxis, x, columns)
    _label_axis(ax.yaxis, y, rows)
    return ax


def _default_value(record: Record, scores: dict[str, Values[MEMBERS]]) -> str:
    name = record.options.metric or record.roster.ranking_score()
    columns = (f"{part}_{name}" for part in ("test", "val", "train"))
    return next((c for c in columns if c in scores and np.isfinite(scores[c]).any()), "train_loss")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and value == value


def _levels(column: "pd.Series") -> tuple[list[object], Ints[MEMBERS]]:
    """The distinct values in a natural order, and each row's position among them."""
    codes, found = column.factorize(use_na_sentinel=False)
    values = [None if value != value else value for value in found]

    def rank(position: int) -> tuple[Any, ...]:
        value = values[position]
        if isinstance(value, tuple) and all(map(_is_number, value)):
            return 0, len(value), value
        return (1, value) if _is_number(value) else (2, str(value))

    order = sorted(range(len(values)), key=rank)
    return [values[position] for position in order], np.argsort(order)[codes]


def _draw_cells(ax: Axes, means: Floats[LEVELS, LEVELS], label: str, is_gain: bool) -> AxesImage:
    norm, extend = _colour_scale(means[np.isfinite(means)], is_gain)
    palette = colormaps["viridis" if is_gain else "viridis_r"].with_extremes(bad="0.85")
    image = ax.imshow(
        means, origin="lower", aspect="auto", cmap=palette, norm=norm, interpolation="nearest"
    )
    bar = ax.figure.colorbar(image, ax=ax, label=label, extend=extend)
    if isinstance(norm, colors.LogNorm):
        bar.locator, bar.formatter = scales.logarithmic_ticks(*image.get_clim())
        bar.minorticks_off()
    return image


def _colour_scale(shown: Floats[N], is_gain: bool) -> tuple[colors.Normalize, str]:
    """A scale that leaves out the far worst cells, and the end at which it does so."""
    if not len(shown):
        return colors.Normalize(0, 1), "neither"
    losses = -shown if is_gain else shown
    best = losses.min()
    worst = scales.ceiling(losses, float(np.quantile(losses, 0.75, method="higher")))
    is_cut = worst < losses.max()
    if is_gain:
        return colors.Normalize(-worst, -best), "min" if is_cut else "neither"
    kind = colors.LogNorm if 0 < 10 * best < worst else colors.Normalize
    return kind(best, worst), "max" if is_cut else "neither"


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


def _label_axis(axis: XAxis | YAxis, name: str, levels: list[object]) -> None:
    if len(levels) > _MOST_TICKS and all(map(_is_number, levels)):
        positions, texts = _round_ticks(np.array(levels, float))
    else:
        step = -(-len(levels) // _MOST_NAMED_TICKS)
        positions, texts = np.arange(0, len(levels), step), scales.labels(levels[::step])
    slant: dict[str, Any] = {}
    if axis.axis_name == "x" and len(texts) * max(map(len, texts)) > _CHARACTERS_ACROSS:
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axis.set_ticks(positions, texts, parse_math=False, **slant)
    axis.set_label_text(name)


def _round_ticks(levels: Floats[LEVELS]) -> tuple[Values[N], list[str]]:
    """A few round numbers, each where it falls among the levels, however those are spaced."""
    cells, ticks = np.arange(len(levels)), []
    for cell in np.linspace(0, len(levels) - 1, _SPARSE_TICKS).round().astype(int):
        for digits in range(1, 18):
            tick = float(f"{levels[cell]:.{digits}g}")
            position = np.interp(tick, levels, cells, left=np.inf, right=np.inf)
            if abs(position - cell) <= len(levels) / 25:
                break
            if digits == 3 and np.isinf(position):
                break  # an end of the axis, rounded outwards by too little to see
        ticks.append(tick)
    return np.interp(ticks, levels, cells), [f"{tick:.15g}" for tick in ticks]
