"""The mean and the spread of each column, over the training rows of each split."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vmapnets._data import matrices
from vmapnets._data.splits import TRAIN, Splits

# Gives a new float64 block with these rows.
Reader = Callable[[np.ndarray], np.ndarray]

# Squares of less than about 1e-154 underflow, so smaller differences are summed again, magnified.
_TINY, _MAGNIFIER = 2.0**-450, 2.0**600
_LEAST_SPREAD = 1e-300  # whose inverse is still finite

# For each short type: by how many of its steps a constant may vary, and the largest variation that
# is still taken for rounding. Quarters and whole numbers fit float16 and float32 by design.
_ROUNDINGS = ((np.float32, 4, np.inf), (np.float16, 1, 2.0**-6))
_COARSEST = float(np.finfo(np.float16).eps)


class Moments(NamedTuple):
    """(splits, columns), leaving out missing values."""

    mean: np.ndarray  # NaN if there is no value
    std: np.ndarray  # zero if the values differ by no more than their rounding
    reach: np.ndarray  # how far they lie from the first of them, at most


def moments(splits: Splits, width: int, read: Reader) -> Moments:
    lists = [splits.of(split, TRAIN) for split in range(len(splits))]
    mean, std, reach = found = _summed(lists, width, read)
    if ((reach > 0) & (reach <= np.fmax(_COARSEST * np.abs(mean), _TINY))).any():
        _look_closer(found, lists, read)
    std[std <= 2 * np.finfo(np.float64).eps * np.abs(mean)] = 0
    return found


def _look_closer(found: Moments, lists: list[np.ndarray], read: Reader) -> None:
    """Correct `std` in the columns that vary very little."""
    mean, std, reach = found
    is_tiny = (reach > 0) & (reach < _TINY)
    for split in np.flatnonzero(is_tiny.any(axis=1)):
        magnified = _magnified_std(lists[split], is_tiny[split], read)
        std[split, is_tiny[split]] = np.maximum(magnified / _MAGNIFIER, _LEAST_SPREAD)
    for dtype, steps, most in _ROUNDINGS:
        step = float(np.finfo(dtype).eps) * np.abs(mean)
        is_whole = (reach >= 1) & (step <= 2)
        suspect = (std > 0) & (reach <= np.minimum(steps * step, most)) & ~is_whole
        for split in np.flatnonzero(suspect.any(axis=1)):
            std[split, _held_by(dtype, lists[split], suspect[split], read)] = 0


def _summed(lists: list[np.ndarray], width: int, read: Reader) -> Moments:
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


def _magnified_std(rows: np.ndarray, wanted: np.ndarray, read: Reader) -> np.ndarray:
    factors = wanted * _MAGNIFIER
    return _summed([rows], len(wanted), lambda some: read(some) * factors).std[0, wanted]


def _held_by(dtype: type, rows: np.ndarray, wanted: np.ndarray, read: Reader) -> np.ndarray:
    """The columns that have only values of this type, whatever they have been copied to since."""
    columns = np.flatnonzero(wanted)
    for part in matrices.chunks(len(rows), len(wanted)):
        block = read(rows[part])[:, columns]
        with np.errstate(over="ignore"):
            columns = columns[((block.astype(dtype) == block) | np.isnan(block)).all(axis=0)]
    return columns
