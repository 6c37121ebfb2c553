"""Tries a user's loss and optimizer on shapes alone, so that a mistake shows before training."""

from typing import Any

import jax
import jax.numpy as jnp

from vmapnets._engines.stacked.optimizers import unflatten
from vmapnets._members.architecture import Architecture
from vmapnets._settings.mlp import function_name


def check_functions(architecture: Architecture) -> None:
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
