"""Quantiles, against scikit-learn and against their coverage."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import QuantileRegressor
from sklearn.metrics import mean_pinball_loss, root_mean_squared_error

import vmapnets as vn
from tests.support import train

LEVELS = [0.1, 0.5, 0.9]
MLP = vn.MLP(hidden=8, loss=vn.Quantiles(LEVELS), lr=0.02, epochs=5)


def skewed(rows=300, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (rows, 2))
    return X, 40 + 5 * np.sin(2 * X[:, 0]) + (2.5 + X[:, 1]) * rng.lognormal(0, 0.8, rows)


X, Y = skewed()
HELD = np.arange(len(X)) % 4 == 0


def pinball(y, quantiles, weight=None):
    each = zip(LEVELS, np.moveaxis(quantiles, -1, 0), strict=True)
    return np.mean([mean_pinball_loss(y, q, alpha=a, sample_weight=weight) for a, q in each])


def test_a_linear_member_matches_quantile_regressor(engine):
    mlp = replace(MLP, hidden=(), lr=0.05, schedule="cosine", batch_size=None, epochs=1500)
    found = train(mlp, X, Y, engine=engine, validation=None)[0].predict_quantiles(X)
    expected = [QuantileRegressor(quantile=q, alpha=0).fit(X, Y).predict(X) for q in LEVELS]
    np.testing.assert_allclose(found, np.transpose(expected), atol=0.005 * Y.std())


def test_on_skewed_noise_new_rows_are_covered_and_levels_never_cross():
    levels = [0.05, 0.1, 0.25, 0.5, 0.52, 0.75, 0.9, 0.95]
    mlps = vn.grid(hidden=(32, 32), loss=vn.Quantiles(levels), schedule="cosine", seed=range(3))
    study = train([replace(mlp, epochs=40, patience=None) for mlp in mlps], *skewed(6000))
    X_new, y_new = skewed(20000, seed=1)
    for model in (*study, study.ensemble()):
        coverage = (y_new[:, None] <= model.predict_quantiles(X_new)).mean(axis=0)
        np.testing.assert_allclose(coverage, levels, atol=0.03)
        assert (np.diff(model.predict_quantiles(3 * X_new)) >= 0).all()


@settings(max_examples=15)
@given(st.lists(st.integers(1, 99), min_size=1, max_size=6, unique=True), st.integers(1, 3))
def test_even_untrained_levels_are_the_sorted_outputs(percents, targets):
    levels, y = np.sort(percents) / 100, Y[:, None] * np.arange(1, targets + 1)
    net = train(replace(MLP, loss=vn.Quantiles(levels), epochs=0), X, y, validation=None)[0]
    (W1, b1), (W2, b2) = net.params
    raw = np.maximum((X - X.mean(0)) / X.std(0) @ W1 + b1, 0) @ W2 + b2
    expected = np.sort(raw.reshape(len(X), len(levels), targets) * y.std(0) + y.mean(0), axis=1)
    np.testing.assert_allclose(net.predict_quantiles(X), expected.swapaxes(1, 2), rtol=1e-5)
    middle = np.abs(np.sort(percents) - 50).argmin()
    for found in (net.predict(X), net(X)):
        np.testing.assert_allclose(found, expected[:, middle], rtol=1e-5)


def test_scores_are_those_of_what_is_predicted(engine):
    y, weight = np.c_[Y, 30 * skewed(seed=1)[1]], np.linspace(0.1, 2, len(X))
    given = {"sample_weight": weight, "metric": "neg_mean_absolute_error", "validation": HELD}
    study = train([MLP, replace(MLP, epochs=0)], X, y, engine=engine, **given)
    y, weight = y[HELD], weight[HELD]
    for net, (_, row) in zip(study, study.table().iterrows(), strict=True):
        found, middle = net.predict_quantiles(X[HELD]), net.predict(X[HELD])
        expected = [
            pinball(y, found, weight),
            root_mean_squared_error(y, middle, sample_weight=weight),
            -np.average(np.abs(y - middle).mean(axis=1), weights=weight),
        ]
        scores = row[["val_pinball", "val_rmse", "val_neg_mean_absolute_error"]]
        np.testing.assert_allclose(scores.to_numpy(float), expected, rtol=1e-4)


def test_ranking_and_the_greedy_ensemble_go_by_the_pinball_loss():
    mlps = [replace(MLP, lr=lr) for lr in np.geomspace(0.003, 0.3, 20)]
    study = train(mlps, X, Y, cv=[(np.flatnonzero(~HELD), np.flatnonzero(HELD))])
    losses = [pinball(Y[HELD], found) for found in study.predict_quantiles(X[HELD])]
    assert study.summary()["config"].tolist() == np.argsort(losses).tolist()
    assert np.argsort(losses).tolist() != study.table()["test_rmse"].argsort().tolist()
    assert pinball(Y[HELD], study.ensemble(greedy=True).predict_quantiles(X[HELD])) < min(losses)
    np.testing.assert_allclose(study.predict_held_out(X)[:, HELD], study.predict(X[HELD]))


@pytest.mark.parametrize("per_target", [False, True])
def test_keys_and_targets_are_routed_as_in_predict(per_target, tmp_path):
    y, per = np.c_[Y, -Y, np.full(len(Y), 7.0)], np.arange(len(X)) % 3
    trained = train([MLP, replace(MLP, seed=1)], X, y, per=per, per_target=per_target)
    trained.save(tmp_path / "study.npz")
    study = vn.load(tmp_path / "study.npz")
    each, ensemble = study.predict_quantiles(X, per), study.ensemble()
    assert each.shape == (2, len(X), 3, 3) and (each[:, :, 2] == 7).all()
    np.testing.assert_array_equal(each, trained.predict_quantiles(X, per))
    np.testing.assert_array_equal(each[..., 1], study.predict(X, per))
    np.testing.assert_allclose(ensemble.predict_quantiles(X, per), each.mean(axis=0))
    np.testing.assert_allclose(ensemble[1].predict_quantiles(X[1::3]), each.mean(0)[1::3], 1e-6)
    found = ensemble.predict_quantiles(X[:2], [0, 9], unknown="nan")
    assert np.isnan(found).all(axis=(1, 2)).tolist() == [False, True]
    assert study[0].mlp == MLP


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        ([], "1 to 999 levels"),
        ([10, 50, 90], "such as 0.9 for 90%"),
        ([0.0, 0.5], "each level"),
        ([0.5, np.nan], "each level"),
        ([0.9, 0.1], r"must rise.*Write \[0.1, 0.9\]"),
        ([0.5, 0.5], "each once"),
    ],
)
def test_bad_levels_are_an_error(levels, message):
    with pytest.raises(ValueError, match=message):
        vn.Quantiles(levels)


def test_levels_in_any_form_are_one_configuration():
    forms = [LEVELS, tuple(LEVELS), np.array(LEVELS), iter(LEVELS)]
    assert {vn.Quantiles(levels) for levels in forms} == {MLP.loss}
    assert vn.Quantiles(0.9).levels == (0.9,)


def test_undefined_uses_are_errors():
    for other in ("mse", "auto", vn.Quantiles([0.1, 0.5])):
        with pytest.raises(ValueError, match="cannot share a call"):
            train([MLP, replace(MLP, loss=other)], X, Y)
    for spelt in ("quantile", vn.Quantiles):
        with pytest.raises(ValueError, match="need their levels"):
            vn.MLP(loss=spelt)
    with pytest.raises(ValueError, match="is for task='regression'"):
        train(MLP, X, Y > 42, task="classification")
    with pytest.raises(ValueError, match="Use predict_quantiles"):
        train(MLP, X, Y)[0].predict_dist(X)
    plain = train(replace(MLP, loss="mse"), X, Y)
    for model in (plain, plain[0], plain.ensemble()):
        with pytest.raises(ValueError, match="trained with loss=vn.Quantiles"):
            model.predict_quantiles(X)


@pytest.mark.parametrize("outlier", [99_999, -1e8])
def test_an_outlier_does_not_move_the_bands(engine, outlier):
    (x, y), (x_new, y_new) = skewed(1000), skewed(3000, seed=1)
    mlp, spoilt = replace(MLP, epochs=20, schedule="cosine"), np.r_[outlier, y[1:]]
    clean, found = (train(mlp, x, each, validation=None, engine=engine) for each in (y, spoilt))
    losses = [pinball(y_new, study[0].predict_quantiles(x_new)) for study in (clean, found)]
    assert losses[1] < 1.05 * losses[0]
    scores, net = found.table().iloc[0], found[0]
    assert scores["train_rmse"] == pytest.approx(
        root_mean_squared_error(spoilt, net.predict(x)), 1e-4
    )
    assert scores["train_pinball"] == pytest.approx(pinball(spoilt, net.predict_quantiles(x)), 1e-4)
    assert clean[0].scaling.y_scale == pytest.approx(y.std())


@pytest.mark.parametrize(("width", "per_target"), [(1, False), (2, False), (2, True)])
def test_held_out_quantiles_are_those_of_each_rows_fold(width, per_target):
    y = Y if width == 1 else np.c_[Y, -Y]
    mlps = [replace(MLP, lr=lr, seed=seed) for lr in (0.01, 0.03) for seed in range(2)]
    study = train(mlps, X, y, cv=3, per_target=per_target)
    found = study.predict_held_out(X, quantiles=True)
    assert found.shape == (2, *y.shape, 3)
    each = study.predict_quantiles(X).reshape(2, 2, 3, *y.shape, 3).mean(axis=1)
    for fold in range(3):
        rows = study.rows(fold).test
        np.testing.assert_allclose(found[:, rows], each[:, fold, rows], rtol=1e-5)
    np.testing.assert_array_equal(found[..., 1], study.predict_held_out(X))


def test_held_out_quantiles_of_datasets_and_resamples():
    Xs, ys, mlp = X.reshape(2, -1, 2), Y.reshape(2, -1), replace(MLP, bootstrap=True)
    study = train(mlp, Xs, ys, per=vn.EACH, validation=None)
    found = study.predict_held_out(Xs, quantiles=True)
    is_drawn = np.isin(np.arange(150), study.rows(1).train)
    assert found.shape == (1, 2, 150, 3) and np.isnan(found[0, 1, is_drawn]).all()
    expected = study[1].predict_quantiles(Xs[1, ~is_drawn])
    np.testing.assert_allclose(found[0, 1, ~is_drawn], expected, rtol=1e-5)
    with pytest.raises(ValueError, match="trained with loss=vn.Quantiles"):
        train(replace(MLP, loss="mse"), X, Y, cv=2).predict_held_out(X, quantiles=True)
