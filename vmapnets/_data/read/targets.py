"""Reads y into one numeric matrix, and works out the task that it poses."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from vmapnets._data import matrices
from vmapnets._data.read import labels
from vmapnets._data.read.frames import Frame, as_frame
from vmapnets._data.read.text_checks import first_non_number, misread_as_text
from vmapnets._rules.losses import TaskName
from vmapnets._settings.losses import LossSetting, has_own_outputs, task_of_losses
from vmapnets._util import checks
from vmapnets._util.arrays import LEVELS, ROWS, TARGETS, Data, Floats, Ints, Values

_SOFT_LABELS = (
    "These look like probabilities, and the built-in losses for classes take no soft labels. Pass "
    "the likeliest labels, or write a cross-entropy for the probabilities with vn.Loss."
)


@dataclass(frozen=True)
class Targets:
    """How y maps to a matrix of values or class numbers, in which NaN is a missing target."""

    task: TaskName
    names: list[Hashable] | None  # the names of the columns of y, if it was a frame
    width: int
    flat: bool  # whether y was 1-D
    levels: list[Values[LEVELS]]  # the labels of each column; empty for regression

    @classmethod
    def fit(
        cls,
        y: Data,
        asked: TaskName | Literal["auto"],
        losses: list[LossSetting],
        like: "Targets | None" = None,
    ) -> tuple["Targets", Floats[ROWS, TARGETS]]:
        """Read y. If earlier targets are given as `like`, the columns are put in their order."""
        frame = _frame(y)
        if not len(frame):
            raise ValueError(f"y must have at least one row; got shape {frame.shape}.")
        checks.choice("task", asked, ["auto", *get_args(TaskName)])
        task = task_of_losses(losses, None if asked == "auto" else asked) or _task_of_columns(frame)
        if task == "classification" and frame.width > 1:
            raise ValueError(
                f"Classification takes one column of labels; y has shape {frame.shape}. "
                + _advice_on_columns_of_labels(frame)
            )
        order = like._find(frame) if like else np.arange(frame.width)
        labelled = [] if task == "regression" else order.tolist()
        levels = [_levels(frame, j, task) for j in labelled]
        for j, new, old in zip(labelled, levels, like.levels if like else (), strict=False):
            unknown = new[labels.positions(old, new) < 0]
            labels.require_same_type(frame.label(j), "class", old, unknown)
        names = (like.names or frame.names) if like and like.width > 1 else frame.names
        targets = cls(task, names, frame.width, len(frame.shape) == 1, levels)
        return targets, targets.matrix(frame)

    @property
    def classes(self) -> Values[LEVELS] | None:
        """The classes or labels that the last axis of probabilities stands for."""
        if self.task == "multilabel":
            return self.labels
        return self.levels[0].copy() if self.levels else None

    @property
    def labels(self) -> Values[TARGETS]:
        """The name, or else the position, of each column of y."""
        return np.arange(self.width) if self.names is None else labels.objects(self.names)

    @property
    def class_count(self) -> int:
        """The number of classes in each column of y, which is 0 for regression."""
        return len(self.levels[0]) if self.levels else 0

    @property
    def result_width(self) -> int:
        """The length of a prediction's last axis: a value for each class, or for each target."""
        return self.class_count if self.task == "classification" else self.width

    def matrix(self, y: Data | Frame) -> Floats[ROWS, TARGETS]:
        frame = _frame(y)
        order = self._find(frame)
        if self.task == "regression" and frame.array is not None:
            matrix = matrices.as_matrix(frame.array)
        elif self.task == "regression" and (frame.plain_kinds() != "").all():
            matrix = matrices.blank(len(frame), self.width)
            frame.copy_numbers(order, matrix, np.arange(self.width))
        else:
            columns = [self._encode(frame, j, i) for i, j in enumerate(order.tolist())]
            matrix = np.stack(columns, axis=1)
        if bad := matrices.scan(matrix, np.arange(self.width))[1]:
            raise ValueError(
                f"{frame.label(order[bad[1]])} has {matrix[bad]} in {frame.name_row(bad[0])}. "
                "Targets must be finite and within float32's range: replace it, with NaN if it is "
                "unknown."
            )
        return matrix

    def decode(self, values: Values) -> Values:
        """Turn values or probabilities into what `predict` returns, which is shaped as y was."""
        if self.task == "classification":
            codes = np.where(np.isnan(values[..., 0]), labels.MISSING, values.argmax(axis=-1))
            values = labels.decode(self.levels[0], codes)[..., None]
        elif self.task == "multilabel":
            codes = np.where(np.isnan(values), labels.MISSING, values > 0.5)
            columns = [labels.decode(known, codes[..., j]) for j, known in enumerate(self.levels)]
            is_uniform = len({column.dtype for column in columns}) == 1
            values = np.stack(columns, axis=-1, dtype=None if is_uniform else object)
        return values[..., 0] if self.flat else values

    def decode_quantiles(self, quantiles: Floats) -> Floats:
        """Turn an array of (..., levels, targets) into what `predict_quantiles` returns."""
        return quantiles[..., 0] if self.flat else np.ascontiguousarray(quantiles.mT)

    def require_classes(self) -> None:
        if self.task == "regression":
            raise ValueError(
                "predict_proba is for classes, and these networks regress. Use predict, or train "
                "with task='classification' if y holds labels. A vn.Loss gives its probabilities "
                "through predict."
            )

    def _find(self, frame: Frame) -> Ints[TARGETS]:
        if frame.width != self.width:
            raise ValueError(f"y must have {self.width} columns, as before; got {frame.shape}.")
        order = np.arange(self.width)
        return frame.positions(self.names, order) if self.names and self.width > 1 else order

    def _encode(self, frame: Frame, at: int, position: int) -> Floats[ROWS]:
        """Read the frame's column `at`, which was at this `position` in training."""
        column, label = frame.column(at), frame.label(at)
        if self.task == "regression":
            if not column.holds_numbers and not column.missing.all():
                example = first_non_number(column.present().tolist())
                raise ValueError(
                    f"{label} must be numeric for regression; got {example!r}. "
                    "Turn it into numbers, as a vn.Loss needs too. For labels under another loss, "
                    "pass task='classification'."
                )
            return column.floats()
        codes = labels.lookup(self.levels[position], column)
        if (codes == labels.UNKNOWN).any():
            new = dict.fromkeys(column.values[codes == labels.UNKNOWN])
            labels.require_same_type(label, "class", self.levels[position], new)
            raise ValueError(
                f"{label} has classes that the training targets lack: {checks.some(new)}. The "
                f"first is in {frame.name_row((codes == labels.UNKNOWN).argmax())}. "
                "Train a new study on data with every class."
            )
        return np.where(codes < 0, np.float32("nan"), codes.astype(np.float32))


def whole_rows(y: Floats, losses: Collection[LossSetting], per_target: bool) -> Floats:
    """Blank each row that lacks some targets, if a `vn.Loss` is to read it. y is (..., columns)."""
    if per_target or not any(map(has_own_outputs, losses)):
        return y
    is_missing = np.isnan(y)
    if not (is_partial := is_missing.any(axis=-1) & ~is_missing.all(axis=-1)).any():
        return y
    if not all(map(has_own_outputs, losses)):
        raise ValueError(
            f"Row {np.argwhere(is_partial)[0, -1]} of y lacks some of its columns. A vn.Loss "
            "leaves out such a row and the other losses use it, so they cannot be compared. Drop "
            "such rows, or make a call for each loss."
        )
    return np.where(is_partial[..., None], np.nan, y)


def _frame(y: Data | Frame) -> Frame:
    if y is None or isinstance(y, str):
        raise TypeError(f"y must have a target for each row; got {y!r}. Pass the column itself.")
    return as_frame("y", y)


def _task_of_columns(frame: Frame) -> TaskName:
    if (frame.plain_kinds() == "f").any():
        return "regression"
    columns = [frame.column(j) for j in range(frame.width)]
    if any(column.kind == "float" for column in columns):
        return "regression"
    levels = [labels.factorize(column)[0] for column in columns]
    for j, (column, found) in enumerate(zip(columns, levels, strict=True)):
        is_binary = len(found) == 2 or (frame.width > 1 and set(found.tolist()) <= {0, 1})
        if column.kind == "integer" and not is_binary:
            raise ValueError(
                f"{frame.label(j)} holds integers with {len(found)} different values, which may "
                "be labels or counts. Say which: task='classification' or task='regression'."
            )
        if column.kind == "time":
            raise ValueError(
                f"{frame.label(j)} holds dates or times, such as {str(found[0])!r}. Turn them "
                "into numbers, or pass task='classification' if these are labels."
            )
        # A few short codes such as "1" and "2" are labels; many, or fractions, are measurements.
        may_be_misread = column.kind == "text" and len(found) > 2
        cause = misread_as_text(found.tolist()) if may_be_misread else None
        if cause and (len(found) > 20 or not all(str(text).isdigit() for text in found)):
            raise ValueError(
                f"{frame.label(j)} is text that looks like {cause[0]}, such as {cause[1]!r}. "
                "Convert it, or pass task='classification' if these are labels."
            )
    return "classification" if frame.width == 1 else "multilabel"


def _advice_on_columns_of_labels(frame: Frame) -> str:
    columns = [frame.column(j) for j in range(frame.width)]
    found = [labels.factorize(column)[0] for column in columns]
    if any(map(_are_probabilities, found)):
        return _SOFT_LABELS
    if max(map(len, found)) > 2:
        return "With more than two classes, train on each column in a call of its own."
    return (
        "Pass the labels rather than their one-hot form, or task='multilabel' for yes/no columns."
    )


def _are_probabilities(levels: Values[LEVELS]) -> bool:
    is_fraction = levels.dtype.kind == "f" and (levels != np.round(levels)).any()
    return bool(is_fraction and levels.min() >= 0 and levels.max() <= 1)


def _levels(frame: Frame, position: int, task: TaskName) -> Values[LEVELS]:
    column, label = frame.column(position), frame.label(position)
    levels = labels.factorize(column)[0]
    if task == "multilabel" and column.is_numeric and set(levels.tolist()) <= {0, 1}:
        return np.array([0, 1], levels.dtype)
    is_continuous = column.kind == "float" and (levels != np.round(levels)).any()
    is_continuous &= len(levels) > max(2, len(column.present()) / 2)
    if _are_probabilities(levels) and (is_continuous or (task == "multilabel" and len(levels) > 2)):
        raise ValueError(f"{label} must hold labels for {task}. {_SOFT_LABELS}")
    if task == "multilabel" and len(levels) > 2:
        raise ValueError(
            f"{label} has {len(levels)} classes. With several columns of labels, multi-label or "
            "per_target, each must have two. Train on this column in a call of its own."
        )
    if column.kind == "float" and np.isinf(levels).any():
        row = np.isinf(column.values).argmax()
        raise ValueError(
            f"{label} has {column.values[row]} in {frame.name_row(row)}. Labels must be finite: "
            "replace it, with NaN if it is unknown."
        )
    if is_continuous:
        raise ValueError(
            f"{label} must hold labels for classification; got {len(levels)} different numbers, "
            f"such as {checks.some(levels[:2])}. Bin them, or train with task='regression'."
        )
    if len(levels) < 2:
        raise ValueError(f"{label} must have two classes or more; got {len(levels)} class.")
    labels.warn_of_lookalikes(label, levels)
    return levels
