"""`to_sklearn()` in the tools of scikit-learn, SHAP and MAPIE, with text and missing values."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.metrics import get_scorer, roc_auc_score
from sklearn.utils.validation import check_is_fitted

import vmapnets as vn
from tests.support import regression, train
from vmapnets.sklearn import EnsembleRegressor

MLPS = vn.grid(hidden=16, activation="tanh", lr=0.03, epochs=60, seed=range(3))
TRAINED, CALIBRATED, NEW = slice(400), slice(400, 600), slice(600, None)


def field_trial(rows=1000):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "dose": rng.uniform(0, 4, rows),
            "soil": rng.choice(["clay", "peat", "sand"], rows),
            "noise": rng.normal(size=rows),
            "farm": rng.choice(["east", "west"], rows),
        }
    )
    y = np.sin(X["dose"]) + (X["soil"] == "clay") + 0.1 * rng.normal(size=rows)
    X.loc[::31, "dose"], X.loc[::37, "farm"] = np.nan, None
    return X, y, np.where(y > 0.8, "rich", "poor")


X, y, labels = field_trial()


@pytest.fixture(scope="module")
def values():
    return train(MLPS, X[TRAINED], y[TRAINED]).best()


@pytest.fixture(scope="module")
def classes():
    return train(MLPS, X[TRAINED], labels[TRAINED]).best()


def test_it_is_fitted_and_stays_as_it_is(values, classes):
    for model, kind in ((values, is_regressor), (classes, is_classifier)):
        for own in (model, model.nets[0]):
            estimator = own.to_sklearn()
            check_is_fitted(estimator)
            assert kind(estimator) and estimator.fit(X[:5], labels[:5]) is estimator
            assert (estimator.n_features_in_, *estimator.feature_names_in_) == (4, *X)
            for copy in (estimator, clone(estimator), pickle.loads(pickle.dumps(estimator))):
                np.testing.assert_array_equal(copy.predict(X), own.predict(X))
            assert b"vmapnets._" not in pickle.dumps(estimator)
    assert not hasattr(train(MLPS[0], *regression())[0].to_sklearn(), "feature_names_in_")


def test_permutation_importance_finds_the_columns_that_matter(values, classes):
    for model, truth, scoring in ((values, y, None), (classes, labels, "roc_auc")):
        found = permutation_importance(
            model.to_sklearn(), X[NEW], truth[NEW], scoring=scoring, random_state=0
        )
        assert (found.importances_mean > 0.1).tolist() == [True, True, False, False]


def test_partial_dependence_follows_the_true_effects(values, classes):
    estimator, complete = values.to_sklearn(), X.dropna(subset="dose")
    found = partial_dependence(estimator, complete, ["dose"], grid_resolution=9)
    np.testing.assert_allclose(found.average[0], np.sin(found.grid_values[0]) + 1 / 3, atol=0.1)
    clay, peat, sand = partial_dependence(
        estimator, X, ["soil"], categorical_features=["soil"]
    ).average[0]
    np.testing.assert_allclose([clay - peat, sand - peat], [1, 0], atol=0.1)
    found = partial_dependence(classes.to_sklearn(), X, ["soil"], categorical_features=["soil"])
    assert found.average[0, 0] == pytest.approx(
        classes.predict_proba(X.assign(soil="clay"))[:, 1].mean()
    )


@pytest.mark.parametrize(
    ("truth", "loss", "scorers"),
    [
        (y, "mse", ["r2", "neg_mean_absolute_error"]),
        (np.column_stack([y, -y]), "mse", ["r2"]),
        (labels, "auto", ["roc_auc", "neg_log_loss", "accuracy"]),
        (labels, "binary_cross_entropy", ["roc_auc", "neg_log_loss", "accuracy"]),
        (y > 0.8, "auto", ["roc_auc", "f1"]),
        (np.array(["c", "a", "b"])[np.digitize(y, [0, 1])], "auto", ["roc_auc_ovr", "f1_macro"]),
        (pd.DataFrame({"rich": y > 0.8, "alive": y > 0}), "auto", ["roc_auc", "f1_macro"]),
    ],
)
def test_scorers_give_what_evaluate_does(truth, loss, scorers):
    net = train(vn.MLP(hidden=8, loss=loss, lr=0.03, epochs=5), X, truth)[0]
    for name in scorers:
        expected = net.evaluate(X, truth, metric=name)[name]
        assert get_scorer(name)(net.to_sklearn(), X, truth) == pytest.approx(expected, 1e-6)


def test_a_frozen_estimator_is_calibrated_without_training(classes):
    frozen = FrozenEstimator(classes.to_sklearn())
    found = CalibratedClassifierCV(frozen).fit(X[CALIBRATED], labels[CALIBRATED]).predict_proba(X)
    expected = roc_auc_score(labels, classes.predict_proba(X)[:, 1])
    assert roc_auc_score(labels, found[:, 1]) == pytest.approx(expected, abs=1e-4)


def test_return_std_is_the_spread_of_the_networks(values):
    search = EnsembleRegressor(MLPS, cv=2, device="cpu").fit(X[TRAINED], y[TRAINED])
    for estimator, model in ((values.to_sklearn(), values), (search, search.ensemble_)):
        each = np.array([net.predict(X) for net in model.nets])
        mean, std = estimator.predict(X, return_std=True)
        np.testing.assert_allclose(mean, model.weights @ each, atol=1e-5)
        np.testing.assert_allclose(std, np.sqrt(model.weights @ (each - mean) ** 2), atol=1e-5)


def test_an_ensemble_with_keys_says_how_to_choose_one():
    keyed = train(MLPS[0], X, y, per=X["soil"]).best()
    with pytest.raises(ValueError, match=r"ensemble\[key\].to_sklearn\(\)"):
        keyed.to_sklearn()
    assert keyed["clay"].to_sklearn().predict(X).shape == y.shape


def test_only_a_single_row_of_zeros_passes_for_text(values):
    estimator, missing = values.to_sklearn(), np.array([[0, np.nan, 0, np.nan]])
    np.testing.assert_array_equal(estimator.predict(np.zeros((1, 4))), values.predict(missing))
    for numbers in (np.zeros((2, 4)), np.ones((1, 4))):
        with pytest.raises(ValueError, match="was text in training"):
            estimator.predict(numbers)
    children = pd.DataFrame({"children": np.resize(np.array([0, 1, "more"], object), len(y))})
    net = train(MLPS[0], children.astype("category"), y)[0]
    assert net.to_sklearn().predict(np.zeros((1, 1))) == net.predict(np.zeros((1, 1)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning", "ignore::FutureWarning")
def test_shap_divides_a_prediction_among_the_columns(values, classes):
    shap = pytest.importorskip("shap")
    rows, background = X[30:38], X[100:160]
    explainer = shap.KernelExplainer(values.to_sklearn().predict, background)
    found = explainer.shap_values(rows, silent=True)
    np.testing.assert_allclose(
        found.sum(1) + explainer.expected_value, values.predict(rows), 0, 1e-5
    )
    of_soil = (rows["soil"] == "clay") - (background["soil"] == "clay").mean()
    np.testing.assert_allclose(found[:, 1], of_soil, atol=0.1)
    explainer = shap.KernelExplainer(classes.to_sklearn().predict_proba, background)
    found = explainer.shap_values(rows, silent=True).sum(axis=1) + explainer.expected_value
    np.testing.assert_allclose(found, classes.predict_proba(rows), atol=1e-5)


@pytest.mark.slow
def test_mapie_gives_the_intervals_of_calibrate_and_sets_that_cover(values, classes):
    from mapie.classification import SplitConformalClassifier
    from mapie.regression import SplitConformalRegressor

    mapie = SplitConformalRegressor(values.to_sklearn(), confidence_level=0.9, prefit=True)
    _, found = mapie.conformalize(X[CALIBRATED], y[CALIBRATED]).predict_interval(X[NEW])
    expected = values.calibrate(X[CALIBRATED], y[CALIBRATED]).predict_interval(X[NEW], 0.9)
    np.testing.assert_allclose(found[..., 0].T, expected, atol=0.01)
    mapie = SplitConformalClassifier(classes.to_sklearn(), confidence_level=0.9, prefit=True)
    _, sets = mapie.conformalize(X[CALIBRATED], labels[CALIBRATED]).predict_set(X[NEW])
    assert 0.85 < sets[np.arange(400), 1 * (labels[NEW] == "rich"), 0].mean() < 0.95
