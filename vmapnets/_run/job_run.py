"""Trains one job round by round and scores its members, in this process or in a worker's."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._engines.contract import Device, Group, JobSpec, Signals
from vmapnets._model.vectors import filled
from vmapnets._rules.stopping import DIVERGED, FINISHED, RUNNING
from vmapnets._scoring.jobs import JobScorer, ScoringOptions
from vmapnets._state.recipes import Recipes
from vmapnets._state.state import State, copied
from vmapnets._util.arrays import MEMBERS, Ints

# Progress, Ctrl-C and checkpoints wait for the end of a round.
ROUND_SECONDS = 0.2
_QUICK_SCORING = 1e10  # the most weights times rows that are still scored after Ctrl-C
# A job's loss history holds _HISTORY_VALUES epochs over all its members. Each member always gets
# _FEWEST_EPOCHS, and up to _SURE_EPOCHS if no member can stop early.
_HISTORY_VALUES, _FEWEST_EPOCHS, _SURE_EPOCHS = 2**22, 32, 4096


class JobRun:
    """A job under way. Training can continue from any state that `settle` returns."""

    def __init__(
        self,
        group: Group,
        recipes: Recipes,
        state: State,
        data: Dataset,
        device: Device,
        scoring: ScoringOptions,
        signals: Signals,
        threads: int = 1,
        may_stay_open: bool = False,
    ) -> None:
        """If the run `may_stay_open`, the caller must set its first pause with `pause_at`."""
        has_ended = (state.status == RUNNING) & (state.progress["epoch"] >= recipes["last_epoch"])
        state.status[has_ended] = FINISHED
        state.engine.fill(group.engine)
        state.device.fill(device.name)
        until = "last_epoch" if may_stay_open else "pause_epoch"
        self._may_stay_open = may_stay_open
        self._furthest = _within_history(recipes, until, state.progress["epoch"], device.memory)
        recipes = replace(recipes, table=copied(recipes.table))
        recipes["pause_epoch"][:] = self._furthest
        self.scorer, self.keep = JobScorer(recipes, data, scoring), scoring.keep
        options = ROUND_SECONDS, self.scorer.rows, scoring.keep, threads
        job_spec = JobSpec(group.engine, recipes, state, data, device, signals, *options)
        with job_spec.blaming():
            self.trainer = group.open(job_spec)
        self.is_scored, self._wants_scores = np.zeros(len(state), bool), True
        self._scores = np.full_like(state.scores, np.nan)
        self._fault, self._has_overflowed = filled(len(state), ""), np.zeros(len(state), bool)
        self._held_out = state.held_out.take(np.arange(len(state)))

    @property
    def can_go_on(self) -> bool:
        """Whether members wait at a pause, from which this same run could train them further."""
        progress = self.trainer.progress
        is_running = progress["status"] == RUNNING
        if not (self._may_stay_open and is_running.any()) or self.trainer.active.any():
            return False
        return bool((progress["epoch"] < self._furthest)[is_running].all())

    def pause_at(self, epochs: Ints[MEMBERS], wants_scores: bool) -> None:
        """Set the next pause. Unless it `wants_scores`, members that only wait there get none."""
        trainer, self._wants_scores = self.trainer, wants_scores
        with trainer.job_spec.blaming():
            trainer.pause_at(np.minimum(epochs, self._furthest))
        some_end = (epochs >= trainer.recipes["last_epoch"]).any()
        trainer.judged_on = trainer.job_spec.judged_on if wants_scores or some_end else []
        if (outdated := trainer.active & self.is_scored).any():
            self.is_scored[outdated], self._scores[outdated] = False, np.nan

    def run(self, go_on: Callable[[], bool]) -> State:
        """Train in rounds, until every member has ended or paused, or `go_on` returns False."""
        trainer = self.trainer
        while trainer.active.any() and not trainer.signals.stop[0]:
            with trainer.job_spec.blaming():
                trainer.advance()
                self.scorer.prepare()  # This overlaps with the device's work.
                trainer.wait()
            if not go_on():
                break
        return self.settle(final=not self.can_go_on)

    def settle(self, final: bool) -> State:
        """Score the members that have ended or paused, and return the state of all of them."""
        trainer, progress = self.trainer, self.trainer.progress
        due = ~self.is_scored & ~trainer.active
        if trainer.signals.stop[0]:
            rows = trainer.data.splits.count[trainer.recipes["split"], 1:].sum(axis=1)
            if (rows * trainer.recipes.sizes())[~self.is_scored].sum() < _QUICK_SCORING:
                due |= trainer.active & (progress["updates"] > 0)
        elif not (final or self._wants_scores):
            due &= progress["status"] != RUNNING
        if len(members := np.flatnonzero(due & (progress["status"] != DIVERGED))):
            self._score(members)
        self.is_scored |= due
        with trainer.job_spec.blaming():
            state = trainer.state(final)
        state = replace(state, scores=self._scores, fault=self._fault, held_out=self._held_out)
        state.status[self._has_overflowed] = DIVERGED
        state.shed(self.keep)
        return state

    def _score(self, members: Ints[MEMBERS]) -> None:
        trainer = self.trainer
        self._scores[members], self._fault[members], held_out = self.scorer.score(trainer, members)
        self._held_out.put(members, held_out)
        if not np.isinf(self._scores).any():
            return
        ended = members[trainer.progress["status"][members] != RUNNING]
        overflowing = self.scorer.overflowing(trainer, ended, self._scores[ended])
        self._has_overflowed[overflowing], self._scores[overflowing] = True, np.nan


def _within_history(
    recipes: Recipes, until: str, done: Ints[MEMBERS], memory: float
) -> Ints[MEMBERS]:
    """Return the epochs `until`, or earlier ones where the members' loss history would be full.

    They then pause, and go back to the queue. Planned epochs may never be run, so the history is
    not sized for all of them. It doubles at each such pause, so that these are rare.
    """
    left = recipes[until].astype(np.int64) - done
    sure = 0 if recipes["patience"].any() else min(left.min(), _SURE_EPOCHS)
    share = int(min(_HISTORY_VALUES, memory / 32)) // len(recipes)
    return done + np.minimum(left, max(_FEWEST_EPOCHS, sure, share, done.min()))
