"""X as one numeric matrix, and the network inputs that are read from it.

The matrix has the columns of X, with text as the number of its level. Inputs are computed from it
as rows are gathered, so they take no memory and a memmap is used as it is.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vmapnets._data import matrices
from vmapnets._data.read import labels
from vmapnets._data.read.frames import Column, Frame
from vmapnets._data.read.text_checks import first_non_number, misread_as_text
from vmapnets._util.arrays import COLUMNS, INPUTS, LEVELS, ROWS, Data, Floats, Ints, Mask, Values
from vmapnets._util.checks import suggest, warn

# What an input makes of its column. A level's number, from 0, stands for its one-hot input.
VALUE, IS_MISSING, ROBUST, RAMP, MEAN = -1, -2, -3, -4, -5
_MOST_FAULTS = 10  # columns that one error reports

Selection = tuple[str | int, ...] | None


class Extra(NamedTuple):
    """The inputs that an encoding adds: `size` of one kind for each column that it applies to."""

    kind: int  # ROBUST, RAMP or MEAN
    size: int


def is_flag(level: Ints) -> Mask:
    """One-hot and is-missing inputs, which are 0 or 1."""
    return (level >= 0) | (level == IS_MISSING)


@dataclass(frozen=True)
class Inputs:
    """Every input that some network may read: the plain ones, and then those of each Extra."""

    names: list[Hashable] | None  # of the columns of X, if it was a frame
    levels: list[Values[LEVELS] | None]  # for each column of X; None for numbers
    source: Ints[INPUTS]  # the column that each input reads
    level: Ints[INPUTS]  # what it makes of it
    blank: tuple[int, ...] = ()  # columns that had no value at all, and so may be of any kind
    extras: tuple[Extra, ...] = ()  # see `encodings.py`

    @classmethod
    def fit(
        cls, X: Data | Frame, selections: Sequence[Selection], like: "Inputs | None" = None
    ) -> tuple["Inputs", Floats[ROWS, COLUMNS]]:
        """Read X. Columns that no selection names are neither checked nor used.

        Given earlier inputs to be `like`, the columns take their places, and keep their kinds.
        """
        frame = frame_of(X)
        if not len(frame):
            raise ValueError(f"X must have at least one row; got shape {frame.shape}.")
        names, width = (
            (like.names or frame.names, like.width) if like else (frame.names, frame.width)
        )
        finder = _Finder(names if like is None else like.names, width)
        used = np.unique(np.concatenate([finder.positions(s) for s in selections]))
        found = like._find(frame, used) if like else used
        levels: list[Values[LEVELS] | None] = [None] * width
        matrix, rest = _numbers(
            frame, used, found, like._is_number if like else np.ones(width, bool)
        )
        faults = []
        for j, at in rest:
            column, label = frame.column(at), frame.label(at)
            try:
                column = like._in_kind(column, j, label) if like else column
                levels[j], matrix[:, j] = fit_column(column, label)
            except ValueError as fault:
                faults.append(str(fault))
        if faults:
            raise ValueError("\n".join(faults[:_MOST_FAULTS]))
        has_missing = _checked(matrix, used, frame, found)
        # Values come first: the fused engine reads a leading run of them a vector at a time.
        pairs = [(j, VALUE) for j in used if levels[j] is None]
        for j in used:
            if (categories := levels[j]) is not None:
                pairs += [(j, level) for level in range(len(categories))]
            pairs += [(j, IS_MISSING)] * int(has_missing[j])
        source, level = np.array(pairs, np.int32).T.copy()
        blank = _without_values(matrix, used[has_missing[used]])
        return cls(names, levels, source, level, blank), matrix

    @property
    def width(self) -> int:
        """The columns of X."""
        return len(self.levels)

    @cached_property
    def plain(self) -> int:
        """How many inputs are values and flags."""
        return int((self.level >= IS_MISSING).sum())

    def matrix(
        self, X: Data | Frame, inputs: Ints[INPUTS] | None = None, learning: bool = False
    ) -> Floats[ROWS, COLUMNS]:
        """New rows as a matrix like the training one. Only what `inputs` read must be there."""
        frame = frame_of(X)
        used = np.unique(self.source if inputs is None else self.source[inputs])
        found = self._find(frame, used)
        matrix, rest = _numbers(frame, used, found, self._is_number)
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
                matrix[:, j] = encode_column(column, self.levels[j], frame.label(at))
        _checked(matrix, used, frame, found)
        return matrix

    def encoded(self, X: Data, inputs: Ints[INPUTS]) -> Floats[ROWS, COLUMNS]:
        """A float64 copy of `matrix`. It has the unread columns too, if they are plain numbers."""
        frame = frame_of(X)
        matrix = np.array(self.matrix(frame, inputs), np.float64)
        places = np.arange(self.width)
        if self.names is not None and frame.names is not None:
            position = {name: at for at, name in enumerate(frame.names)}
            places = np.array([position.get(name, -1) for name in self.names])
        is_wanted = (places >= 0) & self._is_number & (frame.plain_kinds()[places] != "")
        is_wanted[self.source[inputs]] = False
        frame.copy_numbers(places[is_wanted], matrix, np.flatnonzero(is_wanted))
        return matrix

    def precisions(self, frame: Frame) -> Floats[INPUTS]:
        """For each input, the relative step of the type that its column has in this frame."""
        return frame.precisions()[self._find(frame, self.source)]

    def of_rows(self, matrix: Floats[ROWS, COLUMNS], counted: Mask[ROWS]) -> "Inputs":
        """Without the one-hot and is-missing inputs that are off in all the `counted` rows."""
        is_on = self.level == VALUE
        for j in np.unique(self.source[~is_on]):
            own = self._of_column(j)
            found = np.unique(np.nan_to_num(matrix[counted, j], nan=IS_MISSING))
            if self.levels[j] is None:
                found = np.array([IS_MISSING] * bool(np.isnan(matrix[counted, j]).any()))
            is_on[own] |= np.isin(self.level[own], found)
        return replace(self, source=self.source[is_on], level=self.level[is_on])

    def after(self, matrix: Floats[ROWS, COLUMNS]) -> "Inputs":
        """Once these rows too have been trained on."""
        return replace(self, blank=_without_values(matrix, np.array(self.blank, np.int64)))

    def select(self, selection: Selection) -> Ints[INPUTS]:
        """The plain inputs of these columns, in the order of a network's first weights."""
        if selection is None:
            return np.arange(self.plain, dtype=np.int32)
        inputs = np.concatenate([self._of_column(j) for j in self.columns(selection)])
        return inputs[np.argsort(self.level[inputs] != VALUE, kind="stable")].astype(np.int32)

    def columns(self, selection: Selection) -> Ints[COLUMNS]:
        return self._finder.positions(selection)

    def column_name(self, column: int | np.integer) -> Hashable:
        return int(column) if self.names is None else self.names[column]

    @cached_property
    def _is_number(self) -> Mask[COLUMNS]:
        return np.array([levels is None for levels in self.levels])

    @cached_property
    def _finder(self) -> "_Finder":
        return _Finder(self.names, self.width)

    @cached_property
    def _by_column(self) -> tuple[Ints[INPUTS], Ints[COLUMNS]]:
        """The plain inputs in the order of their columns, and where each column's begin."""
        order = np.argsort(self.source[: self.plain], kind="stable")
        return order, np.searchsorted(self.source[order], np.arange(self.width + 1))

    def _of_column(self, column: int | np.integer) -> Ints[INPUTS]:
        order, starts = self._by_column
        return order[starts[column] : starts[column + 1]]

    def _find(self, frame: Frame, used: Ints[COLUMNS]) -> Ints[COLUMNS]:
        """Where these columns are in new data: by name if both have names, else by position."""
        if self.names is not None and frame.names is not None:
            return frame.positions(self.names, used)
        if frame.width != self.width:
            raise ValueError(
                f"X must have {self.width} columns, as in training; got {frame.shape}."
            )
        return used

    def _in_kind(self, column: Column, position: int, label: str) -> Column:
        """Numbers stay numbers and codes stay categories, whatever dtype they now come in."""
        levels = self.levels[position]
        if position in self.blank:
            return column
        values = encode_column(column, levels, label)
        return (
            Column(values, column.missing, "float")
            if levels is None
            else replace(column, kind="category")
        )


class _Finder:
    """From the names and positions in `MLP.inputs` to positions."""

    def __init__(self, names: list[Hashable] | None, width: int) -> None:
        self.names, self.width = names or [], width

    @cached_property
    def by_name(self) -> dict[Hashable, int]:
        return {name: j for j, name in enumerate(self.names)}

    def positions(self, selection: Selection) -> Ints[COLUMNS]:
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
            hint = (
                suggest(column, map(str, self.names))
                if self.names
                else " Use positions with an array."
            )
            raise ValueError(f"inputs names {column!r}, which is not a column of X.{hint}")
        return self.by_name[column]


def frame_of(X: Data | Frame) -> Frame:
    if isinstance(X, Frame):
        return X
    frame = Frame("X", X)
    if len(frame.shape) != 2:
        advice = "Reshape it to (-1, 1) if it is one column, or to (1, -1) if it is one row."
        if hasattr(X, "iloc"):  # as an array, a row would lose its column names
            advice = "Pass X.to_frame() if it is one column. For one row, pass frame.iloc[[i]]."
        raise ValueError(f"X must have the shape (rows, columns); got {frame.shape}. {advice}")
    return frame


def _numbers(
    frame: Frame, used: Ints[COLUMNS], found: Ints[COLUMNS], is_number: Mask[COLUMNS]
) -> tuple[Floats[ROWS, COLUMNS], list[tuple[int, int]]]:
    """A matrix that has the plain numbers, and each other column's place in it and in the frame."""
    if frame.array is not None and is_number[used].all():
        return matrices.as_matrix(frame.array), []
    matrix = matrices.blank(len(frame), len(is_number))
    is_plain = is_number[used] & (frame.plain_kinds()[found] != "")
    frame.copy_numbers(found[is_plain], matrix, used[is_plain])
    return matrix, list(zip(used[~is_plain].tolist(), found[~is_plain].tolist(), strict=True))


def _without_values(matrix: Floats[ROWS, COLUMNS], columns: Ints[COLUMNS]) -> tuple[int, ...]:
    for rows in matrices.chunks(len(matrix), len(columns)):
        if not len(columns):
            break
        columns = columns[np.isnan(matrix[rows, columns]).all(axis=0)]
    return tuple(columns.tolist())


def _checked(
    matrix: Floats[ROWS, COLUMNS], used: Ints[COLUMNS], frame: Frame, found: Ints[COLUMNS]
) -> Mask[COLUMNS]:
    """Refuse infinities, and return which columns have missing values."""
    has_missing, bad = matrices.scan(matrix, used)
    if bad is not None:
        label = frame.label(int(found[np.searchsorted(used, bad[1])]))
        raise ValueError(
            f"{label} has {matrix[bad]} in row {bad[0]}. Values must be finite and within "
            "float32's range: replace it, with NaN if it is unknown."
        )
    return has_missing


# MERGED: One column of X as numbers: its values, or the number of each row's level.


def fit_column(column: Column, label: str) -> tuple[Values[LEVELS] | None, Floats[ROWS]]:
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
