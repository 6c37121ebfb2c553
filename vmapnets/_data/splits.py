"""Keys, folds and validation rows, all reduced to lists of row numbers."""

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from vmapnets import _hashing
from vmapnets._settings import checks
from vmapnets._settings.options import Last

# The lists of a split. SAMPLE is the training rows that training scores are taken on.
TRAIN, SAMPLE, VALIDATION, TEST = range(4)
SAMPLE_ROWS = 1000

_AUTO_FRACTION, _AUTO_MIN_ROWS = 0.2, 20
_NONE = np.zeros(0, np.int32)

Fold = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Splits:
    """A split is one key and fold; they are numbered key * folds + fold."""

    rows: np.ndarray  # every list, end to end
    start: np.ndarray  # (splits, 4)
    count: np.ndarray  # (splits, 4)

    def __len__(self) -> int:
        return len(self.start)

    def of(self, split: int, part: int) -> np.ndarray:
        start = self.start[split, part]
        return self.rows[start : start + self.count[split, part]]


@dataclass(frozen=True)
class Splitter:
    """What decides the splits. Each key is split as if its rows were all the data."""

    x: np.ndarray
    y: np.ndarray
    stratify: bool
    keys: np.ndarray | None  # (rows,) from 0
    key_count: int
    groups: np.ndarray | None  # (rows,) from 0
    seed: int

    def split(self, validation: Any, cv: Any, separate_rows: int) -> tuple[Splits, int]:
        """The splits and the number of folds. `separate_rows` is the length of an X_val."""
        rule = None if separate_rows else self._validation_rule(validation, cv)
        cv = self._checked_cv(cv)
        folds = self._folds_by_key(cv)
        fold_count = max(map(len, folds))
        lists = []
        for of_key in folds:
            for rows, test in of_key + [(_NONE, _NONE)] * (fold_count - len(of_key)):
                held = self._validation_mask(rows, rule)
                train = rows[~held] if held.any() else rows
                if len(rows) and not len(train) and self.keys is None:
                    raise ValueError("validation takes every row, and leaves none to train on.")
                val = np.arange(separate_rows, dtype=np.int32) if separate_rows else rows[held]
                lists += [train, train[spaced(len(train), SAMPLE_ROWS)], val, test]
        count = np.array([len(rows) for rows in lists], np.int64)
        if count.sum() >= 2**31:
            raise ValueError(f"Rows times folds must be below 2**31; got {count.sum():,}.")
        start = np.cumsum(count) - count
        rows = np.concatenate(lists, dtype=np.int32)
        return Splits(rows, start.reshape(-1, 4), count.reshape(-1, 4)), fold_count

    def _rows_by_key(self) -> list[np.ndarray]:
        if self.keys is None:
            return [np.arange(len(self.x), dtype=np.int32)]
        sizes = np.bincount(self.keys, minlength=self.key_count)
        return np.split(np.argsort(self.keys, kind="stable").astype(np.int32), sizes.cumsum()[:-1])

    def _validation_rule(self, validation: Any, cv: Any) -> Any:
        """None, "auto", a fraction, Last, or a mask over all rows."""
        if isinstance(validation, Last) and isinstance(cv, Integral):
            raise ValueError(
                "vn.last is for ordered rows, and an int cv shuffles them. "
                "Pass a splitter such as sklearn.model_selection.TimeSeriesSplit."
            )
        if validation is None or isinstance(validation, Last):
            return validation
        if isinstance(validation, str):
            return checks.choice("validation", validation, ["auto"])
        if isinstance(validation, Real):
            name = "validation, a fraction of the rows (None for no validation),"
            return checks.number(name, validation, below=1, positive=True)
        if cv is not None:
            raise ValueError(
                "cv cannot be combined with validation indices or a mask, which would overlap "
                "the test rows. Pass a fraction."
            )
        mask = np.zeros(len(self.x), bool)
        mask[_row_numbers("validation", validation, len(self.x))] = True
        return mask

    def _checked_cv(self, cv: Any) -> Any:
        if isinstance(cv, Real | str):
            return checks.integer("cv", cv, 2)
        if cv is None or (hasattr(cv, "split") and not isinstance(cv, type)):
            return cv
        folds = list(cv) if isinstance(cv, Iterable) else []
        if not folds or any(not hasattr(fold, "__len__") or len(fold) != 2 for fold in folds):
            raise ValueError(
                "cv must be an int, a splitter such as KFold(5), or a list of (train, test) "
                f"indices; got {reprlib.repr(cv)}."
            )
        if self.keys is not None:
            raise ValueError("per cannot be combined with listed folds. Pass an int or a splitter.")
        return folds

    def _folds_by_key(self, cv: Any) -> list[list[Fold]]:
        """A key that `cv` cannot split gets no folds."""
        if cv is None:
            return [[(rows, _NONE)] for rows in self._rows_by_key()]
        folds, cause = [], "it gave no folds."
        for rows in self._rows_by_key():
            try:
                pairs = cv if isinstance(cv, list) else list(self._ask_splitter(rows, cv))
            except ValueError as error:
                pairs, cause = [], str(error)
            folds.append([_checked_fold(rows, pair) for pair in pairs])
        if any(folds):
            return folds
        if self.keys is None:
            raise ValueError(f"cv={cv!r} cannot split {len(self.x)} rows: {cause}")
        raise ValueError(f"cv={cv!r} can split no key; fewer folds may help. For the last: {cause}")

    def _ask_splitter(self, rows: np.ndarray, cv: Any) -> Any:
        from sklearn import model_selection

        groups = None if self.groups is None else self.groups[rows]
        if not isinstance(cv, int):
            x = self.x if self.keys is None else self.x[rows]
            y = self.y[rows, 0] if self.y.shape[1] == 1 else self.y[rows]
            return cv.split(x, self._strata(rows) if self.stratify else y, groups)
        strata = self._strata(rows)
        sizes = np.bincount(strata, minlength=1)
        stratify = self.stratify and sizes.max() >= cv
        # A class too rare to be in every fold is dealt out with the commonest.
        strata = np.where(sizes[strata] < cv, sizes.argmax(), strata)
        name = "Stratified" * bool(stratify) + "Group" * (groups is not None) + "KFold"
        if groups is not None and len(np.unique(groups)) < cv:
            raise ValueError(f"there are only {len(np.unique(groups))} groups.")
        splitter = getattr(model_selection, name)(cv, shuffle=True, random_state=self.seed)
        return splitter.split(rows, strata, groups)

    def _strata(self, rows: np.ndarray) -> np.ndarray:
        if not self.stratify:
            return np.zeros(len(rows), np.int8)
        return np.nan_to_num(self.y[rows, 0] + 1).astype(np.int32)  # 0 is a missing label

    def _validation_mask(self, rows: np.ndarray, rule: Any) -> np.ndarray:
        if isinstance(rule, np.ndarray):
            return rule[rows]
        if isinstance(rule, str):
            rule = _AUTO_FRACTION if len(rows) >= _AUTO_MIN_ROWS else None
        if rule is None or len(rows) < 2:
            return np.zeros(len(rows), bool)
        if self.groups is None:
            return self._choose(self._strata(rows), rule)
        # Whole groups are chosen, in the order of their last rows, each with that row's class.
        _, from_end, group = np.unique(self.groups[rows[::-1]], True, True)
        order = np.argsort(-from_end)
        chosen = self._choose(self._strata(rows[::-1][from_end[order]]), rule)
        return chosen[np.argsort(order)][group][::-1]

    def _choose(self, strata: np.ndarray, rule: float | Last) -> np.ndarray:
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
        key = _hashing.seed_keys(np.array([self.seed]))
        lots = np.arange(units, dtype=np.uint32)
        for start in range(0, units, 2**18):
            lots[start : start + 2**18] = _hashing.fold(key, lots[start : start + 2**18])
        chosen = np.zeros(units, bool)
        for stratum in np.flatnonzero(quota):
            inside = strata == stratum
            own = lots[inside]
            own.partition(quota[stratum] - 1)
            chosen |= inside & (lots <= own[quota[stratum] - 1])  # no two lots are equal
        return chosen


def spaced(count: int, most: int) -> np.ndarray:
    """At most `most` evenly spaced positions among `count`."""
    if count <= most:
        return np.arange(count)
    return spaced_position(np.arange(most), count, max(most, 1))


def spaced_position(index: Any, count: Any, taken: Any) -> Any:
    """`index * count // taken`, for engines too.

    It stays within 32 bits if `taken` is at most 2**16 or is all of `count`.
    """
    return index * (count // taken) + index * (count % taken) // taken


def _checked_fold(rows: np.ndarray, pair: Any) -> Fold:
    train, test = (rows[_row_numbers("A fold of cv", part, len(rows))] for part in pair)
    if not len(train) or np.isin(test, train).any():
        raise ValueError("Each fold of cv needs training rows, and other rows to test on.")
    return train, test


def _row_numbers(what: str, given: Any, count: int) -> np.ndarray:
    rows = np.asarray(given)
    if rows.dtype == bool and rows.shape == (count,):
        return np.flatnonzero(rows)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise ValueError(
            f"{what} must be row indices or a mask of {count} booleans; "
            f"got {rows.dtype} of shape {rows.shape}."
        )
    if (outside := rows[(rows < -count) | (rows >= count)]).size:
        raise ValueError(f"{what} has the row {outside[0]}, but there are {count} rows.")
    return rows.astype(np.int64) % count
