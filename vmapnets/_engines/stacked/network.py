"""Sums and products for one network, whose arrays may end in an extra axis of members.

A stack is normally made with `jax.vmap`, which puts the member axis first. For the narrowest
networks that leaves a CPU's vectors mostly empty, and gives a GPU a launch for each tiny product.
So for those the same functions are called without `vmap` on arrays with the member axis last, and
broadcasting does the mapping.
"""

import operator
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from vmapnets._engines.stacked.spec import ProgramSpec
from vmapnets._model.architecture import CustomArchitecture, DenseArchitecture
from vmapnets._rules import hashing
from vmapnets._rules.activations import ACTIVATIONS
from vmapnets._util.arrays import Pytree

_MOST_UNROLLED = 16


def numbered(count: int, like: Array) -> Array:
    """`arange(count)`, shaped to broadcast with the per-member number `like`."""
    return jnp.arange(count, dtype=jnp.uint32).reshape(count, *(1,) * like.ndim)


def sum_over(x: Array, axis: int) -> Array:
    """With members last, short sums are written out, which XLA fuses and vectorises."""
    if x.shape[axis] > _MOST_UNROLLED:
        return x.sum(axis)
    return reduce(operator.add, jnp.unstack(x, axis=axis))


def total(x: Array, like: Array) -> Array:
    """The sum over every axis but that of members."""
    if not like.ndim:
        return x.sum()
    return reduce(lambda rest, _: sum_over(rest, 0), range(x.ndim - 1), x)


def _product(a: Array, b: Array, a_axis: int, b_axis: int) -> Array:
    """Contract an axis of each of two matrices."""
    if a.ndim == 2 and a.shape[a_axis] > 1:
        axes = ((a_axis,), (b_axis,)), ((), ())
        return jax.lax.dot_general(a, b, axes, precision="highest")  # not a GPU's default, TF32
    if a.shape[a_axis] > _MOST_UNROLLED:
        return (jnp.moveaxis(a, a_axis, 0)[:, :, None] * jnp.moveaxis(b, b_axis, 0)[:, None]).sum(0)
    pairs = zip(jnp.unstack(a, axis=a_axis), jnp.unstack(b, axis=b_axis), strict=True)
    return reduce(operator.add, (left[:, None] * right[None] for left, right in pairs))


@jax.custom_vjp
def dense(x: Array, W: Array, b: Array) -> Array:
    """`x @ W + b`. JAX's own gradient of W comes out transposed, which slows the update."""
    return _product(x, W, 1, 0) + b


def _dense_backward(saved: tuple[Array, Array], delta: Array) -> tuple[Array, ...]:
    x, W = saved
    if delta.ndim == 3:
        return _product(delta, W, 1, 1), _product(x, delta, 0, 0), sum_over(delta, 0)

    def direct(x: Array, delta: Array) -> Array:
        return _product(x, delta, 0, 0)

    def turned(x: Array, delta: Array) -> Array:
        return _product(jax.lax.optimization_barrier(x.T), delta, 1, 0)

    # XLA's fast CPU kernels take no transposed left side. For small layers a copy is the cheaper.
    on_cpu = turned if 1 < W.shape[1] <= 64 else direct
    gradient = jax.lax.platform_dependent(x, delta, cpu=on_cpu, default=direct)
    return _product(delta, W, 1, 1), gradient, delta.sum(0)


dense.defvjp(lambda x, W, b: (dense(x, W, b), (x, W)), _dense_backward)

# MERGED: One network in JAX: its forward pass.

Fields = dict[str, Array]  # a record of one member
Params = Pytree  # as `Architecture.params` gives them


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
    if isinstance(spec.architecture, CustomArchitecture):
        keys = None
        if row_keys is not None:
            keys = jnp.stack(jnp.broadcast_arrays(recipe["rng_key"], row_keys), axis=1)
        return spec.architecture.traced.forward(jax.tree.leaves(params), x, keys)
    assert isinstance(spec.architecture, DenseArchitecture)
    for layer, (W, b) in enumerate(params):
        x = dense(x, W, b)
        if layer == len(params) - 1:
            break
        x = with_written_slopes(ACTIVATIONS[spec.architecture.activation])(x)
        units = numbered(len(b), recipe["rng_key"])
        if spec.padded:
            x = jnp.where(units < recipe["widths"][layer + 1], x, 0)  # sigmoid(0) is not 0
        if row_keys is not None:
            unit_keys = hashing.dropout_unit_key(jnp.uint32(layer), units)
            draw = hashing.dropout_draw(row_keys[:, None], unit_keys)
            x *= jnp.where(draw >= recipe["drop_below"], recipe["keep_scale"], 0)
    return x
