"""An estimate of a block's work, by which its size is chosen and its time foretold.

The instructions are counted in the disassembly. What they cost in cycles is reasoned from NVIDIA's
published figures, and has not been measured.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from vmapnets._engines.cuda.records import GRADIENT, MOMENTS, QUAD, VALUES, WARP, WEIGHTS

_TURN = 83  # of a product's loop, for four terms
_FORWARD_TILE, _BACKWARD_TILE, _GRADIENT_TILE = 220, 80, 90  # outside that loop
_ROW, _READ_QUAD, _TARGET, _UPDATED_QUAD = 210, 90, 80, 84
_EVERY_THREAD_A_CHUNK, _EVERY_THREAD_A_LAYER, _EVERY_THREAD_A_STEP = 300, 60, 200
# A quad that is off chip counts as so many instructions more, for each load or store of it.
_OFF_CHIP_QUAD = 20
# A warp alone waits for its own results, and a multiprocessor seldom fills its four issue slots.
_CYCLES_ON_A_PATH, _ISSUED_A_CYCLE = 2.5, 2.4


class Work(NamedTuple):
    path: int  # instructions of the busiest warp
    total: int  # and of all warps


class Phases(NamedTuple):
    shared_out: list[tuple[int, int]]  # how many pieces, and the instructions of each
    every_thread: int

    def work(self, threads: int) -> Work:
        path, total = self.every_thread, self.every_thread * threads // WARP
        for pieces, each in self.shared_out:
            path += -(-pieces // threads) * each
            total += -(-pieces // WARP) * each
        return Work(path, total)


def quads(count: int) -> int:
    return -(-count // QUAD)


def of_a_chunk(widths: tuple[int, ...], rows: int, regions_on_chip: int) -> Phases:
    layers, across = list(pairwise(map(quads, widths))), quads(rows)
    values, weights, gradient = (
        QUAD * _OFF_CHIP_QUAD * (region >= regions_on_chip)
        for region in (VALUES, WEIGHTS, GRADIENT)
    )
    turn = _TURN + values + weights
    gradient_tile = across * (_TURN + 2 * values) + _GRADIENT_TILE + 2 * gradient
    shared_out = [
        (rows, _ROW),
        (across * widths[0], _READ_QUAD),
        *((above * across, below * turn + _FORWARD_TILE) for below, above in layers),
        (rows * widths[-1], _TARGET),
        *((below * across, above * turn + _BACKWARD_TILE) for below, above in layers[1:]),
        (sum(below * above for below, above in layers), gradient_tile),
    ]
    return Phases(shared_out, _EVERY_THREAD_A_CHUNK + _EVERY_THREAD_A_LAYER * len(layers))


def of_an_update(floats: int, regions_on_chip: int) -> Phases:
    moved = {WEIGHTS: 2, GRADIENT: 1, MOMENTS: 4}  # quads, for each of the weights
    off_chip = sum(count for region, count in moved.items() if region >= regions_on_chip)
    each = _UPDATED_QUAD + _OFF_CHIP_QUAD * off_chip
    return Phases([(floats // QUAD, each)], _EVERY_THREAD_A_STEP)


def cycles(path: Any, total: Any, resident: Any) -> tuple[Any, Any]:
    """That a block takes alone, and that each takes of a full multiprocessor. Numbers or arrays."""
    issuing = total / _ISSUED_A_CYCLE
    alone = np.maximum(path * _CYCLES_ON_A_PATH, issuing)
    return alone, np.maximum(issuing, alone / resident)
