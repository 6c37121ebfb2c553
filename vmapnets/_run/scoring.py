"""From the sums that an engine takes to scores in the user's units, for many members at once."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._data.splits import SAMPLE, TEST, VALIDATION
from vmapnets._data.totals import scaled_targets, totals
from vmapnets._engines.trainer import Rows, Trainer
from vmapnets._members import outputs as meaning
from vmapnets._members.architecture import Architecture
from vmapnets._members.recipes import Recipes
from vmapnets._members.state import PARTS, SCORES
from vmapnets._members.vectors import Vectors
from vmapnets._run.metrics import Metric
from vmapnets._settings.table import combinations, distinct, groups

_BLOCK_VALUES = 2**20  # outputs that go to a metric at once
_SCORED_PARTS = (SAMPLE, VALIDATION, TEST)  # in the order of PARTS

Scores = dict[str, np.ndarray]


@dataclass(frozen=True)
class Rules:
    """How members are judged as they end, and what is kept of them."""

    metric: Metric | None
    held_part: int
    held_rows: int
    keep: str


class Scorer:
    """Scores the members of one job. Training rows are scored only for want of others."""

    def __init__(self, recipes: Recipes, data: Dataset, rules: Rules) -> None:
        self.recipes, self.data, self.rules = recipes, data, rules
        self.counts = data.splits.count.take(recipes["split"], 0)
        self._is_scored_on = self.counts > 0
        if not (rules.held_part == SAMPLE and rules.held_rows):
            self._is_scored_on[:, SAMPLE] &= (recipes["val_rows"] == 0) & (
                self.counts[:, TEST] == 0
            )
        self.parts = [part for part in _SCORED_PARTS if self._is_scored_on[:, part].any()]
        self._held: Rows | None = None
        if rules.held_rows and rules.held_part in self.parts:
            is_all = self.counts[:, rules.held_part].max() <= rules.held_rows
            self._held = Rows(rules.held_part, wants_outputs=True)
            self._held = self._held if is_all else self._held._replace(most=rules.held_rows)

    @property
    def rows(self) -> list[Rows]:
        """All that `score` asks of the engine, but for the outputs that a metric needs."""
        held = [self._held] if self._held else []
        return list(dict.fromkeys([*map(self._summed_rows, self.parts), *held]))

    def prepare(self) -> None:
        """Do what needs nothing from the engine."""
        for part in self.parts:
            totals(self.data, part)

    def score(self, trainer: Trainer, members: np.ndarray) -> tuple[np.ndarray, Vectors]:
        """The columns `scores` and `held_out` of State, for these members."""
        scores = np.full((len(members), len(PARTS), len(SCORES)), np.nan)
        held_out = Vectors.empty(len(members))
        for part in self.parts:
            places = np.flatnonzero(self._is_scored_on[members, part])
            if not len(places):
                continue
            some, rows = members[places], self._summed_rows(part)
            sums, outputs = trainer.judge(some, rows)
            with np.errstate(all="ignore"):
                found = self._default_scores(some, part, sums)
                if metric := self.rules.metric:
                    taken = metric.among(found)
                    found["metric"] = (
                        self._by(metric, trainer, some, part) if taken is None else taken
                    )
            for name, values in found.items():
                scores[places, _SCORED_PARTS.index(part), SCORES.index(name)] = values
            if self._held and self._held.part == part and self._held != rows:
                outputs = trainer.judge(some, self._held).outputs
            if outputs is not None:
                held_out.put(places, outputs)
        return scores, held_out

    def _summed_rows(self, part: int) -> Rows:
        """Where all of the part's outputs are kept, one pass gives them and the sums."""
        return Rows(part, wants_outputs=self._held == Rows(part, wants_outputs=True))

    def _targets(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Indexes (splits, columns of y) to give (members, targets)."""
        count = self.recipes.architectures[0].targets
        split, first = self.recipes["split"][members, None], self.recipes["target"][members, None]
        return split, first + np.arange(count)

    def _default_scores(self, members: np.ndarray, part: int, sums: np.ndarray) -> Scores:
        at, scaling, of_rows = self._targets(members), self.data.scaling, totals(self.data, part)
        weight = of_rows.weight[at]
        if not scaling.y_mean.size:
            log_loss = sums[:, 0].sum(axis=1) / weight.sum(axis=1)
            row_weight = weight if weight.shape[1] == 1 else of_rows.row_weight[at]
            accuracy = np.minimum(sums[:, 1, 0] / row_weight[:, 0], 1)  # the sums round apart
            return {"error": log_loss, "log_loss": log_loss, "accuracy": accuracy}
        # As in scikit-learn, each target is scored by itself and the scores are averaged.
        squares, scale, second = sums[:, 0], scaling.y_scale[at], of_rows.second[at]
        rmse, variation = (
            np.sqrt(squares / weight) * scale,
            second - of_rows.first[at] ** 2 / weight,
        )
        r2 = np.where(variation > 1e-12 * second, 1 - squares / variation, 1.0 * (squares == 0))
        each = {"error": rmse / scaling.y_spread[at], "rmse": rmse, "r2": r2}
        is_gaussian = self.recipes.by_architecture(lambda a: a.loss == "gaussian")[members, None]
        if is_gaussian.any():
            each["nll"] = np.where(is_gaussian, sums[:, 1] / weight + np.log(scale), np.nan)
        present = weight > 0
        count = present.sum(axis=1)
        return {name: np.where(present, v, 0).sum(axis=1) / count for name, v in each.items()}

    def _by(self, metric: Metric, trainer: Trainer, members: np.ndarray, part: int) -> np.ndarray:
        recipes, scores = self.recipes, np.empty(len(members))
        heads = distinct([(a.widths[-1], a.loss) for a in recipes.architectures])[1]
        which, counts = recipes["architecture"][members], self.counts[members, part]
        for group in groups(heads[which]):
            architecture = recipes.architectures[which[group[0]]]
            for places in _runs(group, counts, architecture.widths[-1]):
                block = self._metric_block(trainer, members[places], architecture, part)
                scores[places] = metric.scores(*block)
        return scores

    def _metric_block(
        self, trainer: Trainer, members: np.ndarray, architecture: Architecture, part: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Predictions, truth and weights as (members or 1, rows, columns), in the user's units."""
        counts, (split, column) = self.counts[members, part], self._targets(members)
        place = np.arange(counts.max())
        is_real = place < counts[:, None]
        outputs = np.zeros((len(members), architecture.widths[-1], len(place)), np.float32)
        found = trainer.judge(members, Rows(part, wants_outputs=True)).outputs
        assert found is not None
        outputs[np.broadcast_to(is_real[:, None], outputs.shape)] = found.flat()
        leaders, which = combinations(split[:, 0], column[:, 0])
        at, is_real = (split[leaders, None], column[leaders, None]), is_real[leaders, :, None]
        targets, weights = scaled_targets(self.data, part, at[0], place[:, None] * is_real, at[1])
        scaling = self.data.scaling
        mean, scale = np.zeros((len(leaders), 1, 1)), np.ones((len(leaders), 1, 1))
        if scaling.y_mean.size:
            mean, scale = scaling.y_mean[at], scaling.y_scale[at]
        # Rounding must not make a zero negative: scorers for counts refuse that.
        truth = np.where(targets == -mean / scale, 0, targets * scale + mean)
        which = which if len(leaders) > 1 else which[:1]
        values = meaning.predictions(
            outputs.transpose(0, 2, 1), architecture.loss, mean[which], scale[which]
        )
        return values, truth[which], (weights * is_real)[which]


def _runs(places: np.ndarray, counts: np.ndarray, outputs: int) -> Iterator[np.ndarray]:
    """Members with about as many rows as each other, a block's worth at a time."""
    places = places[np.argsort(-counts[places], kind="stable")]
    while len(places):
        longest = counts[places[0]]
        room = max(1, _BLOCK_VALUES // (outputs * longest))
        alike = int((counts[places[:room]] >= longest // 2 - 64).sum())
        yield places[:alike]
        places = places[alike:]
