"""Turns `cv` and `validation` into splits: the lists of row numbers of each key and fold."""

import contextlib
import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from vmapnets._data import matrices
from vmapnets._data.matrices import IN_CACHE
from vmapnets._data.read.datasets import Datasets
from vmapnets._data.read.frames import take_rows
from vmapnets._rules import hashing
from vmapnets._settings.options import CrossValidation, DataArguments, Last, Validation
from vmapnets._util import checks
from vmapnets._util.arrays import (
    COLUMNS,
    KEYS,
    ROWS,
    SPLITS,
    TARGETS,
    Floats,
    Ints,
    Mask,
    N,
    Values,
    Words,
)
from vmapnets._util.grouping import RowsByKey, combinations, groups, offsets, stretches

# These are the parts of a split. SAMPLE holds the training rows that training scores are taken on.
TRAIN, SAMPLE, VALIDATION, TEST = range(4)
SAMPLE_ROWS = 1000
MOST_SPACED = 2**16  # the most rows that an engine can take, evenly spaced, from a longer list
NO_ROWS = np.zeros(0, np.int32)
_SHARED_DRAWS = 2**12  # For keys of fewer rows, hashing anew would take longer than the rest.
_AUTO_FRACTION, _AUTO_MIN_ROWS = 0.2, 20
_BYTES_PER_ROW = 12  # A fold's row has an int32 in the fold, in its part and in `Splits.rows`.

Fold = tuple[Ints[ROWS], Ints[ROWS]]
# A holdout says which rows are for validation. A float is a fraction, and a mask covers all rows.
_Holdout = Literal["auto"] | float | Last | Mask[ROWS] | None


@dataclass(frozen=True)
class Splits:
    """The rows of every split. A split is one key and fold, numbered `key * folds + fold`.

    A split also has one scaling. If members need different scalings of the same rows, as a robust
    loss and the squared error do, further *copies* of all the splits follow. They share `rows`.
    """

    rows: Ints[ROWS]  # the row numbers of every part of every split, end to end
    start: Ints[SPLITS, N]  # the offset in `rows` of each of a split's four parts
    count: Ints[SPLITS, N]
    folds: int = 1
    groups: Ints[ROWS] = field(default_factory=NO_ROWS.copy)  # for each row of X; empty if none
    copies: int = 1
    first_rows: Ints[KEYS] = field(default_factory=NO_ROWS.copy)  # of each dataset, with `vn.EACH`

    def __len__(self) -> int:
        return len(self.start)

    @property
    def originals(self) -> "Splits":
        """The splits without any further copies."""
        if self.copies == 1:
            return self
        first = slice(len(self) // self.copies)
        return replace(self, start=self.start[first], count=self.count[first], copies=1)

    def repeated(self, copies: int) -> "Splits":
        """Return this many copies of the originals."""
        if copies == self.copies:
            return self
        once = self.originals
        start, count = (np.tile(array, (copies, 1)) for array in (once.start, once.count))
        return replace(self, start=start, count=count, copies=copies)

    def of(self, split: int, part: int) -> Ints[ROWS]:
        start = self.start[split, part]
        return self.rows[start : start + self.count[split, part]]

    def blocks(self, part: int, width: int) -> Iterator[tuple[Ints[SPLITS], Ints[SPLITS, ROWS]]]:
        """Yield splits that have equally many rows in this part, with a matrix of those rows.

        A block is small, given that a row has `width` values, so a long list comes in pieces.
        """
        counts = self.count[:, part]
        for alike in groups(counts):
            count = int(counts[alike[0]])
            for some in (alike[at] for at in matrices.chunks(len(alike), count * width, IN_CACHE)):
                for piece in matrices.chunks(count, width):
                    starts = self.start[some, part] + piece.start
                    yield some, stretches(self.rows, starts, piece.stop - piece.start)

    def parts(self) -> Ints[ROWS]:
        """Return the part that each item of `rows` lies in."""
        count = self.originals.count
        return np.tile(np.arange(4, dtype=np.int8), len(count)).repeat(count.reshape(-1))

    def check(self, rows: int, validation_rows: int) -> None:
        """Refuse row numbers outside the data, which a file may hold and engines do not check."""
        limits = np.array([rows, rows, validation_rows, rows], np.int32)[self.parts()]
        if ((self.rows < 0) | (self.rows >= limits)).any() or len(self.groups) not in (0, rows):
            raise ValueError("The study's splits name rows that the data does not have.")

    def all_of(self, part: int) -> Ints[ROWS]:
        """Return the row numbers of this part of every original split, end to end."""
        return self.of(0, part) if len(self) == self.copies else self.rows[self.parts() == part]


@dataclass(frozen=True)
class Splitter:
    """Makes the splits of one call. Each key is split as if its rows were all the data."""

    x: Floats[ROWS, COLUMNS]
    y: Floats[ROWS, TARGETS]
    stratify: bool
    keys: Ints[ROWS] | None  # each row's key, numbered from 0
    key_count: int
    groups: Ints[ROWS] | None  # each row's group, numbered from 0
    counted: Mask[ROWS] | None  # the rows that have weight, or None if all do
    seed: int
    given: DataArguments  # A custom splitter gets X, y and groups as the user passed them.

    def split(
        self, validation: Validation, cv: CrossValidation, validation_data_rows: int
    ) -> Splits:
        """Return the splits. `validation_data_rows` is len(X_val), or 0."""
        holdout = None if validation_data_rows else self._checked_holdout(validation, cv)
        cv, sizes = None if cv is None else self._checked_cv(cv), self._sizes
        # Where nothing but the number of its rows decides a key's splits, one key of each size is
        # split as an example for the others.
        examples: Ints[N] = np.arange(len(sizes))
        example_of = examples
        is_plain = self.groups is None and self.counted is None and not self.stratify
        if is_plain and isinstance(cv, int | None) and not isinstance(holdout, np.ndarray):
            examples, example_of = combinations(sizes)
        folds = self._folds_by_key(examples, cv)
        fold_count = max(map(len, folds))
        lists = []
        for of_key in folds:
            for rows, test in of_key + [(NO_ROWS, NO_ROWS)] * (fold_count - len(of_key)):
                train, val = self._train_and_validation(rows, holdout, may_repeat=cv is not None)
                if validation_data_rows:
                    val = np.arange(validation_data_rows, dtype=np.int32)
                lists += [train, train[spaced(len(train), SAMPLE_ROWS)], val, test]
        lengths = np.array([len(rows) for rows in lists], np.int64).reshape(len(examples), -1)
        count = lengths[example_of].reshape(-1)
        _require_indices(count.sum())
        rows = np.concatenate(lists, dtype=np.int32)
        if len(examples) < len(example_of):
            rows = self._as_in_the_examples(rows, lengths.sum(axis=1), example_of)
        groups = NO_ROWS if self.groups is None else self.groups
        firsts = self._by_key.bounds[:-1] if isinstance(self.given.per, Datasets) else NO_ROWS
        start, count_by_part = offsets(count).reshape(-1, 4), count.reshape(-1, 4)
        return Splits(rows, start, count_by_part, fold_count, groups, 1, firsts.astype(np.int32))

    @cached_property
    def _sizes(self) -> Ints[KEYS]:
        if self.keys is None:
            return np.array([len(self.x)])
        return np.diff(self._by_key.bounds)

    @cached_property
    def _by_key(self) -> RowsByKey:
        assert self.keys is not None
        return RowsByKey.of(self.keys, self.key_count)

    def _rows_of(self, key: int | np.integer) -> Ints[ROWS]:
        if self.keys is None:
            return np.arange(len(self.x), dtype=np.int32)
        return self._by_key.rows(np.array(key), np.arange(self._sizes[key], dtype=np.int32))

    def _as_in_the_examples(
        self, listed: Ints[ROWS], lengths: Ints[N], example_of: Ints[KEYS]
    ) -> Ints[ROWS]:
        """Return the lists of all keys, from those of the examples, which have these `lengths`."""
        result, starts = np.empty(lengths[example_of].sum(), np.int32), offsets(lengths[example_of])
        for keys, own in zip(groups(example_of), np.split(listed, lengths.cumsum()), strict=False):
            if len(keys) == 1:
                result[starts[keys[0]] :][: len(own)] = own
                continue
            positions = np.searchsorted(self._rows_of(keys[0]), own).astype(np.int32)
            windows = sliding_window_view(result, len(own), writeable=True)
            for some in matrices.chunks(len(keys), len(own)):
                windows[starts[keys[some]]] = self._by_key.rows(keys[some], positions)
        return result

    def _folds_by_key(self, keys: Ints[KEYS], cv: Any) -> list[list[Fold]]:
        """Return each key's (train, test) rows. A key that `cv` cannot split gets no folds."""
        if cv is None:
            return [[(rows, NO_ROWS)] for rows in map(self._rows_of, keys)]
        folds: list[list[Fold]] = []
        cause, total = "it gave no folds.", 0
        for rows in map(self._rows_of, keys):
            try:
                pairs = cv if isinstance(cv, list) else self._folds_of_key(rows, cv, total)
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

    def _checked_cv(self, cv: Any) -> Any:
        if isinstance(cv, Real | str):
            cv = checks.integer("cv", cv, 2)
            _require_indices(cv * int(self._sizes[self._sizes >= cv].sum()))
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
        _require_indices(sum(np.size(part) for fold in folds for part in fold))
        return folds

    def _folds_of_key(self, rows: Ints[ROWS], cv: Any, total: int) -> list[list[Values]]:
        """Return (train, test) indices into `rows`. Earlier keys' folds hold `total` rows."""
        if isinstance(cv, int):
            return [list(map(_as_int32, pair)) for pair in self._weighted_k_fold(rows, cv)]
        arguments, expected = self._arguments(rows, cv), 1
        with contextlib.suppress(Exception):  # The count only makes a refusal come sooner.
            expected = int(cv.get_n_splits(*arguments))
        pairs: list[list[Values]] = []
        for pair in cv.split(*arguments):
            size = sum(map(np.size, pair))
            _require_indices(total + size * (1 if pairs else expected))
            pairs.append(list(map(_as_int32, pair)))
            total += size
        return pairs

    def _arguments(self, rows: Ints[ROWS], cv: Any) -> tuple[Any, ...]:
        if is_users_splitter(cv) and isinstance(per := self.given.per, Datasets):
            place, parts = per.locate(rows[0])[0], per.parts
            return tuple(parts[n][place] if n in parts else None for n in ("X", "y", "groups"))
        if is_users_splitter(cv):
            is_whole = self.keys is None
            given = self.given.X, self.given.y, self.given.groups
            return tuple(a if a is None or is_whole else take_rows(a, rows) for a in given)
        y = self.y[rows, 0] if self.y.shape[1] == 1 else self.y[rows]
        groups = None if self.groups is None else self.groups[rows]
        return rows[:, None], self._strata(rows) if self.stratify else y, groups

    def _weighted_k_fold(self, rows: Ints[ROWS], count: int) -> Iterable[Fold]:
        """Draw folds from the rows with weight. The others are added, to get predictions too."""
        if self.counted is None or self.counted[rows].all():
            return self._k_fold(rows, count)
        kept = np.flatnonzero(self.counted[rows])
        units = np.arange(len(rows))
        if self.groups is not None:
            units = np.unique(self.groups[rows], return_inverse=True)[1]
        if len(np.unique(units[kept])) < count:
            return self._k_fold(rows, count)
        fold_of_unit = np.arange(len(rows)) % count
        for fold, (_, test) in enumerate(self._k_fold(rows[kept], count)):
            fold_of_unit[units[kept[test]]] = fold
        tested = (fold_of_unit[units] == fold for fold in range(count))
        return ((np.flatnonzero(~test), np.flatnonzero(test)) for test in tested)

    def _k_fold(self, rows: Ints[ROWS], count: int) -> Iterator[Fold]:
        from sklearn import model_selection

        groups = None if self.groups is None else self.groups[rows]
        strata = self._strata(rows)
        sizes = np.bincount(strata, minlength=1)
        stratify = self.stratify and sizes.max() >= count
        # A class too rare to be in every fold joins the stratum of the commonest class.
        strata = np.where(sizes[strata] < count, sizes.argmax(), strata)
        name = ("Stratified" if stratify else "") + ("KFold" if groups is None else "GroupKFold")
        if groups is not None and len(np.unique(groups)) < count:
            raise ValueError(f"there are only {len(np.unique(groups))} groups.")
        splitter = getattr(model_selection, name)(count, shuffle=True, random_state=self.seed)
        return splitter.split(rows, strata, groups)

    def _checked_holdout(self, validation: Any, cv: object) -> _Holdout:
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
        mask[_row_numbers("validation", validation, len(self.x))] = True
        return mask

    def _train_and_validation(self, rows: Ints[ROWS], holdout: _Holdout, may_repeat: bool) -> Fold:
        """Split `rows`, and drop those of no weight. Only `Last` and a mask count them first."""
        if not isinstance(holdout, Last | np.ndarray):
            rows = self._with_weight(rows)
        if may_repeat and holdout is not None and _has_repeats(rows):  # Copies stay together.
            distinct = rows[np.sort(np.unique(rows, return_index=True)[1])]
            held = np.isin(rows, distinct[self._validation_mask(distinct, holdout)])
        else:
            held = self._validation_mask(rows, holdout)
        train = rows[~held] if held.any() else rows
        if len(rows) and not len(train) and self.keys is None:
            raise ValueError("validation takes every row, and leaves none to train on.")
        return self._with_weight(train), self._with_weight(rows[held])

    def _validation_mask(self, rows: Ints[ROWS], holdout: _Holdout) -> Mask[ROWS]:
        if isinstance(holdout, np.ndarray):
            return holdout[rows]
        if isinstance(holdout, str):
            holdout = _AUTO_FRACTION if len(rows) >= _AUTO_MIN_ROWS else None
        if holdout is None or len(rows) < 2:
            return np.zeros(len(rows), bool)
        if self.groups is None:
            return self._choose(self._strata(rows), holdout)
        # Whole groups are chosen, in the order of their last rows, each with that row's class.
        reverse = rows[::-1]
        _, from_end, group = np.unique(self.groups[reverse], return_index=True, return_inverse=True)
        order = np.argsort(-from_end)
        chosen = self._choose(self._strata(reverse[from_end[order]]), holdout)
        return chosen[np.argsort(order)][group][::-1]

    def _choose(self, strata: Ints[N], holdout: float | Last) -> Mask[N]:
        """Choose a share of the rows or groups. A draw is stratified, and empties no class."""
        units = len(strata)
        fraction = holdout.fraction if isinstance(holdout, Last) else holdout
        wanted = min(max(1, round(fraction * units)), units - 1)
        if isinstance(holdout, Last):
            return np.arange(units, dtype=np.int32) >= units - wanted
        sizes = np.bincount(strata) if self.stratify else np.array([units])
        exact = sizes * (wanted / units)
        quota = (exact + 1e-9).astype(np.int64)
        spare = [s for s in np.argsort(quota - exact, kind="stable") if quota[s] + 1 < sizes[s]]
        quota[spare[: wanted - quota.sum()]] += 1
        draws = self._draws(units)
        if len(sizes) == 1:  # One stratum needs no sort, because no two draws are equal.
            return draws < np.partition(draws, quota[0])[quota[0]]
        order = np.lexsort((draws, strata))
        chosen = np.zeros(units, bool)
        for first, count in zip(offsets(sizes), quota, strict=True):
            chosen[order[first : first + count]] = True
        return chosen

    def _draws(self, count: int) -> Words[N]:
        """Return a random number for each of the first positions. Keys share theirs."""
        if count <= _SHARED_DRAWS and self.key_count > 1:
            return self._first_draws[:count]
        return _drawn(self.seed, count)

    @cached_property
    def _first_draws(self) -> Words[N]:
        return _drawn(self.seed, _SHARED_DRAWS)

    def _with_weight(self, rows: Ints[ROWS]) -> Ints[ROWS]:
        return rows if self.counted is None else rows[self.counted[rows]]

    def _strata(self, rows: Ints[ROWS]) -> Ints[ROWS]:
        if not self.stratify:
            return np.zeros(len(rows), np.int8)
        return np.nan_to_num(self.y[rows, 0] + 1).astype(np.int32)  # Missing labels become 0.


def is_users_splitter(cv: object) -> bool:
    """Return whether `cv` is a custom splitter, which needs the data as the user passed it.

    Those of scikit-learn only count rows and compare labels, and they refuse missing labels.
    """
    is_splitter = hasattr(cv, "split") and not isinstance(cv, type | str)
    return is_splitter and not type(cv).__module__.startswith("sklearn.")


def spaced(count: int, most: int) -> Ints[N]:
    """Return at most `most` evenly spaced indices below `count`."""
    if count <= most:
        return np.arange(count)
    return hashing.spaced_position(np.arange(most), count, max(most, 1))


def spaced_in_each(counts: Ints[N], most: int) -> Ints[N] | slice:
    """Do what `spaced` does for each of several lists, which lie end to end."""
    if counts.max() <= most:
        return slice(None)
    taken = np.minimum(counts, most)
    index = np.arange(taken.sum()) - offsets(taken).repeat(taken)
    within = hashing.spaced_position(index, counts.repeat(taken), taken.repeat(taken))
    return offsets(counts).repeat(taken) + within


class _TooLarge(ValueError):
    """The folds hold too many rows. Unlike a splitter's errors, this ends the call for all keys."""


def _require_indices(rows: float) -> None:
    if rows >= 2**31:
        raise _TooLarge(f"Rows times folds must be below 2**31; got {rows:,}. Use fewer folds.")
    checks.require_memory("The row numbers of the folds", _BYTES_PER_ROW * rows, "Use fewer folds.")


def _row_numbers(what: str, given: ArrayLike, count: int) -> Ints[ROWS]:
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


def _as_int32(indices: ArrayLike) -> Values:
    """Narrow a splitter's int64 indices, since all the folds of a key are held at once."""
    array = np.asarray(indices)
    fits = array.dtype == np.int64 and np.abs(array).max(initial=0) < 2**31
    return array.astype(np.int32) if fits else array


def _checked_fold(rows: Ints[ROWS], pair: Iterable[ArrayLike]) -> Fold:
    train, test = (rows[_row_numbers("A fold of cv", part, len(rows))] for part in pair)
    if not len(train) or np.isin(test, train).any():
        raise ValueError("Each fold of cv needs training rows, and other rows to test on.")
    return train, test


def _drawn(seed: int, count: int) -> Words[N]:
    key, draws = hashing.seed_keys(np.array([seed])), np.arange(count, dtype=np.uint32)
    for some in matrices.chunks(count, 1):
        draws[some] = hashing.fold(key, draws[some])
    return draws


def _has_repeats(rows: Ints[ROWS]) -> bool:
    return not (rows[1:] > rows[:-1]).all() and len(np.unique(rows)) < len(rows)
