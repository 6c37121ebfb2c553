"""The stacked engine: cuts a job into tiles of one size, and keeps them on a device."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._data.splits import VALIDATION
from vmapnets._engines.contract import Signals, Trainer
from vmapnets._engines.stacked import compiled, padding, program, rows
from vmapnets._engines.stacked.constants import constants, judging, words
from vmapnets._engines.stacked.devices import is_cpu
from vmapnets._engines.stacked.form import Form, bucket
from vmapnets._engines.stacked.loops import plan_round
from vmapnets._engines.stacked.program import Constants, Lengths, Stack
from vmapnets._members.recipes import Recipes
from vmapnets._members.state import NO_DATA, PROGRESS, State, lengths
from vmapnets._settings.table import groups

# Values of a layer, and rows, in one call of the predicting program: on a GPU, and on the CPU.
_PREDICTED = ((2**26, 1024), (2**17, 256))
_ROUNDS_PER_COMPILE = 50


@dataclass
class _Tile:
    members: np.ndarray  # the rest of the tile repeats the last of these, switched off
    fixed: Constants
    stack: Stack
    is_pulled: bool = False


class StackedTrainer(Trainer):
    """`tile` members are mapped at once, and a round is about `round_steps` steps of a tile."""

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
        self.on_cpu = is_cpu(device)
        self.fixed, self.reading = constants(recipes, data, form)
        self.host: Any = None  # a Stack, up to date for the members that are in no tile
        self.tiles: list[_Tile] = []
        is_fresh = not lengths(state.weights).any() and self.active.all() and len(state) <= tile
        with compiled.running_on(device):
            self.device_data = rows.upload(data, device)
            if self.on_cpu or not is_fresh:
                self.host = self._host_stack()
            self._retile()

    def advance(self) -> None:
        with compiled.running_on(self.device):
            if self._worth_retiling():
                self._pull()
                self._retile()
            steps, active = 0, self.active
            for _ in range(len(self.tiles)):
                # Tiles take turns, so that the members left in each can be packed together.
                self.tiles.append(tile := self.tiles.pop(0))
                steps += self._train(tile) if active[tile.members].any() else 0
                if 2 * steps > self.round_steps or self.signals.stop[0]:
                    break
            if not self.on_cpu and not self.active.any():  # the state travels while it is scored
                jax.copy_to_host_async([tile.stack for tile in self.tiles])

    def vectors(self, final: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        host = self._pull()
        parts = host.weights, host.weights[:, :0] if host.best is None else host.best, host.moments
        weights, best, moments = (
            padding.unpadded(self.form, self.recipes, p, not final) for p in parts
        )
        return weights, best, moments

    def outputs(self, members: np.ndarray, part: int, first: int, count: int) -> np.ndarray:
        fixed = self.fixed._replace(recipe=judging(self.fixed, self.recipes, self.data, part))
        data = self.device_data if part == VALIDATION else self.device_data._replace(separate=None)
        widths, (values, most) = self.form.architecture.widths, _PREDICTED[self.on_cpu]
        chunk = min(bucket(max(16, values // (self.size * max(widths))), 1), most)
        results = np.empty((len(members), widths[-1], count), np.float32)
        with compiled.running_on(self.device):
            for at in range(0, len(members), self.size):
                some = members[at : at + self.size]
                if self._is_one_tile():
                    stack, tiled, places = self.tiles[0].stack, self.tiles[0].members, some
                    stack = stack._replace(moments=None)
                else:
                    stack = self._pull()._replace(moments=None, progress=words(self.progress))
                    stack, tiled, places = self._upload(stack, some), some, np.arange(len(some))
                args = stack, self._upload(fixed, tiled), data
                for done in range(0, count, chunk):
                    block = self._run(
                        program.predict, (self.reading, chunk), (*args, np.uint32(first + done))
                    )
                    results[at : at + len(some), :, done : done + chunk] = np.asarray(block)[
                        places, :, : count - done
                    ]
        return results

    def _run(self, function: Any, static: tuple[Any, ...], args: tuple[Any, ...]) -> Any:
        return compiled.run(function, (self.form, *static), args, self.device, self.signals)

    def _train(self, tile: _Tile) -> int:
        """Returns the steps taken. The host queues the calls, and waits only for the last."""
        members, table, histories = tile.members, self.recipes.table, []
        running = members[self.active[members]]
        before = self.progress["epoch"][members].astype(np.int64)
        everyone = None if self.on_cpu else table
        loops, calls = plan_round(
            self.form, table[running], self.progress[running], self.round_steps, everyone
        )
        static, traced = ((), (Lengths(*map(np.int32, loops)),)) if self.on_cpu else ((loops,), ())
        tile.is_pulled = False
        for _ in range(calls):
            args = *traced, tile.stack, tile.fixed, self.device_data
            tile.stack, history = self._run(program.train, (self.reading, *static), args)
            histories.append(history)
        progress, histories = jax.device_get((tile.stack.progress, histories))
        self.progress[members] = np.ascontiguousarray(progress).view(PROGRESS)[: len(members), 0]
        losses = np.concatenate([history[: loops.epochs] for history in histories]).transpose(
            1, 2, 0
        )
        closed = self.progress["epoch"][members] - before
        origin = before - self.start.progress["epoch"][members]
        for group in groups(closed, origin):
            count, start = closed[group[0]], origin[group[0]]
            self.losses[:, members[group], start : start + count] = losses[:, group, :count]
        return calls * loops.epochs * loops.steps

    def _worth_retiling(self) -> bool:
        """Whether the members still running fit in fewer tiles, or in a far smaller one."""
        active = self.active
        if -(-active.sum() // self.size) < sum(bool(active[t.members].any()) for t in self.tiles):
            return True
        rounds_left = self.recipes.steps_left(self.progress)[active].max() / self.round_steps
        if 4 * active.sum() <= self.size and rounds_left > _ROUNDS_PER_COMPILE:
            self.size = bucket(int(active.sum()), 1)
            return True
        return False

    def _retile(self) -> None:
        members, self.tiles = np.flatnonzero(self.active), []
        if len(members) > self.size:  # a tile's epoch is as long as its longest member's
            members = members[np.argsort(self.recipes["batches"][members], kind="stable")]
        for at in range(0, len(members), self.size):
            some = members[at : at + self.size]
            progress = self.progress[self._filled(some)]
            progress["status"][len(some) :] = NO_DATA
            fixed = self._upload(self.fixed, some)
            on_device = jax.device_put(words(progress), self.device)
            if self.host is None:
                stack = self._run(program.first_stack, (), (on_device, fixed))
            else:
                stack = self._upload(self.host, some)._replace(progress=on_device)
            self.tiles.append(_Tile(some, fixed, stack))

    def _is_one_tile(self) -> bool:
        return bool(self.tiles) and len(self.tiles[0].members) == len(self.progress)

    def _filled(self, members: np.ndarray) -> np.ndarray:
        return members[np.minimum(np.arange(self.size), len(members) - 1)]

    def _upload(self, tree: Any, members: np.ndarray) -> Any:
        filled = self._filled(members)
        return jax.device_put(jax.tree.map(lambda column: column[filled], tree), self.device)

    def _pull(self) -> Stack:
        """Bring the host's copy up to date."""
        for tile in (tile for tile in self.tiles if not tile.is_pulled):
            with compiled.running_on(self.device):
                fetched = jax.device_get(tile.stack._replace(progress=None))
            fetched = jax.tree.map(lambda column, tile=tile: column[: len(tile.members)], fetched)
            if self._is_one_tile():
                self.host = fetched
            else:
                self.host = jax.tree.map(
                    lambda column: np.require(column, requirements="W"), self.host
                )
                for whole, part in zip(*map(jax.tree.leaves, (self.host, fetched)), strict=True):
                    whole[tile.members] = part
            tile.is_pulled = True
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
