"""Steps are unbiased for the weighted loss, and rows of no weight count nowhere."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import TimeSeriesSplit

import vmapnets as vn
from tests.support import assert_same_members, classification, flat, regression, train

X, Y = regression(120, 3)
SMALL = vn.MLP(hidden=4, epochs=3, batch_size=16, lr=0.02)
UNEVEN = np.random.default_rng(0).lognormal(size=120)


def uneven_rows():
    """The heavy rows follow another line than the light ones, so a bias shows."""
    rng = np.random.default_rng(0)
    x, is_heavy = rng.normal(size=(400, 2)), np.arange(400) % 20 == 0
    y = np.where(is_heavy, 3 - 2 * x[:, 0], x[:, 0] + x[:, 1]) + 0.3 * rng.normal(size=400)
    return x, y, np.where(is_heavy, 19.0, 1.0)


def converging(optimizer):
    rate = {"sgd": 0.004, "adam": 0.01}[optimizer]
    return vn.MLP((), optimizer=optimizer, lr=rate, schedule="cosine", batch_size=8, epochs=120)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_small_batches_converge_to_the_weighted_linear_fit(engine, optimizer):
    x, y, weight = uneven_rows()
    study = train(converging(optimizer), x, y, sample_weight=weight, validation=None, engine=engine)
    expected = LinearRegression().fit(x, y, weight).predict(x)
    np.testing.assert_allclose(study[0].predict(x), expected, atol=0.05)
    assert np.abs(LinearRegression().fit(x, y).predict(x) - expected).max() > 2


def test_small_batches_converge_to_the_weighted_logistic_fit(engine):
    x, y, _ = uneven_rows()
    labels = y + np.random.default_rng(1).normal(size=400) > 3
    weight = np.where(labels, 1 / labels.mean(), 1 / (1 - labels.mean()))
    study = train(
        converging("adam"), x, labels, sample_weight=weight, validation=None, engine=engine
    )
    heavy = 1e9 * weight  # beside which the default penalty is nothing
    expected = LogisticRegression(tol=1e-9).fit(x, labels, heavy).predict_proba(x)
    np.testing.assert_allclose(study[0].predict_proba(x), expected, atol=0.02)


def squared(outputs, targets):
    return ((outputs - targets) ** 2).mean()


def test_an_own_loss_is_weighted_as_the_built_in_one_is():
    mlps = vn.grid(hidden=4, epochs=3, batch_size=8, optimizer="sgd", loss=["mse", squared])
    study = train(mlps, X, np.c_[Y, -X[:, 0]], sample_weight=UNEVEN)
    np.testing.assert_allclose(flat(study[0]), flat(study[1]), atol=1e-5)


def test_each_target_has_the_mean_weight_of_its_own_rows():
    mlp = vn.MLP(hidden=4, epochs=3, batch_size=8, optimizer="sgd")
    y = np.c_[Y, np.where(UNEVEN > 1, np.nan, Y)]
    with pytest.warns(UserWarning, match="missing targets"):
        both = train(mlp, X, y, per_target=True, sample_weight=UNEVEN)
        alone = train(mlp, X, y[:, 1], sample_weight=UNEVEN)
    assert_same_members(both[1:], alone, 1e-6)


def test_equal_weights_are_no_weights(engine):
    study = train(SMALL, X, Y, sample_weight=np.full(120, 0.3), engine=engine)
    assert_same_members(study, train(SMALL, X, Y, engine=engine), 1e-5)


SPLITS = {
    "validation": {},
    "cv": {"cv": 3},
    "groups": {"cv": 3, "groups": np.arange(120) // 4},
    "per": {"per": np.arange(120) % 2, "cv": 2},
    "mask": {"validation": np.arange(120) % 4 == 0},
}


@settings(max_examples=25)
@given(st.sampled_from(list(SPLITS)), st.booleans(), st.integers(0, 1000))
def test_rows_of_no_weight_are_as_good_as_dropped(split, classes, seed):
    counts = np.random.default_rng(seed).random(120) < 0.8
    y = classification(120, 3)[1] if classes else np.where(counts, Y, -9999)
    frame = pd.DataFrame(np.where(counts[:, None], X, [1e12, np.nan, 0]))
    frame["town"] = np.where(counts, np.where(X[:, 0] > 1, "Ulm", "Kiel"), "nowhere")
    arguments = SPLITS[split]
    study = train(SMALL, frame, y, sample_weight=UNEVEN * counts, **arguments)
    kept = {name: a[counts] if np.ndim(a) else a for name, a in arguments.items()}
    dropped = train(SMALL, frame[counts], y[counts], sample_weight=UNEVEN[counts], **kept)
    assert_same_members(study, dropped)
    pd.testing.assert_frame_equal(study.table(), dropped.table(), rtol=1e-5)


@pytest.mark.parametrize("groups", [None, np.arange(120) // 4])
def test_rows_of_no_weight_are_still_predicted_by_a_fold_that_lacks_their_group(groups):
    study = train(SMALL, X, Y, cv=3, groups=groups, sample_weight=np.arange(120) % 3)
    is_by_fold = np.isclose(study.predict(X), study.predict_held_out(X), atol=1e-5)
    assert is_by_fold.any(axis=0).all()
    if groups is not None:
        assert (np.ptp(is_by_fold.argmax(axis=0).reshape(-1, 4), axis=1) == 0).all()


def test_too_few_rows_with_weight_for_the_folds_still_train():
    study = train(SMALL, X, Y, cv=5, sample_weight=np.arange(120) < 3)
    assert "finished" in set(study.table()["status"])


def test_only_ratios_within_a_key_matter(engine):
    per = np.arange(120) % 2
    scaled = UNEVEN * np.where(per, 2.0**-600, 2.0**600)
    studies = (
        train(SMALL, X, Y, per=per, sample_weight=w, engine=engine) for w in (UNEVEN, scaled)
    )
    assert_same_members(*studies)


@pytest.mark.parametrize(
    "rows", [{}, {"validation": vn.last(0.05), "cv": TimeSeriesSplit(2, test_size=20)}]
)
def test_weights_that_decay_past_float32_train(engine, rows):
    x, y = regression(1500, 3)
    weight = 0.9 ** np.arange(1500)[::-1]
    study = train(SMALL, x, y, sample_weight=weight, engine=engine, **rows)
    assert set(study.table()["status"]) == {"finished"}
    assert np.isfinite(study.table()["val_rmse"]).all()


def test_train_more_and_refit_leave_out_rows_of_no_weight_too():
    study, counts = train(SMALL, X[:60], Y[:60]), np.arange(120) % 5 > 0
    dirty, weight = np.where(counts, Y, -9999), UNEVEN * counts
    assert_same_members(
        study.train_more(X, dirty, epochs=2, sample_weight=weight),
        study.train_more(X[counts], Y[counts], epochs=2, sample_weight=weight[counts]),
    )
    refitted = study.refit(X, dirty, sample_weight=weight).nets[0]
    expected = study.refit(X[counts], Y[counts], sample_weight=weight[counts]).nets[0]
    np.testing.assert_array_equal(flat(refitted), flat(expected))
