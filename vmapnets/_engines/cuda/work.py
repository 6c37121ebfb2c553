"""Models a block's work on a card, from which its size is chosen and its time is predicted.

A `Chip` is all that planning knows of a card, and a `Tiling` cuts a network into the pieces that
`kernel/block/` works on. The counts of instructions and their cycles are fitted to a simulation of
the kernel's machine code on three kinds of card. They have not been measured on a card.
"""

from bisect import bisect
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from vmapnets._engines.cuda.records import QUAD, WARP
from vmapnets._engines.host import round_up
from vmapnets._model.architecture import Architecture

CYCLES_A_SECOND = 1.5e9  # cards run at between half and twice this
# Every card since 2012 has 65,536 registers in a multiprocessor, and a thread of the general kernel
# takes up to 128.
_RESIDENT_THREADS = 512
_ISSUED_A_CYCLE = 1.6, 2.4, 2.9
_SHARED_GRAIN = 256  # bytes; the coarsest that any card hands out shared memory in
# A warp gets through this many rounds of singles, or of a head's outputs, in the time of a tile.
_ROUNDS_A_TILE = 4

_TURN, _OFF_CHIP_TURN = 85, 10  # a turn of a product's loop; extra for each region off chip
_TILE, _UPDATED_TILE = 75, 450  # a tile's instructions outside that loop
_ROW, _READ_QUAD, _OUTPUT, _SINGLE, _SHORT_TURN = 60, 25, 30, 85, 4
_A_CHUNK, _A_LAYER, _A_STEP = 160, 125, 110  # overheads that every thread has
_CYCLES_ON_A_PATH = 2.2  # for each instruction of a warp that only waits for its own results
_SHAPED_PATH, _SHAPED_TOTAL = 0.55, 0.75  # the fractions that remain in a kernel for the shape


class Chip(NamedTuple):
    multiprocessors: int
    block_bytes: int  # the most shared memory that one block can have
    multiprocessor_bytes: int
    reserved_bytes: int  # the shared memory that the driver adds to each block's

    @property
    def issued_a_cycle(self) -> float:
        """Return how many instructions a full multiprocessor issues, for this kernel.

        The size of its shared memory tells the kinds apart: Turing, with half the float32 lanes;
        later consumer cards; and those for data centres, whose shared memory is quicker.
        """
        return _ISSUED_A_CYCLE[bisect([2**16, 2**17], self.multiprocessor_bytes - 1)]

    def resident(self, threads: int, shared_bytes: int) -> int:
        """Return how many such blocks run at once on a multiprocessor."""
        taken = round_up(shared_bytes + self.reserved_bytes, _SHARED_GRAIN)
        return max(1, min(_RESIDENT_THREADS // threads, self.multiprocessor_bytes // taken))


# These figures are from NVIDIA's data sheets. A card in another process is assumed to be a T4.
T4 = Chip(40, 64 * 1024, 64 * 1024, 0)
H100 = Chip(132, 227 * 1024, 228 * 1024, 1024)


def quads(count: Any) -> Any:
    return -(-count // QUAD)


class Tiling(NamedTuple):
    """A network's parameters as *tiles* of 4 x 4 weights, and *singles* that are in no tile."""

    layers: list[tuple[int, int]]  # each layer's quads of inputs and of outputs
    tiled: list[tuple[int, int]]  # the same, without a narrow head of fewer than four outputs
    outputs: int
    tiles: int
    singles: int  # the biases and the weights of a narrow head, with their padding

    @classmethod
    def of(cls, architecture: Architecture) -> "Tiling":
        layers, outputs = list(pairwise(map(quads, architecture.widths))), architecture.outputs
        is_narrow = outputs < QUAD
        tiled = layers[: len(layers) - is_narrow]
        singles = QUAD * (sum(above for _, above in layers) + is_narrow * layers[-1][0] * outputs)
        return cls(layers, tiled, outputs, sum(below * above for below, above in tiled), singles)

    def threads_for_singles(self, threads: int) -> int:
        """Give the singles to the warps that have a tile less if they have time, else to all."""
        idle = -self.tiles % threads // WARP * WARP
        return idle if self.singles <= _ROUNDS_A_TILE * idle else threads

    def splits_head(self, rows: int, threads: int) -> bool:
        """Return whether the last forward product is shared out by outputs, and not by tiles."""
        is_quicker = self.outputs * round_up(rows, WARP) <= _ROUNDS_A_TILE * threads
        return is_quicker or self.outputs < QUAD

    def most_pieces(self, rows: int) -> int:
        """Return the most pieces of work in any phase. Further threads would always be idle."""
        return max(self.tiles, self.singles, *(quads(rows) * max(each) for each in self.layers))


class Work(NamedTuple):
    path: float  # instructions of the busiest warp
    total: float  # instructions of all warps

    def shaped(self) -> "Work":
        return Work(self.path * _SHAPED_PATH, self.total * _SHAPED_TOTAL)


def of_a_block(tiling: Tiling, rows: int, threads: int, regions_off_chip: int) -> tuple[Work, Work]:
    """Return the work of a chunk, and that of an update."""
    layers, across, turn = tiling.layers, quads(rows), _TURN + _OFF_CHIP_TURN * regions_off_chip
    splits = tiling.splits_head(rows, threads)
    forward, tiled = layers[: len(layers) - splits], len(tiling.tiled)
    chunk = [  # how many pieces are shared out, and the instructions of each
        (threads, _A_CHUNK + _A_LAYER * len(layers)),
        (rows, _ROW),
        (across * QUAD * layers[0][0], _READ_QUAD),
        *((above * across, below * turn + _TILE) for below, above in forward),
        (rows * tiling.outputs, _OUTPUT + splits * layers[-1][0] * _SHORT_TURN),
        *((below * across, above * turn + _TILE) for below, above in tiling.tiled[1:]),
        (across * layers[-1][0] * (0 < tiled < len(layers)), _TILE),
        (tiling.tiles, across * turn + _TILE),
        (tiling.singles, across * _SHORT_TURN + _SINGLE),
    ]
    update = [(threads, _A_STEP), (tiling.tiles, _UPDATED_TILE)]
    return _shared_out(chunk, threads), _shared_out(update, threads)


def _shared_out(phases: list[tuple[int, int]], threads: int) -> Work:
    return Work(*(sum(-(-count // by) * each for count, each in phases) for by in (threads, WARP)))


def in_registers(parameters: int, rows: int, lanes: int) -> tuple[Work, Work]:
    """Return the same as `of_a_block`, for teams of `lanes` lanes with `rows` rows in each lane."""
    chunk, update = rows * (_SINGLE + 3 * parameters), _A_STEP + 25 * parameters / lanes
    return Work(chunk, chunk), Work(update, update)


def cycles(path: Any, total: Any, resident: Any, issued_a_cycle: float) -> tuple[Any, Any]:
    """Return a block's cycles when it runs alone, and its share of a full multiprocessor's.

    Warps fill each other's waits only in part, so the time is somewhat above both limits.
    """
    waiting, issuing = path * _CYCLES_ON_A_PATH, total / issued_a_cycle
    return np.hypot(waiting, issuing), np.hypot(waiting / resident, issuing)
