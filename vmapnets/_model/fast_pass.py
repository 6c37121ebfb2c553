"""Prepares what `net(x)` runs, which is as few calls of NumPy as one row allows.

Where it costs no accuracy, the scaling of X and y is folded into the first and the last layer.
A learner finishes its members' outputs in the same way.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vmapnets._data.read.inputs import VALUE
from vmapnets._model.architecture import DenseArchitecture, Shape
from vmapnets._model.encoder import Encoder, Matrix
from vmapnets._model.head import Head, require_predict, softmax
from vmapnets._model.host import NUMPY
from vmapnets._model.roster import Roster
from vmapnets._rules.activations import ACTIVATIONS
from vmapnets._rules.losses import IDENTITY
from vmapnets._rules.translation import value_in_place
from vmapnets._util.arrays import INPUTS, OUTPUTS, PARAMETERS, Floats

# A mean of up to this many standard deviations can go into the weights at no cost in accuracy.
_FOLDABLE = 16
_TINY = 1e-30  # A unit between this and its inverse leaves float32 all its digits.
Layer = tuple[Floats[INPUTS, OUTPUTS], Floats[OUTPUTS]]
Finish = Callable[[Floats], Floats] | None


class FastPass(NamedTuple):
    """The steps of `net(x)` in order. `W` and `b` are the last layer, and None skips a step."""

    prepare: Callable[[ArrayLike], Floats] | None
    hidden: list[Layer]
    activate: Callable[[Floats], Floats]
    W: Floats
    b: Floats
    finish: Finish


def fast_pass(roster: Roster, weights: Floats[PARAMETERS]) -> FastPass:
    """Prepare the pass of the roster's only member."""
    architecture, encoder = roster.architecture_of(0), Encoder(roster, 0)

    def encode(x: ArrayLike) -> Floats:
        return encoder(Matrix(np.asarray(x, np.float64)), NUMPY)

    if not isinstance(architecture, DenseArchitecture):
        # The whole network runs as the preparation, before a last layer that changes nothing.
        def outputs(x: ArrayLike) -> Floats:
            inputs = encode(x)
            found = architecture.forward(weights[None], inputs.reshape(-1, inputs.shape[-1]), NUMPY)
            return found.reshape(*inputs.shape[:-1], architecture.outputs)

        last = np.eye(architecture.outputs), np.zeros(architecture.outputs)
        return FastPass(outputs, [], np.asarray, *_last_layer(roster, *last))

    layers: list[tuple[Floats, Floats]] = architecture.params(weights.astype(np.float64))
    scale, shift = encoder.scale, encoder.mean / encoder.scale
    is_plain = np.array_equal(encoder.source, np.arange(encoder.inputs.width))
    prepare: Callable[[ArrayLike], Floats] | None = encode
    if is_plain and (encoder.level == VALUE).all() and np.abs(shift).max() <= _FOLDABLE:
        W, b = layers[0]
        layers[0], prepare = (W / scale[:, None], b - shift @ W), None
    W, b, finish = _last_layer(roster, *layers.pop())
    hidden: list[Layer] = [(W.astype(np.float32), b.astype(np.float32)) for W, b in layers]
    activate = value_in_place(ACTIVATIONS[architecture.activation])
    return FastPass(prepare, hidden, activate, W.astype(np.float32), b, finish)


def _last_layer(roster: Roster, W: Floats, b: Floats) -> tuple[Floats, Floats, Finish]:
    """Fold the scaling of y into W and b, or else return a function that finishes the outputs."""
    head, shape = roster.head(0), roster.result_shape()
    if not _is_linear(head):
        return W, b.astype(np.float32), _curved(head, shape)
    (origin, unit), targets = head.predicting_units(), head.targets
    W, b = W[:, :targets] * unit, b[:targets] * unit + origin
    b = b.astype(_precision(origin, unit))
    return (W, b, None) if shape else (W[:, 0], b[0], None)


def finishing(head: Head, shape: Shape) -> Callable[[Floats], Floats]:
    """Return a function from raw outputs, (members, outputs, rows), to what `net(x)` gives.

    `shape` is that of one row's result.
    """
    if not _is_linear(head):
        curved = _curved(head, shape)
        return np.errstate(all="ignore")(lambda outputs: curved(outputs.mT))
    targets, precision, is_flat = head.targets, _precision(*head.predicting_units()), not shape
    origin, unit = np.array(head.predicting_units(), precision)
    origin, unit = (origin[..., 0], unit[..., 0]) if is_flat else (origin, unit)

    @np.errstate(all="ignore")
    def linear(outputs: Floats) -> Floats:
        values = (outputs[:, 0] if is_flat else outputs[:, :targets].mT) * unit
        values += origin
        return values

    return linear


def _is_linear(head: Head) -> bool:
    return head.loss.task == "regression" and head.loss.link == IDENTITY and not head.loss.levels


def _precision(origin: Floats, unit: Floats) -> type:
    """Return float32 if that holds these predictions as finely as the network computes them."""
    is_near = (np.abs(origin) <= _FOLDABLE * unit) & (unit > _TINY) & (unit < 1 / _TINY)
    return np.float32 if is_near.all() else np.float64


def _curved(head: Head, shape: Shape) -> Callable[[Floats], Floats]:
    """Return a function that finishes (..., outputs) with a link, a sort or into probabilities."""
    loss, targets = head.loss, head.targets
    if loss.task == "classification":
        return softmax
    if loss.task == "multilabel":
        return _sigmoid
    if loss.own:
        predict: Callable[[Floats], Floats] = np.asarray
        if loss.predict:
            require_predict(loss)
            from vmapnets._model.custom.running import row_predictions

            predict = row_predictions(loss, jit=True)
        return lambda rows: predict(rows).astype(float).reshape(rows.shape[:-1] + shape)[()]
    origin, unit = head.predicting_units()

    def finish(outputs: Floats) -> Floats:
        if loss.copies > 1:
            by_level = outputs.reshape(*outputs.shape[:-1], loss.copies, targets)
            outputs = (np.sort(by_level, -2) if loss.levels else by_level)[..., loss.middle, :]
        values = loss.link.value(outputs.astype(np.float64), np) * unit + origin
        return values if shape else values.T[0].T

    return finish


def _sigmoid(outputs: Floats) -> Floats:
    return np.exp(-np.logaddexp(0.0, -outputs, dtype=np.float64))
