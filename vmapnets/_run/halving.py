"""Successive halving: where members pause, and who is stopped there."""

from collections.abc import Iterator

import numpy as np

from vmapnets._arrays import MEMBERS, Mask
from vmapnets._members.ranking import group_means, merit, places
from vmapnets._members.record import Record
from vmapnets._rules.stopping import DIVERGED, PRUNED, RUNNING
from vmapnets._settings.options import Halving
from vmapnets._settings.table import combinations


def rungs(rule: Halving | None, last_epoch: int) -> Iterator[int]:
    """The epochs at which members wait to be judged."""
    epoch = rule.min_epochs if rule else last_epoch
    while rule and epoch < last_epoch:
        yield epoch
        epoch = max(epoch + 1, round(min(epoch * rule.factor, last_epoch)))


def prune(record: Record, rule: Halving, rung: int, validates: Mask[MEMBERS]) -> str:
    """Configurations that have ended by themselves still compete, with their final score.

    Returns a warning, if the metric had to be passed over.
    """
    members, status = record.roster.members, record.state.status
    contest = combinations(record.roster.problem, members["fold"])[1]
    first, entry = combinations(contest, members["config"])
    is_out = np.bincount(entry, (status == PRUNED) | (status == DIVERGED)) > 0
    found = merit(record, contest, ("val",))
    means = [group_means(entry, values) for values in (found.first, found.second)]
    place = places(contest[first], is_out, *means)
    with np.errstate(over="ignore"):
        cut = np.float64(rule.factor) ** (rung + 1)
    survivors = np.maximum(np.ceil(np.bincount(contest[first]) / cut), 1)
    has_scores = np.bincount(contest, np.isfinite(found.first)) > 0  # or there is no telling
    is_behind = (place[entry] >= survivors[contest]) & has_scores[contest]
    status[is_behind & (status == RUNNING) & validates] = PRUNED
    record.state.shed(record.options.keep)
    return found.warning
