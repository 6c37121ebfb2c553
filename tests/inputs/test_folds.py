"""Folds and validation rows: which rows each member sees, and that no others reach it."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import model_selection as selection

import vmapnets as vn
from tests.support import assert_same_members, classification, flat, regression, train

X, y = regression()
MLP = vn.MLP(hidden=8, lr=0.02, batch_size=32, epochs=6)
FOLDS = list(selection.KFold(3, shuffle=True, random_state=5).split(X))
GROUPS = np.random.default_rng(0).integers(15, size=120)


def trained_rows(y, **arguments):
    """Each fold's training rows. With an input for each row, their means tell who was counted."""
    study = train(vn.MLP(hidden=(), epochs=0), np.eye(len(y)), y, **arguments)
    return [np.flatnonzero(net.scaling.x_mean) for net in study]


def others(rows, among=120):
    return np.setdiff1d(np.arange(among), rows)


def test_a_fold_trains_as_its_rows_would_alone(engine):
    mlps = vn.grid(hidden=8, lr=0.02, batch_size=32, epochs=6, dropout=0.1, seed=[0, 1])
    weight = np.random.default_rng(0).uniform(0.1, 3, 120)
    study = train(mlps, X, y, cv=FOLDS, sample_weight=weight, engine=engine)
    table = study.table()
    assert table["mlp"].tolist() == [0, 0, 0, 1, 1, 1]
    assert table["fold"].tolist() == [0, 1, 2, 0, 1, 2]
    for fold, (rows, _) in enumerate(FOLDS):
        alone = train(mlps, X[rows], y[rows], sample_weight=weight[rows])
        assert_same_members(study[table["fold"] == fold], alone, 1e-4)
        assert_allclose(study.predict(X)[fold::3], alone.predict(X), atol=1e-3)


@pytest.mark.parametrize(
    ("y", "groups", "splitter"),
    [
        (y, None, selection.KFold),
        (y, GROUPS, selection.GroupKFold),
        (classification()[1], None, selection.StratifiedKFold),
        (classification()[1], GROUPS, selection.StratifiedGroupKFold),
    ],
)
def test_an_int_cv_is_the_fitting_shuffled_splitter(y, groups, splitter):
    found = trained_rows(y, cv=4, groups=groups, split_seed=7, validation=None)
    expected = splitter(4, shuffle=True, random_state=7).split(X, y, groups)
    for rows, (wanted, _) in zip(found, expected, strict=True):
        assert_array_equal(rows, wanted)


@pytest.mark.parametrize(
    ("cv", "groups"),
    [
        (selection.TimeSeriesSplit(3), None),
        (selection.ShuffleSplit(3, random_state=0), None),
        (selection.RepeatedKFold(n_splits=2, n_repeats=2, random_state=0), None),
        (selection.LeaveOneGroupOut(), GROUPS % 3),
    ],
)
def test_a_splitter_its_generator_and_its_list_give_the_same_study(cv, groups):
    listed = train(MLP, X, y, cv=list(cv.split(X, y, groups)), groups=groups)
    for form in (cv, cv.split(X, y, groups)):
        assert_same_members(train(MLP, X, y, cv=form, groups=groups), listed)


def test_a_class_of_one_row_trains_and_does_not_stop_cv():
    labels = np.array(["a", "b"] * 20 + ["rare"])
    for seed in range(5):
        assert 40 in trained_rows(labels, validation=0.5, split_seed=seed)[0]
    assert sum(40 in rows for rows in trained_rows(labels, cv=4)) == 3


@pytest.mark.parametrize(
    ("rows", "validation", "kept"),
    [(120, "auto", 96), (20, "auto", 16), (19, "auto", 19), (120, 0.5, 60), (10, 0.01, 9)],
)
def test_the_size_of_the_validation_split(rows, validation, kept):
    assert len(trained_rows(y[:rows], validation=validation)[0]) == kept


def test_the_validation_split_follows_split_seed_and_not_the_mlp():
    assert set(trained_rows(y)[0]) != set(trained_rows(y, split_seed=1)[0])
    one, other = train(vn.grid(hidden=8, epochs=0, seed=[0, 1]), X, y)
    assert_array_equal(one.scaling.x_mean, other.scaling.x_mean)


def test_the_validation_split_is_stratified():
    labels = np.random.default_rng(0).permutation(np.repeat(["a", "b", "c"], [80, 30, 10]))
    for seed in range(3):
        rows = trained_rows(labels, split_seed=seed)[0]
        assert np.unique(labels[rows], return_counts=True)[1].tolist() == [64, 24, 8]


@pytest.mark.parametrize("y", [y, classification()[1]], ids=["values", "classes"])
@pytest.mark.parametrize("arguments", [{}, {"cv": 3}, {"validation": vn.last(0.3)}])
def test_groups_stay_whole(y, arguments):
    for rows in trained_rows(y, groups=[f"g{group}" for group in GROUPS], **arguments):
        assert 0 < len(rows) < 120
        assert not set(GROUPS[rows]) & set(GROUPS[others(rows)])


def test_every_form_of_validation_gives_the_same_member():
    held = np.arange(90, 120)
    expected = train(MLP, X[:90], y[:90], validation=(X[held], y[held]))
    for form in (held, held.tolist(), held - 120, np.arange(120) >= 90, vn.last(0.25)):
        study = train(MLP, X, y, validation=form)
        assert_same_members(study, expected, 1e-6)
        assert_allclose(study.table()["val_rmse"], expected.table()["val_rmse"], rtol=1e-5)


def test_two_validation_indices_are_not_taken_for_a_pair_of_arrays():
    assert others(trained_rows(y, validation=[3, 9])[0]).tolist() == [3, 9]


def test_last_takes_the_end_of_each_fold():
    found = trained_rows(y, cv=selection.TimeSeriesSplit(3), validation=vn.last(0.2))
    assert [rows.tolist() for rows in found] == [list(range(end)) for end in (24, 48, 72)]


def test_separate_validation_rows_serve_every_fold():
    held = regression(rows=30, seed=1)
    study = train(MLP, X, y, cv=FOLDS, validation=held)
    for fold, (rows, _) in enumerate(FOLDS):
        assert_same_members(study[[fold]], train(MLP, X[rows], y[rows], validation=held), 1e-5)


def spoiled(rows):
    other_X, other_y = X.copy(), y.copy()
    other_X[rows], other_y[rows] = 50 - 9 * X[rows], -30 * y[rows]
    return other_X, other_y


def test_test_rows_change_no_weight(engine):
    before = train(MLP, X, y, cv=FOLDS, engine=engine)
    after = train(MLP, *spoiled(FOLDS[1][1]), cv=FOLDS, engine=engine)
    assert_same_members(after[[1]], before[[1]])
    assert_array_equal(after[1].predict(X), before[1].predict(X))
    assert after.table()["test_rmse"][1] > 10 * before.table()["test_rmse"][1]


def test_validation_rows_change_only_when_a_member_stops(engine):
    mlps = vn.grid(hidden=8, lr=0.02, batch_size=32, epochs=30, patience=[None, 2])
    held = np.arange(0, 120, 4)
    before = train(mlps, X, y, validation=held, engine=engine)
    after = train(mlps, *spoiled(held), validation=held, engine=engine)
    assert_array_equal(flat(after[0]), flat(before[0]))
    assert_array_equal(after[0].predict(X), before[0].predict(X))
    ran, best = after.table().loc[1, ["epochs_run", "best_epoch"]]
    assert best != before.table()["best_epoch"][1]
    assert_array_equal(after.history["train_loss"][1, :ran], before.history["train_loss"][0, :ran])
    shorter = vn.MLP(hidden=8, lr=0.02, batch_size=32, epochs=best, patience=None)
    assert_allclose(flat(after[1]), flat(train(shorter, X, y, validation=held)[0]), atol=1e-4)


def test_noise_is_learned_by_heart_and_tests_at_chance():
    rng = np.random.default_rng(0)
    X, labels = rng.normal(size=(400, 30)), rng.permutation(400) % 2
    mlps = vn.grid(hidden=32, lr=0.02, epochs=40, patience=[None, 5])
    study = train(mlps, X, labels, cv=4)
    assert (study[0].predict(X) == labels).mean() > 0.75
    summary = study.summary()
    assert (abs(summary["test_accuracy"] - 0.5) < 0.075).all()  # three standard errors
    assert (summary["test_log_loss"] > np.log(2) - 0.02).all()


def test_ten_folds_hold_no_more_copies_of_x_than_one():
    X = np.random.default_rng(0).standard_normal((20_000, 200), np.float32)
    folds, peaks = list(selection.KFold(10).split(X)), []
    for cv in (folds[:1], folds[:1], folds):  # the first call loads what the others use
        tracemalloc.start()
        train(vn.MLP(hidden=2, epochs=1), X, X[:, 0], cv=cv)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < X.nbytes / 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"per": GROUPS, "validation": (X, y)}, "per cannot be combined with validation"),
        ({"per": GROUPS, "cv": FOLDS}, "per cannot be combined with listed folds"),
        ({"cv": 3, "validation": [1, 2, 3]}, "cv cannot be combined with validation"),
        ({"cv": 3, "validation": GROUPS == 0}, "cv cannot be combined with validation"),
        ({"cv": 3, "validation": vn.last(0.2)}, "TimeSeriesSplit"),
        ({"cv": 1}, "cv must be"),
        ({"cv": 0.2}, "cv must be"),
        ({"cv": []}, "cv must be"),
        ({"cv": selection.KFold}, "cv must be"),
        ({"cv": FOLDS[0]}, "cv must be"),
        ({"cv": 121}, "cannot split 120 rows"),
        ({"cv": 4, "groups": GROUPS % 3}, "only 3 groups"),
        ({"cv": selection.GroupKFold(2), "per": GROUPS % 2}, "'groups' parameter"),
        ({"cv": [([0, 1, 2], [2, 3])]}, "other rows to test on"),
        ({"cv": [([0, 1], [120])]}, "row 120"),
        ({"validation": 1.0}, "validation"),
        ({"validation": 0}, "None for no validation"),
        ({"validation": [0.5, 0.1, 0.2]}, "row indices or a mask"),
        ({"validation": np.ones(119, bool)}, "mask of 120"),
        ({"validation": np.ones(120, bool)}, "leaves none"),
        ({"groups": GROUPS[1:]}, "groups"),
    ],
)
def test_undefined_splits_are_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train(MLP, X, y, **arguments)


def test_other_undefined_combinations_are_refused():
    with pytest.raises(ValueError, match="at most two classes"):
        train(MLP, *classification(), per_target=True)
    with pytest.raises(ValueError, match="for one task"):
        train(vn.grid(loss=["mse", "cross_entropy"]), X, y)
    with pytest.raises(ValueError, match="needs validation rows"):
        train(vn.MLP(patience=3), X, y, validation=None)
