"""What the workers of a run and its main thread share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._rules.stopping import RUNNING
from vmapnets._run.planning.jobs import Job
from vmapnets._run.planning.planner import Planner
from vmapnets._run.scoring import ScoringOptions
from vmapnets._state.recipes import Recipes
from vmapnets._state.state import State
from vmapnets._util.arrays import MEMBERS, Ints, Mask, Records


class RunState:
    """The state of every member as last handed in, and how much each has left to do."""

    def __init__(
        self, planner: Planner, state: State, data: Dataset, scoring: ScoringOptions
    ) -> None:
        self.planner, self.state, self.data, self.scoring = planner, state, data, scoring
        self.recipes: Recipes = planner.recipes
        self.lock = threading.RLock()
        self.stop = np.zeros(1, np.int32)
        self.closed = False  # a worker that outlasts Ctrl-C can no longer change the result
        self.snapshot = 0  # raised when a checkpoint wants to hear from the jobs under way
        self.notices: list[str] = []
        self.seconds_left = np.zeros(len(state))
        self.note(np.arange(len(state)), state.progress)

    def note(self, members: Ints[MEMBERS], progress: Records[MEMBERS]) -> None:
        recipes = Recipes(self.recipes.table.take(members), [], [], [])
        steps = np.maximum(recipes.steps_left(progress, "last_epoch"), 1)
        self.seconds_left[members] = (
            (progress["status"] == RUNNING) * steps * self.planner.step_seconds[members]
        )

    def hand_in(self, members: Ints[MEMBERS], state: State) -> None:
        with self.lock:
            if not self.closed:
                self.state.put(members, state)
                self.note(members, state.progress)

    def check_out(self, members: Ints[MEMBERS]) -> tuple[Recipes, State]:
        with self.lock:
            return self.recipes.take(members), self.state.take(members)

    def is_due(self, members: Ints[MEMBERS]) -> Mask[MEMBERS]:
        """Which of `members` must be trained, or at least scored, before the next pause."""
        epoch, recipes = self.state.progress["epoch"][members], self.recipes
        waits = (epoch >= recipes["pause_epoch"][members]) & (
            epoch < recipes["last_epoch"][members]
        )
        return (self.state.status[members] == RUNNING) & ~waits

    def jobs(self, slots: int) -> list[Job]:
        """Of all that is due before the next pause."""
        due = np.flatnonzero(self.is_due(np.arange(len(self.state))))
        steps = self.recipes.steps_left(self.state.progress)[due]
        return self.planner.jobs(due, steps, slots) if len(due) else []

    @contextmanager
    def notice(self, text: str) -> Iterator[None]:
        self.notices.append(text)
        try:
            yield
        finally:
            self.notices.remove(text)
