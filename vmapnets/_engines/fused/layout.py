"""Lays out the buffers of a network in a thread's workspace, and fills in its records."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from vmapnets._engines.fused.reading import LOOKUP_COST, Reading
from vmapnets._engines.fused.records import (
    DEPTH_BLOCK,
    LANEWISE_COLUMNS,
    LAYER,
    LAYER_BUFFERS,
    LINE,
    NETWORK,
    PACK_BUFFERS,
    odd_lines,
    row_major_stride,
)
from vmapnets._engines.host import LANES, round_up
from vmapnets._engines.kinds import Kinds
from vmapnets._model.architecture import Architecture
from vmapnets._rules.hashing import SHUFFLE_ROUNDS
from vmapnets._util.arrays import LAYERS, Ints, N, Records
from vmapnets._util.grouping import offsets

GUARD_FLOATS = 0  # floats between buffers; tests widen it and watch that they stay untouched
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
    layers, marks, below = [], 0, claim((reading.multiplied + 1) * pitch)
    for W, after in zip(architecture.matrices, (*widths[2:], 0), strict=True):
        inputs, outputs = W.shape
        narrow = lanewise or 2 * outputs < LANES
        stride = outputs * LANES if lanewise else outputs if narrow else round_up(outputs)
        stride = odd_lines(stride) if outputs >= 128 and not lanewise else stride
        size = round_up((inputs + 1) * stride)
        parameters = [claim(size) for _ in range(4)]
        above, slope = claim((outputs + 1) * pitch), claim(outputs * pitch)
        # The gradient takes the place of the values, unless it is summed in parts that need them.
        delta = above if after <= DEPTH_BLOCK else claim(outputs * pitch)
        values = below, above, slope, delta, claim(round_up(outputs))
        terms = inputs + 1
        if reading.lookups and not W.layer:
            terms, marks = reading.multiplied, round_up(size // LANES)
        layers.append((inputs, outputs, terms, stride, size, narrow, W.start, *parameters, *values))
        below = above
    row_major = columns * row_major_stride(max(*widths, reading.multiplied + reading.overrun))
    keys = 3 * SHUFFLE_ROUNDS * LANES
    picks = columns * (reading.lookups + 2) * bool(reading.lookups)
    sizes = row_major, targets * pitch, columns, columns, columns, keys, columns, picks, marks
    multiplied = weights_in_a_row(architecture, reading)
    row_cost = multiplied + (architecture.size - multiplied) // _ROWS_TO_AN_UPDATE + _ROW_OVERHEAD
    if lanewise:
        row_cost = architecture.size * LANES // 2 + 2 * _ROW_OVERHEAD
    counts = len(layers), architecture.size, targets
    choices = *Kinds.of(architecture), *reading
    network = 0, 0, *counts, *choices, columns // LANES, pitch, row_cost, *map(claim, sizes)
    return Layout(np.array(layers, np.int64), network, spans)


def placed(layouts: list[Layout], workspace: int) -> tuple[Ints[LAYERS, N], Records[N]]:
    """Return the LAYER and NETWORK records of these layouts for a workspace at this address.

    The caller must add the first LAYER's address to each `layers`, and fill in `levels`.
    """
    layers = np.concatenate([plan.layers for plan in layouts])
    layers[:, -len(LAYER_BUFFERS) :] += workspace
    networks = np.array([plan.network for plan in layouts], np.int64)
    networks[:, -len(PACK_BUFFERS) :] += workspace
    records = networks.view(NETWORK)[:, 0]
    records["layers"] = LAYER.itemsize * offsets(records["depth"])
    return layers, records
