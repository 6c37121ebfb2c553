"""Lets members learn an input or a target that was constant, with no jump in their predictions."""

import numpy as np

from vmapnets._data.scaling import Rescaled
from vmapnets._members.record import Roster
from vmapnets._members.state import State
from vmapnets._members.vectors import Vectors
from vmapnets._settings.table import groups


def disconnect(roster: Roster, state: State, rescaled: Rescaled) -> None:
    """Zero the weights from those inputs and to those outputs, which never counted, in `state`."""
    table, blueprints = roster.members, roster.blueprints
    is_touched = np.hstack([rescaled.inputs, rescaled.targets]).max(axis=1)[table["split"]]
    members = np.flatnonzero(is_touched)
    split, target, settings = (table[name][members] for name in ("split", "target", "settings"))
    which, selection = blueprints.architecture[settings], blueprints.selection[settings]
    for group in groups(split, target, which, selection):
        first = group[0]
        architecture = blueprints.architectures[which[first]]
        is_cut = np.zeros(architecture.size, bool)
        layers = list(architecture.layers(is_cut))
        layers[0][0][rescaled.inputs[split[first], blueprints.selections[selection[first]]]] = True
        woken = rescaled.targets[split[first], target[first] :][: architecture.targets]
        if woken.any():
            outputs = np.resize(woken, architecture.widths[-1])  # with a Gaussian's variances
            layers[-1][0][:, outputs] = layers[-1][1][outputs] = True
        for vectors in (state.weights, state.best):
            _zero(vectors, members[group], is_cut)
        if not callable(architecture.optimizer):
            _zero(state.moments, members[group], np.tile(is_cut, 2))


def _zero(vectors: Vectors, members: np.ndarray, is_cut: np.ndarray) -> None:
    if len(members := members[vectors.lengths[members] > 0]):
        matrix = vectors.take(members).matrix()
        matrix[:, is_cut] = 0
        vectors.put(members, Vectors.of_rows(matrix))
