"""Scores on rows that the user brings, with the meanings that they have in a study's table."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vmapnets._data.read import weights as sample_weights
from vmapnets._data.read.frames import check_aligned
from vmapnets._data.read.targets import Targets
from vmapnets._model import head as meaning
from vmapnets._model import host
from vmapnets._model.roster import Roster
from vmapnets._model.vectors import Vectors
from vmapnets._rules.losses import Loss, LossKind
from vmapnets._scoring.engine_sums import Scores, r_squared
from vmapnets._scoring.metrics import Metric, checked_metric
from vmapnets._settings.functions import SavedFunction
from vmapnets._state.record import Record
from vmapnets._util import checks
from vmapnets._util.arrays import COLUMNS, LEVELS, MEMBERS, ROWS, TARGETS, Data, Floats, Ints
from vmapnets._util.grouping import distinct, groups
from vmapnets._util.memory import require_memory

_BLOCK_VALUES = 2**20  # outputs that are scored at once, unless one member has more
_BYTES_PER_VALUE = 64
_LEAST_SHARE = np.finfo(np.float64).eps  # as in scikit-learn's log loss


class Truth(NamedTuple):
    y: Floats[ROWS, TARGETS]  # 0 where it is missing
    weight: Floats[ROWS, TARGETS]  # and so is this

    @classmethod
    def of(cls, targets: Targets, y: Data, sample_weight: Data | None, rows: int) -> "Truth":
        values = targets.matrix(y).astype(np.float64)
        if len(values) != rows or not rows:
            raise ValueError(
                "X and y must have the same number of rows, at least one; "
                f"got {rows:,} and {len(values):,}."
            )
        weight = 1.0 * ~np.isnan(values)
        if sample_weight is not None:
            given = sample_weights.checked_weights(sample_weight, rows)
            weight *= (given / given.max())[:, None]
        if not weight.any():
            raise ValueError("No row has both a target and a weight above zero.")
        return cls(np.nan_to_num(values), weight)


class Predicted(NamedTuple):
    """In the user's units. The last two are there if the loss has them."""

    values: Floats[MEMBERS, ROWS, COLUMNS]
    std: Floats[MEMBERS, ROWS, TARGETS] | None
    quantiles: Floats[MEMBERS, ROWS, TARGETS, LEVELS] | None


def of_members(
    record: Record,
    weights: Vectors,
    X: Data,
    y: Data,
    per: Data | None,
    sample_weight: Data | None,
    metric: object,
) -> Scores:
    """Each member on the rows of its key, and NaN if there are none."""
    roster, schema = record.roster, record.roster.schema
    extra = _metric(record, metric)
    check_aligned(X=X, y=y, per=per, sample_weight=sample_weight)
    routes = host.Routes.of(roster, X, per, "Leave out their rows.")
    truth = Truth.of(schema.targets, y, sample_weight, len(routes.matrix))
    names = ["rmse", "r2"] if schema.targets.task == "regression" else ["log_loss", "accuracy"]
    names += [loss.score.name for loss in roster.losses if loss.score]
    names += [extra.name] if extra else []
    found = {name: np.full(len(roster), np.nan) for name in names}
    far: set[int] = set()
    for members in _blocks(roster, routes, routes.wanted[weights.lengths[routes.wanted] > 0]):
        rows, target = routes.rows_of(members[0]), roster.members["target"][members[0]]
        columns = slice(target, target + 1) if schema.per_target else slice(None)
        own = Truth(truth.y[rows, columns], truth.weight[rows, columns])
        predicted = _predicted(roster, weights, routes, members, far)
        loss = roster.architecture_of(members[0]).loss
        for name, values in scores(predicted, own, loss, extra).items():
            found[name][members] = values
    host.warn_of_far(schema, far)
    return found


def metric_of(metric: object, targets: Targets, per_target: bool) -> Metric | None:
    name, scorer = checked_metric(metric)
    return None if name is None else Metric.checked(name, scorer, targets, per_target)


def _metric(record: Record, metric: object) -> Metric | None:
    """By default the study's."""
    if metric is None and isinstance(record.scorer, SavedFunction):
        checks.warn(
            f"The study's metric {record.scorer.name} was saved by name only, and is left out. "
            "Pass it as metric, or in vn.load(path, functions=[...])."
        )
    elif metric is None:
        metric = record.scorer or record.options.metric
    return metric_of(metric, record.roster.schema.targets, record.roster.schema.per_target)


def _blocks(roster: Roster, routes: host.Routes, members: Ints[MEMBERS]) -> Iterator[Ints[MEMBERS]]:
    """Members that have the same rows, targets and loss."""
    loss = distinct([a.loss for a in roster.architectures])[1][roster.architecture[members]]
    for group in groups(roster.problem[members], loss):
        first = members[group[0]]
        size = len(routes.rows_of(first)) * roster.architecture_of(first).outputs
        require_memory("One member's predictions", _BYTES_PER_VALUE * size, "Use fewer rows.")
        step = max(1, _BLOCK_VALUES // size)
        for start in range(0, len(group), step):
            yield members[group[start : start + step]]


def _predicted(
    roster: Roster, weights: Vectors, routes: host.Routes, members: Ints[MEMBERS], far: set[int]
) -> Predicted:
    """Of one block. The inputs that have far values are added to `far`."""
    architecture, rows = roster.architecture_of(members[0]), routes.rows_of(members[0])
    loss, shape = architecture.loss, (len(members), len(rows), architecture.targets)
    width = architecture.outputs if loss.task == "classification" else architecture.targets
    values = np.empty((*shape[:2], width))
    std = np.empty(shape) if loss.kind == LossKind.PAIRED else None
    quantiles = np.empty((*shape, len(loss.levels))) if loss.levels else None
    for piece in host.pieces(roster, weights, routes.matrix, members, routes.rows_of):
        at = np.searchsorted(members, piece.members)[:, None], np.searchsorted(rows, piece.rows)
        far.update(piece.far.tolist())
        values[at] = piece.values
        if std is not None:
            std[at] = piece.noise()
        if quantiles is not None:
            quantiles[at] = piece.quantiles()
    return Predicted(values, std, quantiles)


@np.errstate(all="ignore")
def scores(predicted: Predicted, truth: Truth, loss: Loss, metric: Metric | None) -> Scores:
    """Those of the task, the loss's own, and the metric."""
    if loss.task == "regression":
        found = _of_values(predicted, truth, loss)
    else:
        found = _of_labels(predicted.values, truth, loss)
    if metric and metric.needs_predictions:
        found[metric.name] = metric.scores(predicted.values, truth.y[None], truth.weight[None])
    elif metric:
        found[metric.name] = metric.among(found)
    return found


def _of_values(predicted: Predicted, truth: Truth, loss: Loss) -> Scores:
    """Each target is scored by itself, and the scores are averaged."""
    y, weight = truth
    is_present = weight.any(axis=0)

    def mean(terms: Floats) -> Floats:
        return (terms * weight).sum(axis=-2, where=weight > 0) / weight.sum(axis=0)

    # From one of the values and in their own size, so that neither an offset nor a unit counts.
    apart = np.where(weight > 0, y - y[weight.argmax(axis=0), np.arange(y.shape[1])], 0)
    unit = np.abs(apart).max(axis=0)
    unit[unit == 0] = 1
    squares = mean(((predicted.values - y) / unit) ** 2)
    second = mean((apart / unit) ** 2)
    each = {
        "rmse": np.sqrt(squares) * unit,
        "r2": r_squared(squares, second - mean(apart / unit) ** 2, second),
    }
    if loss.score:
        each[loss.score.name] = loss.score.in_units(mean(_losses(predicted, y, loss)), np.ones(1))
    return {n: v.sum(axis=1, where=is_present) / is_present.sum() for n, v in each.items()}


def _losses(predicted: Predicted, y: Floats[ROWS, TARGETS], loss: Loss) -> Floats:
    """For each member, row and target, with the user's units as the scaled ones."""
    if (std := predicted.std) is not None:  # a Gaussian's
        return np.log(std * np.sqrt(2 * np.pi)) + ((y - predicted.values) / std) ** 2 / 2
    outputs = predicted.values[..., None] if predicted.quantiles is None else predicted.quantiles
    return np.where(y < loss.least, np.nan, meaning.losses_of(outputs, y, loss))


def _of_labels(shares: Floats[MEMBERS, ROWS, COLUMNS], truth: Truth, loss: Loss) -> Scores:
    y, weight = truth
    if loss.task == "classification":
        of_truth = np.take_along_axis(shares, y[None].astype(np.intp), axis=2)
        is_right = shares.argmax(axis=2)[..., None] == y
    else:
        of_truth, is_right = np.where(y > 0, shares, 1 - shares), (shares > 0.5) == y
    losses = -np.log(np.maximum(of_truth, _LEAST_SHARE))
    log_loss = (losses * weight).sum(axis=(1, 2), where=weight > 0) / weight.sum()
    of_row = weight.max(axis=1)
    accuracy = (is_right | (weight == 0)).all(axis=2) @ of_row / of_row.sum()
    return {"log_loss": log_loss, "accuracy": np.where(np.isnan(log_loss), np.nan, accuracy)}
