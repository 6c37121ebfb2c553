"""Losses. Each puts its gradient in the place of the network's outputs."""

import math
from typing import Any

from vmapnets._engines.fused.compiling import inline, step
from vmapnets._engines.fused.functions import exp, log, softplus
from vmapnets._engines.fused.memory import floats, layer_at, load, store
from vmapnets._engines.fused.simd import absolute, maximum, minimum, splat, total, where
from vmapnets._engines.host import LANES
from vmapnets._settings.mlp import LOSS_TASKS

MSE, MAE, HUBER, GAUSSIAN, CROSS_ENTROPY, BINARY_CROSS_ENTROPY = range(len(LOSS_TASKS))

_LOG_TWO_PI = math.log(2 * math.pi)


@inline
def over_member(pack: Any, x: Any) -> Any:
    """In each lane, the sum over the lanes that belong to the same member."""
    return x if pack.lanewise else splat(total(x))


@inline
def pointwise(kind: int, output: Any, target: Any) -> tuple[Any, Any]:
    """The loss of one output, and its slope."""
    error = output - target
    if kind == MSE:
        return error * error, 2.0 * error
    if kind == MAE:
        return absolute(error), where(error > 0.0, 1.0, where(error < 0.0, -1.0, 0.0))
    if kind == HUBER:
        slope = minimum(maximum(error, -1.0), 1.0)
        return slope * (error - 0.5 * slope), slope
    soft, probability = softplus(output)  # BINARY_CROSS_ENTROPY
    return soft - output * target, probability - target


@inline
def gaussian(mean: Any, raw: Any, target: Any) -> tuple[Any, Any, Any]:
    variance, variance_slope = softplus(raw)
    variance += 1e-6
    error = mean - target
    slope = error / variance
    loss = 0.5 * (log(variance) + error * slope + _LOG_TWO_PI)
    return loss, slope, 0.5 * (1.0 / variance - slope * slope) * variance_slope


@inline
def cross_entropy(outputs: Any, classes: int, pitch: int, label: Any, weight: Any) -> Any:
    top = load(outputs, 0)
    for c in range(1, classes):
        top = maximum(top, load(outputs, c * pitch))
    norm, chosen = splat(0.0), splat(0.0)
    for c in range(classes):
        logit = load(outputs, c * pitch) - top
        chosen = where(label == c, logit, chosen)
        share = exp(logit)
        store(outputs, c * pitch, share)
        norm += share
    scale = weight / norm
    for c in range(classes):
        slope = load(outputs, c * pitch) * scale - where(label == c, weight, 0.0)
        store(outputs, c * pitch, where(weight > 0.0, slope, 0.0))
    return log(norm) - chosen


@inline
def _sums(kind: int, pack: Any, vectors: int) -> tuple[Any, Any, Any]:
    head, pitch, count = layer_at(pack.layers, pack.depth - 1), pack.pitch, pack.target_count
    above, targets, row_weights = head.above, floats(pack.targets), floats(pack.row_weights)
    loss_sum, weight_sum, counted = splat(0.0), splat(0.0), splat(0.0)
    for t in range(count):
        for v in range(vectors):
            at = v * LANES
            outputs, target = floats(above + 4 * at), load(targets, t * pitch + at)
            weight = where(target == target, load(row_weights, at), 0.0)  # a missing one is NaN
            counts = weight > 0.0
            if kind == CROSS_ENTROPY:
                value = cross_entropy(outputs, head.outputs, pitch, target, weight)
            else:
                if kind == GAUSSIAN:
                    raw = load(outputs, (count + t) * pitch)
                    value, slope, raw_slope = gaussian(load(outputs, t * pitch), raw, target)
                    store(outputs, (count + t) * pitch, where(counts, raw_slope * weight, 0.0))
                else:
                    value, slope = pointwise(kind, load(outputs, t * pitch), target)
                store(outputs, t * pitch, where(counts, slope * weight, 0.0))
            loss_sum += where(counts, value * weight, 0.0)
            weight_sum += weight
            counted += where(counts, 1.0, 0.0)
    return over_member(pack, loss_sum), over_member(pack, weight_sum), over_member(pack, counted)


@step
def loss(pack: Any, vectors: int) -> tuple[Any, Any, Any]:
    """These columns' weighted sum of losses, sum of weights, and count of targets with weight."""
    if pack.loss == MSE:  # so cheap that branches would cost more: it gets a loop of its own
        return _sums(MSE + 0, pack, vectors)
    return _sums(pack.loss, pack, vectors)
