"""Constant columns, tiny and absurd values, and columns that come alive."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.metrics import r2_score, root_mean_squared_error

import vmapnets as vn
from tests.support import assert_same_members, train
from vmapnets.sklearn import EnsembleClassifier

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3))
Y = 2 * X[:, 0] - X[:, 1] + 0.1 * RNG.normal(size=300)
LEARNER = vn.MLP(hidden=16, lr=0.01, epochs=40, patience=None)
QUICK = vn.MLP(hidden=4, epochs=2)
HELD = np.arange(300) >= 240


def with_last_column(values, dtype=np.float64):
    return np.c_[X[:, :2], np.resize(values, 300)].astype(dtype)


def one_step_apart(value, dtype):
    return [dtype(value), np.nextafter(dtype(value), dtype(np.inf))]


def as_records(x):
    return np.rec.fromarrays(x.T)


def as_polars(x):
    return pl.DataFrame({"a": x[:, 0].astype(float), "b": x[:, 1].astype(float), "c": x[:, 2]})


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame, as_records, as_polars])
@pytest.mark.parametrize(
    ("value", "dtype"),
    [(0.3, np.float32), (-7e8, np.float32), (0.3, np.float64), (0.3, np.float16)],
)
def test_a_column_that_varies_only_by_rounding_is_constant(container, value, dtype):
    x = with_last_column(one_step_apart(value, dtype), dtype)
    net = train(QUICK, container(x), Y)[0]
    assert np.isinf(net.scaling.x_scale).tolist() == [False, False, True]
    np.testing.assert_array_equal(net.predict(x * [1, 1, 2]), net.predict(x))


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (1e9 + np.arange(257), np.float64),
        ([0.3, 0.3 + 1e-9], np.float64),
        ([1e7, 1e7 + 1], np.float32),
        ([2019, 2020], np.float16),
        ([16, 16 + 2**-6], np.float64),
        ([1e9, 1e9 + 64], np.float64),
        ([20240102, 20240104], np.int64),
        ([1.0] * 299 + [1.00001], np.float32),
    ],
)
def test_a_small_real_difference_is_kept(values, dtype):
    net = train(QUICK, with_last_column(values, dtype), Y, validation=None)[0]
    assert np.isfinite(net.scaling.x_scale).all()


@pytest.mark.parametrize("value", [1e-6, 0.0, -3e9])
def test_a_constant_target_is_predicted_as_it_is(engine, value):
    mlps = vn.grid(hidden=4, epochs=2, loss=["mse", "gaussian"])
    study = train(mlps, X, np.c_[np.full(300, value), Y], engine=engine)
    assert (study.predict(X)[..., 0] == value).all() and (study[0](X)[:, 0] == value).all()
    assert not study.ensemble().predict_dist(X).std[:, 0].any()
    assert np.isfinite(study.ensemble(greedy=True).predict(X)).all()


@pytest.mark.parametrize("metric", [None, "neg_mean_absolute_error"])
def test_a_target_that_is_constant_only_in_training_is_scored_as_predicted(metric):
    y = np.where(HELD, Y, 2.5)
    row = train(QUICK, X, y, validation=HELD, metric=metric).table().iloc[0]
    assert row["val_rmse"] == pytest.approx(root_mean_squared_error(y[HELD], np.full(60, 2.5)))
    assert row["val_r2"] == pytest.approx(r2_score(y[HELD], np.full(60, 2.5)))
    if metric:
        assert row[f"val_{metric}"] == pytest.approx(-np.abs(y[HELD] - 2.5).mean())


@pytest.mark.parametrize("factor", [2.0**-150, 2.0**-570, 2.0**-950])
def test_tiny_values_train_and_score_as_ordinary_ones(factor):
    mlps = vn.grid(hidden=4, epochs=3, loss="gaussian", seed=range(3))
    tiny, plain = train(mlps, X * factor, Y * factor), train(mlps, X, Y)
    assert_same_members(tiny, plain, 1e-6)
    np.testing.assert_allclose(tiny.table()["val_r2"], plain.table()["val_r2"], atol=1e-6)
    np.testing.assert_allclose(tiny.table()["val_rmse"] / factor, plain.table()["val_rmse"], 1e-6)
    found = tiny.ensemble(greedy=True).predict_dist(X * factor).std / factor
    np.testing.assert_allclose(found, plain.ensemble(greedy=True).predict_dist(X).std, rtol=1e-5)


def test_the_stacked_engine_refuses_what_float32_would_lose():
    with pytest.raises(ValueError, match="engine='stacked' .* varies by under 1e-30"):
        train(QUICK, X * [1, 1, 1e-60], Y, engine="stacked")
    with pytest.raises(ValueError, match="No engine .* the loss .* multiply it"):
        train(vn.MLP(loss=lambda a, b: (a - b).sum()), X, Y * 1e-60)


FRAME = pd.DataFrame(X * [1, 1, 1e-6], columns=["a", "b", "dose"])


@pytest.mark.parametrize("standardize", [True, False])
def test_far_values_get_one_warning_that_names_their_columns(standardize, tmp_path):
    study = train([QUICK] * 2, FRAME, Y, standardize=standardize)
    study.best().save(tmp_path / "best.npz")
    far = FRAME[:3].assign(dose=[1.0, 0, 0], a=[0, 0, -9999])
    predictors = study.predict, study[0].predict, study[0].predict_dist
    for predict in (*predictors, vn.load(tmp_path / "best.npz").predict):
        with pytest.warns(UserWarning, match="these columns: 'a', 'dose'") as caught:
            predict(far)
        assert len(caught) == 1 and caught[0].filename == __file__
        predict(FRAME * 50)
    with pytest.warns(UserWarning, match="these columns: 'dose'"):
        study.train_more(FRAME * [1, 1, 1e6], Y, epochs=0)


def test_far_is_measured_within_each_key():
    per = np.arange(300) % 2
    study = train(QUICK, X * np.where(per, 1e-6, 1)[:, None], Y, per=per)
    study.predict(X[:4], per=[0] * 4)
    with pytest.warns(UserWarning, match="these columns: 0, 1, 2"):
        study.predict(X[:4], per=[1] * 4)


def test_an_input_past_float32_gives_probabilities_and_the_label_that_they_favour():
    study = train(LEARNER, X * [1, 1, 1e-9], Y > 0)
    rows = [[1.0, 0, 1e32], [1.0, 0, 0]]
    with pytest.warns(UserWarning, match="standard deviations"):
        probabilities, labels = study[0].predict_proba(rows), study[0].predict(rows)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert labels.tolist() == (probabilities[:, 1] > 0.5).tolist()


def test_no_label_comes_from_nan():
    model = EnsembleClassifier(QUICK, cv=2, random_state=0).fit(X * [1, 1, 1e-290], Y > 0)
    rows = [[1.0, 0, 0], [1.0, 0, 1e38]]
    with pytest.warns(UserWarning, match="standard deviations"):
        assert model.ensemble_.predict(rows)[1] is None
        with pytest.raises(ValueError, match="Row 1 of X .* no label"):
            model.predict(rows)


def check_coming_alive(before, folder, **arguments):
    early = X.copy()
    early[:, 1] = before
    mlps = vn.grid(hidden=16, lr=0.01, epochs=5, patience=None, inputs=[None, (1, 0)])
    study = train(mlps, early[:100], Y[:100], validation=None, **arguments)
    predicted, woken = study.predict(X), study.train_more(X, Y, epochs=0)
    np.testing.assert_allclose(woken[0].scaling.x_scale[1], X[:, 1].std())
    np.testing.assert_allclose(woken.predict(X), predicted, atol=1e-5)
    study.train_more(X, Y, epochs=40).save(folder / "more.npz")
    errors = vn.load(folder / "more.npz").predict(X) - Y
    assert np.sqrt((errors**2).mean(axis=1)).max() < 0.3
    np.testing.assert_array_equal(study.predict(X), predicted)


def test_a_column_that_comes_alive_is_learned_with_no_jump(engine, tmp_path):
    check_coming_alive(0, tmp_path, engine=engine)


@pytest.mark.parametrize("before", [1e9, np.nan])
def test_it_may_have_held_any_constant_or_none(before, tmp_path):
    check_coming_alive(before, tmp_path)


def test_pruned_members_predict_as_before_when_a_column_comes_alive():
    mlps = vn.grid(hidden=4, lr=[1e-5, 0.02], epochs=8, patience=None)
    study = train(mlps, X[:100] * [1, 0, 1], Y[:100], prune=vn.Halving(2, 2))
    assert study.table()["status"][0] == "pruned"
    more = study.train_more(X[100:], Y[100:], epochs=2)
    np.testing.assert_allclose(more.predict(X)[0], study.predict(X)[0], atol=1e-5)


def test_a_level_that_a_key_meets_later_is_learned():
    per, town = np.arange(300) % 2, np.where(np.arange(300) % 4 == 0, "Ulm", "Kiel")
    study = train(LEARNER, pd.DataFrame({"town": town}), Y, per=per)  # the key 1 has only Kiel
    later = pd.DataFrame({"town": ["Ulm", "Kiel"] * 50})
    more = study.train_more(later, [3.0, -3.0] * 50, per=[1] * 100, epochs=60)
    np.testing.assert_allclose(more.predict(later[:2], per=[1, 1])[0], [3, -3], atol=0.2)


def test_a_column_that_is_constant_in_each_call_is_learned_across_them():
    study = train(vn.MLP(hidden=(), lr=0.02, epochs=1), [[5.0]], [-1.0])
    for turn in range(1, 150):
        study = study.train_more([[5.0 + turn % 2]], [[-1.0, 3.0][turn % 2]], epochs=1)
    np.testing.assert_allclose(study[0].predict([[5], [6]]), [-1, 3], atol=0.1)


@pytest.mark.parametrize("loss", ["mse", "gaussian"])
def test_a_target_that_comes_alive_is_learned_with_no_jump(loss):
    mlp = vn.MLP(hidden=16, lr=0.01, epochs=10, patience=None, loss=loss)
    study = train(mlp, X[:60], np.full(60, 1e-6))
    assert (study.train_more(X, Y * 1e-6, epochs=0).predict(X) == 1e-6).all()
    assert r2_score(Y, study.train_more(X, Y * 1e-6, epochs=40).predict(X)[0] * 1e6) > 0.95


def test_a_target_that_was_empty_gets_a_scale_too():
    with pytest.warns(UserWarning, match="missing targets"):
        study = train(LEARNER, X, np.c_[Y, np.full(300, np.nan)])
    later = np.c_[Y, 5000 + 1000 * X[:, 0]]
    predicted = study.train_more(X, later, epochs=40).predict(X)[0]
    assert r2_score(later, predicted, multioutput="raw_values").min() > 0.95
