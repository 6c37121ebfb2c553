"""One network trained by hand in float64 NumPy.

It shares with the engines only the hashes that define initial weights, row order and dropout.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise

import numpy as np
from scipy import special

from vmapnets._rules import hashing

ACTIVATIONS = {
    "relu": lambda z: z * (z.real > 0),
    "leaky_relu": lambda z: np.where(z.real >= 0, z, 0.01 * z),
    "tanh": np.tanh,
    "sigmoid": lambda z: 1 / (1 + np.exp(-z)),
    "gelu": lambda z: 0.5 * z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))),
    "silu": lambda z: z / (1 + np.exp(-z)),
    "elu": lambda z: np.where(z.real > 0, z, np.exp(z * (z.real <= 0)) - 1),
    "sine": np.sin,
    "identity": lambda z: z,
}


def slope(function, z):
    """The derivative by a complex step, which is exact to rounding."""
    return function(z + 1e-20j).imag * 1e20


def loss_and_slope(name, out, y):
    """(rows, targets) of losses, and their gradient at the outputs."""
    if name == "cross_entropy":
        one_hot = y == np.arange(out.shape[1])
        losses = -(special.log_softmax(out, axis=1) * one_hot).sum(axis=1, keepdims=True)
        return losses, special.softmax(out, axis=1) - one_hot
    if name == "binary_cross_entropy":
        return -special.log_expit(np.where(y > 0, out, -out)), special.expit(out) - y
    if name == "gaussian":
        mean, raw = np.split(out, 2, axis=1)

        def nll(mean, raw):
            variance = np.log(1 + np.exp(raw)) + 1e-6
            return 0.5 * np.log(2 * np.pi * variance) + (y - mean) ** 2 / (2 * variance)

        slopes = slope(lambda m: nll(m, raw), mean), slope(lambda r: nll(mean, r), raw)
        return nll(mean, raw), np.hstack(slopes)
    if name == "poisson":
        return special.kl_div(y, np.exp(out)), np.exp(out) - y
    if levels := getattr(name, "levels", None):
        pairs = zip(levels, np.split(out, len(levels), axis=1), strict=True)
        gaps = [(level, y - predicted) for level, predicted in pairs]
        losses = np.mean([np.maximum(q * gap, (q - 1) * gap) for q, gap in gaps], axis=0)
        return losses, np.hstack([(gap < 0) - q for q, gap in gaps]) / len(levels)
    error = out - y
    if name == "mae":
        return np.abs(error), np.sign(error)
    if name == "huber":
        return special.huber(1, error), np.clip(error, -1, 1)
    return error**2, 2 * error


@dataclass
class Trained:
    params: list
    train_loss: list = field(default_factory=list)
    val_loss: list = field(default_factory=list)
    best_epoch: int = 0
    end: "Start | None" = None  # where further training would begin

    def flat(self):
        return np.concatenate([part.ravel() for part in self.params])


@dataclass
class Start:
    params: list
    first: list
    second: list
    epoch: int = 0
    updates: int = 0
    best: list | None = None
    best_epoch: int = 0
    best_loss: float = np.inf


def initial_params(key, widths, init_scale):
    params, scales = [], np.broadcast_to(init_scale, len(widths) - 1)
    for layer, shape in enumerate(pairwise(widths)):
        unit = hashing.initial_weight(key, layer, np.arange(np.prod(shape), dtype=np.uint32))
        limit = np.sqrt(6 / sum(shape)) * scales[layer]
        params += [unit.reshape(shape) * limit, np.zeros(shape[1])]
    return params


@lru_cache(maxsize=1024)
def row_order(key, epoch, rows):
    """Hundreds of the networks that the tests compare have the same seed and rows."""
    return hashing.row_order(np.uint32([key]), epoch, rows)[0]


def batches(mlp, key, epoch, rows):
    """The positions and the rows of each batch of an epoch."""
    size = mlp.batch_size or rows
    order = row_order(int(key[0]), epoch, rows) if size < rows else np.arange(rows)
    if mlp.bootstrap:
        order = hashing.resampled(key, order.astype(np.uint32), np.uint32(rows))
    for start in range(0, rows, size):
        yield np.arange(start, min(rows, start + size)), order[start : start + size]


def rate_share(mlp, step, steps):
    rising = mlp.warmup * steps if round(mlp.warmup * steps, 9) >= 1 else 0
    if step < rising:
        return step / rising
    angle = np.pi * (step - rising) / (steps - rising)
    return 0.5 + 0.5 * np.cos(angle) if mlp.schedule == "cosine" else 1


def train(mlp, X, y, *, loss="mse", weight=None, validation=None, encode=None):
    """`y` is 2-D: values, or the numbers of classes. `validation` is a mask.

    `encode` makes the inputs of X, which are otherwise standardised.
    """
    held = np.zeros(len(X), bool) if validation is None else validation
    weight = np.ones(len(X)) if weight is None else weight
    loss = loss if mlp.loss == "auto" else mlp.loss
    copies = 2 if loss == "gaussian" else len(getattr(loss, "levels", [None]))
    outputs = int(np.nanmax(y)) + 1 if loss == "cross_entropy" else y.shape[1] * copies
    X, y, held, weight = (a[weight > 0] for a in (X, y, held, weight))
    if encode:
        X = encode(X)
    else:
        X = X if mlp.inputs is None else X[:, list(mlp.inputs)]
        X = (X - X[~held].mean(axis=0)) / X[~held].std(axis=0)
    if loss == "poisson":
        y = y / np.nanmean(y[~held], axis=0)
    elif "entropy" not in str(loss):
        y = (y - np.nanmean(y[~held], axis=0)) / np.nanstd(y[~held], axis=0)
    key = hashing.seed_keys(np.array([mlp.seed]))
    params = initial_params(key, (X.shape[1], *mlp.hidden, outputs), mlp.init_scale)
    zeros = [np.zeros_like(p) for p in params]
    return train_on(mlp, Start(params, zeros, zeros), X, y, loss, weight, held)


def train_on(mlp, start, X, y, loss, weight, held):
    """`mlp.epochs` further, on scaled rows."""
    weight, y = weight[:, None] * ~np.isnan(y), np.nan_to_num(y)
    key, act = hashing.seed_keys(np.array([mlp.seed])), ACTIVATIONS[mlp.activation]
    params, outputs = start.params, len(start.params[-1])
    mean_weight = weight[~held][weight[~held] > 0].mean()

    def evaluate(rows, row_keys=None):
        values, slopes = [X[rows]], []
        for layer in range(len(mlp.hidden)):
            z, mask = values[-1] @ params[2 * layer] + params[2 * layer + 1], 1
            if row_keys is not None:
                units = hashing.dropout_unit_key(
                    np.uint32([layer]), np.arange(z.shape[1], dtype="u4")
                )
                mask = (
                    hashing.dropout_draw(row_keys[:, None], units) >= int(mlp.dropout * 2**32)
                ) / (1 - mlp.dropout)
            values.append(act(z) * mask)
            slopes.append(slope(act, z) * mask)
        losses, delta = loss_and_slope(loss, values[-1] @ params[-2] + params[-1], y[rows])
        share = weight[rows] / weight[rows].sum()
        delta, grads = delta * np.tile(share, outputs // share.shape[1]), []
        for layer in reversed(range(len(values))):
            grads = [values[layer].T @ delta, delta.sum(axis=0), *grads]
            delta = delta @ params[2 * layer].T * (slopes[layer - 1] if layer else 0)
        return (losses * share).sum(), grads

    own, result = np.flatnonzero(~held), Trained(params)
    first, second = list(start.first), list(start.second)
    steps = mlp.epochs * -(-len(own) // (mlp.batch_size or len(own)))
    patience = (16 if mlp.patience == "auto" else mlp.patience) if held.any() else None
    step, updates, best_loss = 0, start.updates, start.best_loss
    if start.best:
        result.params, result.best_epoch = start.best, start.best_epoch
    for epoch in range(start.epoch, start.epoch + mlp.epochs):
        total = 0.0
        count = 0.0
        for positions, slots in batches(mlp, key, epoch, len(own)):
            rate = mlp.lr * rate_share(mlp, step, steps)
            step, rows = step + 1, own[slots]
            if not weight[rows].any():
                continue
            places = positions.astype("u4")
            value, grads = evaluate(
                rows, hashing.dropout_row_key(key, epoch, places) if mlp.dropout else None
            )
            total = total + value * weight[rows].sum()
            count = count + weight[rows].sum()
            updates = updates + 1
            # The batch's weighted mean, times its mean weight over that of all training rows.
            grads = [g * weight[rows][weight[rows] > 0].mean() / mean_weight for g in grads]
            norm = np.sqrt(sum((g**2).sum() for g in grads))
            scale = min(1, mlp.clip_norm / norm) if mlp.clip_norm else 1
            params = list(params)
            for i, grad in enumerate(grads):
                decay = mlp.weight_decay * params[i] * (i % 2 == 0)
                grad = grad * scale + decay * (mlp.optimizer != "adamw")
                if mlp.optimizer == "sgd":
                    first[i] = change = mlp.momentum * first[i] + grad
                else:
                    b1, b2 = mlp.betas
                    first[i] = b1 * first[i] + (1 - b1) * grad
                    second[i] = b2 * second[i] + (1 - b2) * grad**2
                    change = (
                        first[i]
                        / (1 - b1**updates)
                        / (np.sqrt(second[i] / (1 - b2**updates)) + 1e-8)
                    )
                params[i] = params[i] - rate * (change + decay * (mlp.optimizer == "adamw"))
        result.train_loss.append(total / count)
        result.val_loss.append(evaluate(np.flatnonzero(held))[0] if held.any() else np.nan)
        if patience is None or result.val_loss[-1] < best_loss:
            result.params, result.best_epoch, best_loss = params, epoch + 1, result.val_loss[-1]
        elif epoch + 1 - result.best_epoch >= patience:
            break
    result.end = Start(params, first, second, start.epoch + len(result.train_loss), updates)
    return result


def assert_matches(study, mlps, X, y, tolerance=1e-4, **arguments):
    table, close = study.table(), {"rtol": tolerance, "atol": tolerance}
    for i, mlp in enumerate(mlps):
        expected, epochs = train(mlp, X, y, **arguments), table["epochs_run"][i]
        assert (epochs, table["best_epoch"][i]) == (
            len(expected.train_loss),
            expected.best_epoch,
        ), mlp
        found = np.concatenate([part.ravel() for layer in study[i].params for part in layer])
        np.testing.assert_allclose(found, expected.flat(), err_msg=repr(mlp), **close)
        for name in ("train_loss", "val_loss"):
            np.testing.assert_allclose(
                study.history[name][i, :epochs], getattr(expected, name), err_msg=repr(mlp), **close
            )
