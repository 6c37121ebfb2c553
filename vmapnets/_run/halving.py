"""Successive halving: where members pause, and who is stopped there."""

import math

import numpy as np

from vmapnets._members.ranking import badness, group_means, places
from vmapnets._members.record import Record
from vmapnets._members.state import DIVERGED, PRUNED, RUNNING
from vmapnets._settings.options import Halving
from vmapnets._settings.table import combinations


def rungs(rule: Halving | None, last_epoch: int) -> list[int]:
    """The epochs at which members wait to be judged."""
    if rule is None:
        return []
    epochs, epoch = [], rule.min_epochs
    while epoch < last_epoch:
        epochs.append(epoch)
        epoch = max(epoch + 1, round(epoch * rule.factor))
    return epochs


def prune(record: Record, rule: Halving, rung: int, validates: np.ndarray) -> None:
    """Configurations that have ended by themselves still compete, with their final score."""
    members, status = record.roster.members, record.state.status
    contest = combinations(record.roster.problem, members["fold"])[1]
    first, entry = combinations(contest, members["config"])
    is_out = np.bincount(entry, (status == PRUNED) | (status == DIVERGED)) > 0
    place = places(contest[first], is_out, group_means(entry, badness(record, "val")))
    survivors = np.ceil(np.bincount(contest[first]) / math.pow(rule.factor, rung + 1))
    status[(place[entry] >= survivors[contest]) & (status == RUNNING) & validates] = PRUNED
    record.state.shed(record.terms.keep)
