"""Feeds a stacked trainer with rows. The weights stay in its tiles, on their device."""

import jax
import numpy as np

from vmapnets._engines.contract import Batch
from vmapnets._engines.stacked import devices
from vmapnets._engines.stacked.program import Given
from vmapnets._engines.stacked.tiles import Tile, filled_up
from vmapnets._state.state import words
from vmapnets._util import interrupts
from vmapnets._util.arrays import MEMBERS, OUTPUTS, ROWS, Floats, Records, Values
from vmapnets._util.grouping import bucket

_FEWEST_ROWS = 8


class StackedFeed:
    """Rows are padded to one of two sizes between powers of two, since each size is a compile."""

    def __init__(self, tiles: list[Tile], progress: Records[MEMBERS]) -> None:
        self._tiles, self._progress = tiles, progress

    @interrupts.held()
    def step(self, batch: Batch) -> Floats[MEMBERS]:
        x, y, weight, mean_weight = batch
        weight = np.ones(x.shape[-2], np.float32) if weight is None else weight
        count = len(self._progress)
        mean_weights = np.full((count, 1, 1), np.reshape(mean_weight, (-1, 1, 1)), np.float32)
        given = Given(_padded(x), _padded(y), _padded(weight[..., None]), mean_weights)
        queued = [tile.step(_of_tile(given, tile)) for tile in self._tiles]
        losses = np.empty(count, np.float32)
        for tile, (own, progress) in zip(self._tiles, devices.fetch(queued), strict=True):
            losses[tile.members] = own[: len(tile.members)]
            words(self._progress)[tile.members] = progress[: len(tile.members)]
        return losses

    def outputs(self, x: Floats) -> Floats[MEMBERS, OUTPUTS, ROWS]:
        given, rows = Given(_padded(x), None, None, None), x.shape[-2]
        found = devices.fetch([tile.outputs(_of_tile(given, tile)) for tile in self._tiles])
        outputs = np.empty((len(self._progress), found[0].shape[1], rows), np.float32)
        for tile, own in zip(self._tiles, found, strict=True):
            outputs[tile.members] = own[: len(tile.members), :, :rows]
        return outputs


def _padded(matrix: Floats) -> Values:
    """Return a copy with more rows, which are zero, and with float64 as pairs of words."""
    *members, rows, columns = matrix.shape
    padded = np.zeros((*members, bucket(max(rows, _FEWEST_ROWS), 2), columns), matrix.dtype)
    padded[..., :rows, :] = matrix
    return padded.view(np.uint32) if matrix.itemsize == 8 else padded


def _of_tile(given: Given, tile: Tile) -> Given:
    members = filled_up(tile.members, tile.programs.tile)
    return jax.tree.map(lambda array: array[members] if array.ndim == 3 else array, given)
