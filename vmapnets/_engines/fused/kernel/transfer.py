"""Moves members between a job's arrays, indexed by member, and a pack's, indexed by lane."""

import math
from typing import Any

from vmapnets._engines.fused.kernel.compiling import inline, step
from vmapnets._engines.fused.kernel.memory import (
    Pointer,
    current,
    floats,
    get,
    ints,
    layer_at,
    load,
    longs,
    put,
    replace_if,
    store,
    words,
)
from vmapnets._engines.fused.kernel.records import NETWORK, PACK, PLACES, JobRecord, Layer, Pack
from vmapnets._engines.fused.kernel.simd import (
    any_lane,
    invert,
    lane_numbers,
    maximum,
    splat,
    to_floats,
    where,
)
from vmapnets._engines.fused.kernel.transposes import into_lanes, out_of_lanes
from vmapnets._engines.fused.kernel.xp import log
from vmapnets._engines.host import LANES
from vmapnets._rules.hashing import centred, dropout_unit_key, weight_draw
from vmapnets._rules.stopping import NO_DATA, PROGRESS
from vmapnets._state.recipes import RECIPE

WEIGHTS, FIRST, SECOND = range(3)
_OFFSETS: Any = PACK.fields


def _span(record: Any) -> tuple[int, int]:
    """Return the byte offset in PACK of a record's first field, and the number of its fields."""
    return _OFFSETS[record.names[0]][1], len(record.names)


_RECIPE_AT, _RECIPE_FIELDS = _span(RECIPE)
_PROGRESS_AT, _PROGRESS_FIELDS = _span(PROGRESS)
_PLACES_AT, _PLACES_FIELDS = _span(PLACES)
_NETWORK_AT, _NETWORK_FIELDS = _span(NETWORK)
_SAVED_WEIGHTS, _SAVED_MOMENTS = (_OFFSETS[f"saved_{name}"][1] for name in ("weights", "moments"))
_NETWORK, _BEGUN = (list(PLACES.names or ()).index(name) for name in ("network", "begun"))


@step
def open_pack(job: JobRecord, pack: Pack, training: bool) -> bool:
    """Padding is zero, and has zero gradient. Unless `training`, members get their kept weights."""
    while True:
        done = current(job.taken)
        if done >= job.count:
            return False
        count = _pack_size(job, done)
        if replace_if(job.taken, done, done + count):
            break
    _seat_members(job, pack, ints(job.members + 4 * done), count)
    begun = 0
    for lane in range(pack.members):
        begun += pack.begun[lane]
    for index in range(pack.depth):
        layer = layer_at(pack.layers, index)
        ones = layer.inputs if index else pack.multiplied
        _fill(layer.below + 4 * ones * pack.pitch, pack.chunk * LANES, 1.0)
    first = layer_at(pack.layers, 0)
    has_gaps = begun < pack.members or not pack.lanewise or pack.parameters < LANES
    if has_gaps:
        _fill(first.weights, pack.floats, 0.0)
    if not training:
        for lane in range(LANES):
            own = pack.judged_rows[min(lane, pack.members - 1)]
            pack.val_rows[lane] = job.rows if job.results else own
            if pack.best_loss[lane] < math.inf:
                pack.saved_weights[lane] = pack.saved_best[lane]
        _copy_members(pack, WEIGHTS, True)
        return True
    if has_gaps:
        for address in (first.gradient, first.first, first.second):
            _fill(address, pack.floats, 0.0)
    _prepare_training(pack)
    for index in range(pack.depth if begun < pack.members else 0):
        _draw_weights(pack, index)
    for kind in range(3 if begun else 0):
        _copy_members(pack, kind, True)
    return True


@step
def keep_best(pack: Pack, lane: int) -> None:
    _copy(pack, lane, WEIGHTS, pack.saved_best[lane], False)


@step
def close_pack(pack: Pack, job: JobRecord) -> None:
    by_lane = words(job.pack + _PROGRESS_AT)
    for lane in range(pack.members):
        member = pack.member[lane]
        for field in range(_PROGRESS_FIELDS):
            words(job.progress)[member * _PROGRESS_FIELDS + field] = by_lane[field * LANES + lane]
        longs(job.places)[member * _PLACES_FIELDS + _BEGUN] = 1
    for kind in range(3):
        _copy_members(pack, kind, False)


@inline
def _pack_size(job: JobRecord, done: int) -> int:
    """Count the next member and, lanewise, those that follow it with the same network."""
    members, places = ints(job.members + 4 * done), longs(job.places)
    network, count = places[members[0] * _PLACES_FIELDS + _NETWORK], 1
    most = min(LANES if job.lanewise else 1, job.count - done)
    while count < most and places[members[count] * _PLACES_FIELDS + _NETWORK] == network:
        count += 1
    return count


@step
def _seat_members(job: JobRecord, pack: Pack, members: Pointer, count: int) -> None:
    """Fill in `pack` with the records of these members."""
    places = longs(job.places)
    network = places[members[0] * _PLACES_FIELDS + _NETWORK]
    for field in range(_NETWORK_FIELDS):
        longs(job.pack + _NETWORK_AT)[field] = longs(job.networks)[
            network * _NETWORK_FIELDS + field
        ]
    recipes, progress = words(job.pack + _RECIPE_AT), words(job.pack + _PROGRESS_AT)
    if job.lanewise:
        for lane in range(LANES):
            member = pack.member[lane] = members[min(lane, count - 1)]
            _spread(recipes, lane, words(job.recipes), member, _RECIPE_FIELDS)
            _spread(progress, lane, words(job.progress), member, _PROGRESS_FIELDS)
            _spread(longs(job.pack + _PLACES_AT), lane, places, member, _PLACES_FIELDS)
            pack.lane_row[lane] = 0
            if lane >= count:
                pack.status[lane] = NO_DATA  # so that it never runs
    else:  # The fields of PLACES are read one by one, and only in the first lane.
        member = pack.member[0] = members[0]
        _broadcast(recipes, words(job.recipes), member, _RECIPE_FIELDS)
        _broadcast(progress, words(job.progress), member, _PROGRESS_FIELDS)
        _spread(longs(job.pack + _PLACES_AT), 0, places, member, _PLACES_FIELDS)
        put(pack.lane_row, lane_numbers())
    pack.reads_scaled = pack.scaling[0] > 0
    for lane in range(count):
        pack.reads_scaled &= pack.scaling[lane] == pack.scaling[0]
    pack.members, pack.lanewise, pack.gathered = count, job.lanewise, 0
    pack.address, pack.vector_rows = job.pack, 1 if job.lanewise else LANES


@inline
def _spread(by_lane: Pointer, lane: int, by_member: Pointer, member: int, fields: int) -> None:
    for field in range(fields):
        by_lane[field * LANES + lane] = by_member[member * fields + field]


@inline
def _broadcast(by_lane: Pointer, by_member: Pointer, member: int, fields: int) -> None:
    for field in range(fields):
        store(by_lane, field * LANES, splat(by_member[member * fields + field]))


@step
def _prepare_training(pack: Pack) -> None:
    put(pack.log_beta1, log(maximum(get(pack.beta1), 1e-37)))
    put(pack.log_beta2, log(maximum(get(pack.beta2), 1e-37)))
    are_alike = (get(pack.beta1) == pack.beta1[0]) & (get(pack.beta2) == pack.beta2[0])
    pack.shares_betas, pack.corrected_from = not any_lane(invert(are_alike)), -LANES
    if pack.lookups:
        _fill(pack.marks, layer_at(pack.layers, 0).size // LANES + LANES - 1, 0.0)
    for index in range(pack.depth if any_lane(get(pack.drop_below) > 0) else 0):
        layer = layer_at(pack.layers, index)
        keys = words(layer.keys)
        for unit in range(layer.outputs):
            keys[unit] = unit
        for at in range(0, layer.outputs, LANES):
            store(keys, at, dropout_unit_key(splat(index), load(keys, at)))


@step
def _draw_weights(pack: Pack, index: int) -> None:
    """Draw one layer's initial weights. The biases stay zero."""
    layer, key = layer_at(pack.layers, index), get(pack.rng_key)
    for lane in range(LANES):
        pack.limit[lane] = floats(pack.limits[min(lane, pack.members - 1)])[index]
    limit = get(pack.limit)
    rows, width = _as_rows(layer, layer.inputs)
    for row in range(rows):
        target = floats(layer.weights + 4 * row * layer.stride)
        for v in range((width + pack.vector_rows - 1) // pack.vector_rows):
            column = get(pack.lane_row) + v * pack.vector_rows
            unit = centred(to_floats(weight_draw(key, index, column + row * width)))
            store(target, v * LANES, where(column < width, unit * limit, 0.0))


@inline
def _as_rows(layer: Layer, rows: int) -> tuple[int, int]:
    """Return the count and the width of these rows of weights. Unpadded rows count as one row."""
    return (1, rows * layer.outputs) if layer.narrow else (rows, layer.outputs)


@inline
def _array(layer: Layer, kind: int) -> int:
    return layer.weights if kind == WEIGHTS else layer.first if kind == FIRST else layer.second


@step
def _copy_members(pack: Pack, kind: int, inward: bool) -> None:
    """Copy WEIGHTS, FIRST or SECOND of all the members, from or to the job's vectors."""
    vectors = longs(pack.address + (_SAVED_WEIGHTS if kind == WEIGHTS else _SAVED_MOMENTS))
    count, skip = pack.parameters, 4 * pack.parameters * (kind == SECOND)
    is_whole = pack.lanewise and count >= LANES
    for lane in range(pack.members if inward else 0):
        is_whole = is_whole and pack.begun[lane] > 0
    if is_whole:  # The pack holds a matrix of parameters by lanes. Its last block may overlap.
        inside = _array(layer_at(pack.layers, 0), kind)
        for start in range(0, count, LANES):
            at = min(start, count - LANES)
            if inward:
                into_lanes(vectors, skip + 4 * at, floats(inside + 4 * LANES * at))
            else:
                out_of_lanes(vectors, skip + 4 * at, floats(inside + 4 * LANES * at))
        return
    for lane in range(pack.members):
        if pack.begun[lane] or not inward:
            _copy(pack, lane, kind, vectors[lane] + skip, inward)


@step
def _copy(pack: Pack, lane: int, kind: int, vector: int, inward: bool) -> None:
    """Copy one of a member's WEIGHTS, FIRST or SECOND, from or to the address `vector`."""
    spacing = LANES if pack.lanewise else 1
    source_step, target_step = (1, spacing) if inward else (spacing, 1)
    for index in range(pack.depth):
        layer = layer_at(pack.layers, index)
        start = _array(layer, kind)
        rows, width = _as_rows(layer, layer.inputs + 1)
        whole = 0 if pack.lanewise else width // LANES * LANES
        for row in range(rows):
            inside = floats(start + 4 * (row * layer.stride + lane))
            outside = floats(vector + 4 * (layer.saved + row * width))
            source, target = (outside, inside) if inward else (inside, outside)
            for at in range(0, whole, LANES):
                store(target, at, load(source, at))
            if 0 < whole < width:  # The last vector overlaps the one before.
                store(target, width - LANES, load(source, width - LANES))
            for at in range(0 if whole else width):
                target[at * target_step] = source[at * source_step]


@step
def _fill(address: int, count: int, value: float) -> None:
    for v in range(count // LANES):
        store(floats(address), v * LANES, splat(value))
