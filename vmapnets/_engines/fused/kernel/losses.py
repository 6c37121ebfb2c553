"""Computes the losses, and overwrites the network's outputs with the gradient at them."""

from collections.abc import Callable
from functools import cache
from typing import Any

from vmapnets._engines.fused.kernel import xp
from vmapnets._engines.fused.kernel.compiling import inline, step
from vmapnets._engines.fused.kernel.memory import Pointer, floats, layer_at, load, store
from vmapnets._engines.fused.kernel.records import Pack
from vmapnets._engines.fused.kernel.simd import Lanes, maximum, splat, total, where
from vmapnets._engines.host import LANES
from vmapnets._rules.losses import LossKind, LossSpec

Sums = tuple[Lanes, Lanes, Lanes]


@inline
def over_member(pack: Pack, x: Lanes) -> Lanes:
    """Return in each lane the sum over the lanes that belong to the same member."""
    return x if pack.lanewise else splat(total(x))


@inline
def _cross_entropy(pack: Pack, outputs: Pointer, label: Lanes, weight: Lanes) -> Lanes:
    classes, pitch = layer_at(pack.layers, pack.depth - 1).outputs, pack.pitch
    top = load(outputs, 0)
    for c in range(1, classes):
        top = maximum(top, load(outputs, c * pitch))
    norm, chosen = splat(0.0), splat(0.0)
    for c in range(classes):
        logit = load(outputs, c * pitch) - top
        chosen = where(label == c, logit, chosen)
        share = xp.exp(logit)
        store(outputs, c * pitch, share)
        norm += share
    scale = weight / norm
    for c in range(classes):
        slope = load(outputs, c * pitch) * scale - where(label == c, weight, 0.0)
        store(outputs, c * pitch, where(weight > 0.0, slope, 0.0))
    return xp.log(norm) - chosen


@cache
def target_loss(loss: LossSpec) -> Callable[..., Lanes]:
    """Return a function that gives the loss of one target, whose first output is at `outputs`."""
    rule: Any = loss.rule

    def single(pack: Pack, outputs: Pointer, target: Lanes, weight: Lanes) -> Lanes:
        value, slope = rule(load(outputs, 0), target, splat(0.0), xp)
        store(outputs, 0, where(weight > 0.0, slope * weight, 0.0))
        return value

    def paired(pack: Pack, outputs: Pointer, target: Lanes, weight: Lanes) -> Lanes:
        spacing = pack.target_count * pack.pitch
        value, first, second = rule(load(outputs, 0), load(outputs, spacing), target, xp)
        store(outputs, 0, where(weight > 0.0, first * weight, 0.0))
        store(outputs, spacing, where(weight > 0.0, second * weight, 0.0))
        return value

    def at_levels(pack: Pack, outputs: Pointer, target: Lanes, weight: Lanes) -> Lanes:
        spacing, levels = pack.target_count * pack.pitch, floats(pack.levels)
        value, share = splat(0.0), splat(1 / pack.copies)
        for copy in range(pack.copies):
            one, slope = rule(load(outputs, copy * spacing), target, splat(levels[copy]), xp)
            store(outputs, copy * spacing, where(weight > 0.0, slope * (weight * share), 0.0))
            value = value + one if copy else one
        return value * share

    if loss.kind == LossKind.SOFTMAX:
        return _cross_entropy
    return inline(paired if loss.kind == LossKind.PAIRED else at_levels if loss.levels else single)


def loss_pass(loss: LossSpec) -> Callable[[Pack, int], Sums]:
    """Return `calls.loss` for this loss."""
    of_target = target_loss(loss)

    @step
    def sums(pack: Pack, vectors: int) -> Sums:
        above, pitch = layer_at(pack.layers, pack.depth - 1).above, pack.pitch
        targets, row_weights = floats(pack.targets), floats(pack.row_weights)
        losses, weights, counted = splat(0.0), splat(0.0), splat(0.0)
        for t in range(pack.target_count):
            for v in range(vectors):
                at = t * pitch + v * LANES
                target = load(targets, at)  # NaN is missing.
                weight = where(target == target, load(row_weights, v * LANES), 0.0)
                value = of_target(pack, floats(above + 4 * at), target, weight)
                losses += where(weight > 0.0, value * weight, 0.0)
                weights += weight
                counted += where(weight > 0.0, 1.0, 0.0)
        return over_member(pack, losses), over_member(pack, weights), over_member(pack, counted)

    return sums
