"""Sums and products for one network, whose arrays may end in an extra axis of members.

A stack is normally made with `jax.vmap`, which puts the member axis first. For the narrowest
networks that leaves a CPU's vectors mostly empty, and gives a GPU a launch for each tiny product.
So for those the same functions are called without `vmap` on arrays with the member axis last, and
broadcasting does the mapping.
"""

import operator
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array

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
