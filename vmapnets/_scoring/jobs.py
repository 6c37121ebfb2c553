"""Scores the members of a job as they end, from the sums and outputs that their engine returns."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vmapnets._data import matrices
from vmapnets._data.dataset import Dataset, scaled_targets, targets_at, totals
from vmapnets._data.encode.scaling import target_unit
from vmapnets._data.splits import SAMPLE, TEST, VALIDATION
from vmapnets._engines.contract import ERROR, LOSS, RIGHT, Judged, Rows, Trainer
from vmapnets._model.architecture import Architecture
from vmapnets._model.head import Head, Prediction
from vmapnets._model.host import NUMPY
from vmapnets._model.vectors import Vectors, filled
from vmapnets._rules.losses import LossKind
from vmapnets._scoring import scores
from vmapnets._scoring.metrics import Metric
from vmapnets._scoring.scores import (
    BLOCK_VALUES,
    BYTES_PER_VALUE,
    SCORE_COLUMNS,
    SCORES,
    Scores,
    TargetSums,
    Truth,
    scores_of,
)
from vmapnets._settings.options import Keep
from vmapnets._state.recipes import Recipes
from vmapnets._state.state import SCORED_PARTS
from vmapnets._util.arrays import MEMBERS, TARGETS, Floats, Ints, N, Records, Values
from vmapnets._util.grouping import combinations, distinct, groups

_PARTS = (SAMPLE, VALIDATION, TEST)  # These are in the order of SCORED_PARTS.
# Engines sum these terms themselves, as `Judged` defines them.
_SUMMED_TERMS = (
    scores.squared_error,
    scores.negative_log_probability,
    scores.is_right,
    scores.training_loss,
)


@dataclass(frozen=True)
class ScoringOptions:
    """How members are scored as they end, and what is kept of them."""

    metric: Metric | None
    held_part: int
    held_rows: int
    keep: Keep

    def scoring_bytes(self, recipes: Recipes, data: Dataset) -> float:
        """Return the memory for scoring on the host, which takes a member's outputs all at once."""
        if not (_needing_outputs(recipes) or (self.metric and self.metric.needs_predictions)):
            return 0.0
        rows = data.splits.count[:, SAMPLE:].max(axis=1)[recipes["split"]]
        outputs = recipes.by_architecture(lambda architecture: architecture.outputs)
        return float(BYTES_PER_VALUE * (rows * outputs).max())


def _needing_outputs(recipes: Recipes) -> list[str]:
    """Return the names of these members' scores that engines do not sum."""
    others = (name for name, score in SCORES.items() if score.terms not in _SUMMED_TERMS)
    return [n for n in others if any(SCORES[n].is_for(a.loss) for a in recipes.architectures)]


class Scored(NamedTuple):
    """The columns of State that scoring fills in."""

    scores: Floats[MEMBERS, N, N]
    fault: Values[MEMBERS]
    held_out: Vectors


class JobScorer:
    """Scores one job's members. Training rows are scored only if there are no others."""

    def __init__(self, recipes: Recipes, data: Dataset, options: ScoringOptions) -> None:
        self.recipes, self.data, self.options = recipes, data, options
        self.counts = data.splits.count.take(recipes["split"], 0)
        self._is_scored_on = self.counts > 0
        if not (options.held_part == SAMPLE and options.held_rows):
            has_no_others = (recipes["val_rows"] == 0) & (self.counts[:, TEST] == 0)
            self._is_scored_on[:, SAMPLE] &= has_no_others
        self.parts = [part for part in _PARTS if self._is_scored_on[:, part].any()]
        self._head = distinct([(a.outputs, a.loss) for a in recipes.architectures])[1]
        self._from_outputs = _needing_outputs(recipes)
        self._held: Rows | None = None
        if options.held_rows and options.held_part in self.parts:
            self._held = Rows(options.held_part, wants_outputs=True)
            if self.counts[:, options.held_part].max() > options.held_rows:
                self._held = self._held._replace(most=options.held_rows)

    @property
    def rows(self) -> list[Rows]:
        """The passes that `score` asks of the engine, apart from `_add_from_outputs`."""
        held = [self._held] if self._held else []
        return list(dict.fromkeys([*map(self._summed_rows, self.parts), *held]))

    def prepare(self) -> None:
        """Take the sums over the targets, which need nothing from the engine."""
        for part in self.parts:
            totals(self.data, part)

    def score(self, trainer: Trainer, members: Ints[MEMBERS]) -> Scored:
        table = np.full((len(members), len(SCORED_PARTS), len(SCORE_COLUMNS)), np.nan)
        faults, held_out = filled(len(members), ""), Vectors.empty(len(members))
        for part in self.parts:
            places = np.flatnonzero(self._is_scored_on[members, part])
            if not len(places):
                continue
            some, rows, metric = members[places], self._summed_rows(part), self.options.metric
            sums, outputs = _judged(trainer, some, rows)
            with np.errstate(all="ignore"):
                found = self._from_sums(some, part, sums)
                if self._from_outputs or (metric and metric.needs_predictions):
                    reasons = self._add_from_outputs(found, trainer, some, part)
                    faults[places] = np.where(reasons != "", reasons, faults[places])
                if metric and not metric.needs_predictions:
                    found["metric"] = metric.among(found)
            for name, values in found.items():
                table[places, _PARTS.index(part), SCORE_COLUMNS.index(name)] = values
            if self._held and self._held.part == part and self._held != rows:
                outputs = _judged(trainer, some, self._held).outputs
            if outputs is not None:
                held_out.put(places, outputs)
        return Scored(table, faults, held_out)

    def overflowing(
        self, trainer: Trainer, members: Ints[MEMBERS], scores: Floats[MEMBERS, N, N]
    ) -> Ints[MEMBERS]:
        """Return the members whose weights are finite, yet too large to score their training rows.

        An infinite score on other rows may be the fault of one absurd value there.
        """
        members = members[np.isinf(scores[:, :, SCORE_COLUMNS.index("error")]).any(axis=1)]
        if not len(members):
            return members
        sums = _judged(trainer, members, Rows(SAMPLE)).sums
        return members[~np.isfinite(sums[:, ERROR]).all(axis=1)]

    def _summed_rows(self, part: int) -> Rows:
        """If all of the part's outputs are kept, one pass gives both them and the sums."""
        return Rows(part, wants_outputs=self._held == Rows(part, wants_outputs=True))

    def _by_head(self, members: Ints[MEMBERS]) -> Iterator[tuple[Architecture, Ints[MEMBERS]]]:
        """Yield the positions of members that have the same loss and outputs, with an example."""
        which = self.recipes["architecture"][members]
        for group in groups(self._head[which]):
            yield self.recipes.architectures[which[group[0]]], group

    def _from_sums(self, members: Ints[MEMBERS], part: int, sums: Floats) -> Scores:
        found: Scores = defaultdict(lambda: np.full(len(members), np.nan))
        for architecture, at in self._by_head(members):
            recipes = self.recipes.table.take(members[at])
            engine_sums = EngineSums(architecture, recipes, self.data, part, sums[at])
            for name, values in engine_sums.scores().items():
                found[name][at] = values
        return found

    def _add_from_outputs(
        self, found: Scores, trainer: Trainer, members: Ints[MEMBERS], part: int
    ) -> Values[MEMBERS]:
        """Add the metric, and any score that engines do not sum. Return why a metric is NaN."""
        faults, metric = filled(len(members), ""), self.options.metric
        values = min(BLOCK_VALUES, trainer.job_spec.device.memory / (2 * BYTES_PER_VALUE))
        for architecture, group in self._by_head(members):
            names = [name for name in self._from_outputs if SCORES[name].is_for(architecture.loss)]
            for at in _blocks(group, self.counts[members, part], values / architecture.outputs):
                prediction, truth = self._predicted(trainer, members[at], architecture, part)
                own = scores_of(prediction, truth, architecture.loss, names) if names else {}
                if metric and metric.needs_predictions:
                    own["metric"] = metric.scores(prediction.values, *truth)
                    if len(lacking := np.flatnonzero(np.isnan(own["metric"]))):
                        first = lacking[0]
                        y, weight = (each[min(first, len(each) - 1)] for each in truth)
                        faults[at[lacking]] = metric.fault(prediction.values[first], y, weight)
                for name, column in own.items():
                    found[name][at] = column
        return faults

    def _predicted(
        self, trainer: Trainer, members: Ints[MEMBERS], architecture: Architecture, part: int
    ) -> tuple[Prediction, Truth]:
        """Rows are padded to the longest list. Members with the same rows share one truth."""
        counts, recipes = self.counts[members, part], self.recipes.table.take(members)
        place = np.arange(counts.max())
        is_real = place < counts[:, None]
        outputs = np.zeros((len(members), architecture.outputs, len(place)), np.float32)
        found = _judged(trainer, members, Rows(part, wants_outputs=True)).outputs
        assert found is not None
        outputs[np.broadcast_to(is_real[:, None], outputs.shape)] = found.flat()
        leaders, which = combinations(recipes["split"], recipes["target"])
        split, is_real = recipes["split"][leaders, None, None], is_real[leaders, :, None]
        columns = recipes["target"][leaders, None, None] + np.arange(architecture.targets)
        y, weights = targets_at(self.data, part, split, place[:, None] * is_real, columns)
        which = which if len(leaders) > 1 else which[:1]
        head = Head.of(architecture, self.data.scaling, split[which], columns[which])
        return head.predict(outputs.mT, NUMPY), Truth(y[which], (weights * is_real)[which])


def _blocks(
    places: Ints[MEMBERS], counts: Ints[MEMBERS], most_rows: float
) -> Iterator[Ints[MEMBERS]]:
    """Yield blocks of members that have similar numbers of rows, and about `most_rows` in all."""
    places = places[np.argsort(-counts[places], kind="stable")]
    while len(places):
        longest = counts[places[0]]
        fitting = max(1, int(most_rows // longest))
        alike = int((counts[places[:fitting]] >= longest // 2 - 64).sum())
        yield places[:alike]
        places = places[alike:]


def _judged(trainer: Trainer, members: Ints[MEMBERS], rows: Rows) -> Judged:
    """Blame the engine for an error here. Elsewhere in scoring, it may be a custom metric's."""
    with trainer.job_spec.blaming():
        return trainer.judge(members, rows)


class EngineSums:
    """Finishes the scores of members that have the same loss, from an engine's sums over a part."""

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
        """Return the `SCORE_COLUMNS` that these sums give. A score without rows is NaN."""
        if self.loss.other_shape is not None:
            return dict.fromkeys(("error", "loss"), self._ranking_loss())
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
            # Several targets add up only when scaled. One is in the user's units in every fold.
            if loss.score and self.head.targets == 1:
                sums = weight * loss.score.in_units(sums / weight, self.head.training_units()[1])
            sums = np.where(self.head.scale > 0, sums, 0)  # A constant tells no members apart.
        return sums.sum(axis=1) / weight.sum(axis=1)

    def _losses_of_constants(self) -> Floats[MEMBERS, TARGETS]:
        """Sum the loss of each target that is predicted as a constant. A density has none."""
        head, loss, data, part = self.head, self.loss, self.data, self.part
        sums = np.full(self.at[1].shape, np.nan)
        if loss.kind != LossKind.POINTWISE:
            return sums
        origin, unit = head.training_units()
        cells = np.broadcast_arrays(*self.at, (head.mean - origin) / unit, unit)
        split, column, constant, unit = (each[head.scale == 0] for each in cells)
        found = np.zeros(len(split))
        for alike in groups(split, column):
            i = alike[0]
            for rows in matrices.chunks(data.splits.count[split[i], part], loss.copies):
                apart, weight = scaled_targets(data, part, split[i], np.r_[rows], column[i])
                losses = scores.pointwise_losses(loss, constant[i], constant[i] + apart / unit[i])
                found[alike] += (losses * weight).sum(where=weight > 0)
        sums[head.scale == 0] = found
        return sums
