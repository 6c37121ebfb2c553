"""Detects rows that a study has trained on, so that later data cannot pass them off as held out.

A study keeps a *mark* of each training row: a 64-bit hash of its values, targets and key. Later
data may lack columns that only some members read, so a row has a mark for each of a few *views*,
which are sets of columns.
"""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vmapnets._data import matrices
from vmapnets._data.dataset import Dataset, Schema, Table
from vmapnets._data.read import labels
from vmapnets._data.read.datasets import RowKeys
from vmapnets._data.splits import TRAIN, VALIDATION, Splits, spaced
from vmapnets._model.roster import widest_selections
from vmapnets._rules import hashing
from vmapnets._settings.mlp_table import Settings
from vmapnets._util import checks
from vmapnets._util.arrays import (
    COLUMNS,
    LEVELS,
    MEMBERS,
    ROWS,
    Data,
    Floats,
    Ints,
    Mask,
    N,
    Values,
)

if TYPE_CHECKING:
    from vmapnets._state.record import Record

MOST_MARKS = 2**18  # If there are more rows, an evenly spaced sample is marked.
_STRAY_TWINS = 2  # Even fine-grained data has this many duplicate rows by chance.
_MOST_VIEWS = 32  # With more selections of columns than this, one view of y alone stands for them.


@dataclass(frozen=True)
class SeenRows:
    marks: Ints[ROWS]  # uint64, of all the views together
    views: Mask[N, COLUMNS]
    chances: Floats[N]  # the probability that a new row has one of a view's marks all the same
    is_complete: bool  # This is False if the first release, which kept no marks, did some training.
    # Earlier training rows have moved within the training lists, so a member's resample does not
    # say which rows it has never seen.
    is_redrawn: bool = False

    @classmethod
    def nothing(cls, settings: Settings, schema: Schema, is_array: bool = False) -> "SeenRows":
        """Choose views for these MLPs. An array has values even in columns that none reads."""
        inputs = schema.inputs
        views = [np.ones(inputs.width, bool)] * is_array
        own = [inputs.source[chosen] for chosen in widest_selections(settings, schema)[0]]
        own = list({frozenset(columns.tolist()): columns for columns in own}.values())
        for columns in (inputs.source, *(own if len(own) <= _MOST_VIEWS else [own[0][:0]])):
            views.append(np.bincount(columns, minlength=inputs.width) > 0)
        distinct = np.array(list({view.tobytes(): view for view in views}.values()))
        return cls(np.zeros(0, np.uint64), distinct, np.zeros(len(distinct)), is_complete=True)

    def overlap(
        self, table: Table, keys: Ints[ROWS] | None, rows: Ints[ROWS], view: int
    ) -> tuple[int, float]:
        """Return how many of these rows have a mark, and the most that chance would explain."""
        if not len(rows):
            return 0, 0.0
        _, _, in_table, sampled = _census(table, keys, self.views[view])
        # If the earlier rows were few, their lack of duplicates says little about the data.
        chance = max(self.chances[view], in_table * min(1, len(self.marks) / sampled))
        expected = chance * len(rows)
        found = int(np.isin(_marks(table, keys, rows, self.views[view]), self.marks).sum())
        return found, 1.1 * expected + 4 * math.sqrt(expected) + _STRAY_TWINS

    def widest(self, views: Iterable[int]) -> list[int]:
        """Leave out the views that lie within another, in which new rows would more often match."""
        kept: list[int] = []
        for view in sorted(views, key=lambda view: -self.views[view].sum()):
            if not (self.views[kept] >= self.views[view]).all(axis=1).any():
                kept.append(view)
        return kept

    def overlaps(
        self, table: Table, keys: Ints[ROWS] | None, rows: Ints[ROWS]
    ) -> list[tuple[int, float]]:
        return [self.overlap(table, keys, rows, v) for v in self.widest(range(len(self.views)))]

    def has_some(self, table: Table, keys: Ints[ROWS] | None, rows: Ints[ROWS]) -> bool:
        return any(found > by_chance for found, by_chance in self.overlaps(table, keys, rows))

    def and_training(self, table: Table, keys: Ints[ROWS] | None, splits: Splits) -> "SeenRows":
        """Return a copy that also has the marks of the training rows in `splits`."""
        is_trained, found, chances = np.zeros(len(table.x), bool), [self.marks], self.chances.copy()
        for _, trained in splits.originals.blocks(TRAIN, 1):
            is_trained[trained.astype(np.intp)] = True  # NumPy is slow to index by int32.
        for number, view in enumerate(self.views):
            rows, marks, chance, _ = _census(table, keys, view)
            found.append(marks[is_trained[rows]])
            chances[number] = min(1.0, chances[number] + chance)
        marks = np.concatenate(found)
        return replace(self, marks=marks[spaced(len(marks), MOST_MARKS)], chances=chances)


def united(parts: Sequence[SeenRows]) -> SeenRows:
    """Merge the marks of studies that are joined."""
    marks = np.unique(np.concatenate([part.marks for part in parts]))
    views, which = np.unique(np.vstack([part.views for part in parts]), axis=0, return_inverse=True)
    chances = np.zeros(len(views))
    np.maximum.at(chances, which.reshape(-1), np.concatenate([part.chances for part in parts]))
    return SeenRows(
        marks[spaced(len(marks), MOST_MARKS)],
        views,
        chances,
        is_complete=all(part.is_complete for part in parts),
        is_redrawn=any(part.is_redrawn for part in parts),
    )


def seen_after(
    record: "Record", data: Dataset, keys: Ints[ROWS] | None, validation: object
) -> SeenRows:
    """Add the training rows of `data`, and warn if its validation rows were trained on before."""
    if not (record.state.progress["updates"].any() or record.roster.members["past"].any()):
        nothing = SeenRows.nothing(record.roster.settings, record.roster.schema)
        return nothing.and_training(data.table, keys, data.splits)
    in_place = record.has_the_rows_of(data.table)
    if len(data.splits.all_of(VALIDATION)):
        _check_validation(record, data, keys, in_place, isinstance(validation, str | Real))
    is_bagged = any(record.roster.settings.values["bootstrap"])
    is_redrawn = record.seen.is_redrawn or (is_bagged and _redraws(record, data, keys, in_place))
    return replace(record.seen.and_training(data.table, keys, data.splits), is_redrawn=is_redrawn)


class Origin(NamedTuple):
    """What an Ensemble knows of a study that its networks came from. It is never saved."""

    schema: Schema
    seen: SeenRows
    keys: Ints[LEVELS]  # the study's keys whose networks the Ensemble has
    unseen: int  # how many marked rows these networks may have been kept from, by their folds

    @classmethod
    def of(cls, record: "Record", members: Ints[MEMBERS]) -> "Origin":
        table, unseen = record.roster.members[members], 0
        keys, first = np.unique(table["key"], return_index=True)
        if len(np.unique(table["fold"])) < record.options.folds:
            unseen = int(record.splits.count[table["split"][first], VALIDATION:].sum())
        return cls(record.roster.schema, record.seen, keys, unseen)

    def of_keys(self, keys: Values[LEVELS]) -> "Origin":
        assert self.schema.keys is not None
        return self._replace(
            keys=np.intersect1d(self.keys, labels.positions(self.schema.keys, keys))
        )

    def has_some(self, X: Data, y: Data, per: RowKeys) -> bool:
        """Return whether the networks were trained on some of these rows."""
        inputs, targets = self.schema.inputs, self.schema.targets.matrix(y)
        if per is None:
            keys = self.keys.repeat(len(targets))
        else:
            keys = self.schema.key_codes(per, len(targets))
        rows = np.flatnonzero(np.isin(keys, self.keys))
        readable = set(range(len(self.seen.views)) if len(rows) else ())
        checked: set[int] = set()
        while views := [view for view in self.seen.widest(readable) if view not in checked]:
            checked.add(view := views[0])
            try:
                with warnings.catch_warnings(action="ignore"):
                    x = inputs.encoded(X, np.flatnonzero(self.seen.views[view, inputs.source]))
            except (ValueError, TypeError):  # A column that others read may be absent, or odd.
                readable.remove(view)
                continue
            found, by_chance = self.seen.overlap(Table.checked(x, targets), keys, rows, view)
            if found > by_chance + self.unseen:
                return True
        return False


def _census(
    table: Table, keys: Ints[ROWS] | None, view: Mask[COLUMNS]
) -> tuple[Ints[ROWS], Ints[ROWS], float, int]:
    """Return the unique rows, their marks, the chance that a new row has one, and the sample size.

    Coarse data has equal rows by nature, and they prove nothing. By Good and Turing's estimate, a
    new row equals one of the unique rows as often as a row here has exactly one twin.
    """
    sample = spaced(len(table.x), MOST_MARKS)
    ordered = np.sort(marks := _marks(table, keys, sample, view))
    if not len(repeats := ordered[1:][ordered[1:] == ordered[:-1]]):
        return sample, marks, 0.0, len(sample)
    repeated, twins = np.unique(repeats, return_counts=True)
    pairs = int((twins == 1).sum()) + int(twins.max() > 1)  # Coarse data may lack any by luck.
    is_unique = repeated.take(np.searchsorted(repeated, marks), mode="clip") != marks
    return sample[is_unique], marks[is_unique], 2 * pairs / len(sample), len(sample)


def _marks(
    table: Table, keys: Ints[ROWS] | None, rows: Ints[ROWS], view: Mask[COLUMNS]
) -> Ints[ROWS]:
    """Hash the rows as float32, so that the type of their values does not matter."""
    width = table.x.shape[1] + table.y.shape[1] + 1
    halves = hashing.mix(np.arange(1, 2 * width + 1, dtype=np.uint32))
    factors, marks = halves.view(np.uint64) | np.uint64(1), np.empty(len(rows), np.uint64)
    for part in matrices.chunks(len(rows), 2 * width, matrices.IN_CACHE):
        some = rows[part]
        key = np.zeros(len(some)) if keys is None else keys[some]
        cells = (matrices.take_rows(each, some) for each in (table.x, table.y))
        with np.errstate(over="ignore"):  # Columns that no member reads were never checked.
            block = np.concatenate([*cells, key[:, None]], 1, dtype="f4")
        np.copyto(block, np.nan, where=np.isnan(block))
        block[:, np.flatnonzero(~view)] = 0
        marks[part] = hashing.mix(block.view(np.uint32)).astype(np.uint64) @ factors
    return marks


def _check_validation(
    record: "Record", data: Dataset, keys: Ints[ROWS] | None, in_place: bool, is_drawn: bool
) -> None:
    seen, held = record.seen, data.splits.all_of(VALIDATION)
    overlaps = seen.overlaps(data.table_of(VALIDATION), keys, held)
    is_old, has_any = any(n > by_chance for n, by_chance in overlaps), any(n for n, _ in overlaps)
    if not data.validation_data and in_place:
        is_old |= bool(np.isin(held, record.splits.all_of(TRAIN)).any())
    elif is_drawn and has_any:  # A few rows prove little, but they were drawn from the others.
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
    before, now, rows = record.splits.originals, data.splits.originals, data.splits.all_of(TRAIN)
    if not in_place:
        return record.seen.has_some(data.table, keys, rows)
    has_same_counts = np.array_equal(now.count[:, TRAIN], before.count[:, TRAIN])
    return not (has_same_counts and np.array_equal(rows, before.all_of(TRAIN)))
