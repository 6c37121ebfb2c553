"""One network in JAX: its forward pass and its losses."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from vmapnets import _hashing
from vmapnets._engines.stacked.algebra import dense, numbered, total
from vmapnets._engines.stacked.spec import ProgramSpec

Params = list[tuple[Array, Array]]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "leaky_relu": jax.nn.leaky_relu,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
}


def forward(
    spec: ProgramSpec, params: Params, x: Array, recipe: Any, row_keys: Array | None
) -> Array:
    """(rows, inputs) to (rows, outputs). Dropout is applied if there are `row_keys`."""
    for layer, (W, b) in enumerate(params):
        x = dense(x, W, b)
        if layer == len(params) - 1:
            break
        x = ACTIVATIONS[spec.architecture.activation](x)
        units = numbered(len(b), recipe["rng_key"])
        if spec.padded:
            x = jnp.where(units < recipe["widths"][layer + 1], x, 0)  # sigmoid(0) is not 0
        if row_keys is not None:
            unit_keys = _hashing.dropout_unit_key(jnp.uint32(layer), units)
            draw = _hashing.dropout_draw(row_keys[:, None], unit_keys)
            x *= jnp.where(draw >= recipe["drop_below"], recipe["keep_scale"], 0)
    return x


def _gaussian(outputs: Array, targets: Array) -> Array:
    mean, raw = jnp.split(outputs, 2, axis=1)
    variance = jax.nn.softplus(raw) + 1e-6
    return 0.5 * (jnp.log(2 * jnp.pi * variance) + (mean - targets) ** 2 / variance)


def _cross_entropy(outputs: Array, targets: Array) -> Array:
    is_label = targets == numbered(outputs.shape[1], outputs[0, 0])
    return -jnp.where(is_label, jax.nn.log_softmax(outputs, axis=1), 0).sum(1, keepdims=True)


# Each gives (rows, targets) from outputs and targets.
LOSSES: dict[str, Callable[[Array, Array], Any]] = {
    "mse": optax.losses.squared_error,
    "mae": lambda outputs, targets: jnp.sign(outputs - targets) * (outputs - targets),
    "huber": optax.losses.huber_loss,
    "gaussian": _gaussian,
    "cross_entropy": _cross_entropy,
    "binary_cross_entropy": lambda outputs, targets: jax.nn.softplus(outputs) - outputs * targets,
}


def loss_sums(
    spec: ProgramSpec, outputs: Array, targets: Array, weight: Array
) -> tuple[Array, ...]:
    """These rows' weighted sum of losses, sum of weights, and count of targets with weight."""
    loss, known = spec.architecture.loss, ~jnp.isnan(targets)
    weights = jnp.where(known, weight[:, None], 0)
    if callable(loss):
        # Rows that do not count are cut off from the gradient, whatever the function makes of them.
        outputs = jnp.where(weights > 0, outputs, jax.lax.stop_gradient(outputs))
        losses, weights = own_losses(loss, outputs, targets)[:, None], weights.max(1, keepdims=True)
    else:
        losses = LOSSES[loss](outputs, jnp.where(known, targets, 0))
    loss_sum = total(jnp.where(weights > 0, weights * losses, 0), weight[0])
    weight_sum = total(weights, weight[0])
    if not spec.weighted:
        return loss_sum, weight_sum, weight_sum
    return loss_sum, weight_sum, total(jnp.sign(weights), weight[0])


def own_losses(loss: Callable[..., Array], outputs: Array, targets: Array) -> Array:
    """(rows,). The user's function sees a missing target as one that is predicted perfectly."""
    perfect = jax.lax.stop_gradient(outputs)
    return jax.vmap(loss)(outputs, jnp.where(jnp.isnan(targets), perfect, targets))


def score_sums(spec: ProgramSpec, outputs: Array, targets: Array, weight: Array) -> Array:
    """(2, targets) over these rows, as `Judged` defines them."""
    loss, known = spec.architecture.loss, ~jnp.isnan(targets)
    own = own_losses(loss, outputs, targets) if callable(loss) else None
    weights, targets = jnp.where(known, weight[:, None], 0), jnp.where(known, targets, 0)

    def summed(terms: Array, weights: Array = weights) -> Array:
        return jnp.where(weights > 0, weights * terms, 0).sum(0)

    second = jnp.zeros(targets.shape[1])
    if loss == "cross_entropy":
        first = summed(LOSSES[loss](outputs, targets))
        second = summed(outputs.argmax(1, keepdims=True) == targets)
    elif loss == "binary_cross_entropy":
        first = summed(LOSSES[loss](outputs, targets))
        is_wrong = known & ((outputs > 0) != (targets > 0))
        second = second.at[0].set(summed(~is_wrong.any(1), weights.max(1)))
    else:
        first = summed((outputs[:, : targets.shape[1]] - targets) ** 2)
        if own is not None:
            second = second.at[0].set(summed(own, weights.max(1)))
        elif loss == "gaussian":
            second = summed(LOSSES[loss](outputs, targets))
    return jnp.stack([first, second])
