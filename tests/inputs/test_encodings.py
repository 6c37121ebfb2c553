"""Robust numbers, bins and target means: against scikit-learn, alone, and on odd columns."""

import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vmapnets as vn
from tests import encoded, oracle
from tests.encoded import every_encoding
from tests.support import assert_same_members, flat, train

FRAME, Y = encoded.table()
HELD, WEIGHT = np.arange(90) % 4 == 0, 1.0 + np.arange(90) % 3
MLPS = every_encoding(hidden=(7,), lr=0.02)
ENCODED = replace(MLPS[-1], hidden=())


def outputs_of(net, x):
    *hidden, (W, b) = net.params
    for weights, bias in hidden:
        x = oracle.ACTIVATIONS[net.mlp.activation](x @ weights + bias)
    return (x @ W + b) * net.scaling.y_scale + net.scaling.y_mean


@pytest.mark.always_quick
def test_training_agrees_with_scikit_learn_and_numpy(engine):
    mlps = [*MLPS, replace(MLPS[-1], inputs=["few", "shop"], bootstrap=True, dropout=0.2)]
    study = train(mlps, FRAME, Y, validation=HELD, sample_weight=WEIGHT, engine=engine)
    encoded.assert_matches(study, FRAME, Y, HELD, WEIGHT)


@pytest.mark.parametrize("classes", [2, 3])
def test_classes_have_a_mean_each_and_two_share_one(engine, classes):
    labels = pd.qcut(Y[:, 0], classes, labels=False)[:, None] * 1.0
    study = train(
        MLPS[3], FRAME, labels[:, 0], task="classification", validation=HELD, engine=engine
    )
    shares = labels if classes == 2 else 1.0 * (labels == np.arange(classes))
    encoded.assert_matches(study, FRAME, labels, HELD, loss="cross_entropy", targets=shares)


def test_a_wide_network_looks_up_many_levels_and_agrees(engine):
    frame, y = encoded.table(300, levels=120)
    mlps, held = every_encoding(hidden=(40,), optimizer="sgd", batch_size=None), y[:, 0] > 1
    study = train(mlps[::2], frame, y, validation=held, engine=engine)
    encoded.assert_matches(study, frame, y, held)


def test_small_networks_in_lanes_agree():
    mlps = [m for seed in range(8) for m in every_encoding(hidden=(2,), patience=None, seed=seed)]
    mlps = [replace(mlp, inputs=["shop", "few"]) for mlp in mlps[1::2]] * 4
    reasons = vn.plan(mlps, FRAME, Y, validation=HELD, device="cpu").table()["reason"]
    assert "each vector lane" in " ".join(reasons)
    encoded.assert_matches(train(mlps, FRAME, Y, validation=HELD)[:6], FRAME, Y, HELD)


def test_prediction_agrees_and_a_new_level_is_at_the_mean():
    study = train(MLPS, FRAME, Y, validation=HELD)
    new = FRAME.assign(shop=FRAME["shop"].mask(np.arange(90) == 0, "unheard of"))
    for net in study:
        rows = FRAME.assign(shop=new["shop"]) if net.mlp.categories == "target" else FRAME
        expected = outputs_of(net, encoded.inputs(net, rows, Y, ~HELD))[HELD]
        np.testing.assert_allclose(net.predict(rows[HELD]), expected, atol=1e-4)
    assert np.isfinite(study.predict(new)).all()


def test_calling_a_net_is_predicting():
    X = FRAME[["normal", "skewed", "few"]].to_numpy()
    for net in train(MLPS, X, Y):
        np.testing.assert_allclose(net(X), net.predict(X), atol=1e-4)
        np.testing.assert_allclose(net(X[3]), net.predict(X)[3], atol=1e-4)


@settings(max_examples=15)
@given(
    st.lists(
        st.builds(
            vn.MLP,
            hidden=st.lists(st.integers(1, 40), max_size=2),
            activation=st.just("tanh"),
            optimizer=st.just("sgd"),
            epochs=st.just(2),
            batch_size=st.sampled_from([7, 33, None]),
            bootstrap=st.booleans(),
            inputs=st.sampled_from([None, ["shop"], ["few", "kind", "gappy"]]),
            numbers=st.sampled_from(["standard", "robust", "bins"]),
            bins=st.integers(1, 40),
            categories=st.sampled_from(["one_hot", "target"]),
        ),
        min_size=2,
        max_size=6,
    )
)
def test_members_equal_themselves_alone(mlps):
    study = train(mlps, FRAME, Y, cv=2)
    for i, mlp in enumerate(mlps):
        assert_same_members(study[2 * i : 2 * i + 2], train(mlp, FRAME, Y, cv=2), 1e-4)


def test_a_key_and_a_target_are_encoded_as_they_would_be_alone(engine):
    frame, y = encoded.table(200, levels=12)
    per, mlps, where = np.arange(200) % 2, MLPS[3::2], {"validation": None, "engine": engine}
    study = train(mlps, frame, y, per=per, per_target=True, **where)
    chosen = study[np.flatnonzero(study.table().eval("key == 1 and target == 1"))]
    alone = train(mlps, frame[per == 1], y[per == 1, 1], **where)
    assert_same_members(chosen, alone, 1e-4)
    for one, other in zip(chosen, alone, strict=True):
        np.testing.assert_allclose(one.predict(frame), other.predict(frame), atol=1e-4)


def test_other_values_in_test_rows_change_no_weight(engine):
    folds = [(np.flatnonzero(~HELD), np.flatnonzero(HELD))]
    frame, y = FRAME.copy(), Y + 9 * HELD[:, None]
    frame.loc[HELD, ["normal", "skewed", "few"]] *= -3
    frame.loc[HELD, "shop"] = FRAME["shop"][HELD].to_numpy()[::-1]
    first, second = (
        train(MLPS, *rows, cv=folds, engine=engine) for rows in [(FRAME, Y), (frame, y)]
    )
    assert_same_members(first, second)


@pytest.mark.parametrize("bootstrap", [False, True])
def test_target_means_of_noise_teach_nothing(engine, bootstrap):
    frame = pd.DataFrame({"pair": [f"pair {i // 2}" for i in range(2000)]})
    noise = np.random.default_rng(0).normal(size=2000)
    mlp = vn.MLP(16, lr=0.03, epochs=3, batch_size=100, categories="target", bootstrap=bootstrap)
    study = train(mlp, frame, noise, validation=None, engine=engine)
    assert study.history["train_loss"][0, -1] == pytest.approx(1, abs=0.06)
    assert study.table()["train_rmse"][0] == pytest.approx(1, abs=0.03)


def test_a_row_that_is_out_of_bag_does_not_see_its_own_target():
    frame = pd.DataFrame({"level": [f"level {i % 15}" for i in range(60)]})
    y = np.arange(60.0) % 15
    mlps = vn.grid(hidden=(), epochs=0, categories="target", bootstrap=True, seed=range(9))
    plain = {"validation": None, "standardize": False}
    swapped = y.copy()
    swapped[0] = 2 * y[1:].mean() - y[0]  # which leaves the spread as it was
    before, after = (train(mlps, frame, v, **plain).predict_held_out(frame) for v in (y, swapped))
    assert np.isfinite(before[..., 0]).any() and not np.allclose(before, after, equal_nan=True)
    np.testing.assert_allclose(before[..., 0], after[..., 0], atol=1e-6)


ROW = np.arange(200)
SIGNAL = np.random.default_rng(0).normal(size=200)
ODD_COLUMNS = {
    "two-valued": 1e6 + (SIGNAL > 0),
    "mostly tied": np.where(ROW % 25 == 0, 1 + np.abs(SIGNAL), 0),
    "mostly missing": np.where(ROW % 25 == 0, SIGNAL, np.nan),
    "tiny": SIGNAL * 1e-25,
}


@pytest.mark.parametrize("name", ODD_COLUMNS)
def test_odd_columns_are_learnt_from(engine, name):
    column = ODD_COLUMNS[name]
    frame = pd.DataFrame({"odd": column, "constant": 7.0, "empty": np.nan})
    y = np.nan_to_num(column - np.nanmedian(column)) / np.nanmax(np.abs(column - np.nanmin(column)))
    mlps = every_encoding(hidden=(), lr=0.3, epochs=400, batch_size=None, schedule="cosine")[::2]
    study = train(mlps, frame, y, validation=None, engine=engine)
    found = study.predict(frame)
    assert (np.mean((found - y) ** 2, axis=1) < 0.1 * y.var()).all()
    np.testing.assert_array_equal(study.predict(frame.assign(constant=-3.0, empty=1.0)), found)


def test_tied_edges_make_no_bins():
    frame = pd.DataFrame(ODD_COLUMNS).assign(constant=1.0)
    names = train(ENCODED, frame, SIGNAL, validation=None)[0].input_names
    counts = pd.Series([name.split(" (")[0] for name in names if "(bin" in name]).value_counts()
    expected = {"two-valued": 1, "mostly tied": 2, "mostly missing": 5, "tiny": 5, "constant": 1}
    assert counts.to_dict() == expected


@pytest.mark.parametrize("numbers", ["robust", "bins"])
def test_a_wild_cell_is_bounded_and_warned_of(numbers):
    X = SIGNAL[:, None].copy()
    mlp = vn.MLP(16, lr=0.02, epochs=40, numbers=numbers)
    net = train(mlp, X, SIGNAL, validation=None)[0]
    with pytest.warns(UserWarning, match="standard deviations from the training rows"):
        assert np.abs(net.predict([[9999.0], [-1e30]])).max() < 6
    X[5] = 9999
    found = train(mlp, X, SIGNAL, validation=None)[0].predict(SIGNAL[:, None])
    assert np.sqrt(np.mean((found - SIGNAL) ** 2)) < 0.25


def test_a_memmap_is_not_copied_and_its_quantiles_come_from_a_sample(tmp_path):
    rows = 12 * 2**15  # twelve times as many as are sorted
    X = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (rows, 64))
    X[:] = np.random.default_rng(0).random((rows, 64), np.float32)
    X[:, 0] = np.arange(rows) % 12  # in step with a sample at even distances
    mlps = vn.grid(hidden=(), epochs=0, numbers=["robust", "bins"], bins=4)
    train(mlps, X[:9], X[:9, 1])
    tracemalloc.start()
    study = train(mlps, X, X[:, 1], validation=None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.7 * X.nbytes
    np.testing.assert_allclose(study[0].scaling.x_mean, [5.5, *[0.5] * 63], rtol=0.1)
    np.testing.assert_allclose(study[1].scaling.x_mean[4:8], [0, 0.25, 0.5, 0.75], atol=0.01)


def test_files_and_pickles_predict_and_train_on_the_same(tmp_path):
    study = train(MLPS, FRAME, Y, cv=2)
    for model in (study, study.ensemble(greedy=True), study[-1], study[[3, 10]]):
        model.save(tmp_path / "model.npz")
        for copy in (vn.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
            np.testing.assert_array_equal(copy.predict(FRAME), model.predict(FRAME))
    more = vn.load(tmp_path / "model.npz").train_more(FRAME, Y, epochs=1, progress=False)
    longer = train([replace(mlp, epochs=3) for mlp in MLPS], FRAME, Y, cv=2)
    assert_same_members(more, longer[[3, 10]], 1e-5)


def test_a_checkpoint_is_only_for_the_same_encodings(tmp_path):
    first = train(MLPS, FRAME, Y, checkpoint=tmp_path / "run.npz")
    assert_same_members(train(MLPS, FRAME, Y, checkpoint=tmp_path / "run.npz"), first)
    with pytest.raises(ValueError, match="checkpoint"):
        train([replace(m, bins=6) for m in MLPS], FRAME, Y, checkpoint=tmp_path / "run.npz")


def test_other_rows_keep_the_quantiles_and_renew_the_means():
    study = train(ENCODED, FRAME, Y, validation=None)
    moved = FRAME.assign(normal=FRAME["normal"] + 1)
    more = study.train_more(moved, 2 * Y.mean(axis=0) - Y, epochs=1, progress=False)
    np.testing.assert_array_equal(more[0].scaling.x_mean, study[0].scaling.x_mean)
    np.testing.assert_allclose(
        more[0].scaling.level_means[..., -1], -study[0].scaling.level_means[..., -1], atol=1e-6
    )
    with pytest.warns(UserWarning, match="Target means are taken anew"):
        study.train_more(FRAME[:20], Y[:20], epochs=1, progress=False)


def shops(codes):
    return pd.DataFrame({"shop": [f"shop {code}" for code in codes]})


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_renewed_means_keep_their_units(task, tmp_path):
    codes = np.arange(200) % 20
    y = codes + 1e6 if task == "regression" else np.digitize(codes, [12, 16])
    train(ENCODED, shops(codes), y, task=task, validation=None).save(tmp_path / "study.npz")
    study, later = vn.load(tmp_path / "study.npz"), codes >= 10
    more = study.train_more(shops(codes[later]), y[later], epochs=0, progress=False)
    before, after = (each[0].scaling.level_means[..., -1] for each in (study, more))
    np.testing.assert_allclose(after, before, atol=1e-6)


def test_levels_that_come_later_do_not_speak_for_unseen_ones():
    codes = np.r_[np.arange(120) % 12, [50] * 40]
    study = train(ENCODED, shops(codes[:120]), 1.0 * codes[:120], validation=None)
    with pytest.warns(UserWarning, match="no inputs for, in the columns 'shop'"):
        more = study.train_more(shops(codes), 1.0 * codes, epochs=0, progress=False)
    assert not more[0].scaling.level_means[0, -1].any()


def test_refit_fits_the_encodings_to_all_rows():
    study = train(ENCODED, FRAME, Y, cv=3)
    (net,) = study.refit(FRAME, Y).nets
    np.testing.assert_allclose(flat(net), flat(train(ENCODED, FRAME, Y, validation=None)[0]))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"numbers": "robustly"}, "robust"),
        ({"categories": "onehot"}, "one_hot"),
        ({"bins": 0}, "bins"),
        ({"bins": 10**9}, "bins"),
    ],
)
def test_bad_settings_are_named(setting, message):
    with pytest.raises(ValueError, match=message):
        vn.MLP(**setting)
