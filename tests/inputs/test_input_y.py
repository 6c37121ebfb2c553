"""What each kind of y and of sample weights gets."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vmapnets as vn
from tests.support import assert_same_members, flat, regression, train

X, Y = regression(48, 3, targets=2)
SIGN = X[:, 0] > 1
CODES = np.arange(48) % 3
APART = np.eye(3)[CODES]  # inputs from which CODES can be read off
SMALL = vn.MLP(hidden=4, epochs=2, batch_size=16)
LEARNER = vn.MLP(hidden=(), epochs=30, lr=0.1, batch_size=16, patience=None)


@pytest.mark.parametrize(
    ("y", "task", "classes"),
    [
        (Y[:, 0], "regression", None),
        (SIGN.astype(float), "regression", None),
        (pd.DataFrame({"a": Y[:, 0], "b": CODES}), "regression", None),
        (SIGN, "classification", [False, True]),
        (SIGN.tolist(), "classification", [False, True]),
        (np.where(SIGN, 7, -1), "classification", [-1, 7]),
        (pd.Series(SIGN, dtype="Int8"), "classification", [0, 1]),
        (np.array(["c", "a", "b"])[CODES], "classification", ["a", "b", "c"]),
        (CODES.astype(str), "classification", ["0", "1", "2"]),
        (pd.Categorical(CODES, [2, 1, 0, 5]), "classification", [0, 1, 2]),
        (pl.Series(["c", "a", "b"] * 16, dtype=pl.Categorical), "classification", ["a", "b", "c"]),
        (X > 1, "multilabel", [0, 1, 2]),
        (np.column_stack([SIGN, CODES * 0]), "multilabel", [0, 1]),
        (pd.DataFrame({"a": SIGN, "b": np.where(CODES, "y", "n")}), "multilabel", ["a", "b"]),
    ],
)
def test_the_task_follows_from_y(y, task, classes):
    study = train(SMALL, X, y)
    assert study.task == task
    assert task in repr(study)
    assert (study.classes if classes is None else study.classes.tolist()) == classes


@pytest.mark.parametrize(
    ("loss", "y", "task"),
    [
        ("mae", CODES, "regression"),
        ("mse", SIGN, "regression"),
        ("cross_entropy", CODES, "classification"),
        ("cross_entropy", CODES / 2, "classification"),
        ("binary_cross_entropy", (X > 1).astype(float), "multilabel"),
    ],
)
def test_a_named_loss_settles_the_task(loss, y, task):
    mlps = vn.grid(hidden=4, epochs=2, loss=["auto", loss])
    assert train(mlps, X, y).task == task
    assert_same_members(train(mlps, X, y), train(mlps, X, y, task=task))


@pytest.mark.parametrize(
    ("y", "arguments", "message"),
    [
        (CODES, {}, "labels or counts.*task='classification' or task='regression'"),
        (np.column_stack([SIGN, CODES]), {}, "Column 1 of y holds integers"),
        (np.array(["1,5", "2,5", "3,5"])[CODES], {}, "looks like numbers, such as '1,5'"),
        (np.array(["1.5", "2.5", "?"])[CODES], {}, r"looks like numbers, such as '\?'"),
        (np.arange(48).astype(str), {}, "looks like numbers"),
        (pd.date_range("2024", periods=48), {}, "dates or times"),
        (pd.date_range("2024", periods=48).astype(str), {}, "looks like dates"),
        (np.where(SIGN, "a", "b"), {"task": "regression"}, "numeric for regression; got '[ab]'"),
        (Y[:, 0], {"task": "classification"}, "must hold labels .* 48 different numbers"),
        (APART, {"task": "classification"}, "rather than their one-hot form"),
        (["a"] * 48, {}, "two classes or more"),
        (np.array(["a", "b", "c"])[CODES], {"per_target": True}, "at most two classes"),
        (np.column_stack([CODES, CODES]), {"task": "multilabel"}, "has 3 classes"),
        (np.where(np.arange(48) == 5, np.inf, Y[:, 0]), {}, "y has inf in row 5"),
        (np.array([0, 1, np.inf])[CODES], {"task": "classification"}, "y has inf in row 2"),
        (np.full(48, np.nan), {}, "No training row has both a target"),
        (CODES[:0], {}, r"at least one row; got shape \(0,\)"),
        (Y[:, :, None], {}, r"got \(48, 2, 1\)"),
        ("price", {}, "Pass the column itself"),
        (None, {}, "a target for each row"),
    ],
)
def test_an_unclear_or_unusable_y_is_refused(y, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train(SMALL, X, y, **arguments)


def test_losses_must_agree_with_each_other_and_with_the_task():
    with pytest.raises(ValueError, match="one task; got 'mse', 'cross_entropy'"):
        train(vn.grid(loss=["mse", "cross_entropy"]), X, SIGN)
    with pytest.raises(ValueError, match="loss='mse' is for task='regression'"):
        train(vn.MLP(loss="mse"), X, SIGN, task="classification")


@pytest.mark.parametrize("y", [Y[:, 0], np.where(SIGN, "a", "b")], ids=["values", "labels"])
def test_a_column_and_a_vector_give_the_same_fit(y):
    vector, column = train(SMALL, X, y), train(SMALL, X, y[:, None])
    assert_same_members(vector, column)
    assert vector.predict(X).shape == (1, 48)
    np.testing.assert_array_equal(column.predict(X), vector.predict(X)[..., None], strict=True)


def test_targets_in_any_container_give_the_same_fit(tmp_path):
    y = np.round(Y * 4)
    np.save(tmp_path / "y.npy", np.asfortranarray(y, "i2"))
    for forms, plain in [
        ((y.tolist(), pd.DataFrame(y), pl.DataFrame(y, orient="row"), jnp.asarray(y)), y),
        ((np.load(tmp_path / "y.npy", mmap_mode="r"), pd.DataFrame(y).astype("Int64")), y),
        ((pd.Series(y[:, 1]), pd.Index(y[:, 1]), pl.Series(y[:, 1]), tuple(y[:, 1])), y[:, 1]),
        ((y[::-1].copy()[::-1, 1], pd.array(y[:, 1], "Float32")), y[:, 1].copy()),
    ]:
        expected = train(SMALL, X, plain)
        for form in forms:
            assert_same_members(train(SMALL, X, form, task="regression"), expected, 1e-6)


@pytest.mark.always_quick
def test_engines_read_offset_tiny_missing_and_weighted_targets_as_numpy_does(engine):
    plain = Y.copy()
    plain[::5, 0] = plain[::3, 1] = np.nan
    scale, offset = np.array([1, 1e-9]), np.array([1e9, 0])
    weight = np.arange(48) % 4 * 1e-60
    fields = {"hidden": (), "optimizer": "sgd", "lr": 0.1, "batch_size": None, "patience": None}
    held = np.arange(48) >= 40
    with pytest.warns(UserWarning, match="26 missing targets") as caught:
        study = train(
            vn.MLP(epochs=5, **fields),
            X,
            plain * scale + offset,
            validation=held,
            sample_weight=weight,
            engine=engine,
        )
    assert len(caught) == 1

    own = np.flatnonzero(weight[:40])
    mean, spread = np.nanmean(plain[own], axis=0), np.nanstd(plain[own], axis=0)
    x, y = (X - X[own].mean(axis=0)) / X[own].std(axis=0), np.nan_to_num((plain - mean) / spread)
    share = weight[:, None] * ~np.isnan(plain)
    ((W, b),) = train(vn.MLP(epochs=0, **fields), X, Y)[0].params
    for _ in range(5):
        slope = (2 * (x @ W + b - y) * share)[:40] / share[:40].sum()
        W, b = W - 0.1 * x[:40].T @ slope, b - 0.1 * slope.sum(axis=0)
    np.testing.assert_allclose(flat(study[0]), np.append(W, b), atol=1e-5)
    predicted = (study[0].predict(X) - offset) / scale
    np.testing.assert_allclose(predicted, (x @ W + b) * spread + mean, atol=1e-4)
    loss = np.average(((x @ W + b - y) ** 2)[40:], weights=share[40:])
    assert study.table()["val_loss"][0] == pytest.approx(loss, rel=1e-4)


def test_engines_skip_a_batch_without_weight(engine):
    mlps = vn.grid(hidden=(), epochs=3, lr=0.1, weight_decay=0.5, batch_size=[1, None])
    weight, arguments = np.arange(8) == 2, {"validation": None, "standardize": False}
    study = train(mlps, X[:8], Y[:8], sample_weight=weight, engine=engine, **arguments)
    assert_same_members(study, train(mlps, X[2:3], Y[2:3], **arguments), 1e-5)


def test_a_constant_target_is_predicted():
    net = train(LEARNER, X, np.full(48, 0.1))[0]
    np.testing.assert_allclose(net.predict(X), 0.1, atol=0.02)


@pytest.mark.parametrize("container", [list, pd.Series, pd.Categorical, pl.Series])
def test_rows_without_a_label_are_left_out(container):
    labels = [None if i % 4 == 0 else "abc"[code] for i, code in enumerate(CODES)]
    known, arguments = np.arange(48) % 4 > 0, {"validation": None, "standardize": False}
    mlp = vn.MLP(hidden=4, epochs=3, batch_size=None)
    with pytest.warns(UserWarning, match="12 missing targets"):
        study = train(mlp, X, container(labels), **arguments)
    assert study.classes.tolist() == ["a", "b", "c"]
    assert_same_members(study, train(mlp, X[known], np.array(labels)[known], **arguments), 1e-5)


@settings(max_examples=15)
@given(
    st.lists(st.integers(-(2**63), 2**63 - 1), min_size=3, max_size=3, unique=True)
    | st.lists(st.text("aB1-<é标\0"), min_size=3, max_size=3, unique=True)
)
def test_labels_are_predicted_as_given(labels):
    y = [labels[code] for code in CODES]
    net = train(LEARNER, APART, y, task="classification")[0]
    assert net.classes.tolist() == sorted(labels)
    assert net.predict(APART).tolist() == y


def test_classes_that_differ_by_a_space_get_a_warning():
    with pytest.warns(UserWarning, match="y has 'yes', .* from 'yes '"):
        study = train(SMALL, X, np.array(["no", "yes", "yes "])[CODES])
    assert study.classes.tolist() == ["no", "yes", "yes "]


def test_each_label_column_is_predicted_in_its_own_words():
    y = pd.DataFrame({"a": CODES == 0, "b": np.where(CODES == 1, "yes", "no")})
    assert train(LEARNER, APART, y)[0].predict(APART).tolist() == y.to_numpy().tolist()


def test_a_class_with_one_row_is_trained_on():
    codes = np.append(np.arange(47) % 2, 2)
    x, y = np.eye(3)[codes], np.array(["a", "b", "rare"])[codes]
    for seed in range(5):
        study = train(LEARNER, x, y, validation=0.5, split_seed=seed)
        assert study[0].predict(x).tolist() == y.tolist()


def test_a_key_that_lacks_a_class_keeps_every_probability_column():
    y = np.array(["a", "b", "c"])[CODES]
    per = np.where((CODES > 0) & (np.arange(48) < 24), "without a", "with a")
    study = train(LEARNER, APART, y, per=per, validation=None)
    probabilities = study.predict_proba(APART, per=per)[0]
    assert study.classes.tolist() == study[1].classes.tolist() == ["a", "b", "c"]
    np.testing.assert_allclose(probabilities, APART, atol=0.1)


@pytest.mark.parametrize("name", ["y", "per", "groups", "sample_weight"])
def test_pandas_indexes_must_agree(name):
    frame, column = pd.DataFrame(X)[::-1], pd.Series(CODES + 1.0)
    with pytest.raises(ValueError, match=f"X and {name} have different pandas indexes"):
        train(SMALL, frame, **({"y": Y} | {name: column}))
    aligned = train(SMALL, frame, **({"y": Y} | {name: column[::-1]}))
    assert_same_members(
        aligned, train(SMALL, X[::-1], **({"y": Y} | {name: CODES[::-1] + 1.0})), 1e-6
    )


def test_the_index_of_a_validation_mask_must_agree():
    with pytest.raises(ValueError, match="X and validation have different pandas indexes"):
        train(SMALL, pd.DataFrame(X)[::-1], Y, validation=pd.Series(SIGN))


def test_separate_validation_targets_are_matched_by_name_and_class():
    y = pd.DataFrame(Y, columns=["a", "b"])
    swapped = train(SMALL, X, y, validation=(X, y[["b", "a"]]))
    assert_same_members(swapped, train(SMALL, X, Y, validation=(X, Y)))
    with pytest.raises(ValueError, match="classes that the training targets lack: 'c'"):
        train(SMALL, X, np.where(SIGN, "a", "b"), validation=(X[:2], ["a", "c"]))


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (CODES - 1, "not negative; got -1.0 in row 0"),
        (np.where(CODES == 1, np.nan, 1), "got nan in row 1"),
        (np.zeros(48), "all zeros"),
        (np.ones(47), r"one value per row, 48; got shape \(47,\)"),
        (["a"] * 48, "must be numbers"),
    ],
)
def test_bad_weights_are_refused(weight, message):
    with pytest.raises((ValueError, TypeError), match=f"sample_weight .*{message}"):
        train(SMALL, X, Y, sample_weight=weight)


def test_a_whole_weight_counts_as_that_many_rows():
    mlp = vn.MLP(hidden=4, epochs=3, batch_size=None)
    arguments = {"validation": None, "standardize": False}
    copies = train(mlp, X.repeat(CODES, axis=0), Y.repeat(CODES, axis=0), **arguments)
    for weight in (CODES, pd.Series(CODES * 1e50), pl.Series(CODES)):
        assert_same_members(train(mlp, X, Y, sample_weight=weight, **arguments), copies, 1e-5)
