"""The pauses at which a user's callback sees the members."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vmapnets._arrays import MEMBERS, Mask
from vmapnets._members.record import Record
from vmapnets._rules.stopping import RUNNING
from vmapnets._run.controller import Passed
from vmapnets._settings.options import Keep


class Watch(NamedTuple):
    look: Callable[[Record], Mask[MEMBERS]]  # returns the members to stop
    every: int


class Watcher:
    """A Controller."""

    waiting: Mask[MEMBERS] | np.bool_ = np.True_

    def __init__(self, record: Record, watch: Watch, passed: Passed, keep: Keep) -> None:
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
