"""What makes members wait at certain epochs, and decides there who goes on."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from vmapnets._arrays import MEMBERS, Mask


@dataclass
class Passed:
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
