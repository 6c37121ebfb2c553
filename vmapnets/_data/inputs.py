"""X as one numeric matrix, and the network inputs that are read from it.

The matrix has the columns of X, with text as the number of its level. One-hot and is-missing
inputs are computed as rows are gathered, so they take no memory and a memmap is used as it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from vmapnets._data import labels, matrices
from vmapnets._data.columns import Column, Frame, disguise
from vmapnets._settings.checks import some, suggest

# What an input makes of its column. A level's number, from 0, stands for its one-hot input.
VALUE, IS_MISSING = -1, -2
_MOST_FAULTS = 10  # columns that one error reports

Selection = tuple[str | int, ...] | None


@dataclass(frozen=True)
class Inputs:
    names: list[Any] | None  # of the columns of X, if it was a frame
    levels: list[np.ndarray | None]  # for each column of X; None for numbers
    source: np.ndarray  # (inputs,) the column that each input reads
    level: np.ndarray  # (inputs,) VALUE, IS_MISSING or a level

    @classmethod
    def fit(cls, X: Any, selections: Sequence[Selection]) -> tuple["Inputs", np.ndarray]:
        """Read X. Columns that no selection names are neither checked nor used."""
        frame = _frame(X)
        if not len(frame):
            raise ValueError(f"X must have at least one row; got shape {frame.shape}.")
        chosen = [_positions(s, frame.names, frame.width) for s in selections]
        used = np.unique(np.concatenate(chosen))
        levels: list[np.ndarray | None] = [None] * frame.width
        if frame.array is not None:
            matrix = matrices.as_matrix(frame.array)
        else:
            matrix = np.zeros((len(frame), frame.width))
            faults = []
            for j in used:
                try:
                    levels[j], matrix[:, j] = _fit_column(frame.column(j), frame.label(j))
                except ValueError as fault:
                    faults.append(str(fault))
            if faults:
                raise ValueError("\n".join(faults[:_MOST_FAULTS]))
        has_missing = _checked(matrix, used, frame, used)
        # Values come first: the fused engine reads a leading run of them a vector at a time.
        pairs = [(j, VALUE) for j in used if levels[j] is None]
        for j in used:
            if (categories := levels[j]) is not None:
                pairs += [(j, level) for level in range(len(categories))]
            pairs += [(j, IS_MISSING)] * int(has_missing[j])
        source, level = np.array(pairs, np.int32).T.copy()
        return cls(frame.names, levels, source, level), matrix

    def matrix(self, X: Any, inputs: np.ndarray | None = None) -> np.ndarray:
        """New rows as a matrix like the training one. Only what `inputs` read must be there."""
        frame, width = _frame(X), len(self.levels)
        used = np.unique(self.source if inputs is None else self.source[inputs])
        found = used
        if self.names is not None and frame.names is not None:
            position = {name: j for j, name in enumerate(frame.names)}
            if absent := [self.names[j] for j in used if self.names[j] not in position]:
                raise ValueError(f"X lacks columns that were trained on: {some(absent, 20)}.")
            found = np.array([position[self.names[j]] for j in used])
        elif frame.width != width:
            raise ValueError(f"X must have {width} columns, as in training; got {frame.shape}.")
        if frame.array is not None and all(self.levels[j] is None for j in used):
            matrix = matrices.as_matrix(frame.array)
        else:
            matrix = np.zeros((len(frame), width))
            for j, at in zip(used, found, strict=True):
                matrix[:, j] = _encode_column(frame.column(at), self.levels[j], frame.label(at))
        _checked(matrix, used, frame, found)
        return matrix

    def select(self, selection: Selection) -> np.ndarray:
        """The inputs of a network that sees these columns, in the order of its first weights."""
        if selection is None:
            return np.arange(len(self.source), dtype=np.int32)
        rank = np.full(len(self.levels), -1)
        rank[_positions(selection, self.names, len(self.levels))] = np.arange(len(selection))
        inputs = np.flatnonzero(rank[self.source] >= 0)
        order = np.lexsort((rank[self.source[inputs]], self.level[inputs] != VALUE))
        return inputs[order].astype(np.int32)

    def expand(self, block: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """Rows of the matrix as unscaled float64 inputs. Missing values stay NaN."""
        values = block.take(self.source[inputs], axis=-1).astype(np.float64, copy=False)
        level = self.level[inputs]
        if (flags := np.flatnonzero(level != VALUE)).size:
            raw, level = values[..., flags], level[flags]
            values[..., flags] = np.where(level == IS_MISSING, np.isnan(raw), raw == level)
        return values

    @cached_property
    def input_names(self) -> list[Any]:
        names = []
        for j, level in zip(self.source, self.level, strict=True):
            name, levels = f"x{j}" if self.names is None else self.names[j], self.levels[j]
            if level == IS_MISSING:
                name = f"{name} is missing"
            elif levels is not None:
                name = f"{name}={levels[level]}"
            names.append(name)
        return names


def _frame(X: Any) -> Frame:
    frame = Frame("X", X)
    if len(frame.shape) != 2:
        advice = "Reshape it to (-1, 1) if it is one column, or to (1, -1) if it is one row."
        if hasattr(X, "iloc"):  # as an array, a row would lose its column names
            advice = "Pass X.to_frame() if it is one column. For one row, pass frame.iloc[[i]]."
        raise ValueError(f"X must have the shape (rows, columns); got {frame.shape}. {advice}")
    return frame


def _positions(selection: Selection, names: list[Any] | None, width: int) -> np.ndarray:
    if selection is None:
        return np.arange(width)
    found = []
    for column in selection:
        if isinstance(column, int):
            if not -width <= column < width:
                raise ValueError(f"inputs has position {column}, but X has {width} columns.")
            found.append(column % width)
        elif names is None or column not in names:
            hint = suggest(column, map(str, names)) if names else " Use positions with an array."
            raise ValueError(f"inputs names {column!r}, which is not a column of X.{hint}")
        else:
            found.append(names.index(column))
    if len(set(found)) < len(found):
        raise ValueError(f"inputs must name each column once; got {selection}.")
    return np.array(found)


def _checked(matrix: np.ndarray, used: np.ndarray, frame: Frame, found: np.ndarray) -> np.ndarray:
    """Refuse infinities, and return which columns have missing values."""
    has_missing, bad = matrices.scan(matrix, used)
    if bad is not None:
        label = frame.label(int(found[np.searchsorted(used, bad[1])]))
        raise ValueError(
            f"{label} has {matrix[bad]} in row {bad[0]}. Values must be finite and within "
            "float32's range: replace it, with NaN if it is unknown."
        )
    return has_missing


def _fit_column(column: Column, label: str) -> tuple[np.ndarray | None, np.ndarray]:
    if column.is_numeric or column.missing.all():
        return None, _encode_column(column, None, label)
    levels, codes = labels.factorize(column)
    cause = disguise(levels.tolist()) if column.kind == "text" else None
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
    labels.warn_of_twins(label, levels)
    return levels, np.where(codes == labels.MISSING, np.nan, codes)


def _encode_column(column: Column, levels: np.ndarray | None, label: str) -> np.ndarray:
    if column.missing.all():
        return np.full(len(column.values), np.nan)
    if levels is not None:
        is_numeric = column.is_numeric or column.values.dtype.kind in "fiub"
        if is_numeric and all(isinstance(level, str) for level in levels):
            raise ValueError(
                f"{label} was text in training; got numbers. Pass the same levels: read_csv keeps "
                "them as text with dtype={name: str}."
            )
        if not is_numeric and levels.dtype.kind in "fiub":
            raise ValueError(
                f"{label} had numbers as its categories in training; got "
                f"{column.present()[0]!r}. Pass the same levels."
            )
        codes = labels.lookup(levels, column)
        if (new := column.values[codes == labels.UNKNOWN]).size:
            labels.warn_of_twins(label, dict.fromkeys(new), levels)
        return np.where(codes == labels.MISSING, np.nan, np.where(codes < 0, len(levels), codes))
    if column.values.dtype.kind not in "fiub" and not column.is_numeric:
        values = column.present().tolist()
        example = (disguise(values) or ("", values[0]))[1]
        raise ValueError(f"{label} was numeric in training; got {example!r}. Convert it.")
    return column.floats()
