"""Reads X into one numeric matrix, and lists the network inputs that are computed from it.

The matrix has the columns of X, with each category as the number of its level. Inputs are computed
as rows are gathered, so they take no memory and a memmap is used in place. The *plain* inputs are
the values of numeric columns and the *flags*, which are one-hot and is-missing inputs.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vmapnets._data import matrices
from vmapnets._data.read import labels
from vmapnets._data.read.frames import Column, Frame, as_frame
from vmapnets._data.read.text_checks import first_non_number, misread_as_text
from vmapnets._util.arrays import COLUMNS, INPUTS, LEVELS, ROWS, Data, Floats, Ints, Mask, Values
from vmapnets._util.checks import some, suggest, warn

# These are the kinds of input in `Inputs.level`. A number from 0 is that level's one-hot input.
VALUE, IS_MISSING, ROBUST, RAMP, MEAN = -1, -2, -3, -4, -5
_MOST_FAULTS = 10  # the most columns that one error reports

ColumnChoice = tuple[str | int, ...] | None  # the value of `MLP.inputs`


class Extra(NamedTuple):
    """The inputs that an encoding adds: `size` of one kind for each column that it applies to."""

    kind: int  # ROBUST, RAMP or MEAN
    size: int


def is_flag(level: Ints) -> Mask:
    """Return which inputs are one-hot or is-missing inputs, and so are 0 or 1."""
    return (level >= 0) | (level == IS_MISSING)


@dataclass(frozen=True)
class Inputs:
    """Every input that some network may read: the plain ones, and then those of each Extra."""

    names: list[Hashable] | None  # the names of the columns of X, if it was a frame
    levels: list[Values[LEVELS] | None]  # each column's categories, or None for numbers
    source: Ints[INPUTS]  # the column that each input reads
    level: Ints[INPUTS]  # the kind of each input, or the level that it is one-hot for
    blank: tuple[int, ...] = ()  # columns that had no value at all, and so may be of any kind
    extras: tuple[Extra, ...] = ()  # These are added by `_data/encode/encodings.py`.

    @classmethod
    def fit(
        cls, X: Data | Frame, selections: Sequence[ColumnChoice], like: "Inputs | None" = None
    ) -> tuple["Inputs", Floats[ROWS, COLUMNS]]:
        """Read X. Columns that no selection names are neither checked nor used.

        If earlier inputs are given as `like`, the columns keep the order and kinds they had there.
        """
        frame = frame_of(X)
        if not len(frame):
            raise ValueError(f"X must have at least one row; got shape {frame.shape}.")
        names = (like.names or frame.names) if like else frame.names
        width = like.width if like else frame.width
        finder = _ColumnFinder(names if like is None else like.names, width)
        used = np.unique(np.concatenate([finder.positions(s) for s in selections]))
        found = like._find(frame, used) if like else used
        levels: list[Values[LEVELS] | None] = [None] * width
        is_number = like._is_number if like else np.ones(width, bool)
        matrix, rest = _read_numbers(frame, used, found, is_number)
        faults = []
        for j, at in rest:
            column, label = frame.column(at), frame.label(at)
            try:
                column = like._as_in_training(column, j, label) if like else column
                levels[j], matrix[:, j] = fit_column(column, label)
            except ValueError as fault:
                faults.append(str(fault))
        if faults:
            raise ValueError("\n".join(faults[:_MOST_FAULTS]))
        has_missing = _check_values(matrix, used, frame, found)
        # Values come first: the fused engine reads a leading run of them a vector at a time.
        pairs = [(j, VALUE) for j in used if levels[j] is None]
        for j in used:
            if (categories := levels[j]) is not None:
                pairs += [(j, level) for level in range(len(categories))]
            pairs += [(j, IS_MISSING)] * int(has_missing[j])
        source, level = np.array(pairs, np.int32).T.copy()
        blank = _blank_columns(matrix, used[has_missing[used]])
        return cls(names, levels, source, level, blank), matrix

    @property
    def width(self) -> int:
        """The number of columns of X."""
        return len(self.levels)

    @cached_property
    def plain(self) -> int:
        """The number of plain inputs, which are the values and the flags."""
        return int((self.level >= IS_MISSING).sum())

    def matrix(
        self, X: Data | Frame, inputs: Ints[INPUTS] | None = None, learning: bool = False
    ) -> Floats[ROWS, COLUMNS]:
        """Read new rows as the training rows were read. X needs only the columns of `inputs`.

        If the networks are `learning` from these rows, warn of levels that they cannot learn.
        """
        frame = frame_of(X)
        used = np.unique(self.source if inputs is None else self.source[inputs])
        found = self._find(frame, used)
        matrix, rest = _read_numbers(frame, used, found, self._is_number)
        lost: list[object] = []
        for j, at in rest:
            column = frame.column(at)
            if j in self.blank and not column.holds_numbers:
                matrix[:, j] = np.nan
                if learning and not column.missing.all():
                    warn(
                        f"{frame.label(at)} had no values when the networks were made, so they "
                        "have no inputs for its levels, and ignore it. refit would learn them."
                    )
            else:
                matrix[:, j] = encode_column(column, levels := self.levels[j], frame.label(at))
                if learning and levels is not None and _matter(column, matrix[:, j] == len(levels)):
                    lost.append(self.column_name(j))
        _check_values(matrix, used, frame, found)
        warn_of_new_levels(lost)
        return matrix

    def encoded(self, X: Data, inputs: Ints[INPUTS]) -> Floats[ROWS, COLUMNS]:
        """Return a float64 copy of `matrix` that also has the unread columns of plain numbers."""
        frame = frame_of(X)
        matrix = np.array(self.matrix(frame, inputs), np.float64)
        found = np.arange(self.width)
        if self.names is not None and frame.names is not None:
            position = {name: at for at, name in enumerate(frame.names)}
            found = np.array([position.get(name, -1) for name in self.names])
        is_wanted = (found >= 0) & self._is_number & (frame.plain_kinds()[found] != "")
        is_wanted[self.source[inputs]] = False
        frame.copy_numbers(found[is_wanted], matrix, np.flatnonzero(is_wanted))
        return matrix

    def precisions(self, frame: Frame) -> Floats[INPUTS]:
        """Return, for each input, the machine epsilon of its column's type in this frame."""
        return frame.precisions()[self._find(frame, self.source)]

    def of_rows(self, matrix: Floats[ROWS, COLUMNS], counted: Mask[ROWS]) -> "Inputs":
        """Return these inputs without the flags that are off in all the `counted` rows."""
        is_on = self.level == VALUE
        for j in np.unique(self.source[~is_on]):
            inputs, values = self._of_column(j), matrix[counted, j]
            if self.levels[j] is None:
                values = values[np.isnan(values)]
            found = np.unique(np.nan_to_num(values, nan=IS_MISSING))
            is_on[inputs] |= np.isin(self.level[inputs], found)
        return replace(self, source=self.source[is_on], level=self.level[is_on])

    def with_blanks_of(self, matrix: Floats[ROWS, COLUMNS]) -> "Inputs":
        """Return these inputs, keeping as `blank` only the columns that are empty here too."""
        return replace(self, blank=_blank_columns(matrix, np.array(self.blank, np.int64)))

    def select(self, selection: ColumnChoice) -> Ints[INPUTS]:
        """Return the plain inputs of these columns, in the order of a network's first weights."""
        if selection is None:
            return np.arange(self.plain, dtype=np.int32)
        inputs = np.concatenate([self._of_column(j) for j in self.columns(selection)])
        return inputs[np.argsort(self.level[inputs] != VALUE, kind="stable")].astype(np.int32)

    def columns(self, selection: ColumnChoice) -> Ints[COLUMNS]:
        return self._finder.positions(selection)

    def column_name(self, column: int | np.integer) -> Hashable:
        return int(column) if self.names is None else self.names[column]

    @cached_property
    def _is_number(self) -> Mask[COLUMNS]:
        return np.array([levels is None for levels in self.levels])

    @cached_property
    def _finder(self) -> "_ColumnFinder":
        return _ColumnFinder(self.names, self.width)

    @cached_property
    def _by_column(self) -> tuple[Ints[INPUTS], Ints[COLUMNS]]:
        """The plain inputs sorted by column, and the offset at which each column's inputs begin."""
        order = np.argsort(self.source[: self.plain], kind="stable")
        return order, np.searchsorted(self.source[order], np.arange(self.width + 1))

    def _of_column(self, column: int | np.integer) -> Ints[INPUTS]:
        order, starts = self._by_column
        return order[starts[column] : starts[column + 1]]

    def _find(self, frame: Frame, used: Ints[COLUMNS]) -> Ints[COLUMNS]:
        """Find these columns in new data: by name if both sides have names, or else by position."""
        if self.names is not None and frame.names is not None:
            return frame.positions(self.names, used)
        if frame.width != self.width:
            raise ValueError(
                f"X must have {self.width} columns, as in training; got {frame.shape}."
            )
        return used

    def _as_in_training(self, column: Column, position: int, label: str) -> Column:
        """Keep numbers as numbers and codes as categories, whatever their dtype in the new data."""
        levels = self.levels[position]
        if position in self.blank:
            return column
        values = encode_column(column, levels, label)
        if levels is None:
            return Column(values, column.missing, "float")
        return replace(column, kind="category")


class _ColumnFinder:
    """Resolves the names and positions in `MLP.inputs` to positions in X."""

    def __init__(self, names: list[Hashable] | None, width: int) -> None:
        self.names, self.width = names or [], width

    @cached_property
    def by_name(self) -> dict[Hashable, int]:
        return {name: j for j, name in enumerate(self.names)}

    def positions(self, selection: ColumnChoice) -> Ints[COLUMNS]:
        if selection is None:
            return np.arange(self.width)
        found = list(map(self._position, selection))
        if len(set(found)) < len(found):
            raise ValueError(f"inputs must name each column once; got {selection}.")
        return np.array(found)

    def _position(self, column: str | int) -> int:
        if isinstance(column, int):
            if not -self.width <= column < self.width:
                raise ValueError(f"inputs has position {column}, but X has {self.width} columns.")
            return column % self.width
        if column not in self.by_name:
            hint = " Use positions with an array."
            if self.names:
                hint = suggest(column, map(str, self.names))
            raise ValueError(f"inputs names {column!r}, which is not a column of X.{hint}")
        return self.by_name[column]


def frame_of(X: Data | Frame) -> Frame:
    frame = as_frame("X", X)
    if len(frame.shape) != 2:
        advice = "Reshape it to (-1, 1) if it is one column, or to (1, -1) if it is one row."
        if hasattr(X, "iloc"):  # As an array, a row would lose its column names.
            advice = "Pass X.to_frame() if it is one column. For one row, pass frame.iloc[[i]]."
        elif isinstance(X, list) and X and isinstance(X[0], dict):
            advice = "For a list of dicts, pass pandas.DataFrame(X)."
        raise ValueError(f"X must have the shape (rows, columns); got {frame.shape}. {advice}")
    return frame


def fit_column(column: Column, label: str) -> tuple[Values[LEVELS] | None, Floats[ROWS]]:
    """Return a training column's levels, or None for numbers, and its column of the matrix."""
    if column.is_numeric or column.missing.all():
        return None, encode_column(column, None, label)
    levels, codes = labels.factorize(column)
    cause = misread_as_text(levels.tolist()) if column.kind == "text" else None
    if column.kind == "time" or (cause and cause[0] == "dates"):
        raise ValueError(
            f"{label} holds dates or times, such as {str(levels[0])!r}. Turn them into numbers "
            "(days since a start, month, weekday), or drop the column."
        )
    if cause:
        raise ValueError(
            f"{label} is text that looks like numbers, with values such as {cause[1]!r}. Have "
            "read_csv parse it (decimal=, thousands=, na_values=), or mend it with .str.replace "
            "before pandas.to_numeric. If these are codes, give it the category dtype, in a frame."
        )
    rows = int((codes >= 0).sum())
    if rows >= 10 and len(levels) > 0.9 * rows:
        raise ValueError(
            f"{label} has {len(levels)} different values in {rows} rows, so it looks like an ID "
            "per row, from which nothing can be learned. Drop the column."
        )
    labels.warn_of_lookalikes(label, levels)
    return levels, np.where(codes == labels.MISSING, np.nan, codes)


def encode_column(column: Column, levels: Values[LEVELS] | None, label: str) -> Floats[ROWS]:
    """Return a column's values or level numbers. An unknown level becomes `len(levels)`."""
    if column.missing.all():
        return np.full(len(column.values), np.nan)
    if levels is not None:
        if column.holds_numbers and all(isinstance(level, str) for level in levels):
            raise ValueError(
                f"{label} was text in training; got numbers. Pass the same levels: read_csv keeps "
                "them as text with dtype={name: str}."
            )
        if not column.holds_numbers and levels.dtype.kind in "fiub":
            raise ValueError(
                f"{label} had numbers as its categories in training; got "
                f"{column.present()[0]!r}. Pass the same levels."
            )
        codes = labels.lookup(levels, column)
        if (new := column.values[codes == labels.UNKNOWN]).size:
            labels.require_same_type(label, "level", levels, new)
            labels.warn_of_lookalikes(label, dict.fromkeys(new), levels)
        return np.where(codes == labels.MISSING, np.nan, np.where(codes < 0, len(levels), codes))
    if not column.holds_numbers:
        example = first_non_number(column.present().tolist())
        raise ValueError(f"{label} was numeric in training; got {example!r}. Convert it.")
    return column.floats()


def _matter(column: Column, is_new: Mask[ROWS]) -> bool:
    """Return whether new levels are more than the rare ones that any further rows bring."""
    commonest = max(Counter(column.values[is_new].tolist()).values(), default=0)
    return bool(is_common(commonest, len(is_new))) or 4 * int(is_new.sum()) > len(is_new)


def is_common(count: Floats | int, rows: Ints | int) -> Mask:
    """Return whether a level with so many of the rows is worth an input."""
    return count >= np.clip(rows / 10, 2, 10)


def warn_of_new_levels(columns: Iterable[object]) -> None:
    if names := list(columns):
        warn(
            "X has levels that the networks have no inputs for, in the columns "
            f"{some(names, 20)}. All such levels are read alike. To tell them apart, train new "
            "networks on rows that have every level."
        )


def _read_numbers(
    frame: Frame, used: Ints[COLUMNS], found: Ints[COLUMNS], is_number: Mask[COLUMNS]
) -> tuple[Floats[ROWS, COLUMNS], list[tuple[int, int]]]:
    """Return a matrix of the plain numbers, and each other column's (matrix, frame) position."""
    if frame.array is not None and is_number[used].all():
        return matrices.as_matrix(frame.array), []
    matrix = matrices.blank(len(frame), len(is_number))
    is_plain = is_number[used] & (frame.plain_kinds()[found] != "")
    frame.copy_numbers(found[is_plain], matrix, used[is_plain])
    return matrix, list(zip(used[~is_plain].tolist(), found[~is_plain].tolist(), strict=True))


def _blank_columns(matrix: Floats[ROWS, COLUMNS], columns: Ints[COLUMNS]) -> tuple[int, ...]:
    for rows in matrices.chunks(len(matrix), len(columns)):
        if not len(columns):
            break
        columns = columns[np.isnan(matrix[rows, columns]).all(axis=0)]
    return tuple(columns.tolist())


def _check_values(
    matrix: Floats[ROWS, COLUMNS], used: Ints[COLUMNS], frame: Frame, found: Ints[COLUMNS]
) -> Mask[COLUMNS]:
    """Refuse values beyond float32's range, and return which columns have missing values."""
    has_missing, bad = matrices.scan(matrix, used)
    if bad is not None:
        label = frame.label(int(found[np.searchsorted(used, bad[1])]))
        raise ValueError(
            f"{label} has {matrix[bad]} in {frame.name_row(bad[0])}. Values must be finite and "
            "within float32's range: replace it, with NaN if it is unknown."
        )
    return has_missing
