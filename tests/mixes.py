"""Draws a mix of features from a seed: the data, the MLPs and the arguments of `train`.

A new feature joins by being drawn here. `tests/package/test_mixes.py` has the properties.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from sklearn.metrics import make_scorer, mean_absolute_error
from sklearn.model_selection import TimeSeriesSplit

import vmapnets as vn
from tests.support import train

ROWS, KEYS, SHOPS = 240, 2, 12
BY_ROW = ("per", "groups", "sample_weight")
WITH_JAX = ("stacked", "network", "loss", "optimizer", "likelihood")


def layers_init(key, inputs, outputs):
    first, second = jax.random.split(key)
    W, V = jax.random.normal(first, (inputs, 3)), jax.random.normal(second, (3, outputs))
    return {"W": W / 3, "V": V / 3, "b": jnp.zeros(outputs)}


def layers(params, x, key):
    return jnp.tanh(x @ params["W"]) @ params["V"] + params["b"]


def smooth_error(outputs, targets):
    return jnp.sqrt(1 + (outputs - targets) ** 2).sum()


def tempered(logits, label):
    return -jax.nn.log_softmax(logits / 2)[label]


def logistic_density(outputs, y):
    location, log_scale = outputs.reshape(2, -1)
    return -jax.scipy.stats.logistic.logpdf(y, location, 0.5 + jax.nn.softplus(log_scale)).sum()


def locations(outputs):
    return outputs.reshape(2, -1)[0]


LIKELIHOODS = {n: vn.Loss(logistic_density, outputs=2 * n, predict=locations) for n in (1, 2)}
NETWORK = vn.Network(layers_init, layers)
SCORER = make_scorer(mean_absolute_error, greater_is_better=False)
FUNCTIONS = [NETWORK, smooth_error, tempered, optax.rmsprop, SCORER, *LIKELIHOODS.values()]


@dataclass
class Mix:
    mlps: list
    X: object
    y: object
    arguments: dict
    new: tuple  # other rows, as X, y and a dict of the arguments that go by row
    rng: np.random.Generator

    def train(self, mlps=None, **changes):
        return train(mlps or self.mlps, self.X, self.y, **self.arguments | changes)

    def rows(self, chosen):
        """Return the mix with only these rows."""
        by_row = {name: own[chosen] for name, own in self.arguments.items() if name in BY_ROW}
        X, y = (take(each, chosen) for each in (self.X, self.y))
        return replace(self, X=X, y=y, arguments=self.arguments | by_row)

    def by_key(self, data):
        """Return what goes by row as a dict of datasets, as `vn.EACH` takes it."""
        per = self.arguments["per"]
        return {key: take(data, np.flatnonzero(per == key)) for key in ("south", "north")}

    def by_row(self, *names):
        return {name: self.arguments.get(name) for name in names}

    @property
    def has_classes(self):
        return self.arguments["task"] != "regression"


def take(data, rows):
    return data.iloc[rows] if hasattr(data, "iloc") else data[rows]


def draw(seed, with_jax=None):
    """`with_jax` is None for the fused engine alone, or one of WITH_JAX."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    X, signal = _inputs(rng, pick("frame", "frame", "frame", "array"))
    kinds = ["values", "values", "counts", "quantiles", "classes", "binary", "labels"]
    kind = pick("values", "classes") if with_jax == "loss" else pick(*kinds)
    kind = "values" if with_jax == "likelihood" else kind
    y, task, losses = _targets(rng, kind, signal, pick(1, 1, 2))
    columns = tuple(X.columns) if hasattr(X, "columns") else (0, 1)
    fields = {
        "loss": losses,
        "hidden": pick((), (5,), (4, 3), (20,), [(3,), (6, 2)]),
        "activation": pick("relu", "gelu", "tanh", "silu", "elu"),
        "dropout": pick(0.0, 0.0, 0.2),
        "optimizer": pick("adamw", "adam", "sgd"),
        "lr": [0.003, 0.02],
        "momentum": pick(0.0, 0.5),
        "weight_decay": pick(0.0, 0.01),
        "clip_norm": pick(None, 1.0),
        "schedule": pick("constant", "cosine"),
        "warmup": pick(0.0, 0.0, 0.3),
        "batch_size": pick(16, 50, None),
        "epochs": 4,
        "patience": pick(None, "auto", "auto"),
        "inputs": pick(None, None, columns[1:], [None, columns[:1]]),
        "numbers": pick("standard", "robust", "bins", ["standard", "bins"]),
        "bins": pick(2, 5),
        "categories": pick("one_hot", "target", ["one_hot", "target"]),
        "bootstrap": pick(False, False, True),
        "seed": pick(0, [1, 2]),
    }
    if fields["hidden"] == () and fields["batch_size"] is None:
        # On centred data the bias has no gradient but for rounding, which Adam magnifies.
        fields["optimizer"] = "sgd"
    if with_jax:  # Each shape takes a compile.
        fields = {n: v[-1] if isinstance(v, list) and n != "lr" else v for n, v in fields.items()}
    if with_jax == "network":
        fields |= {"network": NETWORK, "hidden": (64, 64), "activation": "relu", "dropout": 0.0}
    elif with_jax == "loss":
        fields["loss"] = smooth_error if task == "regression" else tempered
    elif with_jax == "optimizer":
        fields["optimizer"] = optax.rmsprop
    mlps = vn.grid(**fields)
    mlps = [mlps[i] for i in np.sort(rng.permutation(len(mlps))[:6])]

    row = np.arange(2 * ROWS)
    by_row = {
        "per": pick(None, None, np.array(["north", "south"])[row % KEYS]),
        "groups": pick(None, None, row // 8),
        # The first rows of each key have every level, and keep their weight.
        "sample_weight": pick(None, rng.integers(row % ROWS < 2 * KEYS * SHOPS, 4) * 1.0),
    }
    by_row = {name: own for name, own in by_row.items() if own is not None}
    arguments = {"task": task, "threads": 1, "split_seed": pick(0, 7)}
    arguments |= pick(
        {},
        {"validation": 0.3},
        {"validation": vn.last(0.25)},
        {"validation": None},
        {"cv": 3},
        {"cv": 2, "validation": None},
        {"cv": TimeSeriesSplit(2), "validation": vn.last(0.2)},
    )
    if arguments.get("validation", "auto") is not None and rng.random() < 0.3:
        arguments["prune"] = vn.Halving(2, 2)
    if arguments.get("validation", "auto") is not None and rng.random() < 0.3:
        mlps = [replace(mlp, patience=1) for mlp in mlps]
    metrics = ("r2", "neg_mean_absolute_error", SCORER)
    metrics = metrics if task == "regression" else ("accuracy", "neg_log_loss", "f1_macro")
    arguments["metric"] = pick(None, None, pick(*metrics))
    arguments["per_target"] = np.ndim(y) == 2 and pick(False, True)
    if with_jax == "likelihood":
        width = 1 if arguments["per_target"] else np.ndim(y)
        mlps = [replace(mlp, loss=LIKELIHOODS[width]) for mlp in mlps]
        y = y.mask(y.isna().any(axis=1), axis=0) if width == 2 else y
    arguments["standardize"] = pick(True, True, True, False)
    arguments["keep"] = pick("all", "all", "weights")
    arguments["engine"] = "stacked" if with_jax == "stacked" else "auto"
    arguments["independent"] = pick(False, True)
    if arguments["independent"] and "per" in by_row:  # Keys may then differ in their inputs.
        _part_the_keys(X, by_row["per"] == "south", pick(1, 4))

    old, new = row[:ROWS], row[ROWS:]
    arguments |= {name: own[old] for name, own in by_row.items()}
    others = take(X, new), take(y, new), {name: own[new] for name, own in by_row.items()}
    if not arguments["per_target"] and rng.random() < 0.15:
        first = replace(mlps[0], patience=None)
        arguments["init"] = train(first, *others[:2], task=task, engine=arguments["engine"])[0]
        mlps = [replace(first, lr=lr, patience=mlps[0].patience) for lr in (0.002, 0.01)]
    return Mix(mlps, take(X, old), take(y, old), arguments, others, rng)


def _inputs(rng, form):
    rows, row = 2 * ROWS, np.arange(2 * ROWS)
    size, amount = rng.normal(size=rows), rng.lognormal(size=rows)
    amount *= rng.random(rows) < rng.choice([1, 1, 0.1])
    shop = np.where(row % ROWS < KEYS * SHOPS, row // KEYS % SHOPS, rng.integers(SHOPS, size=rows))
    signal = size + np.log1p(amount) + shop % 3 / 2 - 1
    if rng.random() < 0.5:
        size[row % 23 < KEYS] = np.nan
    if form == "array":
        return np.column_stack([size, amount]).astype(rng.choice(["f4", "f8"])), signal
    shops = [[f"shop {n}" for n in shop], pd.Categorical(10 * shop)][rng.integers(2)]
    soil = np.array([["clay", "sand"], [b"clay", b"sand"]][rng.integers(2)], object)
    columns = {"size": size, "amount": amount, "shop": shops, "soil": soil[row // KEYS % 2]}
    return pd.DataFrame(columns), signal


def _part_the_keys(X, is_south, fewer):
    """Give one key a missing value in a column that has none elsewhere, and `fewer` shops."""
    is_blank = is_south & (np.arange(len(X)) % 31 == 1)
    if not hasattr(X, "columns"):
        X[is_blank, 1] = np.nan
        return
    X.loc[is_blank, "amount"] = np.nan
    shops = X["shop"].unique()
    X.loc[is_south & X["shop"].isin(shops[:fewer]), "shop"] = shops[-1]


def _targets(rng, kind, signal, width):
    """Return y, its task, and the losses to train it with."""
    values = np.column_stack([signal, np.sin(2 * signal)]) + 0.4 * rng.normal(size=(len(signal), 2))
    if kind == "classes":
        labels = np.array(["low", "middle", "high"])[np.digitize(values[:, 0], [0, 1])]
        return labels, "classification", "auto"
    if kind == "binary":
        return values[:, 0] > 0.3, "classification", "auto"
    if kind == "labels":
        return pd.DataFrame(values > 0.2, columns=["late", "lost"]), "multilabel", "auto"
    choices = ["mse", "mae", "huber", "gaussian", ["mse", "huber"], ["huber", "gaussian"]]
    losses = choices[rng.integers(len(choices))]
    if kind == "counts":
        values, losses = (
            1.0 * rng.poisson(np.exp(values / 3)),
            ["poisson", ["poisson", "mse"]][width - 1],
        )
    elif kind == "quantiles":
        # Round levels give gradients that cancel but for rounding, and Adam magnifies the rest.
        losses = vn.Quantiles([[0.1131, 0.4871, 0.9073], [0.0531, 0.9413]][rng.integers(2)])
    if kind != "counts" and rng.random() < 0.3:
        values[rng.integers(len(values), size=4), 0] = 300
    if width == 2 and rng.random() < 0.5:
        values[rng.random(len(values)) < 0.1, 1] = np.nan
    return (
        values[:, 0] if width == 1 else pd.DataFrame(values, columns=["u", "v"]),
        "regression",
        losses,
    )
