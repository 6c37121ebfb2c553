"""The smoothed mean of the targets for each level, from each split's training rows.

A training row must not see its own target. So the training rows are dealt into *lots*, and each
level has a mean without each lot, and one over all of them for every other row.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vmapnets._data.encode import encodings
from vmapnets._data.read.inputs import MEAN, Extra, Inputs
from vmapnets._data.read.targets import Targets
from vmapnets._data.splits import SAMPLE, SAMPLE_ROWS, TRAIN, Splits, spaced
from vmapnets._rules import hashing
from vmapnets._util.arrays import COLUMNS, ROWS, SPLITS, TARGETS, Floats, Ints, N
from vmapnets._util.checks import require_memory

INNER_FOLDS = 5
NO_INNER_FOLD = INNER_FOLDS  # of a row that is not trained on
SMOOTHING = 5.0  # every level counts as having so many more rows, at the mean of all levels
MISSING_LEVEL = -1  # stands for a missing level, so that a level's entry is its number plus one

LevelMeans = Floats[SPLITS, TARGETS, N, N]  # float32, by entry and by lot
_MOST_MEANS = 2**31 - 1  # engines find them by 32-bit numbers


class Means(NamedTuple):
    table: LevelMeans
    units: Floats[SPLITS, TARGETS, N]  # the centre and the scale, which is 0 until a target varies


def mean_count(targets: Targets) -> int:
    """One for each column of y, or for each of over two classes."""
    classes = len(targets.levels[0]) if targets.task == "classification" else 0
    return classes if classes > 2 else targets.width


def extra_of(targets: Targets, per_target: bool) -> Extra:
    return Extra(MEAN, 1 if per_target else mean_count(targets))


def _entries(inputs: Inputs) -> tuple[Ints[COLUMNS], Ints[COLUMNS], Ints[COLUMNS]]:
    """The columns, their first entries, and their counts: a gap, each level, and a new level."""
    columns = np.unique(inputs.source[inputs.level == MEAN])
    counts = np.array([len(inputs.levels[j]) + 2 for j in columns], np.int64)  # type: ignore[arg-type]  # they have levels
    return columns, np.cumsum(counts) - counts, counts


def entries(inputs: Inputs) -> dict[int, Ints[N]]:
    """Of each column that has means."""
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
    """For inputs that are means: which target's, from a member's first; and level 0's entry."""
    columns, starts, _ = _entries(inputs)
    first = starts[np.searchsorted(columns, inputs.source[chosen])] - MISSING_LEVEL
    return encodings.parts(inputs)[chosen], first


def inner_folds_of(splits: Splits) -> Ints[ROWS]:
    """For each place in `splits.rows`, as uint8."""
    inner_folds = np.full(len(splits.rows), NO_INNER_FOLD, np.uint8)
    for split, (starts, counts) in enumerate(zip(splits.start, splits.count, strict=True)):
        own = training_inner_folds(splits.of(split, TRAIN))
        inner_folds[starts[TRAIN] :][: counts[TRAIN]] = own
        inner_folds[starts[SAMPLE] :][: counts[SAMPLE]] = own[spaced(len(own), SAMPLE_ROWS)]
    return inner_folds


def training_inner_folds(rows: Ints[ROWS]) -> Ints[ROWS]:
    """By place in the list, as it would be alone. All copies of a row are in one lot."""
    _, first, which = np.unique(rows, return_index=True, return_inverse=True)
    return hashing.inner_fold_at(first.astype(np.uint32), INNER_FOLDS)[which].astype(np.uint8)


def fit(
    inputs: Inputs,
    targets: Targets,
    x: Floats[ROWS, COLUMNS],
    y: Floats[ROWS, TARGETS],
    weight: Floats[ROWS] | None,
    splits: Splits,
    earlier: Means | None = None,
) -> Means:
    """Each is given as its distance from the mean of all levels, in standard deviations.

    Given `earlier` means, those two stay, since the networks have learned to read them. A level
    that no training row has keeps its earlier mean, or has zero.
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
        inner_folds = training_inner_folds(rows)
        for target, values in enumerate(_columns(targets, y[rows])):
            if not (known := ~np.isnan(values)).any():
                continue
            counted, values = rows[known], values[known]
            weights = np.ones(len(counted)) if weight is None else weight[counted].astype(float)
            weights /= weights.mean()
            if is_first := units[split, target, 1] == 0:
                units[split, target] = _units(values, weights)
            centre, scale = units[split, target]
            values = (values - centre) / (scale or 1)
            for column, start, count in columns:
                entry = (
                    np.nan_to_num(x[counted, column], nan=MISSING_LEVEL) - MISSING_LEVEL
                ).astype(np.intp)
                found = _smoothed(
                    entry * INNER_FOLDS + inner_folds[known], count, values, weights, is_first
                )
                seen = np.unique(entry[entry < count - 1])  # the last stands for any new level
                table[split, target, start + seen] = found[seen]
    return Means(table, units)


def _columns(targets: Targets, y: Floats[ROWS, TARGETS]) -> Iterator[Floats[ROWS]]:
    if mean_count(targets) == targets.width:
        return iter(y.T.astype(np.float64))
    labels = y[:, 0]
    return (np.where(np.isnan(labels), np.nan, labels == c) for c in range(mean_count(targets)))


def _units(values: Floats[ROWS], weights: Floats[ROWS]) -> tuple[float, float]:
    shifted = values - values[0]  # so that neither an offset nor a tiny size costs digits
    size = np.abs(shifted).max() or 1
    return values[0] + np.average(shifted, weights=weights), (shifted / size).std() * size


def _smoothed(
    cell: Ints[ROWS], entries: int, values: Floats[ROWS], weights: Floats[ROWS], recentres: bool
) -> Floats[N, N]:
    """By entry and by the lot that is left out. `cell` counts through both.

    A centre that these very rows set is found again without each lot.
    """
    is_kept = 1 - np.eye(INNER_FOLDS, INNER_FOLDS + 1)
    total, count = (
        np.bincount(cell, terms, entries * INNER_FOLDS).reshape(entries, INNER_FOLDS) @ is_kept
        for terms in (values * weights, weights)
    )
    rows = count.sum(axis=0)
    overall = total.sum(axis=0) / np.where(rows > 0, rows, 1) if recentres else 0
    return (total - count * overall) / (count + SMOOTHING)
