"""Computes a model's whole prediction, in code that serves NumPy, JAX and ONNX.

Rows are encoded as inputs, go through the networks, and their predictions are averaged. `xp` is a
`Backend`. `host.py` runs this in NumPy, a chunk of rows at a time, and `_io/export` has the others.

Members come as an array. It is either a list, or a matrix from `side_by_side` whose columns are
problems. Each result then has an axis of problems before its rows.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from vmapnets._model.architecture import Architecture
from vmapnets._model.encoder import Encoder, Matrix, input_kinds
from vmapnets._model.fitted import FittedModel, least_log_probability
from vmapnets._model.head import Head, Prediction, of_classes
from vmapnets._model.roster import Roster
from vmapnets._model.vectors import Vectors
from vmapnets._rules.language import Real, Xp
from vmapnets._util.arrays import MEMBERS, PROBLEMS, Floats, Ints
from vmapnets._util.grouping import combinations, groups, offsets, places, row_patterns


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


class Stack(NamedTuple):
    """Members that have the same architecture and kinds of inputs, and so run as one."""

    members: Ints  # (members,) or (members, problems)
    encoder: Encoder
    architecture: Architecture
    head: Head
    weights: Floats  # The parameters are on a further axis.
    readers: int = 1  # The encoder serves so many members, and the others take turns at those.

    @classmethod
    def of(
        cls, roster: Roster, weights: Vectors, members: Ints, encoder: Encoder, head: Head
    ) -> "Stack":
        matrix = weights.take(members.reshape(-1)).matrix().reshape(*members.shape, -1)
        return cls(members, encoder, roster.architecture_of(members.flat[0]), head, matrix)

    def outputs(self, x: Real, xp: Xp) -> Real:
        """Return the raw outputs for the inputs that the encoder has made."""
        if self.readers == 1:
            return self.architecture.forward(self.weights, x, xp)
        by_reader = self.weights.reshape(-1, self.readers, *self.weights.shape[1:])
        found = self.architecture.forward(by_reader, x, xp)
        return found.reshape(len(self.members), *found.shape[2:])

    def cut(self, most: int) -> list["Stack"]:
        """Cut a stack whose members share its encoder and its head into ones of `most` members."""
        pieces = (slice(i, i + most) for i in range(0, len(self.members), most))
        return [self._replace(members=self.members[at], weights=self.weights[at]) for at in pieces]


def side_by_side(
    roster: Roster, members: Ints[MEMBERS], *traits: Ints[MEMBERS], across_splits: bool = False
) -> Iterator[Ints[MEMBERS, PROBLEMS]]:
    """Yield matrices with a column for each of some problems, whose members are alike row by row.

    They also agree in the given `traits`, and suit `stacks_of`, or `stacks_across_splits` if asked.
    """
    first, problem = combinations(roster.problem[members])
    if len(first) <= 1:
        yield from [members[:, None]] * len(first)
        return
    traits += roster.architecture[members], input_kinds(roster)[members]
    if not across_splits:  # The same rows of the matrix must share an encoder in every problem.
        readers, reader = combinations(*_reading(roster, members), problem)
        traits += (places(problem[readers], readers)[reader],)
    kind, sizes = combinations(*traits)[1], np.bincount(problem)
    order, starts = np.argsort(problem, kind="stable"), offsets(sizes)
    for same in groups(sizes):
        at = order[starts[same] + np.arange(sizes[same[0]])[:, None]]
        yield from (members[at[:, alike]] for alike in groups(*kind[at]))


def stacks_of(roster: Roster, weights: Vectors, members: Ints) -> Iterator[Stack]:
    """Yield stacks of the members that have weights. Those that share an encoder come in a row."""
    members = members[weights.lengths[_leading(members)] > 0]
    for group in groups(*_reading(roster, _leading(members))):
        encoder = Encoder(roster, (readers := members[group])[0])
        for own in (readers[alike] for alike in groups(roster.architecture[_leading(readers)])):
            yield Stack.of(roster, weights, own, encoder, roster.head(own[0]))


def stacks_across_splits(roster: Roster, weights: Vectors, members: Ints) -> Iterator[Stack]:
    """Yield about one stack for each shape, however many scalings and selections its members have.

    Rows are still encoded only once for each of those.
    """
    first = _leading(members)
    for alike in groups(input_kinds(roster)[first], roster.architecture[first]):
        reader = row_patterns(np.column_stack(_reading(roster, members[alike])))[1]
        turn = places(reader, alike)  # This counts the earlier members that read the same inputs.
        for same in groups(np.bincount(reader)[reader]):
            own = members[alike[same[np.lexsort((reader[same], turn[same]))]]]
            readers = len(np.unique(reader[same]))
            stack = Stack.of(roster, weights, own, Encoder(roster, own[:readers]), roster.head(own))
            yield stack._replace(readers=readers)


def _leading(members: Ints) -> Ints[MEMBERS]:
    """Return the members of the first problem, which stand for those of the others."""
    return members if members.ndim == 1 else members[:, 0]


def _reading(roster: Roster, members: Ints) -> list[Ints]:
    """Return what decides each member's encoder."""
    table = roster.members
    return [each[members] for each in (table["split"], roster.selection, table["target"])]


def outputs_of(stacks: list[Stack], matrix: Matrix, xp: Xp) -> Iterator[tuple[Stack, Real]]:
    """Yield each stack with its raw outputs. Only one stack's outputs exist at once."""
    for encoder, readers in groupby(stacks, lambda stack: stack.encoder):
        x = encoder(matrix, xp)
        for stack in readers:
            yield stack, stack.outputs(x, xp)


@np.errstate(all="ignore")
def mean_prediction(
    model: FittedModel, stacks: list[Stack], matrix: Matrix, xp: Xp, with_std: bool
) -> Prediction:
    """Return the weighted mean of these stacks, which have all the members of their problems."""
    roster, first = model.roster, stacks[0]
    total = sum(model.shares[stack.members].sum(axis=0) for stack in stacks)
    parts = (
        (stack.head, outputs, (model.shares[stack.members] / total)[..., None, None])
        for stack, outputs in outputs_of(stacks, matrix, xp)
    )
    if first.head.loss.task == "regression":
        return _mean_of_values(roster.head(first.members[0]), parts, xp, with_std)
    # Probabilities are averaged as logarithms, since float32 would lose those that a temperature
    # can bring back, and since the log loss of a confident mistake needs them.
    logs = None
    for head, outputs, shares in parts:
        terms = head.log_probabilities(outputs, xp) + np.log(shares)[..., None]
        terms = terms if logs is None else xp.concatenate([logs, terms], axis=0)
        logs = xp.logsumexp(terms, axis=0, keepdims=True)
    logs = xp.take(logs, 0, axis=0)
    if model.calibration:
        key = roster.members["key"][first.members[0]][..., None, None]
        temperatures = model.calibration.temperatures[key, roster.targets_of(first.members[0])]
        logs = xp.maximum(logs, least_log_probability(first.head.loss.task))
        logs = xp.log_softmax(logs / temperatures[..., None, :], axis=-2)
    return of_classes(logs, first.head.loss, xp)


def _mean_of_values(
    head: Head, parts: Iterable[tuple[Head, Real, Floats]], xp: Xp, with_std: bool
) -> Prediction:
    # Members are averaged around one origin, so that a large offset costs no digits. Counts may be
    # nowhere near their mean, so their origin is zero.
    origin = head.mean * (head.loss.least == -np.inf)
    unit = np.ldexp(1.0, np.frexp(head.spread)[1])  # In this unit, squares stay in range.
    mean: Real = 0.0
    between = within = None  # the variance of the members' means, and their mean noise variance
    total: Any = None  # the share of the stacks so far
    for own_head, outputs, shares in parts:
        each = own_head.predict(outputs, xp, origin)
        values = each.quantiles if head.loss.levels else each.values
        shares = shares[..., None] if head.loss.levels else shares
        share = shares.sum(axis=0)
        centre = xp.sum(values * (shares / share), axis=0)
        if with_std:  # The variances of the stacks are merged as by Chan, Golub and LeVeque.
            apart, step = (values - centre) / unit, (centre - mean) / unit
            squares = xp.sum(apart * apart * shares, axis=0)
            if total is not None:
                squares = squares + between + step * step * (total * share / (total + share))
            between = squares
            if each.std is not None:
                noise = xp.sum((each.std / unit) * (each.std / unit) * shares, axis=0)
                within = noise if within is None else within + noise
        mean = centre if total is None else (mean * total + centre * share) / (total + share)
        total = share if total is None else total + share
    if head.loss.levels:
        quantiles = mean + origin[..., None, :]
        return Prediction(xp.take(quantiles, head.loss.middle, axis=-2), quantiles=quantiles)
    if between is None:
        return Prediction(mean + origin)
    within = between * 0.0 if within is None else within
    std, model_std, noise_std = (xp.sqrt(v) * unit for v in (between + within, between, within))
    return Prediction(mean + origin, std=std, model_std=model_std, noise_std=noise_std)
