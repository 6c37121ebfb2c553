"""Turns the raw outputs of a network into predictions in the user's units.

Training scores, `evaluate`, `predict` and both exports all go through `Head.predict`. Its `xp` is a
backend of `prediction.py`.
"""

from typing import Any, NamedTuple

import numpy as np

from vmapnets._data.encode.scaling import Scaling, target_unit
from vmapnets._model.architecture import Architecture
from vmapnets._rules.language import Real, Xp
from vmapnets._rules.losses import LossSpec
from vmapnets._settings.functions import SavedFunction
from vmapnets._util.arrays import Floats


class Prediction(NamedTuple):
    """What some networks predict. A field is None if it does not apply or was not asked for."""

    values: Real  # (..., rows, targets), or the classes or a `vn.Loss`'s values on the last axis
    log_probabilities: Real = None  # (..., rows, classes, targets)
    quantiles: Real = None  # (..., rows, levels, targets)
    std: Real = None  # A mean of networks also has its two parts, which follow.
    model_std: Real = None
    noise_std: Real = None


class Head(NamedTuple):
    """What a network's outputs mean: its loss, and the scaling of the targets that it learns.

    The arrays have a last axis of targets, and broadcast against (members, rows, targets).
    """

    loss: LossSpec
    outputs: int
    mean: Floats
    scale: Floats  # This is zero for a target that was constant in training
    spread: Floats

    @classmethod
    def of(cls, architecture: Architecture, scaling: Scaling, split: Any, columns: Any) -> "Head":
        """`split` and `columns` index the scaling's arrays, which are (splits, columns of y)."""
        loss, outputs, at = architecture.loss, architecture.outputs, (split, columns)
        if loss.task != "regression" or loss.other_shape is not None:
            return cls(loss, outputs, np.zeros(1), np.ones(1), np.ones(1))
        # A `vn.Loss` predicts what its outputs say, even for a target that was constant.
        scale = target_unit(scaling.y_scale[at]) if loss.own else scaling.y_scale[at]
        return cls(loss, outputs, scaling.y_mean[at], scale, scaling.y_spread[at])

    @property
    def targets(self) -> int:
        return self.loss.targets(self.outputs)

    def training_units(self) -> tuple[Floats, Floats]:
        """Return the origin and the unit of the scaled targets that the loss is given."""
        return self.loss.link.units(self.mean, target_unit(self.scale))

    def predicting_units(self) -> tuple[Floats, Floats]:
        """Return the origin and the unit of predictions, which keep a constant target constant."""
        origin, unit = self.training_units()
        return np.where(self.scale > 0, origin, self.mean), np.where(self.scale > 0, unit, 0.0)

    @np.errstate(all="ignore")
    def predict(self, outputs: Real, xp: Xp, offset: Floats | float = 0.0) -> Prediction:
        """Predict from (..., rows, outputs). `offset` is subtracted from values and quantiles."""
        if (loss := self.loss).task != "regression":
            return of_classes(self.log_probabilities(outputs, xp), loss, xp)
        if loss.own:
            values = xp.custom_predictions(loss, outputs) if loss.predict else outputs
            return Prediction(values.astype(xp.wide) - offset)
        outputs, (origin, unit) = self._by_target(outputs, xp), self.predicting_units()
        if loss.levels:
            scaled = loss.link.value(xp.sort(outputs, axis=-2), xp) * unit[..., None, :]
            quantiles = scaled + (origin - offset)[..., None, :]
            return Prediction(xp.take(quantiles, loss.middle, axis=-2), quantiles=quantiles)
        scaled, noise = loss.link.value(xp.take(outputs, 0, axis=-2), xp) * unit, None
        if loss.noise:
            last = xp.take(outputs, loss.copies - 1, axis=-2)
            noise = loss.noise(scaled + origin, last, unit, xp) * (unit > 0)
        return Prediction(scaled + (origin - offset), std=noise)

    def log_probabilities(self, outputs: Real, xp: Xp) -> Real:
        logits = self._by_target(outputs, xp)
        if self.loss.task == "multilabel":  # A label's two logits are 0 and its output.
            logits = logits * np.array([[0.0], [1.0]])
        return xp.log_softmax(logits, axis=-2)

    def _by_target(self, outputs: Real, xp: Xp) -> Real:
        return xp.unflatten(outputs.astype(xp.wide), self.outputs // self.targets, self.targets)


def require_predict(loss: LossSpec) -> None:
    if isinstance(saved := loss.predict, SavedFunction):
        raise ValueError(f"These networks cannot predict: their loss {saved.why_missing()}")


def of_classes(log_probabilities: Real, loss: LossSpec, xp: Xp) -> Prediction:
    """Add the probabilities: of every class, or with several labels of each one's second class."""
    index, axis = (1, -2) if loss.task == "multilabel" else (0, -1)
    return Prediction(xp.exp(xp.take(log_probabilities, index, axis=axis)), log_probabilities)


def softmax(logits: Floats) -> Floats:
    shares = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=np.float64)
    return shares / shares.sum(axis=-1, keepdims=True)
