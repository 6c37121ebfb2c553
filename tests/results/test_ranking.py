"""A score that is undefined, infinite or tied never picks a winner in silence."""

import pickle
import warnings

import numpy as np
import pytest

import vmapnets as vn
from tests.support import regression, train

X, Y = regression(300, 3)
RATES = [1e-6, 2e-2]  # the untrained network comes first
MLPS = vn.grid(hidden=16, lr=RATES, epochs=40, patience=None)
SKEWED = np.maximum(100 + 40 * X[:, 0], 0) + 1  # which a good linear fit takes under zero
WITH_ONES = np.c_[X, np.ones(300)]  # of which the first network reads only the ones
LINEAR = [
    vn.MLP(hidden=(), lr=rate, epochs=40, patience=None, inputs=inputs)
    for rate, inputs in zip(RATES, [(3,), None], strict=True)
]
LOG_ERROR = "neg_root_mean_squared_log_error"


def rates(ensemble):
    return {net.mlp.lr for net in ensemble.nets}


def upper_decile(outputs, targets):
    error = targets - outputs
    return (error * (0.9 - (error < 0))).mean()


def pinball(predicted, y):
    return np.mean(np.maximum(0.9 * (y - predicted), 0.1 * (predicted - y)), axis=-1)


@pytest.mark.parametrize("saved", [False, True])
def test_a_metric_that_fails_on_the_good_network_gives_way_to_rmse(engine, saved, tmp_path):
    study = train(LINEAR, WITH_ONES, SKEWED, metric=LOG_ERROR, engine=engine)
    assert study.table()[f"val_{LOG_ERROR}"].isna().tolist() == [False, True]
    if saved:
        study.save(tmp_path / "study.npz")
        study = vn.load(tmp_path / "study.npz")
    calls = study.best, lambda: study.ensemble(top=1), lambda: study.refit(WITH_ONES, SKEWED)
    for call in calls:
        with pytest.warns(UserWarning, match="1 of 2 members.*RMSE.*Logarithmic Error") as caught:
            assert rates(call()) == {RATES[1]}
        assert len(caught) == 1
    with pytest.warns(UserWarning, match="ranked by RMSE"):
        assert study.summary()["lr"][0] == RATES[1]


def test_only_the_key_that_the_metric_fails_on_gives_way():
    per, y = np.repeat(["skewed", "tame"], 300), np.r_[SKEWED, Y]
    study = train(LINEAR, np.r_[WITH_ONES, WITH_ONES], y, per=per, metric=LOG_ERROR)
    with pytest.warns(UserWarning, match="for the keys 'skewed' are ranked by RMSE"):
        assert rates(study.best()) == {RATES[1]}


def test_pruning_gives_way_too_and_warns_once():
    with pytest.warns(UserWarning, match="ranked by RMSE") as caught:
        study = train(LINEAR, WITH_ONES, SKEWED, metric=LOG_ERROR, prune=vn.Halving(10, 2))
    assert len(caught) == 1 and study.table()["status"].tolist() == ["pruned", "finished"]


def test_a_metric_that_is_undefined_on_the_test_rows_does_not_move_to_other_rows():
    labels = np.median(Y) < Y
    folds = [(np.arange(100, 300), np.flatnonzero(labels[:100]))]
    study = train(MLPS, X, labels, cv=folds, metric="roc_auc")
    with pytest.warns(UserWarning, match="ranked by log loss.*one class"):
        assert rates(study.best()) == {RATES[1]}


def test_a_fold_that_no_configuration_has_a_score_on_is_left_out():
    labels = np.median(Y) < Y
    tests = np.flatnonzero(labels[:100]), np.arange(100)
    study = train(MLPS, X, labels, cv=[(np.arange(100, 300), t) for t in tests], metric="roc_auc")
    assert rates(study.best()) == {RATES[1]}


@pytest.mark.parametrize("arguments", [{"metric": "recall"}, {}])
def test_a_tie_is_settled_by_the_default_score(arguments):
    labels, held = np.quantile(Y, 0.9) < Y, np.quantile(Y, 0.2) > Y  # no positive is held out
    mlps = vn.grid(hidden=(), lr=[0.05, 0.2], epochs=60, patience=None)
    study = train(mlps, X, labels, validation=held, **arguments)
    table = study.table()
    assert table["val_accuracy"].nunique() == 1 and table["val_log_loss"].is_monotonic_decreasing
    assert rates(study.best(None if arguments else "val_accuracy")) == {0.2}


def with_absurd_target():
    y = Y.copy()
    y[-1] = 1e30
    return y


def test_with_every_score_infinite_choosing_is_an_error(engine):
    study = train(MLPS, X, with_absurd_target(), validation=vn.last(0.2), engine=engine)
    assert set(study.table()["status"]) == {"finished"}  # the row is at fault, not the networks
    for choose in (study.best, lambda: study.ensemble(top=1), lambda: study.refit(X, Y)):
        with pytest.raises(ValueError, match="nothing to rank.*infinite"):
            choose()
    with pytest.warns(UserWarning, match="nothing to rank"):
        assert len(study.summary()) == 2
    assert len(study.ensemble()) == 2 and len(study[1:].best()) == 1 and "finished" in repr(study)


def test_greedy_with_every_output_infinite_is_an_error():
    x = X * [1, 1, 1e-9]
    x[-1, 2] = 1e38
    study = train(MLPS, x, Y, validation=vn.last(0.2))
    with pytest.raises(ValueError, match="nothing to rank.*infinite"):
        study.ensemble(greedy=True)


def test_one_key_with_nothing_to_rank_by_is_named():
    per = np.repeat(["sound", "absurd"], 150)
    study = train(MLPS, X, with_absurd_target(), per=per, validation=vn.last(0.2))
    with pytest.warns(UserWarning, match="nothing to rank.*for the keys 'absurd'"):
        assert rates(study.best()["sound"]) == {RATES[1]}


def test_pruning_stops_nobody_where_it_cannot_tell():
    study = train(MLPS, X, with_absurd_target(), validation=vn.last(0.2), prune=vn.Halving(2, 2))
    assert set(study.table()["status"]) == {"finished"}


@pytest.mark.parametrize(
    "rows", [{"validation": vn.last(0.2)}, {"cv": [(range(240), range(240, 300))]}]
)
def test_greedy_on_rows_of_no_weight_is_an_error(rows):
    study = train(MLPS, X, Y, sample_weight=np.arange(300) < 240, **rows)
    with pytest.raises(ValueError, match="weight above zero"):
        study.ensemble(greedy=True)


@pytest.fixture(scope="module")
def quantile_study():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 3))
    y = x[:, 0] / 2 + rng.normal(size=1500)
    mlps = vn.grid(hidden=8, loss=upper_decile, lr=[1e-4, 3e-4, 2e-2], epochs=30, patience=None)
    return train(mlps, x, y, cv=[(np.arange(1000), np.arange(1000, 1500))]), x, y


def test_a_study_of_one_own_loss_is_ranked_by_it(quantile_study):
    study, x, y = quantile_study
    table, unit = study.table(), study[0].scaling.y_scale
    expected = pinball(study.predict(x[1000:]), y[1000:]) / unit
    np.testing.assert_allclose(table["test_loss"], expected, rtol=1e-4)
    assert table["test_rmse"].idxmax() == expected.argmin() == 2
    assert rates(study.best()) == {2e-2} and "test_loss" in repr(study)
    for ensemble in (study.best(), study.ensemble(greedy=True)):
        assert (y[1000:] < ensemble.predict(x[1000:])).mean() == pytest.approx(0.9, abs=0.04)
    mixed = study.ensemble(greedy=True).predict(x[1000:])
    assert pinball(mixed, y[1000:]) / unit <= expected.min() * (1 + 1e-5)


def test_a_saved_own_loss_still_ranks(quantile_study, tmp_path):
    study = quantile_study[0]
    study.save(tmp_path / "study.npz")
    loaded = vn.load(tmp_path / "study.npz")
    assert rates(loaded.best()) == rates(pickle.loads(pickle.dumps(study)).best()) == {2e-2}
    with pytest.warns(UserWarning, match="'upper_decile' was saved by name only"):
        assert rates(loaded.ensemble(greedy=True)) == {2e-2}


def test_pruning_goes_by_an_own_loss(quantile_study):
    study, x, y = quantile_study
    pruned = train([net.mlp for net in study], x, y, prune=vn.Halving(15, 3))
    assert pruned.table()["status"].tolist() == ["pruned", "pruned", "finished"]


def test_beside_another_loss_an_own_loss_is_ranked_by_rmse(quantile_study):
    _, x, y = quantile_study
    mlps = vn.grid(hidden=8, loss=[upper_decile, "mse"], lr=2e-2, epochs=30, patience=None)
    assert train(mlps, x, y).best().nets[0].mlp.loss == "mse"


def test_weights_too_large_for_a_score_have_diverged(engine):
    mlps = vn.grid(
        hidden=(), optimizer="sgd", lr=[1e25, 0.1], epochs=1, batch_size=None, patience=None
    )
    with pytest.warns(UserWarning, match="1 of 2 members diverged"):
        study = train(mlps, X, Y, engine=engine)
    assert study.table()["status"].tolist() == ["diverged", "finished"]
    assert np.isnan(study.table()["val_rmse"][0]) and len(study.ensemble()) == 1


@pytest.mark.parametrize("factor", [1e308, 1 + 1e-12])
def test_any_factor_of_halving_leaves_a_winner(factor):
    mlps = vn.grid(hidden=16, lr=RATES, epochs=2**31 - 1, patience=2)
    with warnings.catch_warnings(action="error"):
        study = train(mlps[1:] * 2, X, Y, prune=vn.Halving(2, factor))
    assert set(study.table()["status"]) == {"early_stopped"}
    study = train(MLPS, X, Y, prune=vn.Halving(2, factor))
    assert study.table()["status"].tolist() == ["pruned" if factor > 2 else "finished", "finished"]


@pytest.mark.parametrize("kind", [vn.Study, vn.Net])
def test_results_are_not_made_by_hand(kind):
    parts = [train(MLPS[0], X, Y)] * 2
    with pytest.raises(TypeError, match="cannot be made from a list"):
        kind(parts)


def test_the_metrics_column_gives_way_as_the_metric_does():
    study = train(LINEAR, WITH_ONES, SKEWED, metric=LOG_ERROR)
    with pytest.warns(UserWarning, match="ranked by RMSE"):
        assert rates(study.best(by=f"val_{LOG_ERROR}")) == {RATES[1]}


def test_old_validation_scores_of_pruned_members_do_not_win_after_training_on():
    more = train(MLPS, X[:200], Y[:200], prune=vn.Halving(5, 2)).train_more(X, Y, epochs=1)
    with pytest.warns(UserWarning, match="ranked on their training rows"):
        assert rates(more.best()) == {RATES[1]}
