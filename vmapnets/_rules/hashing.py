"""Counter-based randomness: every random number is a hash of a seed and logical coordinates.

Nothing depends on padding, neighbours or the engine, and there is no generator state to save. The
hashes use only integer operators, so they run on NumPy arrays, JAX arrays and the fused kernel's
uint32 vectors, and can be printed as C. Changing one changes every member's results.
"""

import numpy as np

from vmapnets._rules.language import Count, Real, Xp
from vmapnets._util.arrays import Ints, N, Words

# A member's key has a separate stream of random numbers for each purpose.
WEIGHTS, ORDER, DROPOUT, RESAMPLE = (np.uint32(stream) for stream in range(4))
SHUFFLE_ROUNDS = 16

_HALF = np.uint32(2**31)
_GOLDEN = np.uint32(0x9E3779B9)
# These are the multipliers of Chris Wellons's "lowbias32" integer hash.
_FIRST, _SECOND = np.uint32(0x7FEB352D), np.uint32(0x846CA68B)


def mix(x: Count) -> Count:
    """Permute uint32 so that each bit of `x` affects every bit of the result."""
    x = (x ^ (x >> 16)) * _FIRST
    x = (x ^ (x >> 15)) * _SECOND
    return x ^ (x >> 16)


def fold(key: Count, coordinate: Count) -> Count:
    """Derive a new key from the array `key` and a coordinate, like `jax.random.fold_in`."""
    return mix(mix(key + _GOLDEN) ^ coordinate)


def seed_keys(seeds: Ints[N]) -> Words[N]:
    wide = np.asarray(seeds, np.uint64)
    return fold((wide >> np.uint64(32)).astype(np.uint32), wide.astype(np.uint32))


def weight_draw(key: Count, layer: Count, index: Count) -> Count:
    """Return 24 random bits for a layer's weight at the row-major `index`."""
    return mix(fold(fold(key, WEIGHTS), layer) ^ (index * _GOLDEN)) >> 8


def centred(draw: Real) -> Real:
    """Map the bits of `weight_draw`, given as a float32, to a uniform number in (-1, 1)."""
    return draw * np.float32(2**-23) + np.float32(2**-24 - 1)


def initial_weight(key: Count, layer: Count, index: Count) -> Real:
    return centred(weight_draw(key, layer, index).astype(np.float32))


def order_key(key: Count, epoch: Count) -> Count:
    return fold(fold(key, ORDER), epoch)


def round_keys(epoch_key: Count, index: Count, count: Count) -> tuple[Count, Count, Count]:
    """Return the pivot and the coin's two keys for round `index` of a swap-or-not shuffle."""
    key = fold(epoch_key, index)
    return mix(key) % count, fold(key, 1), fold(key, 2)


def swap(position: Count, keys: tuple[Count, Count, Count], count: Count, xp: Xp) -> Count:
    """Apply one round of swap-or-not (Hoang, Morris and Rogaway), which permutes range(count).

    Each position has a partner, its mirror image in the pivot, and one coin decides whether the two
    swap. `xp` supplies minimum, maximum and where.
    """
    pivot, multiplier, offset = keys
    partner = pivot - position
    partner = xp.minimum(partner, partner + count)  # For unsigned numbers, this is `% count`.
    coin = xp.maximum(position, partner) * multiplier + offset
    return xp.where(coin >= _HALF, partner, position)


def row_order(key: Words, epoch: int, count: int) -> Words:
    """Return, for each key, the order in which an epoch of several batches visits its rows."""
    epoch_key = order_key(key[..., None], np.uint32(epoch))
    position = np.arange(count, dtype=np.uint32)
    for index in range(SHUFFLE_ROUNDS):
        keys = round_keys(epoch_key, np.uint32(index), np.uint32(count))
        position = swap(position, keys, np.uint32(count), np)
    return position


def resampled(key: Count, position: Count, count: Count) -> Count:
    """Return the index of the training row at `position` of a bootstrap resample."""
    return fold(fold(key, RESAMPLE), position) % count


def inner_fold_at(position: Words[N], inner_folds: int) -> Words[N]:
    """Return the inner fold of each position in a list of training rows, whatever the seed."""
    return mix(position + _GOLDEN) % np.uint32(inner_folds)


def dropout_row_key(key: Count, epoch: Count, position: Count) -> Count:
    return fold(fold(fold(key, DROPOUT), epoch), position)


def dropout_unit_key(layer: Count, unit: Count) -> Count:
    return fold(layer, unit)


def dropout_draw(row_key: Count, unit_key: Count) -> Count:
    """Return a random uint32. The unit is dropped if that is below the dropout rate times 2**32.

    Both keys are well mixed already, so the middle of `mix` is enough in the innermost loop. A
    single multiplication is not: it leaves some pairs of units correlated.
    """
    x = (row_key ^ unit_key) * _FIRST
    return (x ^ (x >> 16)) * _SECOND


def spaced_position(index: Count, count: Count, taken: Count) -> Count:
    """Return `index * count // taken`, the position of one of `taken` evenly spaced rows.

    No step overflows 32 bits if `taken` equals `count` or is at most `_data.splits.MOST_SPACED`.
    """
    return index * (count // taken) + index * (count % taken) // taken
