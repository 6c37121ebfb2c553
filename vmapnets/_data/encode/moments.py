"""The mean and the spread of each column, over the training rows of each split."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vmapnets._data import matrices
from vmapnets._data.split.splits import TRAIN, Splits
from vmapnets._util.arrays import COLUMNS, ROWS, SPLITS, Floats, Ints, Mask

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
