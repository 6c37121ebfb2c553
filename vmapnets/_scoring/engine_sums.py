"""From the sums that an engine takes to scores in the user's units."""

import numpy as np

from vmapnets._data import matrices
from vmapnets._data.dataset import Dataset
from vmapnets._data.encode.scaling import target_unit
from vmapnets._data.totals import scaled_targets, totals
from vmapnets._engines.trainer import ERROR, LOSS, RIGHT
from vmapnets._model import head as meaning
from vmapnets._rules.losses import Loss, LossKind
from vmapnets._state.recipes import Recipes
from vmapnets._util.arrays import MEMBERS, TARGETS, Floats, Ints, N
from vmapnets._util.grouping import distinct, groups

Scores = dict[str, Floats[MEMBERS]]  # by their names in SCORES
Sums = Floats[MEMBERS, N, TARGETS]  # as in `Judged`
Places = tuple[Ints[MEMBERS, N], Ints[MEMBERS, TARGETS]]


def target_places(recipes: Recipes) -> Places:
    """Indexes (splits, columns of y) to give (members, targets)."""
    targets = np.arange(recipes.architectures[0].targets)
    return recipes["split"][:, None], recipes["target"][:, None] + targets


def default_scores(recipes: Recipes, data: Dataset, part: int, sums: Sums) -> Scores:
    """All but the metric. NaN is for a score that there are no rows for, or that a loss lacks."""
    sums = np.where(np.isnan(sums), np.inf, sums)
    losses, which = distinct([architecture.loss for architecture in recipes.architectures])
    split, column = target_places(recipes)
    found: Scores = {}
    for members in groups(which[recipes["architecture"]]):
        loss, at = (
            losses[which[recipes["architecture"][members[0]]]],
            (split[members], column[members]),
        )
        of_task = _of_values if loss.task == "regression" else _of_labels
        scores = of_task(loss, data, part, at, sums[members])
        if loss.ranks:
            scores["own_loss"] = _mean_loss(loss, data, part, at, sums[members])
        for name, values in scores.items():
            found.setdefault(name, np.full(len(sums), np.nan))[members] = values
    return found


def _of_labels(loss: Loss, data: Dataset, part: int, at: Places, sums: Sums) -> Scores:
    log_loss = sums[:, ERROR].sum(axis=1) / totals(data, part).weight[at].sum(axis=1)
    accuracy = np.minimum(sums[:, RIGHT, 0] / _row_weight(data, part, at), 1)  # they round apart
    accuracy[np.isinf(sums[:, ERROR]).any(axis=1)] = np.nan
    return {"error": log_loss, "log_loss": log_loss, "accuracy": accuracy}


def _of_values(loss: Loss, data: Dataset, part: int, at: Places, sums: Sums) -> Scores:
    """As in scikit-learn, each target is scored by itself and the scores are averaged."""
    of_rows, scaling = totals(data, part), data.scaling
    weight, second, scale = of_rows.weight[at], of_rows.second[at], scaling.y_scale[at]
    unit = meaning.units(loss, scaling.y_mean[at], scale)[1]
    # In the units of the totals. A constant is predicted as the mean.
    squares = np.where(scale > 0, sums[:, ERROR] * (unit / scale) ** 2, second)
    rmse = np.sqrt(squares / weight) * target_unit(scale)
    variation = second - of_rows.first[at] ** 2 / weight
    r2 = r_squared(squares, variation, second)
    each = {"error": rmse / scaling.y_spread[at], "rmse": rmse, "r2": r2}
    if loss.score:
        own = np.where(scale > 0, sums[:, LOSS], _of_constants(loss, data, part, at))
        each["loss_score"] = loss.score.in_units(own / weight, unit)
    present = weight > 0
    return {n: np.where(present, v, 0).sum(axis=1) / present.sum(axis=1) for n, v in each.items()}


def r_squared(squares: Floats, variation: Floats, second: Floats) -> Floats:
    """As in scikit-learn, 1 or 0 for a constant: one whose variation is rounding of `second`."""
    return np.where(variation > 1e-12 * second, 1 - squares / variation, 1.0 * (squares == 0))


def _mean_loss(loss: Loss, data: Dataset, part: int, at: Places, sums: Sums) -> Floats[MEMBERS]:
    if loss.function:
        return sums[:, LOSS, 0] / _row_weight(data, part, at)
    sums, weight = sums[:, LOSS], totals(data, part).weight[at]
    if loss.task == "regression":
        mean, scale = data.scaling.y_mean[at], data.scaling.y_scale[at]
        # Scaling is what lets targets add up. One alone is in the user's units, alike in all folds.
        if loss.score and at[1].shape[1] == 1:
            sums = weight * loss.score.in_units(sums / weight, meaning.units(loss, mean, scale)[1])
        # All members predict a constant alike, whatever their outputs, so it tells none apart.
        sums = np.where(scale > 0, sums, 0)
    return sums.sum(axis=1) / weight.sum(axis=1)


def _row_weight(data: Dataset, part: int, at: Places) -> Floats[MEMBERS]:
    of_rows = totals(data, part)
    return (of_rows.weight if at[1].shape[1] == 1 else of_rows.row_weight)[at][:, 0]


def _of_constants(loss: Loss, data: Dataset, part: int, at: Places) -> Floats[MEMBERS, TARGETS]:
    """The sum of the loss for each target that is predicted as a constant. A density has none."""
    scaling, (split, column) = data.scaling, np.broadcast_arrays(*at)
    sums, is_constant = np.full(at[1].shape, np.nan), scaling.y_scale[at] == 0
    if loss.kind != LossKind.POINTWISE:
        return sums
    split, column, found = split[is_constant], column[is_constant], np.zeros(is_constant.sum())
    for alike in groups(split, column):
        own = split[alike[0]], column[alike[0]]
        origin, unit = meaning.units(loss, scaling.y_mean[own], scaling.y_scale[own])
        constant = (scaling.y_mean[own] - origin) / unit
        for rows in matrices.chunks(data.splits.count[own[0], part], loss.copies):
            apart, weight = scaled_targets(data, part, own[0], np.r_[rows], own[1])
            losses = meaning.losses_of(constant, constant + apart / unit, loss)
            found[alike] += (losses * weight).sum(where=weight > 0)
    sums[is_constant] = found
    return sums
