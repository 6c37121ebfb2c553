"""Where a network lies in a block's memory, and how large the block is.

There are four regions. The leading ones lie in shared memory, and any others off chip.

- values: the LAYER records; the inputs; each hidden layer's values; each layer's gradient, the
  last of which starts out as the outputs; and the targets. All are [unit][row of the chunk].
- weights: each layer's W as [input][unit], and then all biases.
- gradient, and the two moments: as the weights.

Units, inputs and rows are padded to whole quads. A layout goes by the member and the card alone,
so a member rounds alike in any company.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from vmapnets._arrays import MEMBERS, Floats, Ints
from vmapnets._engines.cuda import work
from vmapnets._engines.cuda.chip import Chip
from vmapnets._engines.cuda.records import (
    GRADIENT,
    HEADER,
    LAYER,
    MOST_CHUNK,
    MOST_THREADS,
    NETWORK,
    QUAD,
    WARP,
    WEIGHTS,
)
from vmapnets._engines.cuda.source import OFF_CHIP, ON_CHIP
from vmapnets._engines.cuda.work import Work, quads
from vmapnets._engines.host import round_up
from vmapnets._engines.kinds import Kinds
from vmapnets._members.architecture import Architecture
from vmapnets._members.recipes import Recipes
from vmapnets._settings.table import combinations

_HEADER_FLOATS = round_up(HEADER.itemsize // 4, QUAD)
_CHUNKS = (MOST_CHUNK, 32, 16)  # with fewer rows, a step would be mostly barriers
_THREADS = (WARP, 64, 128, 256, MOST_THREADS)
_BATCH_CLASSES = np.array([8, 16, 32, MOST_CHUNK])  # a batch is laid out as the next of these


class Block(NamedTuple):
    """One way to give a member a block."""

    chunk: int  # rows at a time
    regions_on_chip: int
    shared_bytes: int
    threads: int
    resident: int  # such blocks on a multiprocessor
    chunk_work: Work
    update_work: Work

    @property
    def variant(self) -> str:
        """The kernels that it needs, which depend on whether the products read only the chip."""
        return ON_CHIP if self.regions_on_chip > WEIGHTS else OFF_CHIP


class Layout(NamedTuple):
    block: Block
    network: tuple[Any, ...]  # the fields of NETWORK
    layers: list[tuple[int, ...]]  # and of each LAYER
    off_chip_floats: int


def layouts_of(recipes: Recipes, chip: Chip) -> tuple[list[Layout], Ints[MEMBERS]]:
    """The distinct ones, and which each member has."""
    batch_class = np.searchsorted(_BATCH_CLASSES[:-1], recipes["batch_size"])
    first, which = combinations(recipes["architecture"], batch_class)
    pairs = zip(recipes["architecture"][first], _BATCH_CLASSES[batch_class[first]], strict=True)
    return [lay_out(recipes.architectures[a], int(batch), chip) for a, batch in pairs], which


@lru_cache(maxsize=2**14)
def lay_out(architecture: Architecture, batch: int, chip: Chip) -> Layout:
    widths = architecture.widths
    floats = sum(_padded(i) * _odd_quads(o) + _padded(o) for i, o in pairwise(widths))
    block = _quickest(list(_blocks(architecture, batch, floats, chip)), batch)
    values, count = _Values(architecture, block.chunk), block.regions_on_chip
    sizes = _region_sizes(values, floats)
    *on_chip, _ = accumulate(sizes[:count], initial=_HEADER_FLOATS)
    *off_chip, off_chip_floats = accumulate(sizes[count:], initial=0)
    biases = floats - sum(map(_padded, widths[1:]))
    layers = _layers(architecture, values, biases)
    network = _fields(
        NETWORK,
        depth=len(layers),
        inputs=architecture.inputs,
        outputs=architecture.outputs,
        targets=architecture.targets,
        parameters=architecture.size,
        **Kinds.of(architecture)._asdict(),
        chunk=block.chunk,
        pitch=values.pitch,
        inputs_at=values.below[0],
        outputs_at=values.delta[-1],
        targets_at=values.targets,
        values_end=values.end,
        floats=floats,
        biases=biases,
        gradient_tiles=sum(quads(i) * quads(o) for i, o in pairwise(widths)),
        regions_on_chip=count,
        starts=on_chip + off_chip,
    )
    return Layout(block, network, layers, off_chip_floats)


class _Values:
    """Where each matrix begins in the region of values."""

    def __init__(self, architecture: Architecture, chunk: int) -> None:
        widths, self.pitch = architecture.widths, _odd_quads(chunk)
        depth = len(widths) - 1
        units = [*map(_padded, widths[:-1]), *map(_padded, widths[1:]), architecture.targets]
        records = _padded(depth * LAYER.itemsize // 4)
        *starts, self.targets, self.end = accumulate(
            (count * self.pitch for count in units), initial=records
        )
        self.below, self.delta = starts[:depth], starts[depth:]
        self.above = [*self.below[1:], self.delta[-1]]


def _region_sizes(values: _Values, floats: int) -> list[int]:
    return [values.end, floats, floats, 2 * floats]


def _blocks(architecture: Architecture, batch: int, floats: int, chip: Chip) -> Iterator[Block]:
    """For each chunk, as many regions on chip as fit; or fewer, so that more blocks do."""
    for chunk in (rows for rows in _CHUNKS if rows <= max(batch, _CHUNKS[-1])):
        sizes = _region_sizes(_Values(architecture, chunk), floats)
        ends = (4 * end for end in accumulate(sizes, initial=_HEADER_FLOATS))
        fitting = [end for end in ends if end <= chip.block_bytes]
        for count in range(min(len(fitting) - 1, GRADIENT), len(fitting)):
            of_a_chunk = work.of_a_chunk(architecture.widths, min(batch, chunk), count)
            of_an_update = work.of_an_update(floats, count)
            for threads in _THREADS:
                resident = chip.resident(threads, fitting[count])
                works = of_a_chunk.work(threads), of_an_update.work(threads)
                yield Block(chunk, count, fitting[count], threads, resident, *works)


def _quickest(blocks: list[Block], batch: int) -> Block:
    """Most studies fill the card, so the time on a full one counts twice as much as that alone."""
    alone, crowded = step_cycles(blocks, np.arange(len(blocks)), batch)
    return blocks[np.argmin(alone * crowded**2)]


def step_cycles(
    blocks: list[Block], which: Ints[MEMBERS], batch: Ints[MEMBERS] | int
) -> tuple[Floats[MEMBERS], Floats[MEMBERS]]:
    """As `work.cycles` gives them, for members with these blocks."""
    rows = [(*b.chunk_work, *b.update_work, b.chunk, b.resident) for b in blocks]
    chunk_work, update_work, (chunk, resident) = (
        np.array(rows, float).take(which, 0).T.reshape(3, 2, -1)
    )
    path, total = np.ceil(batch / chunk) * chunk_work + update_work
    return work.cycles(path, total, resident)


def _layers(architecture: Architecture, values: _Values, biases: int) -> list[tuple[int, ...]]:
    layers, weights, tiles = [], 0, 0
    for W in architecture.matrices:
        inputs, outputs = W.shape
        stride, tiles_end = _odd_quads(outputs), tiles + quads(inputs) * quads(outputs)
        layer = _fields(
            LAYER,
            inputs=inputs,
            outputs=outputs,
            weights=weights,
            stride=stride,
            biases=biases,
            below=values.below[W.layer],
            above=values.above[W.layer],
            delta=values.delta[W.layer],
            saved=W.start,
            tiles_start=tiles,
            tiles_end=tiles_end,
        )
        layers.append(layer)
        weights += _padded(inputs) * stride
        biases += _padded(outputs)
        tiles = tiles_end
    return layers


def _fields(record: np.dtype, **values: Any) -> tuple[Any, ...]:
    return tuple(values[name] for name in record.names or ())


def _padded(count: int) -> int:
    return round_up(count, QUAD)


def _odd_quads(count: int) -> int:
    """Eight rows of this length begin in eight different banks, and so are read at once."""
    return QUAD * (quads(count) | 1)
