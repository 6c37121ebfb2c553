"""Runs the training loop of a pack: gather, forward, loss, backward, update, and validation."""

import math

from vmapnets._engines.fused.kernel import calls, xp
from vmapnets._engines.fused.kernel.compiling import inline, step
from vmapnets._engines.fused.kernel.gather import choose_slots, prepare_shuffle, vectors_for
from vmapnets._engines.fused.kernel.memory import (
    floats,
    get,
    get_progress,
    is_set,
    pack_at,
    put,
    put_progress,
    store,
    table_at,
    words,
)
from vmapnets._engines.fused.kernel.records import JobRecord, Pack, TableRecord
from vmapnets._engines.fused.kernel.simd import (
    Lanes,
    absolute,
    any_lane,
    at_lane,
    invert,
    largest,
    minimum,
    splat,
    where,
)
from vmapnets._engines.host import LANES
from vmapnets._rules.hashing import dropout_row_key
from vmapnets._rules.stopping import DIVERGED, RUNNING, close_epoch, is_active

# A lanewise pack with an ended member goes back to be repacked, but not before this many steps.
_STEPS_BEFORE_REPACKING = 256


@inline
def _running(pack: Pack) -> Lanes:
    return is_active(get(pack.status), get(pack.epoch), get(pack.pause_epoch))


@step
def sweep(
    pack: Pack, table: TableRecord, first: Lanes, end: Lanes, training: bool, stop: int
) -> tuple[Lanes, Lanes, Lanes, bool]:
    loss_sum, weight_sum, counted, add = splat(0.0), splat(0.0), splat(0.0), 0
    drops = training and any_lane(get(pack.drop_below) > 0)
    while any_lane(first < end):
        if is_set(stop):
            return loss_sum, weight_sum, counted, False
        vectors, after = pack.gathered, end
        if not (training and vectors):
            vectors = vectors_for(pack, end - first)
            after = minimum(first + vectors * pack.vector_rows, end)
            choose_slots(pack, first, end, vectors, training)
            if training and pack.reads_scaled:
                calls.gather_scaled(pack, table, vectors)
            else:
                calls.gather(pack, table, vectors, training)
            # A lane that waits for the end of its epoch has gathered nothing for the next one.
            is_partial = any_lane((get(pack.batches) > 1) | (get(pack.batch) > 0) | (after < end))
            pack.gathered = vectors if training and not add and not is_partial else 0
        if drops:
            for v in range(vectors):
                position = first + get(pack.lane_row) + v * pack.vector_rows
                key = dropout_row_key(get(pack.rng_key), get(pack.epoch), position)
                store(words(pack.row_keys), v * LANES, key)
        calls.forward(pack, vectors, training, drops)
        losses, weights, count = calls.loss(pack, vectors)
        if training:
            calls.backward(pack, vectors, drops, add)
        loss_sum, weight_sum, counted = loss_sum + losses, weight_sum + weights, counted + count
        first, add = after, 1
    return loss_sum, weight_sum, counted, True


@inline
def _take_step(pack: Pack, table: TableRecord, stepping: Lanes, stop: int) -> bool:
    first = get(pack.batch) * get(pack.batch_size)
    end = where(stepping, minimum(first + get(pack.batch_size), get(pack.rows)), first)
    if pack.gathered and not any_lane(get(pack.drop_below) > 0):  # A sweep has nothing else to do.
        calls.forward(pack, pack.gathered, True, False)
        loss_sum, weight_sum, counted = calls.loss(pack, pack.gathered)
        calls.backward(pack, pack.gathered, False, 0)
        done = not is_set(stop)
    else:
        loss_sum, weight_sum, counted, done = calls.sweep(pack, table, first, end, True, stop)
    if done:
        moving, poison = stepping & (weight_sum > 0.0), splat(0.0)
        if any_lane(moving):
            poison = calls.update(pack, moving, counted * get(pack.mean_weight))
        loss_sum += get(pack.loss_sum)
        diverged = moving & invert(absolute(loss_sum + poison) < math.inf)
        put(pack.status, where(diverged, DIVERGED, get(pack.status)))
        put(pack.loss_sum, where(moving, loss_sum, get(pack.loss_sum)))
        put(pack.weight_sum, get(pack.weight_sum) + where(moving, weight_sum, 0.0))
        put(pack.batch, get(pack.batch) + where(stepping, 1, 0))
    return done


@inline
def _close_epoch(pack: Pack, table: TableRecord, closing: Lanes, stop: int) -> bool:
    """Validate, keep the best weights, write the history and decide who stops."""
    val_loss, end = splat(math.nan), where(closing, get(pack.val_rows), 0)
    validates = any_lane(end > 0)
    if validates:
        loss_sum, weight_sum, _, done = calls.sweep(pack, table, splat(0), end, False, stop)
        if not done:
            return False
        val_loss = loss_sum / weight_sum
    after, train_loss, better = close_epoch(
        get_progress(pack), closing, val_loss, get(pack.patience), get(pack.last_epoch), xp
    )
    put_progress(pack, after)
    put(pack.last_train_loss, train_loss)
    put(pack.last_val_loss, val_loss)
    for lane in range(pack.members):
        if at_lane(closing, lane):
            floats(pack.train_losses[lane])[pack.epoch[lane] - 1] = pack.last_train_loss[lane]
    for lane in range(pack.members if validates else 0):
        if at_lane(closing, lane) and pack.val_rows[lane]:
            floats(pack.val_losses[lane])[pack.epoch[lane] - 1] = pack.last_val_loss[lane]
            if at_lane(better, lane):
                calls.keep_best(pack, lane)
    if not pack.gathered:
        prepare_shuffle(pack)
    return True


@inline
def _train(pack: Pack, job: JobRecord, most_steps: int) -> int:
    """Train, and return the number of steps. Lanes wait for each other at the end of an epoch."""
    prepare_shuffle(pack)
    steps, at_first, going = 0, _running(pack), True
    while going and any_lane(_running(pack)):
        running = _running(pack)
        stepping = running & (get(pack.batch) < get(pack.batches))
        has_idle = steps >= _STEPS_BEFORE_REPACKING and any_lane(at_first ^ running)
        if not any_lane(stepping):
            going = _close_epoch(pack, table_at(job.judged, 0), running, job.stop)
        else:
            going = steps < most_steps and not has_idle
            going = going and _take_step(pack, table_at(job.training, 0), stepping, job.stop)
            steps += 1
    return steps


@step
def train(job: JobRecord) -> None:
    """Train the job's members, a pack at a time, until the budget is spent."""
    pack, budget = pack_at(job.pack, 0), job.budget
    while calls.open_pack(job, pack, True):
        if pack.reads_scaled and pack.scaling[0] != pack.scaled_for:
            calls.scale_rows(pack, table_at(job.training, 0))
        step_cost = pack.row_cost * (largest(get(pack.batch_size)) + 2 * LANES)
        budget -= step_cost * _train(pack, job, budget // step_cost + 1)
        calls.close_pack(pack, job)
        if budget < 0 or is_set(job.stop):
            return


@step
def take_given_step(job: JobRecord) -> None:
    """Take a learner's step, as an epoch of one batch that is never closed: see `Feed`."""
    pack = pack_at(job.pack, 0)
    while calls.open_pack(job, pack, True):
        put(pack.rows, splat(job.rows))
        put(pack.batch_size, splat(job.rows))
        put(pack.epoch, get(pack.updates))
        put(pack.batch, splat(0))
        put(pack.loss_sum, splat(0.0))
        put(pack.weight_sum, splat(0.0))
        _take_step(pack, table_at(job.training, 0), get(pack.status) == RUNNING, job.stop)
        loss = get(pack.loss_sum) / get(pack.weight_sum)
        loss = where(get(pack.status) == RUNNING, loss, math.nan)
        for lane in range(pack.members):
            floats(job.results)[pack.member[lane]] = at_lane(loss, lane)
        calls.close_pack(pack, job)
