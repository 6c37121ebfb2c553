"""The stacked engine: cuts a job into tiles of one size, and keeps them on a device."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._data.inputs import VALUE
from vmapnets._data.splits import TRAIN, VALIDATION
from vmapnets._engines.contract import Signals, Trainer
from vmapnets._engines.inputs import member_inputs
from vmapnets._engines.stacked import compiled, padding, program, rows
from vmapnets._engines.stacked.form import Form, bucket
from vmapnets._engines.stacked.member import Reading
from vmapnets._engines.stacked.program import PLACED_RECIPE, Constants, Lengths, Stack
from vmapnets._members.recipes import RECIPE, Recipes
from vmapnets._members.state import NO_DATA, PROGRESS, State, lengths
from vmapnets._settings.table import groups

_GPU_CALL_STEPS = (32, 256)  # enough to hide a launch, few enough to stop in time
_PREDICTED_VALUES = {"cpu": 2**17, "gpu": 2**26}


@dataclass
class _Tile:
    members: np.ndarray  # the rest of the tile repeats the last of these, switched off
    fixed: Constants
    stack: Stack
    pulled: Stack | None = None  # the stack that the host last copied


class StackedTrainer(Trainer):
    """`tile` members are mapped at once, and a round is `round_steps` steps of each tile."""

    def __init__(
        self,
        recipes: Recipes,
        state: State,
        data: Dataset,
        signals: Signals,
        form: Form,
        tile: int,
        round_steps: int,
        device: Any,
    ) -> None:
        super().__init__(recipes, state, data, signals)
        self.form, self.size, self.round_steps, self.device = form, tile, round_steps, device
        self.on_cpu = device.platform == "cpu"
        self.fixed, self.reading = _constants(recipes, data, form)
        self.host: Stack | None = None  # up to date for the members that are in no tile
        self.tiles: list[_Tile] = []
        with compiled.running_on(device):
            self.device_data = rows.upload(data, device)
            if self.on_cpu or form.padded or lengths(state.weights).any() or not self.active.all():
                self.host = self._host_stack()
            self._retile()

    def advance(self) -> None:
        with compiled.running_on(self.device):
            if self._worth_retiling():
                self._pull()
                self._retile()
            for tile in self.tiles:
                if self.active[tile.members].any() and not self.signals.stop[0]:
                    self._train(tile)

    def vectors(self, final: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        host = self._pull()
        cut = padding.unpadded
        best = host.weights[:, :0] if host.best is None else host.best
        weights, best, moments = (
            cut(self.form, self.recipes, m, not final) for m in (host.weights, best, host.moments)
        )
        return weights, best, moments

    def outputs(self, members: np.ndarray, part: int, first: int, count: int) -> np.ndarray:
        host, splits, widths = self._pull(), self.data.splits, self.form.architecture.widths
        kept = host.weights
        if host.best is not None:
            kept = np.where(np.isfinite(self.progress["best_loss"])[:, None], host.best, kept)
        words = self.fixed.recipe.copy()
        for name, column in (("val_start", splits.start), ("val_rows", splits.count)):
            words[:, PLACED_RECIPE.names.index(name)] = column[self.recipes["split"], part]
        fixed = self.fixed._replace(recipe=words)
        data = self.device_data if part == VALIDATION else self.device_data._replace(separate=None)
        room = _PREDICTED_VALUES["cpu" if self.on_cpu else "gpu"] // (self.size * max(widths))
        chunk = min(max(bucket(max(1, room), 1), 16), 256 if self.on_cpu else 1024)
        results = np.empty((len(members), widths[-1], count), np.float32)
        with compiled.running_on(self.device):
            for at in range(0, len(members), self.size):
                some = members[at : at + self.size]
                tile = self._upload((kept, fixed), some)
                for done in range(0, count, chunk):
                    args = *tile, data, np.uint32(first + done)
                    block = np.asarray(self._run(program.predict, (self.reading, chunk), args))
                    results[at : at + len(some), :, done : done + chunk] = block[
                        : len(some), :, : count - done
                    ]
        return results

    def _run(self, function: Any, static: tuple[Any, ...], args: tuple[Any, ...]) -> Any:
        return compiled.run(function, (self.form, *static), args, self.device, self.signals)

    def _train(self, tile: _Tile) -> None:
        members, histories = tile.members, []
        before = self.progress["epoch"][members].astype(np.int64)
        loops, calls = self._lengths(members[self.active[members]])
        for _ in range(calls):
            args = tile.stack, tile.fixed, self.device_data
            if self.on_cpu:
                traced = Lengths(*map(np.int32, loops))
                tile.stack, history = self._run(program.train, (self.reading,), (traced, *args))
            else:
                tile.stack, history = self._run(program.train, (self.reading, loops), args)
            histories.append(history)
        words, histories = jax.device_get((tile.stack.progress, histories))
        self.progress[members] = np.ascontiguousarray(words).view(PROGRESS)[: len(members), 0]
        losses = np.concatenate([history[: loops.epochs] for history in histories])
        closed, origin = (
            self.progress["epoch"][members] - before,
            before - self.start.progress["epoch"][members],
        )
        for group in groups(closed, origin):
            count, start = closed[group[0]], origin[group[0]]
            self.losses[:, members[group], start : start + count] = losses[
                :count, :, group
            ].transpose(1, 2, 0)

    def _lengths(self, running: np.ndarray) -> tuple[Lengths, int]:
        """The loops of a call, and how many calls make a round."""
        recipes, progress = self.recipes.table[running], self.progress[running]
        epochs_left = int((recipes["pause_epoch"] - progress["epoch"]).max())
        sized = recipes if self.on_cpu else self.recipes.table  # on a GPU, new lengths compile
        batches = int(sized["batches"].max())
        chunks = max(1, -(-int(sized["val_rows"].max()) // program.val_chunk(self.form)))
        longest = self.round_steps
        if not self.on_cpu:
            batches, chunks = bucket(batches, 8), bucket(chunks, 4)
            longest = min(bucket(longest, 1), _GPU_CALL_STEPS[1])
        if batches > longest:
            steps_left = int((recipes["batches"] - progress["batch"]).max())
            if steps_left > longest:
                calls = max(1, min(self.round_steps, steps_left - 1) // longest)
                return Lengths(1, longest, 0), calls
            return Lengths(
                1, steps_left if self.on_cpu else longest, chunks * self.form.validates
            ), 1
        epochs = max(1, min(epochs_left, self.round_steps // batches))
        if self.form.patient:
            epochs = min(epochs, max(1, int(recipes["patience"].max())))
        each = (
            min(epochs, program.MOST_EPOCHS) if self.on_cpu else -(-_GPU_CALL_STEPS[0] // batches)
        )
        calls = max(1, epochs // each) if self.on_cpu else -(-epochs // each)
        return Lengths(each, batches, chunks * self.form.validates), calls

    def _worth_retiling(self) -> bool:
        """Whether the members still running fit in fewer tiles, or in a far smaller one."""
        active = self.active
        in_use = sum(bool(active[tile.members].any()) for tile in self.tiles)
        if -(-active.sum() // self.size) < in_use:
            return True
        # A new size means a compile, which only a long remainder repays.
        rounds_left = self.recipes.steps_left(self.progress)[active].max() / self.round_steps
        if 4 * active.sum() <= self.size and rounds_left > 50:
            self.size = bucket(int(active.sum()), 1)
            return True
        return False

    def _retile(self) -> None:
        members = np.flatnonzero(self.active)
        members = members[np.argsort(self.recipes["batches"][members], kind="stable")]
        words = self.progress.view(np.uint32).reshape(len(self.progress), -1)
        self.tiles = []
        for at in range(0, len(members), self.size):
            some = members[at : at + self.size]
            progress = words[self._filled(some)]
            progress[len(some) :, 0] = NO_DATA
            fixed, on_device = self._upload(self.fixed, some), jax.device_put(progress, self.device)
            if self.host is None:
                stack = self._run(program.first_stack, (), (on_device, fixed))
            else:
                stack = self._upload(self.host, some)._replace(progress=on_device)
            self.tiles.append(_Tile(some, fixed, stack))

    def _filled(self, members: np.ndarray) -> np.ndarray:
        return members[np.minimum(np.arange(self.size), len(members) - 1)]

    def _upload(self, tree: Any, members: np.ndarray) -> Any:
        filled = self._filled(members)
        return jax.device_put(jax.tree.map(lambda column: column[filled], tree), self.device)

    def _pull(self) -> Stack:
        """Bring the host's copy up to date."""
        for tile in self.tiles:
            if tile.pulled is tile.stack:
                continue
            with compiled.running_on(self.device):
                stack = jax.device_get(tile.stack._replace(progress=None))
            if self.host is None:
                blank = lambda a: np.empty((len(self.progress), a.shape[1]), a.dtype)  # noqa: E731
                self.host = jax.tree.map(blank, stack)
            for whole, part in zip(jax.tree.leaves(self.host), jax.tree.leaves(stack), strict=True):
                whole[tile.members] = part[: len(tile.members)]
            tile.pulled = tile.stack
        assert self.host is not None
        return self.host

    def _host_stack(self) -> Stack:
        form, recipes, state = self.form, self.recipes, self.start
        weights = padding.padded(form, recipes, recipes.weights_or_initial(state.weights), 1)
        best = padding.padded(form, recipes, state.best, 1) if form.patient else None
        if not callable(form.architecture.optimizer):
            return Stack(weights, best, padding.padded(form, recipes, state.moments, 2), None)
        everyone, parts = np.arange(len(state)), []
        for at in range(0, len(state), self.size):
            args = self._upload((weights, self.fixed), everyone[at : at + self.size])
            parts.append(np.asarray(self._run(program.first_moments, (), args)))
        moments = np.concatenate(parts)[: len(state)]
        if (begun := np.flatnonzero(lengths(state.moments))).size:
            moments[begun] = np.stack(state.moments[begun].tolist())
        return Stack(weights, best, moments, None)


def _constants(recipes: Recipes, data: Dataset, form: Form) -> tuple[Constants, Reading]:
    widths, count = form.architecture.widths, form.architecture.targets
    words = np.concatenate(
        [
            recipes.table.view(np.uint32).reshape(-1, RECIPE.itemsize // 4),
            data.splits.start[recipes["split"]][:, [TRAIN, VALIDATION]],
            np.array([a.widths[1:-1] for a in recipes.architectures])[recipes["architecture"]],
        ],
        axis=1,
        dtype=np.uint32,
        casting="unsafe",
    )
    x = member_inputs(recipes, data, widths[0])
    x_reader = rows.reader(x.source, x.x_mean, x.x_factor, x.x_fill, x.level)[x.row]
    columns = recipes["target"][:, None] + np.arange(count)
    at = x.row[:, None], columns
    y_reader = rows.reader(columns, x.y_mean[at], x.y_factor[at], np.nan, VALUE)
    x_direct = (x.direct == widths[0]).all() and widths[0] == data.table.x.shape[1]
    return Constants(words, x_reader, y_reader), Reading(
        bool(x_direct), count == data.table.y.shape[1]
    )
