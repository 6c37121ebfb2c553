"""The stacked engine's trainer: queues a round's work on the tiles, and reads what comes back."""

from typing import NamedTuple

import numpy as np
from jax import Array

from vmapnets._engines.contract import SUMS, Feed, JobSpec, Judged, Rows, Trainer, VectorName
from vmapnets._engines.stacked import devices, tiles
from vmapnets._engines.stacked.feed import StackedFeed
from vmapnets._engines.stacked.program import EPOCHS_PER_CALL, Lengths, val_chunk
from vmapnets._engines.stacked.stacks import ProgramSpec
from vmapnets._engines.stacked.tiles import Tile, Tiling
from vmapnets._model.vectors import Vectors
from vmapnets._state.recipes import Recipes
from vmapnets._state.state import words
from vmapnets._util.arrays import EPOCHS, MEMBERS, OUTPUTS, ROWS, Floats, Ints, N, Records, Words
from vmapnets._util.grouping import groups


class _Queued(NamedTuple):
    """The calls that one tile has been given in this round."""

    tile: Tile
    epochs: list[int]
    histories: list[Array]


class StackedTrainer(Trainer):
    """Trains a job in rounds of about `round_steps` steps of a tile."""

    def __init__(self, job_spec: JobSpec, spec: ProgramSpec, tile: int, round_steps: int) -> None:
        super().__init__(job_spec)
        self.spec, self.round_steps, self.on_gpu = spec, round_steps, job_spec.device.is_gpu
        self.tiling = Tiling(job_spec, spec, tile)
        self.queued: list[_Queued] = []

    @property
    def tiles(self) -> list[Tile]:
        return self.tiling.tiles

    def advance(self) -> None:
        active = self.active
        rounds_left = self.recipes.steps_left(self.progress)[active].max() / self.round_steps
        self.tiling.repack(self.progress, active, rounds_left)
        steps = 0
        left = (self.recipes["pause_epoch"].astype(np.int64) - self.progress["epoch"]) * active
        for _ in range(len(self.tiles)):
            # Tiles take turns, so that the members left in each can be packed together.
            self.tiles.append(tile := self.tiles.pop(0))
            if left[tile.members].any():
                steps += self._train(tile, left)
            if 2 * steps > self.round_steps or self.signals.stop[0]:
                break
        if self.on_gpu and left.max() <= 0:
            self._queue_results()

    def pause_at(self, epochs: Ints[MEMBERS]) -> None:
        super().pause_at(epochs)
        self.tiling.pause_at(epochs)

    def feed(self) -> Feed:
        return StackedFeed(self.tiles, self.progress)

    def wait(self) -> None:
        """Fetch all that the round has queued. A short call waits for its device only here."""
        wanted = (
            [(queued.tile.state.progress, queued.histories) for queued in self.queued],
            [list(tile.fetched.values()) for tile in self.tiles],
        )
        rounds, results = devices.fetch(wanted)
        for tile, values in zip(self.tiles, results, strict=True):
            tile.fetched = dict(zip(tile.fetched, values, strict=True))
        for (tile, epochs, _), (progress, histories) in zip(self.queued, rounds, strict=True):
            losses = [history[:count] for history, count in zip(histories, epochs, strict=True)]
            self._note_round(tile.members, progress, np.concatenate(losses))
        self.queued = []

    def judge(self, members: Ints[MEMBERS], rows: Rows) -> Judged:
        architecture, counts = self.spec.architecture, self._row_counts(rows)
        longest, index = int(counts[members].max()), np.full(len(counts), -1)
        index[members] = np.arange(len(members))
        sums = np.zeros((len(members), len(SUMS), architecture.targets))
        shape = len(members), architecture.outputs, longest * rows.wants_outputs
        outputs = np.empty(shape, np.float32)
        for tile in self.tiles:
            lanes = np.flatnonzero(index[tile.members] >= 0)
            if not len(lanes):
                continue
            at, size = index[tile.members[lanes]], tile.programs.judged_rows
            count = int(counts[members[at]].max())
            chunks = tile.fetched.get(rows) or map(devices.fetch, tile.judge(rows, count))
            for first, (terms, block) in zip(range(0, count, size), chunks, strict=False):
                sums[at] += terms[lanes]
                if rows.wants_outputs:
                    outputs[at, :, first : first + size] = block[lanes, :, : longest - first]
        return Judged(sums, _trimmed(outputs, counts[members]) if rows.wants_outputs else None)

    def vectors(self, name: VectorName, final: bool) -> Vectors:
        """Return a column. Training never writes to fetched arrays, so `final` is not needed."""
        if name == "best" and not self.spec.patient:
            return self.start.best.take(np.arange(len(self.recipes)))
        if len(self.tiles) == 1:  # A single tile has the members in order.
            return tiles.unpadded(self.spec, self.recipes, self.tiles[0].column(name))
        vectors = Vectors.empty(len(self.recipes))
        for tile in self.tiles:
            recipes = self.recipes.take(tile.members)
            vectors.put(tile.members, tiles.unpadded(self.spec, recipes, tile.column(name)))
        return vectors

    def _row_counts(self, rows: Rows) -> Ints[MEMBERS]:
        return np.minimum(self.data.splits.count[self.recipes["split"], rows.part], rows.most)

    def _train(self, tile: Tile, epochs_left: Ints[MEMBERS]) -> int:
        """Queue the tile's calls, take their epochs off `epochs_left`, and return their steps."""
        running = tile.members[epochs_left[tile.members] > 0]
        recipes, progress = self.recipes.take(running), self.progress.take(running)
        most_epochs = int(epochs_left[running].max())
        if self.spec.patient and not self.on_gpu:  # Return in time to drop the members that stop.
            most_epochs = min(most_epochs, max(1, int(recipes["patience"].max())))
        calls = _plan_round(self.spec, recipes, progress, self.round_steps, most_epochs)
        epochs = [call.epochs for call in calls]
        self.queued.append(_Queued(tile, epochs, list(map(tile.train, calls))))
        ends_epoch = progress["batch"] + calls[0].steps >= recipes["batches"]
        epochs_left[running] -= sum(epochs) * ends_epoch
        return sum(epochs) * calls[0].steps

    def _queue_results(self) -> None:
        """Queue the evaluation and the wanted weights, so that they arrive with the last round."""
        recipes = self.recipes
        continues = self.active & (recipes["pause_epoch"] < recipes["last_epoch"])
        names = self.wanted_vectors(recipes["patience"] > 0, continues)
        for tile in self.tiles:
            for rows in self.judged_on:
                count = int(self._row_counts(rows)[tile.members].max())
                tile.fetched[rows] = list(tile.judge(rows, count))
            tile.fetched.update({name: getattr(tile.state, name) for name in names})

    def _note_round(
        self, members: Ints[MEMBERS], after: Words[MEMBERS, N], losses: Floats[EPOCHS, N, MEMBERS]
    ) -> None:
        before = self.progress["epoch"][members].astype(np.int64)
        words(self.progress)[members] = after[: len(members)]
        closed = self.progress["epoch"][members] - before
        origin = before - self.start.progress["epoch"][members]
        by_member = losses.transpose(1, 2, 0)
        for lanes in groups(closed, origin):
            count, start = closed[lanes[0]], origin[lanes[0]]
            kept = self.losses[: len(by_member), :, start : start + count]
            kept[:, members[lanes]] = by_member[:, lanes, :count]


def _trimmed(outputs: Floats[MEMBERS, OUTPUTS, ROWS], counts: Ints[MEMBERS]) -> Vectors:
    """Return each member's outputs for only its first `counts` rows."""
    if (counts == outputs.shape[2]).all():
        return Vectors.of_rows(outputs.reshape(len(outputs), -1))
    is_real = np.arange(outputs.shape[2]) < counts[:, None, None]
    values = outputs[np.broadcast_to(is_real, outputs.shape)]
    return Vectors.packed(values, counts * outputs.shape[1])


def _plan_round(
    spec: ProgramSpec, recipes: Recipes, progress: Records[MEMBERS], steps: int, most_epochs: int
) -> list[Lengths]:
    """Return the lengths of the calls that take these running members about `steps` further."""
    batches = int(recipes["batches"].max())
    chunks = max(1, -(-int(recipes["val_rows"].max()) // val_chunk(spec))) * spec.validates
    if batches > steps:  # An epoch takes several rounds, and only the last one validates.
        left = int((recipes["batches"] - progress["batch"]).max())
        return [Lengths(1, steps, 0) if left > steps else Lengths(1, left, chunks)]
    epochs = min(steps // batches, most_epochs)
    starts = range(0, epochs, EPOCHS_PER_CALL)
    return [Lengths(min(EPOCHS_PER_CALL, epochs - start), batches, chunks) for start in starts]
