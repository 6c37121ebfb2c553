"""Where a network lies in a block's memory, and how large the block is.

There are four regions. The leading ones that fit lie in shared memory, and the others off chip.

- values: the LAYER records; the inputs; each hidden layer's values; each layer's gradient, the
  last of which starts out as the outputs; and the targets. All are [unit][row of the chunk].
- weights: each layer's W as [input][unit], and then all biases.
- gradient, and the two moments: as the weights.

Units, inputs and rows are padded to whole quads. A layout goes by the member and the card alone,
so a member rounds alike in any company.
"""

from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from vmapnets._arrays import MEMBERS, Ints
from vmapnets._engines.cuda import work
from vmapnets._engines.cuda.chip import Chip
from vmapnets._engines.cuda.records import HEADER, LAYER, MOST_CHUNK, QUAD, REGIONS, WARP
from vmapnets._engines.cuda.work import Work, quads
from vmapnets._engines.host import round_up
from vmapnets._engines.kinds import Kinds
from vmapnets._members.architecture import Architecture
from vmapnets._members.recipes import Recipes
from vmapnets._settings.table import combinations

_HEADER_FLOATS = round_up(HEADER.itemsize // 4, QUAD)
_LEAST_CHUNK = 16  # with fewer rows, a step is mostly barriers
_BATCH_CLASSES = np.array([8, 16, 32, MOST_CHUNK])  # a batch is laid out as the next of these
_PRODUCT_REGIONS = REGIONS.index("weights") + 1


class Layout(NamedTuple):
    network: tuple[Any, ...]  # the fields of NETWORK
    layers: list[tuple[int, ...]]  # and of each LAYER
    chunk: int
    regions_on_chip: int
    shared_bytes: int
    off_chip_floats: int
    threads: int
    resident: int  # blocks on a multiprocessor
    chunk_work: Work
    update_work: Work

    @property
    def is_on_chip(self) -> bool:
        """Whether all that the products read is."""
        return self.regions_on_chip >= _PRODUCT_REGIONS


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
    room = chip.block_bytes // 4 - _HEADER_FLOATS
    chunk = _chunk(architecture, batch, floats, room)
    values = _Values(architecture, chunk)
    sizes = [values.end, floats, floats, 2 * floats]
    count = sum(end <= room for end in accumulate(sizes))
    *on_chip, shared_floats = accumulate(sizes[:count], initial=_HEADER_FLOATS)
    *off_chip, off_chip_floats = accumulate(sizes[count:], initial=0)
    biases = floats - sum(map(_padded, widths[1:]))
    layers = _layers(architecture, values, biases)
    network = (
        *(len(layers), widths[0], widths[-1], architecture.targets, architecture.size),
        *Kinds.of(architecture),
        *(chunk, values.pitch, values.below[0], values.delta[-1], values.targets, values.end),
        *(floats, biases, layers[-1][-1], count, on_chip + off_chip),
    )
    phases = work.of_a_chunk(widths, min(batch, chunk)), work.of_an_update(floats)
    threads, shared_bytes = work.best_threads(*phases), 4 * shared_floats
    block = shared_bytes, off_chip_floats, threads, chip.resident(threads, shared_bytes)
    return Layout(network, layers, chunk, count, *block, *(p.work(threads) for p in phases))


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


def _chunk(architecture: Architecture, batch: int, weights: int, room: int) -> int:
    """The most rows with which the weights stay on chip, or else the values do.

    Small batches get a warp's worth all the same, for the sake of validation.
    """
    chunks = [c for c in (MOST_CHUNK, WARP, _LEAST_CHUNK) if c <= max(batch, WARP)]
    for beside in (weights, 0):
        for chunk in chunks:
            if _Values(architecture, chunk).end + beside <= room:
                return chunk
    return chunks[0]


def _layers(architecture: Architecture, values: _Values, biases: int) -> list[tuple[int, ...]]:
    layers, weights, tiles = [], 0, 0
    for W in architecture.matrices:
        (inputs, outputs), number = W.shape, W.layer
        stride, tiles_end = _odd_quads(outputs), tiles + quads(inputs) * quads(outputs)
        matrices = values.below[number], values.above[number], values.delta[number]
        layers.append((*W.shape, weights, stride, biases, *matrices, W.start, tiles, tiles_end))
        weights += _padded(inputs) * stride
        biases += _padded(outputs)
        tiles = tiles_end
    return layers


def _padded(count: int) -> int:
    return QUAD * quads(count)


def _odd_quads(count: int) -> int:
    """Eight rows of this length begin in eight different banks, and so are read at once."""
    return QUAD * (quads(count) | 1)
