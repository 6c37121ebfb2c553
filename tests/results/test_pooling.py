"""One ranking over all keys and targets, and the score of each MLP."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import make_scorer, mean_squared_error

import vmapnets as vn
from tests.support import classification, regression, train

XS, YS = map(np.array, zip(*(regression(60, 3, seed=seed) for seed in range(4)), strict=True))
MLPS = vn.grid(hidden=4, lr=[0.001, 0.1, 0.02], epochs=8, batch_size=16, seed=range(2))
UNITS = np.array([1, 2.0**20, 2.0**-10, 1])[:, None]
SQUARED = make_scorer(mean_squared_error, greater_is_better=False)


def each(mlps=MLPS, Xs=XS, ys=YS, **arguments):
    return train(mlps, Xs, ys, per=vn.EACH, **arguments)


def test_the_pooled_score_is_the_mean_of_each_keys_error_in_its_standard_deviations():
    study = each(ys=YS * UNITS)
    table = study.table()
    spreads = [(YS * UNITS)[key, study.rows(i).train].std() for i, key in enumerate(table["key"])]
    table["error"] = table["val_rmse"] / spreads
    by_key = table.pivot_table("error", "config", "key")
    expected, pooled = by_key.mean(axis=1).sort_values(), study.summary(pool=True)
    assert pooled["config"].tolist() == expected.index.tolist() and "key" not in pooled
    np.testing.assert_allclose(pooled["val_rmse"], expected)
    behind = (by_key - by_key.loc[expected.index[0]]).loc[expected.index]
    np.testing.assert_allclose(
        pooled[["gap", "gap_se"]].T, [behind.mean(axis=1), behind.sem(axis=1)], atol=1e-7
    )
    assert study.top(2, pool=True) == [MLPS[2 * config] for config in expected.index[:2]]
    np.testing.assert_allclose(study.scores(), table.groupby("mlp")["error"].mean())
    np.testing.assert_allclose(each(MLPS[2], ys=YS * UNITS).scores(), study.scores()[2], rtol=1e-5)
    with pytest.raises(ValueError, match="pool=True"):
        study.top(1)


@pytest.mark.parametrize(
    ("loss", "metric", "name"),
    [
        ("huber", None, "val_rmse"),
        ("poisson", None, "val_deviance"),
        (vn.Quantiles([0.3, 0.8]), None, "val_pinball"),
        ("mse", "r2", "val_r2"),
        ("mse", "neg_median_absolute_error", "val_neg_median_absolute_error"),
        ("mse", SQUARED, "val_neg_mean_squared_error"),
    ],
)
@pytest.mark.parametrize("problems", ["keys", "targets"])
def test_problems_count_alike_whatever_their_units(loss, metric, name, problems):
    mlps = [replace(mlp, loss=loss) for mlp in MLPS]
    plain, scaled = (
        each(mlps, ys=ys, metric=metric)
        if problems == "keys"
        else train(mlps, XS[0], ys.T, per_target=True, metric=metric)
        for ys in (YS, YS * UNITS)
    )
    pd.testing.assert_frame_equal(plain.summary(pool=True), scaled.summary(pool=True), rtol=1e-4)
    pd.testing.assert_series_equal(plain.scores(), scaled.scores(), rtol=1e-4)
    by_config = plain.scores().to_numpy().reshape(3, 2).mean(axis=1)
    best_first = np.sort(by_config)[:: -1 if metric else 1]
    assert plain.scores().name == name
    np.testing.assert_allclose(plain.summary(pool=True)[name], best_first, rtol=1e-5)


@pytest.mark.parametrize("loss", ["mse", vn.Quantiles([0.3, 0.8])])
def test_each_target_of_a_network_is_pooled_in_its_own_units(loss):
    mlps, Ys = [replace(mlp, loss=loss) for mlp in MLPS[::2]], np.stack([YS, YS**2], axis=2)
    plain, scaled = each(mlps, ys=Ys), each(mlps, ys=Ys * [1, 1024])
    name, summary = plain.scores().name, scaled.summary(pool=True)
    np.testing.assert_allclose(summary[name], np.sort(plain.scores()), rtol=1e-5)
    np.testing.assert_allclose(scaled.summary(name, pool=True)["gap"], summary["gap"], atol=1e-6)


def test_a_key_that_was_constant_in_training_has_no_unit_and_is_left_out():
    sparse = 1e4 * (np.arange(60) == each(MLPS[0]).rows(0).validation[0])
    found = each(MLPS, XS[:3], [YS[0], YS[1], sparse]).scores()
    np.testing.assert_allclose(found, each(MLPS, XS[:2], YS[:2]).scores(), rtol=1e-5)


def test_the_scores_of_one_problem_are_the_tables_means_over_folds():
    X, labels = classification(90)
    for y, metric, name in ((X[:, 0], None, "test_rmse"), (labels, "accuracy", "test_accuracy")):
        study = train(MLPS, X, y, cv=3, metric=metric, keep="scores")
        pd.testing.assert_series_equal(study.scores(), study.table().groupby("mlp")[name].mean())
        pd.testing.assert_frame_equal(study.summary(pool=True), study.summary())
    assert study[[9, 10, 11, 0]].scores().index.tolist() == [3, 0]
    assert study[:0].scores().empty


def test_an_mlp_that_diverged_anywhere_has_no_score_and_ranks_last():
    mlps = vn.grid(hidden=4, optimizer="sgd", lr=[0.01, 1e-9], epochs=10, clip_norm=[None, 0.1])
    with pytest.warns(UserWarning, match="diverged"):
        study = each(mlps, XS * np.array([1, 1, 1, 1e4])[:, None, None], standardize=False)
    has_diverged = (study.table()["status"] == "diverged").groupby(study.table()["mlp"]).mean()
    assert 0 < has_diverged[0] < 1 and study.scores().isna().equals(has_diverged > 0)
    assert study.summary(pool=True)["config"].tolist()[-1] in np.flatnonzero(has_diverged)


def test_a_pruned_mlp_has_its_last_score_and_a_callback_gets_those_so_far():
    seen = []
    study = train(
        MLPS, XS[0], YS[0], prune=vn.Halving(2, 3), callback=lambda s: seen.append(s.scores())
    )
    is_pruned = (study.table()["status"] == "pruned").to_numpy()
    np.testing.assert_allclose(study.scores()[is_pruned], seen[1][is_pruned])
    np.testing.assert_allclose(study.scores(), study.table()["val_rmse"])


def test_keys_without_held_out_rows_are_left_out_with_a_warning():
    study = each(MLPS, [XS[0], XS[1], XS[2, :5]], [YS[0], YS[1], YS[2, :5]])
    with pytest.warns(UserWarning, match="no held-out scores for the keys 2"):
        np.testing.assert_allclose(study.scores(), each(MLPS, XS[:2], YS[:2]).scores(), rtol=1e-5)


def test_what_cannot_be_pooled(tmp_path):
    with pytest.raises(ValueError, match="each key has an MLP of its own"):
        each(dict(enumerate(MLPS[:4]))).top(1, pool=True)
    with pytest.warns(UserWarning, match="no members for some of its keys"):
        each()[1:].scores()
    each(metric=SQUARED).save(tmp_path / "study.npz")
    with pytest.raises(ValueError, match="Pooling needs the metric.* saved by name only"):
        vn.load(tmp_path / "study.npz").scores()
