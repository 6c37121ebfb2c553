"""Runs a custom Network or loss outside training, on the CPU."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vmapnets._data.matrices import chunks
from vmapnets._model.architecture import Block, CustomArchitecture
from vmapnets._model.custom.tracing import TracedNetwork, loss_digest
from vmapnets._rules import hashing
from vmapnets._rules.losses import LossSpec
from vmapnets._util import jax_runtime
from vmapnets._util.arrays import MEMBERS, OUTPUTS, PARAMETERS, ROWS, TARGETS, Floats, N
from vmapnets._util.grouping import bucket
from vmapnets._util.jax_runtime import plain_settings

_LEAST_ROWS, _PROBED_ROWS = 16, 4
_NUDGE, _SLACK = 1e-6, 1e-4  # Both are relative.


def network_outputs(
    architecture: CustomArchitecture, weights: Floats[MEMBERS, PARAMETERS], x: Floats
) -> Floats[MEMBERS, ROWS, OUTPUTS]:
    """Run a Network on (rows, inputs), or on such rows for each member.

    Members and rows are padded to a few sizes, since each size is a compile.
    """
    members, rows = len(weights), x.shape[-2]
    weights = np.resize(weights, (bucket(members, 1), weights.shape[1]))
    x = x.astype(np.float32).take(np.arange(bucket(max(rows, _LEAST_ROWS), 1)), -2, mode="wrap")
    x = x if x.ndim == 2 else np.resize(x, (len(weights), *x.shape[1:]))
    forward = partial(_forward, architecture.traced, architecture.blocks)
    return _on_the_cpu(forward, weights, x)[:members, :rows]


def probe(architecture: CustomArchitecture) -> tuple[float, ...]:
    """Return some outputs for fixed weights and rows. Files hold these, so they cannot change."""
    return tuple(_probes(architecture)[0].tolist())


def gives(architecture: CustomArchitecture, expected: tuple[float, ...]) -> bool:
    """Return whether `expected` is the network's probe, up to the rounding that it amplifies."""
    found, nudged = _probes(architecture)
    if len(expected) != len(found):
        return False
    allowed = _SLACK * np.abs(found).max() + 30 * np.abs(nudged - found).max()
    return bool((np.abs(found - expected) <= allowed).all())


def row_losses(loss: LossSpec, outputs: int) -> Callable[[Floats, Floats], Floats[N, ROWS]]:
    """Return a function from (networks, rows, outputs) and the rows' targets to custom losses."""
    compiled = partial(_losses, loss, loss_digest(loss, outputs))

    def losses(found: Floats, targets: Floats) -> Floats[N, ROWS]:
        rows = len(targets)
        filled = np.minimum(np.arange(bucket(rows, 1)), rows - 1)  # Similar sizes share a compile.
        padded = found[:, filled].astype(np.float32), targets[filled].astype(np.float32)
        return _on_the_cpu(compiled, *padded)[:, :rows]

    return losses


def row_predictions(loss: LossSpec, jit: bool = False) -> Callable[[Floats], Floats]:
    """Return a function that applies a Loss's `predict` to (..., outputs).

    Without `jit` it reads its global values as they are at each call, as a Python function does.
    """
    plain = partial(custom_predictions, loss)
    predict = jax.jit(plain) if jit else plain

    def predictions(outputs: Floats) -> Floats:
        rows = outputs.reshape(-1, outputs.shape[-1])
        found = _on_the_cpu(predict, _padded(rows))[: len(rows)]
        return found.reshape(outputs.shape[:-1] + found.shape[-1:])

    return predictions


def first_slopes(loss: LossSpec, outputs: int, y: Floats[ROWS, TARGETS]) -> Floats[ROWS]:
    """Return how steep a Loss is on each row near zero, where outputs start.

    A few such outputs are tried. A row gets NaN if none gives a finite loss and gradient.
    """
    trials = np.random.default_rng(0).uniform(-0.5, 0.5, (_PROBED_ROWS, outputs)).astype(np.float32)
    compiled = partial(_slopes, loss, loss_digest(loss, outputs))
    pieces = (y[rows] for rows in chunks(len(y), trials.size))
    return np.concatenate(
        [_on_the_cpu(compiled, trials, _padded(own))[: len(own)] for own in pieces]
    )


def custom_predictions(loss: LossSpec, outputs: Array) -> Array:
    """Map (..., outputs) to a Loss's predictions, with each row's flattened on the last axis."""
    assert loss.own
    if not loss.predict:
        return outputs
    found = jax.vmap(loss.predict)(outputs.reshape(-1, outputs.shape[-1]))
    return found.astype(outputs.dtype).reshape(*outputs.shape[:-1], math.prod(loss.own.shape))


def depends_on_the_origin(loss: LossSpec, outputs: int) -> bool:
    """Return whether a loss for regression changes if outputs and targets shift together."""
    # These are multiples of 1/64, so the shift rounds no difference.
    found, targets = np.random.default_rng(0).integers(-128, 128, (2, _LEAST_ROWS, outputs)) / 64
    losses = row_losses(loss, outputs)
    plain, shifted = (losses(found[None] + shift, targets + shift) for shift in (0, 3))
    return not np.allclose(plain, shifted, rtol=1e-3, atol=1e-4, equal_nan=True)


def custom_losses(loss: LossSpec, outputs: Array, targets: Array) -> Array:
    """Return a loss for each row. A bare function sees a missing target as predicted perfectly."""
    assert loss.function
    if loss.own:  # A row that lacks a target lacks them all, and has no weight.
        return jax.vmap(loss.function)(outputs, targets)
    if loss.task == "classification":  # A row without a label has no weight.
        return jax.vmap(loss.function)(outputs, jnp.nan_to_num(targets[:, 0]).astype(jnp.int32))
    perfect = jax.lax.stop_gradient(outputs)
    return jax.vmap(loss.function)(outputs, jnp.where(jnp.isnan(targets), perfect, targets))


def _padded(rows: Floats) -> Floats:
    """Repeat the rows up to one of a few numbers, since each number is a compile."""
    return np.resize(
        rows.astype(np.float32), (bucket(max(len(rows), _LEAST_ROWS), 1), rows.shape[1])
    )


def _on_the_cpu(function: Callable[..., Array], *arrays: Floats) -> Any:
    cpu = jax_runtime.cpu()
    with jax.default_device(cpu), plain_settings(), jax.debug_nans(False), jax.debug_infs(False):
        return np.asarray(function(*jax.device_put(arrays, cpu)).block_until_ready())


@partial(jax.jit, static_argnums=(0, 1))
def _forward(network: TracedNetwork, blocks: tuple[Block, ...], weights: Array, x: Array) -> Array:
    return network.of_members([block.view(weights) for block in blocks], x)


@partial(jax.jit, static_argnums=(0, 1))
def _losses(loss: LossSpec, digest: str, outputs: Array, targets: Array) -> Array:
    """`digest` causes a new compile once a value that the function reads has changed."""
    return jax.vmap(partial(custom_losses, loss), (0, None))(outputs, targets)


@partial(jax.jit, static_argnums=(0, 1))
def _slopes(loss: LossSpec, digest: str, trials: Array, y: Array) -> Array:
    function: Any = loss.function

    def steepness(outputs: Array, y: Array) -> Array:
        value, slopes = jax.value_and_grad(lambda own: jnp.float32(function(own, y)))(outputs)
        return jnp.where(jnp.isfinite(value + slopes.sum()), jnp.abs(slopes).max(), jnp.nan)

    return jnp.nanmean(jax.vmap(jax.vmap(steepness, (None, 0)), (0, None))(trials, y), axis=0)


@lru_cache(maxsize=1024)
def _probes(architecture: CustomArchitecture) -> Floats[N, N]:
    """Probe with fixed weights, and with nearly those. Vectors are positive, like variances."""

    def drawn(stream: int, count: int) -> Floats[N]:
        indices = np.arange(count, dtype=np.uint32)
        return hashing.initial_weight(np.zeros(1, np.uint32), np.uint32(stream), indices)

    weights, x = drawn(0, architecture.size), drawn(1, _PROBED_ROWS * architecture.inputs)
    for block in architecture.blocks:
        own = weights[block.start : block.end]
        own[:] = own * np.sqrt(3 / max(*block.shape, 1)) if block.decays else 0.5 + own / 4
    both = np.array([weights, weights * np.float32(1 + _NUDGE)])
    found = network_outputs(architecture, both, 2 * x.reshape(_PROBED_ROWS, -1))[..., :8]
    return np.nan_to_num(found.reshape(2, -1).astype(np.float64), posinf=0, neginf=0)
