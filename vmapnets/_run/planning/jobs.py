"""Defines a job, the members that one worker trains together, and cuts groups into jobs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vmapnets._engines.contract import Cost, Group
from vmapnets._engines.device import Device
from vmapnets._util.arrays import MEMBERS, Floats, Ints, Mask

JOB_SECONDS = 0.002  # of Python overhead for each job, which threads cannot run in parallel
_JOB_BYTES = 2**26  # the most for a CPU thread's job. It bounds the copy that a hand-in makes

_Places = Ints[MEMBERS] | Mask[MEMBERS] | slice
_Steps = Ints[MEMBERS] | Floats[MEMBERS]  # A partly finished job has fractions of steps left.


class Offer(NamedTuple):
    """How a job's members would train on one device, with the totals of their cost."""

    group: Group
    cost: Cost
    seconds: float
    bytes: float
    largest: float  # the bytes that the largest member needs

    @classmethod
    def of(cls, group: Group, cost: Cost, places: _Places, share: float = 1) -> "Offer":
        """Return the offer for the members at `places` of `cost`, with `share` of their steps."""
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
    steps: _Steps  # how many each member has left
    offers: dict[Device, Offer]  # one for each device that the job may go to

    def offer(self, device: Device) -> Offer | None:
        """Return the device's offer, or None if it has none or if some member does not fit."""
        offer = self.offers.get(device)
        return offer if offer and offer.largest <= device.memory else None

    def part(self, places: _Places, steps: _Steps | None = None) -> "Job":
        """Return a job of the members at `places`, with `steps` left if that is given."""
        steps = self.steps[places] if steps is None else steps
        share = steps.sum() / self.steps[places].sum()
        offers = {d: Offer.of(o.group, o.cost, places, share) for d, o in self.offers.items()}
        return Job(self.members[places], steps, offers)

    def fitted(self, device: Device, memory: float) -> list["Job"]:
        """Cut the job into parts that take at most `memory` bytes, or have a single member."""
        offer = self.offers[device]
        if offer.bytes <= memory or len(self.members) == 1:
            return [self]
        return [self.part(piece) for piece in cut(offer.cost, 1, memory, math.inf)]


def shortest_job(total: float, threads: int) -> float:
    """Return a job's least seconds. Shorter jobs wait for Python; longer ones idle threads."""
    ample = JOB_SECONDS * max(20, 4 * threads)
    return min(ample, max(total / threads, (total * JOB_SECONDS) ** 0.5, 2 * JOB_SECONDS))


def thread_room(device: Device) -> float:
    return min(_JOB_BYTES, device.memory)


def cut(cost: Cost, grain: int, memory: float, seconds: float, threads: int = 0) -> list[slice]:
    """Cut members into pieces of about `seconds` and at most `memory` bytes.

    A piece is a multiple of `grain` members where that fits. Given `threads`, the pieces come in
    waves of one for each thread, and shrink down to `seconds`, so that the threads end together.
    """
    times, sizes = (np.concatenate([[0], np.cumsum(c)]) for c in (cost.seconds, cost.bytes))
    free = memory - np.maximum.accumulate(_scratch(cost)[::-1])[::-1]
    pieces: list[slice] = []
    start, wanted = 0, seconds
    while start < len(cost.seconds):
        if threads and len(pieces) % threads == 0:
            wanted = _next_wave_seconds((times[-1] - times[start]) / threads, seconds, threads)
        count = max(1, int(np.searchsorted(times, times[start] + 0.999 * wanted)) - start)
        end = sizes[start] + max(0, free[start])
        fitting = int(np.searchsorted(sizes, end, "right")) - start - 1
        count = -(-count // grain) * grain
        if count > fitting and start + fitting < len(cost.seconds):
            count = max(1, fitting // grain * grain or fitting)
        pieces.append(slice(start, start := start + count))
    return pieces


def _scratch(cost: Cost) -> Floats[MEMBERS]:
    return cost.scratch + np.zeros(len(cost.bytes))


def _next_wave_seconds(left_each: float, shortest: float, threads: int) -> float:
    if threads == 1:
        return left_each
    if left_each > 1.5 * shortest:
        return max(left_each / 2, shortest)
    return max(left_each, shortest / 2)
