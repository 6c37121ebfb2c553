"""What a Study, a Net and an Ensemble show of a finished run."""

import pickle
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import vmapnets as vn
from tests.support import classification, flat, regression, run_python, train

X, y = regression()
MLPS = vn.grid(hidden=(8,), lr=[1e-5, 3e-2, 3e-3], epochs=12, seed=range(3))
SMALL = vn.MLP(hidden=8, epochs=3)
WILD = {"hidden": (8,), "optimizer": "sgd", "lr": 1e20, "epochs": 12}


@pytest.fixture(scope="module")
def study():
    return train(MLPS, X, y)


def test_the_table_has_a_row_for_each_member_in_order(study):
    table = study.table()
    assert list(table) == [
        *("lr", "seed", "mlp", "config", "epochs_run", "best_epoch", "engine", "device"),
        *(field.name for field in fields(vn.MLP) if field.name not in ("lr", "seed")),
        *("train_loss", "val_loss", "val_r2", "status", "val_rmse"),
    ]
    assert table["mlp"].tolist() == list(range(9))
    assert table["config"].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    for field in fields(vn.MLP):
        assert table[field.name].tolist() == [getattr(mlp, field.name) for mlp in MLPS]
    assert set(table["status"]) == {"finished"}
    assert [net.mlp for net in study] == MLPS


def test_changing_what_a_study_returns_changes_nothing(study):
    table, predicted = study.table(), study.predict(X)
    changed = study.table()
    changed.loc[:, "val_rmse"] = 0.0
    net = study[0]
    net.params[0][0][:] = 0
    net.scaling.x_mean[:] = 0
    net.scaling.y_mean[:] = 0
    pd.testing.assert_frame_equal(study.table(), table)
    assert_array_equal(study.predict(X), predicted)
    assert_allclose(net.predict(X), predicted[0], rtol=1e-5)


def test_the_summary_is_the_table_grouped_by_configuration(study):
    grouped = study.table().groupby("config")["val_rmse"].agg(["mean", "std"]).sort_values("mean")
    summary = study.summary()
    assert summary["config"].tolist() == grouped.index.tolist() == [1, 2, 0]
    assert_allclose(summary[["val_rmse", "val_rmse_std"]], grouped)
    assert summary[["members", "failures"]].to_numpy().tolist() == [[3, 0]] * 3
    assert "seed" not in summary


@pytest.mark.parametrize(("by", "sign"), [("val_r2", -1), ("train_loss", 1), ("lr", 1)])
def test_by_puts_the_better_end_of_a_column_first(study, by, sign):
    summary = study.summary(by=by)
    assert (sign * summary[by]).is_monotonic_increasing
    assert {net.mlp.lr for net in study.best(by=by).nets} == {summary["lr"][0]}


def test_by_must_be_a_column(study):
    with pytest.raises(ValueError, match="val_rmse"):
        study.summary(by="val_rsme")


def test_ranking_on_training_rows_warns():
    study = train(MLPS, X, y, validation=None)
    with pytest.warns(UserWarning, match="training rows"):
        assert study.summary()["train_rmse"].is_monotonic_increasing
    with pytest.raises(ValueError, match="needs validation rows"):
        study.summary(by="val_loss")


def test_history_ends_with_each_member_and_holds_its_kept_epoch():
    mlps = vn.grid(hidden=(8,), lr=0.3, epochs=[4, 60], patience=[2, None])
    study = train(mlps, X, y)
    table = study.table()
    assert table["status"][2] == "early_stopped"
    assert table["epochs_run"][2] == table["best_epoch"][2] + 2
    assert table["best_epoch"][2] == np.nanargmin(study.history["val_loss"][2]) + 1
    assert table["best_epoch"][[1, 3]].tolist() == [4, 60]
    for name in ("train_loss", "val_loss"):
        curves = study.history[name]
        assert_array_equal(np.isnan(curves), np.arange(60) >= table[["epochs_run"]].to_numpy())
        assert_allclose(curves[np.arange(4), table["best_epoch"] - 1], table[name])


@pytest.mark.parametrize(
    "index",
    [slice(2, 7, 2), [7, 0, 3], [-1], np.arange(9) % 2 == 0, pd.Series(np.arange(9) > 5)],
    ids=["slice", "list", "negative", "mask", "series"],
)
def test_a_smaller_study_has_the_same_members(study, index):
    chosen, smaller = np.arange(9)[index], study[index]
    pd.testing.assert_frame_equal(
        smaller.table(), study.table().iloc[chosen].reset_index(drop=True)
    )
    assert_allclose(smaller.predict(X), study.predict(X)[chosen], rtol=1e-5)
    assert_array_equal(smaller.history["val_loss"], study.history["val_loss"][chosen])
    assert_array_equal(flat(smaller[-1]), flat(study[chosen[-1]]))
    assert set(smaller.summary()["config"]) == set(chosen // 3)


def test_a_study_of_no_members(study):
    empty = study[study.table()["lr"] > 1]
    assert len(empty) == len(study[[]]) == len(empty.table()) == len(empty.summary()) == 0
    assert empty.predict(X).shape == (0, 120)
    with pytest.raises(ValueError, match="No member"):
        empty.best()


def test_bad_indexes(study):
    with pytest.raises(IndexError, match="9 members"):
        study[9]
    with pytest.raises(IndexError):
        study[[True, False]]
    for index in ("lr", 1.5, True):
        with pytest.raises(TypeError, match="a position, a slice"):
            study[index]


@pytest.mark.parametrize("targets", [None, 1, 3])
@pytest.mark.parametrize("loss", ["mse", "gaussian"])
def test_predictions_are_shaped_as_y_was(targets, loss):
    X, y = regression(targets=targets)
    study = train(vn.grid(hidden=8, loss=loss, epochs=2, seed=[0, 1]), X, y, cv=3)
    assert study.predict(X).shape == (6, *y.shape)
    assert study.predict_held_out(X).shape == (1, *y.shape)
    assert study.predict(X[:1]).shape == (6, 1, *y.shape[1:])
    for model in (study[0], study.best()):
        assert model.predict(X).shape == model.predict_dist(X).std.shape == y.shape
        assert model.classes is None
    with pytest.raises(ValueError, match="Use predict"):
        study.predict_proba(X)


def test_labels_are_the_likeliest_classes():
    X, y = classification()
    study = train(MLPS[3:5], X, y)
    for model, shape in ((study, (2, 120, 3)), (study[0], (120, 3)), (study.best(), (120, 3))):
        probabilities = model.predict_proba(X)
        assert probabilities.shape == shape
        assert model.classes.tolist() == sorted(set(y))
        assert_allclose(probabilities.sum(axis=-1), 1)
        assert_array_equal(model.predict(X), model.classes[probabilities.argmax(axis=-1)])


BY_HAND = {
    "relu": lambda z: np.where(z > 0, z, 0),
    "leaky_relu": lambda z: np.where(z > 0, z, z / 100),
    "tanh": np.tanh,
    "sigmoid": lambda z: 1 / (1 + np.exp(-z)),
    "gelu": lambda z: z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))),
    "silu": lambda z: z / (1 + np.exp(-z)),
}


def test_params_and_scaling_are_all_that_a_prediction_needs():
    mlps = vn.grid(hidden=[(), (5, 3)], activation=list(BY_HAND), dropout=0.2, epochs=3)
    study = train(mlps, X, y, validation=None)
    for net, predicted in zip(study, study.predict(X), strict=True):
        assert [W.shape for W, _ in net.params] in ([(4, 1)], [(4, 5), (5, 3), (3, 1)])
        assert_allclose([net.scaling.x_mean, net.scaling.x_scale], [X.mean(0), X.std(0)])
        values = (X - X.mean(axis=0)) / X.std(axis=0)
        for layer, (W, b) in enumerate(net.params):
            values = (BY_HAND[net.mlp.activation](values) if layer else values) @ W + b
        for found in (predicted, net.predict(X), net(X)):
            assert_allclose(found, values[:, 0] * y.std() + y.mean(), atol=1e-4)


def test_prediction_in_blocks_leaves_out_no_row_or_member():
    study = train(vn.grid(hidden=600, epochs=0, seed=range(3)), X, y)
    many = regression(rows=700, seed=1)[0]
    assert_allclose(study.predict(many), [net(many) for net in study], atol=1e-4)


HOLES = np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.nan, X)
Y = regression(targets=2)[1]
ENCODINGS = {
    "plain": (X, y, {}, {}),
    "unscaled": (X, y, {}, {"standardize": False}),
    "one column": (X[:, :1], y, {}, {}),
    "shifted X": (X + 1e9, y, {}, {}),
    "shifted y": (X, y + 1e9, {}, {}),
    "constant": (X * [1, 0, 1, 1e-9] + [0, 0.1, 0, 0], y, {}, {}),
    "missing": (HOLES, y, {}, {}),
    "integers": (X.astype(int), y, {}, {}),
    "frame": (pd.DataFrame(X, columns=list("abcd")), y, {}, {}),
    "some inputs": (X, y, {"inputs": (3, 1)}, {}),
    "reordered inputs": (X, y, {"inputs": (3, 2, 1, 0)}, {}),
    "linear": (X, y, {"hidden": ()}, {}),
    "targets": (X, Y, {}, {}),
    "gaussian": (X, Y, {"loss": "gaussian"}, {}),
    "per target": (X, Y, {}, {"per_target": True}),
    "per key": (X, y, {}, {"per": np.arange(120) % 2}),
    "classes": (*classification(), {}, {}),
    "multi-label": (X, Y > 5, {}, {}),
    "label per target": (X, Y > 5, {}, {"per_target": True}),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_calling_a_net_is_predicting(name):
    X, y, settings, arguments = ENCODINGS[name]
    net = train(vn.MLP(**{"hidden": 8, "epochs": 3} | settings), X, y, **arguments)[-1]
    expected = net.predict(X) if net.classes is None else net.predict_proba(X)
    rows = np.array(X)
    for x, wanted in ((rows, expected), (rows[7], expected[7]), (rows[7].tolist(), expected[7])):
        assert np.shape(net(x)) == wanted.shape
        assert_allclose(net(x), wanted, rtol=0, atol=1e-4)
    assert_array_equal(rows, X)


def test_inputs_are_as_if_the_other_columns_were_not_there():
    frame = pd.DataFrame(X, columns=list("abcd"))
    mlps = vn.grid(hidden=8, epochs=3, inputs=[("d", "b"), (0,), None])
    for net, names in zip(train(mlps, frame, y), (["d", "b"], ["a"], list("abcd")), strict=True):
        alone = train(SMALL, frame[names], y)[0]
        assert net.input_names == names
        assert_allclose(flat(net), flat(alone), atol=1e-5)
        assert_allclose(net.predict(frame), alone.predict(frame[names]), atol=1e-4)


def test_best_holds_the_seeds_of_the_first_configuration(study):
    best = study.best()
    assert [net.mlp for net in best.nets] == MLPS[3:6]
    assert_allclose(best.weights, 1 / 3)
    assert len(best.input_names) == 4
    assert_allclose(best.predict(X), study.predict(X)[3:6].mean(axis=0), rtol=1e-6)


def test_pickles_predict_the_same(study):
    net = study[0]
    net(X)
    for model in (study, net, study.best()):
        assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(study)).table(), study.table())


def test_a_net_carries_nothing_of_its_neighbours():
    few, many = (train(vn.grid(hidden=8, epochs=1, seed=range(n)), X, y) for n in (2, 300))
    assert len(pickle.dumps(many[0])) == len(pickle.dumps(few[0]))


def test_a_pickled_ensemble_predicts_without_jax(study, tmp_path):
    (tmp_path / "best").write_bytes(pickle.dumps((study.best(), X)))
    code = (
        "import pickle, sys; best, X = pickle.load(open(sys.argv[1], 'rb')); "
        "print(best.predict(X)[0]); assert not {'jax', 'numba'} & set(sys.modules)"
    )
    assert_allclose(float(run_python(code, tmp_path / "best").stdout), study.best().predict(X)[0])


def test_keep_changes_what_is_held_and_no_result(engine):
    full, weights, scores = (
        train(MLPS[2:6], X, y, keep=keep, engine=engine) for keep in ("all", "weights", "scores")
    )
    for lean in (weights, scores):
        pd.testing.assert_frame_equal(
            lean.table().drop(columns="device"), full.table().drop(columns="device")
        )
        assert_array_equal(lean.history["val_loss"], full.history["val_loss"])
    assert_array_equal(weights.predict(X), full.predict(X))
    sizes = [len(pickle.dumps(study)) for study in (scores, weights, full)]
    assert sizes[0] < sizes[1] < sizes[2]
    for needs_weights in (
        scores.best,
        scores.ensemble,
        lambda: scores[0],
        lambda: scores.predict(X),
    ):
        with pytest.raises(ValueError, match="keep='scores'"):
            needs_weights()


@pytest.mark.slow
@pytest.mark.linux
def test_a_map_of_512_by_512_networks_needs_under_2_gb():
    code = """
import numpy as np
import vmapnets as vn
from tests.support import regression, train
mlps = vn.grid(
    hidden=(16,), lr=np.geomspace(1e-4, 1, 512), weight_decay=np.geomspace(1e-4, 1, 512), epochs=2
)
table = train(mlps, *regression(rows=20), keep="scores").table()
assert len(table) == 512**2 and table["val_rmse"].notna().all()
# getrusage would give the peak of the process that started this one, if that is higher.
print(1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
"""
    assert int(run_python(code).stdout) < 2e9


def test_a_diverged_member_ranks_last_and_joins_no_ensemble(engine):
    calm = vn.grid(hidden=(8,), optimizer="sgd", lr=[1e-4, 0.05, 1e-3], epochs=12)
    with pytest.warns(UserWarning, match="1 of 4 members diverged") as caught:
        study = train([WILD, *calm], X, y, engine=engine)
    assert len(caught) == 1
    table, summary = study.table(), study.summary()
    assert table["status"].tolist() == ["diverged", "finished", "finished", "finished"]
    assert table.loc[0, ["train_loss", "val_loss", "val_rmse"]].isna().all()
    assert summary["failures"].tolist() == [0, 0, 0, 1]
    assert study.summary(by="epochs_run")["config"].iloc[-1] == 0
    for predicted in (study.predict(X)[0], study[0].predict(X), study[0](X), flat(study[0])):
        assert np.isnan(predicted).all()
    assert_allclose(study.predict(X)[1:], train(calm, X, y).predict(X), atol=1e-3)
    for ensemble in (study.ensemble(), study.ensemble(top=4), study.ensemble(greedy=True)):
        assert {net.mlp for net in ensemble.nets} <= set(calm)


def test_a_diverged_classifier_predicts_none():
    X, y = classification()
    with pytest.warns(UserWarning, match="diverged"):
        study = train([WILD, SMALL], X, y)
    assert set(study.predict(X)[0]) == set(study[0].predict(X)) == {None}
    assert set(study.predict(X)[1]) <= set(y)
    assert np.isnan(study.predict_proba(X)[0]).all()


def test_when_all_diverge_the_study_is_returned_and_best_says_what_to_try():
    with pytest.warns(UserWarning, match="2 of 2 members diverged"):
        study = train(vn.grid(**WILD, seed=[0, 1]), X, y)
    assert study.summary()["failures"].tolist() == [2]
    for choose in (study.best, study.ensemble, lambda: study.refit(X, y)):
        with pytest.raises(ValueError, match="lower lr"):
            choose()


def test_a_mask_from_a_sorted_table_picks_its_own_members():
    study = train(vn.grid(hidden=4, lr=[0.001, 0.03, 0.002], epochs=2), *regression())
    table = study.table().sort_values("lr", ascending=False)
    assert study[table["lr"] > 0.02].table()["lr"].tolist() == [0.03]
    for mask in (study.summary()["lr"] > 0.02, [True, False]):
        with pytest.raises(IndexError, match="a value for each of the 3 members"):
            study[mask]
