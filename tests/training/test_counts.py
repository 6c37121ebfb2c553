"""The Poisson loss, against scikit-learn."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import mean_poisson_deviance, r2_score, root_mean_squared_error
from sklearn.model_selection import TimeSeriesSplit

import vmapnets as vn
from tests.support import assert_same_members, train

MLP = vn.MLP(hidden=8, loss="poisson", lr=0.02, epochs=8)


def counts(rows=400, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 3))
    return X, rng.poisson(np.exp(X @ [0.9, -0.5, 0.0] + 0.3)).astype(float)


X, Y = counts()
HELD = np.arange(len(X)) % 4 == 0


@pytest.mark.parametrize(("unit", "standardize"), [(1, True), (0.37e6, True), (1, False)])
def test_a_linear_member_matches_poisson_regressor(engine, unit, standardize):
    weight = np.random.default_rng(0).uniform(0.5, 2, len(X))
    mlp = replace(MLP, hidden=(), lr=0.1, schedule="cosine", batch_size=None, epochs=400)
    given = {"sample_weight": weight, "validation": None, "standardize": standardize}
    net = train(mlp, X, unit * Y, engine=engine, **given)[0]
    expected = PoissonRegressor(alpha=0, tol=1e-9).fit(X, Y, weight).predict(X) * unit
    for found in (net.predict(X), net(X), [net(row) for row in X]):
        np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_poisson_and_squared_error_share_a_call(engine):
    mlps = [MLP, replace(MLP, loss="mse"), replace(MLP, loss="gaussian")]
    study = train(mlps, X, Y, engine=engine, validation=HELD)
    for i, mlp in enumerate(mlps):
        assert_same_members(study[[i]], train(mlp, X, Y, engine=engine, validation=HELD), 1e-4)
    predicted, table = study.predict(X[HELD]), study.table()
    assert (predicted[0] > 0).all() and (predicted[1] < 0).any()
    for name, score in (("val_rmse", root_mean_squared_error), ("val_r2", r2_score)):
        np.testing.assert_allclose(table[name], [score(Y[HELD], p) for p in predicted], rtol=1e-4)
    expected = [mean_poisson_deviance(Y[HELD], predicted[0]), np.nan, np.nan]
    np.testing.assert_allclose(table["val_deviance"], expected, rtol=1e-4)
    assert table["val_nll"].isna().tolist() == [True, True, False]
    assert study.summary()["val_rmse"].is_monotonic_increasing
    np.testing.assert_allclose(study.ensemble().predict(X[HELD]), predicted.mean(axis=0))


def test_scores_of_several_weighted_targets_and_a_metric(engine):
    y, weight = np.c_[Y, 50 * counts(seed=1)[1]], np.linspace(0.1, 2, len(X))
    given = {"sample_weight": weight, "metric": "neg_mean_poisson_deviance", "validation": HELD}
    study = train(MLP, X, y, engine=engine, **given)
    pairs = zip(y[HELD].T, study[0].predict(X[HELD]).T, strict=True)
    expected = np.mean([mean_poisson_deviance(*p, sample_weight=weight[HELD]) for p in pairs])
    found = study.table().loc[0, ["val_deviance", "val_neg_mean_poisson_deviance"]]
    np.testing.assert_allclose(found.to_numpy(float), [expected, -expected], rtol=1e-4)


def test_ranking_pruning_and_the_greedy_ensemble_go_by_the_deviance():
    mlps = vn.grid(
        hidden=8, loss="poisson", lr=np.geomspace(0.01, 0.3, 27), epochs=3, patience=None
    )
    study = train(mlps, X, Y, validation=HELD)
    deviances = [mean_poisson_deviance(Y[HELD], p) for p in study.predict(X[HELD])]
    order = np.argsort(deviances)
    assert study.summary()["config"].tolist() == order.tolist()
    assert set(order[:9]) != set(study.table()["val_rmse"].argsort()[:9])
    longer = [replace(mlp, epochs=4) for mlp in mlps]
    pruned = train(longer, X, Y, validation=HELD, prune=vn.Halving(3, 3))
    assert set(np.flatnonzero(pruned.table()["status"] == "finished")) == set(order[:9])
    greedy = study.ensemble(greedy=True)
    assert mean_poisson_deviance(Y[HELD], greedy.predict(X[HELD])) < min(deviances)


def test_the_noise_is_that_of_a_poisson_count():
    study = train([MLP, replace(MLP, seed=1)], X, Y)
    found, each = study.ensemble().predict_dist(X), study.predict(X)
    np.testing.assert_allclose(found.noise_std**2, each.mean(axis=0))
    np.testing.assert_allclose(found.std**2, each.mean(axis=0) + each.var(axis=0))


def test_a_key_that_never_sold_predicts_zero_and_leaves_the_others_alone(engine):
    per = np.arange(len(X)) % 2
    study = train([MLP, replace(MLP, lr=0.05)], X, Y * per, per=per, engine=engine)
    assert set(study.table()["status"]) == {"finished"}
    for model in (study.best(), study.ensemble(greedy=True)):
        found = model.predict(X, per)
        assert not found[::2].any() and (found[1::2] > 0).all()
    assert not study[0](X).any()


def test_counts_that_begin_in_train_more_are_learned():
    study = train(MLP, X, 0 * Y, validation=None).train_more(X, Y, epochs=30)
    alone = train(replace(MLP, epochs=30), X, Y, validation=None)
    found, expected = (mean_poisson_deviance(Y, s[0].predict(X)) for s in (study, alone))
    assert found < 1.1 * expected


def test_whole_numbers_are_counts_and_not_classes():
    study = train(MLP, X, np.minimum(Y, 1).astype(int))
    assert study.task == "regression"


def test_negative_counts_are_an_error_wherever_they_come_in():
    bad = np.where(np.arange(len(Y)) == 7, -1, Y)
    study, message = train(MLP, X, Y), "has -1 in row 7, and loss='poisson' takes no negative"
    calls = [
        lambda: train([replace(MLP, loss="mse"), MLP], X, bad),
        lambda: vn.plan(MLP, X, bad),
        lambda: train(MLP, X, Y, validation=(X, bad)),
        lambda: study.train_more(X, bad, epochs=1),
        lambda: study.refit(X, bad),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(ValueError, match=f"Column 'returns' of y {message}"):
        train(MLP, X, pd.DataFrame({"sales": Y, "returns": bad}))


def test_only_the_keys_with_this_loss_need_counts():
    per = np.where(np.arange(len(X)) % 2, "sales", "temperature")
    mlps, y = (
        {"sales": MLP, "temperature": replace(MLP, loss="mse")},
        np.where(per == "sales", Y, -Y),
    )
    study = train(mlps, X, y, per=per)
    assert set(study.train_more(X, y, per=per, epochs=1).table()["status"]) == {"finished"}
    with pytest.raises(ValueError, match="has -1 in row 7"):
        train(mlps, X, np.where(np.arange(len(X)) == 7, -1, y), per=per)


def test_a_far_row_without_a_count_harms_nobody(engine):
    far, gap = X.copy(), Y.copy()
    far[5], gap[5] = [5000, -5000, 0], np.nan
    mlps = [replace(MLP, hidden=(), seed=seed, batch_size=None) for seed in range(4)]
    with pytest.warns(UserWarning, match="missing"):
        near, found = (
            train(mlps, x, gap, standardize=False, validation=None, engine=engine) for x in (X, far)
        )
    assert set(found.table()["status"]) == {"finished"}
    np.testing.assert_allclose(found.predict(X), near.predict(X), rtol=1e-5)


def test_counts_that_were_all_zero_start_from_their_new_mean():
    rare = 1.0 * (np.arange(len(X)) < 8)
    old, new = np.c_[0 * Y, 0 * Y + 5, Y], np.c_[rare, Y, Y]
    study = train(MLP, X, old, validation=None)
    expected = study[0].predict(X) + np.array([rare.mean(), 0, 0])
    np.testing.assert_allclose(
        study.train_more(X, new, epochs=0)[0].predict(X), expected, rtol=1e-5
    )


def test_folds_of_other_sizes_of_count_rank_as_the_table_shows():
    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(size=300), np.linspace(-3, 3, 300)]
    y = rng.poisson(np.exp(1 + 0.5 * x[:, 0] + x[:, 1]))
    mlps = vn.grid(hidden=[(), (8,)], loss="poisson", lr=[0.003, 0.03, 0.1], epochs=30)
    assert (
        train(mlps, x, y, cv=TimeSeriesSplit(4)).summary()["test_deviance"].is_monotonic_increasing
    )


def test_a_huge_mean_has_its_spread():
    net = train(replace(MLP, hidden=()), X, Y)[0]
    found = net.predict_dist([[600.0, 0, 0]])
    assert found.mean > 1e160
    np.testing.assert_allclose(found.std**2, found.mean)
