"""A member trains as it would alone, whatever its neighbours and its engine."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import vmapnets as vn
from tests import oracle
from tests.oracle import ACTIVATIONS
from tests.support import assert_same_members, flat, regression, train

X, Y = regression(45, 6, 2)
HELD = np.arange(45) >= 37
NO_SHRINKING = {"phases": [Phase.generate]}  # every new shape is a compile on the stacked engine


def mlps(hidden, **fixed):
    fields = {
        "activation": st.sampled_from(list(ACTIVATIONS)),
        "loss": st.sampled_from(["mse", "mae", "huber", "gaussian", "poisson"]),
        "optimizer": st.sampled_from(["adamw", "adam", "sgd"]),
        "dropout": st.sampled_from([0.0, 0.2, 0.5]),
        "lr": st.sampled_from([1e-3, 3e-3]),
        "schedule": st.sampled_from(["constant", "cosine"]),
        "momentum": st.sampled_from([0.0, 0.9]),
        "weight_decay": st.sampled_from([0.0, 0.1]),
        "clip_norm": st.sampled_from([None, 0.3]),
        "batch_size": st.sampled_from([5, 9, 17, 36, None]),
        "epochs": st.integers(0, 3),
        "init_scale": st.sampled_from([1.0, 0.5]),
        "warmup": st.sampled_from([0.0, 0.3]),
        "bootstrap": st.booleans(),
        "seed": st.integers(0, 2**40),
    }
    return st.builds(vn.MLP, hidden=hidden, **(fields | fixed))


def beside_a_blow_up(mix, engine):
    with pytest.warns(UserWarning, match="1 of .* diverged"):
        wild = replace(mix[0], lr=1e38, epochs=3, batch_size=5, weight_decay=10)
        return train([*mix, wild], X, Y, engine=engine, validation=HELD)


@settings(max_examples=40)
@given(st.lists(mlps(st.lists(st.integers(1, 40), max_size=3)), min_size=1, max_size=8))
def test_fused_members_equal_themselves_alone(mix):
    study = beside_a_blow_up(mix, "fused")
    for i, mlp in enumerate(mix):
        assert_same_members(study[[i]], train(mlp, X, Y, validation=HELD), 1e-4)


@settings(max_examples=10)
@given(
    st.lists(
        mlps(st.just((3, 2)), activation=st.just("tanh"), loss=st.just("mse")),
        min_size=20,
        max_size=40,
    )
)
def test_members_in_lanes_equal_themselves_alone(mix):
    study = beside_a_blow_up(mix, "fused")
    for i, mlp in enumerate(mix):
        assert_same_members(study[[i]], train(mlp, X, Y, validation=HELD), 1e-4)


@pytest.mark.parametrize(
    ("activation", "optimizer"),
    [("sigmoid", "adamw"), pytest.param("relu", "sgd", marks=pytest.mark.slow)],
)
@settings(max_examples=5, **NO_SHRINKING)
@given(st.data())
def test_padded_members_equal_themselves_alone(activation, optimizer, data):
    family = {"activation": activation, "optimizer": optimizer, "loss": "mse"}
    hidden = st.tuples(st.integers(1, 24), st.integers(1, 24))
    mix = data.draw(
        st.lists(mlps(hidden, **{k: st.just(v) for k, v in family.items()}), min_size=6, max_size=6)
    )
    # The widest has every feature, so that all the examples share one compiled program.
    widest = vn.MLP(
        (25, 25), dropout=0.1, clip_norm=1, bootstrap=True, batch_size=None, epochs=1, **family
    )
    study = beside_a_blow_up([*mix, widest], "stacked")
    oracle.assert_matches(study, mix, X, Y, validation=HELD)
    for i, mlp in enumerate(mix):
        assert_same_members(study[[i]], train(mlp, X, Y, validation=HELD), 1e-4)


def wide_mix(count=14):
    """SGD, because Adam turns the rounding of a nearly zero gradient into a whole step."""
    return vn.sample(
        count,
        hidden=lambda rng: np.exp(rng.uniform(0, np.log(600), 2)).round().astype(int),
        batch_size=[7, 19, 33],
        dropout=[0.0, 0.25],
        optimizer="sgd",
        momentum=0.9,
        lr=0.01,
        epochs=2,
        seed=range(1000),
    ) + vn.grid(
        hidden=[(600, 1), (1, 600), (333, 401)], optimizer="sgd", lr=0.01, batch_size=33, epochs=2
    )


def test_the_engines_agree_on_widths_from_1_to_600():
    fused, stacked = (
        train(wide_mix(), X, Y, engine=e, validation=HELD) for e in ("fused", "stacked")
    )
    assert_same_members(fused, stacked, 1e-4)
    np.testing.assert_allclose(fused.table()["val_rmse"], stacked.table()["val_rmse"], rtol=1e-4)


def test_a_thousand_steps_with_tanh_stay_together(engine):
    mlp = vn.MLP(hidden=(8,), activation="tanh", lr=1e-3, batch_size=9, epochs=200)
    study = train(mlp, X, Y, engine=engine, validation=None)
    np.testing.assert_allclose(flat(study[0]), oracle.train(mlp, X, Y).flat(), atol=1e-4)


def test_threads_change_nothing_in_the_fused_engine():
    mix = wide_mix() + vn.grid(hidden=(2,), epochs=300, patience=3, lr=0.05, seed=range(70))
    assert_same_members(train(mix, X, Y, threads=1), train(mix, X, Y, threads=5))
