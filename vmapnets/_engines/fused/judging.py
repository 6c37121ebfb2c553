"""The sums that scores are made of, and the outputs, at the kept weights. See `Judged`."""

from typing import Any

from vmapnets._data.splits import spaced_position
from vmapnets._engines.fused.compiling import inline, shared, step
from vmapnets._engines.fused.gather import gather, vectors_for
from vmapnets._engines.fused.losses import (
    BINARY_CROSS_ENTROPY,
    CROSS_ENTROPY,
    GAUSSIAN,
    cross_entropy,
    gaussian,
    over_member,
    pointwise,
)
from vmapnets._engines.fused.memory import doubles, floats, get, layer_at, load, store, words
from vmapnets._engines.fused.passes import forward
from vmapnets._engines.fused.randomness import IDLE
from vmapnets._engines.fused.simd import any_lane, at_lane, largest, maximum, minimum, splat, where
from vmapnets._engines.host import LANES

shared(spaced_position)


@step
def judge(pack: Any, table: Any, most: int) -> None:
    """On at most `most` evenly spaced rows of `judged_list`, which has `val_rows` in all."""
    count = get(pack.val_rows)
    taken = minimum(count, most)
    is_spaced, done = any_lane(taken < count), 0
    while done < largest(taken):
        vectors = vectors_for(pack, splat(largest(taken) - done))
        for v in range(vectors):
            index = slot = get(pack.lane_row) + (done + v * pack.vector_rows)
            if is_spaced:
                slot = spaced_position(index, count, maximum(taken, 1))
            store(words(pack.slots), v * LANES, where(index < taken, slot, IDLE))
        gather(pack, table, vectors, False)
        forward(pack, vectors, False, False)
        _write_outputs(pack, taken, done, vectors * pack.vector_rows)
        _add_sums(pack, vectors)
        done += vectors * pack.vector_rows


@inline
def _write_outputs(pack: Any, taken: Any, done: int, rows: int) -> None:
    head, spacing = layer_at(pack.layers, pack.depth - 1), LANES if pack.lanewise else 1
    for lane in range(pack.members if pack.results[0] else 0):
        count = at_lane(taken, lane)
        for unit in range(head.outputs):
            source = floats(head.above + 4 * (unit * pack.pitch + lane))
            target = floats(pack.results[lane] + 4 * (unit * count + done))
            for row in range(min(rows, count - done)):
                target[row] = source[row * spacing]


@step
def _add_sums(pack: Any, vectors: int) -> None:
    """A chunk is summed in float32, and the chunks in float64."""
    for t in range(pack.target_count):
        first, second = splat(0.0), splat(0.0)
        for v in range(vectors):
            one, other = _terms(pack, t, v * LANES)
            first, second = first + one, second + other
        first, second = over_member(pack, first), over_member(pack, second)
        for lane in range(pack.members):
            sums = doubles(pack.sums[lane])
            sums[t] += at_lane(first, lane)
            sums[pack.target_count + t] += at_lane(second, lane)


@inline
def _terms(pack: Any, t: int, at: int) -> tuple[Any, Any]:
    """What one vector of columns adds to the two sums of target `t`."""
    head, pitch = layer_at(pack.layers, pack.depth - 1), pack.pitch
    outputs, targets = floats(head.above + 4 * at), floats(pack.targets + 4 * at)
    output, target = load(outputs, t * pitch), load(targets, t * pitch)
    row_weight = load(floats(pack.row_weights), at)
    weight, second = where(target == target, row_weight, 0.0), splat(0.0)
    if pack.loss == CROSS_ENTROPY:
        second = where(_likeliest(outputs, head.outputs, pitch) == target, weight, 0.0)
        first = cross_entropy(outputs, head.outputs, pitch, target, weight)
    elif pack.loss == BINARY_CROSS_ENTROPY:
        first = pointwise(pack.loss, output, target)[0]
        if t == 0:
            second = row_weight * _all_right(outputs, targets, head.outputs, pitch)
    else:
        first = (output - target) * (output - target)
        if pack.loss == GAUSSIAN:
            raw = load(outputs, (pack.target_count + t) * pitch)
            second = where(weight > 0.0, gaussian(output, raw, target)[0] * weight, 0.0)
    return where(weight > 0.0, first * weight, 0.0), second


@inline
def _likeliest(outputs: Any, classes: int, pitch: int) -> Any:
    top, likeliest = load(outputs, 0), splat(0.0)
    for c in range(1, classes):
        logit = load(outputs, c * pitch)
        likeliest, top = where(logit > top, c, likeliest), maximum(top, logit)
    return likeliest


@inline
def _all_right(outputs: Any, targets: Any, labels: int, pitch: int) -> Any:
    """1 in the columns that have some label, and none that is predicted wrongly."""
    has_any, is_right = splat(0.0), splat(1.0)
    for t in range(labels):
        target = load(targets, t * pitch)
        is_known = target == target
        is_wrong = is_known & ((load(outputs, t * pitch) > 0.0) ^ (target > 0.0))
        has_any, is_right = where(is_known, 1.0, has_any), where(is_wrong, 0.0, is_right)
    return has_any * is_right
