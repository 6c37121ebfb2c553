"""New settings in `train_more`, and copies that become members of their own."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import vmapnets as vn
from tests.networks import RESIDUAL
from tests.support import assert_same_members, flat, heard, regression, train

X, Y = regression(50, 3)
MLP = vn.MLP(hidden=4, activation="tanh", lr=0.02, batch_size=None, epochs=3, patience=None)
pytestmark = pytest.mark.filterwarnings("ignore:The best networks ended worse")


def by_optax(params, phases):
    """Take full-batch steps of AdamW with one state, at each phase's rate and decay."""
    x, t = ((a - a.mean(0)) / a.std(0) for a in (X, Y[:, None]))

    def loss(params):
        (W, b), (V, c) = params
        return jnp.mean((jnp.tanh(x @ W + b) @ V + c - t) ** 2)

    @jax.jit
    def step(params, state, lr, decay):
        optimizer = optax.adamw(lr, weight_decay=decay, mask=[(True, False)] * 2)
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    state = optax.adamw(1.0, mask=[(True, False)] * 2).init(params)
    for lr, decay in phases:
        params, state = step(params, state, lr, decay)
    return np.concatenate([np.ravel(array) for array in jax.tree.leaves(params)])


def test_copies_go_on_from_one_optimizer_state_at_their_own_rates(engine):
    mlps = [MLP, replace(MLP, seed=1)]
    first = train([replace(mlp, epochs=0) for mlp in mlps], X, Y, validation=None)
    study = train(mlps, X, Y, validation=None, engine=engine)[[0, 0, 1]]
    rates = np.array([0.1, 0.003, 0.02])
    more = study.train_more(X, Y, epochs=2, lr=rates, weight_decay=0.5)
    for net, parent, lr in zip(more, [0, 0, 1], rates, strict=True):
        expected = by_optax(first[parent].params, [(0.02, 0.0)] * 3 + [(lr, 0.5)] * 2)
        np.testing.assert_allclose(flat(net), expected, atol=2e-5)
    table = more.table()
    assert table["lr"].tolist() == rates.tolist() and set(table["weight_decay"]) == {0.5}
    assert table["mlp"].tolist() == table["config"].tolist() == [0, 1, 2]
    assert more.predict(X).shape == (3, 50) and set(study.table()["lr"]) == {0.02}


def test_new_settings_equal_those_of_an_mlp(engine):
    fields = {"lr": [0.1, 0.01], "dropout": [0.3, 0.0], "batch_size": [None, 7]}
    untrained = train([replace(MLP, epochs=0, batch_size=20)] * 2, X, Y, engine=engine)
    mlps = [replace(MLP, **{name: own[i] for name, own in fields.items()}) for i in range(2)]
    assert_same_members(untrained.train_more(X, Y, epochs=3, **fields), train(mlps, X, Y), 1e-4)


def test_settings_last_through_files_further_calls_and_concat(tmp_path):
    study = train(vn.grid(hidden=4, lr=[0.1, 1e-4], epochs=5, seed=range(2)), X, Y, cv=2)
    more = study.train_more(X, Y, epochs=2, lr=0.001)
    more.save(tmp_path / "more.npz")
    again = vn.load(tmp_path / "more.npz").train_more(X, Y, epochs=2, progress=False)
    assert_same_members(again, study.train_more(X, Y, epochs=4, lr=0.001))
    # The two configurations now have the same settings, but not the same past.
    for each in (again, vn.concat([again[::2], again[1::2]]), vn.concat([again[:4], again[4:]])):
        assert each.summary()["members"].tolist() == [4, 4] and len(each.best()) == 4


def test_copies_of_all_the_folds_of_an_mlp_are_another_mlp():
    study = train([MLP, replace(MLP, seed=1)], X, Y, cv=2)[[2, 3, 2, 3, 0, 1]]
    more = study.train_more(X, Y, epochs=1)
    assert more.table()["mlp"].tolist() == [0, 0, 1, 1, 2, 2] and len(more.predict(X)) == 6
    assert more.scores().index.tolist() == [0, 1, 2] and more.scores()[0] == more.scores()[1]


def test_each_key_may_get_its_own_rate_and_its_own_copies():
    per = np.arange(50) % 2
    for mlps in (MLP, {0: MLP, 1: replace(MLP, hidden=2)}):
        study = train(mlps, X, Y, per=per)
        more = study.train_more(X, Y, per=per, epochs=1, lr=[0.1, 0.2])
        assert np.isfinite(more.predict(X, per)).all() and len(more.scores()) == 1
        copies = study[[0, 0, 1]].train_more(X, Y, per=per, epochs=1, lr=[0.0, 0.1, 0.1])
        assert len(copies.summary()) == 3 and len(copies.best()) == 2
    seeds = train([MLP, replace(MLP, seed=1)], X, Y, per=per)
    summary = seeds.train_more(X, Y, per=per, epochs=1, lr=[0.1, 0.2] * 2).summary()
    assert summary[["lr", "members"]].to_numpy().tolist() == [[0.1, 2], [0.2, 2]]


def test_new_settings_restart_patience_but_leave_pruned_members_as_they_are():
    mlps = vn.grid(hidden=4, lr=[1e-5, 0.5], epochs=60, patience=2)
    study = train(mlps, X, Y, prune=vn.Halving(2, 2))
    assert study.table()["status"].tolist() == ["pruned", "early_stopped"]
    more = study.train_more(X, Y, epochs=1, lr=0.01).table()
    assert more["lr"].tolist() == [1e-5, 0.01]
    assert (more["epochs_run"] - study.table()["epochs_run"]).tolist() == [0, 1]
    with pytest.warns(UserWarning, match="No member trains on"):
        study.train_more(X, Y, epochs=1, lr=0.5)


@pytest.mark.parametrize("problems", [{"cv": 3}, {"per": np.arange(50) % 2}])
@pytest.mark.parametrize("by_member", [False, True])
def test_new_settings_leave_the_ranking_of_pruned_folds_and_keys_as_it_was(problems, by_member):
    mlps = [replace(MLP, hidden=width, epochs=9, batch_size=8) for width in range(2, 10)]
    study = train(mlps, X, Y, prune=vn.Halving(2, 2), **problems)
    assert (study.table().groupby("mlp")["status"].nunique() > 1).any()
    lr = np.linspace(0.01, 0.02, len(study)) if by_member else 0.01
    more = study.train_more(X, Y, per=problems.get("per"), epochs=0, lr=lr)
    columns = ["config", "members", "failures", "gap"]
    np.testing.assert_allclose(*(s.summary(pool=True)[columns] for s in (more, study)), atol=1e-5)


def test_ending_worse_is_a_warning_except_in_a_search_over_settings():
    study = train([replace(MLP, epochs=100)] * 2, X, Y)
    for lr, count in ((5.0, 1), ([5.0, 6.0], 0)):
        with heard() as texts:
            study.train_more(X, Y, epochs=1, lr=lr)
        assert sum("ended worse" in text for text in texts) == count


def test_another_batch_size_begins_an_interrupted_epoch_again():
    study = train(replace(MLP, batch_size=5), X, Y)
    study._record.state.progress["batch"] = 6
    assert study.train_more(X, Y, epochs=1, batch_size=None).table()["epochs_run"][0] == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr": [0.1]}, "one for each of the 2 members; got 1"),
        ({"lr": [0.1, -1]}, "lr must be at least 0"),
        ({"lr": None}, "lr must be a number"),
        ({"lr": np.ones((2, 1))}, "lr must be a number"),
        ({"lr": {0: 0.1, 1: 0.2}}, "definite order"),
        ({"dropout": 1}, "dropout must be at least 0 and below 1"),
        ({"batch_size": [8, 2.5]}, "batch_size must be an integer"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train([MLP, MLP], X, Y).train_more(X, Y, epochs=1, **settings)


@pytest.mark.slow
def test_a_network_and_a_custom_optimizer_take_a_new_rate_but_no_dropout():
    mlp = vn.MLP(network=RESIDUAL, optimizer=optax.lion, epochs=2)
    study = train(mlp, X, Y, validation=None)
    more = study[[0, 0]].train_more(X, Y, epochs=2, lr=[0.0, mlp.lr])
    np.testing.assert_array_equal(flat(more[0]), flat(study[0]))
    assert_same_members(more[1:], train(replace(mlp, epochs=4), X, Y, validation=None), 1e-5)
    with pytest.raises(ValueError, match="dropout cannot be set beside network"):
        study.train_more(X, Y, epochs=1, dropout=0.1)
