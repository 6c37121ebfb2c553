"""Finishes scores from the sums that an engine has taken, as `Judged` defines them."""

import numpy as np

from vmapnets._data import matrices
from vmapnets._data.dataset import Dataset
from vmapnets._data.encode.scaling import target_unit
from vmapnets._data.totals import scaled_targets, totals
from vmapnets._engines.trainer import ERROR, LOSS, RIGHT
from vmapnets._model.architecture import Architecture
from vmapnets._model.head import Head
from vmapnets._rules.losses import LossKind
from vmapnets._scoring import scores
from vmapnets._scoring.scores import SCORES, Scores, TargetSums
from vmapnets._util.arrays import MEMBERS, TARGETS, Floats, N, Records
from vmapnets._util.grouping import groups

SUMMED_TERMS = (
    scores.squared_error,
    scores.negative_log_probability,
    scores.is_right,
    scores.training_loss,
)


class EngineSums:
    """The sums of members that have the same loss, over one part of each one's split."""

    def __init__(
        self,
        architecture: Architecture,
        recipes: Records[MEMBERS],
        data: Dataset,
        part: int,
        sums: Floats[MEMBERS, N, TARGETS],
    ) -> None:
        self.data, self.part, self.loss = data, part, architecture.loss
        split, target = recipes["split"], recipes["target"]
        self.at = split[:, None], target[:, None] + np.arange(architecture.targets)
        self.head = Head.of(architecture, data.scaling, *self.at)
        self.sums = np.where(np.isnan(sums), np.inf, sums)
        of_rows, at = totals(data, part), self.at
        row_weight = (of_rows.weight if architecture.targets == 1 else of_rows.row_weight)[at][:, 0]
        moments = of_rows.first[at], of_rows.second[at], target_unit(self.head.scale)
        self.of = TargetSums(of_rows.weight[at], row_weight, *moments)

    def scores(self) -> Scores:
        """Return the columns of `SCORE_COLUMNS` that these sums give. NaN is for want of rows."""
        sums = self._by_terms()
        found = {
            name: score.finish(sums[score.terms], self.of)
            for name, score in SCORES.items()
            if score.is_for(self.loss) and score.terms in sums
        }
        if self.loss.task == "regression":
            relative = self.of._replace(unit=self.of.unit / self.head.spread)
            found["error"] = SCORES["rmse"].finish(sums[scores.squared_error], relative)
        else:
            found["error"] = found["log_loss"]
        return found | ({"loss": self._ranking_loss()} if self.loss.ranks else {})

    def _by_terms(self) -> dict[object, Floats[MEMBERS, TARGETS]]:
        """Convert the sums to the units of the terms in `scores.py`."""
        error, loss, scale, weight = self.sums[:, ERROR], self.loss, self.head.scale, self.of.weight
        if loss.task != "regression":
            right = np.where(np.isinf(error), np.nan, self.sums[:, RIGHT])
            return {scores.negative_log_probability: error, scores.is_right: right}
        # A target that was constant is predicted as that constant, whatever the outputs are.
        unit = self.head.training_units()[1]
        squares = np.where(scale > 0, error * (unit / scale) ** 2, self.of.second)
        if not loss.score:
            return {scores.squared_error: squares}
        losses = np.where(scale > 0, self.sums[:, LOSS], self._losses_of_constants())
        in_units = weight * loss.score.in_units(losses / weight, unit)
        return {scores.squared_error: squares, scores.training_loss: in_units}

    def _ranking_loss(self) -> Floats[MEMBERS]:
        sums, loss, weight = self.sums[:, LOSS], self.loss, self.of.weight
        if loss.function:
            return sums[:, 0] / self.of.row_weight
        if loss.task == "regression":
            # Several targets add up only when scaled. One is in the user's units, alike in all folds.
            if loss.score and self.head.targets == 1:
                sums = weight * loss.score.in_units(sums / weight, self.head.training_units()[1])
            sums = np.where(self.head.scale > 0, sums, 0)  # A constant tells no members apart.
        return sums.sum(axis=1) / weight.sum(axis=1)

    def _losses_of_constants(self) -> Floats[MEMBERS, TARGETS]:
        """Sum the loss of each target that is predicted as a constant. A density has none."""
        head, sums = self.head, np.full(self.at[1].shape, np.nan)
        if self.loss.kind != LossKind.POINTWISE:
            return sums
        origin, unit = head.training_units()
        cells = np.broadcast_arrays(*self.at, (head.mean - origin) / unit, unit)
        split, column, constant, unit = (each[head.scale == 0] for each in cells)
        found = np.zeros(len(split))
        for alike in groups(split, column):
            i = alike[0]
            for rows in matrices.chunks(
                self.data.splits.count[split[i], self.part], self.loss.copies
            ):
                apart, weight = scaled_targets(
                    self.data, self.part, split[i], np.r_[rows], column[i]
                )
                losses = scores.pointwise_losses(
                    self.loss, constant[i], constant[i] + apart / unit[i]
                )
                found[alike] += (losses * weight).sum(where=weight > 0)
        sums[head.scale == 0] = found
        return sums
