"""Runs a custom Network or loss outside training, on the CPU."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vmapnets._model.architecture import Block, CustomArchitecture
from vmapnets._model.custom.tracing import TracedNetwork, loss_digest
from vmapnets._rules import hashing
from vmapnets._rules.losses import LossSpec
from vmapnets._util import jax_runtime
from vmapnets._util.arrays import MEMBERS, OUTPUTS, PARAMETERS, ROWS, Floats, N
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


def row_predictions(loss: LossSpec, outputs: Floats) -> Floats:
    """Apply a Loss's `predict` to (..., outputs).

    It is not jitted, so that it reads its global values as they are now, as a Python function does.
    """
    rows = outputs.reshape(-1, outputs.shape[-1]).astype(np.float32)
    padded = np.resize(rows, (bucket(max(len(rows), _LEAST_ROWS), 1), rows.shape[1]))
    found = _on_the_cpu(partial(custom_predictions, loss), padded)
    return found[: len(rows)].reshape(outputs.shape[:-1] + found.shape[-1:])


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
