"""One network in JAX: its forward pass."""

import operator
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from vmapnets import _hashing
from vmapnets._arrays import Pytree
from vmapnets._engines.stacked.algebra import dense, numbered
from vmapnets._engines.stacked.spec import ProgramSpec
from vmapnets._rules.activations import ACTIVATIONS

Fields = dict[str, Array]  # a record of one member
Params = Pytree  # as `Architecture.trainable` gives them


@cache
def with_written_slopes(rule: Callable[..., Any]) -> Callable[..., Array]:
    """A rule's value as a JAX function. Its slopes are those of its first arguments, in order.

    JAX's own would differ from the other engines' at a kink, such as ReLU's at zero.
    """

    @jax.custom_jvp
    def value(*arguments: Array) -> Array:
        return rule(*arguments, jnp)[0]

    @value.defjvp
    def _(arguments: tuple[Array, ...], changes: tuple[Array, ...]) -> tuple[Array, Array]:
        result, *slopes = rule(*arguments, jnp)
        return result, reduce(operator.add, map(operator.mul, slopes, changes))

    return value


def forward(
    spec: ProgramSpec, params: Params, x: Array, recipe: Fields, row_keys: Array | None
) -> Array:
    """(rows, inputs) to (rows, outputs). Dropout is applied if there are `row_keys`."""
    if spec.architecture.network:
        keys = None
        if row_keys is not None:
            keys = jnp.stack(jnp.broadcast_arrays(recipe["rng_key"], row_keys), axis=1)
        return spec.architecture.own.forward(jax.tree.leaves(params), x, keys)
    for layer, (W, b) in enumerate(params):
        x = dense(x, W, b)
        if layer == len(params) - 1:
            break
        x = with_written_slopes(ACTIVATIONS[spec.architecture.activation])(x)
        units = numbered(len(b), recipe["rng_key"])
        if spec.padded:
            x = jnp.where(units < recipe["widths"][layer + 1], x, 0)  # sigmoid(0) is not 0
        if row_keys is not None:
            unit_keys = _hashing.dropout_unit_key(jnp.uint32(layer), units)
            draw = _hashing.dropout_draw(row_keys[:, None], unit_keys)
            x *= jnp.where(draw >= recipe["drop_below"], recipe["keep_scale"], 0)
    return x
