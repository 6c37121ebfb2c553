"""Scores members or a model on rows that the user brings, for the `evaluate` methods."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from vmapnets._data.dataset import Table, checked_weights
from vmapnets._data.encode.statistics import without_outliers
from vmapnets._data.matrices import chunks
from vmapnets._data.read.datasets import RowKeys
from vmapnets._data.read.frames import check_aligned
from vmapnets._data.read.inputs import frame_of
from vmapnets._data.read.targets import whole_rows
from vmapnets._model import host
from vmapnets._model.fitted import FittedModel
from vmapnets._model.head import Prediction
from vmapnets._model.host import ModelFallback
from vmapnets._model.prediction import stacks_of
from vmapnets._model.roster import Roster, shared_loss
from vmapnets._model.vectors import Vectors
from vmapnets._rules.losses import LossKind, LossSpec
from vmapnets._scoring.metrics import Metric, metric_of
from vmapnets._scoring.ranking import ranking_score
from vmapnets._scoring.scores import (
    BLOCK_VALUES,
    BYTES_PER_VALUE,
    Scores,
    Truth,
    score_names,
    scores_of,
)
from vmapnets._settings.functions import SavedFunction, SavedLoss
from vmapnets._settings.losses import Loss, loss_of
from vmapnets._settings.options import DataArguments
from vmapnets._state.record import Record
from vmapnets._util import checks
from vmapnets._util.arrays import MEMBERS, ROWS, TARGETS, Data, Floats, Ints, N
from vmapnets._util.checks import require_memory
from vmapnets._util.grouping import groups


def read_truth(roster: Roster, y: Data, sample_weight: Data | None, rows: int) -> Truth:
    schema = roster.schema
    values = whole_rows(schema.targets.matrix(y), roster.loss_settings, schema.per_target)
    values = values.astype(np.float64)
    if len(values) != rows or not rows:
        raise ValueError(
            "X and y must have the same number of rows, at least one; "
            f"got {rows:,} and {len(values):,}."
        )
    weight = 1.0 * ~np.isnan(values)
    if sample_weight is not None:
        given = checked_weights(sample_weight, rows)
        weight *= (given / given.max())[:, None]
    if not weight.any():
        raise ValueError("No row has both a target and a weight above zero.")
    return Truth(np.nan_to_num(values), weight)


@np.errstate(all="ignore")
def all_scores(
    prediction: Prediction, truth: Truth, loss: LossSpec, metric: Metric | None
) -> Scores:
    """Return the scores of the task, that of the loss if it has one, and the metric."""
    found = scores_of(prediction, truth, loss, score_names(loss.task, [loss]))
    if metric and metric.needs_predictions:
        members = prediction.values.shape[:-2]
        each = (np.broadcast_to(a, members + a.shape[-2:]) for a in (prediction.values, *truth))
        scores = metric.scores(*(a.reshape(-1, *a.shape[-2:]) for a in each))
        found[metric.name] = scores.reshape(members)
    elif metric:
        found[metric.name] = metric.among(found)
    return found


def evaluate_mean(
    model: FittedModel, given: DataArguments, metric: object, unknown: ModelFallback
) -> dict[str, float]:
    """Score the mean prediction of a Net or an Ensemble."""
    X: Any = given.X
    y, per, sample_weight = given[1:4]
    targets, losses = model.roster.schema.targets, set(model.roster.losses)
    losses |= set(unknown.roster.losses if isinstance(unknown, FittedModel) else ())
    scorer = _checked_metric(model.roster, metric, targets.width)
    check_aligned(X=X, y=y, per=per, sample_weight=sample_weight)
    X = frame_of(X)
    # A loss is a score only where all the networks have it.
    loss = shared_loss(losses) or loss_of("auto", targets.task)
    is_paired = loss.kind == LossKind.PAIRED
    needs = {"std": is_paired, "quantiles": loss.levels, "log_probabilities": targets.levels}
    fields = [name for name, is_needed in needs.items() if is_needed]
    found = host.predict_mean(model, X, per, unknown, *fields)
    truth = read_truth(model.roster, y, sample_weight, rows := len(X))
    if rows < len(found.values):  # Under `vn.ALL`, every key has predicted the same rows.
        truth = Truth(*(np.tile(each, (len(found.values) // rows, 1)) for each in truth))
    lacking = host.unserved(model.roster, model.weights, per, rows)
    if lacking.any() and not lacking.all() and not isinstance(unknown, FittedModel):
        rows, what = lacking.any(axis=1).sum(), " for some target" * (lacking.shape[1] > 1)
        checks.warn(f"{rows:,} rows are left out, since their keys have no network{what}.")
        truth.weight[:] *= ~lacking
    as_one_member = Prediction(*(None if field is None else field[None] for field in found))
    scores = all_scores(as_one_member, truth, loss, scorer)
    if len(_live_losses(losses)) == len(losses):
        if loss.predict or len(losses) > 1:  # No function then takes the mean prediction.
            each = _mean_of_losses(model, X, per, unknown, truth.y)
        else:
            outputs, y = (host.by_target(model.roster, own) for own in (found.values, truth.y))
            each = _row_losses(loss, outputs[None], y)[0]
        weight = host.by_target(model.roster, truth.weight)
        scores["loss"] = _weighted_mean(each.reshape(1, -1), weight.reshape(each.size, -1))
    return {name: float(values[0]) for name, values in scores.items()}


def _mean_of_losses(
    model: FittedModel, X: Data, per: RowKeys, unknown: ModelFallback, y: Floats[ROWS, TARGETS]
) -> Floats[ROWS, N]:
    """Return the weighted mean of the networks' losses, for each row and each of their targets."""
    roster, rows = model.roster, host.NewRows(model.roster, X, per, None)
    found, by_target = np.zeros((len(y), roster.schema.target_groups)), host.by_target(roster, y)
    for members, own in rows.batches(model.counted()):
        target = roster.members["target"][members[0], None]
        for stack in stacks_of(roster, model.weights, members):
            for some, at, outputs in rows.outputs(stack, own):
                each = _row_losses(stack.head.loss, outputs, by_target[own[:, at], target])
                found[own[:, at], target] += (each * model.shares[some][..., None]).sum(axis=0)
    found[host.unserved(roster, model.weights, per, len(frame_of(X)))] = np.nan
    if isinstance(unknown, FittedModel):
        passed = host.PassedOn.of(roster, model.weights, X, per)
        passed.fill(found[None], _mean_of_losses(unknown, passed.X, None, "error", y[passed.rows]))
    return found


def evaluate_each(record: Record, weights: Vectors, given: DataArguments, metric: object) -> Scores:
    """Score each member on the rows of its key. A member that has none gets NaN."""
    X, y, per, sample_weight = given[:4]
    roster, targets, scorer = record.roster, record.roster.schema.targets, _metric(record, metric)
    check_aligned(X=X, y=y, per=per, sample_weight=sample_weight)
    rows = host.NewRows(roster, X, per, "Leave out their rows.")
    truth = read_truth(roster, y, sample_weight, len(rows.matrix))
    names = score_names(targets.task, roster.losses) + ([scorer.name] if scorer else [])
    scorable = _live_losses(roster.losses)
    found = {name: np.full(len(roster), np.nan) for name in names + ["loss"] * bool(scorable)}
    for members, own in rows.batches(np.flatnonzero(weights.lengths)):
        at = rows.in_matrix(own), roster.members["target"][members[0], None]
        own_truth = Truth(*(host.by_target(roster, each)[at] for each in truth))
        for alike in (members[group] for group in groups(roster.loss[members[:, 0]])):
            size = own.size * roster.architecture_of(alike[0, 0]).outputs
            require_memory("One member's predictions", BYTES_PER_VALUE * size, "Use fewer rows.")
            for some in chunks(len(alike), size, BLOCK_VALUES):
                stacks = list(stacks_of(roster, weights, alike[some]))
                head = roster.head(block := np.concatenate([stack.members for stack in stacks]))
                prediction = head.predict(outputs := rows.all_outputs(stacks, own), host.NUMPY)
                if head.loss in scorable:
                    each = _row_losses(head.loss, outputs, own_truth.y)
                    found["loss"][block] = _weighted_mean(each, own_truth.weight)
                for name, values in all_scores(prediction, own_truth, head.loss, scorer).items():
                    found[name][block] = values
    rows.warn_of_far_values()
    return found


@np.errstate(all="ignore")
def ranking_errors(
    roster: Roster, weights: Vectors, table: Table, rows: Mapping[Any, Ints[ROWS]]
) -> Floats[MEMBERS]:
    """Return the score that ranks by default, for the members that have `rows` of their split."""
    reader, name = host.Runner(roster, table.x), ranking_score(roster)
    found = np.full(len(roster), np.nan)
    for stack in stacks_of(roster, weights, np.array(sorted(rows))):
        own, head = rows[stack.members[0]], stack.head
        outputs = reader.all_outputs([stack], own)
        y = table.y[own, roster.columns_of(stack.members[0])].astype(np.float64)
        for column in y.T if head.loss.is_robust else ():  # Outliers would drown any change.
            if (middle := without_outliers(column)) is not None:
                column.clip(middle[0], middle[-1], out=column)
        weight = ~np.isnan(y) * (1.0 if table.weight is None else table.weight[own, None])
        if name == "loss":
            origin, unit = head.training_units()
            losses = _row_losses(head.loss, outputs, (y - origin) / unit)
            found[stack.members] = _weighted_mean(losses, weight)
        else:
            prediction, truth = head.predict(outputs, host.NUMPY), Truth(np.nan_to_num(y), weight)
            found[stack.members] = scores_of(prediction, truth, head.loss, [name])[name]
    return found


def _live_losses(losses: Collection[LossSpec]) -> list[LossSpec]:
    """Return each `vn.Loss` that can be called, and warn of one that was saved by name only."""
    for loss in losses:
        if isinstance(loss.function, SavedLoss) and not loss.predict:
            checks.warn(f"The scores lack the loss: {loss.function.why_missing()}")
    return [loss for loss in losses if isinstance(loss.function, Loss)]


def _row_losses(loss: LossSpec, outputs: Floats, y: Floats) -> Floats:
    """Apply a custom loss to (members, ..., outputs) and (..., targets)."""
    from vmapnets._model.custom.running import row_losses

    by_row = outputs.reshape(len(outputs), -1, width := outputs.shape[-1])
    return row_losses(loss, width)(by_row, y.reshape(-1, y.shape[-1])).reshape(outputs.shape[:-1])


@np.errstate(all="ignore")
def _weighted_mean(losses: Floats, weight: Floats) -> Floats:
    """Average (..., rows). A row has the largest `weight` of its targets."""
    weight = weight.max(axis=-1)
    return (losses * weight).sum(axis=-1, where=weight > 0) / weight.sum(axis=-1)


def _checked_metric(roster: Roster, metric: object, width: int) -> Metric | None:
    if metric is not None:
        roster.require_predictions_of_y("metric")
    return metric_of(metric, roster.schema.targets, width)


def _metric(record: Record, metric: object) -> Metric | None:
    """Return the metric that was asked for, or else the study's."""
    if metric is None and isinstance(record.scorer, SavedFunction):
        checks.warn(
            f"The study's metric {record.scorer.name} was saved by name only, and is left out. "
            "Pass it as metric, or in vn.load(path, functions=[...])."
        )
    elif metric is None:
        metric = record.scorer or record.options.metric
    return _checked_metric(record.roster, metric, record.roster.schema.member_targets)
