"""Gaps, leaders and importance, on effects that are known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import loguniform, uniform

import vmapnets as vn
from tests.support import classification, regression, train

X, Y = regression()
MLPS = vn.grid(hidden=4, lr=[0.003, 0.1, 0.02], epochs=5, seed=range(3))


def test_sample_repeats_each_configuration_with_its_seeds():
    fields = {"lr": loguniform(1e-3, 1), "hidden": [(2,), (3,)]}
    expected = [replace(mlp, seed=seed) for mlp in vn.sample(4, **fields) for seed in range(3)]
    assert vn.sample(4, seeds=3, **fields) == expected
    with pytest.raises(ValueError, match="not both"):
        vn.sample(4, seeds=3, seed=[1, 2])
    with pytest.raises(MemoryError):
        vn.sample(10**6, seeds=10**9)


@pytest.mark.parametrize(("by", "sign"), [(None, 1), ("test_r2", -1)])
def test_the_gap_and_its_error_by_hand_for_each_key(by, sign):
    study = train(MLPS, X, Y, cv=4, per=np.arange(120) % 2)
    table, summary = study.table(), study.summary(by)
    for key, rows in summary.groupby("key"):
        scores = sign * table[table["key"] == key][by or "test_rmse"].to_numpy().reshape(3, 3, 4)
        apart = (scores - scores[rows["config"].iloc[0]])[rows["config"]]  # config, seed, fold
        variance = apart.mean(axis=1).var(axis=1, ddof=1) * (1 / 4 + 1 / 3)
        variance += apart.mean(axis=2).var(axis=1, ddof=1) / 3
        np.testing.assert_allclose(rows["gap"], apart.mean(axis=(1, 2)), atol=1e-9)
        np.testing.assert_allclose(rows["gap_se"], np.sqrt(variance), atol=1e-9)


@pytest.mark.parametrize("metric", [None, "neg_median_absolute_error"])
def test_without_folds_the_error_has_a_jackknife_over_the_validation_rows(metric):
    study = train(MLPS, X[:80], Y[:80], validation=(X[80:], Y[80:]), metric=metric)
    errors, summary = np.abs(study.predict(X[80:]) - Y[80:]).reshape(3, 3, 40), study.summary()

    def apart(rows):
        own = errors[summary["config"]][..., rows]
        scores = np.median(own, axis=2) if metric else np.sqrt(np.mean(own**2, axis=2))
        return scores - scores[0]

    without = [apart(np.arange(40) % 10 != part).mean(axis=1) for part in range(10)]
    variance = 9 * np.var(without, axis=0) + apart(slice(None)).var(axis=1, ddof=1) / 3
    np.testing.assert_allclose(summary["gap_se"], np.sqrt(variance), rtol=1e-3)


def test_the_error_is_nan_where_nothing_pairs():
    assert train(MLPS[::3], X, Y).summary()["gap_se"].isna().all()
    apart = [replace(mlp, seed=i) for i, mlp in enumerate(MLPS)]
    assert train(apart, X, Y).summary()["gap_se"].isna().tolist() == [False, True, True]
    assert train(apart, X, Y, cv=2).summary()["gap_se"].notna().all()
    summary = train(MLPS, *classification(), metric="f1_macro").summary()
    np.testing.assert_allclose(summary["gap"], summary["val_f1_macro"][0] - summary["val_f1_macro"])
    assert summary["gap_se"].notna().all() and train(MLPS, X, Y)[:0].summary().empty


@pytest.mark.parametrize(("cv", "seeds"), [(5, 1), (5, 3), (None, 3)])
def test_between_truly_equal_configurations_a_gap_of_two_errors_is_rare(cv, seeds):
    """Each key is a data set of its own, in which two columns are equally good."""
    rng = np.random.default_rng(0)
    y, per = rng.normal(size=200 * 60), np.arange(200 * 60) // 60
    x = y[:, None] + rng.normal(size=(len(y), 3)) * [1, 1, 30]
    mlps = vn.grid(hidden=4, inputs=[(0,), (1,), (2,)], lr=0.05, epochs=20, seed=range(seeds))
    study = train(mlps, x, y, per=per, cv=cv, validation=None if cv else 0.5)
    config = study.table()["config"]
    equal, unequal = (study[config != c].summary()[1::2] for c in (2, 1))
    assert (equal["gap"] > 2 * equal["gap_se"]).mean() < 0.1
    assert (unequal["gap"] > 2 * unequal["gap_se"]).mean() > 0.4


def test_top_has_the_first_mlp_of_the_best_configurations():
    study = train(MLPS, X, Y)
    expected = [MLPS[3 * config] for config in study.summary()["config"]]
    assert study.top(2) == expected[:2] and study.top(99) == expected != MLPS[::3]
    with pytest.raises(ValueError, match="each key or target has its own"):
        train(MLPS, X, Y, per=np.arange(120) % 2).top(1)


def test_importance_finds_planted_effects_and_gives_dummies_nearly_none():
    # Adam ignores momentum, and so small a change of scale only adds noise.
    dummies = {"momentum": uniform(0, 0.9), "init_scale": uniform(1, 0.01)}
    effects = {"lr": loguniform(1e-3, 1e-1), "inputs": [(0, 1, 2, 3), (0, 3)]}
    mlps = vn.sample(120, hidden=8, epochs=30, seed=range(999), **effects, **dummies)
    found = train(mlps, X, Y).importance()
    assert set(found.index[:2]) == set(effects) and found.is_monotonic_decreasing
    assert found.sum() == pytest.approx(1) and found[list(effects)].min() > 0.1
    assert found[list(dummies)].max() < 0.04


def test_on_a_grid_importance_is_the_share_of_the_variance():
    mlps = vn.grid(hidden=(), lr=[0.1, 0.01], epochs=[10, 11, 12], momentum=[0, 0.5], patience=None)
    study = train(mlps, X, Y, per=np.arange(120) % 2)
    assert study.importance(by="epochs_run").to_dict() == {"epochs": 1, "lr": 0, "momentum": 0}
    study = train(mlps, X, Y)
    scores = study.table()["val_rmse"].to_numpy().reshape(2, 3, 2)
    effects = np.array([scores.var(axis=axis).mean() for axis in range(3)])
    found = study.importance()[["lr", "epochs", "momentum"]]
    np.testing.assert_allclose(found, effects / effects.sum(), atol=0.02)


def test_members_that_blow_up_do_not_hide_the_other_effects():
    rates = [0.03, 0.05, 0.07, 0.1, 2.0, 1e9]
    mlps = vn.grid(hidden=(), optimizer="sgd", lr=rates, inputs=[None, (1,)], epochs=10)
    with pytest.warns(UserWarning, match="diverged"):
        found = train(mlps, X, Y).importance()
    assert found.index[0] == "lr" and found["inputs"] > 0.02


def test_importance_needs_something_to_explain():
    with pytest.raises(ValueError, match="Vary a field other than the seed"):
        train(MLPS[:3], X, Y).importance()
    with pytest.raises(ValueError, match="same score"):
        train(vn.grid(hidden=(), epochs=1, momentum=[0, 0.5]), X, Y).importance()
