"""The loop that trains one job, here or in another process."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._engines.contract import Group
from vmapnets._engines.device import Device
from vmapnets._engines.trainer import Signals, Task
from vmapnets._members.recipes import Recipes
from vmapnets._members.state import DIVERGED, FINISHED, RUNNING, State
from vmapnets._run.scoring import Rules, Scorer

# Progress, Ctrl-C and checkpoints wait for the end of a round.
ROUND_SECONDS = 0.2
_QUICK_SCORING = 1e10  # weights times rows: what may still be scored after Ctrl-C


class Training:
    """A job under way. Whatever `settle` returns is a state that training can go on from."""

    def __init__(
        self,
        group: Group,
        recipes: Recipes,
        state: State,
        data: Dataset,
        device: Device,
        rules: Rules,
        signals: Signals,
    ) -> None:
        has_ended = (state.status == RUNNING) & (state.progress["epoch"] >= recipes["last_epoch"])
        state.status[has_ended] = FINISHED
        state.engine.fill(group.engine)
        state.device.fill(device.name)
        self.scorer, self.keep = Scorer(recipes, data, rules), rules.keep
        self.trainer = group.open(
            Task(recipes, state, data, device, signals, ROUND_SECONDS, self.scorer.rows, rules.keep)
        )
        self._is_scored = np.zeros(len(state), bool)
        self._scores = np.full_like(state.scores, np.nan)
        self._held_out = state.held_out.take(np.arange(len(state)))

    def run(self, go_on: Callable[[], bool]) -> State:
        """Train round after round, until all have ended or paused or `go_on` says no."""
        trainer = self.trainer
        while trainer.active.any() and not trainer.signals.stop[0]:
            trainer.advance()
            self.scorer.prepare()  # while a device works
            trainer.wait()
            if not go_on():
                break
        return self.settle(final=True)

    def settle(self, final: bool) -> State:
        trainer, progress = self.trainer, self.trainer.progress
        due = ~self._is_scored & ~trainer.active
        if trainer.signals.stop[0]:
            rows = trainer.data.splits.count[trainer.recipes["split"], 1:].sum(axis=1)
            if (rows * trainer.recipes.sizes())[~self._is_scored].sum() < _QUICK_SCORING:
                due |= trainer.active & (progress["updates"] > 0)
        if len(members := np.flatnonzero(due & (progress["status"] != DIVERGED))):
            self._scores[members], held_out = self.scorer.score(trainer, members)
            self._held_out.put(members, held_out)
        self._is_scored |= due
        state = replace(trainer.state(final), scores=self._scores, held_out=self._held_out)
        state = state if final else state.copy()
        state.shed(self.keep)
        return state
