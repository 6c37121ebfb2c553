"""Groups, numbers and ranks the rows of arrays without a Python loop over them."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vmapnets._util.arrays import ENTRIES, MEMBERS, ROWS, Floats, Ints, N, Values

_Item = TypeVar("_Item", bound=Hashable)


class RowsByKey(NamedTuple):
    """Finds the rows of each key, in their order. Rows with a negative key belong to none."""

    order: Ints[ROWS] | None  # the rows sorted by key, or None if they are sorted already
    bounds: Ints[N]  # where each key's rows begin in that order, and where the last key's end

    @classmethod
    def of(cls, key: Ints[ROWS], keys: int) -> "RowsByKey":
        order = None if (key[1:] >= key[:-1]).all() else np.argsort(key, kind="stable")
        edges = np.arange(keys + 1, dtype=key.dtype)
        return cls(order, np.searchsorted(key if order is None else key[order], edges))

    def rows(self, keys: Ints, positions: Ints[N]) -> Ints:
        """Return the rows at these positions within each of the keys, along a new last axis."""
        at = self.bounds[keys][..., None].astype(positions.dtype) + positions
        return at if self.order is None else self.order[at].astype(at.dtype, copy=False)


def distinct(items: Sequence[_Item]) -> tuple[list[_Item], Ints[N]]:
    """Return the distinct items in order of first appearance, and each item's index among them."""
    values = list(dict.fromkeys(items))
    if len(values) == 1:
        return values, np.zeros(len(items), np.int32)
    if len(values) == len(items):
        return values, np.arange(len(items), dtype=np.int32)
    position = {value: i for i, value in enumerate(values)}
    return values, np.fromiter(map(position.__getitem__, items), np.int32, len(items))


def renumbered(codes: Ints[N]) -> tuple[Ints[N], Ints[N]]:
    """Return the distinct codes in rising order, and the position of each code among them."""
    if len(codes) == 1:  # `study[i]` comes this way many times.
        return codes.copy(), np.zeros(1, np.intp)
    return np.unique(codes, return_inverse=True)


def combinations(*columns: Ints[N]) -> tuple[Ints[N], Ints[N]]:
    """Number the distinct rows of integer columns in order of first appearance.

    Return the index at which each distinct row first appears, and the number of every row.
    """
    first, code = np.zeros(min(1, len(columns[0])), np.int64), np.zeros(len(columns[0]), np.int64)
    for column in columns:
        if len(column) > 1 and np.count_nonzero(column != column[0]):
            joint = code * (int(column.max()) - int(column.min()) + 1) + column
            _, first, code = np.unique(joint, return_index=True, return_inverse=True)
    if len(first) <= 1:
        return first, code
    order = np.argsort(first)
    return first[order], np.argsort(order)[code]


def groups(*columns: Ints[N]) -> list[Ints[N]]:
    """Return the indices at which each distinct row occurs, in order of first appearance."""
    if len(columns[0]) == 1:  # This is common, with one member for each key.
        return [np.zeros(1, np.int64)]
    first, code = combinations(*columns)
    if len(first) <= 1:
        return [np.arange(len(code))] * len(first)
    return np.split(np.argsort(code, kind="stable"), np.cumsum(np.bincount(code))[:-1])


def row_patterns(matrix: Values[N, N]) -> tuple[Ints[N], Ints[N]]:
    """Number the distinct rows of a matrix. Return an example of each, and every row's number."""
    as_bytes = np.ascontiguousarray(matrix).view(f"V{matrix.shape[1] * matrix.itemsize}")
    return np.unique(as_bytes[:, 0], return_index=True, return_inverse=True)[1:]


def offsets(sizes: Ints[N]) -> Ints[N]:
    return np.cumsum(sizes) - sizes


def stretches(array: Values[N], starts: Ints[N], length: int) -> Values[N, N]:
    """Copy `length` items from each of the `starts` into the rows of a matrix."""
    if len(starts) == 1:
        return array[None, starts[0] : starts[0] + length].copy()
    return sliding_window_view(array, length)[starts]


def group_means(group: Ints[MEMBERS], values: Floats[MEMBERS]) -> Floats[N]:
    """Return the mean of each group's values, leaving out NaN."""
    known = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return np.bincount(group, np.where(known, values, 0)) / np.bincount(group, known)


def group_stds(group: Ints[MEMBERS], values: Floats[MEMBERS]) -> Floats[N]:
    """Return each group's sample standard deviation, leaving out NaN. No square underflows."""
    count, size = np.bincount(group, ~np.isnan(values)), np.zeros(group.max(initial=-1) + 1)
    with np.errstate(all="ignore"):
        apart = values - group_means(group, values)[group]
        np.fmax.at(size, group, np.abs(apart))
        unit = np.ldexp(1.0, np.frexp(size)[1])
        return np.sqrt(group_means(group, (apart / unit[group]) ** 2) * count / (count - 1)) * unit


def places(contest: Ints[ENTRIES], *keys: Values[ENTRIES]) -> Ints[ENTRIES]:
    """Rank the entries of each contest from 0. Earlier keys count first, and NaN ranks last."""
    order = np.lexsort((*keys[::-1], contest))
    result = np.empty(len(order), np.int64)
    result[order] = np.arange(len(order)) - np.searchsorted(contest[order], contest[order])
    return result


def bucket(count: int, steps: int = 4) -> int:
    """Round up to one of `steps` sizes between powers of two, so that programs are reused."""
    grain = max(1, 2 ** (int(count).bit_length() - 1) // steps)
    return int(-(-count // grain) * grain)
