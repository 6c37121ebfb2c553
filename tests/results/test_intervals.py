"""Calibrated intervals cover at their level, for every loss and every kind of target."""

import math

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import vmapnets as vn
from tests.support import heard, name_of, train

LEVELS, CALIBRATING, TESTING = (0.5, 0.8, 0.9, 0.95), 2000, 20_000
QUANTILES = [vn.Quantiles(levels) for levels in ([0.05, 0.95], [0.1, 0.5, 0.9], [0.5], [0.7, 0.8])]


def log_cosh(outputs, targets):
    return jnp.logaddexp(outputs - targets, targets - outputs).sum()


def draw(kind, rows, seed):
    """All the targets are at least zero, so that every loss takes them."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(rows, 2))
    if kind == "tied":  # Few different rows, so thousands share each residual.
        return X.round(), 1.0 * rng.poisson(0.7 + X[:, 0].round())
    if kind == "mostly zero":
        sells = rng.random(rows) < np.where(X[:, 0] > 0.8, 0.9, 0.06)
        return X, sells * rng.gamma(4, 2.5, rows)
    if kind == "skewed":
        return X, rng.lognormal(X[:, 0], 1.2)
    return X, 20 + 3 * X[:, 0] + (0.3 + X[:, 1]) * rng.normal(size=rows)


def conformalized_quantile_regression(known, y, new, level):
    """Romano, Patterson and Candès (2019), from quantiles of the shape (rows, levels)."""
    scores = np.sort(np.maximum(known[:, 0] - y, y - known[:, -1]))
    correction = scores[math.ceil((len(y) + 1) * level) - 1]
    return new[:, 0] - correction, new[:, -1] + correction


@pytest.mark.parametrize("kind", ["continuous", "tied", "mostly zero", "skewed"])
@pytest.mark.parametrize(
    "loss", ["mse", "mae", "huber", "gaussian", "poisson", log_cosh, *QUANTILES], ids=name_of
)
def test_intervals_cover_at_their_level(loss, kind):
    mlps = vn.grid(hidden=12, loss=loss, lr=0.01, epochs=25, seed=range(2))
    model = train(mlps, *draw(kind, 1500, 0)).ensemble()
    (X, y), (X_new, y_new) = draw(kind, CALIBRATING, 1), draw(kind, TESTING, 2)
    calibrated = model.calibrate(X, y)
    for level in LEVELS:
        low, high = calibrated.predict_interval(X, level)
        assert ((low <= y) & (y <= high)).mean() >= level
        low, high = calibrated.predict_interval(X_new, level)
        chance = 3.5 * math.sqrt(level * (1 - level) * (1 / CALIBRATING + 1 / TESTING))
        assert ((low <= y_new) & (y_new <= high)).mean() >= level - chance
        assert (low <= high).all()
        if isinstance(loss, vn.Quantiles):
            quantiles = model.predict_quantiles(X), model.predict_quantiles(X_new)
            plain = conformalized_quantile_regression(quantiles[0], y, quantiles[1], level)
            widths = np.maximum(plain[1] - plain[0], 0)
            np.testing.assert_allclose(high - low, widths, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("loss", ["mse", "poisson", QUANTILES[0]], ids=str)
def test_a_tied_row_stays_inside_wherever_it_stands_in_x(loss):
    """float32 rounds a row's prediction by its place, and a tie stands for many rows."""
    mlps = vn.grid(hidden=(33, 17), loss=loss, lr=0.02, epochs=5, seed=range(12))
    study, (X, y) = train(mlps, *draw("tied", 500, 0)), draw("tied", 300, 1)
    rows, counts = np.unique(np.c_[X, y], axis=0, return_counts=True)
    for member in range(len(study)):
        calibrated = study[[member]].ensemble().calibrate(X, y)
        low, high = np.hstack([calibrated.predict_interval(row[None, :2], 0.8) for row in rows])
        assert counts[(low <= rows[:, 2]) & (rows[:, 2] <= high)].sum() >= 0.8 * len(y)


def table(seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(200, 3)), columns=["a", "b", "c"])
    return X.assign(note="none"), X["a"] + rng.normal(size=200)


def reading(*selections):
    return [vn.MLP(hidden=4, epochs=2, inputs=columns) for columns in selections]


def warns_of_training_rows(model, X, y, **per):
    with heard() as said:
        model.calibrate(X, y, **per)
    return any("trained on" in text for text in said)


SUBSETS = [tuple("abc"[i] for i in order) for order in ([0], [1], [2], [0, 1], [0, 2], [1, 2])]
MODELS = {
    "an unread column": lambda X, y: train(reading(("a", "b")), X, y).best(),
    "other members' columns": lambda X, y: train(reading(*SUBSETS), X, y)[[3]].ensemble(),
    "joined studies": lambda X, y: vn.concat(
        [train(reading(columns), X, y) for columns in (("a", "b"), ("c",))]
    )[[0]].ensemble(),
    "a refit": lambda X, y: train(reading(("a", "b")), X, y).refit(X, y),
    "one fold": lambda X, y: train(reading(("a", "b")), X, y, cv=4)[[0]].ensemble(),
}


@pytest.mark.parametrize("has_classes", [False, True])
@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_training_rows_are_recognised_whichever_columns_are_read_or_passed(make, has_classes):
    (X, y), (X_new, y_new) = table(0), table(1)
    y, y_new = (y > 0, y_new > 0) if has_classes else (y, y_new)
    model = make(X, y)
    for passed in (X, X[["b", "a"]], X.assign(c="text")):
        assert warns_of_training_rows(model, passed, y)
    assert not warns_of_training_rows(model, X_new, y_new)
    assert warns_of_training_rows(model.calibrate(X_new, y_new), X, y)


def test_the_test_rows_of_a_single_fold_are_no_training_rows():
    X, y = table(0)
    folds = [(np.arange(100), np.arange(100, 200)), (np.arange(100, 200), np.arange(100))]
    model = train(reading(("a",)), X, y, cv=folds)[[0]].ensemble()
    assert not warns_of_training_rows(model, X[100:], y[100:])


def test_joined_ensembles_know_the_rows_of_the_keys_that_they_kept():
    (X, y), (X_new, y_new), per = table(0), table(1), np.arange(200) % 2
    first = train(reading(("a",)), X, y, per=per).best()
    second = train(reading(("a",)), X_new, y_new, per=per + 1).best()
    joined, is_first = vn.concat([first, second]), per == 0
    assert warns_of_training_rows(joined, X[is_first], y[is_first], per=per[is_first])
    assert warns_of_training_rows(joined[2], X_new[~is_first], y_new[~is_first])
    assert not warns_of_training_rows(joined, X[~is_first], y[~is_first], per=per[~is_first])


def test_new_rows_that_share_only_one_members_columns_are_new():
    (X, y), (X_new, y_new) = table(0), table(1)
    study = train(reading(("a", "b"), ("c",)), X, y > 0)
    assert not warns_of_training_rows(study.ensemble(), X_new.assign(c=X["c"]), y_new > 0)
