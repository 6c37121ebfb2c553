"""What `net(x)` runs: the layers with the scaling folded in, and what is left before and after."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vmapnets._data.encode.scaling import Scaling, finished, standardised
from vmapnets._data.read.inputs import VALUE, Inputs
from vmapnets._model import head as meaning
from vmapnets._model.host import raw_outputs
from vmapnets._model.roster import Roster
from vmapnets._rules.activations import ACTIVATIONS
from vmapnets._rules.losses import IDENTITY
from vmapnets._rules.translation import value_in_place
from vmapnets._util.arrays import INPUTS, OUTPUTS, PARAMETERS, Floats, Ints

# A mean of up to this many standard deviations can go into the weights at no cost in accuracy.
_FOLDABLE = 16

Layer = tuple[Floats[INPUTS, OUTPUTS], Floats[OUTPUTS]]


class FastPass(NamedTuple):
    prepare: Callable[[ArrayLike], Floats] | None
    hidden: list[Layer]
    activate: Callable[[Floats], Floats]
    W: Floats
    b: Floats
    finish: Callable[[Floats], Floats] | None


def fast_pass(roster: Roster, weights: Floats[PARAMETERS], scaling: Scaling) -> FastPass:
    """Of the one member of `roster`."""
    if (architecture := roster.architecture_of(0)).network:
        return _of_own_network(roster, weights, scaling)
    params: list[tuple[Floats, Floats]] = architecture.layers(weights)
    layers: list[Layer] = [(W.astype(np.float64), b.astype(np.float64)) for W, b in params]
    used, inputs, prepare = roster.inputs_used(), roster.schema.inputs, None
    is_plain = np.array_equal(inputs.source[used], np.arange(len(inputs.levels)))
    shift = scaling.x_mean / scaling.x_scale
    if is_plain and (inputs.level[used] == VALUE).all() and np.abs(shift).max() <= _FOLDABLE:
        W, b = layers[0]
        layers[0] = W / scaling.x_scale[:, None], b - shift @ W
    else:
        prepare = partial(_as_inputs, inputs, used, scaling)
    W, b, finish = _head(roster, *layers.pop(), scaling)
    hidden: list[Layer] = [(W.astype(np.float32), b.astype(np.float32)) for W, b in layers]
    activate = value_in_place(ACTIVATIONS[architecture.activation])
    return FastPass(prepare, hidden, activate, W.astype(np.float32), b, finish)


def _of_own_network(roster: Roster, weights: Floats[PARAMETERS], scaling: Scaling) -> FastPass:
    """All of it runs as the preparation, for a last layer that does nothing."""
    architecture, used = roster.architecture_of(0), roster.inputs_used()

    def outputs(x: ArrayLike) -> Floats:
        inputs = _as_inputs(roster.schema.inputs, used, scaling, x)
        found = raw_outputs(architecture, weights[None], inputs.reshape(-1, len(used)))
        return found.reshape(*inputs.shape[:-1], architecture.outputs)

    head = _head(roster, np.eye(architecture.outputs), np.zeros(architecture.outputs), scaling)
    return FastPass(outputs, [], np.asarray, *head)


def _head(
    roster: Roster, W: Floats, b: Floats, scaling: Scaling
) -> tuple[Floats, Floats, Callable[[Floats], Floats] | None]:
    architecture, mean, scale = roster.architecture_of(0), scaling.y_mean, scaling.y_scale
    loss, is_flat = architecture.loss, roster.schema.targets.flat
    if loss.task != "regression":
        return W, b.astype(np.float32), lambda x: meaning.predictions(x, loss, mean, scale)
    if loss.link != IDENTITY or loss.levels:
        origin, unit = meaning.predicting_units(loss, mean, scale)
        wanted = 0 if is_flat else slice(None)
        return W, b.astype(np.float32), lambda x: meaning.values(x, loss, origin, unit).T[wanted].T
    W, b = W[:, : architecture.targets] * scale, b[: architecture.targets] * scale + mean
    if (np.abs(mean) <= _FOLDABLE * scale).all():
        b = b.astype(np.float32)
    return (W[:, 0], b[0], None) if is_flat else (W, b, None)


def _as_inputs(inputs: Inputs, used: Ints[INPUTS], scaling: Scaling, x: ArrayLike) -> Floats:
    scaled = standardised(inputs.expand(np.asarray(x), used), scaling)
    return finished(scaled, inputs, used, scaling).astype(np.float32)
