"""A user's loss and optimizer outside training."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vmapnets._arrays import OUTPUTS, ROWS, TARGETS, Floats, N, Pytree
from vmapnets._engines.device import CPU
from vmapnets._engines.stacked import devices
from vmapnets._engines.stacked.compiled import tracing_for
from vmapnets._engines.stacked.losses import own_losses
from vmapnets._engines.stacked.spec import bucket
from vmapnets._members.architecture import Architecture
from vmapnets._members.own_network import require_unchanged
from vmapnets._members.traces import digest_of, trace
from vmapnets._rules.loss import Loss
from vmapnets._settings.digests import digest
from vmapnets._settings.functions import Function, function_name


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
    return jax.vmap(partial(own_losses, loss), (0, None))(outputs, targets)
