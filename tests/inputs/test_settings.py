"""MLPs, search spaces, options, and the arguments of `train`."""

import dataclasses
import inspect
import pickle
import tracemalloc
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import vmapnets as vn
from tests.support import assert_same_members, regression, train

X, Y = regression(40)
SMALL = vn.MLP(hidden=4, epochs=2)

MLP_DEFAULTS = {
    "hidden": (64, 64),
    "activation": "relu",
    "dropout": 0.0,
    "loss": "auto",
    "optimizer": "adamw",
    "lr": 3e-3,
    "schedule": "constant",
    "betas": (0.9, 0.999),
    "momentum": 0.0,
    "weight_decay": 0.0,
    "clip_norm": None,
    "batch_size": 64,
    "epochs": 200,
    "patience": "auto",
    "inputs": None,
    "bootstrap": False,
    "seed": 0,
    "init_scale": 1.0,
    "warmup": 0.0,
    "numbers": "standard",
    "bins": 16,
    "categories": "one_hot",
    "network": None,
}
TRAIN_DEFAULTS = {
    "task": "auto",
    "validation": "auto",
    "cv": None,
    "groups": None,
    "per": None,
    "per_target": False,
    "independent": "auto",
    "sample_weight": None,
    "standardize": True,
    "split_seed": 0,
    "metric": None,
    "prune": None,
    "keep": "all",
    "device": "auto",
    "engine": "auto",
    "threads": None,
    "memory": None,
    "executor": None,
    "checkpoint": None,
    "progress": True,
    "init": None,
    "callback": None,
    "every": 1,
}


def defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


@pytest.fixture
def machine_of_16_gb(monkeypatch):
    memory = SimpleNamespace(total=16 * 10**9, available=16 * 10**9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)


def test_defaults_are_the_released_ones():
    assert list(dataclasses.asdict(vn.MLP()).items()) == list(MLP_DEFAULTS.items())
    assert defaults(vn.MLP) == MLP_DEFAULTS
    assert defaults(vn.Halving) == {"min_epochs": 5, "factor": 3}
    assert defaults(vn.sample) == {"rng": 0, "seeds": None}


@pytest.mark.parametrize("function", [vn.train, vn.plan])
def test_train_and_plan_take_three_arguments_and_then_keywords(function):
    parameters = inspect.signature(function).parameters.values()
    assert [p.name for p in parameters if p.kind != p.KEYWORD_ONLY] == ["mlps", "X", "y"]
    assert defaults(function) == TRAIN_DEFAULTS


def test_an_mlp_is_a_frozen_value():
    mlp = vn.MLP(hidden=(8, 4), lr=0.1)
    with pytest.raises(dataclasses.FrozenInstanceError):
        mlp.lr = 0.2
    assert len({mlp, vn.MLP(hidden=[8, 4], lr=0.1), pickle.loads(pickle.dumps(mlp))}) == 1
    assert dataclasses.replace(mlp, hidden=3) == vn.MLP(hidden=(3,), lr=0.1)
    assert repr(mlp) == "MLP(hidden=(8, 4), lr=0.1)"


@pytest.mark.parametrize(
    ("field", "value", "plain"),
    [
        ("hidden", 32, (32,)),
        ("hidden", [32, 32], (32, 32)),
        ("hidden", [], ()),
        ("hidden", np.int64(8), (8,)),
        ("hidden", np.array([8, 4]), (8, 4)),
        ("hidden", jnp.array([8, 4]), (8, 4)),
        ("hidden", jnp.array(8), (8,)),
        ("lr", np.float32(0.1), 0.1),
        ("lr", np.array(0.1), 0.1),
        ("lr", jnp.float32(0.1), 0.1),
        ("lr", 1, 1.0),
        ("betas", np.array([0.5, 0.75]), (0.5, 0.75)),
        ("betas", np.array([0.8, 0.9], np.float32), (0.8, 0.9)),
        ("activation", np.str_("tanh"), "tanh"),
        ("seed", np.uint8(3), 3),
        ("patience", np.int32(3), 3),
        ("bootstrap", np.True_, True),
        ("inputs", "age", ("age",)),
        ("inputs", np.array(["a", "b"]), ("a", "b")),
        ("inputs", range(2), (0, 1)),
        ("init_scale", np.float32(0.1), 0.1),
        ("init_scale", [30, 1, 0], (30.0, 1.0, 0.0)),
        ("init_scale", np.array([2, 1, 0.5]), (2.0, 1.0, 0.5)),
    ],
)
def test_other_spellings_become_the_plain_value(field, value, plain):
    assert repr(getattr(vn.MLP(**{field: value}), field)) == repr(plain)


@pytest.mark.parametrize(
    ("fields", "nearest"),
    [
        ({"hiden": 3}, "hidden"),
        ({"learning_rate": 0.1}, "lr"),
        ({"batchsize": 3}, "batch_size"),
        ({"activation": "ReLU"}, "relu"),
        ({"activation": "leakyrelu"}, "leaky_relu"),
        ({"loss": "crossentropy"}, "cross_entropy"),
        ({"optimizer": "Adam"}, "adam"),
        ({"schedule": "cos"}, "cosine"),
    ],
)
def test_a_misspelling_gets_the_nearest_name(fields, nearest):
    for make in (vn.MLP, vn.grid, lambda **f: vn.sample(1, **f), lambda **f: train([f], X, Y)):
        with pytest.raises((TypeError, ValueError), match=f"Did you mean '{nearest}'"):
            make(**fields)


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("hidden", [0, (8, 0), -1, 2.5, "64", None, True, {8, 4}]),
        ("lr", [-0.1, np.nan, np.inf, "0.1", None, True]),
        ("dropout", [1, 1.5, -0.1]),
        ("betas", [0.9, (0.9, 1.0), (0.1, 0.2, 0.3)]),
        ("momentum", [1, -1]),
        ("weight_decay", [-1e-4, np.nan]),
        ("clip_norm", [0, -1]),
        ("batch_size", [0, 0.5]),
        ("epochs", [-1, 10.0, None]),
        ("patience", [0, "never", 1.5]),
        ("inputs", [(), (1, 1), (0.5,), [True, False], {"a", "b"}]),
        ("bootstrap", [1, "yes"]),
        ("seed", [-1, 0.5, None]),
        ("optimizer", [optax.lion(1e-3), None]),
        ("init_scale", [-1, np.inf, 1e39, None, "he", (1, 2), (), (1, np.nan, 1)]),
        ("warmup", [1, 100, -0.1, None, True]),
    ],
)
def test_a_bad_value_is_refused_with_its_field(field, values):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=f"{field}.* must .*; got "):
            vn.MLP(**{field: value})


def test_a_scale_for_each_layer_is_one_value_and_must_fit_every_shape():
    mlps = vn.grid(hidden=4, init_scale=[0.5, (3, 1)]) + vn.grid(hidden=4, init_scale=(0, 2))
    study = train([dataclasses.replace(mlp, epochs=0) for mlp in [SMALL, *mlps]], X, Y)
    assert study.table()["init_scale"].tolist() == [1, 0.5, (3, 1), (0, 2)]
    for net, scales in zip(study[1:], [(0.5, 0.5), (3, 1), (0, 2)], strict=True):
        for (W, _), (plain, _), scale in zip(net.params, study[0].params, scales, strict=True):
            np.testing.assert_allclose(W, scale * plain, rtol=1e-6)
    for make in (vn.grid, lambda **fields: vn.sample(20, **fields)):
        with pytest.raises(ValueError, match=r"3 for hidden=\(4, 4\); got \(3.0, 1.0\)"):
            make(hidden=[(4,), (4, 4)], init_scale=(3, 1))


def test_grid_varies_the_last_axis_fastest():
    mlps = vn.grid(seed=range(2), hidden=(8, 8), lr=np.array([0.1, 0.2]), loss=["mae"])
    pairs = [(0, 0.1), (0, 0.2), (1, 0.1), (1, 0.2)]
    assert mlps == [vn.MLP(hidden=(8, 8), loss="mae", seed=s, lr=lr) for s, lr in pairs]
    assert vn.grid() == [vn.MLP()]
    assert [m.hidden for m in vn.grid(hidden=[(), 4, [4, 2]])] == [(), (4,), (4, 2)]
    assert [m.lr for m in vn.grid(lr=jnp.array([0.1, 0.2]))] == [0.1, 0.2]
    assert [m.inputs for m in vn.grid(inputs=[None, ("a",)])] == [None, ("a",)]


@settings(max_examples=25)
@given(st.integers(0, 9), st.integers(0, 9), st.sampled_from([-3, -1, 1, 2]), st.floats(0, 1))
def test_grid_equals_a_loop(start, stop, step, lr):
    seeds = range(start, stop, step)
    if seeds:
        assert vn.grid(lr=lr, seed=seeds) == [vn.MLP(lr=lr, seed=seed) for seed in seeds]
        assert {mlp.seed for mlp in vn.sample(200, seed=seeds)} == set(seeds)
    else:
        with pytest.raises(ValueError, match="seed must have at least one value"):
            vn.grid(seed=seeds)


@pytest.mark.parametrize("make", [vn.grid, lambda **fields: vn.sample(2, **fields)])
def test_an_ambiguous_axis_shows_its_spellings(make):
    for flat in ([32, 16], np.array([32, 16]), range(32, 15, -16)):
        with pytest.raises(ValueError, match=r"hidden=\(32, 16\) .* hidden=\[\(32,\), \(16,\)\]"):
            make(hidden=flat)
    with pytest.raises(ValueError, match=r"inputs=\('a', 'b'\)"):
        make(inputs=["a", "b"])
    with pytest.raises(ValueError, match=r"betas=\(0.9, 0.99\)"):
        make(betas=[0.9, 0.99])
    with pytest.raises(TypeError, match=r"Write lr=\[0.1, 0.2\]"):
        make(lr=(0.1, 0.2))


def test_sample_draws_from_lists_distributions_and_functions():
    space = {
        "lr": stats.loguniform(1e-4, 1e-2),
        "batch_size": stats.randint(2, 5),
        "activation": ["tanh", "gelu"],
        "hidden": lambda rng: (rng.integers(1, 3),) * 2,
        "optimizer": optax.lion,
        "betas": (0.5, 0.6),
    }
    mlps = vn.sample(200, **space)
    assert mlps == vn.sample(200, rng=np.random.default_rng(0), **space)
    assert mlps[:5] == vn.sample(5, **space) != vn.sample(5, rng=1, **space)
    assert stats.kstest([m.lr for m in mlps], space["lr"].cdf).pvalue > 0.01
    assert {m.batch_size for m in mlps} == {2, 3, 4}
    assert {m.activation for m in mlps} == {"tanh", "gelu"}
    assert {m.hidden for m in mlps} == {(1, 1), (2, 2)}
    assert {(m.optimizer, m.betas, m.seed) for m in mlps} == {(optax.lion, (0.5, 0.6), 0)}
    assert len({m.seed for m in vn.sample(5, seed=range(2**63))}) == 5


@pytest.mark.skipif(not hasattr(stats, "Uniform"), reason="needs SciPy 1.15")
def test_sample_draws_from_scipys_random_variables():
    rates = {m.dropout for m in vn.sample(20, dropout=stats.Uniform(a=0.1, b=0.2))}
    assert len(rates) == 20
    assert 0.1 <= min(rates) < max(rates) <= 0.2


def test_sample_checks_what_it_draws():
    with pytest.raises(ValueError, match="lr must be at least 0"):
        vn.sample(50, lr=stats.norm())
    with pytest.raises(ValueError, match="n must be at least 1"):
        vn.sample(0)


def test_halving_and_last_are_checked_when_made():
    assert repr(vn.Halving(np.int64(2), np.float32(1.1))) == "Halving(min_epochs=2, factor=1.1)"
    for arguments in ({"min_epochs": 0}, {"factor": 1}, {"factor": np.nan}):
        with pytest.raises(ValueError, match=f"{next(iter(arguments))} must"):
            vn.Halving(**arguments)
    for fraction in (0, 1, 20, np.nan):
        with pytest.raises(ValueError, match="vn.last must be above 0 and below 1"):
            vn.last(fraction)


def test_last_holds_out_the_final_rows():
    study = train(SMALL, X, Y, validation=vn.last(0.25))
    assert_same_members(study, train(SMALL, X, Y, validation=np.arange(30, 40)))
    np.testing.assert_allclose(study[0].scaling.x_mean, X[:30].mean(axis=0))


def test_mlps_may_be_one_mlp_or_any_iterable_of_mlps_and_dicts():
    expected = train(SMALL, X, Y)
    for mlps in ([SMALL], iter([SMALL]), [{"hidden": 4, "epochs": 2}]):
        assert_same_members(train(mlps, X, Y), expected)
    for mlps in ([], 3, "relu", [None], {"hidden": 4}, vn.MLP):
        with pytest.raises((TypeError, ValueError), match="^mlps m"):
            train(mlps, X, Y)


@pytest.mark.parametrize("call", [train, vn.plan])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": "cpus"}, "Did you mean 'cpu'"),
        ({"device": "cuda"}, "Did you mean 'gpu'"),
        ({"device": []}, "at least one device"),
        ({"engine": "fuse"}, "Did you mean 'fused'"),
        ({"task": "regress"}, "Did you mean 'regression'"),
        ({"keep": "score"}, "Did you mean 'scores'"),
        ({"metric": "r_2"}, "Did you mean 'r2'"),
        ({"epochs": 3}, "epochs"),
        ({"threads": 0}, "threads must"),
        ({"memory": "lots"}, "memory must .* '4GB'"),
        ({"memory": -1}, "memory must"),
        ({"split_seed": -1}, "split_seed must"),
        ({"standardize": "no"}, "standardize must be True or False"),
        ({"prune": True}, "prune must be vn.Halving"),
        ({"checkpoint": True}, "checkpoint must be a path"),
        ({"executor": 4}, "executor must"),
        ({"validation": 1.0}, "validation.* below 1"),
        ({"validation": [40]}, "validation has the row 40"),
        ({"cv": 1}, "cv must be at least 2"),
        ({"per": "shop"}, "per must have one value per row"),
        ({"groups": np.arange(39)}, r"groups must have one value per row, 40; got shape \(39,\)"),
        ({"per": np.arange(40) % 2, "validation": (X, Y)}, "per cannot be combined"),
        ({"per": np.arange(40) % 2, "cv": [([0], [1])]}, "per cannot be combined"),
        ({"cv": 2, "validation": [0, 1]}, "cv cannot be combined"),
        ({"cv": 2, "validation": vn.last(0.2)}, "vn.last is for ordered rows"),
        ({"prune": vn.Halving(), "validation": None}, "prune needs validation rows"),
    ],
)
def test_a_bad_argument_is_refused(call, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(SMALL, X, Y, **arguments)


def test_a_numeric_patience_needs_validation_rows():
    mlp = vn.MLP(hidden=4, epochs=6, patience=1, lr=0)
    with pytest.raises(ValueError, match="patience needs validation rows"):
        train(mlp, X, Y, validation=None)
    with pytest.raises(ValueError, match="patience needs validation rows"):
        train(mlp, X[:19], Y[:19])
    with pytest.warns(UserWarning, match="2 keys have none.*'b', 'c'") as caught:
        study = train(mlp, X, Y, per=["a"] * 30 + ["b"] * 5 + ["c"] * 5)
    assert len(caught) == 1
    assert study.table()["epochs_run"].tolist() == [2, 6, 6]


def test_a_missing_gpu_is_an_error_that_says_what_to_install():
    if jax.default_backend() != "cpu":
        pytest.skip("this machine has a GPU")
    for device in ("gpu", ["cpu", "gpu"]):
        with pytest.raises(RuntimeError, match=r"extra `cuda|`pip install|no NVIDIA driver"):
            train(SMALL, X, Y, device=device)


@pytest.mark.parametrize(
    ("call", "size"),
    [
        (lambda: vn.grid(seed=range(10**6), epochs=range(1000)), "1,000,000,000 MLPs"),
        (lambda: vn.grid(seed=range(2**63)), f"{2**63:,} MLPs"),
        (lambda: vn.sample(10**9), "1,000,000,000 MLPs"),
        (lambda: train(vn.grid(hidden=(4096,) * 2, seed=range(1000)), X, Y), "1,000 members"),
        (lambda: train(vn.MLP(hidden=(10**6,) * 2), X, Y, keep="scores"), "1 member"),
    ],
)
def test_what_cannot_fit_is_refused_before_allocating(machine_of_16_gb, call, size):
    tracemalloc.start()
    try:
        with pytest.raises(MemoryError, match=f"{size}.* would take about [\\d,.]+ [GT]B"):
            call()
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_a_study_that_fits_in_parts_is_run_in_parts():
    mlps, common = vn.grid(hidden=(32, 32), epochs=2, seed=range(200)), {"threads": 1}
    jobs = vn.plan(mlps, X, Y, device="cpu", memory="2MB", **common).table()
    assert len(jobs) > 1
    assert jobs["members"].sum() == 200
    assert_same_members(train(mlps, X, Y, memory="2MB", **common)[::40], train(mlps[::40], X, Y))
