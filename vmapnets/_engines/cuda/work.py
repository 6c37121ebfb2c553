"""The instructions that a block spends on a member. The counts are read off the disassembly."""

from itertools import pairwise
from typing import NamedTuple

from vmapnets._engines.cuda.records import MOST_THREADS, QUAD, WARP

_TURN = 80  # of a product's loop, for four terms
_FORWARD_TILE, _BACKWARD_TILE, _GRADIENT_TILE = 170, 60, 70  # outside that loop
_ROW, _INPUT, _TARGET, _UPDATED_QUAD = 150, 25, 80, 90
_EVERY_THREAD_A_CHUNK, _EVERY_THREAD_A_LAYER, _EVERY_THREAD_A_STEP = 300, 80, 200
# More threads take registers from other members, so twice as many must save a quarter of the time.
_WORTH_DOUBLING = 0.75


class Work(NamedTuple):
    path: int  # of the busiest warp, one after another
    total: int  # of all warps


class Phases(NamedTuple):
    """What lies between barriers."""

    shared_out: list[tuple[int, int]]  # how many pieces, and the instructions of each
    every_thread: int

    def work(self, threads: int) -> Work:
        path = sum(-(-pieces // threads) * each for pieces, each in self.shared_out)
        total = sum(-(-pieces // WARP) * each for pieces, each in self.shared_out)
        return Work(path + self.every_thread, total + self.every_thread * threads // WARP)


def quads(count: int) -> int:
    return -(-count // QUAD)


def of_a_chunk(widths: tuple[int, ...], rows: int) -> Phases:
    layers, across = list(pairwise(map(quads, widths))), quads(rows)
    ends = [(rows, _ROW), (rows * widths[0], _INPUT), (rows * widths[-1], _TARGET)]
    forward = [(above * across, below * _TURN + _FORWARD_TILE) for below, above in layers]
    backward = [(below * across, above * _TURN + _BACKWARD_TILE) for below, above in layers[1:]]
    gradient = sum(below * above for below, above in layers), across * _TURN + _GRADIENT_TILE
    every_thread = _EVERY_THREAD_A_CHUNK + _EVERY_THREAD_A_LAYER * len(layers)
    return Phases([*ends, *forward, *backward, gradient], every_thread)


def of_an_update(floats: int) -> Phases:
    return Phases([(floats // QUAD, _UPDATED_QUAD)], _EVERY_THREAD_A_STEP)


def best_threads(chunk: Phases, update: Phases) -> int:
    def path(threads: int) -> int:
        return chunk.work(threads).path + update.work(threads).path

    threads = WARP
    while threads < MOST_THREADS and path(2 * threads) <= _WORTH_DOUBLING * path(threads):
        threads *= 2
    return threads
