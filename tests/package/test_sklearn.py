import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.datasets import load_iris, make_friedman1
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

import vmapnets as vn
import vmapnets.sklearn
from tests.support import classification, regression, train
from vmapnets._analysis import second_round
from vmapnets._settings.default_space import InputWidths, default_space
from vmapnets.sklearn import EnsembleClassifier, EnsembleRegressor

SMALL = vn.grid(hidden=[(), (16,)], lr=0.03, batch_size=32, epochs=40, patience=None)


def small(kind, **arguments):
    return kind(**({"mlps": SMALL, "cv": 3, "random_state": 0, "device": "cpu"} | arguments))


def data_for(kind, rows=120):
    return regression(rows) if kind is EnsembleRegressor else classification(rows)


def outputs(model, X):
    return model.predict_proba(X) if hasattr(model, "predict_proba") else model.predict(X)


@pytest.fixture(params=[EnsembleRegressor, EnsembleClassifier])
def kind(request):
    return request.param


ROUNDING = (
    "Networks run in float32, which BLAS may round differently by a row's place in the batch. "
    "The check allows 1e-7, and so passes on some processors and orders only."
)
EXPECTED_FAILURES = {
    "check_methods_sample_order_invariance": ROUNDING,
    "check_methods_subset_invariance": ROUNDING,
    "check_sample_weight_equivalence_on_dense_data": (
        "A repeated row changes the batches and the scaling, and a weight does not."
    ),
}


@parametrize_with_checks(
    [small(EnsembleRegressor), small(EnsembleClassifier)],
    expected_failed_checks=lambda estimator: EXPECTED_FAILURES,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_other_rows_change_a_prediction_by_rounding_only(kind):
    X, y = data_for(kind, rows=37)
    model = small(kind).fit(X, y)
    one_by_one = np.concatenate([outputs(model, row[None]) for row in X])
    for other in (one_by_one, outputs(model, X[::-1])[::-1]):
        np.testing.assert_allclose(other, outputs(model, X), atol=1e-5)


def test_column_names_are_checked_as_scikit_learn_does(kind):
    check_dataframe_column_names_consistency(kind.__name__, small(kind))


def test_default_regressor_learns_what_a_line_cannot():
    X, y = make_friedman1(700, n_features=5, noise=0.3, random_state=0)
    X, X_test, y, y_test = train_test_split(X, y, train_size=200, random_state=0)
    assert LinearRegression().fit(X, y).score(X_test, y_test) < 0.8
    assert EnsembleRegressor(random_state=0).fit(X, y).score(X_test, y_test) > 0.96


def test_default_classifier_gives_good_probabilities():
    X, y = load_iris(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.4, random_state=0, stratify=y)
    model = EnsembleClassifier(random_state=0).fit(X, y)
    assert log_loss(y_test, model.predict_proba(X_test)) < 0.2
    assert set(model.study_.table()["status"]) == {"finished"}


def test_useless_columns_cost_the_regressor_little():
    X, y = make_friedman1(1200, n_features=30, noise=1.0, random_state=0)
    X, X_test, y, y_test = train_test_split(
        pd.DataFrame(X).add_prefix("x"), y, train_size=200, random_state=0
    )
    model = EnsembleRegressor(cv=3, random_state=0).fit(X, y)
    table = model.study_.table()
    (kept,) = set(table["inputs"].dropna())
    assert {"x0", "x1", "x3", "x4"} <= set(kept) and len(kept) < 10
    first_round = model.study_[table["inputs"].isna()].ensemble(greedy=True)
    before, after = (m.evaluate(X_test, y_test)["rmse"] for m in (first_round, model.ensemble_))
    assert after - 1 < 0.75 * (before - 1)  # The noise alone gives an error of 1.


def test_the_classifier_drops_useless_columns_of_a_messy_frame_with_weights():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(300, 12))).assign(soil=rng.choice(["clay", "sand"], 300))
    y = np.where((X[3] > 0) ^ (X["soil"] == "clay"), "rich", "poor")
    X.loc[::9, 5], X.columns = np.nan, [*"abcdefghijkl", "soil"]
    folds = KFold(3).split(X)  # It can be read only once.
    model = EnsembleClassifier(cv=folds, random_state=0).fit(X, y, np.arange(300) % 4)
    (kept,) = set(model.study_.table()["inputs"].dropna())
    assert {"d", "soil"} <= set(kept) and len(kept) < 5


def test_the_errors_are_those_of_predicting_with_shuffled_columns():
    X, y = regression(60, targets=2)
    X = pd.DataFrame(X).assign(soil=np.resize(["clay", "peat", "sand"], 60))
    mlps = vn.grid(hidden=[(), (4, 3)], numbers=["robust", "bins"], lr=0.03, epochs=5)
    study, rows = train(mlps, X, y, cv=[(np.arange(40), np.arange(40, 60))]), X[40:]
    shares, order = np.array([0.1, 0.2, 0.3, 0.4]), np.random.default_rng(0).permutation(20)

    def errors(rows):
        predicted = np.tensordot(shares, study.predict(rows), 1)
        return (((predicted - y[40:]) / study[0].scaling.y_spread) ** 2).sum(axis=1)

    choices, x = [[], [0], [4], [1, 3, 4]], study[0].encode(X)
    found, _ = second_round._shuffled_errors(study._record, np.arange(4), shares, x, choices)
    for own, columns in zip(found, choices, strict=True):
        shuffled = rows.copy()
        for column in X.columns[columns]:
            shuffled[column] = rows[column].to_numpy()[order]
        np.testing.assert_allclose(own, errors(shuffled), atol=1e-5)


def test_columns_that_stand_in_for_each_other_are_not_taken_for_useless():
    rng = np.random.default_rng(0)
    signals = rng.normal(size=(100, 2))
    X = np.column_stack([signals[:, 0], signals[:, 1:] + rng.normal(size=(100, 60))])
    y = signals.sum(axis=1) + 0.2 * rng.normal(size=100)
    study = train(vn.MLP(hidden=(), lr=0.03, weight_decay=1.0, optimizer="adam"), X, y, cv=3)
    assert second_round.without_useless_columns(study._record, X) == []
    X[:, 2:] = rng.normal(size=(100, 59))
    study = train(study[0].mlp, X, y, cv=3)
    (again,) = second_round.without_useless_columns(study._record, X)
    assert 0 in again.inputs and len(again.inputs) < 10


def test_a_second_round_that_gains_little_is_dropped(monkeypatch):
    calls, (X, y) = [], make_friedman1(100, n_features=6, noise=3.0, random_state=0)
    monkeypatch.setattr(
        vmapnets.sklearn, "train", lambda *a, **k: calls.append(a) or vn.train(*a, **k)
    )
    assert len(EnsembleRegressor(cv=3, random_state=0).fit(X, y).study_) == 30 and len(calls) == 2


def test_rows_that_several_folds_test_count_once():
    differences = np.random.default_rng(0).normal(size=(2, 50))
    expected = differences.mean(axis=1) / differences.std(axis=1) * np.sqrt(50)
    found = second_round._z_scores(np.tile(differences, 4), np.tile(3 * np.arange(50), 4))
    np.testing.assert_allclose(found, expected)


def test_one_hot_is_tried_where_target_means_are_of_no_use():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"plot": pd.Categorical(np.arange(300) % 15), "rain": rng.normal(size=300)})
    y = rng.normal(size=15)[X["plot"]] * X["rain"]  # Each plot has a slope, and none has a mean.
    summary = EnsembleRegressor(cv=3, random_state=0).fit(X, y).study_.summary()
    again = summary[summary["config"] >= 10]
    assert len(again) == 3 and set(again["categories"]) == {"one_hot"}
    assert again["test_rmse"].max() < summary["test_rmse"][summary["categories"] == "target"].min()


def test_default_work_grows_more_slowly_than_the_data():
    def epochs(rows, one_hot):
        space = default_space(rows, InputWidths(0, one_hot, one_hot, 0))
        return np.array([mlp.epochs for mlp in space])

    for larger in (epochs(10_000, 10), epochs(1000, 1400)):
        np.testing.assert_allclose(larger, epochs(1000, 10) / 2, atol=1)
    assert epochs(10**12, 10).max() == 1


@pytest.mark.parametrize(("columns", "most"), [(300, 6), (50_000, 2)])
def test_a_wide_table_gets_fewer_bins(columns, most):
    space = default_space(100, InputWidths(columns, 0, 0, 0))
    assert max(mlp.bins for mlp in space if mlp.numbers == "bins") == most


@pytest.mark.parametrize(
    ("levels", "classes", "expected"),
    [(10, 2, {"one_hot"}), (12, 3, {"one_hot", "target"}), (12, 15, {"one_hot"})],
)
def test_defaults_try_target_means_where_they_are_fewer_than_the_levels(levels, classes, expected):
    X = pd.DataFrame({"shop": pd.Categorical(np.arange(30) % levels)})
    model = EnsembleClassifier(cv=2, random_state=0, device="cpu").fit(X, np.arange(30) % classes)
    assert {net.mlp.categories for net in model.study_} == expected


def test_defaults_keep_no_huge_table_of_means():
    widths = InputWidths(0, one_hot=20_000, target=1000, means=20_000 * 1000 * 6)
    assert {mlp.categories for mlp in default_space(10**5, widths)} == {"one_hot"}


def test_defaults_withstand_a_wild_cell_in_training_and_in_prediction():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1300, 4))
    y = 2 * X[:, 0] + np.sin(2 * X[:, 1]) + X[:, 2] * X[:, 3] + rng.normal(0, 0.5, len(X))
    wild = X.copy()
    wild[[0, -1], 0] = 9999

    def error(X):
        model = EnsembleRegressor(cv=3, random_state=0, device="cpu").fit(X[:300], y[:300])
        return np.sqrt(np.mean((model.predict(X[300:]) - y[300:]) ** 2))

    with pytest.warns(UserWarning, match="standard deviations from the training rows"):
        harmed = error(wild)
    assert harmed < 1.2 * error(X) < 0.9


def test_pipeline_clone_and_pickle(kind):
    X, y = data_for(kind)
    pipeline = make_pipeline(PCA(), small(kind)).fit(X, y)
    assert pipeline.score(X, y) > 0.8
    for copy in (pickle.loads(pickle.dumps(pipeline)), clone(pipeline).fit(X, y)):
        np.testing.assert_array_equal(outputs(copy, X), outputs(pipeline, X))
        assert len(copy[-1].study_) == len(SMALL) * 3


def test_grid_search_in_two_processes(kind):
    X, y = data_for(kind)
    grid = {"mlps": [vn.MLP(epochs=0), SMALL]}
    searches = [
        GridSearchCV(small(kind, threads=1), grid, cv=2, n_jobs=jobs, error_score="raise").fit(X, y)
        for jobs in (1, 2)
    ]
    assert searches[1].best_params_ == {"mlps": SMALL}
    np.testing.assert_array_equal(*(s.cv_results_["mean_test_score"] for s in searches))


def test_predictions_are_those_of_the_greedy_ensemble():
    X, y = regression()
    model = small(EnsembleRegressor, mlps=[{"epochs": 0}, *SMALL]).fit(X, y)
    np.testing.assert_array_equal(model.predict(X), model.study_.ensemble(greedy=True).predict(X))
    untrained = [net.mlp.epochs == 0 for net in model.ensemble_.nets]
    assert model.ensemble_.weights[untrained].sum() < 0.1


def test_random_state_decides_the_fit_and_keeps_seeds_apart(kind):
    X, y = data_for(kind)
    mlps, folds = vn.grid(hidden=4, epochs=2, seed=range(3)), KFold(2)
    states = 1, np.random.RandomState(1), 2, None
    models = [small(kind, mlps=mlps, cv=folds, random_state=s).fit(X, y) for s in states]
    first, same, *others = (outputs(model, X) for model in models)
    np.testing.assert_array_equal(first, same)
    assert not any(np.allclose(first, other) for other in others)
    assert models[0].study_.table()["seed"].nunique() == 3


def test_only_early_stopping_costs_validation_rows():
    X, y = regression()
    for patience in (None, "auto", 2):
        model = small(EnsembleRegressor, mlps=vn.MLP(4, epochs=3, patience=patience)).fit(X, y)
        table = model.study_.table()
        assert ("val_loss" in table and table["val_loss"].notna().all()) == (patience is not None)


def test_listed_folds():
    X, y = regression()
    folds = list(GroupKFold(4).split(X, groups=np.arange(len(X)) // 10))
    assert small(EnsembleRegressor, cv=folds).fit(X, y).study_.table()["fold"].nunique() == 4


@pytest.mark.parametrize("form", ["pandas", "polars", "objects", "lists"])
def test_text_and_missing_values_are_learned_from(form):
    rng = np.random.default_rng(0)
    colour, size = rng.choice(["red", "green", "blue"], 200), rng.normal(size=200)
    size[::4] = np.nan
    y = 3.0 * (colour == "red") + np.where(np.isnan(size), -4, size)
    columns = {"colour": colour, "size": size}
    X = pl.DataFrame(columns) if form == "polars" else pd.DataFrame(columns)
    if form in ("objects", "lists"):
        X = X.to_numpy() if form == "objects" else X.to_numpy().tolist()
    assert small(EnsembleRegressor).fit(X, y).score(X, y) > 0.99
    assert small(EnsembleClassifier).fit(X, y > 1).score(X, y > 1) > 0.95


def test_several_targets_come_back_in_their_own_units():
    X, y = regression(targets=2)
    y = pd.DataFrame(y * [1e-3, 1e6], columns=["small", "large"])
    model = small(EnsembleRegressor).fit(X, y)
    assert model.predict(X).shape == y.shape
    assert model.score(X, y) > 0.85


def test_rows_without_weight_are_not_learned():
    X, y = regression(200)
    wrong = np.arange(200) % 2 == 0
    model = small(EnsembleRegressor).fit(X, np.where(wrong, 10 - y, y), sample_weight=~wrong)
    assert model.score(X, y) > 0.85


@pytest.mark.parametrize("rows", [2, 3, 7])
def test_defaults_on_tiny_data(kind, rows):
    X, y = regression(rows)[0], np.arange(rows) % 2
    values = outputs(kind(random_state=0, device="cpu").fit(X, y), X)
    assert len(values) == rows
    assert np.isfinite(values).all()


def test_a_class_of_one_row_has_its_column():
    X, y = classification()
    y[0] = "a rare"
    model = small(EnsembleClassifier).fit(X, y)
    assert model.classes_.tolist() == ["a rare", "class 0", "class 1", "class 2"]
    assert model.predict_proba(X)[:, 0].argmax() == 0
    assert model.score(X, y) > 0.8


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"cv": None}, ValueError, "cv must be"),
        ({"cv": 1}, ValueError, "cv"),
        ({"mlps": []}, ValueError, "mlps"),
        ({"mlps": {"lr": 0.1}}, TypeError, "a list of MLPs"),
        ({"mlps": iter(SMALL)}, TypeError, "a list of MLPs"),
        ({"threads": 0}, ValueError, "threads"),
        ({"device": "cpo"}, ValueError, "cpu"),
    ],
)
def test_bad_arguments_are_named_and_leave_no_stale_fit(kind, arguments, error, message):
    X, y = data_for(kind)
    model = small(kind).fit(X, y).set_params(**arguments)
    with pytest.raises(error, match=message):
        model.fit(X, y)
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_missing_or_misaligned_targets_are_refused(kind):
    X, y = data_for(kind)
    X, y = pd.DataFrame(X), pd.Series(y)
    with pytest.raises(ValueError, match="misaligned"):
        small(kind).fit(X, y[::-1])
    with pytest.raises(ValueError, match="NaN"):
        small(kind).fit(X, y.mask(y.index == 3))


def test_ctrl_c_is_not_taken_for_a_fit(monkeypatch):
    class Interrupted:
        def table(self):
            return pd.DataFrame({"status": ["finished", "interrupted"]})

    monkeypatch.setattr(vmapnets.sklearn, "train", lambda *_, **__: Interrupted())
    with pytest.raises(KeyboardInterrupt):
        small(EnsembleRegressor).fit(*regression())
