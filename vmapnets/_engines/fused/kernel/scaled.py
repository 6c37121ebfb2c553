"""Keeps the training rows of a small dataset as a table of scaled inputs, targets and weights.

Members that read the same rows in the same way then only copy their batches, epoch after epoch.
`gather` fills the table, so a member's results are the same with and without it.

The table has a row for each slot, and a last one of zeros for idle columns. All the rows' inputs
come first, each row padded to whole vectors. A list of the weights and one for each target follow.
"""

from numba import int64

from vmapnets._engines.fused.kernel import calls
from vmapnets._engines.fused.kernel.compiling import inline, step
from vmapnets._engines.fused.kernel.gather import IDLE
from vmapnets._engines.fused.kernel.memory import (
    floats,
    layer_at,
    load,
    load_at,
    store,
    words,
)
from vmapnets._engines.fused.kernel.records import Pack, TableRecord
from vmapnets._engines.fused.kernel.simd import minimum, where
from vmapnets._engines.fused.kernel.transposes import transpose_rows
from vmapnets._engines.host import LANES


@inline
def _width(pack: Pack) -> int:
    return (pack.multiplied + LANES - 1) // LANES * LANES


@step
def scale_rows(pack: Pack, table: TableRecord) -> None:
    rows, width, inputs = int64(pack.rows[0]), _width(pack), floats(layer_at(pack.layers, 0).below)
    scaled, lists = floats(pack.scaled), floats(pack.scaled + 4 * (rows + 1) * width)
    first, pitch = 0, pack.pitch
    while first <= rows:
        count = min(pack.chunk * LANES, rows + 1 - first)
        vectors = (count + LANES - 1) // LANES
        for column in range(vectors * LANES):
            words(pack.slots)[column] = first + column if first + column < rows else IDLE
        calls.gather(pack, table, vectors, True)
        for column in range(count):
            row = first + column
            for i in range(pack.multiplied):
                scaled[row * width + i] = inputs[i * pitch + column]
            lists[row] = floats(pack.row_weights)[column]
            for t in range(pack.target_count):
                lists[(t + 1) * (rows + 1) + row] = floats(pack.targets)[t * pitch + column]
        first += count
    pack.scaled_for = pack.scaling[0]


@step
def gather_scaled(pack: Pack, table: TableRecord, vectors: int) -> None:
    rows, width, below = int64(pack.rows[0]), _width(pack), layer_at(pack.layers, 0).below
    scaled, slots, pitch, inputs = pack.scaled, pack.slots, pack.pitch, pack.multiplied
    for v in range(vectors):
        slot = load(words(slots), v * LANES)
        store(floats(pack.row_weights), v * LANES, where(slot == IDLE, 0.0, 1.0))
        store(words(slots), v * LANES, minimum(slot, rows))
    for i in range(0, inputs, LANES):
        for v in range(vectors):
            chosen, target = (
                words(slots + 4 * v * LANES),
                floats(below + 4 * (i * pitch + v * LANES)),
            )
            transpose_rows(floats(scaled + 4 * i), chosen, target, (width, pitch), inputs - i)
    for number in range(0 if table.weight else 1, pack.target_count + 1):
        source = floats(scaled + 4 * (rows + 1) * (width + number))
        target = floats(pack.targets + 4 * (number - 1) * pitch if number else pack.row_weights)
        for v in range(vectors):
            store(target, v * LANES, load_at(source, words(slots + 4 * v * LANES)))
