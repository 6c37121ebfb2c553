"""Computes the losses, and overwrites the network's outputs with the gradient at them."""

from collections.abc import Callable

from vmapnets._engines.fused.kernel.compiling import inline, step
from vmapnets._engines.fused.kernel.memory import Pointer, floats, layer_at, load, store
from vmapnets._engines.fused.kernel.records import Pack
from vmapnets._engines.fused.kernel.rules import paired, pointwise
from vmapnets._engines.fused.kernel.simd import Lanes, maximum, splat, total, where
from vmapnets._engines.fused.kernel.xp import exp, log
from vmapnets._engines.host import LANES
from vmapnets._rules.losses import LossKind

POINTWISE, PAIRED, SOFTMAX = map(int, (LossKind.POINTWISE, LossKind.PAIRED, LossKind.SOFTMAX))

Sums = tuple[Lanes, Lanes, Lanes]


@inline
def over_member(pack: Pack, x: Lanes) -> Lanes:
    """Return in each lane the sum over the lanes that belong to the same member."""
    return x if pack.lanewise else splat(total(x))


@inline
def cross_entropy(outputs: Pointer, classes: int, pitch: int, label: Lanes, weight: Lanes) -> Lanes:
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
def of_target(
    pack: Pack, form: int, rule: int, copies: int, outputs: Pointer, target: Lanes, weight: Lanes
) -> Lanes:
    """Return the loss of one target, whose first output is at `outputs`."""
    spacing, counts = pack.target_count * pack.pitch, weight > 0.0
    if form == SOFTMAX:
        classes = layer_at(pack.layers, pack.depth - 1).outputs
        return cross_entropy(outputs, classes, pack.pitch, target, weight)
    if form == PAIRED:
        value, first, second = paired(rule, load(outputs, 0), load(outputs, spacing), target)
        store(outputs, 0, where(counts, first * weight, 0.0))
        store(outputs, spacing, where(counts, second * weight, 0.0))
        return value
    value, levels, share = splat(0.0), floats(pack.levels), splat(1 / copies)
    for copy in range(copies):
        one, slope = pointwise(rule, load(outputs, copy * spacing), target, splat(levels[copy]))
        store(outputs, copy * spacing, where(counts, slope * (weight * share), 0.0))
        value = value + one if copy else one
    return value * share


@inline
def _sums(pack: Pack, form: int, rule: int, copies: int, vectors: int) -> Sums:
    above, pitch = layer_at(pack.layers, pack.depth - 1).above, pack.pitch
    targets, row_weights = floats(pack.targets), floats(pack.row_weights)
    loss_sum, weight_sum, counted = splat(0.0), splat(0.0), splat(0.0)
    for t in range(pack.target_count):
        for v in range(vectors):
            at = t * pitch + v * LANES
            target = load(targets, at)
            weight = where(target == target, load(row_weights, v * LANES), 0.0)  # NaN is missing
            value = of_target(pack, form, rule, copies, floats(above + 4 * at), target, weight)
            loss_sum += where(weight > 0.0, value * weight, 0.0)
            weight_sum += weight
            counted += where(weight > 0.0, 1.0, 0.0)
    return over_member(pack, loss_sum), over_member(pack, weight_sum), over_member(pack, counted)


def _loop_for(form: int) -> Callable[[Pack, int], Sums]:
    """Make a loop for one kind of loss. Together, their constants would not fit the registers."""
    return step(lambda pack, vectors: _sums(pack, form, pack.rule, pack.copies, vectors))


_pointwise_loop, _paired_loop, _softmax_loop = map(_loop_for, (POINTWISE, PAIRED, SOFTMAX))


@step
def _first_rule_loop(pack: Pack, vectors: int) -> Sums:
    """Sum the squared error, which is so cheap that branches would cost more than it does."""
    return _sums(pack, POINTWISE, 0, 1, vectors)


@inline
def loss(pack: Pack, vectors: int) -> Sums:
    """Return the weighted sum of losses, the sum of weights, and the count of weighted targets."""
    if pack.form == SOFTMAX:
        return _softmax_loop(pack, vectors)
    if pack.form == PAIRED:
        return _paired_loop(pack, vectors)
    if pack.rule == 0 and pack.copies == 1:
        return _first_rule_loop(pack, vectors)
    return _pointwise_loop(pack, vectors)
