"""Sorts members into launches, and shares a round's time among their blocks."""

import math

import numpy as np

from vmapnets._engines.cuda.card import STREAMS, Card, Launch
from vmapnets._engines.cuda.chip import CYCLES_A_SECOND
from vmapnets._engines.cuda.layout import Block
from vmapnets._engines.cuda.records import MEMBER
from vmapnets._util.arrays import MEMBERS, Ints, Records
from vmapnets._util.grouping import distinct

# A desktop's driver kills a launch after two seconds, and Ctrl-C waits for the one under way.
LAUNCH_SECONDS = 0.1


class Launcher:
    """Launches the kernels. A launch has one block size, so members of similar needs share one."""

    def __init__(self, card: Card, blocks: list[Block], which: Ints[MEMBERS]) -> None:
        self._card = card
        self._sizes, size_of = distinct(
            [(b.kernel, b.threads, b.members, b.resident.bit_length()) for b in blocks]
        )
        self._size = size_of[which]
        self._resident = np.array([b.resident for b in blocks])[which]
        self._shared_bytes = np.array([b.shared_bytes for b in blocks])[which]

    def run(
        self, job: str, records: Records[MEMBERS], members: Ints[MEMBERS], seconds: float
    ) -> None:
        """Run "train" or "judge" for about `seconds`. `records` has a MEMBER for each member."""
        card, order = self._card, np.argsort(self._size[members], kind="stable")
        members, sent = members[order], card.send(records.take(order))
        sizes, starts, counts = np.unique(
            self._size[members], return_index=True, return_counts=True
        )
        most_bytes = np.maximum.reduceat(self._shared_bytes[members], starts)
        fewest = np.minimum.reduceat(self._resident[members], starts)
        launches, load = [], 0.0
        for size, start, count, shared_bytes, resident in np.column_stack(
            [sizes, starts, counts, most_bytes, fewest]
        ).tolist():
            kernel, threads, each, _ = self._sizes[size]
            first, blocks = sent.address + start * MEMBER.itemsize, -(-count // each)
            launches.append(Launch(kernel, job, first, count, blocks, threads, shared_bytes))
            load += blocks / resident / card.chip.multiprocessors
        # Blocks that do not fit wait for others to end, and so do launches that share a stream.
        turns = max(math.ceil(load), math.ceil(len(launches) / STREAMS))
        cycles = int(min(seconds, LAUNCH_SECONDS) * CYCLES_A_SECOND / turns)
        card.run(launches, cycles)
