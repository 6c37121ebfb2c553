"""Works out which rows of the user's data a member used."""

from typing import NamedTuple

import numpy as np

from vmapnets._data.splits import TEST, TRAIN, VALIDATION
from vmapnets._model.roster import Member
from vmapnets._rules import hashing
from vmapnets._state.record import Record
from vmapnets._util.arrays import ROWS, Ints, Mask


class MemberRows(NamedTuple):
    """What `Study.rows` returns: row numbers of X or, with `vn.EACH`, of the member's dataset.

    Attributes:
        train: The rows that it trained on. With `bootstrap`, this is the resample.
        validation: The rows that decided when it stopped. They are those of X_val, if it was given.
        test: The test rows of its fold, or none without `cv`.
    """

    train: Ints[ROWS]
    validation: Ints[ROWS]
    test: Ints[ROWS]


def member_rows(record: Record, member: Member) -> MemberRows:
    row, splits = record.roster.members[member], record.splits
    first = splits.first_rows[row["key"]] if len(splits.first_rows) else 0
    parts = (splits.of(row["split"], part) for part in (TRAIN, VALIDATION, TEST))
    train, validation, test = (rows.astype(np.int64) - first for rows in parts)
    if record.roster.settings.value("bootstrap", row["settings"]):
        train = train[_resample(record, member)]
    return MemberRows(train, validation, test)


def out_of_bag(record: Record, member: Member) -> Mask[ROWS]:
    """Return a mask over the member's training rows, of those that its resample never drew."""
    drawn = _resample(record, member)
    return np.bincount(drawn, minlength=len(drawn)) == 0


def _resample(record: Record, member: Member) -> Ints[ROWS]:
    """Return the positions that the member's bootstrap draws from its split's training rows."""
    row = record.roster.members[member]
    count, key = record.splits.count[row["split"], TRAIN], hashing.seed_keys(row["seed"][None])
    return hashing.resampled(key, np.arange(count, dtype=np.uint32), np.uint32(count))
