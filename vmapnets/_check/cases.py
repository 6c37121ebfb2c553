"""Defines the studies that are trained on a GPU and on the CPU, and compares their results."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import cycle, islice, product
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd

import vmapnets as vn
from vmapnets._engines.cuda import shaped
from vmapnets._engines.cuda.source import OFF_CHIP, ON_CHIP, SHAPED
from vmapnets._rules.activations import ACTIVATIONS
from vmapnets._rules.losses import LOSSES
from vmapnets._util.arrays import MEMBERS, Floats, N

# Rounding alone leaves members about 1e-6 apart. Once in a while it puts a row on the other side
# of a kink, such as ReLU's, so one member, or one in a hundred, may be further off.
_USUAL_LIMIT, _RARE_LIMIT, _RARE_SHARE = 1e-3, 3e-2, 0.01
_SMOOTH_SCORES = ("_loss", "_rmse", "_nll", "_deviance", "_pinball")
_ACCURACY_SLACK = 0.05  # a row on the border between two classes may fall either way
_ROWS = 300
_BLOCKS: dict[str, Any] = {"activation": "tanh", "batch_size": [24, 100, 200], "epochs": 2}


class Case(NamedTuple):
    name: str
    mlps: list[vn.MLP]
    X: Any
    y: Any
    arguments: dict[str, Any]
    compiles_shapes: str = "never"

    def train(self, **where: Any) -> vn.Study:
        with patch.dict(os.environ, {shaped.SETTING: self.compiles_shapes}):
            return vn.train(self.mlps, self.X, self.y, progress=False, **self.arguments, **where)


def for_stacked(is_long: bool) -> list[Case]:
    """Return the stacked engine's cases. Each costs a compile, so there are few."""
    X, values = _data()
    return [_weighted(X, values), _by_key(X, values)] if is_long else [_weighted(X, values)]


def for_cuda(variants: list[str], is_long: bool) -> list[Case]:
    """Return the variants' cases. They need no other variant, but ON_CHIP scores for SHAPED."""
    (X, values), chosen = _data(), []
    if ON_CHIP in variants:
        chosen += [_weighted(X, values), _by_key(X, values), _encoded(X, values)]
        chosen += [*_rules(X, values, is_long), _on_chip(X, values), _one_batch(X, values)]
    if OFF_CHIP in variants:
        chosen.append(_off_chip(X, values))
    if SHAPED in variants:
        chosen += _shaped(X, values)
    if is_long:
        mlps = vn.grid(hidden=[(64, 64, 64), (130, 128), (1100,)], **_BLOCKS)
        chosen.append(Case("networks that are partly on the chip", mlps, X, values, {}))
    return chosen


def _data() -> tuple[Floats, Floats]:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(_ROWS, 6))
    return X, np.sin(X @ rng.normal(size=(6, 3))) + 0.1 * rng.normal(size=(_ROWS, 3))


def _rules(X: Floats, values: Floats, every_combination: bool) -> Iterator[Case]:
    """Yield cases with every activation, loss and optimizer, or every combination of them."""
    counts = np.random.default_rng(1).poisson(np.exp(values))
    targets = {"regression": counts, "classification": values.argmax(1), "multilabel": values > 0}
    problems: list[tuple[str, Any, list[Any]]] = [
        (task, y, [name for name, loss in LOSSES.items() if loss.task == task])
        for task, y in targets.items()
    ]
    # Adam makes a full step of a gradient that is rounding alone. So the levels' slopes must not
    # cancel, and no batch of Adam's is all the rows, over which standardised values sum to zero.
    problems.append(("quantiles", values, [vn.Quantiles([0.137, 0.471, 0.883])]))
    base = vn.MLP(hidden=(9, 6), lr=0.01, weight_decay=0.05, batch_size=50, epochs=2)
    for name, y, losses in problems:
        choices: list[list[Any]] = [list(ACTIVATIONS), losses, ["adamw", "adam", "sgd"]]
        in_step = islice(zip(*map(cycle, choices), strict=True), max(map(len, choices)))
        mlps = [
            replace(base, activation=activation, loss=loss, optimizer=optimizer)
            for activation, loss, optimizer in (product(*choices) if every_combination else in_step)
        ]
        yield Case(f"every activation, loss and optimizer for {name}", mlps, X, y, {})


def _on_chip(X: Floats, y: Floats) -> Case:
    mlps = vn.grid(hidden=[(), (2,), (16, 16), (33, 17), (44, 40)], **_BLOCKS)
    return Case("blocks of every size on the chip", mlps, X.astype("f4"), y, {})


def _off_chip(X: Floats, y: Floats) -> Case:
    mlps = vn.grid(hidden=(260, 250), dropout=0.1, clip_norm=1.0, patience=1, **_BLOCKS)
    return Case("blocks whose weights are off the chip", mlps, X.astype("f4"), y, {})


def _shaped(X: Floats, values: Floats) -> Iterator[Case]:
    """Yield just two shapes with most features and two with few, since each costs a compile."""
    weighted, by_key = _weighted(X[:, :3], values), _by_key(X[:, :2], values)
    # The smaller networks are in registers, and their batches give teams of 16 lanes and of 4.
    for case, shapes, rows in ((weighted, [(3,), (20, 13)], 40), (by_key, [(2, 2), (12,)], 16)):
        mlps = [
            replace(m, hidden=shape, batch_size=rows) for shape in shapes for m in case.mlps[:16]
        ]
        name = f"kernels for one shape, with {case.name}"
        yield case._replace(name=name, mlps=mlps, compiles_shapes="always")


def _one_batch(X: Floats, y: Floats) -> Case:
    mlps = vn.grid(hidden=[(2, 2), (20,)], optimizer="sgd", lr=0.05, batch_size=None, epochs=9)
    keyed = {"per": np.searchsorted([10, 70], np.arange(_ROWS), "right"), "validation": None}
    return Case("one batch of few rows, and of many", mlps, X, y, keyed)


def _weighted(X: Floats, y: Floats) -> Case:
    weights = np.random.default_rng(2).uniform(0.5, 2, _ROWS)
    mlps = vn.grid(
        hidden=[(24, 12), (20, 16)],
        activation="gelu",
        lr=0.01,
        dropout=[0.0, 0.2],
        clip_norm=[None, 0.1],
        bootstrap=[False, True],
        schedule="cosine",
        warmup=0.2,
        batch_size=32,
        epochs=6,
        patience=2,
    )
    name = "weights, dropout, clipping, resamples, a schedule and stopping"
    return Case(name, mlps, X, y, {"sample_weight": weights})


def _by_key(X: Floats, values: Floats) -> Case:
    rows, labels = np.arange(_ROWS), values.argmax(axis=1)
    frame = pd.DataFrame(X + 1e6).assign(kind=np.array(["a", "b", "c"])[rows % 3])
    frame.iloc[::9, 0] = np.nan
    mlps = vn.grid(hidden=(12,), activation="tanh", lr=[1e-4, 3e-3, 0.03], batch_size=16, epochs=4)
    arguments = {"task": "classification", "cv": 2, "per": rows < 140, "prune": vn.Halving(2, 2)}
    name = "classes, missing values, categories, folds, keys and pruning"
    return Case(name, mlps, frame, labels, arguments)


def _encoded(X: Floats, y: Floats) -> Case:
    frame = pd.DataFrame(np.exp(X)).assign(shop=[f"shop {x * 5:.0f}" for x in X[:, 0]])
    frame.iloc[::9, 0] = np.nan
    encodings: dict[str, Any] = {"numbers": ["robust", "bins"], "categories": ["one_hot", "target"]}
    mlps = vn.grid(hidden=(12,), activation="tanh", batch_size=50, epochs=2, **encodings)
    return Case("robust numbers, bins and target means", mlps, frame, y, {})


def differences(found: vn.Study, expected: vn.Study) -> Floats[MEMBERS]:
    """Return each member's largest relative difference in any result. NaN counts as infinite."""
    ours, theirs = found.table(), expected.table()
    smooth = [name for name in theirs if name.endswith(_SMOOTH_SCORES)] + ["epochs_run"]
    accuracies = [name for name in theirs if name.endswith("_accuracy")]
    accuracies_apart = _of_numbers(ours[accuracies], theirs[accuracies], 1)
    parts = [
        _of_vectors(_weights(found), _weights(expected)),
        _of_vectors(found._record.state.held_out, expected._record.state.held_out),
        *(_of_numbers(found.history[name], values) for name, values in expected.history.items()),
        _of_numbers(ours[smooth], theirs[smooth]),
        np.where(accuracies_apart <= _ACCURACY_SLACK, 0, np.inf),
    ]
    return np.nan_to_num(np.column_stack(parts), nan=np.inf, posinf=np.inf).max(axis=1)


def agrees(apart: Floats[MEMBERS]) -> bool:
    is_rare = (apart > _USUAL_LIMIT).sum() <= max(1, _RARE_SHARE * len(apart))
    return bool(is_rare and apart.max() <= _RARE_LIMIT)


def _of_vectors(found: Iterable[Floats], expected: Iterable[Floats]) -> Floats[MEMBERS]:
    pairs = zip(found, expected, strict=True)
    norm = np.linalg.norm
    apart = [norm(a - b) / (norm(b) or 1) if len(a) == len(b) else np.inf for a, b in pairs]
    return np.array(apart)


def _of_numbers(found: Any, expected: Any, least_scale: float = 0.1) -> Floats[MEMBERS, N]:
    a, b = np.asarray(found, float), np.asarray(expected, float)
    if a.shape != b.shape:
        return np.full((len(b), 1), np.inf)
    return np.where(np.isnan(a) & np.isnan(b), 0, abs(a - b) / np.maximum(abs(b), least_scale))


def _weights(study: vn.Study) -> Iterator[Floats]:
    for net in study:
        yield np.concatenate([part.ravel() for layer in net.params for part in layer])
