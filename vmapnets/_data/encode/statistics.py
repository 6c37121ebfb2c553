"""Computes each column's mean, standard deviation and quantiles on each split's training rows."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from vmapnets._data import matrices
from vmapnets._data.encode import encodings
from vmapnets._data.read.inputs import MEAN, ROBUST, Inputs
from vmapnets._data.splits import TRAIN, Splits, spaced
from vmapnets._rules import hashing
from vmapnets._util.arrays import COLUMNS, INPUTS, ROWS, SPLITS, Floats, Ints, N

# Squares of less than about 1e-154 underflow, so smaller differences are summed again, magnified.
_TINY, _MAGNIFIER = 2.0**-450, 2.0**600
_LEAST_SPREAD = 1e-300  # the least standard deviation, whose inverse is still finite
_FLOAT64_STEP, _FLOAT32_STEP = (float(np.finfo(dtype).eps) for dtype in (np.float64, np.float32))

_WIDE = 64  # columns
MOST_ROWS = 2**15  # Quantiles of more training rows than this come from a sample.
_SORTED_VALUES = 2**21  # the most values that are sorted at a time
# Two values are tied if they differ by at most _TIED times their size, or at most _LEAST_GAP.
# The stacked engine reads 47 bits of a float64, and 1 / scale must be finite.
_TIED, _LEAST_GAP = 2.0**-44, 1e-300
# A value fills nearly all bins if it holds this share of the rows, and leaves the other values
# fewer than this share of the edges.
_DOMINANT, _FEW_EDGES = 0.8, 1 / 8
_ROWS_PER_EDGE = 30  # The other values get an edge for so many rows. Networks overfit finer bins.
_MOST_FOR_OUTLIERS = 10_000  # Outliers are sought in an even sample of this many rows.


class Moments(NamedTuple):
    """The statistics of each column in each split, leaving out missing values."""

    mean: Floats[SPLITS, COLUMNS]  # NaN if there is no value
    std: Floats[SPLITS, COLUMNS]  # zero if the values differ by no more than their rounding
    reach: Floats[SPLITS, COLUMNS]  # the largest distance of any value from the first


def moments(
    splits: Splits, x: Floats[ROWS, COLUMNS], columns: Ints[COLUMNS], precisions: Floats[COLUMNS]
) -> Moments:
    """Return each split's moments. `precisions` has the epsilon of each column's original type."""
    mean, std, reach = found = _summed(splits, x, columns)
    if (is_tiny := (reach > 0) & (reach < _TINY)).any():
        some = replace(splits, count=splits.count * is_tiny.max(axis=1, keepdims=True))
        magnified = _summed(some, x, columns, is_tiny * _MAGNIFIER).std
        std[is_tiny] = np.maximum(magnified[is_tiny] / _MAGNIFIER, _LEAST_SPREAD)
    std[std <= 2 * _FLOAT64_STEP * np.abs(mean)] = 0
    if precisions.max(initial=0) > _FLOAT64_STEP:
        # A few roundings add up in float32. In float16, more than one step may well be meant.
        step, steps = precisions * np.abs(mean), np.where(precisions > _FLOAT32_STEP, 1, 4)
        is_exact = (reach >= 1) & (step <= 2)  # whole numbers, all of which the type holds
        std[(reach <= steps * step) & ~is_exact & (precisions > _FLOAT64_STEP)] = 0
    return found


def _summed(
    splits: Splits,
    x: Floats[ROWS, COLUMNS],
    columns: Ints[COLUMNS],
    factors: Floats[SPLITS, COLUMNS] | None = None,
) -> Moments:
    """Take the moments of the rising `columns`, each times its factor in each split if given.

    Sums are taken around a column's first value, so that an offset costs no digits and a constant
    column has a standard deviation of exactly zero.
    """
    count, origin, total, squares, reach = np.zeros((5, len(splits), len(columns)))
    chosen = slice(None) if len(columns) == x.shape[1] else columns
    order: Any = "C" if len(columns) < _WIDE else "K"  # NumPy is quick along a long inner axis.
    for some, rows in splits.blocks(TRAIN, x.shape[1]) if len(columns) else ():
        cells = matrices.take_rows(x, rows)
        block = cells[..., chosen].mT.astype(np.float64, order=order)  # (splits, columns, rows)
        if factors is not None:
            block *= factors[some, :, None]
        low, high, first = block.min(axis=2), block.max(axis=2), block[..., 0]
        present, missing = rows.shape[1], None
        if np.isnan(low).any():
            low, high, missing = np.fmin.reduce(block, 2), np.fmax.reduce(block, 2), np.isnan(block)
            first = np.take_along_axis(block, missing.argmin(axis=2)[..., None], 2)[..., 0]
            present = present - missing.sum(axis=2)
        origin[some] = own = np.where((count[some] > 0) | np.isnan(first), origin[some], first)
        block -= own[..., None]
        if missing is not None:
            block[missing] = 0
        count[some] += present
        total[some] += np.einsum("scr->sc", block)
        squares[some] += np.einsum("scr,scr->sc", block, block)
        reach[some] = np.fmax(reach[some], np.maximum(high - own, own - low))
    shift = total / np.maximum(count, 1)
    std = np.sqrt(np.maximum(squares / np.maximum(count, 1) - shift**2, 0))
    return Moments(np.where(count > 0, origin + shift, np.nan), std, reach)


def fit_quantiles(
    inputs: Inputs,
    x: Floats[ROWS, COLUMNS],
    splits: Splits,
    scaling: tuple[Floats[SPLITS, INPUTS], ...],
    most_bins: int | None = None,
) -> None:
    """Write the shift, scale and fill of robust inputs and ramps into the arrays `scaling`.

    The arrays start as those of plain values, and stay so for a column whose sample is constant.
    """
    numeric = {e: numbers for e, numbers in encodings.places(inputs).items() if e.kind != MEAN}
    if not numeric:
        return
    shift, scale, fill = scaling
    for split, some, ordered in _sorted_samples(x, encodings.columns_of(inputs, ROBUST), splits):
        quartiles = _quantiles(ordered, np.array([0.25, 0.5, 0.75])).T
        median = quartiles[1]
        for extra, numbers in numeric.items():
            if extra.kind == ROBUST:
                starts, widths = np.c_[median], np.c_[_robust_scale(ordered, quartiles)]
            else:
                starts, widths = _bins(ordered, most_bins or extra.size)
            fitted = numbers[some, : widths.shape[1]]
            is_found = np.isfinite(widths) & np.isfinite(scale[split, fitted[:, :1]])
            at = split, fitted[is_found]
            shift[at], scale[at] = starts[is_found], widths[is_found]
            fill[at] = median[is_found.nonzero()[0]]


def _sorted_samples(
    x: Floats[ROWS, COLUMNS], columns: Ints[COLUMNS], splits: Splits
) -> Iterator[tuple[int, slice, Floats[COLUMNS, ROWS]]]:
    """Yield each split's sorted sample, a slice of the columns at a time, with NaN last."""
    for split in np.flatnonzero(splits.count[:, TRAIN]).tolist():
        rows = _sample(splits.of(split, TRAIN))
        step = _SORTED_VALUES // len(rows)
        for start in range(0, len(columns), step):
            some = slice(start, start + step)
            ordered = np.ascontiguousarray(x[rows[:, None], columns[some]].T, np.float64)
            ordered.sort()
            yield split, some, ordered


def _sample(rows: Ints[ROWS]) -> Ints[ROWS]:
    """Draw one row from each stretch of the list. Even steps could match a period in the data."""
    if len(rows) <= MOST_ROWS:
        return rows
    starts = spaced(len(rows), MOST_ROWS)
    lengths = np.diff(starts, append=len(rows))
    return rows[starts + hashing.mix(starts.astype(np.uint32)) % lengths]


def _quantiles(ordered: Floats[COLUMNS, ROWS], levels: Floats[N]) -> Floats[COLUMNS, N]:
    """Do the work of `np.nanquantile`, which would loop over the columns in Python."""
    last = np.maximum((~np.isnan(ordered)).sum(axis=1, keepdims=True) - 1, 0)
    position, column = last * levels, np.arange(len(ordered))[:, None]
    below = position.astype(np.intp)
    low, high = ordered[column, below], ordered[column, np.minimum(below + 1, last)]
    return low + (high - low) * (position - below)


def _distance(a: Floats, b: Floats) -> Floats:
    """Return the absolute difference, or NaN where the values are tied."""
    distance = np.abs(a - b)
    return np.where(distance > np.maximum(_TIED * np.abs(b), _LEAST_GAP), distance, np.nan)


def _robust_scale(ordered: Floats[COLUMNS, ROWS], quartiles: Floats[N, COLUMNS]) -> Floats[COLUMNS]:
    """Return the interquartile range or, if that is nil, the other values' median distance."""
    low, median, high = quartiles
    scale = _distance(high, low)
    if (is_tied := np.isnan(scale)).any():
        distances = np.sort(_distance(ordered[is_tied], median[is_tied, None]))
        scale[is_tied] = _quantiles(distances, np.array([0.5]))[:, 0]
    return scale


def _bins(ordered: Floats[COLUMNS, ROWS], bins: int) -> tuple[Floats[COLUMNS, N], ...]:
    """Return the starts and widths of bins. Those between tied edges come last, with NaN widths.

    Where one value would fill nearly all the bins, it is one edge, and the rest are quantiles of
    the other values. Those get two at least, so that a rare amount is told from none.
    """
    edges, median = _quantiles(ordered, np.arange(bins + 1) / bins), _quantiles(ordered, np.r_[0.5])
    other_edges = np.isfinite(_distance(edges[:, 1:-1], median)).sum(axis=1)
    for column in np.flatnonzero(other_edges < _FEW_EDGES * bins) if bins > 1 else ():
        values = ordered[column]
        others = values[np.isfinite(_distance(values, median[column]))]
        if 0 < len(others) <= (1 - _DOMINANT) * np.isfinite(values).sum():
            count = np.clip(len(others) // _ROWS_PER_EDGE, 2, bins)
            found = _quantiles(others[None], np.minimum(np.arange(bins) / (count - 1), 1))[0]
            edges[column] = np.sort(np.r_[median[column], found])
    widths = _distance(edges[:, 1:], edges[:, :-1])
    order = np.arange(len(edges))[:, None], np.argsort(np.isnan(widths), kind="stable")
    return edges[order], widths[order]


def std_of(values: Floats[ROWS]) -> float:
    """Return the standard deviation, in a way that loses no digits to an offset or a tiny unit."""
    shifted = values - values[0]
    size = np.abs(shifted).max() or 1
    return float((shifted / size).std() * size)


def without_outliers(values: Floats[ROWS], std: float | None = None) -> Floats[ROWS] | None:
    """Return the sorted middle values, or None unless the tails inflate the standard deviation.

    The tails are 1% at each end if those triple it, which the standard lognormal's (1.4) do not.
    They are 10% if those multiply it by 100, as a code such as 99999 does, unless most values tie.
    """
    known = values[~np.isnan(values)].astype(np.float64, copy=False)
    if len(known) < 5:
        return None
    ordered = np.sort(known[spaced(len(known), _MOST_FOR_OUTLIERS)])
    count, std, found = len(ordered), std or std_of(known), None
    quartile_range = ordered[3 * count // 4] - ordered[count // 4]
    if std < quartile_range:  # The middle alone has over a third of this standard deviation.
        return None
    has_quartiles = quartile_range > 0
    for share, factor, applies in ((0.01, 3, count >= 20), (0.1, 100, has_quartiles)):
        middle = ordered[(tail := math.ceil(share * count)) : -tail]
        if applies and 0 < (smaller := std_of(middle)) < std / factor:
            std, found = smaller, middle
    return found
