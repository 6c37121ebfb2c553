"""Fits target encoding: the smoothed mean target of each level, on each split's training rows.

A training row must not see its own target, so the means are cross-fitted on five inner folds. Each
level has one mean without each inner fold, and one over all five for any other row. A column has an
*entry* in the table of means for a missing value, for each level, and for an unknown level.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vmapnets._data.encode import encodings
from vmapnets._data.encode.statistics import std_of, without_outliers
from vmapnets._data.read.inputs import MEAN, Extra, Inputs
from vmapnets._data.read.targets import Targets
from vmapnets._data.splits import SAMPLE, SAMPLE_ROWS, TRAIN, Splits, spaced
from vmapnets._rules import hashing
from vmapnets._util.arrays import COLUMNS, INPUTS, ROWS, SPLITS, TARGETS, Floats, Ints, Mask, N
from vmapnets._util.checks import require_memory

INNER_FOLDS = 5
NO_INNER_FOLD = INNER_FOLDS  # the inner fold of a row that is not trained on
SMOOTHING = 5.0  # Every level is treated as having this many more rows at the overall mean.
MISSING_LEVEL = -1  # A missing value has this number, so a level's entry is its number plus one.

LevelMeans = Floats[SPLITS, TARGETS, N, N]  # float32, by split, target, entry and inner fold
_MOST_MEANS = 2**31 - 1  # Engines index the means with 32-bit integers.


class Means(NamedTuple):
    table: LevelMeans
    units: Floats[SPLITS, TARGETS, N]  # the centre and the scale, which is 0 until a target varies


def mean_count(targets: Targets) -> int:
    """Return how many means a level has: one per class if over two, or else one per target."""
    return targets.class_count if targets.class_count > 2 else targets.width


def extra_of(targets: Targets, per_target: bool) -> Extra:
    return Extra(MEAN, 1 if per_target else mean_count(targets))


def _entries(inputs: Inputs) -> tuple[Ints[COLUMNS], Ints[COLUMNS], Ints[COLUMNS]]:
    """Return the columns that have means, each one's first entry, and its number of entries."""
    columns = np.unique(inputs.source[inputs.level == MEAN])
    counts = np.array([len(inputs.levels[j]) + 2 for j in columns], np.int64)  # type: ignore[arg-type]  # These have levels.
    return columns, np.cumsum(counts) - counts, counts


def entries(inputs: Inputs) -> dict[int, Ints[N]]:
    """Return the indices of the entries of each column that has means."""
    each = np.column_stack(_entries(inputs)).tolist()
    return {column: np.arange(start, start + count) for column, start, count in each}


def shape_of(inputs: Inputs, targets: Targets, splits: int) -> tuple[int, int, int, int]:
    entries = int(_entries(inputs)[2].sum()) if inputs.extras else 0
    return splits, mean_count(targets) if entries else 0, entries, INNER_FOLDS + 1


def require_room(inputs: Inputs, targets: Targets, splits: int) -> None:
    count = np.prod(shape_of(inputs, targets, splits), dtype=float)
    what = f"{count:,.0f} target means, for every level, target, key and fold"
    way_out = "Leave out a column of many levels, or use fewer keys or folds."
    require_memory(f"A table of {what},", 4 * count, way_out)
    if count > _MOST_MEANS:
        raise ValueError(f"The study needs {what}, and 2**31 is the limit. {way_out}")


def places(inputs: Inputs, chosen: Ints) -> tuple[Ints, Ints]:
    """Return each mean input's target, counted from a member's first, and its level 0's entry."""
    columns, starts, _ = _entries(inputs)
    first = starts[np.searchsorted(columns, inputs.source[chosen])] - MISSING_LEVEL
    return encodings.parts(inputs)[chosen], first


def inner_folds_of(splits: Splits) -> Ints[ROWS]:
    """Return the inner fold of each item of `splits.rows`, as uint8."""
    inner_folds = np.full(len(splits.rows), NO_INNER_FOLD, np.uint8)
    for split in range(len(splits.originals)):
        starts, counts = splits.start[split], splits.count[split]
        of_rows = training_inner_folds(splits, split)
        inner_folds[starts[TRAIN] :][: counts[TRAIN]] = of_rows
        inner_folds[starts[SAMPLE] :][: counts[SAMPLE]] = of_rows[spaced(len(of_rows), SAMPLE_ROWS)]
    return inner_folds


def training_inner_folds(splits: Splits, split: int) -> Ints[ROWS]:
    """Assign inner folds by position among the training rows, keeping each group whole.

    All copies of a row get the same fold too. Groups are dealt out in turn, since a few might all
    draw the same fold. If the split has a single group, its rows are parted all the same.
    """
    rows = splits.of(split, TRAIN)
    _, first, which = np.unique(rows, return_index=True, return_inverse=True)
    if len(splits.groups):
        _, starts, group = np.unique(splits.groups[rows], return_index=True, return_inverse=True)
        if 1 < len(starts) < len(first):
            turn = hashing.mix(starts.astype(np.uint32)).argsort().argsort()
            return (turn % INNER_FOLDS).astype(np.uint8)[group]
    return hashing.inner_fold_at(first.astype(np.uint32), INNER_FOLDS)[which].astype(np.uint8)


def fit(
    inputs: Inputs,
    targets: Targets,
    x: Floats[ROWS, COLUMNS],
    y: Floats[ROWS, TARGETS],
    weight: Floats[ROWS] | None,
    splits: Splits,
    is_robust: Mask[SPLITS],
    earlier: Means | None = None,
) -> Means:
    """Fit the means, each as its distance from the overall mean in standard deviations.

    If `earlier` means are given, their centre and scale are kept, since the networks have learned
    to read them. A level that no training row has keeps its earlier mean, or else gets zero.
    In a robust split, outliers count as the nearest of the other targets.
    """
    shape = shape_of(inputs, targets, len(splits))
    table, units = np.zeros(shape, np.float32), np.zeros((*shape[:2], 2))
    if not table.size:
        return Means(table, units)
    if earlier is not None:
        table[:], units[:] = earlier.table[..., NO_INNER_FOLD:], earlier.units
    columns = np.column_stack(_entries(inputs)).tolist()
    for split in range(len(splits)):
        rows = splits.of(split, TRAIN)
        inner_folds = training_inner_folds(splits, split)
        for target, values in enumerate(_values_to_average(targets, y[rows])):
            if not (known := ~np.isnan(values)).any():
                continue
            counted, values = rows[known], values[known]
            if is_robust[split] and (middle := without_outliers(values)) is not None:
                values = values.clip(middle[0], middle[-1])
            weights = np.ones(len(counted)) if weight is None else weight[counted].astype(float)
            weights /= weights.mean()
            if is_first := units[split, target, 1] == 0:
                mean = values[0] + np.average(values - values[0], weights=weights)
                units[split, target] = mean, std_of(values)
            centre, scale = units[split, target]
            values = (values - centre) / (scale or 1)
            for column, start, count in columns:
                level = np.nan_to_num(x[counted, column], nan=MISSING_LEVEL)
                entry = (level - MISSING_LEVEL).astype(np.intp)
                cell = entry * INNER_FOLDS + inner_folds[known]
                found = _smoothed(cell, count, values, weights, is_first)
                seen = np.unique(entry[entry < count - 1])  # The last entry is for unknown levels.
                # If no level is in two groups, the training rows all read zero, and the networks
                # never learn this input. Other rows must then read zero too.
                is_read = not len(splits.groups) or found[entry, inner_folds[known]].any()
                table[split, target, start + seen] = found[seen] * is_read
    return Means(table, units)


def forget(means: Means, inputs: Inputs, lacks: Mask[SPLITS, INPUTS]) -> None:
    """Make the levels whose flags a split `lacks` read zero there, as unknown levels do."""
    for column, of_column in entries(inputs).items():
        flags = np.flatnonzero((inputs.source == column) & (inputs.level >= 0))
        split, at = lacks[:, flags].nonzero()
        means.table[split, :, of_column[inputs.level[flags[at]] - MISSING_LEVEL]] = 0


def _values_to_average(targets: Targets, y: Floats[ROWS, TARGETS]) -> Iterator[Floats[ROWS]]:
    if mean_count(targets) == targets.width:
        return iter(y.T.astype(np.float64))
    labels = y[:, 0]
    return (np.where(np.isnan(labels), np.nan, labels == c) for c in range(mean_count(targets)))


def _smoothed(
    cell: Ints[ROWS], entries: int, values: Floats[ROWS], weights: Floats[ROWS], recentres: bool
) -> Floats[N, N]:
    """Return the means by entry and by left-out inner fold. `cell` is a flat index of the two.

    If these same rows set the centre, `recentres` computes it again without each inner fold.
    """
    is_kept = 1 - np.eye(INNER_FOLDS, INNER_FOLDS + 1)
    total, count = (
        np.bincount(cell, terms, entries * INNER_FOLDS).reshape(entries, INNER_FOLDS) @ is_kept
        for terms in (values * weights, weights)
    )
    rows = count.sum(axis=0)
    overall = total.sum(axis=0) / np.where(rows > 0, rows, 1) if recentres else 0
    return (total - count * overall) / (count + SMOOTHING)
