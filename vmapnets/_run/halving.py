"""Successive halving: where members pause, and who is stopped there."""

import itertools
from collections.abc import Iterator

import numpy as np

from vmapnets._arrays import MEMBERS, Mask
from vmapnets._members.ranking import group_means, merit, places
from vmapnets._members.record import Record
from vmapnets._rules.stopping import DIVERGED, PRUNED, RUNNING
from vmapnets._run.controller import Passed
from vmapnets._settings.options import Halving
from vmapnets._settings.table import combinations


def rungs(rule: Halving, last_epoch: int) -> Iterator[int]:
    """The epochs at which members wait to be judged."""
    epoch = rule.min_epochs
    while epoch < last_epoch:
        yield epoch
        epoch = max(epoch + 1, round(min(epoch * rule.factor, last_epoch)))


class Pruner:
    """A Controller. Only members that have validation rows can be judged."""

    def __init__(
        self, record: Record, rule: Halving, passed: Passed, validates: Mask[MEMBERS]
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
        found = merit(record, contest, ("val",))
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
