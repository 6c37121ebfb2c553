"""What every engine must do, against independent versions of one network."""

from dataclasses import replace
from itertools import cycle, islice, product

import numpy as np
import pytest

import vmapnets as vn
from tests import oracle
from tests.oracle import ACTIVATIONS
from tests.support import assert_same_members, flat, regression, train
from vmapnets._rules import hashing
from vmapnets._rules.losses import LOSSES
from vmapnets._run import job_run

pytestmark = pytest.mark.always_quick

EVERY_LOSS = [*LOSSES, vn.Quantiles([0.2, 0.5, 0.9])]
ROWS = 47
HELD = np.arange(ROWS) % 4 == 0


def problem(loss):
    """X, 2-D targets with a few missing, and weights with a run of zeros."""
    X, y = regression(ROWS, 5, 3)
    if loss == "cross_entropy":
        y = y.argmax(axis=1)[:, None].astype(float)
    elif loss == "binary_cross_entropy":
        y = (y > 5).astype(float)
    elif loss == "poisson":
        y = np.maximum(y.round() - 4, 0)
    y[[3, 8], 0] = np.nan
    return X, y, np.random.default_rng(0).uniform(0.2, 3, ROWS) * (np.arange(ROWS) % 7 > 0)


def variations(**shared):
    """Every numeric setting, in networks that share one stack."""
    base = vn.MLP(hidden=(9, 6), lr=0.01, batch_size=8, epochs=4, **shared)
    changes = [
        {},
        {"schedule": "cosine", "hidden": (12, 3)},
        {"weight_decay": 0.3, "momentum": 0.8, "betas": (0.7, 0.9)},
        {"clip_norm": 0.05, "weight_decay": 0.1, "batch_size": 13},
        {"dropout": 0.3, "hidden": (4, 11), "epochs": 2},
        {"bootstrap": True, "batch_size": None, "dropout": 0.1},
        {"bootstrap": True, "inputs": (4, 0, 2), "patience": None},
        {"batch_size": 1, "epochs": 1, "momentum": 0.5},
        {"epochs": 0, "init_scale": 1.5},
        {"warmup": 0.33, "init_scale": (1.5, 0.5, 0)},
        {"warmup": 0.25, "schedule": "cosine", "init_scale": 0.7},
    ]
    return [replace(base, seed=seed, **change) for seed, change in enumerate(changes)]


def check(engine, mlps, loss):
    X, y, weight = problem(loss)
    with pytest.warns(UserWarning, match="missing targets"):
        study = train(mlps, X, y, engine=engine, sample_weight=weight, validation=HELD)
    assert set(study.table()["engine"]) == {engine}
    oracle.assert_matches(study, mlps, X, y, weight=weight, validation=HELD)


@pytest.mark.parametrize(
    ("loss", "activation", "optimizers"),
    list(
        islice(
            zip(cycle(EVERY_LOSS), cycle(ACTIVATIONS), cycle([("adamw", "adam"), ("sgd",)])),
            max(len(EVERY_LOSS), len(ACTIVATIONS)),
        )
    ),
)
def test_training_agrees_with_numpy_by_hand(engine, loss, activation, optimizers):
    mlps = [
        m for o in optimizers for m in variations(loss=loss, activation=activation, optimizer=o)
    ]
    check(engine, mlps, loss)


@pytest.mark.parametrize("loss", EVERY_LOSS)
def test_every_combination_agrees_in_the_fused_engine(loss):
    pairs = product(ACTIVATIONS, ["adamw", "adam", "sgd"])
    check(
        "fused",
        [m for a, o in pairs for m in variations(loss=loss, activation=a, optimizer=o)],
        loss,
    )


@pytest.mark.parametrize("loss", ["gaussian", "cross_entropy"])
def test_narrow_networks_side_by_side_in_lanes_agree(engine, loss):
    mlps = [
        replace(
            mlp,
            hidden=(2, 3),
            inputs=mlp.inputs or (0, 1, 2),
            seed=seed,
            batch_size=mlp.batch_size or 16,
        )
        for seed, mlp in enumerate(variations(loss=loss, activation="tanh") * 4)
    ]
    check(engine, mlps, loss)


@pytest.mark.parametrize("rising", [0, 6])
def test_linear_model_agrees_with_plain_optax(engine, rising):
    import jax
    import jax.numpy as jnp
    import optax

    X, y = regression(40, 3, 2)
    mlp = vn.MLP(
        hidden=(),
        lr=0.05,
        schedule="cosine",
        warmup=rising / 24,
        weight_decay=0.2,
        clip_norm=0.5,
        batch_size=16,
        epochs=8,
    )
    study = train(
        [mlp, replace(mlp, epochs=0)], X, y, engine=engine, validation=None, standardize=False
    )
    schedule = optax.warmup_cosine_decay_schedule(0, 0.05, rising, 24)
    optimizer = optax.chain(
        optax.clip_by_global_norm(0.5), optax.adamw(schedule, weight_decay=0.2, mask=(True, False))
    )

    @jax.jit
    def step(params, state, x, y):
        grads = jax.grad(
            lambda p: jnp.mean((jnp.dot(x, p[0], precision="highest") + p[1] - y) ** 2)
        )(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = study[1].params[0]
    state, key = optimizer.init(params), hashing.seed_keys(np.array([0]))
    for epoch in range(8):
        for _, rows in oracle.batches(mlp, key, epoch, 40):
            params, state = step(params, state, X[rows], y[rows])
    np.testing.assert_allclose(
        flat(study[0]), np.concatenate([np.ravel(p) for p in params]), atol=1e-4
    )


def test_a_sine_of_hundreds_trains_as_it_does_by_hand(engine):
    X, y = regression(40, 3, 1)
    mlp = vn.MLP(hidden=24, activation="sine", init_scale=(400, 1), optimizer="sgd", lr=1e-3)
    mlps = [replace(mlp, epochs=3, batch_size=16)]
    study = train(mlps, X, y, engine=engine, validation=None)
    (W1, b1), (W2, b2) = study[0].params
    angles = (X - X.mean(0)) / X.std(0) @ W1 + b1
    assert np.abs(angles).max() > 500
    oracle.assert_matches(study, mlps, X, y)
    expected = (np.sin(angles) @ W2 + b2) * y.std() + y.mean()
    np.testing.assert_allclose([study[0].predict(X), study[0](X)], [expected] * 2, atol=1e-3)


def stopping_study(engine):
    X, y = regression(60, 4, 1)
    y += np.random.default_rng(0).normal(size=y.shape)
    settings = {
        "hidden": (12,),
        "activation": "tanh",
        "lr": 0.03,
        "batch_size": 8,
        "seed": range(3),
    }
    mlps = vn.grid(**settings, epochs=[9, 40], patience=[2, 6, None])
    held = np.arange(60) < 20
    return train(mlps, X, y, engine=engine, validation=held), mlps, X, y, held


def test_members_stop_on_their_own_and_keep_their_best_weights(engine):
    study, mlps, X, y, held = stopping_study(engine)
    oracle.assert_matches(study, mlps, X, y, tolerance=1e-3, validation=held)
    table = study.table()
    assert (
        table["status"].tolist()
        == np.where(table["epochs_run"] < table["epochs"], "early_stopped", "finished").tolist()
    )
    assert table["epochs_run"].nunique() > 3
    kept = study.history["val_loss"][np.arange(len(study)), table["best_epoch"] - 1]
    np.testing.assert_array_equal(table["val_loss"], kept)


def test_the_length_of_a_round_changes_nothing(engine, monkeypatch):
    whole = stopping_study(engine)[0]
    monkeypatch.setattr(job_run, "ROUND_SECONDS", 0)
    assert_same_members(whole, stopping_study(engine)[0])


@pytest.mark.parametrize("clip_norm", [None, 1e30])
def test_a_member_that_blows_up_leaves_the_others_alone(engine, clip_norm):
    X, y = regression(50)
    calm = vn.grid(
        hidden=(8,),
        optimizer="sgd",
        lr=0.01,
        batch_size=16,
        epochs=5,
        clip_norm=[1e30],
        seed=range(8),
    )
    wild = [replace(m, lr=1e30, clip_norm=clip_norm) if m.seed == 2 else m for m in calm]
    with pytest.warns(UserWarning, match="1 of 8 members diverged"):
        study = train(wild, X, y, engine=engine)
    others = np.arange(8) != 2
    assert study.table()["status"][2] == "diverged"
    assert np.isnan(study.predict(X)[2]).all()
    assert_same_members(study[others], train(calm, X, y, engine=engine)[others])


def test_a_beta_that_float32_would_round_to_one_trains(engine):
    X, y = regression(50)
    mlps = vn.grid(hidden=(8,), betas=[(0.9, 1 - 1e-8), (0.9, 1 - 1e-5)], batch_size=16, epochs=5)
    nearly_one, ordinary = train(mlps, X, y, engine=engine).table()["train_loss"]
    assert nearly_one == pytest.approx(ordinary, rel=0.05)


def test_the_same_call_repeats_bit_for_bit(engine):
    assert_same_members(stopping_study(engine)[0], stopping_study(engine)[0])


def test_initial_weights_are_glorot_uniform_with_zero_biases():
    X, y = regression(30, 40)
    (W, b), _ = train(vn.MLP(hidden=200, epochs=0), X, y)[0].params
    limit = np.sqrt(6 / 240)
    assert not b.any()
    assert 0.99 * limit < np.abs(W).max() < limit
    assert W.std() == pytest.approx(limit / np.sqrt(3), rel=0.02)
