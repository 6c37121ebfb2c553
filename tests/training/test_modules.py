"""Modules of Equinox and Flax as Networks, against each library's own training loop."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import vmapnets as vn
from tests.support import regression, train

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it can lag behind a new JAX

X, Y = regression(40)
ROWS, TARGETS = (jnp.asarray((a - a.mean(0)) / a.std(0)) for a in (X, Y[:, None]))
SETTINGS = {"lr": 0.05, "epochs": 5, "batch_size": None, "seed": 3}


def with_equinox(rate):
    def make(inputs, outputs, key):
        first, second = jax.random.split(key)
        layers = [eqx.nn.Linear(inputs, 5, key=first), eqx.nn.Lambda(jnp.tanh)]
        layers += [eqx.nn.LayerNorm(5), eqx.nn.Dropout(rate), eqx.nn.Linear(5, outputs, key=second)]
        return eqx.nn.Sequential(layers)

    return make


def with_flax(rate):
    def make(inputs, outputs, rngs):
        tied = nnx.Linear(inputs, inputs, rngs=rngs)
        layers = tied, nnx.tanh, tied, nnx.LayerNorm(inputs, rngs=rngs)
        return nnx.Sequential(
            *layers, nnx.Dropout(rate, rngs=rngs), nnx.Linear(inputs, outputs, rngs=rngs)
        )

    return make


def error(module):
    return jnp.mean((jax.vmap(module)(ROWS) - TARGETS) ** 2)


def in_units(outputs):
    return np.asarray(outputs)[:, 0] * Y.std() + Y.mean()


@pytest.mark.slow
def test_an_equinox_module_trains_as_in_its_own_loop():
    mlp = vn.MLP(network=vn.Network.equinox(with_equinox(0.0)), **SETTINGS)
    net = train(mlp, X, Y, validation=None)[0]
    module, adam = with_equinox(0.0)(4, 1, jax.random.key(3)), optax.adam(0.05)
    state = adam.init(eqx.filter(module, eqx.is_array))
    slope = eqx.filter_jit(eqx.filter_grad(error))
    for _ in range(5):
        updates, state = adam.update(slope(module), state)
        module = eqx.apply_updates(module, updates)
    for predicted in (net.predict(X), in_units(jax.vmap(net.params)(ROWS))):
        np.testing.assert_allclose(predicted, in_units(jax.vmap(module)(ROWS)), atol=1e-3)


@pytest.mark.slow
def test_a_flax_module_with_a_tied_layer_trains_as_in_its_own_loop():
    mlp = vn.MLP(network=vn.Network.flax(with_flax(0.0)), **SETTINGS)
    net = train(mlp, X, Y, validation=None)[0]
    module = with_flax(0.0)(4, 1, nnx.Rngs(3))
    optimizer = nnx.Optimizer(module, optax.adam(0.05), wrt=nnx.Param)
    slope = nnx.jit(nnx.grad(lambda module: jnp.mean((module(ROWS) - TARGETS) ** 2)))
    for _ in range(5):
        optimizer.update(module, slope(module))
    for predicted in (net.predict(X), in_units(nnx.merge(*net.params)(ROWS))):
        np.testing.assert_allclose(predicted, in_units(module(ROWS)), atol=1e-3)


@pytest.mark.parametrize(("form", "maker"), [("equinox", with_equinox), ("flax", with_flax)])
@pytest.mark.slow
def test_dropout_acts_in_training_alone_and_a_file_comes_back(form, maker, tmp_path):
    network = getattr(vn.Network, form)(maker(0.5))
    params, keys = network.init(jax.random.key(0), 4, 1), jax.random.split(jax.random.key(1), 20)
    assert len(np.unique(jax.vmap(lambda key: network.apply(params, ROWS[0], key))(keys))) > 5
    study = train(vn.MLP(network=network, **SETTINGS | {"lr": 0.0}), X, Y, validation=None)
    assert len(np.unique(study.history["train_loss"])) == 5  # a new mask in each epoch
    still = maker(0.0)(4, 1, jax.random.key(3) if form == "equinox" else nnx.Rngs(3))
    np.testing.assert_allclose(
        study[0].predict(X), in_units([still(row) for row in ROWS]), atol=1e-4
    )
    study.save(tmp_path / "study.npz")
    loaded = vn.load(tmp_path / "study.npz", [getattr(vn.Network, form)(maker(0.5))])[0]
    np.testing.assert_array_equal(loaded.with_params(loaded.params).predict(X), study[0].predict(X))


@pytest.mark.parametrize(
    "network",
    [
        vn.Network.equinox(lambda i, o, key: eqx.nn.BatchNorm(i, "rows", mode="batch")),
        vn.Network.flax(lambda i, o, rngs: nnx.BatchNorm(i, rngs=rngs)),
    ],
)
def test_batch_statistics_are_refused(network):
    with pytest.raises(TypeError, match="keeps state.*use layer normalisation"):
        vn.plan(vn.MLP(network=network), X, Y)


class Flagged(nnx.Module):
    def __init__(self, inputs, outputs, *, rngs):
        self.drop, self.out = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(inputs, outputs, rngs=rngs)

    def __call__(self, x, train=True):
        return self.out(self.drop(x, deterministic=not train))


class Inferring(eqx.Module):
    out: eqx.nn.Linear

    def __init__(self, inputs, outputs, *, key):
        self.out = eqx.nn.Linear(inputs, outputs, key=key)

    @eqx.filter_jit
    def __call__(self, x, key=None, inference=True):
        return self.out(eqx.nn.Dropout(0.5)(x, key=key, inference=inference))


@pytest.mark.parametrize("network", [vn.Network.flax(Flagged), vn.Network.equinox(Inferring)])
def test_a_class_is_made_by_keyword_and_its_flag_is_set(network):
    params, keys = network.init(jax.random.key(0), 4, 1), jax.random.split(jax.random.key(1), 20)
    assert len(np.unique(jax.vmap(lambda key: network.apply(params, ROWS[0], key))(keys))) > 5
    module = params if isinstance(params, Inferring) else nnx.merge(*params)
    np.testing.assert_allclose(network.apply(params, ROWS[0], None), module.out(ROWS[0]))
