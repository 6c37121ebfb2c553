"""Puts a job's members on the device, each in one tile, and packs them anew as some end."""

import numpy as np

from vmapnets._arrays import MEMBERS, Ints, Mask, N, Records, Words
from vmapnets._engines.stacked import devices, padding
from vmapnets._engines.stacked.compiled import Programs
from vmapnets._engines.stacked.constants import constants
from vmapnets._engines.stacked.program import TileState
from vmapnets._engines.stacked.spec import ProgramSpec, bucket
from vmapnets._engines.stacked.tile import Tile
from vmapnets._engines.trainer import Task
from vmapnets._members.state import words
from vmapnets._rules.stopping import NO_DATA

_ROUNDS_PER_COMPILE = 50


class Tiling:
    def __init__(self, task: Task, spec: ProgramSpec, size: int) -> None:
        self.task, self.spec = task, spec
        # Members that are still running move to a smaller tile once they are few.
        self.programs = self.running_programs = Programs(spec, size, task.data, task.device)
        if task.device.is_gpu:
            self.programs.compile_ahead()
        self.fixed = constants(task.recipes, task.data, spec)
        self.tiles = self._new_tiles(np.arange(len(task.recipes)), self.programs)
        for tile in self.tiles:
            self._load_start(tile)

    def repack(self, progress: Records[MEMBERS], active: Mask[MEMBERS], rounds_left: float) -> None:
        """If the members still running fit in fewer tiles, or in one that repays its compile."""
        count, size = int(active.sum()), self.running_programs.tile
        if -(-count // size) < sum(bool(active[tile.members].any()) for tile in self.tiles):
            self._move(progress, active)
        elif 4 * count <= size and rounds_left > _ROUNDS_PER_COMPILE:
            task = self.task
            self.running_programs = Programs(self.spec, bucket(count, 1), task.data, task.device)
            self._move(progress, active)

    def _move(self, progress: Records[MEMBERS], active: Mask[MEMBERS]) -> None:
        """Full tiles of ended members stay as they are."""
        size = self.programs.tile
        old = [
            tile for tile in self.tiles if active[tile.members].any() or len(tile.members) < size
        ]
        self.tiles = [tile for tile in self.tiles if tile not in old]
        members = np.concatenate([tile.members for tile in old])
        row = np.zeros(len(active), np.int64)
        row[members] = np.arange(len(members))
        names = ["weights", "moments"] + ["best"] * self.spec.patient
        columns = {name: np.concatenate([tile.column(name) for tile in old]) for name in names}
        del old  # its memory on the device is free for the new tiles
        members.sort()
        for tile in (
            *self._new_tiles(members[active[members]], self.running_programs),
            *self._new_tiles(members[~active[members]], self.programs),
        ):
            rows = row[_filled(tile.members, tile.programs.tile)]
            moved = {"best": None} | {name: column[rows] for name, column in columns.items()}
            tile.load(TileState(**moved, progress=_progress_words(tile, progress)))
            self.tiles.append(tile)

    def _new_tiles(self, members: Ints[MEMBERS], programs: Programs) -> list[Tile]:
        if len(members) > programs.tile:  # a tile's epoch is as long as its longest member's
            members = members[np.argsort(self.task.recipes["batches"][members], kind="stable")]
        tiles = []
        for at in range(0, len(members), programs.tile):
            some = members[at : at + programs.tile]
            fixed = self.fixed.take(_filled(some, programs.tile), 0)
            tiles.append(Tile(some, programs, fixed, self.task.signals))
        return tiles

    def _load_start(self, tile: Tile) -> None:
        """On a CPU, NumPy has the first weights sooner than a program for them compiles."""
        task, spec, filled = self.task, self.spec, _filled(tile.members, tile.programs.tile)
        begun = task.state.weights.lengths[filled] > 0
        progress = _progress_words(tile, task.state.progress)
        if (task.device.is_gpu or spec.architecture.network) and not begun.any():
            tile.begin(progress)
            return
        recipes, start = task.recipes.take(filled), task.state.take(filled)
        weights = np.zeros((len(filled), spec.architecture.size), np.float32)
        if not begun.all() and spec.architecture.network:
            tile.begin(progress)
            weights = np.array(devices.fetch(tile.state.weights))
        elif not begun.all():
            widths = recipes.by_architecture(lambda a: a.widths).astype(np.uint32)
            weights = padding.first_weights(
                spec, recipes["rng_key"], widths, recipes.init_limits(), np
            )
        padding.put_padded(weights, spec, recipes, start.weights)
        best = None
        if spec.patient:
            best = padding.put_padded(np.zeros_like(weights), spec, recipes, start.best)
        if callable(spec.architecture.optimizer):
            moments = tile.first_moments(weights)
        else:
            moments = np.zeros((len(filled), 2 * spec.architecture.size), np.float32)
        padding.put_padded(moments, spec, recipes, start.moments)
        tile.load(TileState(weights, best, moments, progress))


def _filled(members: Ints[MEMBERS], size: int) -> Ints[MEMBERS]:
    return members[np.minimum(np.arange(size), len(members) - 1)]


def _progress_words(tile: Tile, progress: Records[MEMBERS]) -> Words[MEMBERS, N]:
    own = progress.take(_filled(tile.members, tile.programs.tile))
    own["status"][len(tile.members) :] = NO_DATA
    return words(own)
