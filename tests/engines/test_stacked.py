"""What only the stacked engine has: compiled programs, and a user's own functions."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import vmapnets as vn
from tests import oracle
from tests.support import assert_same_members, classification, flat, jax_programs, regression, train
from vmapnets._engines.stacked import rows
from vmapnets._engines.stacked.trainer import StackedTrainer
from vmapnets._rules import hashing


def test_new_rates_seeds_and_row_counts_compile_nothing():
    def programs_of(count, seeds, **settings):
        mlps = vn.grid(hidden=(5, 7, 3), batch_size=16, seed=seeds, **settings)
        with jax_programs() as programs:
            train(mlps, *regression(count, 3), engine="stacked", threads=1)
        return programs

    assert programs_of(250, range(8), lr=0.01, epochs=2, dropout=0.1, warmup=0.1)
    others = {"weight_decay": 0.1, "schedule": "cosine", "patience": 2}
    assert not programs_of(262, range(50, 57), lr=0.003, epochs=5, dropout=0.3, **others)


def test_ended_members_stop_costing_time(monkeypatch):
    def running_tiles(trainer):
        return sum(trainer.active[tile.members].any() for tile in trainer.tiles)

    tiles, original = [], StackedTrainer._train
    monkeypatch.setattr(
        StackedTrainer,
        "_train",
        lambda self, *rest: tiles.append(running_tiles(self)) or original(self, *rest),
    )
    monkeypatch.setattr("vmapnets._engines.stacked.engine._LARGEST_TILE", 4)
    monkeypatch.setattr("vmapnets._run.planning.queue.shortest_job", lambda total, threads: 1e9)
    X, y = regression(40)
    mlps = vn.grid(hidden=4, seed=range(4), optimizer="sgd", lr=[0.01, 1e30, 1e31, 1e32], epochs=50)
    with pytest.warns(UserWarning, match="12 of 16 members diverged"):
        study = train(mlps, X, y, engine="stacked", validation=0.5, threads=1)
    assert (tiles[0], tiles[-1]) == (4, 1)
    assert_same_members(study[::4], train(mlps[::4], X, y, validation=0.5), 1e-4)


def test_float64_is_read_without_the_global_switch():
    values = np.array([[0.0, -0.0, 1e9 + 0.125, -np.pi, 1e-20, 1e-300, 3e38, np.nan]])
    words = values.view(np.uint32)
    high, low = rows._split_double(jnp.asarray(words[:, 1::2]), jnp.asarray(words[:, ::2]))
    np.testing.assert_allclose(
        np.asarray(high, float) + np.asarray(low, float), values, rtol=2e-14, atol=1e-37
    )


def test_a_users_loss_equals_the_built_in_one_whatever_jax_is_set_to():
    X, y = regression(50, 4, 2)
    mlps = vn.grid(hidden=[(6,), (9,)], activation="tanh", batch_size=16, epochs=4)
    own = [replace(mlp, loss=lambda out, target: jnp.mean((out - target) ** 2)) for mlp in mlps[:1]]
    own.append(replace(mlps[1], loss=own[0].loss))
    jax.config.update("jax_enable_x64", True)
    try:
        study = train(own + mlps, X, y)
    finally:
        jax.config.update("jax_enable_x64", False)
    assert study.table()["engine"].tolist() == ["stacked", "stacked", "fused", "fused"]
    assert_same_members(study[:2], study[2:], 1e-4)


def focal(logits, label):
    chosen = jax.nn.log_softmax(logits)[label]
    return -((1 - jnp.exp(chosen)) ** 2) * chosen


def test_a_users_loss_for_classes_equals_the_built_in_one():
    X, y = classification(60)
    mlp = vn.MLP(hidden=6, batch_size=16, epochs=4)
    mlps = [mlp, replace(mlp, loss=optax.softmax_cross_entropy_with_integer_labels)]
    y, weight = np.where(np.arange(60) == 5, None, y), np.linspace(0, 2, 60)
    with pytest.warns(UserWarning, match="missing targets"):
        study = train(mlps, X, y, task="classification", sample_weight=weight)
    assert_same_members(study[:1], study[1:], 1e-4)
    np.testing.assert_allclose(*study.predict_proba(X), atol=1e-4)
    np.testing.assert_allclose(*study.table()[["val_log_loss", "val_accuracy"]].to_numpy(), 1e-4)


def test_classifiers_that_share_a_users_loss_go_by_it():
    (X, y), tested = classification(150), np.arange(100, 150)
    mlps = vn.grid(hidden=6, loss=focal, lr=np.geomspace(0.01, 0.5, 12), epochs=5)
    study = train(mlps, X, y, task="classification", cv=[(np.arange(100), tested)])

    def loss(model):
        right = model.predict_proba(X[tested])[y[tested, None] == model.classes]
        return np.mean(-((1 - right) ** 2) * np.log(right))

    losses, table = list(map(loss, study)), study.table()
    np.testing.assert_allclose(table["test_loss"], losses, rtol=1e-3)
    assert study.summary()["config"].tolist() == np.argsort(losses).tolist()
    assert np.argsort(losses).tolist() != table["test_log_loss"].argsort().tolist()
    assert loss(study.ensemble(greedy=True)) < min(losses)


def test_a_loss_for_the_other_task_is_an_error_that_says_what_it_takes():
    X, y = classification()
    with pytest.raises((TypeError, ValueError), match="task='classification'"):
        train(vn.MLP(loss=focal), X, y)
    with pytest.raises(TypeError, match="For classes, pass task='classification'"):
        train(vn.MLP(loss=focal), X, np.arange(len(X)) % 3)
    with pytest.raises(TypeError, match=r"\(logits, label\) -> scalar.*gave shape"):
        train(vn.MLP(loss=lambda logits, label: logits), X, y, task="classification")
    with pytest.raises(ValueError, match="got task='multilabel'"):
        train(vn.MLP(loss=focal), X, X > 0, task="multilabel")


def noisy(rate):
    """Its state has a count and a random key, and its update depends on shapes."""
    return optax.chain(
        optax.add_noise(1e-4, 0.5, jax.random.key(0)),
        optax.adafactor(rate, min_dim_size_to_factor=2),
    )


@pytest.mark.parametrize("optimizer", [optax.lion, optax.sgd, noisy])
@pytest.mark.slow
def test_a_users_optimizer_agrees_with_plain_optax(optimizer):
    X, y = regression(32, 3, 1)
    mlp = vn.MLP(
        hidden=(5,), activation="tanh", optimizer=optimizer, lr=0.01, batch_size=16, epochs=5
    )
    study = train(
        [mlp, replace(mlp, epochs=0)], X, y, validation=None, standardize=False, threads=1
    )
    transformation, params = optimizer(0.01), study[1].params

    @jax.jit
    def step(params, state, x, y):
        grads = jax.grad(
            lambda p: jnp.mean((jnp.tanh(x @ p[0][0] + p[0][1]) @ p[1][0] + p[1][1] - y) ** 2)
        )(params)
        updates, state = transformation.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = transformation.init(params)
    for epoch in range(5):
        for _, batch in oracle.batches(mlp, hashing.seed_keys(np.array([0])), epoch, 32):
            params, state = step(params, state, X[batch], y[batch])
    np.testing.assert_allclose(
        flat(study[0]), np.concatenate([np.ravel(p) for p in jax.tree.leaves(params)]), atol=1e-4
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": lambda out, target: out - target}, "gave shape"),
        ({"loss": lambda out: out.sum()}, "outputs, targets"),
        ({"optimizer": lambda rate: optax.sgd(float(rate))}, "a JAX array"),
    ],
)
def test_a_faulty_function_is_an_error_before_training(settings, message):
    with pytest.raises(TypeError, match=message):
        train(vn.MLP(**settings), *regression())


def test_the_fused_engine_says_why_it_refuses():
    with pytest.raises(ValueError, match="cannot run the optimizer 'lion'"):
        train(vn.MLP(optimizer=optax.lion), *regression(), engine="fused")


def test_a_greedy_ensemble_gives_a_loss_for_classes_the_logits_themselves():
    def square(logits, label):  # unlike a softmax, it minds a constant that is added to all
        return jnp.sum((logits - jax.nn.one_hot(label, len(logits))) ** 2)

    X = np.random.default_rng(0).normal(size=(600, 3))
    mlps = vn.grid(hidden=8, loss=square, lr=[1e-5, 0.03], epochs=30)
    study = train(mlps, X, np.digitize(X[:, 0], [-0.5, 0.5]), task="classification")
    assert [net.mlp.lr for net in study.ensemble(greedy=True).nets] == [0.03]
