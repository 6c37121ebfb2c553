"""A job: members that one worker trains together. And how a group is cut into jobs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vmapnets._engines.contract import Cost, Group
from vmapnets._engines.device import Device
from vmapnets._util.arrays import MEMBERS, Floats, Ints, Mask

JOB_SECONDS = 0.002  # of Python around each job, which threads can only take in turn
_JOB_BYTES = 2**26  # for a thread. A job's members are handed in together, so this bounds a copy

_Places = Ints[MEMBERS] | Mask[MEMBERS] | slice
_Steps = Ints[MEMBERS] | Floats[MEMBERS]  # a share of a job leaves fractions of steps


class Offer(NamedTuple):
    """How a job's members would train on one device, with the totals of their cost."""

    group: Group
    cost: Cost
    seconds: float
    bytes: float
    largest: float  # the bytes of one member

    @classmethod
    def of(cls, group: Group, cost: Cost, places: _Places, share: float = 1) -> "Offer":
        """For the members at these places of `cost`, with a share of their steps left."""
        seconds, sizes = cost.seconds[places] * share, cost.bytes[places]
        scratch = _scratch(cost)[places]
        alone = None if cost.alone is None else cost.alone[places] * share
        part = Cost(cost.compile, cost.fixed * share, seconds, sizes, scratch, alone)
        part = part.with_the_slowest()
        total, largest = sizes.sum() + scratch.max(), (sizes + scratch).max()
        return cls(group, part, float(seconds.sum()), float(total), float(largest))


@dataclass(frozen=True, eq=False)
class Job:
    members: Ints[MEMBERS]
    steps: _Steps  # that each has left
    offers: dict[Device, Offer]  # of the devices that it may go to

    def offer(self, device: Device) -> Offer | None:
        """None if it cannot run there, or not even a member at a time."""
        offer = self.offers.get(device)
        return offer if offer and offer.largest <= device.memory else None

    def part(self, places: _Places, steps: _Steps | None = None) -> "Job":
        """Some of the members, with so many steps left by now."""
        steps = self.steps[places] if steps is None else steps
        share = steps.sum() / self.steps[places].sum()
        offers = {d: Offer.of(o.group, o.cost, places, share) for d, o in self.offers.items()}
        return Job(self.members[places], steps, offers)

    def fitted(self, device: Device, room: float) -> list["Job"]:
        """In parts that each take at most `room` bytes on the device, or are a single member."""
        offer = self.offers[device]
        if offer.bytes <= room or len(self.members) == 1:
            return [self]
        return [self.part(piece) for piece in cut(offer.cost, 1, room, math.inf)]


def shortest_job(total: float, threads: int) -> float:
    """Seconds. Shorter jobs keep threads waiting for Python, longer ones leave them idle."""
    ample = JOB_SECONDS * max(20, 4 * threads)
    return min(ample, max(total / threads, (total * JOB_SECONDS) ** 0.5, 2 * JOB_SECONDS))


def thread_room(device: Device) -> float:
    return min(_JOB_BYTES, device.memory)


def cut(cost: Cost, grain: int, room: float, seconds: float, threads: int = 0) -> list[slice]:
    """Pieces of about `seconds` each, within `room` bytes, and in whole grains where those fit.

    Given `threads`, there are rounds of a piece for each, which shrink down to `seconds`, so that
    the threads end together.
    """
    times, memory = (np.concatenate([[0], np.cumsum(c)]) for c in (cost.seconds, cost.bytes))
    rooms = room - np.maximum.accumulate(_scratch(cost)[::-1])[::-1]
    pieces: list[slice] = []
    start, wanted = 0, seconds
    while start < len(cost.seconds):
        if threads and len(pieces) % threads == 0:
            wanted = _round_share((times[-1] - times[start]) / threads, seconds, threads)
        count = max(1, int(np.searchsorted(times, times[start] + 0.999 * wanted)) - start)
        end = memory[start] + max(0, rooms[start])
        fitting = int(np.searchsorted(memory, end, "right")) - start - 1
        count = -(-count // grain) * grain
        if count > fitting and start + fitting < len(cost.seconds):
            count = max(1, fitting // grain * grain or fitting)
        pieces.append(slice(start, start := start + count))
    return pieces


def _scratch(cost: Cost) -> Floats[MEMBERS]:
    return cost.scratch + np.zeros(len(cost.bytes))


def _round_share(left_each: float, shortest: float, threads: int) -> float:
    if threads == 1:
        return left_each
    if left_each > 1.5 * shortest:
        return max(left_each / 2, shortest)
    return max(left_each, shortest / 2)
