"""Lays out the buffers of a network in a thread's workspace, and fills in its records.

The layout depends on a `Reading`, which says how many inputs the kernel multiplies and how many
columns it looks up. A flag is a one-hot or is-missing input, and a ramp is the input of one bin.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from vmapnets._data.encode.encodings import Flags, InputCounts
from vmapnets._engines.fused.kernel.records import (
    DEPTH_BLOCK,
    LANEWISE_COLUMNS,
    LAYER,
    LAYER_BUFFERS,
    LINE,
    NETWORK,
    PACK_BUFFERS,
    PACK_PARTS,
    Reading,
    odd_lines,
    row_major_stride,
)
from vmapnets._engines.host import LANES, round_up
from vmapnets._engines.kinds import Kinds
from vmapnets._model.architecture import Architecture
from vmapnets._rules.hashing import SHUFFLE_ROUNDS
from vmapnets._state.recipes import Recipes
from vmapnets._util.arrays import INPUTS, LAYERS, MEMBERS, Ints, N, Records
from vmapnets._util.grouping import combinations, distinct, offsets

# The cost of lookups, in multiplied inputs: one cost for each column, and a fixed one.
LOOKUP_COST, _FIXED_COST = 2, 8
GUARD_FLOATS = 0  # floats between buffers; tests widen it and watch that they stay untouched
_MOST_SCALED_FLOATS = 2**16  # A larger table of scaled rows would leave the second-level cache.
_ROW_OVERHEAD = 200  # what a row costs beyond its weights, counted in weights
_ROWS_TO_AN_UPDATE = 4  # so many weights that are only updated cost as much as one multiplied


class Layout(NamedTuple):
    """Says where a network's buffers lie. Its records hold byte offsets into the workspace."""

    layers: Ints[LAYERS, N]  # the fields of LAYER
    network: tuple[int, ...]  # the fields of NETWORK
    spans: list[tuple[int, int]]  # (start, floats) of every buffer

    @property
    def floats(self) -> int:
        return sum(self.spans[-1]) + GUARD_FLOATS


def reading_of(counts: InputCounts, lanewise: bool) -> Reading:
    others = counts.values + counts.ramps + counts.means
    overrun = LANES * bool(counts.ramps)
    if lanewise or counts.flags < LOOKUP_COST * counts.flag_columns + _FIXED_COST:
        return Reading(others + counts.flags, 0, overrun)
    return Reading(others, counts.flag_columns, overrun)


def shapes_of(
    recipes: Recipes, lanewise: bool
) -> tuple[list[tuple[Architecture, Reading]], Ints[MEMBERS]]:
    """Return the distinct pairs that a layout depends on, and the index of each member's pair."""
    by_selection = [reading_of(counts, lanewise) for counts in recipes.input_counts_by_selection]
    readings, which = distinct(by_selection)
    architecture, reading = recipes["architecture"], which[recipes["selection"]]
    first, shape = combinations(architecture, reading)
    pairs = zip(architecture[first].tolist(), reading[first].tolist(), strict=True)
    return [(recipes.architectures[a], readings[r]) for a, r in pairs], shape


def scaled_floats(recipes: Recipes, lanewise: bool) -> Ints[MEMBERS]:
    """Return the size of each member's table in `kernel/scaled.py`, or 0 if it is to have none.

    A single batch is gathered only once anyway, and flags that are looked up need the data itself.
    """
    readings = [reading_of(counts, lanewise) for counts in recipes.input_counts_by_selection]
    widths = [_MOST_SCALED_FLOATS if own.lookups else round_up(own.multiplied) for own in readings]
    row = np.take(widths, recipes["selection"]) + recipes.architectures[0].targets + 1
    floats = row * (recipes["rows"].astype(np.int64) + 1)
    return floats * ((floats <= _MOST_SCALED_FLOATS) & (recipes["batches"] > 1))


def weights_in_a_row(architecture: Architecture, reading: Reading) -> int:
    """Return the work of taking one row through the network, in multiplied weights."""
    inputs = reading.multiplied + LOOKUP_COST * reading.lookups
    return architecture.size - (architecture.inputs - inputs) * architecture.widths[1]


@lru_cache(maxsize=4096)
def lay_out(architecture: Architecture, reading: Reading, lanewise: bool) -> Layout:
    widths, targets = (reading.multiplied, *architecture.widths[1:]), architecture.targets
    spans: list[tuple[int, int]] = []

    def claim(count: int) -> int:
        spans.append((round_up((sum(spans[-1]) if spans else 0) + GUARD_FLOATS, LINE), count))
        return 4 * spans[-1][0]

    # Small networks want their values in the first-level cache; large ones want long products.
    columns = 64 if max(widths) <= 64 else 128 if max(widths) <= 192 else 256
    columns = LANEWISE_COLUMNS if lanewise else columns
    pitch = odd_lines(columns)
    narrows = [lanewise or 2 * outputs < LANES for outputs in widths[1:]]
    strides = [_stride(*each, lanewise) for each in zip(widths[1:], narrows, strict=True)]
    sizes = [
        round_up((W.shape[0] + 1) * s) for W, s in zip(architecture.matrices, strides, strict=True)
    ]
    parameters = [claim(sum(sizes)) for _ in range(4)]  # weights, gradient and the two moments
    layers, marks, below = [], 0, claim((reading.multiplied + 1) * pitch)
    for W, after in zip(architecture.matrices, (*widths[2:], 0), strict=True):
        inputs, outputs = W.shape
        narrow, stride, size = narrows[W.layer], strides[W.layer], sizes[W.layer]
        above, slope = claim((outputs + 1) * pitch), claim(outputs * pitch)
        # The gradient takes the place of the values, unless it is summed in parts that need them.
        delta = above if after <= DEPTH_BLOCK else claim(outputs * pitch)
        values = below, above, slope, delta, claim(round_up(outputs))
        terms = inputs + 1
        if reading.lookups and not W.layer:
            terms, marks = reading.multiplied, round_up(size // LANES)
        layers.append((inputs, outputs, terms, stride, size, narrow, W.start, *parameters, *values))
        below, parameters = above, [start + 4 * size for start in parameters]
    row_major = columns * row_major_stride(max(*widths, reading.multiplied + reading.overrun))
    keys = 3 * SHUFFLE_ROUNDS * LANES
    picks = columns * (reading.lookups + 2) * bool(reading.lookups)
    buffers = row_major, targets * pitch, columns, columns, columns, keys, columns, picks, marks
    multiplied = weights_in_a_row(architecture, reading)
    row_cost = multiplied + (architecture.size - multiplied) // _ROWS_TO_AN_UPDATE + _ROW_OVERHEAD
    if lanewise:
        row_cost = architecture.size * LANES // 2 + 2 * _ROW_OVERHEAD
    counts = len(layers), architecture.size, sum(sizes), targets
    choices = *Kinds.of(architecture), *reading
    addresses = [0] * (2 + len(PACK_PARTS))  # These are filled in for each job.
    network = *addresses, *counts, *choices, columns // LANES, pitch, row_cost, *map(claim, buffers)
    return Layout(np.array(layers, np.int64), network, spans)


def _stride(outputs: int, narrow: bool, lanewise: bool) -> int:
    """Return the floats from one row of a layer's weights to the next."""
    if narrow:
        return outputs * LANES if lanewise else outputs
    return odd_lines(round_up(outputs)) if outputs >= 128 else round_up(outputs)


def placed(layouts: list[Layout], workspace: int) -> tuple[Ints[LAYERS, N], Records[N]]:
    """Return the LAYER and NETWORK records of these layouts for a workspace at this address.

    The caller must add the first LAYER's address to each `layers`, and fill in the other addresses.
    """
    layers = np.concatenate([plan.layers for plan in layouts])
    layers[:, -len(LAYER_BUFFERS) :] += workspace
    networks = np.array([plan.network for plan in layouts], np.int64)
    networks[:, -len(PACK_BUFFERS) :] += workspace
    records = networks.view(NETWORK)[:, 0]
    records["layers"] = LAYER.itemsize * offsets(records["depth"])
    return layers, records


def runs(source: Ints[N, INPUTS]) -> Ints[N, INPUTS]:
    """Count at each input how many inputs from there on share its column, up to LANES."""
    place = np.arange(source.shape[1], dtype=np.int32)
    is_last = np.diff(source, append=-1) != 0
    last = np.minimum.accumulate(np.where(is_last, place, len(place))[:, ::-1], axis=1)[:, ::-1]
    return np.ascontiguousarray(np.minimum(last - place + 1, LANES), np.int32)


def packed(flags: Flags) -> Ints[N]:
    """Put each column's `source`, `start` and `last` in one array, followed by all `inputs`."""
    heads = np.column_stack([flags.source, flags.start + 3 * len(flags.source), flags.last])
    return np.concatenate([heads.reshape(-1), flags.inputs], dtype=np.int32)
