"""Counted randomness: every random number is a hash of a seed and logical coordinates.

Nothing depends on padding, neighbours or the engine, and there is no generator state to save.
The functions use only integer operators, so they serve NumPy arrays, JAX arrays and the fused
kernel's vectors of uint32 alike, and can be printed as C. Changing any of them changes every
member's results.
"""

import numpy as np

from vmapnets._rules.language import Count, Real, Xp
from vmapnets._util.arrays import Ints, N, Words

# The streams of a member's key.
WEIGHTS, ORDER, DROPOUT, RESAMPLE = (np.uint32(stream) for stream in range(4))
SHUFFLE_ROUNDS = 16

_HALF = np.uint32(2**31)
_GOLDEN = np.uint32(0x9E3779B9)
# Multipliers of Chris Wellons's "lowbias32" integer hash.
_FIRST, _SECOND = np.uint32(0x7FEB352D), np.uint32(0x846CA68B)


def mix(x: Count) -> Count:
    """A bijection of uint32 in which each bit of `x` affects every bit of the result."""
    x = (x ^ (x >> 16)) * _FIRST
    x = (x ^ (x >> 15)) * _SECOND
    return x ^ (x >> 16)


def fold(key: Count, coordinate: Count) -> Count:
    """The key at `coordinate` under the array `key`."""
    return mix(mix(key + _GOLDEN) ^ coordinate)


def seed_keys(seeds: Ints[N]) -> Words[N]:
    wide = np.asarray(seeds, np.uint64)
    return fold((wide >> np.uint64(32)).astype(np.uint32), wide.astype(np.uint32))


def weight_draw(key: Count, layer: Count, index: Count) -> Count:
    """24 random bits for the weight at `index`, in row order, of a layer."""
    return mix(fold(fold(key, WEIGHTS), layer) ^ (index * _GOLDEN)) >> 8


def centred(draw: Real) -> Real:
    """Those bits, given as a float32, as one that is uniform in (-1, 1)."""
    return draw * np.float32(2**-23) + np.float32(2**-24 - 1)


def initial_weight(key: Count, layer: Count, index: Count) -> Real:
    return centred(weight_draw(key, layer, index).astype(np.float32))


def order_key(key: Count, epoch: Count) -> Count:
    return fold(fold(key, ORDER), epoch)


def round_keys(epoch_key: Count, index: Count, count: Count) -> tuple[Count, Count, Count]:
    """Round `index` of a swap-or-not shuffle: its pivot, and the two keys of its coin."""
    key = fold(epoch_key, index)
    return mix(key) % count, fold(key, 1), fold(key, 2)


def swap(position: Count, keys: tuple[Count, Count, Count], count: Count, xp: Xp) -> Count:
    """One round of swap-or-not (Hoang, Morris and Rogaway), a permutation of range(count).

    Each position has a partner, its mirror image in the pivot, and one coin decides for both.
    `xp` supplies minimum, maximum and where.
    """
    pivot, multiplier, offset = keys
    partner = pivot - position
    partner = xp.minimum(partner, partner + count)  # unsigned, so this is the remainder
    coin = xp.maximum(position, partner) * multiplier + offset
    return xp.where(coin >= _HALF, partner, position)


def row_order(key: Words, epoch: int, count: int) -> Words:
    """The order, for each of `key`, in which an epoch of several batches visits its rows."""
    epoch_key = order_key(key[..., None], np.uint32(epoch))
    position = np.arange(count, dtype=np.uint32)
    for index in range(SHUFFLE_ROUNDS):
        keys = round_keys(epoch_key, np.uint32(index), np.uint32(count))
        position = swap(position, keys, np.uint32(count), np)
    return position


def resampled(key: Count, position: Count, count: Count) -> Count:
    """The training row that stands at `position` of a bootstrap resample."""
    return fold(fold(key, RESAMPLE), position) % count


def inner_fold_at(position: Words[N], inner_folds: int) -> Words[N]:
    """One of so many lots for each position in a list of training rows, whatever the seed."""
    return mix(position + _GOLDEN) % np.uint32(inner_folds)


def dropout_row_key(key: Count, epoch: Count, position: Count) -> Count:
    return fold(fold(fold(key, DROPOUT), epoch), position)


def dropout_unit_key(layer: Count, unit: Count) -> Count:
    return fold(layer, unit)


def dropout_draw(row_key: Count, unit_key: Count) -> Count:
    """A unit is dropped if this is below its rate times 2**32.

    Both keys are well mixed already, so the middle of `mix` is enough in the innermost loop. A
    single multiplication is not: it leaves some pairs of units correlated.
    """
    x = (row_key ^ unit_key) * _FIRST
    return (x ^ (x >> 16)) * _SECOND


def spaced_position(index: Count, count: Count, taken: Count) -> Count:
    """`index * count // taken`, for engines too.

    It stays within 32 bits if `taken` is at most MOST_SPACED or is all of `count`.
    """
    return index * (count // taken) + index * (count % taken) // taken
