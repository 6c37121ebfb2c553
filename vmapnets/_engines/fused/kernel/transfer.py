"""Moves members between a job's arrays, indexed by member, and a pack's, indexed by lane."""

import math
from typing import Any

from vmapnets._engines.fused.kernel.compiling import inline, step
from vmapnets._engines.fused.kernel.memory import (
    Pointer,
    floats,
    get,
    ints,
    layer_at,
    load,
    longs,
    put,
    store,
    words,
)
from vmapnets._engines.fused.kernel.records import NETWORK, PACK, PLACES, JobRecord, Layer, Pack
from vmapnets._engines.fused.kernel.simd import maximum, splat, to_floats, where
from vmapnets._engines.fused.kernel.xp import log
from vmapnets._engines.host import LANES
from vmapnets._rules.hashing import centred, dropout_unit_key, weight_draw
from vmapnets._rules.stopping import PROGRESS
from vmapnets._state.recipes import RECIPE

WEIGHTS, FIRST, SECOND = range(3)


def _span(record: Any) -> tuple[int, int]:
    """Return the byte offset in PACK of a record's first field, and the number of its fields."""
    offsets: Any = PACK.fields
    return offsets[record.names[0]][1], len(record.names)


_RECIPE_AT, _RECIPE_FIELDS = _span(RECIPE)
_PROGRESS_AT, _PROGRESS_FIELDS = _span(PROGRESS)
_PLACES_AT, _PLACES_FIELDS = _span(PLACES)
_NETWORK_AT, _NETWORK_FIELDS = _span(NETWORK)
_NETWORK, _BEGUN = (list(PLACES.names or ()).index(name) for name in ("network", "begun"))


@step
def open_pack(job: JobRecord, pack: Pack, done: int) -> None:
    """Bring the next members into the workspace. Padding is zero, and has zero gradient."""
    _seat_members(job, pack, done)
    for index in range(pack.depth):
        layer = layer_at(pack.layers, index)
        _fill(layer.weights, layer.size, 0.0)
        ones = layer.inputs if index else pack.multiplied
        _fill(layer.below + 4 * ones * pack.pitch, pack.chunk * LANES, 1.0)
    if job.judged_most:
        for lane in range(LANES):
            pack.val_rows[lane] = pack.judged_rows[lane]
        for lane in range(pack.members):
            has_best = pack.best_loss[lane] < math.inf
            kept = pack.saved_best[lane] if has_best else pack.saved_weights[lane]
            copy(pack, lane, WEIGHTS, kept, True)
    else:
        _prepare_training(pack)


@step
def close_pack(job: JobRecord, pack: Pack) -> None:
    """Write the members' weights, moments and progress back to the job."""
    by_lane = words(job.pack + _PROGRESS_AT)
    for lane in range(pack.members):
        member = pack.member[lane]
        _exchange(pack, lane, False)
        for field in range(_PROGRESS_FIELDS):
            words(job.progress)[member * _PROGRESS_FIELDS + field] = by_lane[field * LANES + lane]
        longs(job.places)[member * _PLACES_FIELDS + _BEGUN] = 1


@step
def _seat_members(job: JobRecord, pack: Pack, done: int) -> None:
    """Fill in `pack` for the next member or, lanewise, for those that follow with its network."""
    members, places = ints(job.members + 4 * done), longs(job.places)
    network, count = places[members[0] * _PLACES_FIELDS + _NETWORK], 1
    most = min(LANES if job.lanewise else 1, job.count - done)
    while count < most and places[members[count] * _PLACES_FIELDS + _NETWORK] == network:
        count += 1
    for field in range(_NETWORK_FIELDS):
        longs(job.pack + _NETWORK_AT)[field] = longs(network)[field]
    for lane in range(LANES):
        member = pack.member[lane] = members[min(lane, count - 1)]
        _spread(words(job.pack + _RECIPE_AT), lane, words(job.recipes), member, _RECIPE_FIELDS)
        _spread(words(job.pack + _PROGRESS_AT), lane, words(job.progress), member, _PROGRESS_FIELDS)
        _spread(longs(job.pack + _PLACES_AT), lane, places, member, _PLACES_FIELDS)
        pack.lane_row[lane] = 0 if job.lanewise else lane
        if job.lanewise and lane >= count:
            pack.pause_epoch[lane] = 0  # so that it never runs
    pack.members, pack.lanewise, pack.gathered = count, job.lanewise, 0
    pack.vector_rows = 1 if job.lanewise else LANES


@inline
def _spread(by_lane: Pointer, lane: int, by_member: Pointer, member: int, fields: int) -> None:
    for field in range(fields):
        by_lane[field * LANES + lane] = by_member[member * fields + field]


@step
def _prepare_training(pack: Pack) -> None:
    put(pack.log_beta1, log(maximum(get(pack.beta1), 1e-37)))
    put(pack.log_beta2, log(maximum(get(pack.beta2), 1e-37)))
    begun = 0
    for lane in range(pack.members):
        begun += pack.begun[lane]
    if pack.lookups:
        _fill(pack.marks, layer_at(pack.layers, 0).size // LANES + LANES - 1, 0.0)
    for index in range(pack.depth):
        layer = layer_at(pack.layers, index)
        for address in (layer.gradient, layer.first, layer.second):
            _fill(address, layer.size, 0.0)
        keys = words(layer.keys)
        for unit in range(layer.outputs):
            keys[unit] = unit
        for at in range(0, layer.outputs, LANES):
            store(keys, at, dropout_unit_key(splat(index), load(keys, at)))
        if begun < pack.members:
            _draw_weights(pack, index)
    for lane in range(pack.members):
        if pack.begun[lane]:
            _exchange(pack, lane, True)


@step
def _draw_weights(pack: Pack, index: int) -> None:
    """Draw one layer's initial weights. The biases stay zero."""
    layer, key = layer_at(pack.layers, index), get(pack.rng_key)
    for lane in range(LANES):
        pack.limit[lane] = floats(pack.limits[lane])[index]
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


@step
def _exchange(pack: Pack, lane: int, inward: bool) -> None:
    copy(pack, lane, WEIGHTS, pack.saved_weights[lane], inward)
    copy(pack, lane, FIRST, pack.saved_moments[lane], inward)
    copy(pack, lane, SECOND, pack.saved_moments[lane] + 4 * pack.parameters, inward)


@step
def copy(pack: Pack, lane: int, kind: int, vector: int, inward: bool) -> None:
    """Copy one of a member's WEIGHTS, FIRST or SECOND, from or to the address `vector`."""
    spacing = LANES if pack.lanewise else 1
    source_step, target_step = (1, spacing) if inward else (spacing, 1)
    for index in range(pack.depth):
        layer = layer_at(pack.layers, index)
        start = layer.weights if kind == WEIGHTS else layer.first if kind == FIRST else layer.second
        rows, width = _as_rows(layer, layer.inputs + 1)
        whole = 0 if pack.lanewise else width // LANES * LANES
        for row in range(rows):
            inside = floats(start + 4 * (row * layer.stride + lane))
            outside = floats(vector + 4 * (layer.saved + row * width))
            source, target = (outside, inside) if inward else (inside, outside)
            for at in range(0, whole, LANES):
                store(target, at, load(source, at))
            for at in range(whole, width):
                target[at * target_step] = source[at * source_step]


@step
def _fill(address: int, count: int, value: float) -> None:
    for v in range(count // LANES):
        store(floats(address), v * LANES, splat(value))
