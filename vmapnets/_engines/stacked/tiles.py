"""Puts a job's members on a device in *tiles*, and repacks the tiles as members end.

A tile is as many members as a program maps at once. It holds each member's vectors as rows that are
padded with zeros to the stack's shape. Its training and evaluation are queued, and not waited for.
"""

from collections.abc import Iterator

import numpy as np
from jax import Array

from vmapnets._engines.contract import JobSpec, Rows, Signals
from vmapnets._engines.stacked import devices
from vmapnets._engines.stacked.compiled import Programs
from vmapnets._engines.stacked.network import first_weights
from vmapnets._engines.stacked.program import Given, Lengths, TileState
from vmapnets._engines.stacked.rows import constants
from vmapnets._engines.stacked.stacks import ProgramSpec
from vmapnets._model.vectors import Vectors
from vmapnets._rules.stopping import NO_DATA
from vmapnets._state.recipes import RECIPE, Recipes
from vmapnets._state.state import words
from vmapnets._util.arrays import MEMBERS, Floats, Ints, Mask, N, Pytree, Records, Values, Words
from vmapnets._util.grouping import bucket, groups

_ROUNDS_PER_COMPILE = 50  # A smaller tile repays its compile if more rounds than this are left.
_PAUSE_WORD = list(RECIPE.names or ()).index("pause_epoch")


class Tile:
    def __init__(
        self, members: Ints[MEMBERS], programs: Programs, fixed: Words[MEMBERS, N], signals: Signals
    ) -> None:
        self.members = members  # The rest of the tile repeats the last member, switched off.
        self.programs, self.signals = programs, signals
        self.fixed = devices.send(fixed, programs.handle)
        self.state = TileState(None, None, None, None)
        # These are the host's copies of the current state: columns by name, evaluations by Rows.
        self.fetched: dict[str | Rows, Pytree] = {}

    def begin(self, progress: Words[MEMBERS, N]) -> None:
        """Draw the initial weights on the device, which saves a GPU the transfer."""
        self.state = self.programs.get("first_state", self.signals)(progress, self.fixed)

    def first_moments(self, weights: Floats[MEMBERS, N]) -> Floats[MEMBERS, N]:
        moments = self.programs.get("first_moments", self.signals)(weights, self.fixed)
        return np.array(devices.fetch(moments))

    def load(self, state: TileState) -> None:
        self.state = devices.send(state, self.programs.handle)

    def train(self, lengths: Lengths) -> Array:
        """Queue a call, and return its losses, whose first axis is at least `lengths.epochs`."""
        self.fetched = {}
        arguments = self.state, self.fixed, self.programs.data, np.array(lengths, np.uint32)
        self.state, histories = self.programs.get("train", self.signals)(*arguments)
        return next(history for history in histories if len(history) >= lengths.epochs)

    def judge(self, rows: Rows, count: int) -> Iterator[tuple[Array, Array | None]]:
        """Yield the sums and any wanted outputs of one chunk after another, up to `count` rows."""
        program = self.programs.get("judge", self.signals, rows.part)
        arguments = self.state._replace(moments=None), self.fixed, self.programs.data.of(rows.part)
        for first in range(0, count, self.programs.judged_rows):
            sums, outputs = program(*arguments, np.array([rows.part, rows.most, first], np.uint32))
            yield sums, outputs if rows.wants_outputs else None

    def step(self, given: Given) -> tuple[Array, Array]:
        """Queue a learner's step, and return its losses and the progress after it."""
        self.fetched, arguments = {}, (self.state, self.fixed, self.programs.data.means, given)
        self.state, losses = self.programs.for_rows("step_on", arguments, self.signals)(*arguments)
        return losses, self.state.progress

    def outputs(self, given: Given) -> Array:
        arguments = self.state.weights, self.fixed, self.programs.data.means, given
        return self.programs.for_rows("outputs_for", arguments, self.signals)(*arguments)

    def column(self, name: str) -> Values[MEMBERS, N]:
        """Return the members' rows of a field of the state, and wait unless they were fetched."""
        if name not in self.fetched:
            self.fetched[name] = devices.fetch(getattr(self.state, name))
        return self.fetched[name][: len(self.members)]


class Tiling:
    def __init__(self, job_spec: JobSpec, spec: ProgramSpec, size: int) -> None:
        self.job_spec, self.spec = job_spec, spec
        # Members that are still running move to a smaller tile once they are few.
        self.programs = self.running_programs = Programs(spec, size, job_spec.data, job_spec.device)
        if job_spec.device.is_gpu:
            self.programs.compile_ahead()
        self.fixed = constants(job_spec.recipes, job_spec.data, spec)
        self.tiles = self._new_tiles(np.arange(len(job_spec.recipes)), self.programs)
        for tile in self.tiles:
            self._load_start(tile)

    def pause_at(self, epochs: Ints[MEMBERS]) -> None:
        self.fixed[:, _PAUSE_WORD] = epochs
        for tile in self.tiles:
            fixed = self.fixed.take(filled_up(tile.members, tile.programs.tile), 0)
            tile.fixed = devices.send(fixed, tile.programs.handle)

    def repack(self, progress: Records[MEMBERS], active: Mask[MEMBERS], rounds_left: float) -> None:
        """Repack if the running members fit fewer tiles, or a smaller one that repays a compile."""
        count, size = int(active.sum()), self.running_programs.tile
        if -(-count // size) < sum(bool(active[tile.members].any()) for tile in self.tiles):
            self._move(progress, active)
        elif 4 * count <= size and rounds_left > _ROUNDS_PER_COMPILE:
            data, device = self.job_spec.data, self.job_spec.device
            self.running_programs = Programs(self.spec, bucket(count, 1), data, device)
            self._move(progress, active)

    def _move(self, progress: Records[MEMBERS], active: Mask[MEMBERS]) -> None:
        """Put running and ended members in separate tiles. Full tiles of ended members stay."""
        size = self.programs.tile
        old = [t for t in self.tiles if active[t.members].any() or len(t.members) < size]
        self.tiles = [tile for tile in self.tiles if tile not in old]
        members = np.concatenate([tile.members for tile in old])
        row = np.zeros(len(active), np.int64)
        row[members] = np.arange(len(members))
        names = ["weights", "moments"] + ["best"] * self.spec.patient
        columns = {name: np.concatenate([tile.column(name) for tile in old]) for name in names}
        del old  # This frees their memory on the device for the new tiles.
        members.sort()
        for tile in (
            *self._new_tiles(members[active[members]], self.running_programs),
            *self._new_tiles(members[~active[members]], self.programs),
        ):
            rows = row[filled_up(tile.members, tile.programs.tile)]
            moved = {"best": None} | {name: column[rows] for name, column in columns.items()}
            tile.load(TileState(**moved, progress=_progress_words(tile, progress)))
            self.tiles.append(tile)

    def _new_tiles(self, members: Ints[MEMBERS], programs: Programs) -> list[Tile]:
        if len(members) > programs.tile:  # A tile's epoch is as long as its longest member's.
            members = members[np.argsort(self.job_spec.recipes["batches"][members], kind="stable")]
        tiles = []
        for at in range(0, len(members), programs.tile):
            some = members[at : at + programs.tile]
            fixed = self.fixed.take(filled_up(some, programs.tile), 0)
            tiles.append(Tile(some, programs, fixed, self.job_spec.signals))
        return tiles

    def _load_start(self, tile: Tile) -> None:
        """Load a tile's start. On a CPU, NumPy draws weights sooner than a program compiles."""
        job_spec, spec = self.job_spec, self.spec
        filled = filled_up(tile.members, tile.programs.tile)
        begun = job_spec.state.weights.lengths[filled] > 0
        progress = _progress_words(tile, job_spec.state.progress)
        if (job_spec.device.is_gpu or not spec.architecture.is_dense) and not begun.any():
            tile.begin(progress)
            return
        recipes, start = job_spec.recipes.take(filled), job_spec.state.take(filled)
        weights = np.zeros((len(filled), spec.architecture.size), np.float32)
        if not begun.all() and not spec.architecture.is_dense:
            tile.begin(progress)
            weights = np.array(devices.fetch(tile.state.weights))
        elif not begun.all():
            widths = recipes.by_architecture(lambda a: a.widths).astype(np.uint32)
            weights = first_weights(spec, recipes["rng_key"], widths, recipes.init_limits(), np)
        _put_padded(weights, spec, recipes, start.weights)
        best = None
        if spec.patient:
            best = _put_padded(np.zeros_like(weights), spec, recipes, start.best)
        if callable(spec.architecture.optimizer):
            moments = tile.first_moments(weights)
        else:
            moments = np.zeros((len(filled), 2 * spec.architecture.size), np.float32)
        _put_padded(moments, spec, recipes, start.moments)
        tile.load(TileState(weights, best, moments, progress))


def filled_up(members: Ints[MEMBERS], size: int) -> Ints[MEMBERS]:
    """Repeat the last member until there are `size` of them."""
    return members[np.minimum(np.arange(size), len(members) - 1)]


def _progress_words(tile: Tile, progress: Records[MEMBERS]) -> Words[MEMBERS, N]:
    filled = progress.take(filled_up(tile.members, tile.programs.tile))
    filled["status"][len(tile.members) :] = NO_DATA
    return words(filled)


def _put_padded(
    rows: Floats[MEMBERS, N], spec: ProgramSpec, recipes: Recipes, vectors: Vectors
) -> Floats[MEMBERS, N]:
    """Write the vectors that are not empty into `rows`, whose padding is zero, and return it."""
    present = np.flatnonzero(vectors.lengths)
    if spec.padded:
        for members, indices in _padded_indices(spec, recipes, present, rows.shape[1]):
            rows[members[:, None], indices] = vectors.take(members).matrix()
    elif len(present):
        rows[present] = vectors.take(present).matrix()
    return rows


def unpadded(spec: ProgramSpec, recipes: Recipes, rows: Floats[MEMBERS, N]) -> Vectors:
    """Return the rows without their padding, as views of `rows` if the stack has none."""
    if not spec.padded:
        return Vectors.of_rows(rows)
    vectors = Vectors.empty(len(rows))
    for members, indices in _padded_indices(spec, recipes, np.arange(len(rows)), rows.shape[1]):
        vectors.put(members, Vectors.of_rows(rows[members[:, None], indices]))
    return vectors


def _padded_indices(
    spec: ProgramSpec, recipes: Recipes, members: Ints[MEMBERS], width: int
) -> Iterator[tuple[Ints[MEMBERS], Ints[N]]]:
    """Yield each architecture's members, and the index of each of its values in a padded row."""
    size = spec.architecture.size
    every = np.arange(size)
    padded = [block.view(every) for block in spec.architecture.blocks]
    copies = np.arange(0, width, size)[:, None]  # A row of moments holds two vectors.
    for group in groups(recipes["architecture"][members]):
        architecture = recipes.architectures[recipes["architecture"][members[group[0]]]]
        pairs = zip(padded, architecture.blocks, strict=True)
        parts = [indices[tuple(map(slice, block.shape))].reshape(-1) for indices, block in pairs]
        yield members[group], (np.concatenate(parts) + copies).reshape(-1)
