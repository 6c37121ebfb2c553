"""Selects an ensemble by its predictions on held-out rows, with replacement, as Caruana does."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from vmapnets._analysis.held_out import check_resamples
from vmapnets._data.splits import SAMPLE, SAMPLE_ROWS, spaced
from vmapnets._model.head import Head
from vmapnets._model.host import NUMPY
from vmapnets._model.roster import Member
from vmapnets._rules.losses import LossSpec
from vmapnets._scoring.ranking import Leaderboard, ranking_scores, report_unranked
from vmapnets._scoring.scores import Compared, Truth, negative_log_probability, pointwise_losses
from vmapnets._settings.functions import SavedFunction
from vmapnets._state.member_rows import out_of_bag
from vmapnets._state.record import Record
from vmapnets._util import checks
from vmapnets._util.arrays import CANDIDATES, MEMBERS, OUTPUTS, ROWS, TARGETS, Floats, Ints, Mask, N
from vmapnets._util.grouping import combinations, groups, offsets

_PICKS = 50
_LEAST_PROBABILITY = np.finfo(np.float64).tiny  # It keeps a logarithm finite after underflow.


class _Candidates(NamedTuple):
    """The predictions of one problem's candidates on its held-out rows."""

    values: Floats[CANDIDATES, ROWS, N, TARGETS]  # as `_mixable` gives them
    truth: Floats[ROWS, TARGETS]  # NaN for a missing target
    weight: Floats[ROWS]
    head: Head  # the head of the problem's first split


class _Objective(NamedTuple):
    vectors: Floats  # for each candidate, a form of its predictions that mixes linearly
    errors: Callable[[Floats], Floats[CANDIDATES]]  # the error of each of several mixes


def greedy_shares(record: Record, members: Ints[MEMBERS]) -> tuple[Ints[MEMBERS], Floats[MEMBERS]]:
    """Return the members that are picked in each problem, and their shares."""
    roster, held, loss = record.roster, record.held_out, record.roster.ranking_loss()
    usable = _usable(record, members)
    for function in (each.function for each in roster.losses if loss):
        if isinstance(function, SavedFunction):
            return _best_alone(record, members, function)
    if loss and len(roster.losses) > 1:
        members = _with_the_best_loss(record, members)
    warning = ranking_scores(record, combinations(roster.problem)[1]).warning
    if warning and not record.options.metric:  # Outliers decide the squared error here too.
        checks.warn(warning)
    objective_of = cache(_objective_of)
    # Out-of-bag rows differ by seed, so there a whole configuration is one candidate.
    candidate = roster.members["config" if held.part == SAMPLE else "mlp"]
    starts, sizes = held.stretches(record.splits)
    shares, is_unranked = np.zeros(len(roster)), np.zeros(len(roster), bool)
    for group in groups(roster.problem[members]):
        own = members[group]
        if not usable[own].any():  # The key is too small to have held-out rows.
            shares[own] = 1
            continue
        own = own[usable[own]]
        which = combinations(candidate[own])[1]
        found = _candidates(record, own, which, starts, sizes)
        objective = objective_of(loss and found.head.loss, found.head.outputs)
        picks = _select(objective(found)) if len(found.truth) else None
        if picks is None:
            is_unranked[members[group]], picks = which.max() > 0, np.ones(which.max() + 1)
        shares[own] = (picks / np.bincount(which))[which]
    report_unranked(record.take(members), is_unranked[members], None)
    return np.flatnonzero(shares), shares[shares > 0]


def _usable(record: Record, members: Ints[MEMBERS]) -> Mask[MEMBERS]:
    """Return a mask of the members that have outputs on rows which they did not train on."""
    usable = record.state.held_out.lengths > 0
    if record.held_out.part == SAMPLE:
        usable &= record.roster.field("bootstrap")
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


def _with_the_best_loss(record: Record, members: Ints[MEMBERS]) -> Ints[MEMBERS]:
    """Keep the members that have their problem's best `vn.Loss`, since only their outputs mix."""
    leaders = members[Leaderboard.of(record.take(members), None, warn=False).among(1)]
    kind = combinations(record.roster.problem, record.roster.loss)[1]
    return members[np.isin(kind[members], kind[leaders])]


def _candidates(
    record: Record, members: Ints[MEMBERS], which: Ints[MEMBERS], starts: Ints[N], sizes: Ints[N]
) -> _Candidates:
    """Average the members into candidates. `starts` and `sizes` locate each split's kept rows."""
    roster, held = record.roster, record.held_out
    originals = roster.members["split"][members] % len(record.splits.originals)
    splits, first, split = np.unique(originals, True, True)
    starts, sizes = starts[splits], sizes[splits]
    rows = np.concatenate(list(map(np.arange, starts, starts + sizes)))
    truth = held.y[rows, roster.columns_of(members[0])]
    counts = np.zeros((which.max() + 1, len(rows), 1, 1))
    sums: Any = None
    is_custom = getattr(roster.ranking_loss(), "function", None) is not None
    with np.errstate(all="ignore"):  # An absurd row may have made the outputs infinite.
        for member, candidate, start in zip(members, which, offsets(sizes)[split], strict=True):
            places, outputs = _unseen_outputs(record, member)
            values = _mixable(roster.head(member), outputs, truth[start + places], is_custom)
            sums = np.zeros((*counts.shape[:2], *values.shape[1:])) if sums is None else sums
            sums[candidate, start + places] += values
            counts[candidate, start + places] += 1
        # Where a candidate has no prediction, it counts as the mean of those that have one.
        covered = counts.sum(axis=0)
        consensus = np.sum(sums, axis=0) / np.maximum(covered, 1)
        values = np.where(counts > 0, sums / np.maximum(counts, 1), consensus)
    counted = (held.weight[rows] > 0) & (covered[:, 0, 0] > 0) & ~np.isnan(truth).all(axis=1)
    weight = held.weight[rows[counted]].astype(float)
    return _Candidates(values[:, counted], truth[counted], weight, roster.head(members[first[0]]))


def _unseen_outputs(record: Record, member: Member) -> tuple[Ints[ROWS], Floats[ROWS, OUTPUTS]]:
    """Return which of its split's kept rows the member did not train on, and its outputs there."""
    width = record.roster.architecture_of(member).outputs
    outputs = record.state.held_out[member].reshape(width, -1).T
    places = np.arange(len(outputs))
    if record.held_out.part == SAMPLE:
        unseen = out_of_bag(record, member)
        for most in (SAMPLE_ROWS, record.held_out.most):
            unseen = unseen[spaced(len(unseen), most)]
        places = places[unseen]
    return places, outputs[places]


def _mixable(
    head: Head, outputs: Floats[ROWS, OUTPUTS], y: Floats[ROWS, TARGETS], is_custom: bool
) -> Floats[ROWS, N, TARGETS]:
    """Return as much of a prediction as the objective needs, in a form that averages linearly."""
    if is_custom and head.loss.own:  # The loss takes outputs, and cannot score its predictions.
        return outputs[:, None]
    found = head.predict(outputs, NUMPY)
    if head.loss.task == "regression":
        return found.quantiles if head.loss.levels else found.values[:, None]
    if is_custom:  # The loss takes logits, whose log-sum-exp the probabilities have lost.
        return np.c_[found.values, np.logaddexp.reduce(outputs, 1, np.float64)][..., None]
    rows = Compared(found, Truth(np.nan_to_num(y), y), head.loss, head.scale)
    return np.exp(-negative_log_probability(rows))[:, None]


def _objective_of(loss: LossSpec | None, outputs: int) -> Callable[[_Candidates], _Objective]:
    """Choose by the score that ranks: a loss that all share, else squared error or log loss."""
    if loss and loss.function:
        from vmapnets._model.custom.running import row_losses

        return partial(_by_function, row_losses(loss, outputs))
    return _by_rule if loss else _by_error


@np.errstate(all="ignore")
def _by_error(found: _Candidates) -> _Objective:
    values, is_known = found.values[:, :, 0], ~np.isnan(found.truth)
    weight = (found.weight[:, None] * is_known)[is_known]
    if found.head.loss.task == "regression":
        residuals = ((values - found.truth) / found.head.spread)[:, is_known]
        return _Objective(residuals, lambda mixes: mixes**2 @ weight)
    likelihoods = np.maximum(values[:, is_known], _LEAST_PROBABILITY)
    return _Objective(likelihoods, lambda mixes: -np.log(mixes) @ weight)


@np.errstate(all="ignore")
def _by_function(losses: Callable[[Floats, Floats], Floats], found: _Candidates) -> _Objective:
    if found.head.loss.own:  # The values are outputs, whose number may differ from y's columns.
        return _Objective(
            found.values[:, :, 0], lambda mixes: losses(mixes, found.truth) @ found.weight
        )
    origin, unit = found.head.training_units()
    y = (found.truth - origin) / unit
    if found.head.loss.task == "regression":
        scaled = (found.values[:, :, 0] - origin) / unit
        return _Objective(scaled, lambda mixes: losses(mixes, y) @ found.weight)

    def errors(mixes: Floats) -> Floats[CANDIDATES]:
        logits = np.log(np.maximum(mixes[..., :-1], _LEAST_PROBABILITY)) + mixes[..., -1:]
        return losses(logits, y) @ found.weight

    return _Objective(found.values[..., 0], errors)


@np.errstate(all="ignore")
def _by_rule(found: _Candidates) -> _Objective:
    loss = found.head.loss
    values, (origin, unit) = found.values, found.head.training_units()
    # A target that all candidates predict alike tells none apart, and its loss may be infinite, as
    # for a count where there were only zeros to train on.
    counted = ~np.isnan(found.truth) & (values != values[0]).any(axis=(0, 2))
    if not counted.any():
        return _Objective(np.ones((len(values), 1)), lambda mixes: mixes[:, 0])
    truth = ((found.truth - origin) / unit)[counted]
    weight = np.broadcast_to(found.weight[:, None], counted.shape)[counted]
    scaled = np.moveaxis((values - origin) / unit, 2, 1)[:, :, counted]
    return _Objective(scaled, lambda mixes: pointwise_losses(loss, mixes, truth) @ weight)


@np.errstate(all="ignore")
def _select(objective: _Objective) -> Floats[CANDIDATES] | None:
    """Return how often each candidate is picked, up to the pick after which the error is least.

    Return None if there are no rows, or if no error is finite.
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
