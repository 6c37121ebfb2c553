"""Continued training, from the last weights and optimizer state."""

import pickle

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import vmapnets as vn
from tests.support import assert_same_members, classification, flat, regression, train

X, Y = regression(90, 3)
NEW_X, NEW_Y = (part[90:] for part in regression(150, 3))
KEYS = np.array(["a", "b", "c"])[np.arange(90) % 3]


def mlps(epochs, **fields):
    shared = {"hidden": 6, "activation": "tanh", "batch_size": 16, "dropout": 0.1, "lr": 0.01}
    return vn.grid(epochs=epochs, seed=[0, 1], **shared | fields)


def reloaded(study, folder):
    study.save(folder / "study.npz")
    return vn.load(folder / "study.npz")


def assert_same_scores(a, b):
    pd.testing.assert_frame_equal(*(s.table().drop(columns="epochs") for s in (a, b)))


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"validation": None},
        {"validation": (NEW_X, NEW_Y)},
        {"cv": 3},
        {"per": KEYS, "cv": 2},
        {"sample_weight": np.arange(90.0) % 4},
    ],
    ids=lambda given: " ".join(given) or "plain",
)
def test_ten_epochs_and_ten_more_equal_twenty(given, tmp_path):
    fields = {"optimizer": ["adamw", "sgd"], "momentum": 0.9, "bootstrap": [False, True]}
    again = {name: given[name] for name in ("per", "sample_weight") if name in given}
    ten, twenty = (train(mlps(epochs, **fields), X, Y, **given) for epochs in (10, 20))
    for start in (ten, reloaded(ten, tmp_path), pickle.loads(pickle.dumps(ten))):
        more = start.train_more(X, Y, epochs=10, progress=False, **again)
        assert_same_members(more, twenty)
        assert_same_scores(more, twenty)
    assert_same_members(ten, train(mlps(10, **fields), X, Y, **given))


def test_the_count_towards_patience_carries_over():
    fields = {"lr": [0.03, 0.1, 0.3], "patience": [2, 4]}
    whole = train(mlps(20, **fields), X, Y)
    assert "early_stopped" in set(whole.table()["status"])
    for first in range(8):
        more = train(mlps(first, **fields), X, Y).train_more(X, Y, epochs=20 - first)
        assert_same_members(more, whole)


def test_it_goes_on_across_a_change_of_engine(tmp_path):
    twenty = train(mlps(20), X, Y)
    stacked = reloaded(train(mlps(10), X, Y, engine="stacked"), tmp_path)
    onto_fused = stacked.train_more(X, Y, epochs=10, device="cpu", progress=False)
    fused = reloaded(train(mlps(10), X, Y), tmp_path)
    onto_stacked = fused.train_more(X, Y, epochs=10, device=jax.devices("cpu")[0], progress=False)
    for more, engine in ((onto_fused, "fused"), (onto_stacked, "stacked")):
        assert set(more.table()["engine"]) == {engine}
        assert_same_members(more, twenty, 1e-4)


def test_a_users_optimizer_keeps_its_state(tmp_path):
    ten, twenty = (train(mlps(n, optimizer=optax.nadam), X, Y) for n in (10, 20))
    assert_same_members(ten.train_more(X, Y, epochs=10), twenty, 1e-6)
    with pytest.raises(ValueError, match="optimizer .* was saved by name"):
        reloaded(ten, tmp_path).train_more(X, Y, epochs=1)


@pytest.mark.parametrize("schedule", ["constant", "cosine"])
def test_new_data_is_descended_from_the_last_weights_with_the_old_scaling(schedule):
    mlp = vn.MLP(hidden=(), optimizer="sgd", lr=0.1, batch_size=None, epochs=3, schedule=schedule)
    first = train(mlp, X, Y, validation=None)
    ((W, b),), scaling = first[0].params, first[0].scaling
    x = (NEW_X + 1 - scaling.x_mean) / scaling.x_scale
    y = (NEW_Y[:, None] - scaling.y_mean) / scaling.y_scale
    for step in range(4):
        rate = 0.1 * ((1 + np.cos(np.pi * step / 4)) / 2 if schedule == "cosine" else 1)
        slope = 2 * (x @ W + b - y) / len(x)
        W, b = W - rate * x.T @ slope, b - rate * slope.sum(axis=0)
    more = first.train_more(NEW_X + 1, NEW_Y, epochs=4)
    np.testing.assert_allclose(flat(more[0]), np.r_[W.ravel(), b], atol=1e-5)
    np.testing.assert_array_equal(more[0].scaling.x_mean, scaling.x_mean)


def test_new_data_resets_patience_and_validates_only_when_asked(tmp_path):
    first = train(mlps(200, lr=0.3, patience=1), X, Y)
    epochs = first.table()["epochs_run"]
    assert set(first.table()["status"]) == {"early_stopped"}
    with pytest.warns(UserWarning, match="No member trains on"):
        assert_same_members(first.train_more(X, Y, epochs=5), first)

    plain = first.train_more(NEW_X, NEW_Y, epochs=5)
    table = plain.table()
    assert table["epochs_run"].tolist() == table["best_epoch"].tolist() == (epochs + 5).tolist()
    assert table.filter(like="val_").isna().all(axis=None)

    with (
        pytest.warns(UserWarning, match="validation rows were trained on before"),
        pytest.warns(UserWarning, match="ended worse"),
    ):
        judged = reloaded(plain, tmp_path).train_more(
            NEW_X, NEW_Y, epochs=1, validation=(X, Y), progress=False
        )
    rmse = np.sqrt(((judged.predict(X) - Y) ** 2).mean(axis=1))
    np.testing.assert_allclose(judged.table()["val_rmse"], rmse, rtol=1e-4)
    for losses, count in zip(reloaded(judged, tmp_path).history["val_loss"], epochs, strict=True):
        assert np.flatnonzero(np.isfinite(losses)).tolist() == [*range(count), count + 5]


def test_each_key_goes_on_as_it_would_alone_and_absent_keys_wait():
    first, keys = train(mlps(3), X, Y, per=KEYS), np.array(["c", "a", "a"] * 20)
    more, key = first.train_more(NEW_X, NEW_Y, epochs=4, per=keys), first.table()["key"]
    assert_same_members(more[key == "b"], first[key == "b"])
    for name in "ac":
        alone = train(mlps(3), X[name == KEYS], Y[name == KEYS])
        alone = alone.train_more(NEW_X[keys == name], NEW_Y[keys == name], epochs=4)
        assert_same_members(more[key == name], alone, 1e-5)


def test_many_small_lessons_add_up():
    rng, study = np.random.default_rng(0), train(mlps(0), X, Y, validation=None)
    for _ in range(60):
        rows = rng.integers(90, size=rng.integers(1, 60))
        study = study.train_more(X[rows], Y[rows], epochs=2)
    assert study.table()["epochs_run"].tolist() == [120, 120]
    assert np.mean((study[0](X) - Y) ** 2) < 0.3 * Y.var()


def test_new_rows_may_lack_classes_and_reorder_columns():
    x, labels = classification(90, 3)
    frame = pd.DataFrame(x, columns=list("abc")).assign(kind=KEYS)
    first, some = train(mlps(3), frame, labels), labels == labels[0]
    more = first.train_more(frame[some], labels[some], epochs=20)
    assert more.classes.tolist() == first.classes.tolist()
    assert (more.predict(frame[some]) == labels[0]).all()
    assert_same_members(first.train_more(frame[some].iloc[:, ::-1], labels[some], epochs=20), more)
    with pytest.raises(ValueError, match="classes that the training targets lack: 'other'"):
        first.train_more(frame[:1], ["other"], epochs=1)


def test_diverged_and_pruned_members_stay_ended():
    with pytest.warns(UserWarning, match="diverged"):
        rates = mlps(4, optimizer="sgd", lr=[1e-6, 0.05, 1e30])
        first = train(rates, X, Y, prune=vn.Halving(2, 3))
    status = first.table()["status"]
    assert set(status) == {"finished", "pruned", "diverged"}
    for data in ((X, Y), (NEW_X, NEW_Y)):
        more = first.train_more(*data, epochs=3)
        assert_same_members(more[status != "finished"], first[status != "finished"])
        assert more[status == "finished"].table()["epochs_run"].tolist() == [7, 7]


@pytest.mark.parametrize(
    ("first", "then", "message"),
    [
        ({"keep": "weights"}, {}, "keep='weights' dropped"),
        ({"keep": "scores"}, {}, "keep='scores' dropped"),
        ({"cv": 2}, {"X": NEW_X, "y": NEW_Y}, "After cv"),
        ({"cv": 2}, {"validation": 0.5}, "After cv"),
        ({"per": KEYS}, {}, "pass per"),
        ({"per": KEYS}, {"per": ["z"] * 90}, "unknown keys: 'z'"),
        ({}, {"per": KEYS}, "not trained with per"),
        ({}, {"X": X[:, :2]}, "3 columns"),
        ({}, {"y": Y[:5]}, "same number of rows"),
        ({}, {"X": X[:0], "y": Y[:0]}, "at least one"),
        ({}, {"X": X + np.inf}, "must be finite"),
        ({}, {"epochs": -1}, "epochs"),
        ({}, {"device": "cpus"}, "device"),
    ],
)
def test_what_cannot_be_trained_on_is_a_clear_error(first, then, message):
    study = train(mlps(1), X, Y, **first)
    with pytest.raises(ValueError, match=message):
        study.train_more(**{"X": X, "y": Y, "epochs": 1} | then)


def test_a_study_of_no_members_is_a_clear_error():
    with pytest.raises(ValueError, match="at least one member"):
        train(mlps(1), X, Y)[:0].train_more(NEW_X, NEW_Y, epochs=1)


def test_an_optimizer_without_state_trains_on():
    import optax

    x, y = regression(40)
    mlps = vn.grid(hidden=(), optimizer=[optax.sgd, "sgd"], epochs=2)
    more = train(mlps, x, y).train_more(x, y, epochs=2)
    assert_same_members(more[:1], more[1:], 1e-5)


def test_a_warm_up_of_less_than_a_step_is_none(engine):
    X, y = regression(40)
    mlps = vn.grid(hidden=4, batch_size=None, epochs=1, warmup=[0, 0.5])
    study = train(mlps, X, y, validation=None, engine=engine).train_more(X, y, epochs=1)
    np.testing.assert_allclose(*study.predict(X), rtol=1e-6)
