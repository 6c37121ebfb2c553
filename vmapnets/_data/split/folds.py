"""`cv` as the training and test rows of each key."""

import contextlib
import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vmapnets._data.read.frames import take_rows
from vmapnets._settings.options import CrossValidation, DataArguments
from vmapnets._util import checks
from vmapnets._util.arrays import COLUMNS, ROWS, TARGETS, Floats, Ints, Mask, Values
from vmapnets._util.memory import require_memory

NO_ROWS = np.zeros(0, np.int32)
_BYTES_PER_ROW = 12  # of a fold: in its own list, in its training list, and among all the lists

Fold = tuple[Ints[ROWS], Ints[ROWS]]


class _TooLarge(ValueError):
    """Unlike a splitter's own errors, this is not for one key alone."""


def require_lists(rows: float) -> None:
    if rows >= 2**31:
        raise _TooLarge(f"Rows times folds must be below 2**31; got {rows:,}. Use fewer folds.")
    require_memory("The row numbers of the folds", _BYTES_PER_ROW * rows, "Use fewer folds.")


def is_users_splitter(cv: object) -> bool:
    """scikit-learn's own only count rows and compare labels, and take no gaps among those."""
    is_splitter = hasattr(cv, "split") and not isinstance(cv, type | str)
    return is_splitter and not type(cv).__module__.startswith("sklearn.")


@dataclass(frozen=True)
class FoldMaker:
    x: Floats[ROWS, COLUMNS]
    y: Floats[ROWS, TARGETS]
    stratify: bool
    keys: Ints[ROWS] | None  # from 0
    key_count: int
    groups: Ints[ROWS] | None  # from 0
    counted: Mask[ROWS] | None  # whether a row has weight; None if all do
    seed: int
    given: DataArguments  # A custom splitter gets X, y and groups as the user passed them.

    def folds_by_key(self, cv: CrossValidation) -> list[list[Fold]]:
        """A key that `cv` cannot split gets no folds."""
        if cv is None:
            return [[(rows, NO_ROWS)] for rows in self._rows_by_key()]
        cv = self._checked_cv(cv)
        folds: list[list[Fold]] = []
        cause, total = "it gave no folds.", 0
        for rows in self._rows_by_key():
            try:
                pairs = cv if isinstance(cv, list) else self._ask(rows, cv, total)
            except _TooLarge:
                raise
            except ValueError as error:
                pairs, cause = [], str(error)
            folds.append([_checked_fold(rows, pair) for pair in pairs])
            total += sum(len(train) + len(test) for train, test in folds[-1])
        if any(folds):
            return folds
        if self.keys is None:
            raise ValueError(f"cv={cv!r} cannot split {len(self.x)} rows: {cause}")
        raise ValueError(f"cv={cv!r} can split no key; fewer folds may help. For the last: {cause}")

    def weighted(self, rows: Ints[ROWS]) -> Ints[ROWS]:
        return rows if self.counted is None else rows[self.counted[rows]]

    def strata(self, rows: Ints[ROWS]) -> Ints[ROWS]:
        if not self.stratify:
            return np.zeros(len(rows), np.int8)
        return np.nan_to_num(self.y[rows, 0] + 1).astype(np.int32)  # 0 is a missing label

    def _rows_by_key(self) -> list[Ints[ROWS]]:
        if self.keys is None:
            return [np.arange(len(self.x), dtype=np.int32)]
        sizes = np.bincount(self.keys, minlength=self.key_count)
        return np.split(np.argsort(self.keys, kind="stable").astype(np.int32), sizes.cumsum()[:-1])

    def _checked_cv(self, cv: Any) -> Any:
        if isinstance(cv, Real | str):
            cv = checks.integer("cv", cv, 2)
            sizes = np.array([len(self.x)]) if self.keys is None else np.bincount(self.keys)
            require_lists(cv * int(sizes[sizes >= cv].sum()))
            return cv
        if hasattr(cv, "split") and not isinstance(cv, type):
            return cv
        folds = list(cv) if isinstance(cv, Iterable) else []
        if not folds or any(not hasattr(fold, "__len__") or len(fold) != 2 for fold in folds):
            raise ValueError(
                "cv must be an int, a splitter such as KFold(5), or a list of (train, test) "
                f"indices; got {reprlib.repr(cv)}."
            )
        if self.keys is not None:
            raise ValueError("per cannot be combined with listed folds. Pass an int or a splitter.")
        require_lists(sum(np.size(part) for fold in folds for part in fold))
        return folds

    def _ask(self, rows: Ints[ROWS], cv: Any, total: int) -> list[list[Values]]:
        """Pairs of places among `rows`. Other keys have `total` rows in their folds already."""
        if isinstance(cv, int):
            return [_compact(pair) for pair in self._dealt(rows, cv)]
        arguments, expected = self._arguments(rows, cv), 1
        with contextlib.suppress(Exception):  # the count only makes a refusal come sooner
            expected = int(cv.get_n_splits(*arguments))
        pairs: list[list[Values]] = []
        for pair in cv.split(*arguments):
            size = sum(map(np.size, pair))
            require_lists(total + size * (1 if pairs else expected))
            pairs.append(_compact(pair))
            total += size
        return pairs

    def _arguments(self, rows: Ints[ROWS], cv: Any) -> tuple[Any, ...]:
        if is_users_splitter(cv):
            is_whole = self.keys is None
            given = self.given.X, self.given.y, self.given.groups
            return tuple(a if a is None or is_whole else take_rows(a, rows) for a in given)
        y = self.y[rows, 0] if self.y.shape[1] == 1 else self.y[rows]
        groups = None if self.groups is None else self.groups[rows]
        return rows[:, None], self.strata(rows) if self.stratify else y, groups

    def _dealt(self, rows: Ints[ROWS], count: int) -> Iterable[Fold]:
        """The rows of no weight decide nothing. They are tested, so that they are predicted."""
        if self.counted is None or self.counted[rows].all():
            return self._k_fold(rows, count)
        places = np.flatnonzero(self.counted[rows])
        units = np.arange(len(rows))
        if self.groups is not None:
            units = np.unique(self.groups[rows], return_inverse=True)[1]
        if len(np.unique(units[places])) < count:
            return self._k_fold(rows, count)
        fold_of_unit = np.arange(len(rows)) % count
        for fold, (_, test) in enumerate(self._k_fold(rows[places], count)):
            fold_of_unit[units[places[test]]] = fold
        tested = (fold_of_unit[units] == fold for fold in range(count))
        return ((np.flatnonzero(~test), np.flatnonzero(test)) for test in tested)

    def _k_fold(self, rows: Ints[ROWS], count: int) -> Iterator[Fold]:
        from sklearn import model_selection

        groups = None if self.groups is None else self.groups[rows]
        strata = self.strata(rows)
        sizes = np.bincount(strata, minlength=1)
        stratify = self.stratify and sizes.max() >= count
        # A class too rare to be in every fold is dealt out with the commonest.
        strata = np.where(sizes[strata] < count, sizes.argmax(), strata)
        name = "Stratified" * bool(stratify) + "Group" * (groups is not None) + "KFold"
        if groups is not None and len(np.unique(groups)) < count:
            raise ValueError(f"there are only {len(np.unique(groups))} groups.")
        splitter = getattr(model_selection, name)(count, shuffle=True, random_state=self.seed)
        return splitter.split(rows, strata, groups)


def row_numbers(what: str, given: ArrayLike, count: int) -> Ints[ROWS]:
    rows = np.asarray(given)
    if np.ma.is_masked(given):
        raise ValueError(f"{what} has masked values. Fill them in.")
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


def _compact(pair: Iterable[ArrayLike]) -> list[Values]:
    """All of a key's folds are held at once, and splitters give eight bytes a row."""
    parts = list(map(np.asarray, pair))
    fit = (p.dtype == np.int64 and np.abs(p).max(initial=0) < 2**31 for p in parts)
    return [part.astype(np.int32) if fits else part for part, fits in zip(parts, fit, strict=True)]


def _checked_fold(rows: Ints[ROWS], pair: Iterable[ArrayLike]) -> Fold:
    train, test = (rows[row_numbers("A fold of cv", part, len(rows))] for part in pair)
    if not len(train) or np.isin(test, train).any():
        raise ValueError("Each fold of cv needs training rows, and other rows to test on.")
    return train, test
