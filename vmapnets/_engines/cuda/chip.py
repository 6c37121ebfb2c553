"""Describes what a card's multiprocessors can hold, which is all that planning knows of a card."""

from bisect import bisect
from typing import NamedTuple

from vmapnets._engines.host import round_up

CYCLES_A_SECOND = 1.5e9  # cards run at between half and twice this
# Every card since 2012 has 65,536 registers in a multiprocessor, and a thread of the general kernel
# takes up to 128.
_RESIDENT_THREADS = 512
_ISSUED_A_CYCLE = 1.6, 2.4, 2.9
_SHARED_GRAIN = 256  # bytes; the coarsest that any card hands out shared memory in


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
