"""Gives each thread of a job the memory that it trains packs in, and calls the kernel there."""

import ctypes
import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from vmapnets._engines.fused import layout
from vmapnets._engines.fused.kernel.records import JOB, PACK, PACK_PARTS, Reading
from vmapnets._engines.fused.parts import Part, of_architecture
from vmapnets._engines.host import LANES
from vmapnets._model.architecture import Architecture
from vmapnets._util import interrupts
from vmapnets._util.arrays import Floats, Ints, N, Values
from vmapnets._util.grouping import offsets

WORK_A_SECOND = 7.5e9  # in a layout's `row_cost` times rows
FORWARD_SHARE = 1 / 3  # of a step's work
_WORK_FOR_A_THREAD = 1.2e-4 * WORK_A_SECOND  # Less would not repay waking it.
_LINE_BYTES = 64
# Numba passes the addresses of a result and of an error first. A call releases the GIL.
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)

Entry = Callable[[int, int, int], int]
Shapes = list[tuple[Architecture, Reading]]


class Workspace:
    """One thread's memory, with a NETWORK record for each shape. The shapes take turns in it."""

    def __init__(
        self, shapes: Shapes, lanewise: bool, parts: dict[Part, int], scaled: int, taken: int
    ) -> None:
        """`scaled` is the number of floats that the table of `kernel/scaled.py` may need.

        `taken` is the address of the count that the job's threads share.
        """
        self.layouts = [layout.lay_out(*shape, lanewise) for shape in shapes]
        self.memory = _aligned(max(plan.floats for plan in self.layouts))
        self.layers, networks = layout.placed(self.layouts, address(self.memory))
        networks["layers"] += address(self.layers)
        shared = {part.name: at for part, at in parts.items()}
        for name in PACK_PARTS:
            networks[name] = shared.get(name, 0)
        for alike in zip(*(of_architecture(a) for a, _ in shapes), strict=True):
            networks[alike[0].name] = [parts.get(part, 0) for part in alike]
        levels = [a.loss.levels or (0.0,) for a, _ in shapes]
        self.levels = np.fromiter(itertools.chain(*levels), np.float32)
        networks["levels"] = row_addresses(self.levels, offsets(np.array(list(map(len, levels)))))
        self.networks, self.scaled = networks, _aligned(scaled)
        self.pack = _aligned(PACK.itemsize // 4).view(PACK)
        self.pack["scaled"], self.pack["scaled_for"] = address(self.scaled), 0
        self._job = np.zeros(JOB.itemsize // 8 + 1, np.int64)  # The last word is for the result.
        self._own = address(networks), address(self.pack), lanewise, shared["open_pack"], taken
        self._arguments = address(self._job[-1:]), address(self._job[-1:]), address(self._job)

    def call(self, entry: Entry, fields: tuple[int, ...]) -> None:
        self._job[:-1] = self._own + fields
        entry(*self._arguments)


class Crew:
    """Runs a part of the kernel over some of a job's members, on as many threads as that repays.

    Its threads sleep between calls, since waking one is quicker than starting one, and end with it.
    """

    def __init__(
        self, shapes: Shapes, lanewise: bool, parts: dict[Part, int], scaled: int, threads: int
    ) -> None:
        self._taken, self._threads = np.zeros(1, np.int64), threads
        self._new = partial(Workspace, shapes, lanewise, parts, scaled, address(self._taken))
        self.workspaces, self._pool_owner = [self._new()], 0
        # This has the work of one member on one row, for each shape.
        self.row_costs = self.workspaces[0].networks["row_cost"] / (LANES if lanewise else 1)

    def threads_for(self, work: float) -> int:
        return max(1, min(self._threads, int(work / _WORK_FOR_A_THREAD)))

    def run(self, entry: Entry, threads: int, fields: tuple[int, ...]) -> None:
        """Call `entry` on so many threads, which take packs in turn until none is left.

        `fields` are those of JOB from `members` on.
        """
        self._taken[0], own = 0, self.workspaces[0]
        if threads == 1:
            return own.call(entry, fields)
        self.workspaces += [self._new() for _ in range(threads - len(self.workspaces))]
        if self._pool_owner != os.getpid():  # A forked process lacks the threads of its parent.
            self._pool = ThreadPoolExecutor(self._threads - 1, "vmapnets")
            self._pool_owner = os.getpid()
        try:
            others = self.workspaces[1:threads]
            helping = [self._pool.submit(other.call, entry, fields) for other in others]
            own.call(entry, fields)
            for future in helping:
                if not future.cancel():  # A helper that has not woken yet is not waited for.
                    future.result()
        except BaseException as error:
            # Leave no pack undone and no helper at work. A second call takes only what is left.
            with interrupts.deferred():
                own.call(entry, fields)
                self._pool.shutdown()
                self._pool_owner = 0
            if not isinstance(error, RuntimeError):  # Python starts no thread while it exits.
                raise


def entry_at(at: int) -> Entry:
    return _ENTRY(at)


def address(array: Values | None) -> int:
    return 0 if array is None else array.ctypes.data


def row_addresses(array: Values, rows: Ints[N]) -> Ints[N]:
    return np.multiply(rows, array.strides[0], dtype=np.int64) + array.ctypes.data


def _aligned(floats: int) -> Floats[N]:
    """Allocate so many floats, starting on a cache line."""
    memory = np.empty(floats + _LINE_BYTES // 4, np.float32)
    return memory[-address(memory) % _LINE_BYTES // 4 :][:floats]
