"""Defines the Record, which is all that a study knows apart from its data."""

import math
from dataclasses import dataclass, replace

import numpy as np

from vmapnets._data.dataset import Dataset, Table
from vmapnets._data.matrices import checksum, column_checksums
from vmapnets._data.splits import (
    MOST_SPACED,
    NO_ROWS,
    SAMPLE,
    TEST,
    VALIDATION,
    Splits,
    spaced_in_each,
)
from vmapnets._model.fitted import FittedModel
from vmapnets._model.roster import Roster
from vmapnets._settings.functions import Function
from vmapnets._settings.options import RunOptions, StudyOptions
from vmapnets._state.seen_rows import MOST_MARKS, SeenRows
from vmapnets._state.state import State
from vmapnets._util.arrays import COLUMNS, MEMBERS, ROWS, SPLITS, TARGETS, Floats, Ints, N
from vmapnets._util.grouping import offsets

# A study keeps about `_VALUES` held-out outputs, and each member's share of them is in `_RANGE`.
_VALUES, _RANGE = 2**25, (256, MOST_SPACED)


@dataclass(frozen=True)
class HeldOut:
    """The rows on which `State.held_out` keeps outputs, so that a greedy ensemble needs no data."""

    part: int  # test rows, else validation rows, else training rows
    most: int  # the most rows that are kept of one split
    y: Floats[ROWS, TARGETS]  # the targets of one split after another
    weight: Floats[ROWS]

    def stretches(self, splits: Splits) -> tuple[Ints[SPLITS], Ints[SPLITS]]:
        """Return where each split's rows start in `y` and `weight`, and how many they are."""
        sizes = np.minimum(splits.originals.count[:, self.part], self.most)
        return np.tile(offsets(sizes), splits.copies), np.tile(sizes, splits.copies)


@dataclass(frozen=True)
class Record:
    roster: Roster
    state: State
    options: StudyOptions
    splits: Splits
    validation_data: Table | None  # (X_val, y_val), for `train_more`
    held_out: HeldOut
    checksums: tuple[str, str]  # one of X, and one of y, sample_weight and per
    epochs: Ints[MEMBERS, N]  # where each member's schedule starts and ends
    seen: SeenRows
    run: RunOptions
    # A frame has a checksum for each column, by which studies that read different columns are
    # compared. Once such studies are joined, their checksum of X may be "".
    column_checksums: Ints[COLUMNS]
    scorer: Function | None = None  # the custom scorer that `options.metric` names
    pretrained: FittedModel | None = None

    def with_checksum_of(self, x: Floats[ROWS, COLUMNS]) -> "Record":
        """Fill in the checksum of X, if the record lacks one and `x` has the right columns."""
        if self.checksums[0] or not np.array_equal(column_checksums(x), self.column_checksums):
            return self
        return replace(self, checksums=(checksum(x), self.checksums[1]))

    def has_the_rows_of(self, table: Table) -> bool:
        """Recognise the same rows in the same order, by X or by a y too varied to recur."""
        if checksum(table.x) == self.checksums[0]:
            return True
        if len(self.column_checksums):  # A column that is not read has the checksum 0.
            own = column_checksums(table.x)
            if np.array_equal(own, self.column_checksums * (own != 0)):
                return True
        is_same_y, y = checksum(table.y) == self.checksums[1].split()[0], table.y[:MOST_MARKS]
        return is_same_y and 2 * len(np.unique(y)) > max(y.size, 20)

    def held_out_rows(self) -> Ints[ROWS]:
        """Return the number of each row of `held_out`."""
        return _kept_rows(self.splits, self.held_out.part, self.held_out.most)

    def take(self, members: Ints[MEMBERS]) -> "Record":
        roster, state = self.roster.take(members), self.state.take(members)
        return replace(self, roster=roster, state=state, epochs=self.epochs[members])


def choose_held_out(roster: Roster, data: Dataset, options: StudyOptions) -> HeldOut:
    count = data.splits.originals.count
    part = TEST if options.cv else VALIDATION if count[:, VALIDATION].any() else SAMPLE
    most = most_rows(roster, options, part)
    rows = _kept_rows(data.splits, part, most)
    table = data.table_of(part)
    weight = np.ones(len(rows), np.float32) if table.weight is None else table.weight[rows]
    return HeldOut(part, most, table.y[rows].astype(np.float64), weight)


def _kept_rows(splits: Splits, part: int, most: int) -> Ints[ROWS]:
    counts = splits.originals.count[:, part]
    return splits.all_of(part)[spaced_in_each(counts, most)] if most else NO_ROWS


def most_rows(roster: Roster, options: StudyOptions, part: int) -> int:
    """Return how many held-out rows of a split to keep outputs for.

    It is a power of two, so that a larger study's rows are among a smaller one's.
    """
    is_bagged = any(roster.settings.values["bootstrap"])
    if options.keep == "scores" or (part == SAMPLE and not is_bagged):
        return 0
    outputs = max(architecture.outputs for architecture in roster.architectures)
    values = np.clip(_VALUES / len(roster), *_RANGE)
    return 2 ** round(math.log2(max(1, values / outputs)))
