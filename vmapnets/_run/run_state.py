"""Holds the state that a run's workers share with its main thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._data.splits import SAMPLE
from vmapnets._rules.stopping import PRUNED, RUNNING
from vmapnets._run.history import History
from vmapnets._run.open_runs import OpenRun, OpenRuns
from vmapnets._run.planning.planner import Planner
from vmapnets._run.planning.queue import Job
from vmapnets._scoring.jobs import ScoringOptions
from vmapnets._state.recipes import Recipes
from vmapnets._state.state import HISTORIES, State
from vmapnets._util import interrupts
from vmapnets._util.arrays import MEMBERS, Ints, Mask, Records


class RunState:
    """Every member's state as a worker last handed it in, and how much work it has left."""

    def __init__(
        self, planner: Planner, state: State, data: Dataset, scoring: ScoringOptions
    ) -> None:
        self.planner, self.state, self.data, self.scoring = planner, state, data, scoring
        self.recipes: Recipes = planner.recipes
        self.lock = threading.RLock()
        self.stop = np.zeros(1, np.int32)
        self.closed = False  # Once this is set, a worker that outlasts Ctrl-C changes nothing.
        self.snapshot = 0  # A checkpoint increments this to ask running jobs for their states.
        self.notices: list[str] = []
        self.open_runs, self.unscored = OpenRuns(len(state)), np.zeros(len(state), bool)
        self.may_stay_open = False  # whether jobs are likely to go on as they are after this pause
        self.wants_scores = True  # whether the members that wait at this pause must be scored
        last_epoch = self.recipes["last_epoch"]
        self._histories = {name: History(getattr(state, name), last_epoch) for name in HISTORIES}
        self.seconds_left = np.zeros(len(state))
        self.note(np.arange(len(state)), state.progress)

    def note(self, members: Ints[MEMBERS], progress: Records[MEMBERS]) -> None:
        """Update the estimate of the seconds that these members have left."""
        recipes = Recipes(self.recipes.table.take(members), [], [], [])
        steps = np.maximum(recipes.steps_left(progress, "last_epoch"), 1)
        is_running = progress["status"] == RUNNING
        self.seconds_left[members] = is_running * steps * self.planner.step_seconds[members]

    def hand_in(
        self, members: Ints[MEMBERS], state: State, unscored: Mask[MEMBERS] | bool = False
    ) -> None:
        """Take the members' state from a job, whose losses are those since `check_out`."""
        with self.lock:
            if self.closed:
                return
            self.state.put(members, state, but=HISTORIES)
            self.unscored[members] = unscored
            for name, history in self._histories.items():
                history.extend(members, getattr(state, name), state.progress["epoch"])
            if (goes_on := state.status == RUNNING).any():
                self._detach(members[~goes_on])
            self.note(members, state.progress)

    def check_out(self, members: Ints[MEMBERS]) -> tuple[Recipes, State]:
        with self.lock:
            recipes, state = self.recipes.take(members), self.state.take(members)
        state.drop(np.ones(len(members), bool), *HISTORIES)
        return recipes, state

    def prune(self, members: Ints[MEMBERS]) -> None:
        self.open_runs.close(members)
        with self.lock:
            state = self.state.take(members)
            state.status[:] = PRUNED
            state.shed(self.scoring.keep)
            self.state.put(members, state)
            self._detach(members)
            self.note(members, state.progress)

    def close(self, seconds: float) -> None:
        """End the run. If it was cut short, open runs get so long to score their members first."""
        self.stop[0] = 1
        try:
            if runs := [run for run in self.open_runs.close() if self.unscored[run.members].any()]:
                scoring = threading.Thread(target=self._settle, args=(runs,), name="vmapnets")
                scoring.start()
                interrupts.wait_while(scoring.is_alive, seconds)
        finally:
            with self.lock:
                self.closed = True

    def _settle(self, runs: list[OpenRun]) -> None:
        for run in (run for run in runs if not self.closed):
            with suppress(Exception):  # The members then stay as they were handed in.
                self.hand_in(run.members, run.training.settle(final=True))

    def _detach(self, members: Ints[MEMBERS]) -> None:
        self.state.detach(members)
        for history in self._histories.values():
            history.release(members)

    def is_due(self, members: Ints[MEMBERS] | slice) -> Mask[MEMBERS]:
        """Return which of `members` must be trained, or at least scored, before the next pause."""
        epoch, recipes = self.state.progress["epoch"][members], self.recipes
        pause, last = recipes["pause_epoch"][members], recipes["last_epoch"][members]
        waits = (pause <= epoch) & (epoch < last) & ~(self.unscored[members] & self.wants_scores)
        return (self.state.status[members] == RUNNING) & ~waits

    def seconds_to_pause(self) -> float:
        """Estimate the work until the next pause, as if every epoch scored all the other rows."""
        recipes, splits = self.recipes, self.data.splits
        epochs = np.maximum(recipes["pause_epoch"].astype(float) - self.state.progress["epoch"], 1)
        judged = splits.count[:, SAMPLE:].sum(axis=1).take(recipes["split"])
        steps = epochs * (recipes["batches"] + judged / recipes["batch_size"])
        return float((steps * self.planner.step_seconds).sum(where=self.state.status == RUNNING))

    def jobs(self, slots: int) -> list[Job]:
        """Return jobs for all the members that are due before the next pause."""
        jobs, others = self.open_runs.jobs(self.is_due(slice(None)))
        if not len(due := np.flatnonzero(others)):
            return jobs
        steps = self.recipes.steps_left(self.state.progress)[due]
        return jobs + self.planner.jobs(due, steps, slots)

    @contextmanager
    def notice(self, text: str) -> Iterator[None]:
        """Show `text` in the progress bar while the context lasts."""
        self.notices.append(text)
        try:
            yield
        finally:
            self.notices.remove(text)
