"""The mean and the spread of each column, over the training rows of each split."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from vmapnets._data import matrices
from vmapnets._data.encode import encodings
from vmapnets._data.read.inputs import MEAN, ROBUST, Inputs
from vmapnets._data.splits import TRAIN, Splits, spaced
from vmapnets._rules import hashing
from vmapnets._util.arrays import COLUMNS, INPUTS, ROWS, SPLITS, Floats, Ints, Mask, N

# Gives a new float64 block with these rows.
Reader = Callable[[Ints[ROWS]], Floats[ROWS, COLUMNS]]

# Squares of less than about 1e-154 underflow, so smaller differences are summed again, magnified.
_TINY, _MAGNIFIER = 2.0**-450, 2.0**600
_LEAST_SPREAD = 1e-300  # whose inverse is still finite
_FLOAT64_STEP, _FLOAT32_STEP = (float(np.finfo(dtype).eps) for dtype in (np.float64, np.float32))


class Moments(NamedTuple):
    """Missing values are left out."""

    mean: Floats[SPLITS, COLUMNS]  # NaN if there is no value
    std: Floats[SPLITS, COLUMNS]  # zero if the values differ by no more than their rounding
    reach: Floats[SPLITS, COLUMNS]  # how far they lie from the first of them, at most


def moments(splits: Splits, read: Reader, precisions: Floats[COLUMNS]) -> Moments:
    """`precisions` has, for each column, the relative step of the type that it was given in."""
    lists = [splits.of(split, TRAIN) for split in range(len(splits))]
    mean, std, reach = found = _summed(lists, len(precisions), read)
    is_tiny = (reach > 0) & (reach < _TINY)
    for split in np.flatnonzero(is_tiny.any(axis=1)):
        magnified = _magnified_std(lists[split], is_tiny[split], read)
        std[split, is_tiny[split]] = np.maximum(magnified / _MAGNIFIER, _LEAST_SPREAD)
    std[std <= 2 * _FLOAT64_STEP * np.abs(mean)] = 0
    if precisions.max(initial=0) > _FLOAT64_STEP:
        # A few roundings add up in float32. In float16, more than one step may well be meant.
        step, steps = precisions * np.abs(mean), np.where(precisions > _FLOAT32_STEP, 1, 4)
        is_exact = (reach >= 1) & (step <= 2)  # whole numbers, all of which the type holds
        std[(reach <= steps * step) & ~is_exact & (precisions > _FLOAT64_STEP)] = 0
    return found


def _summed(lists: list[Ints[ROWS]], width: int, read: Reader) -> Moments:
    count, origin, total, squares, reach = np.zeros((5, len(lists), width))
    for split, rows in enumerate(lists):
        for part in matrices.chunks(len(rows), width):
            block = read(rows[part])
            missing = np.isnan(block)
            # Sums are taken around a column's first value, so that an offset costs no digits
            # and a constant column has a spread of exactly zero.
            if not count[split].all():
                first = block[missing.argmin(axis=0), np.arange(width)]
                origin[split] = np.where((count[split] > 0) | np.isnan(first), origin[split], first)
            block -= origin[split]
            count[split] += len(block)
            if missing.any():
                block[missing] = 0
                count[split] -= missing.sum(axis=0)
            total[split] += np.einsum("rc->c", block)
            squares[split] += np.einsum("rc,rc->c", block, block)
            np.maximum(reach[split], np.abs(block, out=block).max(axis=0), out=reach[split])
    shift = total / np.maximum(count, 1)
    std = np.sqrt(np.maximum(squares / np.maximum(count, 1) - shift**2, 0))
    return Moments(np.where(count > 0, origin + shift, np.nan), std, reach)


def _magnified_std(rows: Ints[ROWS], wanted: Mask[COLUMNS], read: Reader) -> Floats[COLUMNS]:
    factors = wanted * _MAGNIFIER
    return _summed([rows], len(wanted), lambda some: read(some) * factors).std[0, wanted]


# MERGED: The shifts and scales of robust inputs and of ramps, from each split's training rows.

MOST_ROWS = 2**15  # of more training rows, a sample is sorted
_SORTED_VALUES = 2**21  # at a time
# Values that are nearer than this share of their size, or than the second number, count as tied.
# The stacked engine reads 47 bits of a float64, and 1 / scale must be finite.
_TIED, _LEAST_GAP = 2.0**-44, 1e-300


def fit_quantiles(
    inputs: Inputs,
    x: Floats[ROWS, COLUMNS],
    splits: Splits,
    scaling: tuple[Floats[SPLITS, INPUTS], ...],
    most_bins: int | None = None,
) -> None:
    """Overwrite the shift, the scale and the fill in `scaling`, which are those of plain values.

    They stay where a column is constant, or looks so in the sample.
    """
    numeric = {e: numbers for e, numbers in encodings.places(inputs).items() if e.kind != MEAN}
    columns, (shift, scale, fill) = encodings.columns_of(inputs, ROBUST), scaling
    for split, some, ordered in _sorted_samples(x, columns, splits) if numeric else ():
        low, median, high = _quantiles(ordered, np.array([0.25, 0.5, 0.75])).T
        for extra, numbers in numeric.items():
            if extra.kind == ROBUST:
                starts, widths = np.c_[median], np.c_[_robust_scale(ordered, low, median, high)]
            else:
                starts, widths = _bins(ordered, most_bins or extra.size)
            own = numbers[some, : widths.shape[1]]
            is_found = np.isfinite(widths) & np.isfinite(scale[split, own[:, :1]])
            at = split, own[is_found]
            shift[at], scale[at] = starts[is_found], widths[is_found]
            fill[at] = median[is_found.nonzero()[0]]


def _sorted_samples(
    x: Floats[ROWS, COLUMNS], columns: Ints[COLUMNS], splits: Splits
) -> Iterator[tuple[int, slice, Floats[COLUMNS, ROWS]]]:
    """For each split, some of the columns at a time. Gaps come last."""
    for split in np.flatnonzero(splits.count[:, TRAIN]).tolist():
        rows = _sample(splits.of(split, TRAIN))
        step = _SORTED_VALUES // len(rows)
        for start in range(0, len(columns), step):
            some = slice(start, start + step)
            ordered = np.ascontiguousarray(x[rows[:, None], columns[some]].T, np.float64)
            ordered.sort()
            yield split, some, ordered


def _sample(rows: Ints[ROWS]) -> Ints[ROWS]:
    """One from each stretch of the list. Even steps could fall in with a period of the data."""
    if len(rows) <= MOST_ROWS:
        return rows
    starts = spaced(len(rows), MOST_ROWS)
    lengths = np.diff(starts, append=len(rows))
    return rows[starts + hashing.mix(starts.astype(np.uint32)) % lengths]


def _quantiles(ordered: Floats[COLUMNS, ROWS], levels: Floats[N]) -> Floats[COLUMNS, N]:
    """As `np.nanquantile`, which would loop over the columns in Python."""
    last = np.maximum((~np.isnan(ordered)).sum(axis=1, keepdims=True) - 1, 0)
    place, column = last * levels, np.arange(len(ordered))[:, None]
    below = place.astype(np.intp)
    low, high = ordered[column, below], ordered[column, np.minimum(below + 1, last)]
    return low + (high - low) * (place - below)


def _distance(a: Floats, b: Floats) -> Floats:
    """NaN where they are tied."""
    distance = np.abs(a - b)
    return np.where(distance > np.maximum(_TIED * np.abs(b), _LEAST_GAP), distance, np.nan)


def _robust_scale(
    ordered: Floats[COLUMNS, ROWS],
    low: Floats[COLUMNS],
    median: Floats[COLUMNS],
    high: Floats[COLUMNS],
) -> Floats[COLUMNS]:
    """Where the quartiles are tied, how far the other values typically lie from them."""
    scale = _distance(high, low)
    if (is_tied := np.isnan(scale)).any():
        distances = np.sort(_distance(ordered[is_tied], median[is_tied, None]))
        scale[is_tied] = _quantiles(distances, np.array([0.5]))[:, 0]
    return scale


def _bins(ordered: Floats[COLUMNS, ROWS], bins: int) -> tuple[Floats[COLUMNS, N], ...]:
    """The starts and the widths. Bins between tied edges have a width of NaN, and come last."""
    edges = _quantiles(ordered, np.arange(bins + 1) / bins)
    widths = _distance(edges[:, 1:], edges[:, :-1])
    order = np.arange(len(edges))[:, None], np.argsort(np.isnan(widths), kind="stable")
    return edges[order], widths[order]
