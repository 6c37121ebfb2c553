"""Chooses the MLPs of the estimators' second round, and judges whether that round has paid.

The study has one problem, dense networks and folds. Its *error* is the squared error or the log
loss of a greedy ensemble on a test row, which the members of that row's fold predict.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from vmapnets._analysis.greedy import greedy_shares
from vmapnets._data.splits import spaced
from vmapnets._model.architecture import DenseArchitecture
from vmapnets._model.encoder import Matrix
from vmapnets._model.host import NUMPY
from vmapnets._model.prediction import Stack, stacks_of
from vmapnets._scoring.pooling import mlp_scores
from vmapnets._scoring.ranking import healthy
from vmapnets._settings.mlp import MLP
from vmapnets._state.record import Record
from vmapnets._util.arrays import COLUMNS, MEMBERS, ROWS, Data, Floats, Ints, N
from vmapnets._util.grouping import combinations, group_means, groups

_RETRAINED = 3  # So many candidates are trained again for each reason.
_MOST_ROWS = 4096  # Columns are shuffled in so many test rows, over all the folds.
_USEFUL_COLUMN = 2.0  # Shuffling a useful column raises the error by so many standard errors.
# Columns that stand in for each other each seem useless. If shuffling all of those multiplies the
# error by this much, they stay. On the tuning tables, dropping them then helped or hurt by chance.
_REDUNDANT = 2.0
# The same rows chose the columns, which flatters the MLPs on them. On the tuning tables, gains of
# up to two standard errors mostly turned into losses on new rows.
_CLEAR_GAIN = 2.5
_UNUSED = 0.1  # Candidates with less than this share of the ensemble between them are not used.


def without_target_means(record: Record, with_one_hot: list[MLP]) -> list[MLP]:
    """If the ensemble has no use for target means, return the best MLPs that had them as one-hot.

    `with_one_hot` has all the study's MLPs in that form.
    """
    has_means, mlp = record.roster.field("categories") == "target", record.roster.members["mlp"]
    if not has_means.any() or _shares(record)[has_means].sum() >= _UNUSED:
        return []
    best_first = np.argsort(mlp_scores(record)[2])
    return [with_one_hot[i] for i in best_first if i in mlp[has_means]][:_RETRAINED]


def without_useless_columns(record: Record, X: Data) -> list[MLP]:
    """If only some columns are useful to the ensemble's heaviest MLPs, return those on them."""
    roster, inputs, shares = record.roster, record.roster.schema.inputs, _shares(record)
    heaviest = np.argsort(-np.bincount(roster.members["mlp"], shares), kind="stable")[:_RETRAINED]
    members = np.flatnonzero(np.isin(roster.members["mlp"], heaviest) & (shares > 0))
    shuffled = partial(_shuffled_errors, record, members, shares, inputs.matrix(X))
    errors, rows = shuffled([[], *([column] for column in range(inputs.width))])
    is_useful = _z_scores(errors[1:] - errors[0], rows) > _USEFUL_COLUMN
    if is_useful.all() or not is_useful.any():
        return []
    if shuffled([np.flatnonzero(~is_useful).tolist()])[0].mean() > _REDUNDANT * errors[0].mean():
        return []
    names = {j: inputs.column_name(j) for j in np.flatnonzero(is_useful).tolist()}
    columns = [name if isinstance(name, str) else j for j, name in names.items()]
    return [replace(mlp, inputs=columns) for mlp in dict.fromkeys(map(roster.mlp, members))]


def has_paid(record: Record) -> bool:
    """Return whether the members that read only some columns clearly improve the ensemble."""
    without = record.take(np.flatnonzero(~record.roster.field("inputs", bool)))
    gains = _test_errors(without) - _test_errors(record)
    return bool(_z_scores(gains, record.held_out_rows()) > _CLEAR_GAIN)


def _shares(record: Record) -> Floats[MEMBERS]:
    """Return each member's share in the greedy ensemble."""
    everyone = np.ones(len(record.roster), bool)
    members, shares = greedy_shares(record, healthy(record, everyone))
    return np.bincount(members, shares / shares.sum(), len(everyone)).astype(float)


@np.errstate(all="ignore")
def _z_scores(differences: Floats, rows: Ints[ROWS]) -> Floats:
    """Return the means of (..., rows) in their standard errors. A repeated row counts once."""
    of_rows = np.apply_along_axis(partial(group_means, combinations(rows)[1]), -1, differences)
    return of_rows.mean(axis=-1) / of_rows.std(axis=-1) * np.sqrt(of_rows.shape[-1])


@np.errstate(all="ignore")
def _test_errors(record: Record) -> Floats[ROWS]:
    """Return the ensemble's error on each test row, from the outputs that the study has kept."""
    roster, outputs, shares = record.roster, record.state.held_out, _shares(record)
    starts, sizes = record.held_out.stretches(record.splits)
    sums, totals = (np.zeros((len(record.held_out.y), n)) for n in (roster.result_width, 1))
    for member in np.flatnonzero(shares * outputs.lengths):
        split = roster.members["split"][member]
        rows = starts[split] + np.arange(sizes[split])
        found = roster.head(member).predict(outputs[member].reshape(-1, len(rows)).T, NUMPY)
        sums[rows] += shares[member] * found.values
        totals[rows] += shares[member]
    return _errors(record, sums / totals, np.arange(len(sums)))


@np.errstate(all="ignore")
def _shuffled_errors(
    record: Record,
    members: Ints[MEMBERS],
    shares: Floats[MEMBERS],
    x: Floats[ROWS, COLUMNS],
    choices: list[list[int]],
) -> tuple[Floats[N, ROWS], Ints[ROWS]]:
    """Return these members' errors with each choice of columns shuffled, and the rows' numbers."""
    roster, weights, random = record.roster, record.state.kept(), np.random.default_rng(0)
    starts, sizes = record.held_out.stretches(record.splits)
    folds, tested = groups(roster.members["split"][members]), record.held_out_rows()
    errors, taken = [], []
    for own in (members[group] for group in folds):
        split = roster.members["split"][own[0]]
        places = starts[split] + spaced(sizes[split], max(2, _MOST_ROWS // len(folds)))
        rows = x[tested[places]].astype(np.float64)
        order, parts = random.permutation(len(rows)), shares / shares[own].sum()
        mean: Any = sum(
            np.tensordot(
                parts[stack.members], _shuffled_predictions(stack, rows, order, choices), 1
            )
            for stack in stacks_of(roster, weights, own)
        )
        errors.append(_errors(record, mean, places))
        taken.append(tested[places])
    return np.hstack(errors), np.concatenate(taken)


def _shuffled_predictions(
    stack: Stack, x: Floats[ROWS, COLUMNS], order: Ints[ROWS], choices: list[list[int]]
) -> Floats[MEMBERS, N, ROWS, N]:
    """Predict with one choice of columns after another put in this `order` of rows.

    The first layer is linear, so its sums need only be corrected for the inputs of those columns.
    """
    architecture = stack.architecture
    assert isinstance(architecture, DenseArchitecture)
    inputs, found = stack.encoder(Matrix(x), NUMPY), []
    (W, b), *later = architecture.params(stack.weights)
    sums, changes = NUMPY.matmul(inputs, W) + b[..., None, :], inputs[order] - inputs
    for columns in choices:
        is_read = np.isin(stack.encoder.source, columns, kind="sort")
        shuffled = sums + NUMPY.matmul(changes[:, is_read], W[:, is_read])
        found.append(stack.head.predict(architecture.onward(shuffled, later, NUMPY), NUMPY).values)
    return np.stack(found, axis=1)


def _errors(record: Record, values: Floats, rows: Ints[ROWS]) -> Floats:
    """Return the weighted errors of (..., rows, values) on these rows of `record.held_out`."""
    y, weight, roster = record.held_out.y[rows], record.held_out.weight[rows], record.roster
    if roster.schema.targets.task == "regression":
        return weight * (((values - y) / roster.scaling.y_spread[0]) ** 2).sum(axis=-1)
    likelihoods = values[..., np.arange(len(y)), y[:, 0].astype(int)]
    return weight * -np.log(likelihoods + np.finfo(float).eps)
