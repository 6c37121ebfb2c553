"""Lays out a network in the memory of a block of threads, and chooses the size of that block.

There are two regions, which lie in shared memory as far as they fit, and otherwise off chip.

- The values are copies of the LAYER and READER records, the window of row numbers, and then arrays
  of [unit][row of the chunk]: ones, dropout keys, inputs, targets, each hidden layer's values, and
  each layer's gradient, the last of which starts out as the outputs.
- The weights are each layer's W as [input][unit], then all biases, and then a narrow head's W as
  [unit][input]. A *narrow head* is a last layer of fewer than four outputs.

The gradient and the moments are always off chip. Units, inputs and rows are padded to whole *quads*
of four floats. A *chunk* is the rows that go through the network at once. A layout depends only on
the member and the card. `shaped.py` may give it a kernel of its own.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from vmapnets._engines.cuda import work
from vmapnets._engines.cuda.records import (
    HEADER_FLOATS,
    LAYER,
    MOST_CHUNK,
    MOST_THREADS,
    NETWORK,
    QUAD,
    READER,
    REGIONS,
    ROWS_AHEAD,
    TILE_GROUP,
    WARP,
    divisor,
)
from vmapnets._engines.cuda.source import OFF_CHIP, ON_CHIP, Kernel
from vmapnets._engines.cuda.work import CYCLES_A_SECOND, Chip, Tiling, Work, quads
from vmapnets._engines.host import round_up
from vmapnets._engines.kinds import Kinds
from vmapnets._model.architecture import Architecture
from vmapnets._state.recipes import Recipes
from vmapnets._util.arrays import LAYERS, MEMBERS, Floats, Ints, N, Records
from vmapnets._util.grouping import combinations

_LEAST_CHUNK = 8  # rows. With fewer, an evaluation pass would take too many chunks
_THREADS = (WARP, 64, 128, 256, MOST_THREADS)
_KEPT_OF_A_TILE = 3 * QUAD * QUAD  # floats for a tile's gradient and two moments

# Members share a layout if they have the same architecture and the same rows from `shapes_of`.
Shape = tuple[Architecture, int]


class BlockPlan(NamedTuple):
    """One way to give members a block of threads."""

    kernel: Kernel
    threads: int
    shared_bytes: int
    resident: int  # how many such blocks run at once on a multiprocessor
    chunk: int  # rows at a time
    chunk_work: Work
    update_work: Work
    members: int = 1


class Layout(NamedTuple):
    block: BlockPlan  # for the general kernel
    network: Records  # one NETWORK
    layers: Records[LAYERS]  # one LAYER for each layer
    off_chip_floats: int


def shapes_of(recipes: Recipes) -> tuple[list[Shape], Ints[MEMBERS]]:
    """Return the distinct shapes, and the index of each member's shape.

    A long batch counts as one of the equal chunks that it is cut into.
    """
    batch = recipes["batch_size"].astype(np.int64)
    rows = QUAD * quads(-(-batch // -(-batch // MOST_CHUNK)))
    first, which = combinations(recipes["architecture"], rows)
    pairs = zip(recipes["architecture"][first], rows[first].tolist(), strict=True)
    return [(recipes.architectures[a], count) for a, count in pairs], which


@lru_cache(maxsize=2**14)
def lay_out(architecture: Architecture, batch: int, chip: Chip) -> Layout:
    widths, tiling = architecture.widths, Tiling.of(architecture)
    block, on_chip = _quickest(list(_blocks(architecture, batch, chip)), batch, chip)
    values = _Values(architecture, block.chunk)
    kept_singles = round_up(tiling.tiles, TILE_GROUP) * _KEPT_OF_A_TILE
    # Warps load the quads of two rounds of singles before they ask which of those exist.
    kept_end = kept_singles + 2 * QUAD * round_up(tiling.singles, WARP)
    sizes = [values.end, _weights_end(tiling)]
    *starts, _ = accumulate(sizes[:on_chip], initial=HEADER_FLOATS)
    *more_starts, off_chip_floats = accumulate(sizes[on_chip:], initial=kept_end)
    values_start, weights_start = starts + more_starts
    singles_at = sizes[1] - tiling.singles
    network = _fields(
        NETWORK,
        depth=len(widths) - 1,
        inputs=architecture.inputs,
        outputs=architecture.outputs,
        targets=architecture.targets,
        parameters=architecture.size,
        **Kinds.of(architecture)._asdict(),
        chunk=block.chunk,
        pitch=values.pitch,
        **values.places,
        singles_at=singles_at,
        biases=sum(map(_padded, widths[1:])),
        weights_end=sizes[1],
        gradient_tiles=tiling.tiles,
        threads_for_singles=tiling.threads_for_singles(block.threads),
        kept_singles=kept_singles,
        kept_end=kept_end,
        regions_on_chip=on_chip,
        values_start=values_start,
        weights_start=weights_start,
        window_size=values.window,
        tiled_layers=len(tiling.tiled),
        splits_head=tiling.splits_head(block.chunk, block.threads),
        units_at_once=QUAD * (block.threads // quads(block.chunk)),
        chunk_rows=divisor(block.chunk),
        band=divisor(2 * quads(block.chunk)),
        threads_a_quad=divisor(block.threads // quads(block.chunk)),
    )
    layers = _layers(architecture, values, singles_at, len(tiling.tiled))
    return Layout(block, np.array([network], NETWORK), np.array(layers, LAYER), off_chip_floats)


class _Values:
    """The offset at which each part of the region of values begins."""

    def __init__(self, architecture: Architecture, chunk: int) -> None:
        (inputs, *units), targets = map(_padded, architecture.widths), architecture.targets
        self.pitch, depth = _odd_quads(chunk), len(units)
        self.window = ROWS_AHEAD * round_up(chunk, WARP)
        arrays = [1, 1, inputs + targets, *units[:-1], *units]
        sizes = [
            depth * LAYER.itemsize // 4,
            (architecture.inputs + targets) * READER.itemsize // 4,
            self.window * 9 // 4,  # A row takes 4 bytes, its weight 4, and its inner fold 1.
            *(count * self.pitch for count in arrays),
        ]
        readers, window, ones, row_keys, *starts, self.end = accumulate(sizes)
        self.below, self.delta = starts[:depth], starts[depth:]
        self.places = {
            "readers_at": readers,
            "window_at": window,
            "ones_at": ones,
            "row_keys_at": row_keys,
            "inputs_at": self.below[0],
            "targets_at": self.below[0] + inputs * self.pitch,
            "deltas_at": self.delta[0],
            "outputs_at": self.delta[-1],
            "values_end": self.end,
        }


def _weights_end(tiling: Tiling) -> int:
    strides = (below * _odd_quads(QUAD * above) for below, above in tiling.tiled)
    return QUAD * sum(strides) + tiling.singles


def _blocks(architecture: Architecture, batch: int, chip: Chip) -> Iterator[tuple[BlockPlan, int]]:
    """Yield each block that is worth a look, and how many regions it has on chip."""
    tiling = Tiling.of(architecture)
    weights = _weights_end(tiling)
    # Below 16 rows, a step would be mostly barriers.
    parts = (parts for parts in (1, 2, 4) if parts == 1 or batch >= 16 * parts)
    for chunk in (max(_padded(-(-batch // each)), _LEAST_CHUNK) for each in parts):
        values = _Values(architecture, chunk).end
        sizes = accumulate([HEADER_FLOATS, values, weights])
        *_, shared_bytes = ends = [4 * end for end in sizes if 4 * end <= chip.block_bytes]
        on_chip = len(ends) - 1
        kernel = Kernel(ON_CHIP if on_chip == len(REGIONS) else OFF_CHIP)
        for threads in (count for count in _THREADS if count >= chunk):
            resident = chip.resident(threads, shared_bytes)
            works = work.of_a_block(tiling, chunk, threads, len(REGIONS) - on_chip)
            yield BlockPlan(kernel, threads, shared_bytes, resident, chunk, *works), on_chip
            if threads >= tiling.most_pieces(chunk):
                break


def _quickest(
    choices: list[tuple[BlockPlan, int]], batch: int, chip: Chip
) -> tuple[BlockPlan, int]:
    """Choose a block. Most studies fill the card, so the time on a full card counts twice."""
    blocks = [block for block, _ in choices]
    alone, crowded = step_seconds(blocks, np.arange(len(blocks)), batch, chip)
    return choices[np.argmin(alone * crowded**2)]


def step_seconds(
    blocks: list[BlockPlan], which: Ints[MEMBERS], batch: Ints[MEMBERS] | int, chip: Chip
) -> Floats[N, MEMBERS]:
    """Return two rows: the time of each member's step by itself, and its share of a full card."""
    rows = [(*b.chunk_work, *b.update_work, b.chunk, b.resident, b.members) for b in blocks]
    *works, chunk, resident, members = np.array(rows, float).take(which, 0).T
    path, total = np.ceil(batch / chunk) * np.array(works[:2]) + works[2:]
    alone, crowded = work.cycles(path, total, resident, chip.issued_a_cycle)
    return np.array([alone, crowded / members / chip.multiprocessors]) / CYCLES_A_SECOND


def _layers(
    architecture: Architecture, values: _Values, biases: int, tiled_layers: int
) -> list[tuple[Any, ...]]:
    layers, weights, tiles = [], 0, 0
    above = [*values.below[1:], values.delta[-1]]
    for number, (inputs, outputs) in enumerate(pairwise(architecture.widths)):
        stride, band = _odd_quads(outputs), 2 * quads(inputs)
        tiles_end = tiles + quads(inputs) * quads(outputs)
        if number == tiled_layers:  # a narrow head
            weights, tiles_end = biases + _padded(outputs), tiles
            stride = band = _padded(inputs)
        layer = _fields(
            LAYER,
            inputs=inputs,
            outputs=outputs,
            weights=weights,
            stride=stride,
            biases=biases,
            below=values.below[number],
            above=above[number],
            delta=values.delta[number],
            tiles_start=tiles,
            tiles_end=tiles_end,
            band=divisor(band),
            saved=architecture.blocks[2 * number].start,
        )
        layers.append(layer)
        weights += _padded(inputs) * stride
        biases += _padded(outputs)
        tiles = tiles_end
    return layers


def _fields(record: np.dtype, **values: Any) -> tuple[Any, ...]:
    values["padding"] = 0
    return tuple(values[name] for name in record.names or ())


def _padded(count: int) -> int:
    return round_up(count, QUAD)


def _odd_quads(count: int) -> int:
    """Pad to an odd number of quads, so that eight such rows begin in different memory banks."""
    return QUAD * (quads(count) | 1)
