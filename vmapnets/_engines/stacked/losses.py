"""One network's losses and the sums for its scores, in JAX. Rows are the first axis."""

import jax
import jax.numpy as jnp
from jax import Array

from vmapnets._engines.stacked.network import numbered, sum_over, total, with_written_slopes
from vmapnets._engines.stacked.spec import ProgramSpec
from vmapnets._model.custom.running import custom_losses
from vmapnets._rules.losses import DEFAULT_LOSSES, LOSSES, Loss, LossKind


def built_in_losses(loss: Loss, outputs: Array, targets: Array) -> Array:
    """(rows, targets), from targets of which none is missing."""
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
    """These rows' weighted sum of losses, sum of weights, and count of targets with weight."""
    loss, known = spec.architecture.loss, ~jnp.isnan(targets)
    weights = jnp.where(known, weight[:, None], 0)
    # Outputs that do not count are cut off from the gradient, which there may be infinite or NaN.
    counts = jnp.tile(weights > 0, (loss.copies, *(1,) * (weights.ndim - 2)))
    outputs = jnp.where(counts, outputs, jax.lax.stop_gradient(outputs))
    if loss.function:
        losses, weights = (
            custom_losses(loss, outputs, targets)[:, None],
            weights.max(1, keepdims=True),
        )
    else:
        losses = built_in_losses(loss, outputs, jnp.where(known, targets, 0))
    loss_sum = total(jnp.where(weights > 0, weights * losses, 0), weight[0])
    weight_sum = total(weights, weight[0])
    if not spec.weighted:
        return loss_sum, weight_sum, weight_sum
    return loss_sum, weight_sum, total(jnp.sign(weights), weight[0])


def score_sums(loss: Loss, outputs: Array, targets: Array, weight: Array) -> Array:
    """(SUMS, targets) over these rows, as `Judged` defines them."""
    known = ~jnp.isnan(targets)
    weights, filled = jnp.where(known, weight[:, None], 0), jnp.where(known, targets, 0)
    right = own = jnp.zeros(targets.shape[1])

    def summed(terms: Array, weights: Array = weights) -> Array:
        return jnp.where(weights > 0, weights * terms, 0).sum(0)

    def of_whole_rows(terms: Array) -> Array:
        return jnp.zeros(targets.shape[1]).at[0].set(summed(terms, weights.max(1)))

    if loss.levels:
        outputs = jnp.sort(_by_copy(loss, outputs), axis=1).reshape(outputs.shape)
    if loss.task == "regression":
        predicted = loss.link.value(_by_copy(loss, outputs)[:, loss.middle], jnp)
        error = summed((predicted - filled) ** 2)
    else:
        error = summed(built_in_losses(LOSSES[DEFAULT_LOSSES[loss.task]], outputs, filled))
        chosen = outputs > 0 if loss.task == "multilabel" else outputs.argmax(1, keepdims=True)
        right = of_whole_rows(~(known & (chosen != filled)).any(1))
    if loss.function:
        own = of_whole_rows(custom_losses(loss, outputs, targets))
    elif loss.is_judged:
        own = summed(built_in_losses(loss, outputs, filled))
    return jnp.stack([error, right, own])


def _by_copy(loss: Loss, outputs: Array) -> Array:
    """(rows, copies, targets)."""
    return outputs.reshape(len(outputs), loss.copies, -1, *outputs.shape[2:])
