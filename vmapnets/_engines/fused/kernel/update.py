"""Takes one step of the optimizer."""

import math
from collections.abc import Callable

from numba.core.registry import cpu_target

from vmapnets._engines.fused.kernel import calls, xp
from vmapnets._engines.fused.kernel.compiling import inline, step
from vmapnets._engines.fused.kernel.losses import over_member
from vmapnets._engines.fused.kernel.memory import (
    Pointer,
    floats,
    get,
    layer_at,
    load,
    put,
    store,
    words,
)
from vmapnets._engines.fused.kernel.records import Pack
from vmapnets._engines.fused.kernel.simd import (
    Lanes,
    absolute,
    any_lane,
    at_lane,
    inverse_sqrt,
    invert,
    lane_numbers,
    maximum,
    minimum,
    multiply_add,
    splat,
    sqrt,
    to_floats,
    where,
)
from vmapnets._engines.fused.kernel.xp import expm1
from vmapnets._engines.host import LANES
from vmapnets._engines.kinds import ADAM_EPSILON
from vmapnets._rules.schedules import SCHEDULES, stage

_FLUSH = 1e-30  # moments decay into slow denormals behind dead units; these count as zero
# An L2 penalty shrinks the weights of dead units without end, and their products are denormals too.
_LEAST_WEIGHT = 1e-12
# On Intel a vector's root takes about twice as long as its division, on the same unit, and the two
# would be most of the update. On AMD a root is quicker than a refined estimate.
_TRIPLE, _PROCESSOR, _ = cpu_target.target_context.codegen().magic_tuple()
_ROOTS_ARE_SLOW = _TRIPLE.startswith("x86_64") and not _PROCESSOR.startswith("znver")


def _by_lane(schedules: list[Callable[..., Lanes]]) -> Callable[[Lanes, Lanes], Lanes]:
    """Make `f(which, left)`, which applies the schedule that `which` names in each lane."""
    *earlier, last = schedules
    if not earlier:
        return inline(lambda which, left: last(left, xp))
    before, number = _by_lane(earlier), len(earlier)
    return inline(lambda which, left: where(which == number, last(left, xp), before(which, left)))


_schedule = _by_lane(list(SCHEDULES.values()))


@step
def scheduled_rate(pack: Pack) -> Lanes:
    span = get(pack.first_epoch), get(pack.last_epoch), get(pack.batches)
    rise, left = stage(
        get(pack.epoch), get(pack.batch), span[0], span[1], span[2], get(pack.warmup), xp
    )
    return get(pack.lr) * rise * _schedule(get(pack.schedule), left)


@inline
def _clipped(pack: Pack, scale: Lanes) -> Lanes:
    """Return `scale`, lowered where the scaled gradient would be longer than the member's limit."""
    limit = get(pack.clip)
    if not any_lane(limit < math.inf):
        return scale
    squares = splat(0.0)
    for at in range(0, pack.floats, LANES):
        gradient = load(floats(layer_at(pack.layers, 0).gradient), at) * scale
        squares += gradient * gradient
    norm = sqrt(over_member(pack, squares))
    return where(norm > limit, scale * limit / norm, scale)


@inline
def _corrections(pack: Pack, updates: Lanes) -> tuple[Lanes, Lanes]:
    """Return Adam's bias corrections, as the factors on its epsilon and on its learning rate.

    A step of a small network would wait for them. If all the lanes agree, the lanes instead work
    them out for as many steps ahead.
    """
    first = at_lane(updates, 0)
    is_shared = pack.shares_betas and not any_lane((updates ^ first) > 0)
    ahead = first - pack.corrected_from
    if not (is_shared and 0 <= ahead < LANES):
        count = to_floats(updates + lane_numbers() if is_shared else updates)
        root = sqrt(-expm1(count * get(pack.log_beta2)))
        gain = root / -expm1(count * get(pack.log_beta1))
        if not is_shared:
            return root, gain
        put(pack.roots, root)
        put(pack.gains, gain)
        pack.corrected_from, ahead = first, 0
    return splat(pack.roots[ahead]), splat(pack.gains[ahead])


@inline
def _root(x: Lanes) -> Lanes:
    """Return the square root. The clamp keeps the roots of zero and of infinity from being NaN."""
    if _ROOTS_ARE_SLOW:
        return x * inverse_sqrt(minimum(maximum(x, _FLUSH), 1e37))
    return sqrt(x)


@inline
def _move(
    arrays: tuple[Pointer, ...],
    at: int,
    gradient: Lanes,
    is_weight: Lanes,
    moving: Lanes,
    terms: tuple[Lanes, ...],
    case: tuple[bool, ...],
) -> Lanes:
    """Update one vector of a layer's weights and moments, and return the weights."""
    (weights, firsts, seconds), (sgd, shrinks, penalises, masked) = arrays, case
    rate, beta1, beta2, share1, share2, epsilon, shrink, penalty, least = terms
    weight = old = load(weights, at)
    decayed = where(is_weight, old, 0.0)
    if penalises:
        gradient = multiply_add(penalty, decayed, gradient)
    if shrinks:
        weight = multiply_add(0.0 - shrink, decayed, weight)
    first = multiply_add(beta1, load(firsts, at), share1 * gradient)
    first = where(absolute(first) < _FLUSH, 0.0, first)
    store(firsts, at, where(moving, first, load(firsts, at)) if masked else first)
    if not sgd:
        second = multiply_add(beta2, load(seconds, at), share2 * gradient * gradient)
        second = where(second < _FLUSH, 0.0, second)
        store(seconds, at, where(moving, second, load(seconds, at)) if masked else second)
        first /= _root(second) + epsilon
    weight -= rate * first
    if penalises:
        weight = where(absolute(weight) < least, 0.0, weight)
    store(weights, at, where(moving, weight, old) if masked else weight)
    return weight


@inline
def _sweep(
    pack: Pack, moving: Lanes, scale: Lanes, terms: tuple[Lanes, ...], case: tuple[bool, ...]
) -> Lanes:
    poison, lane_row, marks = splat(0.0), get(pack.lane_row), words(pack.marks)
    is_uniform = not (case[1] or case[2] or pack.lookups)  # All the layers then make one array.
    for index in range(1 if is_uniform else pack.depth):
        layer = layer_at(pack.layers, index)
        arrays = floats(layer.weights), floats(layer.first), floats(layer.second)
        gradients, biases = floats(layer.gradient), layer.inputs * layer.stride
        vectors = layer.size // LANES
        multiplied = (layer.terms * layer.stride + LANES - 1) // LANES
        if is_uniform:
            multiplied = vectors = pack.floats // LANES
        for v in range(multiplied):
            at = v * LANES
            gradient, is_weight = load(gradients, at) * scale, lane_row + at < biases
            poison += _move(arrays, at, gradient, is_weight, moving, terms, case) * 0.0
        for v in range(multiplied, vectors):  # these rows are looked up: see `lookups.py`
            at = v * LANES
            is_weight = lane_row + at < biases
            if marks[v]:
                gradient = load(gradients, at) * scale
                poison += _move(arrays, at, gradient, is_weight, moving, terms, case) * 0.0
            else:  # a call of its own, so that the terms of the gradient leave the loop
                poison += _move(arrays, at, splat(0.0), is_weight, moving, terms, case) * 0.0
    return poison


@step
def update(pack: Pack, moving: Lanes, divisor: Lanes) -> Lanes:
    rate, updates = get(pack.lr), get(pack.updates) + 1
    if any_lane((get(pack.schedule) > 0) | (get(pack.warmup) > 0.0)):
        rate = calls.scheduled_rate(pack)
    put(pack.updates, where(moving, updates, get(pack.updates)))
    beta1, beta2 = get(pack.beta1), get(pack.beta2)
    shrink, penalty = rate * get(pack.decay), get(pack.penalty)
    share1, epsilon, sgd = splat(1.0), splat(0.0), pack.sgd != 0
    if not sgd:
        # Adam's bias corrections go into `rate` and `epsilon`, which saves two divisions a weight.
        root, gain = _corrections(pack, updates)
        rate *= gain
        share1, epsilon = 1.0 - beta1, ADAM_EPSILON * root
    scale = _clipped(pack, 1.0 / divisor)
    least = where(penalty > 0.0, splat(_LEAST_WEIGHT), 0.0)
    terms = rate, beta1, beta2, share1, 1.0 - beta2, epsilon, shrink, penalty, least
    shrinks, penalises = any_lane(shrink > 0.0), any_lane(penalty > 0.0)
    masked = any_lane(invert(moving))
    # The usual cases get loops that do not branch on these four conditions.
    if sgd or masked or (shrinks and penalises):
        poison = _sweep(pack, moving, scale, terms, (sgd, shrinks, penalises, masked))
    elif penalises:
        poison = _sweep(pack, moving, scale, terms, (False, False, True, False))
    elif shrinks:
        poison = _sweep(pack, moving, scale, terms, (False, True, False, False))
    else:
        poison = _sweep(pack, moving, scale, terms, (False, False, False, False))
    return where(moving, over_member(pack, poison), 0.0)
