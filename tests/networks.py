"""Networks as a user would write them, and a plain Optax loop that trains one alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import vmapnets as vn
from vmapnets._rules import hashing

WIDTH = 6


def residual_init(key, inputs, outputs):
    shapes = {"in": (inputs, WIDTH), "block": (WIDTH, WIDTH), "out": (WIDTH, outputs)}
    draws = zip(jax.random.split(key, 3), shapes.items(), strict=True)
    params = {name: jax.random.normal(k, shape) / shape[0] ** 0.5 for k, (name, shape) in draws}
    return params | {"gain": jnp.ones(WIDTH), "bias": jnp.zeros(outputs)}


def residual(params, x, key):
    h = x @ params["in"]
    branch = jax.nn.gelu(jax.nn.standardize(h) * params["gain"] @ params["block"])
    if key is not None:
        branch = jnp.where(jax.random.bernoulli(key, 0.8, branch.shape), branch / 0.8, 0)
    return (h + branch) @ params["out"] + params["bias"]


def gru_init(key, inputs, outputs):
    shapes = [(3, WIDTH), (3, WIDTH, WIDTH), (3, WIDTH), (WIDTH, outputs)]
    keys = jax.random.split(key, 4)
    return [0.4 * jax.random.normal(k, shape) for k, shape in zip(keys, shapes, strict=True)]


def gru(params, x, key):
    W, U, b, head = params

    def step(h, value):
        own, old = value * W + b, h @ U
        reset, update = jax.nn.sigmoid(own[:2] + old[:2])
        return update * h + (1 - update) * jnp.tanh(own[2] + reset * old[2]), None

    return jax.lax.scan(step, jnp.zeros(WIDTH), x)[0] @ head


RESIDUAL, GRU = vn.Network(residual_init, residual), vn.Network(gru_init, gru)


def alone(mlp, X, y):
    """The last weights and the predictions, of AdamW on all rows."""
    x, t = (jnp.asarray((a - a.mean(0)) / a.std(0)) for a in (X, y[:, None]))
    init, apply = mlp.network.init, jax.vmap(mlp.network.apply, (None, 0, 0))
    params = init(jax.random.key(mlp.seed), x.shape[1], 1)
    matrices = jax.tree.map(lambda array: array.ndim >= 2, params)
    optimizer = optax.adamw(mlp.lr, weight_decay=mlp.weight_decay, mask=matrices)

    @jax.jit
    def step(params, state, rows, words):
        keys = jax.random.wrap_key_data(words)
        grads = jax.grad(lambda p: jnp.mean((apply(p, x[rows], keys) - t[rows]) ** 2))(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state, own = optimizer.init(params), hashing.seed_keys([mlp.seed])
    places = np.arange(len(x), dtype=np.uint32)
    for epoch in range(mlp.epochs):
        order = hashing.row_order(own, epoch, len(x))[0]
        words = np.c_[own.repeat(len(x)), hashing.dropout_row_key(own, np.uint32(epoch), places)]
        for at in range(0, len(x), mlp.batch_size):
            batch = slice(at, at + mlp.batch_size)
            params, state = step(params, state, order[batch], words[batch])
    return params, np.asarray(apply(params, x, None))[:, 0] * y.std() + y.mean()
