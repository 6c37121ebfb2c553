"""A network for each key or each target, and predictions routed to them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import vmapnets as vn
from tests.support import assert_same_members, classification, flat, regression, train

SIZES = {"east": 70, "north": 13, "west": 37}
KEYS = np.random.default_rng(0).permutation(np.repeat(list(SIZES), list(SIZES.values())))
X, Y = regression(targets=2)
Y = Y * [1, 1000] + 100 * (KEYS == "west")[:, None]
y = Y[:, 0]
MLPS = vn.grid(hidden=8, lr=0.02, batch_size=16, epochs=5, seed=[0, 1])


@pytest.fixture(scope="module")
def study():
    return train(MLPS, X, y, per=KEYS, validation=0.2)


@pytest.mark.always_quick
def test_each_key_target_and_fold_trains_as_it_would_alone(engine):
    study = train(MLPS, X, Y, per=KEYS, per_target=True, cv=2, engine=engine)
    table, predicted = study.table(), study.predict(X, per=KEYS)
    order = pd.MultiIndex.from_product([range(2), SIZES, range(2), range(2)])
    assert pd.MultiIndex.from_frame(table[["mlp", "key", "target", "fold"]]).equals(order)
    assert predicted.shape == (4, 120, 2)
    for (key, target), own in table.groupby(["key", "target"]):
        rows = key == KEYS
        alone = train(MLPS, X[rows], Y[rows, target], cv=2)
        assert_same_members(study[own.index], alone, 1e-4)
        assert_allclose(own["test_rmse"], alone.table()["test_rmse"], rtol=1e-4)
        assert_allclose(predicted[:, rows, target], alone.predict(X[rows]), rtol=1e-3)
        net = study[own.index[0]]
        assert_allclose(net.predict(X[rows]).ravel(), predicted[0, rows, target], rtol=1e-5)


def test_groups_weights_and_last_apply_within_each_key():
    rng = np.random.default_rng(1)
    groups, weight = rng.integers(9, size=120), rng.uniform(0.1, 2, 120)
    for arguments in ({"cv": 2, "validation": 0.3}, {"validation": vn.last(0.3)}):
        study = train(MLPS, X, y, per=KEYS, groups=groups, sample_weight=weight, **arguments)
        for key in SIZES:
            at = key == KEYS
            alone = train(
                MLPS, X[at], y[at], groups=groups[at], sample_weight=weight[at], **arguments
            )
            assert_same_members(study[study.table()["key"] == key], alone, 1e-4)


def test_paired_mlps_count_as_one():
    mlps = {
        key: vn.MLP(hidden=3 + i, epochs=4 + i) for i, key in enumerate(["west", "east", "north"])
    }
    study = train(mlps, X, y, per=KEYS, validation=0.2)
    table, predicted = study.table(), study.predict(X, per=KEYS)
    assert table["key"].tolist() == list(SIZES)
    assert table["mlp"].tolist() == table["config"].tolist() == [0, 0, 0]
    assert predicted.shape == (1, 120)
    assert study.summary()["hidden"].tolist() == [(4,), (5,), (3,)]
    for key, net in zip(SIZES, study, strict=True):
        alone = train(mlps[key], X[key == KEYS], y[key == KEYS], validation=0.2)[0]
        assert net.mlp == mlps[key]
        assert_allclose(flat(net), flat(alone), atol=1e-5)
        assert_allclose(predicted[0, key == KEYS], alone.predict(X[key == KEYS]), rtol=1e-5)


def test_paired_mlps_must_match_the_keys():
    with pytest.raises(ValueError, match="lacks.*north"):
        train(dict.fromkeys(["east", "west"], MLPS[0]), X, y, per=KEYS)
    with pytest.raises(ValueError, match="not in per.*south"):
        train(dict.fromkeys([*SIZES, "south"], MLPS[0]), X, y, per=KEYS)
    with pytest.raises(TypeError, match="together with per"):
        train(dict.fromkeys(SIZES, MLPS[0]), X, y)


def test_each_row_goes_to_its_own_key(study):
    rows = np.random.default_rng(0).integers(120, size=50)
    nets = {(row.mlp, row.key): study[row.Index] for row in study.table().itertuples()}
    expected = [[nets[mlp, KEYS[row]](X[row]) for row in rows] for mlp in range(2)]
    assert_allclose(study.predict(X[rows], per=KEYS[rows]), expected, rtol=1e-5)
    ensemble = study.ensemble()
    assert_allclose(ensemble.predict(X[rows], per=KEYS[rows]), np.mean(expected, 0), rtol=1e-5)
    assert_allclose(ensemble.weights, 0.5)
    assert_allclose(ensemble["west"].predict(X), ensemble.predict(X, per=["west"] * 120))


def test_unknown_keys(study):
    keys = ["east", "south", "west", None]
    for model in (study, study.best()):
        with pytest.raises(ValueError, match="south.*unknown='nan'"):
            model.predict(X[:4], per=keys)
        predicted = model.predict(X[:4], per=keys, unknown="nan")
        assert np.isnan(predicted[..., 1::2]).all()
        assert_allclose(predicted[..., ::2], model.predict(X[:4:2], per=keys[::2]))
        with pytest.raises(ValueError, match="pass per"):
            model.predict(X)
        with pytest.raises(ValueError, match="unknown"):
            model.predict(X, per=KEYS, unknown="ignore")
    with pytest.raises(KeyError, match="south"):
        study.best()["south"]
    with pytest.raises(ValueError, match="not trained with per"):
        study.best()["east"].predict(X, per=KEYS)


def test_keys_left_out_of_a_smaller_study_predict_nan(study):
    predicted = study[study.table()["key"] == "north"].predict(X, per=KEYS)
    assert_array_equal(np.isfinite(predicted), [KEYS == "north"] * 2)


@pytest.mark.parametrize(
    "labels",
    [
        [-5, 0, 7],
        [0.5, 1.5, 2.5],
        pd.date_range("2024-01-01", periods=3),
        pd.Categorical(list("abc")),
    ],
    ids=["integers", "floats", "dates", "categories"],
)
def test_keys_of_any_kind_are_matched_by_value(study, labels):
    keys = pd.Series(labels).iloc[np.unique(KEYS, return_inverse=True)[1]].reset_index(drop=True)
    other = train(MLPS, X, y, per=keys, validation=0.2)
    assert other.table()["key"][:3].tolist() == list(labels)
    assert_array_equal(other.predict(X, per=keys.tolist()), study.predict(X, per=KEYS))
    assert_array_equal(other.best()[labels[2]].predict(X), study.best()["west"].predict(X))


def test_each_problem_has_its_own_best_configuration():
    X = np.random.default_rng(0).normal(size=(200, 2))
    mlps, keys = vn.grid(hidden=(), lr=0.1, epochs=30, inputs=[(0,), (1,)]), np.arange(200) % 2
    y = X[np.arange(200), keys]
    by_key, by_target = train(mlps, X, y, per=keys), train(mlps, X, X, per_target=True)
    for study, name in ((by_key, "key"), (by_target, "target")):
        ranked = study.summary()[[name, "config"]].to_numpy().tolist()
        assert ranked == [[0, 0], [0, 1], [1, 1], [1, 0]]
    for model in (by_key.best(), by_key.ensemble(greedy=True), by_key.refit(X, y, per=keys)):
        assert_allclose(model.predict(X, per=keys), y, atol=0.3)
    for model in (by_target.best(), by_target.ensemble(greedy=True), by_target.refit(X, X)):
        assert_allclose(model.predict(X), X, atol=0.3)


def test_a_key_without_usable_rows_has_no_data():
    holes = np.where(KEYS == "north", np.nan, y)
    with pytest.warns(UserWarning, match="13 missing targets"):
        study = train(MLPS, X, holes, per=KEYS, sample_weight=1.0 * (KEYS != "west"))
    assert study.table()["status"].tolist() == ["finished", "no_data", "no_data"] * 2
    assert study.summary()["failures"].tolist() == [0, 2, 2]
    assert_array_equal(np.isfinite(study.predict(X, per=KEYS)), [KEYS == "east"] * 2)
    for ensemble in (study.best(), study.ensemble(greedy=True)):
        assert_array_equal(np.isfinite(ensemble.predict(X, per=KEYS)), KEYS == "east")
    assert np.isnan(study[1].predict(X)).all()


def test_a_key_too_small_for_cv_has_no_data():
    with pytest.warns(UserWarning, match="too few rows or groups for cv.*'north'"):
        study = train(MLPS[0], X, y, per=KEYS, cv=14)
    table = study.table()
    assert_array_equal(table["status"] == "no_data", table["key"] == "north")
    assert_array_equal(np.isnan(study.predict_held_out(X)[0]), KEYS == "north")
    refitted = study.refit(X, y, per=KEYS)
    assert_array_equal(np.isnan(refitted.predict(X, per=KEYS)), KEYS == "north")
    with pytest.raises(ValueError, match="fewer folds"):
        train(MLPS, X, y, per=KEYS, cv=71)


def test_a_key_of_one_row_trains():
    keys = np.arange(120) == 0
    study = train(MLPS, X, y, per=keys, validation=0.2)
    assert set(study.table()["status"]) == {"finished"}
    assert_allclose(study.predict(X, per=keys)[:, 0], y[0], atol=1e-3)


def test_a_key_without_validation_rows_trains_all_its_epochs():
    mlps = vn.grid(hidden=8, lr=0.3, epochs=80, patience=1, seed=[0, 1])
    with pytest.warns(UserWarning, match="north") as caught:
        table = train(mlps, X, y, per=KEYS).table()
    assert len(caught) == 1
    assert_array_equal(table["epochs_run"] == 80, table["key"] == "north")


def test_probabilities_follow_classes_in_a_key_that_lacks_one():
    X, labels = classification()
    labels[KEYS == "west"] = "class 2"
    study = train(vn.MLP(hidden=8, lr=0.05, epochs=40), X, labels, per=KEYS, validation=0.2)
    assert study.predict_proba(X, per=KEYS).shape == (1, 120, 3)
    assert study.best()["west"].classes.tolist() == ["class 0", "class 1", "class 2"]
    assert study.predict_proba(X, per=KEYS)[0, KEYS == "west", 2].min() > 0.5
    assert study.best().predict(X[:2], per=["west", "new"], unknown="nan")[1] is None


def test_named_targets_with_two_labels_each():
    high = np.median(Y, axis=0) < Y
    labels = pd.DataFrame({"wet": high[:, 0], "size": np.where(high[:, 1], "small", "big")})
    study = train(MLPS[0], X, labels, per_target=True)
    assert study.table()["target"].tolist() == study.classes.tolist() == ["wet", "size"]
    probabilities, predicted = study.predict_proba(X)[0], study.predict(X)[0]
    assert_array_equal(predicted[:, 0], probabilities[:, 0] > 0.5)
    assert_array_equal(predicted[:, 1] == "small", probabilities[:, 1] > 0.5)
    assert_array_equal(study[1].predict(X), predicted[:, 1])


def test_a_target_that_is_all_missing_has_no_data():
    with pytest.warns(UserWarning, match="missing targets"):
        study = train(MLPS[0], X, Y * [np.nan, 1], per_target=True)
    assert study.table()["status"].tolist() == ["no_data", "finished"]
    assert np.isnan(study.best().predict(X)).mean(axis=0).tolist() == [1, 0]


@pytest.mark.parametrize("unknown", ["error", "nan"])
def test_known_keys_of_another_type_are_not_taken_for_new_ones(unknown):
    (x, y), keys = regression(), np.arange(120) % 2 + 101
    study = train(vn.MLP(hidden=2, epochs=1), x, y, per=keys)
    with pytest.raises(ValueError, match="the key '101', which was 101 in training"):
        study.predict(x, per=keys.astype(str), unknown=unknown)
    with pytest.raises(ValueError, match="one value per row, 120; got only 101"):
        study.predict(x, per=101, unknown=unknown)


@pytest.mark.parametrize("twin", ["north ", "North", "north.", "ｎｏｒｔｈ"])
def test_keys_that_look_alike_get_a_warning_whose_remedy_works(twin):
    mlp, keys = vn.MLP(hidden=2, epochs=1), pd.Series(["north", twin] * 60)
    with pytest.warns(UserWarning, match="per has .* counts as a different value") as caught:
        assert len(train(mlp, *regression(), per=keys)) == 2
    remedy = str(caught[0].message).partition("as with ")[2].partition(", and")[0]
    assert len(train(mlp, *regression(), per=eval(f"keys{remedy}"))) == 1


def test_the_warning_of_training_scores_names_the_keys_that_it_concerns():
    study = train(vn.MLP(hidden=2, epochs=1), *regression(), per=["big"] * 118 + ["wee"] * 2)
    with pytest.warns(UserWarning, match="only the keys with too few rows: 'wee'"):
        study.best()
