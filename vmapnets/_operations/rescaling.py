"""Lets members learn an input or a target that was constant, with no jump in their predictions."""

import numpy as np

from vmapnets._data.encode.scaling import Rescaled
from vmapnets._model.head import Head
from vmapnets._model.roster import Roster
from vmapnets._model.vectors import Vectors
from vmapnets._state.state import State
from vmapnets._util.arrays import MEMBERS, PARAMETERS, TARGETS, Floats, Ints, Mask, N
from vmapnets._util.grouping import groups

# What is left of a weight from such an input. It moves predictions by no more than rounding does,
# and unlike zero it lets a gradient through a ReLU that had no other input.
_TRACE = 2.0**-22


def reset_unused_weights(roster: Roster, state: State, rescaled: Rescaled) -> None:
    """Cut the weights from those inputs and to those outputs, which never counted, in `state`."""
    table = roster.members
    is_touched = np.hstack([rescaled.inputs, rescaled.targets]).max(axis=1)[table["split"]]
    members = np.flatnonzero(is_touched)
    split, target = table["split"][members], table["target"][members]
    which, selection = roster.architecture[members], roster.selection[members]
    for group in groups(split, target, which, selection):
        first = group[0]
        architecture = roster.architectures[which[first]]
        if not architecture.is_dense:  # It is not known which of its weights read an input.
            continue
        factors = np.ones(architecture.size, np.float32)
        shifts = np.zeros_like(factors)
        layers = architecture.params(factors)
        (first_W, _), (last_W, last_b) = layers[0], layers[-1]
        first_W[rescaled.inputs[split[first], roster.selections[selection[first]]]] = _TRACE
        own = split[first], roster.columns_of(members[first])
        if (woken := rescaled.targets[own]).any():
            outputs = np.tile(woken, architecture.loss.copies)
            last_W[:, outputs] = last_b[outputs] = 0
            biases = np.tile(
                _first_outputs(
                    Head.of(architecture, rescaled.scaling, *own), rescaled.new_means[own]
                ),
                architecture.loss.copies,
            )
            architecture.params(shifts)[-1][1][outputs] = biases[outputs]
        for vectors in (state.weights, state.best):
            _change(vectors, members[group], factors, shifts)
        if not callable(architecture.optimizer):
            _change(state.moments, members[group], np.tile(factors == 1, 2), 0.0)


@np.errstate(all="ignore")
def _first_outputs(head: Head, new_means: Floats[TARGETS]) -> Floats[TARGETS]:
    """Return outputs that predict the old constant, or the new mean if no output can give that."""
    origin, unit = head.training_units()
    old, new = (head.loss.link.output((y - origin) / unit) for y in (head.mean, new_means))
    return np.where(np.isfinite(old), old, new)


def _change(
    vectors: Vectors,
    members: Ints[MEMBERS],
    factors: Floats[PARAMETERS] | Mask[N],
    shifts: Floats[PARAMETERS] | float,
) -> None:
    if len(members := members[vectors.lengths[members] > 0]):
        vectors.put(members, Vectors.of_rows(vectors.take(members).matrix() * factors + shifts))
