"""Lets members learn an input or a target that was constant, with no jump in their predictions."""

import numpy as np

from vmapnets._arrays import MEMBERS, PARAMETERS, Floats, Ints, Mask, N
from vmapnets._data.scaling import Rescaled
from vmapnets._members.record import Roster
from vmapnets._members.state import State
from vmapnets._members.vectors import Vectors
from vmapnets._settings.table import groups

# What is left of a weight from such an input. It moves predictions by no more than rounding does,
# and unlike zero it lets a gradient through a ReLU that had no other input.
_TRACE = 2.0**-22


def disconnect(roster: Roster, state: State, rescaled: Rescaled) -> None:
    """Cut the weights from those inputs and to those outputs, which never counted, in `state`."""
    table = roster.members
    is_touched = np.hstack([rescaled.inputs, rescaled.targets]).max(axis=1)[table["split"]]
    members = np.flatnonzero(is_touched)
    split, target = table["split"][members], table["target"][members]
    which, selection = roster.architecture[members], roster.selection[members]
    for group in groups(split, target, which, selection):
        first = group[0]
        architecture = roster.architectures[which[first]]
        factors = np.ones(architecture.size, np.float32)
        layers = architecture.layers(factors)
        (first_W, _), (last_W, last_b) = layers[0], layers[-1]
        first_W[rescaled.inputs[split[first], roster.selections[selection[first]]]] = _TRACE
        woken = rescaled.targets[split[first], target[first] :][: architecture.targets]
        if woken.any():
            outputs = np.tile(woken, architecture.loss.copies)
            last_W[:, outputs] = last_b[outputs] = 0
        for vectors in (state.weights, state.best):
            _multiply(vectors, members[group], factors)
        if not callable(architecture.optimizer):
            _multiply(state.moments, members[group], np.tile(factors == 1, 2))


def _multiply(
    vectors: Vectors, members: Ints[MEMBERS], factors: Floats[PARAMETERS] | Mask[N]
) -> None:
    if len(members := members[vectors.lengths[members] > 0]):
        vectors.put(members, Vectors.of_rows(vectors.take(members).matrix() * factors))
