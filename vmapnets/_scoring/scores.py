"""Defines every score once, as an entry of `SCORES`.

A score has *terms*, one for each row and target, and a function that finishes their weighted sums.
`table()`, `evaluate`, pruning, `gap_se` and files all read this table. NumPy sums the terms in
`scores_of`. The engines sum the four kinds below themselves (see `jobs.EngineSums`), and any other
kind is summed from the outputs that they return.
"""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import numpy as np

from vmapnets._model.head import Prediction
from vmapnets._rules.losses import (
    BUILT_IN,
    DEFAULT_LOSSES,
    LOSSES,
    LossKind,
    LossScore,
    LossSpec,
    TaskName,
)
from vmapnets._util.arrays import MEMBERS, ROWS, TARGETS, Floats

Scores = dict[str, Floats[MEMBERS]]
BLOCK_VALUES = 2**20  # So many outputs are scored at once, unless one member has more.
BYTES_PER_VALUE = 64  # Each is held as an output, as a prediction, and in a scorer's copies.


class Truth(NamedTuple):
    """Targets, or the numbers of classes, with their weights. Both are 0 for a missing target."""

    y: Floats  # (rows, targets), or (members, rows, targets)
    weight: Floats


class Compared(NamedTuple):
    """What a score's terms are computed from. Terms have the shape (members, rows, targets)."""

    prediction: Prediction
    truth: Truth
    loss: LossSpec
    unit: Floats  # Errors are divided by this, so that their squares stay in range.


class TargetSums(NamedTuple):
    """Weighted sums over the targets alone. Each broadcasts against (members, targets)."""

    weight: Floats
    row_weight: Floats  # the weight of the rows that have any target; it lacks the last axis
    first: Floats  # the sum of the targets, in `unit` and from any origin
    second: Floats  # the sum of their squares
    unit: Floats

    def mean_over_targets(self, each: Floats[MEMBERS, TARGETS]) -> Floats[MEMBERS]:
        """Average the scores of the targets that have any rows, as scikit-learn does."""
        present = self.weight > 0
        return np.where(present, each, 0).sum(axis=-1) / present.sum(axis=-1)


class Score(NamedTuple):
    is_for: Callable[[LossSpec], bool]
    terms: Callable[[Compared], Floats[MEMBERS, ROWS, TARGETS]]
    finish: Callable[[Floats[MEMBERS, TARGETS], TargetSums], Floats[MEMBERS]]
    higher_is_better: bool = False
    scorer: str | None = None  # scikit-learn's scorer for it, which then need not be called
    power: int = 0  # The score grows with this power of y's unit, which pooling divides it by.


def squared_error(rows: Compared) -> Floats:
    return ((rows.prediction.values - rows.truth.y) / rows.unit) ** 2


def negative_log_probability(rows: Compared) -> Floats:
    """The log probabilities come from the logits, so a confident mistake is never clipped."""
    logs = rows.prediction.log_probabilities
    label = np.broadcast_to(rows.truth.y.astype(np.intp), (*logs.shape[:-2], logs.shape[-1]))
    return -np.take_along_axis(logs, label[..., None, :], axis=-2)[..., 0, :]


def is_right(rows: Compared) -> Floats:
    """A row is right if all of its labels are. They share that one term between them."""
    logs, (y, weight) = rows.prediction.log_probabilities, rows.truth
    is_hit = ((logs.argmax(axis=-2) == y) | (weight == 0)).all(axis=-1, keepdims=True)
    share = is_hit / (weight > 0).sum(axis=-1, keepdims=True)
    return np.where(np.isnan(logs[..., 0, :]), np.nan, share)


def training_loss(rows: Compared) -> Floats:
    """Return the loss that the networks were trained on, but in the user's units."""
    found, y, loss = rows.prediction, rows.truth.y, rows.loss
    assert loss.score
    if loss.kind == LossKind.PAIRED:  # A mean of networks has a `std`, but no raw outputs.
        return np.log(found.std * np.sqrt(2 * np.pi)) + ((y - found.values) / found.std) ** 2 / 2
    predicted = found.quantiles if loss.levels else found.values[..., None, :]
    losses = np.where(y < loss.least, np.nan, pointwise_losses(loss, predicted, y))
    return loss.score.in_units(losses, np.ones(1))


def pointwise_losses(loss: LossSpec, predicted: Floats, y: Floats) -> Floats:
    """Apply a loss's rule to predictions (..., levels, targets), and average over the levels."""
    assert loss.rule
    levels = np.array(loss.levels or (0.0,))[:, None]
    return loss.rule(loss.link.output(predicted), y[..., None, :], levels, np)[0].mean(axis=-2)


def _mean(sums: Floats, of: TargetSums) -> Floats[MEMBERS]:
    return of.mean_over_targets(sums / of.weight)


def _root_mean(sums: Floats, of: TargetSums) -> Floats[MEMBERS]:
    return of.mean_over_targets(np.sqrt(sums / of.weight) * of.unit)


def _r_squared(sums: Floats, of: TargetSums) -> Floats[MEMBERS]:
    """As in scikit-learn, a target that varies by no more than rounding scores 1 or 0."""
    variation = of.second - of.first * (of.first / of.weight)  # A tiny sum's square is zero.
    each = np.where(variation > 1e-12 * of.second, 1 - sums / variation, 1.0 * (sums == 0))
    return of.mean_over_targets(each)


def _label_mean(sums: Floats, of: TargetSums) -> Floats[MEMBERS]:
    return sums.sum(axis=-1) / of.weight.sum(axis=-1)


def _row_share(sums: Floats, of: TargetSums) -> Floats[MEMBERS]:
    return np.minimum(sums.sum(axis=-1) / of.row_weight, 1)  # The two sums round differently.


def _regresses(loss: LossSpec) -> bool:
    return loss.task == "regression" and loss.other_shape is None


def _classifies(loss: LossSpec) -> bool:
    return loss.task != "regression"


def _has(score: LossScore) -> Callable[[LossSpec], bool]:
    return lambda loss: loss.score == score


SCORES: dict[str, Score] = {
    "rmse": Score(
        _regresses, squared_error, _root_mean, scorer="neg_root_mean_squared_error", power=1
    ),
    "r2": Score(_regresses, squared_error, _r_squared, higher_is_better=True, scorer="r2"),
    "log_loss": Score(_classifies, negative_log_probability, _label_mean, scorer="neg_log_loss"),
    "accuracy": Score(_classifies, is_right, _row_share, higher_is_better=True, scorer="accuracy"),
    # Some losses are a score too: "nll", "deviance" and "pinball".
    **{
        n.score.name: Score(_has(n.score), training_loss, _mean, power=n.score.power)
        for n in BUILT_IN
        if n.score
    },
}
# The last axis of `State.scores`. Members are ranked by "metric" if there is one, else by "loss" if
# they share one that ranks, else by "error": the log loss, or the RMSE in standard deviations of y.
# A member that has neither repeats its loss there, since "error" also shows which rows were scored.
SCORE_COLUMNS = (*SCORES, "metric", "loss", "error")


def score_names(task: TaskName, losses: Collection[LossSpec]) -> list[str]:
    """Return the scores of this task, and then those that only some of the losses have."""
    if all(loss.other_shape is None for loss in losses):
        losses = dict.fromkeys([LOSSES[DEFAULT_LOSSES[task]], *losses])
    names = (name for loss in losses for name, score in SCORES.items() if score.is_for(loss))
    return list(dict.fromkeys(names))


@np.errstate(all="ignore")
def scores_of(prediction: Prediction, truth: Truth, loss: LossSpec, names: Iterable[str]) -> Scores:
    """Score a prediction that has a first axis of members."""
    y, weight = truth

    def summed(terms: Floats) -> Floats:
        return (terms * weight).sum(axis=-2, where=weight > 0)

    # Targets are measured from one of them and by their range, so that no offset or unit counts.
    origin = np.take_along_axis(y, weight.argmax(axis=-2, keepdims=True), axis=-2)
    apart = np.where(weight > 0, y - origin, 0)
    unit = np.abs(apart).max(axis=-2, keepdims=True)
    unit[unit == 0] = 1
    apart /= unit
    total, row_weight = weight.sum(axis=-2), weight.max(axis=-1).sum(axis=-1)
    of = TargetSums(total, row_weight, summed(apart), summed(apart**2), unit[..., 0, :])
    wanted, rows = {name: SCORES[name] for name in names}, Compared(prediction, truth, loss, unit)
    sums = {terms: summed(terms(rows)) for terms in {score.terms for score in wanted.values()}}
    return {name: score.finish(sums[score.terms], of) for name, score in wanted.items()}
