"""A Net's or an Ensemble's whole prediction, written once for JAX and for ONNX.

`xp` is as for a rule, and also has `take`, `isnan`, `matmul`, `sum`, `sort`, `concatenate`,
`log_softmax` and `logsumexp`. Its `wide` and `narrow` are the types for the user's units and for
the layers.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from vmapnets._data.encode import target_means
from vmapnets._data.encode.scaling import Scaling, take_scaling
from vmapnets._data.read.inputs import IS_MISSING, MEAN, RAMP, ROBUST, Inputs
from vmapnets._model import head as meaning
from vmapnets._model.architecture import Architecture
from vmapnets._model.calibration import LEAST_OF_A_CLASS, LEAST_OF_A_LABEL
from vmapnets._model.fitted import FittedModel
from vmapnets._rules.activations import ACTIVATIONS
from vmapnets._rules.encodings import ramp, squash
from vmapnets._rules.language import Real, Xp
from vmapnets._util.arrays import INPUTS, MEMBERS, PARAMETERS, Floats, Ints
from vmapnets._util.grouping import groups


class Matrix(NamedTuple):
    """Encoded rows. Where `wide` is float32, `low` has what float64 held beyond it."""

    high: Real
    low: Real = None


class _Alike(NamedTuple):
    """The outputs of members with one architecture and scaling."""

    outputs: Real  # (members, rows, outputs)
    shares: Floats[MEMBERS]
    architecture: Architecture
    scaling: Scaling


def require_whole(networks: FittedModel, method: str) -> None:
    roster, schema = networks.roster, networks.roster.schema
    if schema.keys is not None:
        raise ValueError(
            f"This ensemble has networks for each key. Export one key's: ensemble[key].{method}."
        )
    if not networks.weights.lengths.all():
        raise ValueError("This network has no weights: it diverged, or had no rows to train on.")
    if schema.per_target and len(np.unique(roster.members["target"])) < schema.targets.width:
        raise ValueError("Some target has no network in this ensemble. Export its nets instead.")


def predictions(networks: FittedModel, matrix: Matrix, xp: Xp) -> dict[str, Real]:
    """Each is (rows, columns, ...): "probabilities", or "values" and any "quantiles" or "std"."""
    roster, found = networks.roster, []
    is_regression = roster.schema.targets.task == "regression"
    for target in np.unique(roster.members["target"]):
        members = np.flatnonzero(roster.members["target"] == target)
        parts = list(_outputs(networks, members, matrix, xp))
        if is_regression:
            found.append(_values(parts, any(loss.noise for loss in roster.losses), xp))
            continue
        temperatures = None
        if networks.calibration:
            temperatures = networks.calibration.temperatures()[0, _columns(networks, target)]
        found.append({"probabilities": _probabilities(parts, temperatures, xp)})
    return {name: xp.concatenate([own[name] for own in found], axis=1) for name in found[0]}


def _columns(networks: FittedModel, target: int) -> slice:
    return slice(target, target + 1) if networks.roster.schema.per_target else slice(None)


def _outputs(
    networks: FittedModel, members: Ints[MEMBERS], matrix: Matrix, xp: Xp
) -> Iterator[_Alike]:
    roster, table = networks.roster, networks.roster.members
    for readers in groups(table["split"][members], roster.selection[members]):
        own, first = members[readers], members[readers[0]]
        chosen = roster.selections[roster.selection[first]]
        columns = _columns(networks, table["target"][first])
        scaling = take_scaling(roster.scaling, int(table["split"][first]), chosen, columns)
        x = _inputs(matrix, roster.schema.inputs, chosen, scaling, xp)
        for group in groups(roster.architecture[own]):
            alike, architecture = own[group], roster.architecture_of(own[group[0]])
            outputs = _layers(architecture, networks.weights.take(alike).matrix(), x, xp)
            yield _Alike(outputs.astype(xp.wide), networks.shares[alike], architecture, scaling)


def _inputs(matrix: Matrix, inputs: Inputs, chosen: Ints[INPUTS], scaling: Scaling, xp: Xp) -> Real:
    """(rows, inputs), as `standardised` and `finished` make them."""
    runs, kinds = [], np.minimum(inputs.level[chosen], 0)
    for kind, places in groupby(range(len(chosen)), kinds.item):
        at = np.array(list(places))
        source, factor = inputs.source[chosen[at]], 1 / scaling.x_scale[at]
        raw = xp.take(matrix.high, source, axis=1)
        if kind == MEAN:
            run = _looked_up(raw, inputs, chosen[at], scaling, xp)
        elif kind in (0, IS_MISSING):
            is_on = xp.isnan(raw) if kind == IS_MISSING else raw == inputs.level[chosen[at]]
            run = is_on.astype(xp.wide) * factor
        else:
            mean = scaling.x_mean[at]
            high = mean.astype(xp.wide)
            centred = raw - high
            if matrix.low is not None:
                centred += xp.take(matrix.low, source, axis=1) - (mean - high)
            run = xp.where(xp.isnan(raw), scaling.x_fill[at] - mean, centred) * factor
            run = {ROBUST: squash, RAMP: ramp}.get(kind, lambda x, xp: x)(run, xp)
        runs.append(run.astype(xp.narrow))
    return xp.concatenate(runs, axis=1)


def _looked_up(codes: Real, inputs: Inputs, chosen: Ints[INPUTS], scaling: Scaling, xp: Xp) -> Real:
    means = scaling.level_means[..., target_means.NO_INNER_FOLD]
    target, first = target_means.places(inputs, chosen)
    unseen = np.array([np.size(inputs.levels[j]) for j in inputs.source[chosen]], float)
    entry = xp.where(
        xp.isnan(codes), target_means.MISSING_LEVEL, xp.minimum(xp.maximum(codes, 0.0), unseen)
    )
    places = entry.astype(np.int32) + (target * means.shape[1] + first).astype(np.int32)
    return xp.take(means.reshape(-1), places, axis=0)


def _layers(
    architecture: Architecture, weights: Floats[MEMBERS, PARAMETERS], x: Real, xp: Xp
) -> Real:
    if architecture.network:
        return xp.own_network(architecture, weights, x)
    for layer, (W, b) in enumerate(architecture.layers(weights)):
        x = ACTIVATIONS[architecture.activation](x, xp)[0] if layer else x
        x = xp.matmul(x, W) + b[:, None]
    return x


def _values(parts: list[_Alike], has_noise: bool, xp: Xp) -> dict[str, Real]:
    """Members are averaged around one origin, so that a large offset costs no digits."""
    origin, loss = parts[0].scaling.y_mean, parts[0].architecture.loss
    origin = origin * (loss.least == -np.inf)  # a small count is nowhere near the mean
    each = [_from_origin(part, origin, xp) for part in parts]

    def mean(terms: list[Real]) -> Real:
        shares = np.concatenate([part.shares for part in parts])
        return xp.sum(xp.concatenate(terms, axis=0) * shares[:, None, None, None], axis=0)

    centre = mean([values for values, _ in each])  # (rows, levels, targets)
    found = {"values": xp.take(centre, loss.middle, axis=1) + origin}
    if loss.levels:
        found["quantiles"] = (centre + origin).transpose(0, 2, 1)
    elif has_noise:
        variance = mean([(v - centre) * (v - centre) + noise * noise for v, noise in each])
        found["std"] = xp.sqrt(xp.take(variance, 0, axis=1))
    return found


def _from_origin(part: _Alike, origin: Floats, xp: Xp) -> tuple[Real, Real]:
    """The predictions less `origin`, as (members, rows, levels, targets), and their noise."""
    loss, units = part.architecture.loss, (part.scaling.y_mean, part.scaling.y_scale)
    outputs = part.outputs.reshape(len(part.shares), -1, loss.copies, part.architecture.targets)
    copy: Callable[[Ints], Real] = partial(xp.take, outputs, axis=2)
    own_origin, unit = meaning.predicting_units(loss, *units)
    chosen = xp.sort(outputs, axis=2) if loss.levels else copy(np.array([0]))
    scaled = loss.link.value(chosen, xp) * unit
    if not loss.noise:
        return scaled + (own_origin - origin), 0.0
    noise = loss.noise(scaled + own_origin, copy(np.array([loss.copies - 1])), unit, xp)
    return scaled + (own_origin - origin), noise * (unit > 0)


def _probabilities(parts: list[_Alike], temperatures: Floats | None, xp: Xp) -> Real:
    """In logarithms, since a temperature can bring back a probability that float32 would lose."""
    logits = xp.concatenate([part.outputs for part in parts], axis=0)
    shares, architecture = np.concatenate([part.shares for part in parts]), parts[0].architecture
    has_labels = architecture.loss.task == "multilabel"
    # As (members, rows, targets, outcomes). A label's outcomes have the logits 0 and its output.
    logits = logits.reshape(
        len(shares), -1, architecture.targets, 1 if has_labels else architecture.outputs
    )
    logits = logits * np.array([0.0, 1.0]) if has_labels else logits
    logs = xp.log_softmax(logits, axis=3) + np.log(shares)[:, None, None, None]
    logs = xp.logsumexp(logs, axis=0)
    if temperatures is not None:
        least = np.log(LEAST_OF_A_LABEL if has_labels else LEAST_OF_A_CLASS)
        logs = xp.log_softmax(xp.maximum(logs, least) / temperatures[:, None], axis=2)
    return xp.exp(xp.take(logs, 1, axis=2) if has_labels else xp.take(logs, 0, axis=1))
