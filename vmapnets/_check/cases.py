"""The studies that are trained on a GPU and on the CPU, and how their results are compared."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import vmapnets as vn
from vmapnets._arrays import MEMBERS, Floats
from vmapnets._rules.activations import ACTIVATIONS
from vmapnets._rules.losses import LOSSES

# Rounding alone leaves members about 1e-6 apart. Once in a while it puts a row on the other side
# of a kink, such as ReLU's, so one member in a hundred may be further off.
_USUAL_LIMIT, _RARE_LIMIT, _RARE_SHARE = 1e-3, 3e-2, 0.01
_SMOOTH_SCORES = ("_loss", "_rmse", "_nll", "_deviance", "_pinball")
_ROWS = 300


class Case(NamedTuple):
    name: str
    mlps: list[vn.MLP]
    X: Any
    y: Any
    arguments: dict[str, Any]

    def train(self, **where: Any) -> vn.Study:
        return vn.train(self.mlps, self.X, self.y, progress=False, **self.arguments, **where)


def cases(with_many_shapes: bool) -> Iterator[Case]:
    """An engine that compiles for each shape gets only the first two."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(_ROWS, 6))
    values = np.sin(X @ rng.normal(size=(6, 3))) + 0.1 * rng.normal(size=(_ROWS, 3))
    labels = values.argmax(axis=1)
    yield _weighted(X, values, rng.uniform(0.5, 2, _ROWS))
    yield _by_key(X, labels)
    if not with_many_shapes:
        return
    counts = rng.poisson(np.exp(values))
    targets = {"regression": counts, "classification": labels, "multilabel": values > 0}
    problems: list[tuple[str, Any, Any]] = [
        (task, y, [name for name, loss in LOSSES.items() if loss.task == task])
        for task, y in targets.items()
    ]
    for name, y, losses in [*problems, ("quantiles", values, vn.Quantiles([0.1, 0.5, 0.9]))]:
        mlps = vn.grid(
            hidden=(9, 6),
            activation=list(ACTIVATIONS),
            loss=losses,
            optimizer=["adamw", "adam", "sgd"],
            lr=0.01,
            weight_decay=0.05,
            batch_size=50,
            epochs=2,
        )
        yield Case(f"every activation, loss and optimizer for {name}", mlps, X, y, {})
    hidden = [(), (2,), (16, 16), (33, 17), (64, 64, 64), (130, 128), (260, 250), (1100,)]
    # No batch is all the rows: a bias would then have a gradient of rounding alone, and Adam
    # makes a full step of that.
    mlps = vn.grid(hidden=hidden, activation="tanh", batch_size=[24, 100, 200], epochs=2)
    yield Case("blocks of every size, on the chip and off it", mlps, X.astype("f4"), values, {})


def _weighted(X: Floats, y: Floats, weights: Floats) -> Case:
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


def _by_key(X: Floats, labels: Any) -> Case:
    rows = np.arange(_ROWS)
    frame = pd.DataFrame(X + 1e6).assign(kind=np.array(["a", "b", "c"])[rows % 3])
    frame.iloc[::9, 0] = np.nan
    mlps = vn.grid(hidden=(12,), activation="tanh", lr=[1e-4, 3e-3, 0.03], batch_size=16, epochs=4)
    arguments = {"task": "classification", "cv": 2, "per": rows < 140, "prune": vn.Halving(2, 2)}
    return Case(
        "classes, gaps, categories, folds, keys and pruning", mlps, frame, labels, arguments
    )


def differences(found: vn.Study, expected: vn.Study) -> Floats[MEMBERS]:
    """For each member, the largest relative one: in its weights as a whole, or in a score."""
    weights = [
        np.linalg.norm(a - b) / np.linalg.norm(b)
        for a, b in zip(_weights(found), _weights(expected), strict=True)
    ]
    ours, theirs = found.table(), expected.table()
    columns = [name for name in theirs if name.endswith(_SMOOTH_SCORES)] + ["epochs_run"]
    a, b = ours[columns].to_numpy(float), theirs[columns].to_numpy(float)
    scores = np.where(np.isnan(a) & np.isnan(b), 0, np.abs(a - b) / np.maximum(np.abs(b), 0.1))
    return np.nan_to_num(np.column_stack([weights, scores]), nan=np.inf, posinf=np.inf).max(axis=1)


def agrees(apart: Floats[MEMBERS]) -> bool:
    return bool((apart > _USUAL_LIMIT).mean() <= _RARE_SHARE and apart.max() <= _RARE_LIMIT)


def _weights(study: vn.Study) -> Iterator[Floats]:
    for net in study:
        yield np.concatenate([part.ravel() for layer in net.params for part in layer])
