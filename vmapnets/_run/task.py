"""A job made ready for one worker, and the loop that trains it, here or in another process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._engines.contract import Signals, Trainer
from vmapnets._engines.stacked.form import Form
from vmapnets._members.recipes import Recipes
from vmapnets._members.state import DIVERGED, FINISHED, RUNNING, State
from vmapnets._plan import costs
from vmapnets._plan.hardware import Worker
from vmapnets._plan.jobs import Job
from vmapnets._plan.planner import Planner
from vmapnets._run.scoring import Rules, score

_QUICK_SCORING = 1e10  # weights times rows: what may still be scored after Ctrl-C


@dataclass(frozen=True)
class Placement:
    """How a task runs: in the stacked engine if there is a form, else in the fused one."""

    name: str
    lanewise: bool = False
    form: Form | None = None
    tile: int = 0
    round_steps: int = 0
    threads: int = 0
    device: Any = None  # None for the CPU

    @classmethod
    def of(cls, jobs: list[Job], worker: Worker, planner: Planner) -> "Placement":
        stack, count = jobs[0].stack, sum(len(job.members) for job in jobs)
        if stack is None or (worker.kind == "thread" and jobs[0].engine == "fused"):
            return cls(worker.name, jobs[0].lanewise)
        kind = "gpu" if worker.kind == "gpu" else "host"
        if kind == "gpu":
            steps = int(max(job.steps for job in jobs))
            form, tile = stack.form, stack.gpu_tile(worker.name, count, steps, worker.memory)
        else:
            form, tile = stack.cpu_form(), planner.cpu_tile(stack)
            tile = max(1, int(min(worker.memory / stack.member_bytes, tile)))
        tile_step = stack.latency(kind) + tile * stack.step(kind)
        steps = max(1, int(costs.ROUND_SECONDS / tile_step))
        return cls(worker.name, False, form, tile, steps, planner.hardware.threads, worker.device)

    def open(self, recipes: Recipes, state: State, data: Dataset, signals: Signals) -> Trainer:
        if self.form is None:
            from vmapnets._engines.fused.trainer import FusedTrainer

            return FusedTrainer(recipes, state, data, signals, self.lanewise)
        from vmapnets._engines.stacked import devices
        from vmapnets._engines.stacked.trainer import StackedTrainer

        device = self.device or devices.cpu(self.threads)
        return StackedTrainer(
            recipes, state, data, signals, self.form, self.tile, self.round_steps, device
        )


class Training:
    """A task under way. Whatever `settle` returns is a state that training can go on from."""

    def __init__(
        self,
        recipes: Recipes,
        state: State,
        rules: Rules,
        placement: Placement,
        data: Dataset,
        signals: Signals,
    ) -> None:
        state.status[
            (state.status == RUNNING) & (state.progress["epoch"] >= recipes["last_epoch"])
        ] = FINISHED
        state.engine[:] = "stacked" if placement.form else "fused"
        state.device[:] = placement.name
        self.trainer, self.rules = placement.open(recipes, state, data, signals), rules
        self._scored = np.zeros(len(state), bool)

    def run(self, go_on: Callable[[], bool]) -> State:
        """Train round after round, until all have ended or paused or `go_on` says no."""
        trainer = self.trainer
        while trainer.active.any() and not trainer.signals.stop[0]:
            trainer.advance()
            if not go_on():
                break
        return self.settle(final=True)

    def settle(self, final: bool) -> State:
        trainer, progress = self.trainer, self.trainer.progress
        due = ~self._scored & ~trainer.active
        if trainer.signals.stop[0]:
            rows = trainer.data.splits.count[trainer.recipes["split"], 1:].sum(axis=1)
            if (rows * trainer.recipes.sizes())[~self._scored].sum() < _QUICK_SCORING:
                due |= trainer.active & (progress["updates"] > 0)
        trainer.start.scores[~self._scored] = np.nan
        score(
            trainer,
            np.flatnonzero(due & (progress["status"] != DIVERGED)),
            self.rules,
            trainer.start,
        )
        self._scored |= due
        state = trainer.state(final)
        state.shed(self.rules.keep)
        return state
