"""A user's loss and optimizer outside training."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vmapnets._engines.device import CPU
from vmapnets._engines.stacked import devices
from vmapnets._engines.stacked.compiled import tracing_for
from vmapnets._engines.stacked.network import own_losses
from vmapnets._engines.stacked.optimizers import unflatten
from vmapnets._engines.stacked.spec import bucket
from vmapnets._members.architecture import Architecture
from vmapnets._settings.mlp import Function, function_name


def check_functions(architecture: Architecture) -> None:
    """Try them on shapes alone, so that a mistake shows before training."""
    loss, optimizer = architecture.loss, architecture.optimizer
    row, weights, rate = (
        jax.ShapeDtypeStruct(shape, jnp.float32)
        for shape in ((architecture.widths[-1],), (architecture.size,), ())
    )
    if callable(loss):
        rule = "a JAX function (outputs, targets) -> scalar, of one row"
        try:
            shape = jax.eval_shape(loss, row, row).shape
        except Exception as error:
            raise TypeError(
                f"loss must be {rule}; {function_name(loss)!r} raised: {error}"
            ) from error
        if shape != ():
            raise TypeError(
                f"loss must be {rule}; {function_name(loss)!r} gave shape {shape}. "
                "Sum or average it."
            )
    if callable(optimizer):

        def one_update(weights: Any, rate: Any) -> Any:
            params, transformation = unflatten(architecture, weights), optimizer(rate)
            return transformation.update(params, transformation.init(params), params)

        try:
            jax.eval_shape(one_update, weights, rate)
        except Exception as error:
            raise TypeError(
                "optimizer must be a function of the learning rate, which is a JAX array, that "
                "returns an Optax transformation needing only gradients and weights; "
                f"{function_name(optimizer)!r} raised: {error}"
            ) from error


def loss_of_rows(loss: Function, targets: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A function from scaled outputs, (networks, rows, targets), to losses, (networks, rows)."""
    handle, rows = devices.handle(CPU), len(targets)
    filled = np.minimum(np.arange(bucket(rows, 1)), rows - 1)  # keys of like sizes share a compile

    def losses(outputs: np.ndarray) -> np.ndarray:
        with tracing_for(handle), jax.debug_nans(False), jax.debug_infs(False):
            arrays = outputs[:, filled].astype(np.float32), targets[filled].astype(np.float32)
            return devices.fetch(_losses(loss, *devices.send(arrays, handle)))[:, :rows]

    return losses


@partial(jax.jit, static_argnums=0)
def _losses(loss: Function, outputs: Any, targets: Any) -> Any:
    return jax.vmap(partial(own_losses, loss), (0, None))(outputs, targets)
