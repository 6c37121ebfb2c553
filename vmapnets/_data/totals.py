"""What scores need to know of the targets alone, worked out once for all the members of a split."""

import threading
import weakref
from typing import NamedTuple

import numpy as np

from vmapnets._data import matrices
from vmapnets._data.dataset import Dataset
from vmapnets._data.encode.scaling import target_unit
from vmapnets._util.arrays import SPLITS, TARGETS, Floats, Ints


class Totals(NamedTuple):
    """Float64 sums over the rows of a part, without missing targets."""

    weight: Floats[SPLITS, TARGETS]
    first: Floats[SPLITS, TARGETS]  # of the weight times the scaled target
    second: Floats[SPLITS, TARGETS]  # and times its square
    row_weight: Floats[SPLITS, TARGETS]  # of the rows with any target; the same in every column
    weighted: Floats[SPLITS, TARGETS]  # how many rows have weight
    weighted_rows: Floats[SPLITS, TARGETS]  # how many have weight and any target


_known: weakref.WeakKeyDictionary[Dataset, dict[int, Totals]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def totals(data: Dataset, part: int) -> Totals:
    with _lock:
        known = _known.setdefault(data, {})
        if part not in known:
            known[part] = _summed(data, part)
        return known[part]


def targets_at(
    data: Dataset, part: int, split: Ints, place: Ints, column: Ints
) -> tuple[Floats, Floats]:
    """The float64 target at these places of a part, and its weight. Both are 0 where it is missing.

    The three indices broadcast against each other.
    """
    table, rows = data.table_of(part), data.splits.rows[data.splits.start[split, part] + place]
    targets = table.y[rows, column].astype(np.float64)
    missing = np.isnan(targets)
    targets[missing] = 0
    return targets, ~missing * (np.float32(1) if table.weight is None else table.weight[rows])


def scaled_targets(
    data: Dataset, part: int, split: Ints, place: Ints, column: Ints
) -> tuple[Floats, Floats]:
    """As `targets_at`, in the units of the split. One without weight is 0."""
    targets, weights = targets_at(data, part, split, place, column)
    if data.scaling.y_mean.size:
        targets -= data.scaling.y_mean[split, column]
        targets /= target_unit(data.scaling.y_scale[split, column])
        np.copyto(targets, 0, where=weights == 0)
    return targets, weights


def _summed(data: Dataset, part: int) -> Totals:
    """Goes through the part's rows of all the splits as one list."""
    counts, width = data.splits.count[:, part], data.table.y.shape[1]
    ends, sums = np.cumsum(counts), np.zeros((len(Totals._fields), len(counts), width))
    for some in matrices.chunks(int(ends[-1]), 4 * width):
        position = np.arange(some.start, some.stop)
        split = np.searchsorted(ends, position, "right")
        place = position - (ends - counts)[split]
        y, weight = scaled_targets(data, part, split[:, None], place[:, None], np.arange(width))
        starts = np.flatnonzero((place == 0) | (position == some.start))
        of_row = weight.max(axis=1, keepdims=True)
        with np.errstate(over="ignore", invalid="ignore"):  # a held-out target may be absurd
            terms = weight, weight * y, weight * y * y, of_row, weight > 0, of_row > 0
        for total, term in zip(sums, terms, strict=True):
            total[split[starts]] += np.add.reduceat(term, starts, dtype=np.float64)
    return Totals(*sums)
