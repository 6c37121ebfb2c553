"""Detects rows that a study has trained on, so that later data cannot pass them off as held out.

A study keeps a *mark* of each training row: a 64-bit hash of its values, targets and key.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np

from vmapnets._data import matrices
from vmapnets._data.dataset import Dataset, Table
from vmapnets._data.splits import TRAIN, VALIDATION, Splits, spaced
from vmapnets._model.roster import Roster
from vmapnets._rules import hashing
from vmapnets._util import checks
from vmapnets._util.arrays import ROWS, Data, Ints

if TYPE_CHECKING:
    from vmapnets._state.record import Record

MOST_MARKS = 2**18  # If there are more rows, an evenly spaced sample is marked.
_STRAY_TWINS = 2  # Even fine-grained data has this many duplicate rows by chance.


@dataclass(frozen=True)
class SeenRows:
    marks: Ints[ROWS]  # uint64
    is_complete: bool  # This is False if the first release, which kept no marks, did some training.
    # Earlier training rows have moved within the training lists, so a member's resample does not
    # say which rows it has never seen.
    is_redrawn: bool
    chance: float = 0.0  # the probability that a new row has one of the marks all the same

    def overlap(self, table: Table, keys: Ints[ROWS] | None, rows: Ints[ROWS]) -> tuple[int, float]:
        """Return how many of these rows have a mark, and the most that chance would explain."""
        if not len(rows):
            return 0, 0.0
        _, _, in_table, sampled = _census(table, keys)
        # If the earlier rows were few, their lack of duplicates says little about the data.
        chance = max(self.chance, in_table * min(1, len(self.marks) / sampled))
        expected = chance * len(rows)
        found = int(np.isin(_marks(table, keys, rows), self.marks).sum())
        return found, 1.1 * expected + 4 * math.sqrt(expected) + _STRAY_TWINS

    def has_some(self, table: Table, keys: Ints[ROWS] | None, rows: Ints[ROWS]) -> bool:
        found, by_chance = self.overlap(table, keys, rows)
        return found > by_chance

    def and_training(self, table: Table, keys: Ints[ROWS] | None, splits: Splits) -> "SeenRows":
        """Return a copy that also has the marks of the training rows in `splits`."""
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
    """Merge the marks of studies that are joined. Without any parts, nothing is known."""
    if not parts:
        return UNKNOWN
    marks = np.unique(np.concatenate([part.marks for part in parts]))
    return SeenRows(
        marks[spaced(len(marks), MOST_MARKS)],
        is_complete=all(part.is_complete for part in parts),
        is_redrawn=any(part.is_redrawn for part in parts),
        chance=max(part.chance for part in parts),
    )


def seen_after(
    record: "Record",
    data: Dataset,
    keys: Ints[ROWS] | None,
    checksums: tuple[str, str],
    validation: object,
) -> SeenRows:
    """Add the training rows of `data`, and warn if its validation rows were trained on before."""
    if not record.state.progress["updates"].any():
        return NOTHING.and_training(data.table, keys, data.splits)
    in_place = _has_the_same_rows(record, data, checksums)
    if len(data.splits.all_of(VALIDATION)):
        _check_validation(record, data, keys, in_place, isinstance(validation, str | Real))
    is_bagged = any(record.roster.settings.values["bootstrap"])
    is_redrawn = record.seen.is_redrawn or (is_bagged and _redraws(record, data, keys, in_place))
    return replace(record.seen.and_training(data.table, keys, data.splits), is_redrawn=is_redrawn)


def warn_if_trained_on(roster: Roster, seen: SeenRows, X: Data, y: Data, per: Data | None) -> None:
    """Warn if the rows for a calibration include some that were trained on."""
    schema = roster.schema
    table = Table.checked(schema.inputs.encoded(X, roster.inputs_used()), schema.targets.matrix(y))
    if seen.has_some(table, schema.key_codes(per, len(table.x)), np.arange(len(table.x))):
        checks.warn(
            "Some of these rows were trained on, so the calibrated Ensemble will be too sure of "
            "itself. Calibrate on rows that were kept out of train."
        )


def _census(table: Table, keys: Ints[ROWS] | None) -> tuple[Ints[ROWS], Ints[ROWS], float, int]:
    """Return the unique rows, their marks, the chance that a new row has one, and the sample size.

    Coarse data has equal rows by nature, and they prove nothing. By Good and Turing's estimate, a
    new row equals one of the unique rows as often as a row here has exactly one twin.
    """
    sample = spaced(len(table.x), MOST_MARKS)
    marks, first, count = np.unique(_marks(table, keys, sample), True, return_counts=True)
    chance = 2 * int((count == 2).sum()) / len(sample)
    return sample[first[count == 1]], marks[count == 1], chance, len(sample)


def _marks(table: Table, keys: Ints[ROWS] | None, rows: Ints[ROWS]) -> Ints[ROWS]:
    """Hash the rows as float32, so that the type of their values does not matter."""
    width = table.x.shape[1] + table.y.shape[1] + 1
    halves = hashing.mix(np.arange(1, 2 * width + 1, dtype=np.uint32))
    factors, marks = halves.view(np.uint64) | np.uint64(1), np.empty(len(rows), np.uint64)
    for part in matrices.chunks(len(rows), width):
        some = rows[part]
        key = np.zeros(len(some)) if keys is None else keys[some]
        with np.errstate(over="ignore"):  # Columns that no member reads were never checked.
            block = np.concatenate([table.x[some], table.y[some], key[:, None]], 1, dtype="f4")
        block[np.isnan(block)] = np.nan
        marks[part] = hashing.mix(block.view(np.uint32)).astype(np.uint64) @ factors
    return marks


def _has_the_same_rows(record: "Record", data: Dataset, checksums: tuple[str, str]) -> bool:
    """Recognise the same rows in the same order, by X or by a y too varied to recur by chance."""
    if checksums[0] == record.checksums[0]:
        return True
    is_same_y, y = checksums[1].split()[0] == record.checksums[1].split()[0], data.table.y
    return is_same_y and 2 * len(np.unique(y[:MOST_MARKS])) > max(y[:MOST_MARKS].size, 20)


def _check_validation(
    record: "Record", data: Dataset, keys: Ints[ROWS] | None, in_place: bool, is_drawn: bool
) -> None:
    seen, held = record.seen, data.splits.all_of(VALIDATION)
    found, by_chance = seen.overlap(data.table_of(VALIDATION), keys, held)
    is_old = found > by_chance
    if not data.validation_data and in_place:
        is_old |= bool(np.isin(held, record.splits.all_of(TRAIN)).any())
    elif is_drawn and found:  # A few rows prove little, but they were drawn from the others.
        is_old |= seen.has_some(data.table, keys, data.splits.all_of(TRAIN))
    is_known = seen.is_complete or (in_place and not record.epochs[:, 0].any())
    if is_old:
        checks.warn(
            "Some of the validation rows were trained on before, so their scores are optimistic. "
            "Pass a mask of rows that are new, or that were validation rows then."
        )
    elif not is_known and not data.validation_data:
        checks.warn(
            "This study was saved without a record of its rows. If it trained on some of the "
            "validation rows, their scores are optimistic."
        )


def _redraws(record: "Record", data: Dataset, keys: Ints[ROWS] | None, in_place: bool) -> bool:
    """Return whether a bootstrap of the new training lists would resample earlier rows anew."""
    before, rows = record.splits, data.splits.all_of(TRAIN)
    if not in_place:
        return record.seen.has_some(data.table, keys, rows)
    has_same_counts = np.array_equal(data.splits.count[:, TRAIN], before.count[:, TRAIN])
    return not (has_same_counts and np.array_equal(rows, before.all_of(TRAIN)))
