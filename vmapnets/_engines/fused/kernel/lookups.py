"""Looks up the rows of the first layer's weights that belong to flags, in place of multiplying.

Each column of the pack has a list of *picks*: their count, the bias, and the flags that are on.
Most rows are picked by no column of a batch. So each vector of the layer's gradient has a *mark*.
An unmarked vector of a looked-up row is zero, and is neither read nor written.
"""

from vmapnets._data.encode.encodings import OFF
from vmapnets._engines.fused.kernel.compiling import inline, step
from vmapnets._engines.fused.kernel.gather import rows_of
from vmapnets._engines.fused.kernel.memory import (
    Pointer,
    doubles,
    floats,
    ints,
    layer_at,
    load,
    store,
    words,
)
from vmapnets._engines.fused.kernel.records import Layer, Pack, TableRecord, row_major_stride
from vmapnets._engines.fused.kernel.simd import any_lane, splat
from vmapnets._engines.fused.kernel.transposes import transpose_block
from vmapnets._engines.host import LANES


@inline
def _picks(pack: Pack, column: int) -> Pointer:
    return ints(pack.picks + 4 * column * (pack.lookups + 2))


@step
def pick(pack: Pack, table: TableRecord, columns: int) -> None:
    """`layout.packed` lays out `flags`."""
    flags, factor, slots = ints(pack.flags[0]), doubles(pack.x_factor[0]), ints(pack.slots)
    for column in range(columns):
        picks, count = _picks(pack, column), 1
        row = rows_of(pack, table, 0) + slots[column] * table.x_stride
        picks[1] = layer_at(pack.layers, 0).inputs
        for j in range(pack.lookups if slots[column] >= 0 else 0):
            source, start, last = flags[3 * j], flags[3 * j + 1], flags[3 * j + 2]
            value = doubles(row)[source] if table.x_double else floats(row)[source]
            slot = int(min(max(value + 1.0, 1.0), last)) if value == value else 0
            picks[count + 1] = flag = flags[start + slot]
            count += flag != OFF and factor[flag] != 0.0
        picks[0] = count


@step
def add_picked_rows(pack: Pack, layer: Layer, vectors: int) -> None:
    weights, outputs, pitch = floats(layer.weights), layer.outputs, pack.pitch
    stride = row_major_stride(outputs)
    for column in range(vectors * LANES):
        picks, sums = _picks(pack, column), floats(pack.row_major + 4 * column * stride)
        for unit in range(0, outputs, LANES):
            total = splat(0.0)
            for k in range(1, picks[0] + 1):
                total += load(weights, picks[k] * layer.stride + unit)
            store(sums, unit, total)
    for column in range(0, vectors * LANES, LANES):
        for unit in range(0, outputs, LANES):
            source = floats(pack.row_major + 4 * (column * stride + unit))
            target = floats(layer.above + 4 * (unit * pitch + column))
            transpose_block(source, target, (stride, pitch), (LANES, outputs - unit))


@inline
def _clear(marks: Pointer, layer: Layer) -> None:
    for first in range(0, layer.size // LANES, LANES):
        if any_lane(load(marks, first) > 0):
            for v in range(first, first + LANES):
                if marks[v]:
                    store(floats(layer.gradient), v * LANES, splat(0.0))
            store(marks, first, splat(0))


@step
def scatter(pack: Pack, layer: Layer, vectors: int, add: int) -> None:
    outputs, stride = layer.outputs, row_major_stride(layer.outputs)
    marks = words(pack.marks)
    if not add:
        _clear(marks, layer)
    for column in range(vectors * LANES):
        picks, delta = _picks(pack, column), floats(pack.row_major + 4 * column * stride)
        for k in range(1, picks[0] + 1):
            start = picks[k] * layer.stride
            gradient = floats(layer.gradient + 4 * start)
            for v in range(start // LANES, (start + outputs - 1) // LANES + 1):
                marks[v] = 1
            if layer.narrow:
                for unit in range(outputs):
                    gradient[unit] += delta[unit]
            else:
                for unit in range(0, outputs, LANES):
                    store(gradient, unit, load(gradient, unit) + load(delta, unit))
