"""Successive halving, against the rule worked out by hand from the curves of a full run."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import vmapnets as vn
from bench.datasets import uci
from bench.quality import halving
from tests.support import assert_same_members, classification, flat, regression, train

X, y = regression()
RULE = vn.Halving(min_epochs=2, factor=3)
RATES = np.geomspace(1e-4, 0.3, 12)
MLPS = vn.grid(hidden=8, lr=RATES, epochs=20, patience=None, seed=[0, 1])


def expected_ends(errors, rungs=(2, 6, 18), factor=3):
    """Each configuration's last epoch, from its errors: (configurations, epochs)."""
    ends, left = np.full(len(errors), errors.shape[1]), np.arange(len(errors))
    for epoch in rungs:
        ranked, kept = left[np.argsort(errors[left, epoch - 1])], math.ceil(len(left) / factor)
        left, ends[ranked[kept:]] = ranked[:kept], epoch
    return ends


def test_pruning_changes_only_where_a_member_stops(engine):
    full, pruned = (train(MLPS, X, y, prune=rule, engine=engine) for rule in (None, RULE))
    rmse = np.sqrt(full.history["val_loss"])
    ends = expected_ends(rmse.reshape(12, 2, 20).mean(axis=1)).repeat(2)
    table = pruned.table()
    assert_array_equal(table["epochs_run"], ends)
    assert_array_equal(table["status"], np.where(ends < 20, "pruned", "finished"))
    for name, curves in full.history.items():
        cut = np.where(np.arange(20) < ends[:, None], curves, np.nan)
        assert_allclose(pruned.history[name], cut, rtol=1e-3)
    assert_same_members(pruned[ends == 20], full[ends == 20], 1e-3)
    shorter = train(vn.MLP(hidden=8, lr=RATES[0], epochs=2, patience=None), X, y)
    assert_allclose(flat(pruned[0]), flat(shorter[0]), atol=1e-5)
    assert_allclose(table["val_rmse"][0], shorter.table()["val_rmse"][0], rtol=1e-4)


def test_each_key_target_and_fold_has_its_own_contest():
    X, Y = regression(rows=160, targets=2)
    arguments = {"per": np.arange(160) % 2, "per_target": True, "cv": 2}
    rmse = np.sqrt(train(MLPS[::2], X, Y, **arguments).history["val_loss"]).reshape(12, 8, 20)
    ends = train(MLPS[::2], X, Y, prune=RULE, **arguments).table()["epochs_run"].to_numpy()
    expected = np.array([expected_ends(rmse[:, contest]) for contest in range(8)])
    assert_array_equal(ends.reshape(12, 8).T, expected)
    assert len(np.unique(expected, axis=0)) > 1


def test_test_rows_do_not_decide_who_is_pruned():
    cv = [(np.arange(90), np.arange(90, 120))]
    other = np.where(np.arange(120) < 90, y, -y)
    assert_same_members(*(train(MLPS, X, values, cv=cv, prune=RULE) for values in (y, other)))


def test_pruning_follows_the_metric():
    X, labels = classification(rows=300, classes=2)
    mlps = vn.grid(hidden=8, lr=np.geomspace(1e-3, 3, 12), epochs=2, patience=None)
    at_rung = train(mlps, X, labels, metric="roc_auc").table()["val_roc_auc"]
    longer = vn.grid(hidden=8, lr=np.geomspace(1e-3, 3, 12), epochs=3, patience=None)
    goes_on = train(longer, X, labels, metric="roc_auc", prune=RULE).table()["status"] == "finished"
    assert goes_on.sum() == 4
    assert at_rung[goes_on].min() >= at_rung[~goes_on].max()


def test_a_factor_need_not_be_whole():
    full = train(MLPS[::2], X, y).history["val_loss"]
    table = train(MLPS[::2], X, y, prune=vn.Halving(8, 1.5)).table()
    assert_array_equal(table["epochs_run"], expected_ends(full, (8, 12, 18), 1.5))


@pytest.mark.parametrize("keep", ["all", "weights", "scores"])
def test_pruned_configurations_rank_last_and_join_no_ensemble(keep):
    study = train(MLPS, X, y, prune=RULE, keep=keep)
    summary = study.summary()
    assert summary["failures"].tolist() == [0] + [2] * 11
    assert summary["val_rmse"].notna().all()
    if keep != "scores":
        assert {net.mlp.lr for net in study.ensemble().nets} == {summary["lr"][0]}
        assert np.isfinite(study.predict(X)).all()


def test_a_configuration_that_has_ended_keeps_its_status():
    mlps = [
        *MLPS[::2],
        vn.MLP(hidden=8, lr=1e-6, epochs=2),
        vn.MLP(hidden=8, optimizer="sgd", lr=1e20),
    ]
    with pytest.warns(UserWarning, match="diverged"):
        status = train(mlps, X, y, prune=RULE).table()["status"].tolist()
    assert status[-2:] == ["finished", "diverged"]
    assert "finished" in status[:-2]


def test_a_lone_configuration_is_never_pruned():
    assert_same_members(train(MLPS[-2:], X, y, prune=RULE), train(MLPS[-2:], X, y))


def test_pruning_needs_validation_rows():
    with pytest.raises(ValueError, match="prune needs validation rows"):
        train(MLPS, X, y, prune=RULE, validation=None)
    with pytest.warns(UserWarning, match="small") as caught:
        table = train(MLPS, X, y, prune=RULE, per=np.repeat(["large", "small"], [110, 10])).table()
    assert len(caught) == 1
    assert (table["epochs_run"] == 20).groupby(table["key"]).sum().tolist() == [2, 24]


@pytest.mark.parametrize("fields", [{"min_epochs": 0}, {"factor": 1}, {"factor": np.nan}])
def test_a_bad_rule_names_its_field(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        vn.Halving(**fields)


def test_a_search_of_the_benchmarks_kind_runs_under_a_fifth_of_the_epochs():
    mlps = halving.configurations(81, 135)
    study = train(mlps, X, y, prune=vn.Halving())
    assert study.table()["epochs_run"].sum() < 81 * 135 / 5
    assert halving.search(mlps, X, y, uci.splits(120, 2), vn.Halving())[1] < y.std() / 2
