"""Estimates a block's work in instructions, from which its size is chosen and its time predicted.

The counts of instructions and their cycles are fitted to a simulation of the kernel's machine code
on three kinds of card. They have not been measured on a card.
"""

from typing import Any, NamedTuple

import numpy as np

from vmapnets._engines.cuda.records import QUAD, WARP
from vmapnets._engines.cuda.tiling import Tiling, quads

_TURN, _OFF_CHIP_TURN = 85, 10  # a turn of a product's loop; extra for each region off chip
_TILE, _UPDATED_TILE = 75, 450  # a tile's instructions outside that loop
_ROW, _READ_QUAD, _OUTPUT, _SINGLE, _SHORT_TURN = 60, 25, 30, 85, 4
_A_CHUNK, _A_LAYER, _A_STEP = 160, 125, 110  # overheads that every thread has
_CYCLES_ON_A_PATH = 2.2  # for each instruction of a warp that only waits for its own results
_SHAPED_PATH, _SHAPED_TOTAL = 0.55, 0.75  # the fractions that remain in a kernel for the shape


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
