"""The usual JAX recipe: `jit(vmap(scan(...)))` with Optax."""

import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpy.typing import NDArray

from bench.peers import Device, Run
from bench.workloads import LEARNING_RATE, Hidden, Workload

Params = list[tuple[Array, Array]]
State = tuple[Params, optax.OptState]


class _Stack(NamedTuple):
    """Members that train in one call, all stored at `shape`."""

    shape: Hidden
    seeds: NDArray[np.int32]  # (members,)
    widths: NDArray[np.int32]  # (members, hidden layers)


def prepare(
    workload: Workload, device: Device, *, shared_order: bool = False, padded: bool = False
) -> Run:
    """Compile once per shape or, if `padded`, once per depth.

    With `shared_order`, all members see the same batches, which saves shuffling and gathering.
    """
    target = jax.devices(device)[0]
    X, y = workload.data()
    cores = os.cpu_count() or 1
    stacks = _stacks(workload, padded)
    # XLA alone leaves cores idle on small products.
    if device == "cpu" and len(stacks) < cores:
        stacks = [part for stack in stacks for part in _split(stack, cores)]
    trainers = {stack.shape: _trainer(workload, stack.shape, shared_order) for stack in stacks}

    def run() -> float:
        data = jax.device_put((X, y), target)

        def train(stack: _Stack) -> float:
            _, losses = jax.device_get(trainers[stack.shape](stack.seeds, stack.widths, *data))
            return float(losses.sum())

        # XLA releases the GIL, so threads let stacks compile and train side by side.
        with ThreadPoolExecutor(cores) as pool:
            return sum(pool.map(train, stacks)) / workload.members

    return run


def prepare_own_data(workload: Workload, Xs: NDArray[np.float32], ys: NDArray[np.float32]) -> Run:
    """Map over datasets too, on the CPU. The members have one shape, and the data is scaled."""
    (whole,), cores = _stacks(workload, padded=False), os.cpu_count() or 1
    trainer = jax.jit(jax.vmap(partial(_train_one, workload, whole.shape, False)))

    def train(stack: _Stack) -> float:
        own = slice(stack.seeds[0], stack.seeds[-1] + 1)
        return float(jax.device_get(trainer(stack.seeds, stack.widths, Xs[own], ys[own]))[1].sum())

    def run() -> float:
        with ThreadPoolExecutor(cores) as pool:
            return sum(pool.map(train, _split(whole, cores))) / workload.members

    return run


class Online:
    """A jitted step and forward pass over a stack of one shape, whose members share their rows."""

    def __init__(self, workload: Workload) -> None:
        (stack,), optimizer = _stacks(workload, padded=False), optax.adam(LEARNING_RATE)

        def start(seed: Array, widths: Array) -> State:
            params = _init(jax.random.key(seed), workload, stack.shape, widths)
            return params, optimizer.init(params)

        self._state = jax.jit(jax.vmap(start))(stack.seeds, stack.widths)
        step = jax.vmap(partial(_step, optimizer), (0, None, None))
        self._step = jax.jit(step, donate_argnums=0)
        self._forward = jax.jit(jax.vmap(_forward, (0, None)))

    def step(self, x: NDArray[np.float32], y: NDArray[np.float32]) -> Array:
        self._state, losses = self._step(self._state, x, y)
        return losses

    def forward(self, x: NDArray[np.float32]) -> Array:
        return self._forward(self._state[0], x)


def traced(workload: Workload, device: Any) -> Any:
    """The program of the deepest stack, with the shared order, for a device that may be absent."""
    stack = max(_stacks(workload, padded=True), key=lambda stack: len(stack.shape))
    sharding = jax.sharding.make_single_device_sharding(device)
    arrays = stack.seeds, stack.widths, *workload.data()
    shapes = (jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for a in arrays)
    return _trainer(workload, stack.shape, shared_order=True).trace(*shapes)


def _stacks(workload: Workload, padded: bool) -> list[_Stack]:
    groups: dict[int | Hidden, list[int]] = defaultdict(list)
    for seed, hidden in enumerate(workload.hidden):
        groups[len(hidden) if padded else hidden].append(seed)
    stacks = []
    for seeds in groups.values():
        widths = np.array([workload.hidden[seed] for seed in seeds], np.int32)
        stacks.append(_Stack(tuple(widths.max(axis=0).tolist()), np.array(seeds, np.int32), widths))
    # Largest first, so that no core is left alone with a long stack at the end.
    return sorted(stacks, key=lambda stack: -len(stack.seeds) * workload.flops_per_row(stack.shape))


def _split(stack: _Stack, cores: int) -> list[_Stack]:
    """Share a stack among cores, in equal parts because another size is another compile."""
    parts = max(n for n in range(1, cores + 1) if len(stack.seeds) % n == 0)
    pairs = zip(np.split(stack.seeds, parts), np.split(stack.widths, parts), strict=True)
    return [_Stack(stack.shape, seeds, widths) for seeds, widths in pairs]


def _trainer(workload: Workload, shape: Hidden, shared_order: bool) -> Any:
    # JAX caches by function identity, so a new partial is compiled afresh.
    train_one = partial(_train_one, workload, shape, shared_order)
    return jax.jit(jax.vmap(train_one, in_axes=(0, 0, None, None)))


def _train_one(
    workload: Workload,
    shape: Hidden,
    shared_order: bool,
    seed: Array,
    widths: Array,
    X: Array,
    y: Array,
) -> tuple[Params, Array]:
    optimizer = optax.adam(LEARNING_RATE)

    def step(state: State, rows: Array | slice) -> tuple[State, Array]:
        return _step(optimizer, state, X[rows], y[rows])

    def epoch(state: State, key: Array) -> tuple[State, Array]:
        if workload.steps == 1:
            # Order cannot matter within a single batch.
            return step(state, slice(None))
        order = jax.random.permutation(key, workload.rows)
        state, losses = jax.lax.scan(step, state, order.reshape(workload.steps, workload.batch))
        return state, losses.mean()

    init_key, own_key = jax.random.split(jax.random.key(seed))
    order_key = jax.random.key(workload.members) if shared_order else own_key
    params = _init(init_key, workload, shape, widths)
    (params, _), losses = jax.lax.scan(
        epoch, (params, optimizer.init(params)), jax.random.split(order_key, workload.epochs)
    )
    return params, losses[-1]


def _init(key: Array, workload: Workload, shape: Hidden, widths: Array) -> Params:
    """Glorot-uniform at the member's own widths.

    A ReLU unit with no weights in or out gets no gradient, so padding is masked here only.
    """
    stored = workload.layers(shape)
    fans = pairwise((workload.inputs, *widths, workload.outputs))
    # One draw for all layers, since each call of the generator is slow to compile.
    ends = np.cumsum([height * width for height, width in stored])
    draws = jnp.split(jax.random.uniform(key, (ends[-1],), minval=-1.0), ends[:-1])
    params = []
    for draw, (height, width), (fan_in, fan_out) in zip(draws, stored, fans, strict=True):
        mask = (jnp.arange(height)[:, None] < fan_in) & (jnp.arange(width) < fan_out)
        W = draw.reshape(height, width) * jnp.sqrt(6 / (fan_in + fan_out))
        params.append((jnp.where(mask, W, 0), jnp.zeros(width)))
    return params


def _step(
    optimizer: optax.GradientTransformation, state: State, x: Array, y: Array
) -> tuple[State, Array]:
    params, moments = state
    loss, grads = jax.value_and_grad(lambda own: jnp.mean((_forward(own, x) - y) ** 2))(params)
    updates, moments = optimizer.update(grads, moments)
    return (optax.apply_updates(params, updates), moments), loss


def _forward(params: Params, x: Array) -> Array:
    for depth, (W, b) in enumerate(params):
        # A GPU would otherwise round the factors to TF32.
        x = jnp.matmul(jax.nn.relu(x) if depth else x, W, precision="highest") + b
    return x
