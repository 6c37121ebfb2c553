"""A user's loss and optimizer outside training."""

from collections.abc import Callable
from functools import partial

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
from vmapnets._rules.loss import Loss
from vmapnets._settings.functions import Function, function_name


def check_functions(architecture: Architecture) -> None:
    """Try them on shapes alone, so that a mistake shows before training."""
    optimizer = architecture.optimizer
    weights, rate = (jax.ShapeDtypeStruct(s, jnp.float32) for s in ((architecture.size,), ()))
    if architecture.loss.function:
        _check_loss(architecture.loss.function, architecture)
    if callable(optimizer):

        def one_update(weights: jax.Array, rate: jax.Array) -> Pytree:
            params, transformation = architecture.trainable(weights), optimizer(rate)
            return transformation.update(params, transformation.init(params), params)

        try:
            jax.eval_shape(one_update, weights, rate)
        except Exception as error:
            raise TypeError(
                "optimizer must be a function of the learning rate, which is a JAX array, that "
                "returns an Optax transformation needing only gradients and weights; "
                f"{function_name(optimizer)!r} raised: {error}"
            ) from error


def _check_loss(function: Function, architecture: Architecture) -> None:
    outputs = truth = jax.ShapeDtypeStruct((architecture.outputs,), jnp.float32)
    takes, advice = "(outputs, targets)", " For classes, pass task='classification'."
    if architecture.loss.task == "classification":
        takes, advice = "(logits, label)", " The label is the number of a class."
        truth = jax.ShapeDtypeStruct((), jnp.int32)
    rule = f"loss must be a JAX function {takes} -> scalar, of one row; {function_name(function)!r}"
    try:
        shape = jax.eval_shape(function, outputs, truth).shape
    except Exception as error:
        raise TypeError(f"{rule} raised: {str(error).rstrip('.')}.{advice}") from error
    if shape != ():
        raise TypeError(f"{rule} gave shape {shape}. Sum or average it.")


def loss_of_rows(
    loss: Loss, targets: Floats[ROWS, TARGETS]
) -> Callable[[Floats[N, ROWS, OUTPUTS]], Floats[N, ROWS]]:
    """A function from several networks' outputs to their losses."""
    handle, rows = devices.handle(CPU), len(targets)
    filled = np.minimum(np.arange(bucket(rows, 1)), rows - 1)  # keys of like sizes share a compile

    def losses(outputs: Floats[N, ROWS, OUTPUTS]) -> Floats[N, ROWS]:
        with tracing_for(handle), jax.debug_nans(False), jax.debug_infs(False):
            arrays = outputs[:, filled].astype(np.float32), targets[filled].astype(np.float32)
            return devices.fetch(_losses(loss, *devices.send(arrays, handle)))[:, :rows]

    return losses


@partial(jax.jit, static_argnums=0)
def _losses(loss: Loss, outputs: jax.Array, targets: jax.Array) -> jax.Array:
    return jax.vmap(partial(own_losses, loss), (0, None))(outputs, targets)
