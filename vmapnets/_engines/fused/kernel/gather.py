"""Chooses a chunk's rows, and reads them into a pack's scaled inputs, targets and row weights.

A pack holds its values transposed, so a *column* here is one row of the batch. Each has a *slot*,
which holds an index into its member's list of rows at first, and that row's number in the data once
it is gathered. All of a network's numbers have one encoding, so its first input tells which.
"""

from collections.abc import Callable

from vmapnets._data.encode.target_means import INNER_FOLDS
from vmapnets._data.read.inputs import IS_MISSING, RAMP, ROBUST
from vmapnets._engines.fused.kernel import calls, simd, xp
from vmapnets._engines.fused.kernel.compiling import inline, step
from vmapnets._engines.fused.kernel.memory import (
    Pointer,
    doubles,
    floats,
    get,
    ints,
    layer_at,
    load,
    load_few_scaled,
    load_most_scaled,
    load_scaled,
    octets,
    pointer_like,
    prefetch,
    store,
    words,
)
from vmapnets._engines.fused.kernel.records import Pack, TableRecord, row_major_stride
from vmapnets._engines.fused.kernel.simd import Lanes, any_lane, largest, splat, where
from vmapnets._engines.fused.kernel.transposes import transpose_block
from vmapnets._engines.host import LANES
from vmapnets._rules.encodings import ramp, squash
from vmapnets._rules.hashing import SHUFFLE_ROUNDS, order_key, resampled, round_keys, swap

IDLE = 0xFFFFFFFF  # the slot of a column that holds no row


@step
def prepare_shuffle(pack: Pack) -> None:
    """Work out the keys of this epoch's row order."""
    if not any_lane(get(pack.batches) > 1):
        return
    epoch_key, keys = order_key(get(pack.rng_key), get(pack.epoch)), words(pack.round_keys)
    for index in range(SHUFFLE_ROUNDS):
        pivot, multiplier, offset = round_keys(epoch_key, index, get(pack.rows))
        store(keys, (3 * index + 0) * LANES, pivot)
        store(keys, (3 * index + 1) * LANES, multiplier)
        store(keys, (3 * index + 2) * LANES, offset)


@inline
def _shuffle(pack: Pack, start: Lanes, vectors: int) -> None:
    """Shuffle four vectors at a time, since each round has to wait for the one before."""
    slots, keys, count = words(pack.slots), words(pack.round_keys), get(pack.rows)
    rows = pack.vector_rows
    for v in range(0, vectors, 4):
        a = start + v * rows
        b, c, d = a + rows, a + 2 * rows, a + 3 * rows
        for index in range(SHUFFLE_ROUNDS):
            at = 3 * index * LANES
            round_ = load(keys, at), load(keys, at + LANES), load(keys, at + 2 * LANES)
            a, b = swap(a, round_, count, simd), swap(b, round_, count, simd)
            c, d = swap(c, round_, count, simd), swap(d, round_, count, simd)
        store(slots, (v + 0) * LANES, a)
        store(slots, (v + 1) * LANES, b)
        store(slots, (v + 2) * LANES, c)
        store(slots, (v + 3) * LANES, d)


@step
def choose_slots(pack: Pack, first: Lanes, end: Lanes, vectors: int, training: bool) -> None:
    """Fill `slots` with each column's index in its list of rows, from position `first` on."""
    slots, start = words(pack.slots), first + get(pack.lane_row)
    shuffled, bootstrap = get(pack.batches) > 1, get(pack.bootstrap) > 0
    shuffles, resamples = training and any_lane(shuffled), training and any_lane(bootstrap)
    if shuffles:
        _shuffle(pack, start, vectors)
    for v in range(vectors):
        position = start + v * pack.vector_rows
        slot = where(shuffled, load(slots, v * LANES), position) if shuffles else position
        if resamples:
            slot = where(bootstrap, resampled(get(pack.rng_key), slot, get(pack.rows)), slot)
        store(slots, v * LANES, where(position < end, slot, IDLE))


@inline
def vectors_for(pack: Pack, rows: Lanes) -> int:
    """Return how many vectors the next chunk needs, with this many rows left in each lane."""
    longest = largest(rows)
    return min(pack.chunk, longest if pack.lanewise else (longest + LANES - 1) // LANES)


@step
def gather(pack: Pack, table: TableRecord, vectors: int, training: bool) -> None:
    layer, columns, slots = layer_at(pack.layers, 0), vectors * LANES, ints(pack.slots)
    lanes = LANES if pack.lanewise else 1
    for lane in range(lanes):
        address = pack.train_list[lane] if training else pack.judged_list[lane]
        if pack.flags_start[lane] > pack.means_start[lane]:
            folds = table.inner_folds + (address - table.lists) // 4
            _read_inner_folds(pack, folds, lane, lanes, columns)
        rows, column, x = ints(address), lane, rows_of(pack, table, lane)
        while column < columns:
            if slots[column] >= 0:
                slots[column] = rows[slots[column]]
                prefetch(floats(x + slots[column] * table.x_stride))
            column += lanes
    calls.read_numbers(table, pack, columns)
    if pack.encode:
        calls.encode(pack, table, columns)
    for lane in range(lanes):
        _read_targets(pack, table, lane, lanes, columns)
    _read_weights(pack, table, vectors)
    if pack.lookups:
        calls.pick(pack, table, columns)
    stride, pitch, inputs = _stride(pack), pack.pitch, pack.multiplied
    for column in range(0, columns, LANES):
        for i in range(0, inputs, LANES):
            source = floats(pack.row_major + 4 * (column * stride + i))
            target = floats(layer.below + 4 * (i * pitch + column))
            transpose_block(source, target, (stride, pitch), (LANES, inputs - i))


@inline
def rows_of(pack: Pack, table: TableRecord, lane: int) -> int:
    """Return the address of the matrix X that this lane's member reads."""
    return table.x + table.x_apart * pack.member[lane]


@inline
def _stride(pack: Pack) -> int:
    return row_major_stride(pack.multiplied + pack.overrun)


@step
def _read_inner_folds(pack: Pack, address: int, lane: int, lanes: int, columns: int) -> None:
    slots, inner_folds = ints(pack.slots), ints(pack.inner_folds)
    for column in range(lane, columns, lanes):
        inner_folds[column] = octets(address)[slots[column]] if slots[column] >= 0 else 0


def number_reader(kind: str) -> Callable[..., None]:
    """Return `calls.read_numbers` for an X of "float32" or "float64"."""
    pointer = {"float32": floats, "float64": doubles}[kind]

    @step
    def read_numbers(table: TableRecord, pack: Pack, columns: int) -> None:
        lanes = LANES if pack.lanewise else 1
        for lane in range(lanes):
            _read_direct(pack, table, pointer(0), lane, lanes, columns)

    return read_numbers


@inline
def _read_direct(
    pack: Pack, table: TableRecord, kind: Pointer, lane: int, lanes: int, columns: int
) -> None:
    """Scale one member's direct inputs. `kind` is a pointer of X's element type."""
    inputs, slots, fill = pack.multiplied, ints(pack.slots), floats(pack.x_fill[lane])
    mean, factor = doubles(pack.x_mean[lane]), doubles(pack.x_factor[lane])
    direct, x, x_stride = pack.direct[lane], rows_of(pack, table, lane), table.x_stride
    whole, rest = direct // LANES * LANES, direct % LANES
    stride, row_major, column = _stride(pack), pack.row_major, lane
    while column < columns:
        out = floats(row_major + 4 * column * stride)
        if slots[column] < 0:
            for i in range(0, inputs, LANES):
                store(out, i, splat(0.0))
        else:
            row = pointer_like(kind, x + slots[column] * x_stride)
            for i in range(0, whole, LANES):
                scaled = load_scaled(row, mean, factor, i, LANES)
                store(out, i, where(scaled == scaled, scaled, load(fill, i)))
            if rest:
                if 2 * rest <= LANES:
                    scaled = load_few_scaled(row, mean, factor, whole, rest)
                else:
                    scaled = load_most_scaled(row, mean, factor, whole, rest)
                store(out, whole, where(scaled == scaled, scaled, load(fill, whole)))
        column += lanes


@step
def encode(pack: Pack, table: TableRecord, columns: int) -> None:
    lanes = LANES if pack.lanewise else 1
    for lane in range(lanes):
        if table.x_double:
            _read_others(pack, table, doubles(0), lane, lanes, columns)
        else:
            _read_others(pack, table, floats(0), lane, lanes, columns)
        if ints(pack.level[lane])[0] == ROBUST or pack.flags_start[lane] > pack.means_start[lane]:
            _finish_inputs(pack, table, lane, lanes, columns)


@inline
def _read_others(
    pack: Pack, table: TableRecord, kind: Pointer, lane: int, lanes: int, columns: int
) -> None:
    """Scale the inputs of one member that are not direct."""
    inputs, slots, flags = pack.multiplied, ints(pack.slots), pack.flags_start[lane]
    ramps = pack.means_start[lane] * (ints(pack.level[lane])[0] == RAMP)
    runs = ints(pack.runs[lane])
    mean, factor = doubles(pack.x_mean[lane]), doubles(pack.x_factor[lane])
    fill, source, level = floats(pack.x_fill[lane]), ints(pack.source[lane]), ints(pack.level[lane])
    direct, x, x_stride = pack.direct[lane], rows_of(pack, table, lane), table.x_stride
    stride, row_major, column = _stride(pack), pack.row_major, lane
    while column < columns:
        if slots[column] >= 0:
            out = floats(row_major + 4 * column * stride)
            row, i = pointer_like(kind, x + slots[column] * x_stride), 0
            while i < ramps:  # Write a vector for each number. The next overwrites any excess.
                scaled = load_scaled(row[source[i]], mean, factor, i, LANES)
                store(out, i, where(scaled == scaled, ramp(scaled, xp), load(fill, i)))
                i += runs[i]
            for i in range(direct + ramps, flags):
                value = row[source[i]]
                out[i] = (value - mean[i]) * factor[i] if value == value else fill[i]
            for i in range(flags, inputs):
                value = row[source[i]]
                is_on = value != value if level[i] == IS_MISSING else value == level[i]
                out[i] = is_on * factor[i]
        column += lanes


@step
def _finish_inputs(pack: Pack, table: TableRecord, lane: int, lanes: int, columns: int) -> None:
    """Squash robust inputs, and look up target means."""
    level, starts, means = ints(pack.level[lane]), ints(pack.means[lane]), floats(table.level_means)
    numbers = pack.means_start[lane]
    for column in range(lane, columns, lanes):
        out = floats(pack.row_major + 4 * column * _stride(pack))
        for i in range(0, numbers if level[0] == ROBUST else 0, LANES):
            scaled = load(out, i)
            store(out, i, where(load(level, i) == ROBUST, squash(scaled, xp), scaled))
        for i in range(numbers, pack.flags_start[lane]):
            entry = starts[i] + int(out[i]) * (INNER_FOLDS + 1)
            out[i] = means[entry + ints(pack.inner_folds)[column]]


@inline
def _read_targets(pack: Pack, table: TableRecord, lane: int, lanes: int, columns: int) -> None:
    slots, y_stride, is_double = ints(pack.slots), table.y_stride, table.y_double
    y = table.y + table.y_apart * pack.member[lane]
    for t in range(pack.target_count):
        out, at = floats(pack.targets + 4 * t * pack.pitch), pack.target[lane] + t
        mean, factor = doubles(pack.y_mean[lane])[at], doubles(pack.y_factor[lane])[at]
        column = lane
        while column < columns:
            row = y + max(slots[column], 0) * y_stride
            out[column] = ((doubles(row)[at] if is_double else floats(row)[at]) - mean) * factor
            column += lanes


@inline
def _read_weights(pack: Pack, table: TableRecord, vectors: int) -> None:
    slots, weights = ints(pack.slots), floats(pack.row_weights)
    if table.weight:
        for column in range(vectors * LANES):
            member = pack.member[column % LANES if pack.lanewise else 0]
            own = floats(table.weight + table.weight_apart * member)
            weights[column] = own[slots[column]] if slots[column] >= 0 else 0.0
    else:
        for v in range(vectors):
            store(weights, v * LANES, where(load(slots, v * LANES) == IDLE, 0.0, 1.0))
