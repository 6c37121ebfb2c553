"""Ensembles, refitting, held-out predictions and uncertainty."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm
from sklearn import metrics
from sklearn.model_selection import KFold, ShuffleSplit

import vmapnets as vn
from bench.datasets import uci
from bench.quality import published
from tests.support import classification, flat, regression, train

X, y = regression()
MLPS = vn.grid(hidden=[(4,), (8,)], lr=[1e-4, 0.03], epochs=15, seed=[0, 1])
HELD = np.arange(80, 120)


@pytest.fixture(scope="module")
def study():
    return train(MLPS, X, y, validation=HELD)


def test_an_ensemble_is_the_mean_of_all_or_of_the_top_configurations(study):
    predicted, config = study.predict(X), study.table()["config"]
    assert_allclose(study.ensemble().predict(X), predicted.mean(axis=0), rtol=1e-6)
    for top in (1, 3, 99):
        chosen = config.isin(study.summary()["config"][:top])
        assert_allclose(study.ensemble(top=top).predict(X), predicted[chosen].mean(0), rtol=1e-6)
    with pytest.raises(ValueError, match="top"):
        study.ensemble(top=0)


def test_an_ensemble_averages_probabilities():
    X, labels = classification()
    study = train(MLPS, X, labels)
    assert_allclose(study.ensemble().predict_proba(X), study.predict_proba(X).mean(axis=0))
    with pytest.raises(ValueError, match="predict_proba"):
        study.ensemble().predict_dist(X)


def caruana(predictions, error):
    """The weights of the best of the first fifty ensembles of forward selection."""
    picks, stages = [], []
    for _ in range(50):
        errors = [error(predictions[[*picks, i]].mean(axis=0)) for i in range(len(predictions))]
        picks.append(np.argmin(errors))
        stages.append((min(errors), np.bincount(picks, minlength=len(predictions)) / len(picks)))
    return min(stages, key=lambda stage: stage[0])[1]


def weights_by_mlp(ensemble, mlps):
    return np.bincount([mlps.index(net.mlp) for net in ensemble.nets], ensemble.weights, len(mlps))


def test_greedy_is_forward_selection_on_validation_rows():
    mlps = vn.grid(hidden=8, lr=[1e-4, 0.05], epochs=15, seed=range(4))
    weight = np.random.default_rng(0).uniform(0, 3, 120)
    study = train(mlps, X, y, validation=HELD, sample_weight=weight)
    greedy = study.ensemble(greedy=True)
    expected = caruana(study.predict(X[HELD]), lambda p: (p - y[HELD]) ** 2 @ weight[HELD])
    assert_allclose(weights_by_mlp(greedy, mlps), expected)
    assert 1 < len(greedy.nets) < 8
    assert_allclose(greedy.predict(X), expected @ study.predict(X), rtol=1e-6)


def test_greedy_under_cv_chooses_on_test_rows_and_keeps_every_fold():
    mlps = vn.grid(hidden=8, lr=[0.01, 0.05, 0.2], loss=["mse", "gaussian"], epochs=15)
    X, Y = regression(targets=2)
    study = train(mlps, X, Y * [1, 1000], cv=3)
    greedy, spread = study.ensemble(greedy=True), study[0].scaling.y_spread
    expected = caruana(
        study.predict_held_out(X), lambda p: np.sum(((p - Y * [1, 1000]) / spread) ** 2)
    )
    assert_allclose(weights_by_mlp(greedy, mlps), expected)
    assert len(greedy.nets) == 3 * np.count_nonzero(expected)


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_greedy_lowers_the_log_loss(task):
    mlps, (X, scores) = vn.grid(hidden=8, lr=0.1, epochs=9, seed=range(6)), regression(targets=3)
    truth = scores > 5 if task == "multilabel" else scores == scores.max(axis=1, keepdims=True)
    labels = truth if task == "multilabel" else truth.argmax(axis=1)
    study = train(mlps, X, labels, task=task, validation=HELD)
    expected = caruana(
        study.predict_proba(X[HELD]),
        lambda p: -np.log(np.where(truth[HELD], p, 1 - p if task == "multilabel" else 1)).sum(),
    )
    assert_allclose(weights_by_mlp(study.ensemble(greedy=True), mlps), expected)


def test_greedy_keeps_to_the_top_configurations(study):
    assert {net.mlp for net in study.ensemble(top=1, greedy=True).nets} <= {
        net.mlp for net in study.best().nets
    }


def test_greedy_on_out_of_bag_rows():
    mlps = vn.grid(hidden=8, lr=[0.01, 0.05, 0.2], epochs=15, bootstrap=True, seed=range(15))
    study = train(mlps, X, y, validation=None)
    expected = caruana(study.predict_held_out(X), lambda p: np.nansum((p - y) ** 2))
    found = weights_by_mlp(study.ensemble(greedy=True), mlps)
    assert_allclose(found.reshape(3, 15).sum(axis=1), expected)


def test_greedy_needs_held_out_rows():
    with pytest.raises(ValueError, match="cv, validation or bootstrap"):
        train(MLPS, X, y, validation=None).ensemble(greedy=True)


@pytest.mark.parametrize("keep", ["all", "scores"])
def test_refit_trains_the_best_on_all_rows_for_its_median_best_epoch(keep):
    mlps = vn.grid(hidden=8, lr=[1e-5, 0.1], epochs=60, patience=3, seed=[4, 5, 6])
    weight = np.random.default_rng(0).uniform(0, 3, 120)
    study = train(mlps, X, y, cv=3, keep=keep)
    epochs = int(study.table().query("lr == 0.1")["best_epoch"].median())
    expected = [replace(mlp, epochs=epochs, patience=None) for mlp in mlps[3:]]
    refitted = study.refit(X, y, sample_weight=weight)
    assert [net.mlp for net in refitted.nets] == expected
    alone = train(expected, X, y, validation=None, sample_weight=weight)
    assert_allclose([flat(net) for net in refitted.nets], [flat(net) for net in alone], atol=1e-5)


def test_refit_matches_keys_and_targets_by_name():
    X, Y = regression(targets=2)
    Y, keys = pd.DataFrame(Y * [1, 100], columns=["a", "b"]), np.arange(120) % 3
    study = train(MLPS, X, Y, per=keys, per_target=True)
    expected = study.refit(X, Y, per=keys).predict(X, per=keys)
    some = keys > 0
    refitted = study.refit(X[some], Y[some][["b", "a"]], per=keys[some])
    assert_allclose(refitted.predict(X[some], per=keys[some]), expected[some], rtol=1e-4)
    with pytest.raises(ValueError, match="unknown keys: 3"):
        study.refit(X, Y, per=keys + 1)


def test_refit_gives_columns_in_the_order_that_the_study_has():
    X, Y = regression(targets=2)
    X, Y = pd.DataFrame(X, columns=list("pqrs")), pd.DataFrame(Y * [1, 100], columns=["a", "b"])
    study = train(vn.MLP(hidden=8, epochs=3, inputs=(0, 1)), X, Y)
    reordered = study.refit(X[list("srqp")], Y[["b", "a"]])
    assert reordered.input_names == ["p", "q"]
    assert_array_equal(reordered.predict(X), study.refit(X, Y).predict(X))


@pytest.mark.parametrize(
    "cv", [KFold(3), ShuffleSplit(3, test_size=0.4, random_state=0)], ids=["once", "unevenly"]
)
@pytest.mark.parametrize("y", [y, classification()[1]], ids=["values", "classes"])
def test_held_out_predictions_average_the_members_that_tested_on_a_row(cv, y):
    study = train(MLPS, X, y, cv=cv)
    predicted = study.predict(X) if study.classes is None else study.predict_proba(X)
    predicted = np.ma.array(predicted.reshape(4, 2, 3, 120, -1), mask=True)
    for fold, (_, test) in enumerate(cv.split(X)):
        predicted.mask[:, :, fold, test] = False
    expected = predicted.mean(axis=(1, 2)).filled(np.nan).squeeze()
    assert_allclose(study.predict_held_out(X), expected, rtol=1e-5)


def test_held_out_predictions_take_only_the_training_x(study):
    assert np.isnan(study.predict_held_out(X)).all()
    with pytest.raises(ValueError, match="same rows in the same order"):
        study.predict_held_out(X[::-1])


def test_held_out_predictions_of_a_frame_with_text_holes_and_unused_columns():
    frame = pd.DataFrame({"a": X[:, 0], "b": np.where(X[:, 1] > 1, "u", "v"), "c": X[:, 2]})
    frame.loc[::7, "a"] = np.nan
    for inputs in (None, ("b", "a")):
        study = train(vn.MLP(hidden=8, epochs=2, inputs=inputs), frame, y, cv=KFold(2))
        expected = np.r_[study[0].predict(frame[:60]), study[1].predict(frame[60:])]
        assert_allclose(study.predict_held_out(frame[["c", "b", "a"]])[0], expected, rtol=1e-5)


def test_out_of_bag_rows_are_those_that_a_member_never_trained_on(engine):
    """With an input for each row and no scaling, a row's weight moves only if the row is drawn."""
    rows, fields = np.eye(120), {"hidden": (), "bootstrap": True}
    arguments = {"validation": np.arange(100, 120), "standardize": False}
    study = train(
        vn.grid(**fields, lr=[0.01, 0.1], epochs=3, seed=range(3)),
        rows,
        y,
        engine=engine,
        **arguments,
    )
    start = train(vn.grid(**fields, epochs=0, seed=range(3)), rows, y, **arguments)
    still = np.array([flat(net)[:120] == flat(start[i % 3])[:120] for i, net in enumerate(study)])
    assert still[:, 100:].all()
    still[:, 100:] = False
    assert (abs(still[:, :100].mean(axis=1) - np.exp(-1)) < 0.1).all()
    assert (still[0] != still[1]).any()
    predicted = np.ma.array(study.predict(rows), mask=~still).reshape(2, 3, 120)
    assert_allclose(study.predict_held_out(rows), predicted.mean(axis=1).filled(np.nan), rtol=1e-5)


def test_out_of_bag_predictions_of_noise_are_at_chance():
    rng = np.random.default_rng(0)
    X, noise = rng.normal(size=(200, 20)), rng.normal(size=200)
    mlps = vn.grid(hidden=32, lr=0.02, epochs=40, bootstrap=True, seed=range(20))
    study = train(mlps, X, noise, validation=None)
    assert metrics.r2_score(noise, study.ensemble().predict(X)) > 0.6
    assert metrics.r2_score(noise, study.predict_held_out(X)[0]) < 0.05


def test_the_distribution_is_that_of_the_mixture():
    mlps = vn.grid(hidden=[(4,), (8,)], loss="gaussian", lr=0.05, epochs=15, seed=range(3))
    X, Y = regression(targets=2)
    ensemble = train(mlps, X, Y * [1, 50] + [1e9, 0]).ensemble(greedy=True)
    means, variances = [], []
    for net in ensemble.nets:
        (W, b), (V, c), scaling = *net.params, net.scaling
        outputs = np.maximum((X - scaling.x_mean) / scaling.x_scale @ W + b, 0) @ V + c
        means.append(outputs[:, :2] * scaling.y_scale + scaling.y_mean)
        variances.append((np.log1p(np.exp(outputs[:, 2:])) + 1e-6) * scaling.y_scale**2)
    mean, noise = (np.average(a, 0, ensemble.weights) for a in (means, variances))
    model = np.average((means - mean) ** 2, 0, ensemble.weights)
    found = ensemble.predict_dist(X)
    assert len(ensemble.nets) > 1
    assert_allclose(found.mean, mean, rtol=0, atol=1e-3)
    assert_allclose(found.model_std**2, model, rtol=1e-3, atol=1e-4)
    assert_allclose(found.noise_std**2, noise, rtol=1e-3)
    assert_allclose(found.std**2, model + noise, rtol=1e-3)


def test_without_the_gaussian_loss_there_is_no_noise(study):
    found = study.ensemble().predict_dist(X)
    assert not found.noise_std.any()
    assert_allclose(found.std, study.predict(X).std(axis=0), rtol=1e-4)


def test_error_bars_follow_the_noise_and_widen_away_from_the_data():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (4000, 1))
    noise = 0.1 + 0.2 * (x[:, 0] + 2)
    y = np.sin(x[:, 0]) + noise * rng.normal(size=4000)
    mlps = vn.grid(hidden=16, loss="gaussian", lr=0.01, epochs=40, seed=range(5))
    ensemble = train(mlps, x[:2000], y[:2000]).ensemble()
    found = ensemble.predict_dist(x[2000:])
    assert np.median(abs(found.noise_std / noise[2000:] - 1)) < 0.1
    assert 0.93 < np.mean(abs(y[2000:] - found.mean) < 1.96 * found.std) < 0.97
    assert ensemble.predict_dist([[15.0]]).model_std[0] > 5 * found.model_std.mean()


def test_the_published_benchmark_scores_each_splits_own_ensemble():
    rows, test = uci.splits(120, 2)[1]
    found = (
        train(published.MLPS, X[rows], y[rows], validation=None).ensemble().predict_dist(X[test])
    )
    rmse = metrics.root_mean_squared_error(y[test], found.mean)
    nll = -norm.logpdf(y[test], found.mean, found.std).mean()
    assert_allclose(published.ensemble_scores(X, y)[:, 1], [rmse, nll], atol=1e-2)
