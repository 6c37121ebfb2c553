"""Runs the evaluation pass at the kept weights, for the sums and outputs that `Judged` holds."""

from vmapnets._engines.contract import ERROR, LOSS, RIGHT
from vmapnets._engines.fused.kernel import xp
from vmapnets._engines.fused.kernel.compiling import inline, step
from vmapnets._engines.fused.kernel.gather import IDLE, gather, vectors_for
from vmapnets._engines.fused.kernel.losses import SOFTMAX, of_target, over_member
from vmapnets._engines.fused.kernel.memory import (
    Pointer,
    doubles,
    floats,
    get,
    layer_at,
    load,
    store,
    words,
)
from vmapnets._engines.fused.kernel.passes import forward
from vmapnets._engines.fused.kernel.records import Pack, TableRecord
from vmapnets._engines.fused.kernel.rules import link
from vmapnets._engines.fused.kernel.simd import (
    Lanes,
    any_lane,
    at_lane,
    largest,
    maximum,
    minimum,
    splat,
    where,
)
from vmapnets._engines.host import LANES
from vmapnets._engines.kinds import TASKS
from vmapnets._rules.hashing import spaced_position
from vmapnets._rules.losses import logistic

_MULTILABEL = TASKS.index("multilabel")


@step
def judge(pack: Pack, table: TableRecord, most: int) -> None:
    """Evaluate at most `most` evenly spaced rows of `judged_list`, which has `val_rows` in all."""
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
        if pack.sorts:
            _sort_levels(pack, vectors)
        _add_sums(pack, vectors)
        done += vectors * pack.vector_rows


@inline
def _write_outputs(pack: Pack, taken: Lanes, done: int, rows: int) -> None:
    head, spacing = layer_at(pack.layers, pack.depth - 1), LANES if pack.lanewise else 1
    for lane in range(pack.members if pack.results[0] else 0):
        count = at_lane(taken, lane)
        for unit in range(head.outputs):
            source = floats(head.above + 4 * (unit * pack.pitch + lane))
            target = floats(pack.results[lane] + 4 * (unit * count + done))
            for row in range(min(rows, count - done)):
                target[row] = source[row * spacing]


@step
def _sort_levels(pack: Pack, vectors: int) -> None:
    """Sort each row's quantiles by insertion, with no branch, since each lane is another row."""
    above, spacing = layer_at(pack.layers, pack.depth - 1).above, pack.target_count * pack.pitch
    for t in range(pack.target_count):
        for v in range(vectors):
            outputs = floats(above + 4 * (t * pack.pitch + v * LANES))
            for last in range(1, pack.copies):
                high = load(outputs, last * spacing)
                for copy in range(last):
                    other = load(outputs, copy * spacing)
                    store(outputs, copy * spacing, where(high < other, high, other))
                    high = where(high < other, other, high)
                store(outputs, last * spacing, high)


@step
def _add_sums(pack: Pack, vectors: int) -> None:
    """Add this chunk to each member's sums. A chunk is summed in float32, and chunks in float64."""
    count = pack.target_count
    for t in range(count):
        error, right, loss = splat(0.0), splat(0.0), splat(0.0)
        for v in range(vectors):
            terms = _terms(pack, t, v * LANES)
            error, right, loss = error + terms[0], right + terms[1], loss + terms[2]
        error, right = over_member(pack, error), over_member(pack, right)
        loss = over_member(pack, loss)
        for lane in range(pack.members):
            sums = doubles(pack.sums[lane])
            sums[ERROR * count + t] += at_lane(error, lane)
            sums[RIGHT * count + t] += at_lane(right, lane)
            sums[LOSS * count + t] += at_lane(loss, lane)


@inline
def _terms(pack: Pack, t: int, at: int) -> tuple[Lanes, Lanes, Lanes]:
    """Return what one vector of columns adds to the three sums of target `t`."""
    head, pitch = layer_at(pack.layers, pack.depth - 1), pack.pitch
    outputs, targets = floats(head.above + 4 * (t * pitch + at)), floats(pack.targets + 4 * at)
    target, row_weight = load(targets, t * pitch), load(floats(pack.row_weights), at)
    weight, right, loss = where(target == target, row_weight, 0.0), splat(0.0), splat(0.0)
    output = load(outputs, pack.middle * pack.target_count * pitch)
    if pack.form == SOFTMAX:
        right = where(_likeliest(outputs, head.outputs, pitch) == target, weight, 0.0)
    elif pack.task == _MULTILABEL and t == 0:
        right = row_weight * _all_right(outputs, targets, head.outputs, pitch)
    if pack.form == SOFTMAX or pack.is_judged:  # this overwrites the outputs
        loss = of_target(pack, pack.form, pack.rule, pack.copies, outputs, target, weight)
    if pack.form == SOFTMAX:
        error = loss
    elif pack.task == _MULTILABEL:
        error = logistic(output, target, target, xp)[0]
    else:
        error = link(pack.link, output) - target
        error *= error
    return where(weight > 0.0, error * weight, 0.0), right, where(weight > 0.0, loss * weight, 0.0)


@inline
def _likeliest(outputs: Pointer, classes: int, pitch: int) -> Lanes:
    top, likeliest = load(outputs, 0), splat(0.0)
    for c in range(1, classes):
        logit = load(outputs, c * pitch)
        likeliest, top = where(logit > top, c, likeliest), maximum(top, logit)
    return likeliest


@inline
def _all_right(outputs: Pointer, targets: Pointer, labels: int, pitch: int) -> Lanes:
    """Return 1 in the columns that have some label, and none that is predicted wrongly."""
    has_any, is_right = splat(0.0), splat(1.0)
    for t in range(labels):
        target = load(targets, t * pitch)
        is_known = target == target
        is_wrong = is_known & ((load(outputs, t * pitch) > 0.0) ^ (target > 0.0))
        has_any, is_right = where(is_known, 1.0, has_any), where(is_wrong, 0.0, is_right)
    return has_any * is_right
