"""Scores at the kept weights, in the user's units, for many members at once."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vmapnets._data.splits import SAMPLE, TEST, VALIDATION, spaced
from vmapnets._engines.contract import Trainer
from vmapnets._members import outputs as meaning
from vmapnets._members.architecture import Architecture
from vmapnets._members.state import SCORES, State
from vmapnets._run.metrics import Metric
from vmapnets._settings.table import combinations, distinct, groups

_BLOCK_VALUES, _BLOCK_ROWS = 2**20, 2**15
_SCORED_PARTS = (SAMPLE, VALIDATION, TEST)  # in the order of PARTS


@dataclass(frozen=True)
class Rules:
    """How members are judged as they end, and what is kept of them."""

    metric: Metric | None
    held_part: int
    held_rows: int
    keep: str


class _Block(NamedTuple):
    """Arrays of (members or 1, outputs or targets, rows)."""

    outputs: np.ndarray
    targets: np.ndarray  # float64, scaled like the outputs; zero where missing
    weights: np.ndarray  # zero where missing or past the member's last row


def score(trainer: Trainer, members: np.ndarray, rules: Rules, into: State) -> None:
    """Fill in `scores` and `held_out`. Training rows are scored only for want of others."""
    recipes = trainer.recipes
    counts = trainer.data.splits.count[recipes["split"]]
    heads = distinct([(a.widths[-1], a.loss) for a in recipes.architectures])[1]
    judged = (recipes["val_rows"] > 0) | (counts[:, TEST] > 0)
    needs_sample = ~judged | (rules.held_part == SAMPLE and rules.held_rows > 0)
    for column, part in enumerate(_SCORED_PARTS):
        chosen = members[(counts[members, part] > 0) & (needs_sample[members] | (part != SAMPLE))]
        for group in groups(heads[recipes["architecture"][chosen]]):
            architecture = recipes.architectures[recipes["architecture"][chosen[group[0]]]]
            for some in _runs(chosen[group], counts[:, part], architecture.widths[-1]):
                with np.errstate(all="ignore"):
                    into.scores[some, column] = _score_run(
                        trainer, some, architecture, part, rules, into
                    )


def _runs(members: np.ndarray, counts: np.ndarray, outputs: int) -> Iterator[np.ndarray]:
    """Members with about as many rows as each other, a block's worth at a time."""
    members = members[np.argsort(-counts[members], kind="stable")]
    while len(members):
        longest = counts[members[0]]
        room = max(1, _BLOCK_VALUES // (outputs * min(longest, _BLOCK_ROWS)))
        alike = int((counts[members[:room]] >= longest // 2 - 64).sum())
        yield members[:alike]
        members = members[alike:]


def _score_run(
    trainer: Trainer,
    members: np.ndarray,
    architecture: Architecture,
    part: int,
    rules: Rules,
    into: State,
) -> np.ndarray:
    recipes, scaling = trainer.recipes.table.take(members), trainer.data.scaling
    counts = trainer.data.splits.count[recipes["split"], part]
    is_regression, holds = bool(scaling.y_mean.size), part == rules.held_part and rules.held_rows
    at = recipes["split"][:, None], recipes["target"][:, None] + np.arange(architecture.targets)
    sums, blocks = np.zeros(()), []
    for first in range(0, counts.max(), _BLOCK_ROWS):
        block = _block(
            trainer, members, architecture, part, first, min(_BLOCK_ROWS, counts.max() - first)
        )
        sums = sums + (_value_sums if is_regression else _label_sums)(block, architecture)
        blocks += [block] if rules.metric or holds else []
    if is_regression:
        found = _value_scores(sums, scaling.y_scale[at], scaling.y_spread[at], architecture)
    else:
        found = {
            "error": sums[0] / sums[1],
            "log_loss": sums[0] / sums[1],
            "accuracy": sums[2] / sums[3],
        }
    if holds:
        outputs = np.concatenate([block.outputs for block in blocks], axis=2)
        for group in groups(counts):
            kept = outputs[group][:, :, spaced(counts[group[0]], rules.held_rows)]
            into.held_out[members[group]] = np.fromiter(
                kept.reshape(len(group), -1), object, len(group)
            )
    if rules.metric:
        outputs, targets, weights = (
            np.concatenate(a, axis=2).transpose(0, 2, 1) for a in zip(*blocks, strict=True)
        )
        mean, scale = (
            (a[at][:, None] for a in (scaling.y_mean, scaling.y_scale)) if is_regression else (0, 1)
        )
        values = meaning.predictions(outputs, architecture.loss, mean, scale)
        # Rounding must not make a zero negative: scorers for counts refuse that.
        truth = np.where(targets == -mean / scale, 0, targets * scale + mean)
        found["metric"] = rules.metric.scores(found, values, truth, weights)
    return np.stack([found.get(name, np.full(len(members), np.nan)) for name in SCORES], axis=1)


def _block(
    trainer: Trainer,
    members: np.ndarray,
    architecture: Architecture,
    part: int,
    first: int,
    count: int,
) -> _Block:
    data, recipes = trainer.data, trainer.recipes.table.take(members)
    leaders, which = combinations(recipes["split"], recipes["target"])
    split = recipes["split"][leaders, None]
    table = data.table_of(part)
    place = first + np.arange(count)
    real = place < data.splits.count[split, part]
    rows = data.splits.rows[data.splits.start[split, part] + place * real]
    columns = recipes["target"][leaders, None] + np.arange(architecture.targets)
    targets = table.y[rows[:, None, :], columns[:, :, None]].astype(np.float64)
    if data.scaling.y_mean.size:
        targets -= data.scaling.y_mean[split, columns][:, :, None]
        targets /= data.scaling.y_scale[split, columns][:, :, None]
    missing = np.isnan(targets)
    targets[missing] = 0
    weights = (real * (np.float32(1) if table.weight is None else table.weight[rows]))[
        :, None
    ] * ~missing
    if len(leaders) > 1:
        targets, weights = targets[which], weights[which]
    return _Block(trainer.outputs(members, part, first, count), targets, weights)


def _dot(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.einsum("mtr,mtr->mt", values, weights)


def _value_sums(block: _Block, architecture: Architecture) -> np.ndarray:
    outputs, targets, weights = block
    squares = outputs[:, : architecture.targets] - targets.astype(np.float32)
    squares *= squares
    nll = np.zeros(())
    if architecture.loss == "gaussian":
        variance = meaning.variance(outputs[:, architecture.targets :])
        nll = _dot(0.5 * (np.log(2 * np.pi * variance) + squares / variance), weights)
    moments = (
        weights.sum(axis=2, dtype=np.float64),
        _dot(targets, weights),
        _dot(targets**2, weights),
    )
    return np.stack(np.broadcast_arrays(_dot(squares, weights), nll, *moments))


def _value_scores(
    sums: np.ndarray, scale: np.ndarray, spread: np.ndarray, architecture: Architecture
) -> dict[str, np.ndarray]:
    """As in scikit-learn, each target is scored by itself and the scores are averaged."""
    squares, nll, weight, first, second = sums
    rmse = np.sqrt(squares / weight) * scale
    variation = second - first**2 / weight
    present = weight > 0
    r2 = np.where(variation > 1e-12 * second, 1 - squares / variation, 1.0 * (squares == 0))
    each = {"error": rmse / spread, "rmse": rmse, "r2": r2}
    if architecture.loss == "gaussian":
        each["nll"] = nll / weight + np.log(scale)
    return {
        name: np.where(present, v, 0).sum(axis=1) / present.sum(axis=1) for name, v in each.items()
    }


def _label_sums(block: _Block, architecture: Architecture) -> np.ndarray:
    """The sums of log loss and of correct rows, each followed by the sum of its weights."""
    logits, labels, weights = block
    if architecture.loss == "cross_entropy":
        logits = logits - logits.max(axis=1, keepdims=True)
        chosen = np.take_along_axis(logits, labels.astype(np.intp), axis=1)
        losses = np.log(np.exp(logits).sum(axis=1, keepdims=True)) - chosen
        correct = logits.argmax(axis=1, keepdims=True) == labels
    else:
        losses = np.logaddexp(np.float32(0), logits) - logits * labels.astype(np.float32)
        correct = (((logits > 0) == (labels > 0)) | (weights == 0)).all(axis=1, keepdims=True)
    row_weights = weights.max(axis=1, keepdims=True)
    sums = (
        _dot(losses, weights),
        weights.sum(axis=2),
        _dot(correct, row_weights),
        row_weights.sum(axis=2),
    )
    return np.stack(np.broadcast_arrays(*(s.sum(axis=1, dtype=np.float64) for s in sums)))
