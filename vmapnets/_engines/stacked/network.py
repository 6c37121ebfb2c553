"""Defines one network in JAX: its products, forward pass, losses, scores and initial weights.

A stack is normally made with `jax.vmap`, which puts the member axis first. For the narrowest
networks that leaves a CPU's vectors mostly empty, and gives a GPU a launch for each tiny product.
Those run *lanewise*: the same functions are called without `vmap` on arrays with the member axis
last, and broadcasting does the mapping.
"""

import operator
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vmapnets._engines.stacked.stacks import ProgramSpec
from vmapnets._model.architecture import CustomArchitecture, DenseArchitecture
from vmapnets._model.custom.running import custom_losses, custom_predictions
from vmapnets._rules import hashing
from vmapnets._rules.activations import ACTIVATIONS
from vmapnets._rules.language import Count, Real, Xp
from vmapnets._rules.losses import DEFAULT_LOSSES, LOSSES, LossKind, LossSpec
from vmapnets._util.arrays import Pytree

Fields = dict[str, Array]  # the fields of one member's record
Params = Pytree  # the arrays that `Architecture.params` returns

_MOST_UNROLLED = 16


def numbered(count: int, like: Array) -> Array:
    """Return `arange(count)`, shaped to broadcast with `like`, which is one number per member."""
    return jnp.arange(count, dtype=jnp.uint32).reshape(count, *(1,) * like.ndim)


def sum_over(x: Array, axis: int) -> Array:
    """Sum over an axis. Short sums are written out, so that XLA fuses and vectorises them."""
    if x.shape[axis] > _MOST_UNROLLED:
        return x.sum(axis)
    return reduce(operator.add, jnp.unstack(x, axis=axis))


def total(x: Array, like: Array) -> Array:
    """Sum over every axis but the member axis, which `like` has only if it is lanewise."""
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
    """Return `x @ W + b`. JAX's own gradient of W comes out transposed, which slows the update."""
    return _product(x, W, 1, 0) + b


def _dense_backward(saved: tuple[Array, Array], delta: Array) -> tuple[Array, ...]:
    x, W = saved
    if delta.ndim == 3:
        return _product(delta, W, 1, 1), _product(x, delta, 0, 0), sum_over(delta, 0)

    def direct(x: Array, delta: Array) -> Array:
        return _product(x, delta, 0, 0)

    def transposed(x: Array, delta: Array) -> Array:
        return _product(jax.lax.optimization_barrier(x.T), delta, 1, 0)

    # XLA's fast CPU kernels take no transposed left side. For small layers a copy is cheaper.
    on_cpu = transposed if 1 < W.shape[1] <= 64 else direct
    gradient = jax.lax.platform_dependent(x, delta, cpu=on_cpu, default=direct)
    return _product(delta, W, 1, 1), gradient, delta.sum(0)


dense.defvjp(lambda x, W, b: (dense(x, W, b), (x, W)), _dense_backward)


@cache
def with_written_slopes(rule: Callable[..., Any]) -> Callable[..., Array]:
    """Return a rule as a JAX function that uses the rule's own slopes for its leading arguments.

    JAX's derivatives would differ from the other engines' at a kink, such as ReLU's at zero.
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
    """Map (rows, inputs) to (rows, outputs), with dropout if `row_keys` are given."""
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
            x = jnp.where(units < recipe["widths"][layer + 1], x, 0)  # sigmoid(0) is not 0.
        if row_keys is not None:
            unit_keys = hashing.dropout_unit_key(jnp.uint32(layer), units)
            draw = hashing.dropout_draw(row_keys[:, None], unit_keys)
            x *= jnp.where(draw >= recipe["drop_below"], recipe["keep_scale"], 0)
    return x


def built_in_losses(loss: LossSpec, outputs: Array, targets: Array) -> Array:
    """Return the losses, (rows, targets). No target may be missing."""
    if loss.rule is None:
        is_label = targets == numbered(outputs.shape[1], outputs[0, 0])
        return -jnp.where(is_label, jax.nn.log_softmax(outputs, axis=1), 0).sum(1, keepdims=True)
    rule = with_written_slopes(loss.rule)
    if loss.kind == LossKind.PAIRED:
        return rule(*jnp.split(outputs, 2, axis=1), targets)
    if not loss.levels:
        return rule(outputs, targets, jnp.float32(0))
    levels = jnp.array(loss.levels, jnp.float32).reshape(-1, *(1,) * (outputs.ndim - 1))
    return sum_over(rule(_by_copy(loss, outputs), targets[:, None], levels), 1) / loss.copies


def loss_sums(
    spec: ProgramSpec, outputs: Array, targets: Array, weight: Array
) -> tuple[Array, ...]:
    """Return the weighted sum of losses, the sum of weights, and how many targets have weight."""
    loss, known = spec.architecture.loss, ~jnp.isnan(targets)
    weights = jnp.where(known, weight[:, None], 0)
    # Outputs that do not count are cut off from the gradient, which may be infinite or NaN there.
    counts = weights[:, :1] > 0 if loss.own else weights > 0
    counts = jnp.tile(counts, (loss.copies, *(1,) * (weights.ndim - 2)))
    outputs = jnp.where(counts, outputs, jax.lax.stop_gradient(outputs))
    if loss.function:
        losses = custom_losses(loss, outputs, targets)[:, None]
        weights = weights.max(1, keepdims=True)
    else:
        losses = built_in_losses(loss, outputs, jnp.where(known, targets, 0))
    loss_sum = total(jnp.where(weights > 0, weights * losses, 0), weight[0])
    weight_sum = total(weights, weight[0])
    count = total(jnp.sign(weights), weight[0]) if spec.weighted else weight_sum
    return loss_sum, weight_sum, count


def score_sums(loss: LossSpec, outputs: Array, targets: Array, weight: Array) -> Array:
    """Return the sums that `Judged` defines over these rows, as (SUMS, targets)."""
    known = ~jnp.isnan(targets)
    weights, filled = jnp.where(known, weight[:, None], 0), jnp.where(known, targets, 0)
    right = loss_sum = jnp.zeros(targets.shape[1])

    def summed(terms: Array, weights: Array = weights) -> Array:
        return jnp.where(weights > 0, weights * terms, 0).sum(0)

    def of_whole_rows(terms: Array) -> Array:
        return jnp.zeros(targets.shape[1]).at[0].set(summed(terms, weights.max(1)))

    if loss.levels:
        outputs = jnp.sort(_by_copy(loss, outputs), axis=1).reshape(outputs.shape)
    if loss.function:
        loss_sum = of_whole_rows(custom_losses(loss, outputs, targets))
    elif loss.is_judged:
        loss_sum = summed(built_in_losses(loss, outputs, filled))
    if loss.other_shape is not None:
        error = loss_sum
    elif loss.own:
        error = summed((custom_predictions(loss, outputs) - filled) ** 2)
    elif loss.task == "regression":
        predicted = loss.link.value(_by_copy(loss, outputs)[:, loss.middle], jnp)
        error = summed((predicted - filled) ** 2)
    else:
        error = summed(built_in_losses(LOSSES[DEFAULT_LOSSES[loss.task]], outputs, filled))
        chosen = outputs > 0 if loss.task == "multilabel" else outputs.argmax(1, keepdims=True)
        right = of_whole_rows(~(known & (chosen != filled)).any(1))
    return jnp.stack([error, right, loss_sum])


def _by_copy(loss: LossSpec, outputs: Array) -> Array:
    """Reshape the outputs to (rows, outputs for each target, targets)."""
    return outputs.reshape(len(outputs), loss.copies, -1, *outputs.shape[2:])


def first_weights(spec: ProgramSpec, key: Count, widths: Count, limits: Real, xp: Xp) -> Real:
    """Draw padded weights, (members, parameters), from unpadded widths and `init_limits`."""
    parts = []
    for block in spec.architecture.blocks:
        part = xp.zeros((len(key), *block.shape), np.float32)
        if block.name == "W":
            inputs, outputs = (widths[:, block.layer + side, None, None] for side in (0, 1))
            row, column = xp.indices(block.shape, np.uint32)
            unit = hashing.initial_weight(key[:, None, None], block.layer, row * outputs + column)
            drawn = unit * limits[:, block.layer, None, None]
            part = xp.where((row < inputs) & (column < outputs), drawn, part)
        parts.append(part.reshape(len(key), -1))
    return xp.concatenate(parts, axis=1)
