"""An estimate of a block's work, by which its size is chosen and its time foretold.

The instructions are counted in the disassembly. Their cycles are fitted to a simulation of the
machine code, and have not been measured on a card.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from vmapnets._engines.cuda.records import QUAD, WARP
from vmapnets._engines.host import round_up
from vmapnets._members.architecture import Architecture

_TURN, _OFF_CHIP_TURN = 80, 40  # of a product's loop, and its extra for each region off chip
_TILE, _UPDATED_TILE = 100, 330  # outside that loop
_ROW, _READ_QUAD, _TARGET, _SINGLE, _SINGLE_TURN = 140, 50, 80, 70, 8
_A_CHUNK, _A_LAYER, _A_STEP = 300, 50, 150  # that every thread takes
_SHAPED_SHARE = 0.7  # of all that, which a kernel for the shape has left
# A warp alone waits for its own results, and a multiprocessor seldom fills its four issue slots.
_CYCLES_ON_A_PATH, _ISSUED_A_CYCLE = 3.0, 2.6


class Work(NamedTuple):
    path: float  # instructions of the busiest warp
    total: float  # and of all warps

    def shaped(self) -> "Work":
        return Work(self.path * _SHAPED_SHARE, self.total * _SHAPED_SHARE)


class Counts(NamedTuple):
    """What a network's work depends on. The kernel's `memory.cuh` explains tiles and singles."""

    layers: list[tuple[int, int]]  # quads of inputs and of outputs
    has_narrow_head: bool
    outputs: int
    targets: int
    tiles: int
    singles: int

    @classmethod
    def of(cls, architecture: Architecture) -> "Counts":
        layers, outputs = list(pairwise(map(quads, architecture.widths))), architecture.outputs
        head = layers[-1][0] * (outputs < QUAD)
        tiles = sum(below * above for below, above in layers) - head
        singles = QUAD * (sum(above for _, above in layers) + head * outputs)
        return cls(layers, outputs < QUAD, outputs, architecture.targets, tiles, singles)

    def threads_for_singles(self, threads: int) -> int:
        """Warps that have a tile less than the others take all singles, if that keeps them no longer."""
        idle = -self.tiles % threads // WARP * WARP
        return idle if self.singles <= 4 * idle else threads

    def splits_head(self, rows: int, threads: int) -> bool:
        return self.has_narrow_head or self.outputs * round_up(rows, WARP) <= QUAD * threads

    def most_tiles(self, rows: int) -> int:
        return max(self.tiles, *(quads(rows) * max(layer) for layer in self.layers))


def quads(count: Any) -> Any:
    return -(-count // QUAD)


def of_a_block(counts: Counts, rows: int, threads: int, regions_off_chip: int) -> list[Work]:
    """Return the work of a chunk, and that of an update."""
    layers, across, turn = counts.layers, quads(rows), _TURN + _OFF_CHIP_TURN * regions_off_chip
    tiled = layers[: len(layers) - counts.has_narrow_head]
    chunk = [  # how many pieces are shared out, and the instructions of each
        (threads, _A_CHUNK + _A_LAYER * len(layers)),
        (rows, _ROW + counts.has_narrow_head * layers[-1][0] * _SINGLE_TURN),
        (across * QUAD * layers[0][0], _READ_QUAD),
        *((above * across, below * turn + _TILE) for below, above in tiled),
        (rows * counts.targets, _TARGET),
        *((below * across, above * turn + _TILE) for below, above in layers[1:]),
        (counts.tiles, across * turn + _TILE),
        (counts.singles, across * _SINGLE_TURN + _SINGLE),
    ]
    return [
        Work(*(sum(-(-count // by) * each for count, each in phases) for by in (threads, WARP)))
        for phases in (chunk, [(threads, _A_STEP), (counts.tiles, _UPDATED_TILE)])
    ]


def cycles(path: Any, total: Any, resident: Any) -> tuple[Any, Any]:
    """That a block takes alone, and that each takes of a full multiprocessor. Numbers or arrays."""
    issuing = total / _ISSUED_A_CYCLE
    alone = np.maximum(path * _CYCLES_ON_A_PATH, issuing)
    return alone, np.maximum(issuing, alone / resident)


def in_registers(parameters: int, rows: int, lanes: int) -> list[Work]:
    """As `of_a_block`, for a warp whose teams have so many lanes, each with so many rows."""
    chunk, update = _A_STEP + rows * (_ROW + 4 * parameters), _A_STEP + 16 * parameters / lanes
    return [Work(chunk, chunk), Work(update, update)]
