"""Pauses members at certain epochs, where successive halving or a callback may stop them.

Each of the two is a *controller*. An epoch at which halving decides is a *rung*.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from vmapnets._rules.stopping import DIVERGED, PRUNED, RUNNING
from vmapnets._scoring.ranking import ranking_scores
from vmapnets._settings.options import Halving, Keep
from vmapnets._state.record import Record
from vmapnets._state.state import State, UnscoredState
from vmapnets._util import interrupts
from vmapnets._util.arrays import MEMBERS, Mask
from vmapnets._util.grouping import combinations, group_means, places


@dataclass
class PausesPassed:
    """The pauses that have been decided. A checkpoint keeps this, so that none is decided twice."""

    rung: int = 0  # the number of rungs passed
    watched: int = 0  # the epoch of the callback's last pause


class Controller(Protocol):
    waiting: Mask[MEMBERS] | np.bool_  # the members that wait at this controller's pauses
    wants_scores: bool  # whether they are to be scored as they arrive there
    stops_many: bool  # whether its decisions leave little of the jobs as they were

    def next_pause(self) -> int | None:
        """Return the epoch of the next decision, or None if there is none left."""

    def decide(self) -> Mask[MEMBERS]:
        """Return the members to stop at that epoch, if they are still running."""

    def move_on(self) -> None:
        """Record that the decision has taken effect."""


def rungs(rule: Halving, last_epoch: int) -> Iterator[int]:
    """Yield the epochs at which members wait to be compared."""
    epoch = rule.min_epochs
    while epoch < last_epoch:
        yield epoch
        epoch = max(epoch + 1, round(min(epoch * rule.factor, last_epoch)))


class Pruner:
    """The Controller for successive halving. It prunes only members that have validation rows."""

    wants_scores = stops_many = True

    def __init__(
        self, record: Record, rule: Halving, passed: PausesPassed, validates: Mask[MEMBERS]
    ) -> None:
        self.record, self.rule, self.passed = record, rule, passed
        self.waiting: Mask[MEMBERS] | np.bool_ = validates
        self.warning = ""  # the first warning about the score that decides
        self._rungs = itertools.islice(rungs(rule, int(record.epochs.max())), passed.rung, None)
        self._epoch = next(self._rungs, None)

    def next_pause(self) -> int | None:
        return self._epoch if (self.record.state.status == RUNNING).any() else None

    def decide(self) -> Mask[MEMBERS]:
        """Return the losers. A configuration that has ended still competes, by its last score."""
        record, members, status = self.record, self.record.roster.members, self.record.state.status
        contest = combinations(record.roster.problem, members["fold"])[1]
        first, entry = combinations(contest, members["config"])
        is_out = np.bincount(entry, (status == PRUNED) | (status == DIVERGED)) > 0
        found = ranking_scores(record, contest, ("val",))
        self.warning = self.warning or found.warning
        means = [group_means(entry, values) for values in (found.first, found.second)]
        place = places(contest[first], is_out, *means)
        with np.errstate(over="ignore"):
            cut = np.float64(self.rule.factor) ** (self.passed.rung + 1)
        survivors = np.maximum(np.ceil(np.bincount(contest[first]) / cut), 1)
        has_scores = np.bincount(contest, np.isfinite(found.first)) > 0  # Without any, none is cut.
        return (place[entry] >= survivors[contest]) & has_scores[contest] & self.waiting

    def move_on(self) -> None:
        self.passed.rung += 1
        self._epoch = next(self._rungs, None)


class Callback(NamedTuple):
    look: Callable[[Record], Mask[MEMBERS]]  # returns the members to stop
    every: int


class CallbackPauses:
    """The Controller for a callback. `keep` says what the members that have ended still hold.

    If it `is_lazy`, members are scored only once the callback reads a score, by calling `score`.
    A callback that has read one is expected to do so at the next pause too.
    """

    waiting: Mask[MEMBERS] | np.bool_ = np.True_
    stops_many = False

    def __init__(
        self,
        record: Record,
        watch: Callback,
        passed: PausesPassed,
        keep: Keep,
        score: Callable[[], None],
        is_lazy: bool,
    ) -> None:
        self.record, self.watch, self.passed, self.keep = record, watch, passed, keep
        self._score, self._is_lazy, self.wants_scores = score, is_lazy, not is_lazy

    @property
    def _epoch(self) -> int:
        return (self.passed.watched // self.watch.every + 1) * self.watch.every

    def next_pause(self) -> int | None:
        state = self.record.state
        reach = np.where(state.status == RUNNING, self.record.epochs[:, 1], state.progress["epoch"])
        return self._epoch if self._epoch <= reach.max() else None

    def decide(self) -> Mask[MEMBERS]:
        record = self.record
        if not (record.state.progress["epoch"] == self._epoch).any():
            return np.zeros(len(record.state), bool)
        self.wants_scores, options = not self._is_lazy, record.options._replace(keep=self.keep)
        # The callback gets a copy, since it may keep that while training continues.
        state = UnscoredState.of(record.state, self._scored)
        copy, reference = replace(record, state=state, options=options), weakref.ref(state)
        stopped = interrupts.interruptible(partial(self.watch.look, copy))
        del state, copy
        # If anything still refers to the copy, it needs its scores before the members move on.
        if (kept := reference()) is not None:
            interrupts.interruptible(kept.fill_in)
        return stopped

    def _scored(self) -> State:
        with interrupts.held():  # Inside a callback, Ctrl-C could otherwise strike anywhere.
            self._score()
        self.wants_scores = True
        return self.record.state

    def move_on(self) -> None:
        self.passed.watched = self._epoch
