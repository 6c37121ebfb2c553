"""1000 members of a user's own Network, against the same functions in a hand-written loop."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import vmapnets as vn
from bench.peers import Device, Run
from bench.scale import Rows
from bench.timing import in_turn, train
from bench.workloads import WORKLOADS
from vmapnets._engines.stacked import cache

WIDTH, DROPOUT = 16, 0.1
WORKLOAD = replace(WORKLOADS["tiny"], epochs=3)  # for its data, batches and epochs
RATES = np.geomspace(3e-4, 1e-2, 10)


def _matrices(key: Array, *shapes: tuple[int, int]) -> list[Array]:
    keys = jax.random.split(key, len(shapes))
    return list(map(jax.nn.initializers.glorot_uniform(), keys, shapes))


def residual_init(key: Array, inputs: int, outputs: int) -> Any:
    shapes = (inputs, WIDTH), (WIDTH, WIDTH), (WIDTH, WIDTH), (WIDTH, outputs)
    return _matrices(key, *shapes), jnp.ones(WIDTH), jnp.zeros(WIDTH), jnp.zeros(outputs)


def residual(params: Any, x: Array, key: Array | None) -> Array:
    (first, up, down, last), gain, shift, bias = params
    h = x @ first
    branch = jax.nn.relu((jax.nn.standardize(h) * gain + shift) @ up)
    if key is not None:
        branch *= jax.random.bernoulli(key, 1 - DROPOUT, branch.shape) / (1 - DROPOUT)
    return (h + branch @ down) @ last + bias


def gru_init(key: Array, inputs: int, outputs: int) -> Any:
    shapes = (1, 3 * WIDTH), (WIDTH, 3 * WIDTH), (WIDTH, outputs)
    return _matrices(key, *shapes), jnp.zeros(3 * WIDTH)


def gru(params: Any, x: Array, key: Array | None) -> Array:
    (W, U, head), b = params

    def step(h: Array, value: Array) -> tuple[Array, None]:
        new, old = (value * W[0] + b).reshape(3, -1), (h @ U).reshape(3, -1)
        reset, update = jax.nn.sigmoid(new[:2] + old[:2])
        return update * h + (1 - update) * jnp.tanh(new[2] + reset * old[2]), None

    return jax.lax.scan(step, jnp.zeros(WIDTH), x)[0] @ head


NETWORKS = vn.Network(residual_init, residual), vn.Network(gru_init, gru)


def mlps(network: vn.Network, rates: Any = RATES, first_seed: int = 0) -> list[vn.MLP]:
    seeds = range(first_seed, first_seed + WORKLOAD.members // len(rates))
    shared: dict[str, Any] = {"batch_size": WORKLOAD.batch, "epochs": WORKLOAD.epochs}
    return vn.grid(network=network, optimizer="adam", lr=rates, seed=seeds, **shared)


def _train_one(
    network: vn.Network, shared_order: bool, seed: Array, rate: Array, X: Array, y: Array
) -> tuple[Any, Array]:
    optimizer = optax.adam(rate)

    def loss(params: Any, rows: Array, key: Array) -> Array:
        keys = jax.random.split(key, len(rows))
        outputs = jax.vmap(network.apply, (None, 0, 0))(params, X[rows], keys)
        return jnp.mean((outputs - y[rows]) ** 2)

    def step(state: Any, batch: tuple[Array, Array]) -> tuple[Any, Array]:
        value, grads = jax.value_and_grad(loss)(state[0], *batch)
        updates, moments = optimizer.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    def epoch(state: Any, number: Array) -> tuple[Any, Array]:
        order_key, key = jax.random.split(jax.random.fold_in(jax.random.key(seed), number))
        order_key = jax.random.key(number) if shared_order else order_key
        order = jax.random.permutation(order_key, len(X))
        batches = order.reshape(WORKLOAD.steps, -1), jax.random.split(key, WORKLOAD.steps)
        state, losses = jax.lax.scan(step, state, batches)
        return state, losses.mean()

    params = network.init(jax.random.key(seed), X.shape[1], y.shape[1])
    with jax.default_matmul_precision("highest"):
        state = params, optimizer.init(params)
        (params, _), losses = jax.lax.scan(epoch, state, jnp.arange(WORKLOAD.epochs))
    return params, losses[-1]


def recipe(network: vn.Network, device: Device, shared_order: bool) -> Run:
    """`jit(vmap(scan(...)))` with Optax, and a part of the stack on each core."""
    trainer = jax.jit(jax.vmap(partial(_train_one, network, shared_order), (0, 0, None, None)))
    seeds, rates = np.array([(mlp.seed, mlp.lr) for mlp in mlps(network)]).T
    cores = (os.cpu_count() or 1) if device == "cpu" else 1
    parts = max(n for n in range(1, cores + 1) if len(seeds) % n == 0)

    def run() -> float:
        data = jax.device_put(WORKLOAD.data(), jax.devices(device)[0])

        def part(seeds: Any, rates: Any) -> float:
            return float(jax.device_get(trainer(seeds.astype(np.int32), rates, *data))[1].mean())

        with ThreadPoolExecutor(parts) as pool:
            return float(np.mean([*pool.map(part, np.split(seeds, parts), np.split(rates, parts))]))

    return run


def networks(repeats: int, device: Device = "cpu") -> Rows:
    for network in NETWORKS:
        call = partial(train, X=WORKLOAD.data()[0], y=WORKLOAD.data()[1], device=device)
        runs = {
            "ours": partial(call, mlps(network)),
            "the recipe": recipe(network, device, shared_order=False),
            "the recipe with one row order": recipe(network, device, shared_order=True),
        }
        timed = in_turn(runs, repeats)
        seconds, study = timed.pop("ours")
        for name, (theirs, loss) in timed.items():
            losses = f"{study.table()['train_loss'].mean():.3f} against {loss:.3f}"
            figure = (
                f"{theirs / seconds:.2f}: {seconds:.2f} s against {theirs:.2f} s; loss {losses}"
            )
            yield f"1000 of `{network.name}`, times as fast as {name}", figure, "0.9"
        before = len(cache._programs)
        call(mlps(network, RATES / 2, first_seed=100))
        yield "programs compiled for other rates and seeds", f"{len(cache._programs) - before}", "0"
