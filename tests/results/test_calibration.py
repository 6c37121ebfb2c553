"""Intervals against their level, and temperatures against SciPy."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import expit, logit, softmax
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold

import vmapnets as vn
from tests.results.test_concat import saved
from tests.support import contents, regression, rewrite, train

MLP = vn.MLP(hidden=8, lr=0.03, epochs=30)


def heavy(rows, seed):
    """Noise without a variance, which grows with x and with the key."""
    rng = np.random.default_rng(seed)
    x, key = rng.uniform(-1, 1, (rows, 1)), np.arange(rows) % 3
    return x, x[:, 0] + 5.0**key * (0.06 + 0.05 * x[:, 0]) * rng.standard_t(2, rows), key


@pytest.mark.parametrize("loss", ["mse", "gaussian", vn.Quantiles([0.1, 0.5, 0.9])])
def test_intervals_cover_at_their_level_over_many_splits_for_each_key(loss):
    x, y, key = heavy(1500, 0)
    ensemble = train(replace(MLP, loss=loss), x, y, per=key).ensemble()
    covered = []
    for split in range(1, 201):
        x, y, key = heavy(357, split)  # 19 rows of each key calibrate, and 100 are tested
        calibrated = ensemble.calibrate(x[:57], y[:57], key[:57])
        bounds = (calibrated.predict_interval(x[57:], level, key[57:]) for level in (0.5, 0.9))
        covered.append(
            [((low <= y[57:]) & (y[57:] <= high)).reshape(-1, 3) for low, high in bounds]
        )
    shares = np.mean(covered, axis=2)  # split, level, key
    errors = shares.std(axis=0) / np.sqrt(len(shares))
    assert (np.abs(shares.mean(axis=0) - [[0.5], [0.9]]) < 3.5 * errors).all()
    low, high = calibrated[1].predict_interval([[-0.9], [0.9]])
    assert (high - low)[1] / (high - low)[0] > 1.5 or loss == "mse"


def test_the_widths_are_ranked_residuals_of_each_target_without_gaps(tmp_path):
    X, Y = regression(targets=2)
    ensemble = train([MLP, replace(MLP, seed=1)], X[:80], Y[:80]).ensemble()
    truth = np.where(np.arange(80).reshape(40, 2) == 1, np.nan, Y[80:])
    calibrated = ensemble.calibrate(X[80:], Y[:40]).calibrate(X[80:], truth)
    residuals = np.sort(np.abs(truth - ensemble.predict(X[80:])), axis=0)
    widths, centre = residuals[[36, 35], [0, 1]], ensemble.predict(X)  # 0.9 of 41 and of 40
    for each in (saved(calibrated, tmp_path), pickle.loads(pickle.dumps(calibrated))):
        np.testing.assert_allclose(each.predict_interval(X), [centre - widths, centre + widths])
        np.testing.assert_array_equal(each.predict(X), centre)
    assert "calibrated" in repr(calibrated) and "calibrated" not in repr(ensemble)
    with pytest.raises(
        ValueError, match="at least 99 rows to calibrate on, and there were as few as 39"
    ):
        calibrated.predict_interval(X, 0.99)
    with pytest.raises(ValueError, match="needs a calibrated Ensemble"):
        ensemble.predict_interval(X)
    with pytest.raises(ValueError, match="0.9 for 90%"):
        calibrated.predict_interval(X, 90)
    header, arrays = contents(tmp_path / "saved.npz")
    rewrite(tmp_path / "saved.npz", header, arrays | {"calibration": arrays["calibration"][1:]})
    with pytest.raises(ValueError, match="the calibration is not consistent"):
        vn.load(tmp_path / "saved.npz")


def test_intervals_of_counts_start_at_zero_and_unknown_keys_are_passed_on():
    x, _, key = heavy(600, 0)
    counts, mlp = np.random.default_rng(0).poisson(np.exp(x[:, 0])), replace(MLP, loss="poisson")
    keyed = train(mlp, x[:300], counts[:300], per=key[:300]).best()
    keyed = keyed.calibrate(x[300:], counts[300:], key[300:])
    general = train(mlp, x[:300], counts[:300]).best()
    assert keyed.predict_interval(x, per=key)[0].min() == 0
    assert np.isnan(keyed.predict_interval(x[:2], per=[0, 7], unknown="nan")[1]).tolist() == [0, 1]
    with pytest.raises(ValueError, match="needs a calibrated Ensemble"):
        keyed.predict_interval(x[:2], per=[0, 7], unknown=general)
    general = general.calibrate(x[300:], counts[300:])
    found = keyed.predict_interval(x[:1], per=[7], unknown=general)
    np.testing.assert_array_equal(found, general.predict_interval(x[:1]))


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_a_temperature_lowers_the_held_out_log_loss_of_an_overconfident_ensemble(task, tmp_path):
    X, scores = regression(2100, 8, targets=3)
    scores += 1.5 * np.random.default_rng(0).normal(size=scores.shape)
    y = scores.argmax(axis=1) if task == "classification" else scores > 5
    mlps = vn.grid(hidden=32, lr=0.02, epochs=80, seed=range(2))
    plain = train(mlps, X[:100], y[:100], task=task, validation=None).ensemble()
    calibrated = saved(plain.calibrate(X[100:600], y[100:600]), tmp_path)
    before, after = (each.evaluate(X[600:], y[600:]) for each in (plain, calibrated))
    assert after["log_loss"] < 0.7 * before["log_loss"] and after["accuracy"] == before["accuracy"]

    shares, found = plain.predict_proba(X[100:600]), calibrated.predict_proba(X[100:600])
    truth = y[100:600]
    if task == "multilabel":
        shares, found, truth = shares[:, 1], found[:, 1], truth[:, 1]

    def tempered(log_t):
        if task == "multilabel":
            return expit(logit(shares) / np.exp(log_t))
        return softmax(np.log(shares) / np.exp(log_t), axis=1)

    best = minimize_scalar(
        lambda log_t: log_loss(truth, tempered(log_t), normalize=False) + log_t**2 / 2,
        bounds=(0, 4),
    )
    np.testing.assert_allclose(found, tempered(best.x), atol=1e-3)


def test_each_key_has_its_own_temperature_and_one_without_rows_has_none():
    x, y, key = heavy(600, 0)
    plain = train(MLP, x[:300], y[:300] > 0, per=key[:300]).best()
    rows = np.flatnonzero(key[300:] < 2) + 300
    calibrated = plain.calibrate(x[rows], y[rows] > 0, key[rows])
    alone = plain[1].calibrate(x[301::3], y[301::3] > 0)
    np.testing.assert_allclose(calibrated.predict_proba(x, [1] * 600), alone.predict_proba(x))
    np.testing.assert_allclose(calibrated[2].predict_proba(x), plain[2].predict_proba(x))
    sure = plain[0].calibrate([[1.0]], [True]).predict_proba([[0.01]])
    assert 0.01 < sure[0, 1] < 0.99  # one row that is right proves little
    with pytest.raises(ValueError, match="is for regression"):
        calibrated.predict_interval(x, per=key)


@pytest.mark.parametrize("keys", [None, 2])
def test_calibrating_on_training_rows_is_a_warning_but_a_folds_test_rows_are_fine(keys):
    X, y = regression(200)
    per, folds = keys and np.arange(200) % keys, KFold(2)
    study = train(vn.MLP(hidden=3, epochs=1), X, y, cv=folds, per=per)
    with pytest.warns(UserWarning, match="rows were trained on"):
        study.best().calibrate(X, y, per)
    study.best().calibrate(X + 0.01, y, per)
    first = study[study.table()["fold"] == 0].ensemble()
    first.calibrate(X[:100], y[:100], keys and per[:100])


def test_an_ensemble_of_one_key_has_no_interval_for_another():
    (x, y), per = regression(60), ["a"] * 30
    model = train(vn.MLP(hidden=4, epochs=1), x[:30], y[:30], per=per).best()
    low, _ = model.calibrate(x[30:], y[30:], per).predict_interval(x[:2], 0.9, ["a", "b"], "nan")
    assert np.isnan(low).tolist() == [False, True]
