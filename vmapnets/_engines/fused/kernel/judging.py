"""Runs the evaluation pass at the kept weights, for the sums and outputs that `Judged` holds."""

from collections.abc import Callable

from vmapnets._engines.contract import ERROR, LOSS, RIGHT
from vmapnets._engines.fused.kernel import calls, xp
from vmapnets._engines.fused.kernel.compiling import inline, step
from vmapnets._engines.fused.kernel.gather import IDLE, vectors_for
from vmapnets._engines.fused.kernel.losses import over_member, target_loss
from vmapnets._engines.fused.kernel.memory import (
    Pointer,
    doubles,
    floats,
    get,
    layer_at,
    load,
    pack_at,
    store,
    table_at,
    words,
)
from vmapnets._engines.fused.kernel.records import JobRecord, Pack, TableRecord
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
from vmapnets._rules.hashing import spaced_position
from vmapnets._rules.losses import LossSpec, logistic

Terms = tuple[Lanes, Lanes, Lanes]  # a row's error, the weight that is right, and the row's loss


@step
def judge(job: JobRecord) -> None:
    pack = pack_at(job.pack, 0)
    while calls.open_pack(job, pack, False):
        size = 4 * layer_at(pack.layers, pack.depth - 1).outputs * job.rows
        for lane in range(pack.members if job.results else 0):
            pack.results[lane] = job.results + size * pack.member[lane]
        _judge(pack, table_at(job.judged, 0), job.rows)


@inline
def _judge(pack: Pack, table: TableRecord, most: int) -> None:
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
        calls.gather(pack, table, vectors, False)
        calls.forward(pack, vectors, False, False)
        _write_outputs(pack, taken, done, vectors * pack.vector_rows)
        if pack.sums[0]:
            calls.add_sums(pack, vectors)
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


def sums_pass(loss: LossSpec) -> Callable[[Pack, int], None]:
    """Return `calls.add_sums` for this loss."""
    terms_of, sorts = _terms(loss), bool(loss.levels)

    @step
    def add_sums(pack: Pack, vectors: int) -> None:
        if sorts:
            _sort_levels(pack, vectors)
        count, above = pack.target_count, layer_at(pack.layers, pack.depth - 1).above
        for t in range(count):
            error, right, loss = splat(0.0), splat(0.0), splat(0.0)
            for v in range(vectors):
                at = t * pack.pitch + v * LANES
                target = load(floats(pack.targets), at)
                weight = where(target == target, load(floats(pack.row_weights), v * LANES), 0.0)
                terms = terms_of(pack, t, v * LANES, floats(above + 4 * at), target, weight)
                error += where(weight > 0.0, terms[0] * weight, 0.0)
                right += terms[1]
                loss += where(weight > 0.0, terms[2] * weight, 0.0)
            error, right = over_member(pack, error), over_member(pack, right)
            loss = over_member(pack, loss)
            for lane in range(pack.members):
                sums = doubles(pack.sums[lane])
                sums[ERROR * count + t] += at_lane(error, lane)
                sums[RIGHT * count + t] += at_lane(right, lane)
                sums[LOSS * count + t] += at_lane(loss, lane)

    return add_sums


def _terms(loss: LossSpec) -> Callable[..., Terms]:
    """Return a function that gives the terms of target `t` for the vector of columns at `at`.

    It reads the outputs before it calls `of_target`, which overwrites them.
    """
    of_target, link, is_judged = target_loss(loss), loss.link.value, loss.is_judged

    def of_values(pack: Pack, t: int, at: int, outputs: Pointer, y: Lanes, weight: Lanes) -> Terms:
        error = link(load(outputs, pack.middle * pack.target_count * pack.pitch), xp) - y
        if is_judged:
            return error * error, splat(0.0), of_target(pack, outputs, y, weight)
        return error * error, splat(0.0), splat(0.0)

    def of_classes(pack: Pack, t: int, at: int, outputs: Pointer, y: Lanes, weight: Lanes) -> Terms:
        classes = layer_at(pack.layers, pack.depth - 1).outputs
        right = where(_likeliest(outputs, classes, pack.pitch) == y, weight, 0.0)
        log_loss = of_target(pack, outputs, y, weight)
        return log_loss, right, log_loss

    def of_labels(pack: Pack, t: int, at: int, outputs: Pointer, y: Lanes, weight: Lanes) -> Terms:
        error, right = logistic(load(outputs, 0), y, y, xp)[0], splat(0.0)
        if t == 0:
            right = _all_right(
                outputs, floats(pack.targets + 4 * at), pack.target_count, pack.pitch
            )
            right *= load(floats(pack.row_weights), at)
        if is_judged:
            return error, right, of_target(pack, outputs, y, weight)
        return error, right, splat(0.0)

    by_task = {"regression": of_values, "classification": of_classes, "multilabel": of_labels}
    return inline(by_task[loss.task])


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
