"""The score columns, against scikit-learn's metrics on each member's own predictions."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm
from sklearn import metrics

import vmapnets as vn
from tests.support import classification, regression, train

X, Y = regression(rows=150, targets=3)
Y = Y * [1, 100, 0.1]
LABELS = classification(rows=150)[1]
WEIGHT = np.random.default_rng(0).integers(0, 5, 150) * 1.5
MLPS = vn.grid(hidden=8, lr=[0.002, 0.03], epochs=8)

# With these, a fold validates on the last quarter of its training rows.
FOLDS = [(np.arange(100), np.arange(100, 150)), (np.arange(70, 150), np.arange(70))]
SPLIT = {"cv": FOLDS, "validation": vn.last(0.25)}


def scored(study):
    """Each member's net, with the rows and the scores of each part."""
    for net, (_, row) in zip(study, study.table().iterrows(), strict=True):
        rows, test = FOLDS[row["fold"]]
        for part, at in (("val_", rows[len(rows) * 3 // 4 :]), ("test_", test)):
            yield net, at, {n.removeprefix(part): row[n] for n in row.index if n.startswith(part)}


def with_holes(y):
    return np.where(np.random.default_rng(1).random(y.shape) < 0.2, np.nan, y)


def by_target(metric, truth, predicted, weight):
    known = ~np.isnan(truth)
    columns = zip(truth.T, predicted.T, known.T, strict=True)
    return np.mean([metric(t[k], p[k], sample_weight=weight[k]) for t, p, k in columns])


@pytest.mark.filterwarnings("ignore:.*missing targets")
@pytest.mark.parametrize("Y", [Y, with_holes(Y)], ids=["whole", "holes"])
@pytest.mark.always_quick
def test_scores_of_values(engine, Y):
    mlps = vn.grid(hidden=8, lr=0.03, epochs=8, loss=["mse", "gaussian"])
    for net, at, row in scored(train(mlps, X, Y, sample_weight=WEIGHT, engine=engine, **SPLIT)):
        predicted = net.predict_dist(X[at])
        for name, metric in (("rmse", metrics.root_mean_squared_error), ("r2", metrics.r2_score)):
            expected = by_target(metric, Y[at], predicted.mean, WEIGHT[at])
            assert row[name] == pytest.approx(expected, rel=1e-4, abs=1e-5)
        if net.mlp.loss == "gaussian":
            nll = np.ma.masked_invalid(-norm.logpdf(Y[at], predicted.mean, predicted.std))
            assert_allclose(row["nll"], np.ma.average(nll, 0, WEIGHT[at]).mean(), rtol=1e-4)
        else:
            assert np.isnan(row["nll"])


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("offset", [0, 1e3])
def test_losses_are_in_standardised_units_and_scores_in_the_users(standardize, offset):
    y = Y[:, 0] + offset
    for net, at, row in scored(train(MLPS, X, y, standardize=standardize, **SPLIT)):
        mse = metrics.mean_squared_error(y[at], net.predict(X[at]))
        assert_allclose(row["rmse"], np.sqrt(mse), rtol=1e-4)
        assert_allclose(row["r2"], 1 - mse / y[at].var(), rtol=1e-4, atol=1e-5)
        if "loss" in row:
            assert_allclose(row["loss"], mse / net.scaling.y_scale[0] ** 2, rtol=1e-4)


@pytest.mark.always_quick
def test_scores_of_classes(engine):
    labels = np.where(np.arange(150) % 11 == 0, None, LABELS)
    with pytest.warns(UserWarning, match="14 missing targets"):
        study = train(MLPS, X, labels, sample_weight=WEIGHT, engine=engine, **SPLIT)
    for net, rows, row in scored(study):
        at = rows[rows % 11 > 0]
        weight = {"sample_weight": WEIGHT[at]}
        loss = metrics.log_loss(LABELS[at], net.predict_proba(X[at]), labels=net.classes, **weight)
        accuracy = metrics.accuracy_score(LABELS[at], net.predict(X[at]), **weight)
        assert_allclose([row["log_loss"], row["accuracy"]], [loss, accuracy], rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*missing targets")
def test_scores_of_several_labels(engine):
    labels = with_holes(1.0 * (np.median(Y, axis=0) < Y))
    labels[::13] = np.nan
    arguments = {"task": "multilabel", "sample_weight": WEIGHT, "engine": engine}
    for net, at, row in scored(train(MLPS, X, labels, **arguments, **SPLIT)):
        proba = net.predict_proba(X[at])
        missing = np.isnan(labels[at])
        loss = np.average(
            [
                by_target(metrics.log_loss, labels[at][:, [t]], proba[:, [t]], WEIGHT[at])
                for t in range(3)
            ],
            weights=WEIGHT[at] @ ~missing,
        )
        is_right = (missing | (labels[at] == net.predict(X[at]))).all(axis=1)
        accuracy = np.average(is_right, weights=WEIGHT[at] * ~missing.all(axis=1))
        assert_allclose([row["log_loss"], row["accuracy"]], [loss, accuracy], rtol=1e-4)


def test_training_scores_use_a_thousand_evenly_spaced_rows(engine):
    X, y = regression(rows=3000)
    study = train(MLPS[0], X, y, validation=None, engine=engine)
    expected = metrics.root_mean_squared_error(y[::3], study[0].predict(X[::3]))
    assert_allclose(study.table()["train_rmse"], expected, rtol=1e-5)


def test_scores_of_more_rows_than_a_block(engine):
    many_X, many_y = regression(rows=70_000)
    held = {"validation": np.arange(100, 70_000), "metric": "neg_mean_absolute_error"}
    study = train(vn.MLP(hidden=8, epochs=1), many_X, many_y, engine=engine, **held)
    errors, row = study[0].predict(many_X[100:]) - many_y[100:], study.table().iloc[0]
    assert_allclose(row["val_rmse"], np.sqrt(np.mean(errors**2)), rtol=1e-4)
    assert_allclose(row["val_neg_mean_absolute_error"], -np.abs(errors).mean(), rtol=1e-4)


def test_the_default_ranking_weighs_targets_of_any_size_alike():
    X = np.random.default_rng(0).normal(size=(200, 3))
    mlps = vn.grid(hidden=(), lr=0.1, epochs=30, inputs=[(0,), (1, 2)])
    study = train(mlps, X, X * [1000, 1, 1])
    assert study.summary()["config"].tolist() == [1, 0]
    assert study.summary(by="val_rmse")["config"].tolist() == [0, 1]


def test_test_rows_rank_before_validation_rows():
    study = train(
        vn.sample(20, hidden=8, epochs=3, lr=lambda r: r.uniform(0.1, 1)), X, Y[:, 0], cv=FOLDS[:1]
    )
    assert study.summary()["test_rmse"].is_monotonic_increasing
    assert not study.summary()["val_rmse"].is_monotonic_increasing


def from_labels(metric, **options):
    return lambda net, X, y, **weight: metric(y, net.predict(X), **options, **weight)


def from_probabilities(metric, columns=slice(None), **options):
    return lambda net, X, y, **weight: metric(
        y, net.predict_proba(X)[:, columns], **options, **weight
    )


def negated(oracle):
    return lambda *arguments, **weight: -oracle(*arguments, **weight)


TARGETS = {
    "value": Y[:, 0] + 20,
    "values": Y,
    "binary": np.where(Y[:, 0] > 5, 1, -1),
    "classes": LABELS,
    "two labels": np.median(Y[:, :2], axis=0) < Y[:, :2],
    "labels": np.median(Y, axis=0) < Y,
}
ORACLES = {
    "r2": from_labels(metrics.r2_score),
    "explained_variance": from_labels(metrics.explained_variance_score),
    "d2_absolute_error_score": from_labels(metrics.d2_absolute_error_score),
    "neg_max_error": lambda net, X, y, sample_weight: (
        -abs(y - net.predict(X))[sample_weight > 0].max()
    ),
    **{
        f"neg_{name}": negated(from_labels(getattr(metrics, name)))
        for name in (
            "mean_absolute_error",
            "mean_squared_error",
            "root_mean_squared_error",
            "mean_absolute_percentage_error",
            "mean_squared_log_error",
            "mean_gamma_deviance",
        )
    },
    "accuracy": from_labels(metrics.accuracy_score),
    "balanced_accuracy": from_labels(metrics.balanced_accuracy_score),
    "matthews_corrcoef": from_labels(metrics.matthews_corrcoef),
    "f1": from_labels(metrics.f1_score),
    "recall": from_labels(metrics.recall_score),
    "f1_micro": from_labels(metrics.f1_score, average="micro"),
    "f1_samples": from_labels(metrics.f1_score, average="samples"),
    "precision_macro": from_labels(metrics.precision_score, average="macro"),
    "jaccard_weighted": from_labels(metrics.jaccard_score, average="weighted"),
    "neg_log_loss": negated(from_probabilities(metrics.log_loss)),
    "neg_brier_score": negated(from_probabilities(metrics.brier_score_loss, 1)),
    "roc_auc_ovr": from_probabilities(metrics.roc_auc_score, multi_class="ovr"),
    "top_k_accuracy": from_probabilities(metrics.top_k_accuracy_score),
    "roc_auc": from_probabilities(metrics.roc_auc_score),
    "average_precision": from_probabilities(metrics.average_precision_score),
    ("binary", "roc_auc"): from_probabilities(metrics.roc_auc_score, 1),
    ("binary", "average_precision"): from_probabilities(metrics.average_precision_score, 1),
}
CASES = {
    "value": "r2 explained_variance d2_absolute_error_score neg_max_error neg_mean_absolute_error "
    "neg_root_mean_squared_error neg_mean_squared_log_error neg_mean_gamma_deviance",
    "values": "neg_mean_squared_error neg_mean_absolute_percentage_error explained_variance",
    "binary": "roc_auc average_precision f1 recall neg_brier_score neg_log_loss matthews_corrcoef",
    "classes": "accuracy balanced_accuracy precision_macro jaccard_weighted roc_auc_ovr "
    "top_k_accuracy",
    "two labels": "roc_auc average_precision f1_micro",
    "labels": "roc_auc average_precision f1_samples accuracy",
}


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind, names in CASES.items() for name in names.split()]
)
def test_a_metric_adds_its_columns_and_ranks(kind, name):
    y, oracle = TARGETS[kind], ORACLES.get((kind, name), ORACLES[name])
    study = train(MLPS, X, y, metric=name, sample_weight=WEIGHT, **SPLIT)
    for net, at, row in scored(study):
        with warnings.catch_warnings(action="ignore"):  # of classes that are never predicted
            expected = oracle(net, X[at], y[at], sample_weight=WEIGHT[at])
        assert row[name] == pytest.approx(expected, rel=1e-4, abs=1e-5)
    for by in (None, f"test_{name}"):
        assert study.summary(by=by)[f"test_{name}"].is_monotonic_decreasing


def test_roc_auc_counts_ties_as_half():
    coarse, y = np.sign(X[:, :2]), TARGETS["binary"]
    for net, at, row in scored(train(MLPS, coarse, y, metric="roc_auc", **SPLIT)):
        ranks = net.predict_proba(coarse[at])[:, 1].round(5)
        assert_allclose(row["roc_auc"], metrics.roc_auc_score(y[at], ranks))


@pytest.mark.parametrize(
    ("name", "metric", "sign"),
    [
        ("neg_mean_absolute_error", metrics.mean_absolute_error, -1),
        ("explained_variance", metrics.explained_variance_score, 1),
    ],
)
def test_a_metric_leaves_out_missing_targets_one_by_one(name, metric, sign):
    holes = with_holes(Y)
    with pytest.warns(UserWarning, match="missing targets"):
        study = train(MLPS, X, holes, metric=name, sample_weight=WEIGHT, **SPLIT)
    for net, at, row in scored(study):
        expected = sign * by_target(metric, holes[at], net.predict(X[at]), WEIGHT[at])
        assert row[name] == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_a_metric_for_each_target():
    labels = TARGETS["labels"]
    study = train(MLPS[1], X, labels, per_target=True, metric="f1", cv=FOLDS[:1])
    expected = metrics.f1_score(labels[100:], study.predict(X[100:])[0], average=None)
    assert_allclose(study.table()["test_f1"], expected)


def test_counts_of_zero_reach_a_metric_as_zero():
    counts = np.random.default_rng(1).poisson(2, 150).astype(float)
    mlp, name = vn.MLP(hidden=(), lr=0.05, epochs=40), "neg_mean_poisson_deviance"
    scores = train(mlp, X, counts, metric=name, cv=30, validation=None).table()[f"test_{name}"]
    assert scores.notna().all()


@pytest.mark.parametrize("name", ["roc_auc", "roc_auc_ovr"])
def test_a_metric_is_nan_in_a_fold_that_lacks_a_class(name):
    y = TARGETS["binary"]
    lone = np.flatnonzero(y == 1)[:10]
    folds = [FOLDS[0], (np.setdiff1d(np.arange(150), lone), lone)]
    study = train(MLPS, X, y, metric=name, cv=folds)
    assert study.table()[f"test_{name}"].isna().tolist() == [False, True] * 2
    assert study.summary()[f"test_{name}"].notna().all()


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        ("binary", "roc_acu", "roc_auc"),
        ("value", metrics.r2_score, r"make_scorer\(r2_score\)"),
        ("value", "accuracy", "cannot score this regression"),
        ("classes", "r2", "cannot score this classification"),
        ("classes", "roc_auc", "cannot score this classification"),
        ("classes", "f1", "cannot score this classification"),
        ("labels", "balanced_accuracy", "cannot score this multilabel"),
    ],
)
def test_a_metric_that_does_not_fit_is_refused(kind, name, message):
    with pytest.raises(ValueError, match=message):
        train(MLPS, X, TARGETS[kind], metric=name)
