"""Computes a model's whole prediction, in code that serves NumPy, JAX and ONNX.

Rows are encoded as inputs, go through the networks, and their predictions are averaged. `xp` is a
`Backend`. `host.py` runs this in NumPy, a chunk of rows at a time, and `_io/export` has the others.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from vmapnets._data.encode import target_means
from vmapnets._data.encode.scaling import take_scaling
from vmapnets._data.encode.target_means import MISSING_LEVEL, NO_INNER_FOLD
from vmapnets._data.read.inputs import IS_MISSING, MEAN, RAMP, ROBUST, VALUE, is_flag
from vmapnets._model.architecture import Architecture
from vmapnets._model.fitted import FittedModel, least_log_probability
from vmapnets._model.head import Head, Prediction, of_classes
from vmapnets._model.roster import Member, Roster
from vmapnets._model.vectors import Vectors
from vmapnets._rules.encodings import ramp, squash
from vmapnets._rules.language import Real, Xp
from vmapnets._util.arrays import INPUTS, MEMBERS, PARAMETERS, ROWS, Floats, Ints, N
from vmapnets._util.grouping import groups


class Backend:
    """The array functions that a prediction is written in, and its two types of float.

    A subclass supplies, under the names that JAX gives them, the functions of `_rules/language.py`
    and `take`, `isnan`, `matmul`, `sum`, `sort`, `concatenate`, `log_softmax` and `logsumexp`.
    """

    wide: Any  # the type of values in the user's units
    narrow: Any  # the type inside the networks

    def activate(self, rule: Callable[..., Any], x: Real) -> Real:
        return rule(x, self)[0]

    def unflatten(self, x: Real, *sizes: int) -> Real:
        """Split the last axis into axes of these sizes."""
        return x.reshape(*x.shape[:-1], *sizes)


class Matrix(NamedTuple):
    """Rows as `encode` gives them, with what else it takes to turn them into inputs."""

    high: Real
    low: Real = None  # what float64 held beyond `high`, if the backend works in float32
    inner_folds: Ints[ROWS, N] | int = NO_INNER_FOLD  # Training rows read their own fold's means.


class Encoder:
    """Scales and encodes rows as the inputs of the networks that share a split and a selection."""

    def __init__(self, roster: Roster, member: Member) -> None:
        self.inputs, self.chosen = roster.schema.inputs, roster.selections[roster.selection[member]]
        split, columns = int(roster.members["split"][member]), roster.result_columns(member)
        self.scaling = take_scaling(roster.scaling, split, self.chosen, columns)
        self.source, self.level = self.inputs.source[self.chosen], self.inputs.level[self.chosen]
        kinds = np.minimum(self.level, IS_MISSING) * (self.level != VALUE)  # Flags are one kind.
        edges = [0, *(np.flatnonzero(kinds[1:] != kinds[:-1]) + 1).tolist(), len(kinds)]
        self.runs = [self._encoding(slice(*ends)) for ends in pairwise(edges)]

    def __call__(self, matrix: Matrix, xp: Xp) -> Real:
        """Map (..., columns of X) to (..., inputs)."""
        runs = [run(matrix, xp).astype(xp.narrow) for run in self.runs]
        return runs[0] if len(runs) == 1 else xp.concatenate(runs, axis=-1)

    def _encoding(self, at: slice) -> Callable[[Matrix, Xp], Real]:
        """Return a function that computes these neighbouring inputs, which are of one kind."""
        source, level, scaling = self.source[at], self.level[at], self.scaling
        mean, factor = scaling.x_mean[at], 1 / scaling.x_scale[at]
        if level[0] == MEAN:
            return self._target_means(self.chosen[at])
        if is_flag(level[0]):
            if_missing, if_equal = factor * (level == IS_MISSING), factor * (level >= 0)

            def flags(matrix: Matrix, xp: Xp) -> Real:
                raw = xp.take(matrix.high, source, axis=-1)
                known = (raw == level).astype(xp.wide) * if_equal
                return xp.where(xp.isnan(raw), if_missing, known)

            return flags
        fill, bound = scaling.x_fill[at] - mean, {ROBUST: squash, RAMP: ramp}.get(int(level[0]))

        def numbers(matrix: Matrix, xp: Xp) -> Real:
            raw, high = xp.take(matrix.high, source, axis=-1), mean.astype(xp.wide, copy=False)
            centred = raw - high
            if matrix.low is not None:
                centred += xp.take(matrix.low, source, axis=-1) - (mean - high)
            scaled = xp.where(xp.isnan(raw), fill, centred)
            scaled *= factor
            return bound(scaled, xp) if bound else scaled

        return numbers

    def _target_means(self, chosen: Ints[INPUTS]) -> Callable[[Matrix, Xp], Real]:
        source, table = self.inputs.source[chosen], self.scaling.level_means
        target, first = target_means.places(self.inputs, chosen)
        starts = (target * table.shape[1] + first).astype(np.int32)
        new_level = np.array([np.size(self.inputs.levels[j]) for j in source], float)
        by_fold, overall = table.reshape(-1, table.shape[-1]), table[..., NO_INNER_FOLD].reshape(-1)

        def means(matrix: Matrix, xp: Xp) -> Real:
            codes = xp.take(matrix.high, source, axis=-1)
            is_missing = xp.isnan(codes)
            nearest = xp.minimum(xp.maximum(xp.where(is_missing, 0.0, codes), 0.0), new_level)
            # As with one-hot inputs, any number but a level's is a new level.
            known = xp.where(nearest.astype(np.int32).astype(xp.wide) == codes, codes, new_level)
            indices = xp.where(is_missing, MISSING_LEVEL, known).astype(np.int32) + starts
            if isinstance(matrix.inner_folds, int):
                return xp.take(overall, indices, axis=0)
            return by_fold[indices, matrix.inner_folds]

        return means


class Stack(NamedTuple):
    """Members that read the same inputs and have the same architecture, and so run as one."""

    members: Ints[MEMBERS]
    encoder: Encoder
    architecture: Architecture
    head: Head
    weights: Floats[MEMBERS, PARAMETERS]


def stacks_of(roster: Roster, weights: Vectors, members: Ints[MEMBERS]) -> Iterator[Stack]:
    """Yield stacks of the members that have weights. Those that share an encoder come in a row."""
    members = members[weights.lengths[members] > 0]
    table = roster.members[members]
    for readers in groups(table["split"], roster.selection[members], table["target"]):
        encoder = Encoder(roster, members[readers[0]])
        for group in groups(roster.architecture[members[readers]]):
            alike = members[readers[group]]
            architecture, head = roster.architecture_of(alike[0]), roster.head(alike[0])
            yield Stack(alike, encoder, architecture, head, weights.take(alike).matrix())


def _outputs(
    stacks: list[Stack], shares: Floats[MEMBERS], matrix: Matrix, xp: Xp
) -> Iterator[tuple[Head, Real, Floats[MEMBERS]]]:
    """Yield each stack's head, raw outputs and shares. Only one stack's outputs exist at once."""
    total = sum(shares[stack.members].sum() for stack in stacks)
    for encoder, readers in groupby(stacks, lambda stack: stack.encoder):
        x = encoder(matrix, xp)
        for stack in readers:
            outputs = stack.architecture.forward(stack.weights, x, xp)
            yield stack.head, outputs, shares[stack.members] / total


@np.errstate(all="ignore")
def mean_prediction(
    model: FittedModel, stacks: list[Stack], matrix: Matrix, xp: Xp, with_std: bool
) -> Prediction:
    """Return the weighted mean of these stacks, which are all for one problem."""
    first, parts = stacks[0], _outputs(stacks, model.shares, matrix, xp)
    if first.head.loss.task == "regression":
        return _mean_of_values(first.head, parts, xp, with_std)
    # Probabilities are averaged as logarithms, since float32 would lose those that a temperature
    # can bring back, and since the log loss of a confident mistake needs them.
    logs = None
    for head, outputs, shares in parts:
        terms = head.log_probabilities(outputs, xp) + np.log(shares)[:, None, None, None]
        terms = terms if logs is None else xp.concatenate([logs, terms], axis=0)
        logs = xp.logsumexp(terms, axis=0, keepdims=True)
    logs = xp.take(logs, 0, axis=0)
    if model.calibration:
        member = first.members[0]
        at = model.roster.members["key"][member], model.roster.columns_of(member)
        logs = xp.maximum(logs, least_log_probability(first.head.loss.task))
        logs = xp.log_softmax(logs / model.calibration.temperatures[at], axis=-2)
    return of_classes(logs, first.head.loss, xp)


def _mean_of_values(
    head: Head, parts: Iterable[tuple[Head, Real, Floats[MEMBERS]]], xp: Xp, with_std: bool
) -> Prediction:
    # Members are averaged around one origin, so that a large offset costs no digits. Counts may be
    # nowhere near their mean, so their origin is zero.
    origin = head.mean * (head.loss.least == -np.inf)
    unit = np.ldexp(1.0, np.frexp(head.spread)[1])  # In this unit, squares stay in range.
    mean: Real = 0.0
    between = within = None  # the variance of the members' means, and their mean noise variance
    total = 0.0
    for own_head, outputs, shares in parts:
        each, share = own_head.predict(outputs, xp, origin), float(shares.sum())
        values = each.quantiles if head.loss.levels else each.values
        shares = shares.reshape((-1, 1, 1, 1) if head.loss.levels else (-1, 1, 1))
        centre = xp.sum(values * (shares / share), axis=0)
        if with_std:  # The variances of the stacks are merged as by Chan, Golub and LeVeque.
            apart, step = (values - centre) / unit, (centre - mean) / unit
            squares = xp.sum(apart * apart * shares, axis=0)
            if total:
                squares = squares + between + step * step * (total * share / (total + share))
            between = squares
            if each.std is not None:
                noise = xp.sum((each.std / unit) * (each.std / unit) * shares, axis=0)
                within = noise if within is None else within + noise
        mean = (mean * total + centre * share) / (total + share) if total else centre
        total += share
    if head.loss.levels:
        quantiles = mean + origin
        return Prediction(xp.take(quantiles, head.loss.middle, axis=-2), quantiles=quantiles)
    if between is None:
        return Prediction(mean + origin)
    within = between * 0.0 if within is None else within
    std, model_std, noise_std = (xp.sqrt(v) * unit for v in (between + within, between, within))
    return Prediction(mean + origin, std=std, model_std=model_std, noise_std=noise_std)
