"""Reads the arrays of a learner's step, and checks their shapes, classes and weights."""

from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from vmapnets._data.read import labels
from vmapnets._data.read.inputs import Inputs
from vmapnets._data.read.targets import Targets, whole_rows
from vmapnets._settings.losses import LossSetting
from vmapnets._util import checks
from vmapnets._util.arrays import INPUTS, MEMBERS, Floats, Ints, Mask, N

# A weight below this share of the largest counts as zero. That keeps the products of a backward
# pass clear of float32's denormals.
NEGLIGIBLE_WEIGHT = 2.0**-100
_MOST_ROWS = 2**29  # Engines count rows in 32 bits.
_FLOATS = np.dtype(np.float32), np.dtype(np.float64)


class BatchReader:
    """Its results are contiguous floats, with a leading axis only if each member has its own."""

    def __init__(
        self,
        inputs: Inputs,
        used: Ints[INPUTS],
        targets: Targets,
        target: Ints[MEMBERS] | None,
        least: Floats[MEMBERS],
        losses: list[LossSetting],
    ) -> None:
        """`target` is the column of y that each member learns, or None if all learn all.

        `least` is the lowest y that each member's loss takes, and `losses` are the distinct ones.
        """
        self._inputs, self._used, self._targets, self._target = inputs, used, targets, target
        self._width, self._target_width, self._losses = inputs.width, targets.width, losses
        least = least[:1] if (least == least[0]).all() else least
        self._least = least[:, None, None] if np.isfinite(least).any() else None
        sizes = np.array([-1 if levels is None else len(levels) for levels in inputs.levels])
        self._categories = np.flatnonzero(sizes >= 0)
        self._levels = sizes[self._categories]
        self._classes = {"regression": 0, "multilabel": 2}.get(targets.task, targets.class_count)
        # With classes such as 1, 2 and 3, a number in y could be meant as a position or as a label.
        # This has the class that each position is the label of, for as long as that is in doubt.
        self._as_labels: Ints[N] | None = None
        if targets.task == "classification":
            as_labels = labels.positions(targets.levels[0], range(self._classes))
            if ((as_labels >= 0) & (as_labels != np.arange(self._classes))).any():
                self._as_labels = as_labels

    def encode(self, X: Any) -> Floats:
        """Read raw rows. A pandas Series that names the columns is one of them."""
        if self._is_named_row(X):
            return self.encode(X.to_frame().T.infer_objects())[0]
        return self._inputs.encoded(X, self._used)

    def x(self, X: ArrayLike, members: int) -> Floats:
        """Return one row, a matrix, or a matrix for each member."""
        is_raw = type(X) is not np.ndarray and (hasattr(X, "columns") or self._is_named_row(X))
        x = _floats("X", self.encode(X) if is_raw else X)
        shape, width = x.shape, self._width
        if not shape or shape[-1] != width or (len(shape) > 2 and shape[:-2] != (members,)):
            _refuse("X", shape, f"(rows, {width})", f"({members}, rows, {width})")
        if len(shape) > 1 and shape[-2] > _MOST_ROWS:
            raise ValueError(f"X may have up to {_MOST_ROWS:,} rows; got {shape[-2]:,}.")
        if len(self._categories):  # Any number but a level's is a new level, as in `net(x)`.
            codes = x[..., self._categories]
            is_odd = (codes < 0) | (codes > self._levels) | (codes > np.floor(codes))
            if is_odd.any():
                x = x.copy()
                x[..., self._categories] = np.where(is_odd, self._levels, codes)
        return x

    def y(self, y: Any, rows: tuple[int, ...], members: int) -> Floats:
        """Return (..., rows, targets). `rows` is empty if X was a single row."""
        width, targets = self._target_width, self._targets
        if width > 1 and type(y) is not np.ndarray and hasattr(y, "columns"):
            y = targets.matrix(y)
        elif self._classes and _has_text(y):  # NumPy would read the label "1" as a position.
            raise TypeError(f"y must be an array of numbers, and has text. {_HINTS['y']}")
        found = _floats("y", y)
        shape, count, last = found.shape, rows or (1,), () if targets.flat else (width,)
        is_one_value = found.size == count[0] * width == 1
        if shape == (*rows, width) or (width == 1 and shape == rows) or is_one_value:
            found = found.reshape(*count, width)
        elif shape == (members, *rows, width) or (width == 1 and shape == (members, *rows)):
            found = found.reshape(members, *count, width)
        else:
            _refuse("y", shape, (*rows, *last), (members, *rows, *last))
        if self._classes:
            is_odd = (found < 0) | (found >= self._classes) | (found > np.floor(found))
            if is_odd.any():
                raise ValueError(
                    f"y must hold {self._meaning()}, or NaN; got {found[is_odd][0]:g}."
                )
            if self._as_labels is not None:
                positions = found[found == found].astype(int)
                self._warn_if_labels(positions, self._as_labels[positions])
        if self._least is not None and (is_low := found < self._least).any():
            least = np.broadcast_to(self._least, is_low.shape)[is_low][0]
            raise ValueError(
                f"y must be at least {least:g} for these members' loss; got {np.nanmin(found):g}. "
                "If that stands for a missing value, pass NaN."
            )
        return found if width == 1 else whole_rows(found, self._losses, self._target is not None)

    def weights(self, sample_weight: ArrayLike, rows: tuple[int, ...], members: int) -> Floats:
        """Return (..., rows) in float32. Each member's largest is 1, which changes no mean."""
        weight = _floats("sample_weight", sample_weight)
        if weight.shape not in (rows, (members, *rows)):
            _refuse("sample_weight", weight.shape, rows, (members, *rows))
        weight = weight if rows else weight[..., None]
        largest = weight.max(axis=-1, keepdims=True)
        if not (weight.min() >= 0 and largest.max() < np.inf):
            odd = weight[~((weight >= 0) & (weight < np.inf))][0]
            raise ValueError(f"sample_weight must be finite and not negative; got {odd}.")
        weight = (weight / np.where(largest > 0, largest, 1)).astype(np.float32)
        weight[weight < NEGLIGIBLE_WEIGHT] = 0
        return weight

    def mean_weights(self, y: Floats, weight: Floats, by_row: Mask[MEMBERS]) -> Floats[MEMBERS]:
        """Average each member's nonzero weights over its targets or, where `by_row`, its rows."""
        known = y == y
        if self._target is not None:
            everyone = np.arange(len(self._target))
            known = np.broadcast_to(known, (len(everyone), *known.shape[-2:]))
            known = known[everyone, :, self._target, None]
        counts = known.sum(axis=-1)
        if by_row.any():
            counts = np.where(by_row[:, None], counts > 0, counts)
        total, count = (counts * weight).sum(axis=-1), (counts * (weight > 0)).sum(axis=-1)
        return np.broadcast_to(np.where(count > 0, total / np.maximum(count, 1), 1), by_row.shape)

    def _is_named_row(self, X: Any) -> bool:
        names = self._inputs.names
        return bool(names and hasattr(X, "iloc") and X.ndim == 1 and X.index.isin(names).any())

    def _warn_if_labels(self, positions: Ints[N], as_labels: Ints[N]) -> None:
        """Warn once, unless a number that is no label has shown that y does hold positions."""
        if (as_labels < 0).any():
            self._as_labels = None
        elif (as_labels != positions).any():
            checks.warn(
                f"Numbers in y are read as {self._meaning()}, but these could be the labels "
                f"themselves. If they are, pass {_TO_POSITIONS} instead."
            )
            self._as_labels = None

    def _meaning(self) -> str:
        if self._targets.task == "multilabel":
            return "0 or 1"
        classes = checks.some(self._targets.levels[0])
        return f"positions from 0 to {self._classes - 1} in the classes {classes}"


def _has_text(y: Any) -> bool:
    array = np.asarray(y)
    return array.dtype.kind not in "biuf" and any(isinstance(v, str | bytes) for v in array.flat)


def _floats(name: str, given: ArrayLike) -> Floats:
    array: Any = given
    if type(array) is np.ndarray and array.dtype in _FLOATS and array.flags.carray:
        return array
    try:
        array = (
            np.ma.filled(given.astype(float), np.nan) if np.ma.isMA(given) else np.asarray(given)
        )
        if array.dtype.kind not in "biufO":
            raise TypeError(f"it has the type {array.dtype}")
        return np.array(array, np.float32 if array.dtype == np.float32 else np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be an array of numbers ({error}). {_HINTS[name]}".strip()
        ) from None


_TO_POSITIONS = "pandas.Index(study.classes).get_indexer(y)"
_HINTS = {
    "X": "Pass raw rows as a DataFrame, or as learner.encode(X) of one.",
    "y": f"For classes, pass their positions in study.classes, as {_TO_POSITIONS} gives them, "
    "and for several labels 0 or 1.",
    "sample_weight": "",
}


def _refuse(name: str, shape: tuple[int, ...], shared: object, own: object) -> NoReturn:
    raise ValueError(
        f"{name} must have the shape {shared}, or {own} to give each member its own; got {shape}."
    )
