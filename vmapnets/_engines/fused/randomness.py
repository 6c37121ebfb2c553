"""The package's hashes, compiled for vectors, and the row order that they give."""

from vmapnets._engines.fused import simd
from vmapnets._engines.fused.compiling import inline, shared, step
from vmapnets._engines.fused.layout import Pack
from vmapnets._engines.fused.memory import get, load, store, words
from vmapnets._engines.fused.simd import Lanes, any_lane, where
from vmapnets._engines.host import LANES
from vmapnets._rules import hashing
from vmapnets._rules.hashing import SHUFFLE_ROUNDS, order_key, resampled, round_keys, swap

IDLE = 0xFFFFFFFF  # the slot of a column that holds no row

for _name in ("mix", "fold", "order_key", "round_keys", "swap", "resampled"):
    shared(getattr(hashing, _name))
for _name in ("dropout_row_key", "dropout_unit_key", "dropout_draw", "weight_draw", "centred"):
    shared(getattr(hashing, _name))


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
    """Four vectors at a time, since each round has to wait for the one before."""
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
    """Fill `slots` with each column's place in its list of rows, from position `first` on."""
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
