"""Nothing is called held out that a member may have trained on, and a Study owns what it keeps."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import KFold

import vmapnets as vn
from tests.data.release_1 import more as release_1_more
from tests.support import ROOT, assert_same_members, regression, stored, train

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(200, 30)), RNG.normal(size=200)  # noise: no honest R² is above zero
BAGGED = vn.grid(hidden=64, lr=0.01, epochs=60, patience=None, bootstrap=True, seed=range(12))
SMALL = vn.MLP(hidden=4, epochs=2)


@pytest.fixture(scope="module")
def bagged():
    return train(BAGGED, X[:100], Y[:100], validation=None)


@pytest.mark.parametrize(
    "rows",
    [slice(None), slice(99, None, -1), slice(1, 100), slice(95, 200)],
    ids=["appended", "reversed", "one dropped", "overlapping"],
)
@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_after_new_resamples_of_old_rows_nothing_is_out_of_bag(bagged, rows, dtype, tmp_path):
    bagged.save(tmp_path / "study.npz")
    x, y = X[rows].astype(dtype), Y[rows]
    more = vn.load(tmp_path / "study.npz").train_more(x, y, epochs=1, progress=False)
    more.train_more(x, y, epochs=1).save(tmp_path / "more.npz")
    for study in (more, vn.load(tmp_path / "more.npz")):
        with pytest.raises(ValueError, match="no out-of-bag rows"):
            study.predict_held_out(x)
        with pytest.raises(ValueError, match="no out-of-bag rows"):
            study.ensemble(greedy=True)


def test_dropping_the_validation_rows_draws_new_resamples_too():
    more = train(BAGGED[:2], X, Y).train_more(X, Y, epochs=1, sample_weight=np.ones(200))
    with pytest.raises(ValueError, match="no out-of-bag rows"):
        more.predict_held_out(X)


@pytest.mark.parametrize(
    ("rows", "weight"),
    [(slice(100), None), (slice(100), np.arange(1, 101)), (slice(100, 200), None)],
)
def test_the_same_resamples_and_wholly_new_rows_stay_honest(bagged, rows, weight):
    more = bagged.train_more(X[rows], Y[rows], epochs=20, sample_weight=weight)
    assert np.nanmean((more.predict_held_out(X[rows])[0] - Y[rows]) ** 2) > Y[rows].var()
    assert len(more.ensemble(greedy=True))


def test_rows_from_two_calls_ago_are_remembered(bagged):
    more = bagged.train_more(X[100:], Y[100:], epochs=1).train_more(X[:90], Y[:90], epochs=1)
    with pytest.raises(ValueError, match="no out-of-bag rows"):
        more.predict_held_out(X[:90])


def test_of_very_many_rows_a_sample_is_remembered():
    x, y = regression(600_000, 2)
    study = train(SMALL, x[:300_000], y[:300_000]).train_more(x[300_000:], y[300_000:], epochs=1)
    assert len(stored(study)["seen"]) == 2**18
    with pytest.warns(UserWarning, match="trained on before"):
        study.train_more(x, y, epochs=1, validation=0.5)


@pytest.mark.parametrize(
    ("rows", "validation"),
    [(100, 0.5), (100, vn.last(0.2)), (200, 0.4), (200, (X[:10], Y[:10])), (200, np.arange(10))],
)
def test_validation_rows_that_were_trained_on_get_a_warning(rows, validation):
    study = train(SMALL, X[:100], Y[:100])
    with pytest.warns(UserWarning, match="validation rows were trained on before"):
        study.train_more(X[:rows], Y[:rows], epochs=1, validation=validation)


def test_validation_rows_that_were_not_trained_on_get_none():
    study = train(SMALL, X[:100], Y[:100])
    calls = (100, 0.2), (100, "auto"), (200, vn.last(0.3)), (100, (X[100:], Y[100:]))
    for rows, validation in calls:
        more = study.train_more(X[:rows], Y[:rows], epochs=1, validation=validation)
        assert np.isfinite(more.table()["val_rmse"]).all()


@pytest.mark.parametrize("values", [2, 6, 12])
def test_rows_that_are_alike_by_nature_are_not_taken_for_old_ones(values):
    x = np.random.default_rng(0).integers(values, size=(400, 3))
    y = x.sum(axis=1) * 1.0
    more = train(SMALL, x[:200], y[:200]).train_more(x[200:], y[200:], epochs=1, validation=0.2)
    assert more.table()["epochs_run"][0] == 3


def test_a_stray_twin_or_a_few_coarse_rows_raise_no_alarm(bagged):
    x, y = np.r_[X[:1], X[100:]], np.r_[Y[:1], Y[100:]]
    assert np.isfinite(bagged.train_more(x, y, epochs=1).predict_held_out(x)).any()
    for seed in range(10):
        bits = np.random.default_rng(seed).integers(2, size=(1060, 11))
        y = bits.sum(axis=1) * 1.0
        train(SMALL, bits[:60], y[:60]).train_more(bits[60:], y[60:], epochs=1, validation=0.2)


def test_coarse_rows_in_another_order_are_recognised():
    rng = np.random.default_rng(0)
    bits, order = rng.integers(2, size=(1400, 11)), rng.permutation(1400)
    study = train(replace(SMALL, bootstrap=True), bits[:, 1:], bits[:, 0], validation=None)
    x, y = bits[order, 1:], bits[order, 0]
    with pytest.raises(ValueError, match="no out-of-bag rows"):
        study.train_more(x, y, epochs=1).predict_held_out(x)
    with pytest.warns(UserWarning, match="trained on before"):
        study.train_more(x, y, epochs=1, validation=0.2)


def test_edited_rows_are_recognised_by_their_targets():
    study = train(BAGGED[:2], X, Y)
    with pytest.raises(ValueError, match="no out-of-bag rows"):
        study.train_more(X * 1.01, Y, epochs=1).predict_held_out(X * 1.01)


def test_a_study_from_before_rows_were_recorded_warns():
    study = vn.load(ROOT / "tests" / "data" / "version_1/bagged.npz")
    x = release_1_more.X
    with pytest.warns(UserWarning, match="without a record.*out-of-bag"):
        study.predict_held_out(x)
    with pytest.warns(UserWarning, match="without a record.*validation rows"):
        study.train_more(x + 1, x[:, 0], epochs=1, validation=0.2, progress=False)


def test_the_copies_of_a_repeated_row_are_not_parted_by_validation():
    folds = [(np.tile(np.arange(100), 3), np.arange(100, 200))]
    arrays = stored(train(SMALL, X, Y, cv=folds))
    trained, _, held, *_ = np.split(arrays["splits.rows"], arrays["splits.count"][0].cumsum())
    assert (len(trained), len(held)) == (240, 60) and not np.isin(held, trained).any()


def test_train_more_and_refit_keep_the_engine(engine):
    study = train(SMALL, X, Y, engine=engine)
    for device in (None, "cpu"):
        assert study.train_more(X, Y, epochs=1, device=device).table()["engine"][0] == engine
    alone = train(
        vn.MLP(hidden=4, epochs=study.table()["best_epoch"][0], patience=None),
        X,
        Y,
        validation=None,
        engine=engine,
    )
    np.testing.assert_array_equal(study.refit(X, Y).predict(X), alone.predict(X)[0])


def test_a_study_is_unmoved_by_changes_to_what_it_was_given_or_gave():
    labels = np.where(Y > 0, 7, 3)
    mine = X[150:].copy(), labels[150:].copy()
    study, same = (
        train(SMALL, X[:150], labels[:150], validation=v) for v in (mine, (X[150:], labels[150:]))
    )
    mine[0][:], mine[1][:], study.classes[:] = 0, 3, 0
    assert study.classes.tolist() == [3, 7]
    more, expected = (s.train_more(X[:150], labels[:150], epochs=2) for s in (study, same))
    pd.testing.assert_frame_equal(more.table(), expected.table())
    assert_same_members(more, expected)


def test_a_fold_without_weight_is_not_taken_for_the_newest_rows():
    X, y = regression()
    study = train(
        vn.MLP(hidden=(), epochs=1), X, y, cv=KFold(4), sample_weight=np.arange(120) >= 30
    )
    assert len(study.best()) == 4  # A warning would be an error.
