"""Wild targets do not ruin a robust loss, nor does one common value ruin a column's bins."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import vmapnets as vn
from tests.support import assert_same_members, stored, train

RNG = np.random.default_rng(0)
SHOP = RNG.integers(15, size=600)
X = pd.DataFrame({"size": RNG.normal(size=600), "shop": pd.Categorical(SHOP)})
TRUTH = X["size"].to_numpy() + SHOP % 5
Y = TRUTH + 0.1 * RNG.normal(size=600)
MLP = vn.MLP(hidden=12, lr=0.01, epochs=40, patience=None, categories="target")


def with_wild_rows(count):
    return np.where(np.arange(600) < count, 99_999, Y)


def error(model):
    return np.sqrt(np.mean((model.predict(X) - TRUTH) ** 2))


@pytest.mark.parametrize("wild", [1, 25])
@pytest.mark.parametrize("categories", ["one_hot", "target"])
@pytest.mark.parametrize("loss", ["mae", "huber", vn.Quantiles([0.5])], ids=str)
def test_a_robust_loss_learns_the_other_rows(loss, categories, wild):
    mlp = replace(MLP, loss=loss, categories=categories)
    study = train(mlp, X, with_wild_rows(wild), validation=None)
    assert error(study[0]) < 0.6
    assert error(study.train_more(X[::-1], with_wild_rows(wild)[::-1], epochs=10)[0]) < 0.6


def test_target_means_are_robust_without_scaling_too():
    mlp = replace(MLP, loss="mae")
    assert error(train(mlp, X, with_wild_rows(1), validation=None, standardize=False)[0]) < 0.4


def test_a_key_of_few_rows_resists_a_wild_one():
    x = np.linspace(0, 1, 12)[:, None]
    mlp = vn.MLP(hidden=(), loss="mae", lr=0.02, epochs=300)
    net = train(mlp, x, np.r_[x[:5, 0], 1e6, x[6:, 0]])[0]
    np.testing.assert_allclose(net.predict(x), x[:, 0], atol=0.1)


def test_robust_and_plain_members_of_one_call_each_train_as_alone(engine, tmp_path):
    mlps = [replace(MLP, loss=loss, epochs=3) for loss in ("huber", "mse")]
    y, given = with_wild_rows(8), {"cv": 2, "engine": engine}
    study = train(mlps, X, y, **given)
    alone = [train(mlp, X, y, **given) for mlp in mlps]
    study.save(tmp_path / "study.npz")
    for whole in (study, vn.load(tmp_path / "study.npz"), vn.concat(alone)):
        for part, expected in zip((whole[:2], whole[2:]), alone, strict=True):
            assert_same_members(part, expected, 1e-4)
            np.testing.assert_allclose(part.predict(X), expected.predict(X), rtol=1e-3, atol=1e-3)
            np.testing.assert_allclose(*(s.table()["test_r2"] for s in (part, expected)), 1e-3)
    assert study[0].scaling.y_scale < 3 and study[2].scaling.y_scale > 1000


def test_clean_targets_have_one_scaling_under_every_loss():
    studies = [train(replace(MLP, loss=loss, epochs=0), X, Y) for loss in ("mae", "mse")]
    np.testing.assert_equal(*(vars(study[0].scaling) for study in studies))
    assert len(stored(vn.concat(studies))["scaling.y_scale"]) == 1


@pytest.mark.parametrize("bins", [4, 16])
@pytest.mark.parametrize("share", [0.9, 0.98])
@pytest.mark.parametrize("sign", [1, -1], ids=["above", "below"])
def test_the_values_beside_a_common_one_get_bins(sign, share, bins):
    rng = np.random.default_rng(1)
    amount = sign * rng.lognormal(0, 2, 4000) * (rng.random(4000) > share)
    y = (amount != 0) + 0.03 * rng.normal(size=4000)
    study = train(
        vn.MLP(hidden=8, lr=0.01, epochs=20, numbers="bins", bins=bins), amount[:, None], y
    )
    others = amount[study.rows(0).train]
    others = others[others != 0]
    edges = np.quantile(others, np.linspace(0, 1, np.clip(len(others) // 30, 2, bins)))
    np.testing.assert_allclose(study[0].scaling.x_mean, np.sort([0, *edges])[:-1])
    assert study.table()["val_r2"][0] > 0.8


def test_a_value_that_fills_half_the_rows_keeps_the_plain_quantiles():
    amount = np.r_[np.zeros(300), np.arange(1.0, 301)]
    net = train(vn.MLP(epochs=0, numbers="bins", bins=8), amount[:, None], Y, validation=None)[0]
    np.testing.assert_allclose(net.scaling.x_mean, np.unique(np.quantile(amount, np.arange(8) / 8)))


def test_a_ranking_that_wild_rows_decide_gets_a_warning_with_a_way_out():
    mlps = [replace(MLP, loss="mae", lr=lr, epochs=10) for lr in (1e-6, 0.02)]
    y, held = with_wild_rows(2), np.arange(600) % 5 == 0
    study = train(mlps, X, y, validation=held)
    for ranking in (study.best, lambda: study.ensemble(greedy=True)):
        with pytest.warns(UserWarning, match="wild targets.*neg_median_absolute_error"):
            ranking()
    with pytest.warns(UserWarning, match="wild targets"):
        train(mlps, X, y, validation=held, prune=vn.Halving(2, 2))
    assert train(mlps, X, y, validation=held, metric="neg_median_absolute_error").top(1) == mlps[1:]


def test_wild_rows_do_not_hide_that_fine_tuning_did_harm():
    net, held = train(replace(MLP, loss="mae", categories="one_hot"), X, Y)[0], np.arange(600) < 200
    with pytest.warns(UserWarning, match="ended worse"):
        train(net.mlp, X, with_wild_rows(1) + 2 * ~held, init=net, validation=held)
