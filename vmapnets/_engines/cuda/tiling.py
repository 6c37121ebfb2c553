"""Cuts a network's work into pieces for a block's threads. `kernel/block/` does the work."""

from itertools import pairwise
from typing import Any, NamedTuple

from vmapnets._engines.cuda.records import QUAD, WARP
from vmapnets._engines.host import round_up
from vmapnets._model.architecture import Architecture

# A warp gets through this many rounds of singles, or of a head's outputs, in the time of a tile.
_ROUNDS_A_TILE = 4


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
