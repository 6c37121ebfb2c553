"""The stacked engine's trainer: cuts a job into tiles, and keeps them on a device."""

from typing import Any, NamedTuple

import numpy as np

from vmapnets._engines.stacked import devices, padding
from vmapnets._engines.stacked.compiled import Programs
from vmapnets._engines.stacked.constants import constants
from vmapnets._engines.stacked.form import Form, bucket
from vmapnets._engines.stacked.loops import plan_round
from vmapnets._engines.stacked.program import Stack
from vmapnets._engines.stacked.tile import Tile
from vmapnets._engines.trainer import ALL_ROWS, Judged, Rows, Task, Trainer, VectorName
from vmapnets._members.state import NO_DATA, words
from vmapnets._members.vectors import Vectors
from vmapnets._settings.table import groups

_ROUNDS_PER_COMPILE = 50


class _Queued(NamedTuple):
    """The calls of one tile in this round."""

    tile: Tile
    epochs: list[int]
    histories: list[Any]


class StackedTrainer(Trainer):
    """Every member lies in one tile. A round is about `round_steps` steps of a tile."""

    def __init__(self, task: Task, form: Form, tile: int, round_steps: int) -> None:
        super().__init__(task)
        self.form, self.round_steps, self.on_gpu = form, round_steps, task.device.is_gpu
        # Members that are still running move to a smaller tile once they are few.
        self.programs = self.running_programs = Programs(form, tile, self.data, task.device)
        if self.on_gpu:
            self.programs.compile_ahead()
        self.fixed = constants(self.recipes, self.data, form)
        self.queued: list[_Queued] = []
        self.tiles = self._new_tiles(np.arange(len(self.recipes)), self.programs)
        for each in self.tiles:
            self._load_start(each)

    def advance(self) -> None:
        if self._worth_retiling():
            self._retile()
        steps, left = 0, self._epochs_left()
        for _ in range(len(self.tiles)):
            # Tiles take turns, so that the members left in each can be packed together.
            self.tiles.append(tile := self.tiles.pop(0))
            if left[tile.members].any():
                steps += self._train(tile, left)
            if 2 * steps > self.round_steps or self.signals.stop[0]:
                break
        if self.on_gpu and left.max() <= 0:
            self._queue_results()

    def wait(self) -> None:
        """The one wait of a round, and so of a short call."""
        wanted = (
            [(queued.tile.stack.progress, queued.histories) for queued in self.queued],
            [list(tile.fetched.values()) for tile in self.tiles],
        )
        rounds, results = devices.fetch(wanted)
        for tile, values in zip(self.tiles, results, strict=True):
            tile.fetched = dict(zip(tile.fetched, values, strict=True))
        for (tile, epochs, _), (progress, histories) in zip(self.queued, rounds, strict=True):
            losses = [history[:count] for history, count in zip(histories, epochs, strict=True)]
            self._note_round(tile.members, progress, np.concatenate(losses))
        self.queued = []

    def judge(self, members: np.ndarray, rows: Rows) -> Judged:
        architecture, counts = self.form.architecture, self._row_counts(rows)
        longest, place = int(counts[members].max()), np.full(len(counts), -1)
        place[members] = np.arange(len(members))
        sums = np.zeros((len(members), 2, architecture.targets))
        shape = len(members), architecture.widths[-1], longest * rows.wants_outputs
        outputs = np.empty(shape, np.float32)
        for tile in self.tiles:
            lanes = np.flatnonzero(place[tile.members] >= 0)
            if not len(lanes):
                continue
            places, size = place[tile.members[lanes]], tile.programs.judged_rows
            chunks = tile.fetched.get(rows) or map(devices.fetch, tile.judge(rows, longest))
            for first, (terms, block) in zip(range(0, longest, size), chunks, strict=False):
                sums[places] += terms[lanes]
                if rows.wants_outputs:
                    _copy_rows(block[..., : longest - first], lanes, outputs[..., first:], places)
        return Judged(sums, _trimmed(outputs, counts[members]) if rows.wants_outputs else None)

    def vectors(self, name: VectorName, final: bool) -> Vectors:
        """Training never writes to what the host has fetched, so `final` changes nothing."""
        if name == "best" and not self.form.patient:
            return self.start.best.take(np.arange(len(self.recipes)))
        if len(self.tiles) == 1:  # which has the members in order
            return padding.unpadded(self.form, self.recipes, self.tiles[0].column(name))
        vectors = Vectors.empty(len(self.recipes))
        for tile in self.tiles:
            recipes = self.recipes.take(tile.members)
            vectors.put(tile.members, padding.unpadded(self.form, recipes, tile.column(name)))
        return vectors

    def _epochs_left(self) -> np.ndarray:
        return (self.recipes["pause_epoch"].astype(np.int64) - self.progress["epoch"]) * self.active

    def _row_counts(self, rows: Rows) -> np.ndarray:
        return np.minimum(self.data.splits.count[self.recipes["split"], rows.part], rows.most)

    def _train(self, tile: Tile, epochs_left: np.ndarray) -> int:
        """Queue the tile's calls, take their epochs off `epochs_left`, and return their steps."""
        running = tile.members[epochs_left[tile.members] > 0]
        recipes, most_epochs = self.recipes.take(running), ALL_ROWS
        if self.form.patient and not self.on_gpu:  # look up in time to drop the members that stop
            most_epochs = max(1, int(recipes["patience"].max()))
        progress = self.progress.take(running)
        calls = plan_round(self.form, recipes, progress, self.round_steps, most_epochs)
        epochs = [call.epochs for call in calls]
        self.queued.append(_Queued(tile, epochs, list(map(tile.train, calls))))
        ends_epoch = progress["batch"] + calls[0].steps >= recipes["batches"]
        epochs_left[running] -= sum(epochs) * ends_epoch
        return sum(epochs) * calls[0].steps

    def _queue_results(self) -> None:
        """Behind the last round, so that they come back with it."""
        recipes = self.recipes
        goes_on = self.active & (recipes["pause_epoch"] < recipes["last_epoch"])
        names = self.wanted_vectors(recipes["patience"] > 0, goes_on)
        for tile in self.tiles:
            for rows in self.task.judged_on:
                count = int(self._row_counts(rows)[tile.members].max())
                tile.fetched[rows] = list(tile.judge(rows, count))
            tile.fetched.update({name: getattr(tile.stack, name) for name in names})

    def _note_round(self, members: np.ndarray, progress: np.ndarray, losses: np.ndarray) -> None:
        before = self.progress["epoch"][members].astype(np.int64)
        words(self.progress)[members] = progress[: len(members)]
        closed = self.progress["epoch"][members] - before
        origin = before - self.start.progress["epoch"][members]
        by_member = losses.transpose(1, 2, 0)
        for lanes in groups(closed, origin):
            count, start = closed[lanes[0]], origin[lanes[0]]
            kept = self.losses[: len(by_member), :, start : start + count]
            kept[:, members[lanes]] = by_member[:, lanes, :count]

    def _worth_retiling(self) -> bool:
        """Whether the members still running fit in fewer tiles, or in a far smaller one."""
        active, size = self.active, self.running_programs.tile
        if -(-active.sum() // size) < sum(bool(active[t.members].any()) for t in self.tiles):
            return True
        rounds_left = self.recipes.steps_left(self.progress)[active].max() / self.round_steps
        if 4 * active.sum() > size or rounds_left <= _ROUNDS_PER_COMPILE:
            return False
        size = bucket(int(active.sum()), 1)
        self.running_programs = Programs(self.form, size, self.data, self.task.device)
        return True

    def _retile(self) -> None:
        """Pack the running members together. Full tiles of ended ones stay as they are."""
        active, size = self.active, self.programs.tile
        old = [t for t in self.tiles if active[t.members].any() or len(t.members) < size]
        self.tiles = [tile for tile in self.tiles if tile not in old]
        members = np.concatenate([tile.members for tile in old])
        row = np.zeros(len(active), np.int64)
        row[members] = np.arange(len(members))
        names = ["weights", "moments"] + ["best"] * self.form.patient
        columns = {name: np.concatenate([tile.column(name) for tile in old]) for name in names}
        del old  # its memory on the device is free for the new tiles
        members.sort()
        for tile in (
            *self._new_tiles(members[active[members]], self.running_programs),
            *self._new_tiles(members[~active[members]], self.programs),
        ):
            rows = row[_filled(tile.members, tile.programs.tile)]
            moved = {"best": None} | {name: column[rows] for name, column in columns.items()}
            tile.load(Stack(**moved, progress=self._progress_of(tile)))
            self.tiles.append(tile)

    def _new_tiles(self, members: np.ndarray, programs: Programs) -> list[Tile]:
        if len(members) > programs.tile:  # a tile's epoch is as long as its longest member's
            members = members[np.argsort(self.recipes["batches"][members], kind="stable")]
        tiles = []
        for at in range(0, len(members), programs.tile):
            some = members[at : at + programs.tile]
            fixed = self.fixed.take(_filled(some, programs.tile), 0)
            tiles.append(Tile(some, programs, fixed, self.signals))
        return tiles

    def _progress_of(self, tile: Tile) -> np.ndarray:
        progress = self.progress.take(_filled(tile.members, tile.programs.tile))
        progress["status"][len(tile.members) :] = NO_DATA
        return words(progress)

    def _load_start(self, tile: Tile) -> None:
        """On a CPU, NumPy has the first weights sooner than a program for them compiles."""
        form, filled = self.form, _filled(tile.members, tile.programs.tile)
        begun = self.start.weights.lengths[filled] > 0
        if self.on_gpu and not begun.any():
            tile.begin(self._progress_of(tile))
            return
        recipes, start = self.recipes.take(filled), self.start.take(filled)
        weights = np.zeros((len(filled), form.architecture.size), np.float32)
        if not begun.all():
            widths = recipes.by_architecture(lambda a: a.widths).astype(np.uint32)
            weights = padding.first_weights(form, recipes["key"], widths, np)
        padding.put_padded(weights, form, recipes, start.weights)
        best = None
        if form.patient:
            best = padding.put_padded(np.zeros_like(weights), form, recipes, start.best)
        if callable(form.architecture.optimizer):
            moments = tile.first_moments(weights)
        else:
            moments = np.zeros((len(filled), 2 * form.architecture.size), np.float32)
        padding.put_padded(moments, form, recipes, start.moments)
        tile.load(Stack(weights, best, moments, self._progress_of(tile)))


def _filled(members: np.ndarray, size: int) -> np.ndarray:
    return members[np.minimum(np.arange(size), len(members) - 1)]


def _copy_rows(
    source: np.ndarray, lanes: np.ndarray, target: np.ndarray, places: np.ndarray
) -> None:
    target[places, :, : source.shape[2]] = source[lanes]


def _trimmed(outputs: np.ndarray, counts: np.ndarray) -> Vectors:
    """From (members, outputs, rows), of which each member has the first `counts`."""
    if (counts == outputs.shape[2]).all():
        return Vectors.of_rows(outputs.reshape(len(outputs), -1))
    is_real = np.arange(outputs.shape[2]) < counts[:, None, None]
    return Vectors.packed(
        outputs[np.broadcast_to(is_real, outputs.shape)], counts * outputs.shape[1]
    )
