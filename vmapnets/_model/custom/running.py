"""A user's Network outside training, on the CPU."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vmapnets._engines.device import CPU
from vmapnets._engines.stacked import devices
from vmapnets._engines.stacked.compiled import tracing_for
from vmapnets._engines.stacked.losses import custom_losses
from vmapnets._engines.stacked.spec import bucket
from vmapnets._model.architecture import Architecture
from vmapnets._model.custom.tracing import digest_of, require_unchanged, trace
from vmapnets._rules import hashing
from vmapnets._rules.losses import Loss
from vmapnets._settings.functions import Function, digest, function_name
from vmapnets._util.arrays import (
    INPUTS,
    MEMBERS,
    OUTPUTS,
    PARAMETERS,
    ROWS,
    TARGETS,
    Floats,
    N,
    Pytree,
)

_LEAST_ROWS, _PROBED_ROWS = 16, 4
_NUDGE, _SLACK = 1e-6, 1e-4  # both relative


def outputs(
    architecture: Architecture, weights: Floats[MEMBERS, PARAMETERS], x: Floats[ROWS, INPUTS]
) -> Floats[MEMBERS, ROWS, OUTPUTS]:
    """Members and rows are padded to few sizes, since each is a compile."""
    members, rows, handle = len(weights), len(x), devices.handle(CPU)
    weights = np.resize(weights, (bucket(members, 1), weights.shape[1]))
    x = np.resize(x.astype(np.float32), (bucket(max(rows, _LEAST_ROWS), 1), x.shape[1]))
    with tracing_for(handle), jax.debug_nans(False), jax.debug_infs(False):
        found = _outputs(architecture, *devices.send((weights, x), handle))
        return devices.fetch(found)[:members, :rows]


@partial(jax.jit, static_argnums=0)
def _outputs(architecture: Architecture, weights: jax.Array, x: jax.Array) -> jax.Array:
    return jax.vmap(architecture.own.forward, (0, None))(architecture.views(weights), x)


def probe(architecture: Architecture) -> tuple[float, ...]:
    """Some outputs for fixed weights and rows. Files hold these, so the numbers cannot change."""
    return tuple(_probes(architecture)[0].tolist())


def gives(architecture: Architecture, expected: tuple[float, ...]) -> bool:
    """Whether that is its probe, but for what rounding may grow to in this network."""
    found, nudged = _probes(architecture)
    if len(expected) != len(found):
        return False
    allowed = _SLACK * np.abs(found).max() + 30 * np.abs(nudged - found).max()
    return bool((np.abs(found - expected) <= allowed).all())


@lru_cache(maxsize=1024)
def _probes(architecture: Architecture) -> Floats[N, N]:
    """For the fixed weights, and for nearly those. Vectors are positive, as a variance must be."""

    def drawn(stream: int, count: int) -> Floats[N]:
        places = np.arange(count, dtype=np.uint32)
        return hashing.initial_weight(np.zeros(1, np.uint32), np.uint32(stream), places)

    weights, x = drawn(0, architecture.size), drawn(1, _PROBED_ROWS * architecture.inputs)
    for block in architecture.blocks:
        own = weights[block.start : block.end]
        own[:] = own * np.sqrt(3 / max(*block.shape, 1)) if block.decays else 0.5 + own / 4
    both = np.array([weights, weights * np.float32(1 + _NUDGE)])
    found = outputs(architecture, both, 2 * x.reshape(_PROBED_ROWS, -1))[..., :8]
    return np.nan_to_num(found.reshape(2, -1).astype(np.float64), posinf=0, neginf=0)


# MERGED: A user's loss and optimizer outside training.


def checked_functions(architecture: Architecture) -> tuple[str, ...]:
    """Try them on shapes alone, so that a mistake shows before training. Returns their digests."""
    optimizer, traced = architecture.optimizer, []
    if architecture.network:
        require_unchanged(architecture.own.network)
    weights, rate = (jax.ShapeDtypeStruct(s, jnp.float32) for s in ((architecture.size,), ()))
    if architecture.loss.function:
        traced.append(_traced_loss(architecture.loss.function, architecture))
    if callable(optimizer):

        def one_update(weights: jax.Array, rate: jax.Array) -> Pytree:
            params, transformation = architecture.trainable(weights), optimizer(rate)
            return transformation.update(params, transformation.init(params), params)

        try:
            traced.append(trace(one_update, weights, rate))
        except Exception as error:
            raise TypeError(
                "optimizer must be a function of the learning rate, which is a JAX array, that "
                "returns an Optax transformation needing only gradients and weights; "
                f"{function_name(optimizer)!r} raised: {error}"
            ) from error
    return tuple(map(digest_of, traced))


def _traced_loss(function: Function, architecture: Architecture) -> Any:
    outputs = truth = jax.ShapeDtypeStruct((architecture.outputs,), jnp.float32)
    takes, advice = "(outputs, targets)", " For classes, pass task='classification'."
    if architecture.loss.task == "classification":
        takes, advice = "(logits, label)", " The label is the number of a class."
        truth = jax.ShapeDtypeStruct((), jnp.int32)
    rule = f"loss must be a JAX function {takes} -> scalar, of one row; {function_name(function)!r}"
    try:
        shape = jax.eval_shape(function, outputs, truth).shape
        traced = trace(function, outputs, truth)
    except Exception as error:
        raise TypeError(f"{rule} raised: {str(error).rstrip('.')}.{advice}") from error
    if shape != ():
        raise TypeError(f"{rule} gave shape {shape}. Sum or average it.")
    return traced


def loss_of_rows(
    loss: Loss, targets: Floats[ROWS, TARGETS]
) -> Callable[[Floats[N, ROWS, OUTPUTS]], Floats[N, ROWS]]:
    """A function from several networks' outputs to their losses."""
    handle, rows = devices.handle(CPU), len(targets)
    filled = np.minimum(np.arange(bucket(rows, 1)), rows - 1)  # keys of like sizes share a compile
    compiled = partial(_losses, loss, digest(loss.function))

    def losses(outputs: Floats[N, ROWS, OUTPUTS]) -> Floats[N, ROWS]:
        with tracing_for(handle), jax.debug_nans(False), jax.debug_infs(False):
            arrays = outputs[:, filled].astype(np.float32), targets[filled].astype(np.float32)
            return devices.fetch(compiled(*devices.send(arrays, handle)))[:, :rows]

    return losses


@partial(jax.jit, static_argnums=(0, 1))
def _losses(loss: Loss, code: str, outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """`code` makes for a new compile once a value that the function reads has changed."""
    return jax.vmap(partial(custom_losses, loss), (0, None))(outputs, targets)
