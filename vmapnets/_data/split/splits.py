"""Folds and their validation rows, all reduced to lists of row numbers."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from vmapnets._data.split.folds import NO_ROWS, Fold, FoldMaker, require_lists, row_numbers
from vmapnets._rules import hashing
from vmapnets._rules.language import Count
from vmapnets._settings.options import CrossValidation, Last, Validation
from vmapnets._util import checks
from vmapnets._util.arrays import ROWS, SPLITS, Ints, Mask, N

# The lists of a split. SAMPLE is the training rows that training scores are taken on.
TRAIN, SAMPLE, VALIDATION, TEST = range(4)
SAMPLE_ROWS = 1000
MOST_SPACED = 2**16  # rows that an engine can take evenly spaced from a longer list

_AUTO_FRACTION, _AUTO_MIN_ROWS = 0.2, 20

# What is held out for validation. A float is a fraction, and a mask is over all rows.
_Rule = Literal["auto"] | float | Last | Mask[ROWS] | None


@dataclass(frozen=True)
class Splits:
    """A split is one key and fold; they are numbered key * folds + fold."""

    rows: Ints[ROWS]  # every list, end to end
    start: Ints[SPLITS, N]  # of each of a split's four lists
    count: Ints[SPLITS, N]

    def __len__(self) -> int:
        return len(self.start)

    def of(self, split: int, part: int) -> Ints[ROWS]:
        start = self.start[split, part]
        return self.rows[start : start + self.count[split, part]]

    def check(self, rows: int, validation_rows: int) -> None:
        """Engines do not check row numbers, and these may have come from a file."""
        sizes = np.array([rows, rows, validation_rows, rows], np.int32)
        limits = np.repeat(np.tile(sizes, len(self)), self.count.reshape(-1))
        if ((self.rows < 0) | (self.rows >= limits)).any():
            raise ValueError("The study's splits name rows that the data does not have.")

    def all_of(self, part: int) -> Ints[ROWS]:
        """This part of every split, end to end."""
        if len(self) == 1:
            return self.of(0, part)
        return np.concatenate([self.of(split, part) for split in range(len(self))])


@dataclass(frozen=True)
class Splitter(FoldMaker):
    """Each key is split as if its rows were all the data."""

    def split(
        self, validation: Validation, cv: CrossValidation, validation_data_rows: int
    ) -> tuple[Splits, int]:
        """The splits and the number of folds. `validation_data_rows` is the length of an X_val."""
        rule = None if validation_data_rows else self._validation_rule(validation, cv)
        folds = self.folds_by_key(cv)
        fold_count = max(map(len, folds))
        lists = []
        for of_key in folds:
            for rows, test in of_key + [(NO_ROWS, NO_ROWS)] * (fold_count - len(of_key)):
                train, val = self._train_and_validation(rows, rule, may_repeat=cv is not None)
                val = (
                    np.arange(validation_data_rows, dtype=np.int32) if validation_data_rows else val
                )
                lists += [train, train[spaced(len(train), SAMPLE_ROWS)], val, test]
        count = np.array([len(rows) for rows in lists], np.int64)
        require_lists(count.sum())
        start = np.cumsum(count) - count
        rows = np.concatenate(lists, dtype=np.int32)
        return Splits(rows, start.reshape(-1, 4), count.reshape(-1, 4)), fold_count

    def _train_and_validation(self, rows: Ints[ROWS], rule: _Rule, may_repeat: bool) -> Fold:
        """Rows of no weight are in neither. Only a rule that goes by place counts them."""
        if not isinstance(rule, Last | np.ndarray):
            rows = self.weighted(rows)
        if may_repeat and rule is not None and _has_repeats(rows):  # all copies go one way
            distinct = rows[np.sort(np.unique(rows, return_index=True)[1])]
            held = np.isin(rows, distinct[self._validation_mask(distinct, rule)])
        else:
            held = self._validation_mask(rows, rule)
        train = rows[~held] if held.any() else rows
        if len(rows) and not len(train) and self.keys is None:
            raise ValueError("validation takes every row, and leaves none to train on.")
        return self.weighted(train), self.weighted(rows[held])

    def _validation_rule(self, validation: Any, cv: object) -> _Rule:
        if isinstance(validation, Last) and isinstance(cv, Integral):
            raise ValueError(
                "vn.last is for ordered rows, and an int cv shuffles them. "
                "Pass a splitter such as sklearn.model_selection.TimeSeriesSplit."
            )
        if validation is None or isinstance(validation, Last):
            return validation
        if isinstance(validation, str):
            checks.choice("validation", validation, ["auto"])
            return "auto"
        if isinstance(validation, Real):
            name = "validation, a fraction of the rows (None for no validation),"
            return checks.number(name, validation, below=1, positive=True)
        if cv is not None:
            raise ValueError(
                "cv cannot be combined with validation indices or a mask, which would overlap "
                "the test rows. Pass a fraction."
            )
        mask = np.zeros(len(self.x), bool)
        mask[row_numbers("validation", validation, len(self.x))] = True
        return mask

    def _validation_mask(self, rows: Ints[ROWS], rule: _Rule) -> Mask[ROWS]:
        if isinstance(rule, np.ndarray):
            return rule[rows]
        if isinstance(rule, str):
            rule = _AUTO_FRACTION if len(rows) >= _AUTO_MIN_ROWS else None
        if rule is None or len(rows) < 2:
            return np.zeros(len(rows), bool)
        if self.groups is None:
            return self._choose(self.strata(rows), rule)
        # Whole groups are chosen, in the order of their last rows, each with that row's class.
        _, from_end, group = np.unique(self.groups[rows[::-1]], True, True)
        order = np.argsort(-from_end)
        chosen = self._choose(self.strata(rows[::-1][from_end[order]]), rule)
        return chosen[np.argsort(order)][group][::-1]

    def _choose(self, strata: Ints[N], rule: float | Last) -> Mask[N]:
        """A share of the units, in proportion from each stratum and never all of one."""
        units = len(strata)
        fraction = rule.fraction if isinstance(rule, Last) else rule
        wanted = min(max(1, round(fraction * units)), units - 1)
        if isinstance(rule, Last):
            return np.arange(units, dtype=np.int32) >= units - wanted
        sizes = np.bincount(strata) if self.stratify else np.array([units])
        exact = sizes * (wanted / units)
        quota = (exact + 1e-9).astype(np.int64)
        spare = [s for s in np.argsort(quota - exact, kind="stable") if quota[s] + 1 < sizes[s]]
        quota[spare[: wanted - quota.sum()]] += 1
        key = hashing.seed_keys(np.array([self.seed]))
        inner_folds = np.arange(units, dtype=np.uint32)
        for start in range(0, units, 2**18):
            inner_folds[start : start + 2**18] = hashing.fold(
                key, inner_folds[start : start + 2**18]
            )
        if len(sizes) == 1:  # which needs no sort. No two lots are equal
            return inner_folds < np.partition(inner_folds, quota[0])[quota[0]]
        order = np.lexsort((inner_folds, strata))
        chosen = np.zeros(units, bool)
        for start, count in zip(np.cumsum(sizes) - sizes, quota, strict=True):
            chosen[order[start : start + count]] = True
        return chosen


def spaced(count: int, most: int) -> Ints[N]:
    """At most `most` evenly spaced positions among `count`."""
    if count <= most:
        return np.arange(count)
    return spaced_position(np.arange(most), count, max(most, 1))


def spaced_position(index: Count, count: Count, taken: Count) -> Count:
    """`index * count // taken`, for engines too.

    It stays within 32 bits if `taken` is at most MOST_SPACED or is all of `count`.
    """
    return index * (count // taken) + index * (count % taken) // taken


def _has_repeats(rows: Ints[ROWS]) -> bool:
    return not (rows[1:] > rows[:-1]).all() and len(np.unique(rows)) < len(rows)
