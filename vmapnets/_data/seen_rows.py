"""Which rows a study has trained on, so that later data cannot pass them off as held out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from vmapnets._data import matrices
from vmapnets._data.dataset import Table
from vmapnets._data.split.splits import TRAIN, Splits, spaced
from vmapnets._rules import hashing
from vmapnets._util.arrays import ROWS, Ints

MOST_MARKS = 2**18  # of more rows, an even sample is marked
_STRAY_TWINS = 2  # that even fine-grained data has


@dataclass(frozen=True)
class SeenRows:
    """A mark is a 64-bit hash of a row's values, targets and key."""

    marks: Ints[ROWS]  # uint64
    is_complete: bool  # False where the first release, which kept no marks, did some training
    # Rows that were trained on are in the present training lists at other places, so a member's
    # resample no longer says which rows it has not seen.
    is_redrawn: bool
    chance: float = 0.0  # that a row which is new has one of the marks all the same

    def overlap(self, table: Table, keys: Ints[ROWS] | None, rows: Ints[ROWS]) -> tuple[int, float]:
        """How many of these rows have a mark, and the most that new rows would have by chance."""
        if not len(rows):
            return 0, 0.0
        _, _, in_table, sampled = _census(table, keys)
        # Few earlier rows may have shown no twins, and so say little of how coarse the data is.
        chance = max(self.chance, in_table * min(1, len(self.marks) / sampled))
        expected = chance * len(rows)
        found = int(np.isin(_marks(table, keys, rows), self.marks).sum())
        return found, 1.1 * expected + 4 * math.sqrt(expected) + _STRAY_TWINS

    def has_some(self, table: Table, keys: Ints[ROWS] | None, rows: Ints[ROWS]) -> bool:
        found, by_chance = self.overlap(table, keys, rows)
        return found > by_chance

    def and_training(self, table: Table, keys: Ints[ROWS] | None, splits: Splits) -> "SeenRows":
        """With these training rows as well."""
        is_trained = np.zeros(len(table.x), bool)
        for split in range(len(splits)):
            is_trained[splits.of(split, TRAIN)] = True
        rows, marks, chance, _ = _census(table, keys)
        marks = np.concatenate([self.marks, marks[is_trained[rows]]])
        chance = min(1.0, self.chance + chance)
        return replace(self, marks=marks[spaced(len(marks), MOST_MARKS)], chance=chance)


NOTHING = SeenRows(np.zeros(0, np.uint64), is_complete=True, is_redrawn=False)
UNKNOWN = replace(NOTHING, is_complete=False)


def united(parts: Sequence[SeenRows]) -> SeenRows:
    """Of studies that are joined. Without any parts, nothing is known."""
    if not parts:
        return UNKNOWN
    marks = np.unique(np.concatenate([part.marks for part in parts]))
    return SeenRows(
        marks[spaced(len(marks), MOST_MARKS)],
        is_complete=all(part.is_complete for part in parts),
        is_redrawn=any(part.is_redrawn for part in parts),
        chance=max(part.chance for part in parts),
    )


def _census(table: Table, keys: Ints[ROWS] | None) -> tuple[Ints[ROWS], Ints[ROWS], float, int]:
    """The rows that occur once, their marks, the chance that a new row has one, and of how many.

    Coarse data has equal rows by nature, which tell nothing. By Good and Turing's estimate, a new
    row equals one of the single rows as often as a row here has exactly one twin.
    """
    sample = spaced(len(table.x), MOST_MARKS)
    marks, first, count = np.unique(_marks(table, keys, sample), True, return_counts=True)
    chance = 2 * int((count == 2).sum()) / len(sample)
    return sample[first[count == 1]], marks[count == 1], chance, len(sample)


def _marks(table: Table, keys: Ints[ROWS] | None, rows: Ints[ROWS]) -> Ints[ROWS]:
    """Of the values as float32, so that the type they come in does not matter."""
    width = table.x.shape[1] + table.y.shape[1] + 1
    halves = hashing.mix(np.arange(1, 2 * width + 1, dtype=np.uint32))
    factors, marks = halves.view(np.uint64) | np.uint64(1), np.empty(len(rows), np.uint64)
    for part in matrices.chunks(len(rows), width):
        some = rows[part]
        key = np.zeros(len(some)) if keys is None else keys[some]
        with np.errstate(over="ignore"):  # columns that no member reads are not checked
            block = np.concatenate([table.x[some], table.y[some], key[:, None]], 1, dtype="f4")
        block[np.isnan(block)] = np.nan
        marks[part] = hashing.mix(block.view(np.uint32)).astype(np.uint64) @ factors
    return marks
