"""Caruana's selection of an ensemble, with replacement, by the predictions on held-out rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vmapnets._analysis.held_out import check_resamples, out_of_bag
from vmapnets._data.split.splits import SAMPLE, SAMPLE_ROWS, spaced
from vmapnets._model import head as meaning
from vmapnets._rules.losses import Loss, TaskName
from vmapnets._scoring.leaderboard import Leaderboard, report_unranked
from vmapnets._settings.functions import SavedFunction
from vmapnets._state.record import Record
from vmapnets._util import checks
from vmapnets._util.arrays import (
    CANDIDATES,
    COLUMNS,
    MEMBERS,
    ROWS,
    SPLITS,
    TARGETS,
    Floats,
    Ints,
    Mask,
)
from vmapnets._util.grouping import combinations, groups, offsets

_PICKS = 50
_LEAST_SHARE = 1e-15  # is added to a probability, so that its logarithm is finite


class _Candidates(NamedTuple):
    """Of one problem, on its held-out rows."""

    values: Floats[CANDIDATES, ROWS, COLUMNS]  # in the user's units, or probabilities.
    # With quantiles, the columns are each target's levels in turn. With a user's loss for classes,
    # a last one has the logits' log-sum-exp, which the probabilities have lost.
    truth: Floats[ROWS, TARGETS]  # NaN where it is missing
    weight: Floats[ROWS]
    mean: Floats[TARGETS]  # in the problem's first split
    scale: Floats[TARGETS]
    spread: Floats[TARGETS]


class _Objective(NamedTuple):
    vectors: Floats  # for each candidate, a form of its predictions that mixes linearly
    errors: Callable[[Floats], Floats[CANDIDATES]]  # of each of several mixes


def greedy_shares(record: Record, members: Ints[MEMBERS]) -> tuple[Ints[MEMBERS], Floats[MEMBERS]]:
    """Those of `members` that are picked, in each problem, and their shares."""
    roster, held, loss = record.roster, record.held_out, record.roster.ranking_loss()
    usable = _usable(record, members)
    if loss and isinstance(loss.function, SavedFunction):
        return _best_alone(record, members, loss.function)
    # Out-of-bag rows differ by seed, so there a whole configuration is one candidate.
    candidate = roster.members["config" if held.part == SAMPLE else "mlp"]
    sizes = np.minimum(record.splits.count[:, held.part], held.most)
    starts, shares, is_unranked = offsets(sizes), np.zeros(len(roster)), np.zeros(len(roster), bool)
    for group in groups(roster.problem[members]):
        own = members[group]
        if not usable[own].any():  # a key too small for held-out rows
            shares[own] = 1
            continue
        own = own[usable[own]]
        which = combinations(candidate[own])[1]
        found = _candidates(record, own, which, starts, sizes)
        picks = _select(_objective(found, roster.schema.targets.task, loss))
        if picks is None:
            is_unranked[members[group]], picks = which.max() > 0, np.ones(which.max() + 1)
        shares[own] = (picks / np.bincount(which))[which]
    report_unranked(record.take(members), is_unranked[members], None)
    return np.flatnonzero(shares), shares[shares > 0]


def _usable(record: Record, members: Ints[MEMBERS]) -> Mask[MEMBERS]:
    usable = record.state.held_out.lengths > 0
    if record.held_out.part == SAMPLE:
        usable &= record.roster.settings.column("bootstrap")[record.roster.members["settings"]]
    if not usable[members].any():
        raise ValueError(
            "A greedy ensemble is chosen on held-out rows, and this study has none with a weight "
            "above zero. Train with cv, validation or bootstrap=True."
        )
    if record.held_out.part == SAMPLE:
        check_resamples(record)
    return usable


def _best_alone(
    record: Record, members: Ints[MEMBERS], loss: SavedFunction
) -> tuple[Ints[MEMBERS], Floats[MEMBERS]]:
    checks.warn(
        f"The loss {loss.name!r} was saved by name only, so it cannot score a mix of networks. "
        "This ensemble holds the best configuration alone. "
        "Pass it in vn.load(path, functions=[...])."
    )
    chosen = members[Leaderboard.of(record.take(members), None).among(1)]
    return chosen, np.ones(len(chosen))


def _candidates(
    record: Record,
    members: Ints[MEMBERS],
    which: Ints[MEMBERS],
    starts: Ints[SPLITS],
    sizes: Ints[SPLITS],
) -> _Candidates:
    """`starts` and `sizes` say where each split's rows are among those held out."""
    roster, held, scaling = record.roster, record.held_out, record.roster.scaling
    splits, split = np.unique(roster.members["split"][members], return_inverse=True)
    starts, sizes = starts[splits], sizes[splits]
    rows = np.concatenate(list(map(np.arange, starts, starts + sizes)))
    target = int(roster.members["target"][members[0]])
    columns = slice(target, target + 1) if roster.schema.per_target else slice(None)
    truth, classes = held.y[rows, columns], roster.schema.targets.task == "classification"
    width = len(roster.schema.targets.levels[0]) if classes else truth.shape[1]
    width *= len(roster.architectures[0].loss.levels) or 1
    width += _needs_logits(record)
    sums, counts = (
        np.zeros((which.max() + 1, len(rows), width)),
        np.zeros((which.max() + 1, len(rows), 1)),
    )
    with np.errstate(all="ignore"):  # an absurd row may have made the outputs infinite
        for member, candidate, first in zip(members, which, offsets(sizes)[split], strict=True):
            places, values = _kept_predictions(record, member, columns)
            sums[candidate, first + places] += values
            counts[candidate, first + places] += 1
        # Where a candidate has no prediction, it counts as the mean of those that have one.
        covered = counts.sum(axis=0)
        consensus = sums.sum(axis=0) / np.maximum(covered, 1)
        values = np.where(counts > 0, sums / np.maximum(counts, 1), consensus)
    counted = (held.weight[rows] > 0) & (covered[:, 0] > 0) & ~np.isnan(truth).all(axis=1)
    units = (a[splits[0], columns] for a in (scaling.y_mean, scaling.y_scale, scaling.y_spread))
    weight = held.weight[rows[counted]].astype(float)
    return _Candidates(values[:, counted], truth[counted], weight, *units)


def _kept_predictions(
    record: Record, member: int | np.integer, columns: slice
) -> tuple[Ints[ROWS], Floats[ROWS, COLUMNS]]:
    """Which of its split's kept rows the member did not train on, and what it predicts there."""
    roster, held, row = record.roster, record.held_out, record.roster.members[member]
    architecture = roster.architecture_of(member)
    outputs = record.state.held_out[member].reshape(architecture.outputs, -1).T
    places = np.arange(len(outputs))
    if held.part == SAMPLE:
        unseen = out_of_bag(record, member)
        for most in (SAMPLE_ROWS, held.most):
            unseen = unseen[spaced(len(unseen), most)]
        places = places[unseen]
    mean, scale = (
        a[row["split"], columns] for a in (roster.scaling.y_mean, roster.scaling.y_scale)
    )
    if levels := len(architecture.loss.levels):
        found = meaning.quantiles(outputs[places], architecture.loss, mean, scale)
        return places, found.reshape(len(places), architecture.targets * levels)
    found = meaning.predictions(outputs[places], architecture.loss, mean, scale)
    if _needs_logits(record):
        found = np.c_[found, np.logaddexp.reduce(outputs[places], axis=1, dtype=np.float64)]
    return places, found


def _needs_logits(record: Record) -> bool:
    loss = record.roster.ranking_loss()
    return bool(loss and loss.function and loss.task == "classification")


@np.errstate(all="ignore")
def _objective(found: _Candidates, task: TaskName, loss: Loss | None) -> _Objective:
    values, truth, is_known = found.values, found.truth, ~np.isnan(found.truth)
    if loss and len(truth):
        return _by_function(found, loss) if loss.function else _by_rule(found, loss)
    weight = (found.weight[:, None] * is_known)[is_known]
    if task == "regression":
        residuals = ((values - truth) / found.spread)[:, is_known]
        return _Objective(residuals, lambda mixes: mixes**2 @ weight)
    if task == "classification":  # the probabilities of the true labels
        values = np.take_along_axis(values, truth[None].astype(np.int64), axis=2)
    else:
        values = np.where(truth > 0, values, 1 - values)
    return _Objective(values[:, is_known], lambda mixes: -np.log(mixes + _LEAST_SHARE) @ weight)


def _by_function(found: _Candidates, loss: Loss) -> _Objective:
    from vmapnets._model.custom.running import loss_of_rows

    if loss.task == "classification":
        of_logits = loss_of_rows(loss, found.truth)

        def errors(mixes: Floats) -> Floats[CANDIDATES]:
            shares = np.maximum(mixes[..., :-1], np.finfo(np.float64).tiny)
            return of_logits(np.log(shares) + mixes[..., -1:]) @ found.weight

        return _Objective(found.values, errors)
    origin, unit = meaning.units(loss, found.mean, found.scale)
    losses = loss_of_rows(loss, (found.truth - origin) / unit)
    return _Objective((found.values - origin) / unit, lambda mixes: losses(mixes) @ found.weight)


def _by_rule(found: _Candidates, loss: Loss) -> _Objective:
    values = found.values.reshape(len(found.values), *found.truth.shape, -1)
    is_scaled = loss.task == "regression"
    origin, unit = meaning.units(loss, found.mean, found.scale) if is_scaled else ([0.0], [1.0])
    # What all predict alike tells none apart, and its loss may be infinite: a count where there
    # were only zeros to train on.
    counts = ~np.isnan(found.truth) & (values != values[0]).any(axis=(0, 3))
    if not counts.any():
        return _Objective(np.ones((len(values), 1)), lambda mixes: mixes[:, 0])
    truth = ((found.truth - origin) / unit)[counts]
    weight = np.broadcast_to(found.weight[:, None], counts.shape)[counts]
    scaled = ((values - np.c_[origin]) / np.c_[unit])[:, counts]
    return _Objective(scaled, lambda mixes: meaning.losses_of(mixes, truth, loss) @ weight)


@np.errstate(all="ignore")
def _select(objective: _Objective) -> Floats[CANDIDATES] | None:
    """How often each candidate is picked, up to the pick after which the error was least.

    None if there are no rows, or no error is finite.
    """
    vectors, least, best = objective.vectors, np.inf, None
    picks, total = np.zeros(len(vectors)), np.zeros(vectors.shape[1:])
    for count in range(1, _PICKS + 1 if vectors.size else 0):
        errors = objective.errors((total + vectors) / count)
        pick = np.where(np.isnan(errors), np.inf, errors).argmin()
        picks[pick] += 1
        total += vectors[pick]
        if errors[pick] < least:
            least, best = errors[pick], picks.copy()
    return best
