"""What makes members wait at certain epochs, and decides there who goes on."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from vmapnets._rules.stopping import DIVERGED, PRUNED, RUNNING
from vmapnets._scoring.ranking import ranking_scores
from vmapnets._settings.options import Halving, Keep
from vmapnets._state.record import Record
from vmapnets._util.arrays import MEMBERS, Mask
from vmapnets._util.grouping import combinations, group_means, places


@dataclass
class PausesPassed:
    """The pauses that have been decided. A checkpoint keeps this, so that none is decided twice."""

    rung: int = 0  # how many of Halving's
    watched: int = 0  # the epoch of the callback's last


class Controller(Protocol):
    waiting: Mask[MEMBERS] | np.bool_  # the members that its pauses are for

    def next_pause(self) -> int | None:
        """The epoch of its next decision, if there is one left."""

    def decide(self) -> Mask[MEMBERS]:
        """At that epoch: the members to stop, if they are still running."""

    def move_on(self) -> None:
        """The decision has taken effect."""


# MERGED: Successive halving: where members pause, and who is stopped there.


def rungs(rule: Halving, last_epoch: int) -> Iterator[int]:
    """The epochs at which members wait to be judged."""
    epoch = rule.min_epochs
    while epoch < last_epoch:
        yield epoch
        epoch = max(epoch + 1, round(min(epoch * rule.factor, last_epoch)))


class Pruner:
    """A Controller. Only members that have validation rows can be judged."""

    def __init__(
        self, record: Record, rule: Halving, passed: PausesPassed, validates: Mask[MEMBERS]
    ) -> None:
        self.record, self.rule, self.passed = record, rule, passed
        self.waiting: Mask[MEMBERS] | np.bool_ = validates
        self.warning = ""  # the first, if the metric had to be passed over
        self._rungs = itertools.islice(rungs(rule, int(record.epochs.max())), passed.rung, None)
        self._epoch = next(self._rungs, None)

    def next_pause(self) -> int | None:
        return self._epoch if (self.record.state.status == RUNNING).any() else None

    def decide(self) -> Mask[MEMBERS]:
        """Configurations that have ended by themselves still compete, with their final score."""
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
        has_scores = np.bincount(contest, np.isfinite(found.first)) > 0  # or there is no telling
        return (place[entry] >= survivors[contest]) & has_scores[contest] & self.waiting

    def move_on(self) -> None:
        self.passed.rung += 1
        self._epoch = next(self._rungs, None)


# MERGED: The pauses at which a user's callback sees the members.


class Callback(NamedTuple):
    look: Callable[[Record], Mask[MEMBERS]]  # returns the members to stop
    every: int


class CallbackPauses:
    """A Controller."""

    waiting: Mask[MEMBERS] | np.bool_ = np.True_

    def __init__(self, record: Record, watch: Callback, passed: PausesPassed, keep: Keep) -> None:
        """`keep` is what members that have ended still have."""
        self.record, self.watch, self.passed, self.keep = record, watch, passed, keep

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
        options = record.options._replace(keep=self.keep)
        # A copy, since the callback may hold on to it while training goes on.
        return self.watch.look(replace(record, state=record.state.copy(), options=options))

    def move_on(self) -> None:
        self.passed.watched = self._epoch
