"""Cuts groups into jobs, the members that one worker trains together, and queues the jobs.

Devices take jobs from the front of the queue and CPU threads from the back, until they meet. There
is one rule: a worker takes a job, and keeps it, unless the others would finish all the work without
it sooner than it finishes that job. Estimates are corrected by the pace that each device has shown.
The queue starts no thread and reads no clock. Its caller tells it the time.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from heapq import heappush, heapreplace
from typing import NamedTuple

import numpy as np

from vmapnets._engines.contract import CPU, Cost, Device, Group
from vmapnets._run.planning.hardware import Worker
from vmapnets._util.arrays import MEMBERS, Floats, Ints, Mask

JOB_SECONDS = 0.002  # of Python overhead for each job, which threads cannot run in parallel
_JOB_BYTES = 2**26  # the most for a CPU thread's job. It bounds the copy that a hand-in makes
_PRIOR_SECONDS = 0.02  # the weight of the first estimate of a pace
_TIMING_DECAY = 0.8  # the factor by which each new timing discounts the earlier ones
# Handing back costs a copy of the state, so it must save a tenth of at least half a second.
_WORTH_HANDING_BACK, _SHORTEST_HAND_BACK = 0.9, 0.5

_Indices = Ints[MEMBERS] | Mask[MEMBERS] | slice
_Steps = Ints[MEMBERS] | Floats[MEMBERS]  # A partly finished job has fractions of steps left.


class Offer(NamedTuple):
    """How a job's members would train on one device, with the totals of their cost."""

    group: Group
    cost: Cost
    seconds: float
    bytes: float
    largest: float  # the bytes that the largest member needs

    @classmethod
    def of(cls, group: Group, cost: Cost, indices: _Indices, share: float = 1) -> "Offer":
        """Return the offer for the members at `indices` of `cost`, with `share` of their steps."""
        seconds, sizes = cost.seconds[indices] * share, cost.bytes[indices]
        scratch = _scratch(cost)[indices]
        alone = None if cost.alone is None else cost.alone[indices] * share
        part = Cost(cost.compile, cost.fixed * share, seconds, sizes, scratch, alone, cost.spreads)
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

    def part(self, indices: _Indices, steps: _Steps | None = None) -> "Job":
        """Return a job of the members at `indices`, with `steps` left if that is given."""
        steps = self.steps[indices] if steps is None else steps
        share = steps.sum() / self.steps[indices].sum()
        offers = {d: Offer.of(o.group, o.cost, indices, share) for d, o in self.offers.items()}
        return Job(self.members[indices], steps, offers)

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


def thread_memory(device: Device) -> float:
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
        return math.inf
    if left_each > 1.5 * shortest:
        return max(left_each / 2, shortest)
    return max(left_each, shortest / 2)


@dataclass
class _Holding:
    jobs: list[Job]
    seconds: float  # as estimated before any correction
    free_at: float
    done: float = 0.0


class Queue:
    def __init__(self, jobs: list[Job], workers: list[Worker]) -> None:
        self.jobs, self.workers = list(jobs), list(workers)
        self.held: dict[Worker, _Holding] = {}
        self.absent: set[Worker] = set()  # workers that are still starting, and are not counted on
        self._is_shared = not all(worker.is_thread for worker in workers)
        # The seconds taken and the seconds estimated, by device, so that CPU threads pool theirs.
        self._timings: dict[Device, tuple[float, float]] = {}
        self._opened: set[tuple[Device, Group]] = set()

    @property
    def is_done(self) -> bool:
        return not self.jobs and not self.held

    @property
    def is_stuck(self) -> bool:
        """Whether there is a job that no worker can take."""
        return any(not any(job.offer(w.device) for w in self.workers) for job in self.jobs)

    def take(self, worker: Worker, now: float) -> list[Job]:
        """Return the jobs that `worker` should train next as one, or none if others are sooner."""
        device, run = worker.device, list(self._joinable_jobs(worker))

        def is_late(index: int) -> bool:
            before = set(run[:index])
            rest = [job for job in self.jobs if job not in before]
            return self._others_sooner(worker, rest, now, self._end(device, run[: index + 1], now))

        count = len(run)
        if self._is_shared:
            # A device that the user named gets a first job however slow it looks.
            owed = int(worker.named and device not in self._timings)
            count = bisect_left(range(count), True, min(owed, count), key=is_late)
        if taken := run[:count]:
            gone = set(taken)
            self.jobs = [job for job in self.jobs if job not in gone]
            free_at = self._end(device, taken, now)
            self.held[worker] = _Holding(taken, _seconds(taken, device), free_at)
            self._opened.add((device, taken[0].offers[device].group))
        return taken

    def upcoming(self, worker: Worker) -> list[Job]:
        """Return the jobs of the next group that the worker's device would have to open."""
        offered = [job for job in self.jobs if job.offer(worker.device)]
        groups = (job.offers[worker.device].group for job in offered)
        group = next((g for g in groups if (worker.device, g) not in self._opened), None)
        return [job for job in offered if job.offers[worker.device].group == group]

    def report(self, worker: Worker, done: float, seconds: float, now: float) -> bool:
        """Record that reaching the fraction `done` took `seconds`. Return whether to hand back."""
        if not self._is_shared:
            return False
        holding = self.held[worker]
        taken, estimated = self._timings.get(worker.device, (_PRIOR_SECONDS, _PRIOR_SECONDS))
        taken = _TIMING_DECAY * taken + seconds
        estimated = _TIMING_DECAY * estimated + (done - holding.done) * holding.seconds
        self._timings[worker.device] = taken, estimated
        remaining = self._pace(worker.device) * holding.seconds * (1 - done)
        holding.done, holding.free_at = done, now + remaining
        if remaining < _SHORTEST_HAND_BACK:
            return False
        last = holding.jobs[-1]
        jobs = self._jobs_with(worker, [last.part(slice(None), last.steps * (1 - done))])
        return self._others_sooner(worker, jobs, now, now + _WORTH_HANDING_BACK * remaining)

    def release(self, worker: Worker, rest: list[Job]) -> None:
        """Mark `worker` as free, and put `rest` back at that worker's end of the queue."""
        del self.held[worker]
        self.jobs = self._jobs_with(worker, rest)

    def forecast(self) -> list[tuple[Worker, list[Job]]]:
        """Empty the queue as if every estimate held, and return who takes which jobs, in order."""
        now, takings = 0.0, []
        while not self.is_done:
            for worker in self.workers:
                if worker not in self.held and (taken := self.take(worker, now)):
                    takings.append((worker, taken))
            first = min(self.held, key=lambda worker: self.held[worker].free_at)
            now = self.held[first].free_at
            self.release(first, [])
        return takings

    def _jobs_with(self, worker: Worker, rest: list[Job]) -> list[Job]:
        return self.jobs + rest if worker.is_thread else rest + self.jobs

    def _joinable_jobs(self, worker: Worker) -> Iterator[Job]:
        """Yield the jobs at this worker's end that it can train as one. Only a GPU gets several."""
        device = worker.device
        if (at := _next_for(device, self.jobs)) is None:
            return
        self.jobs[at : at + 1] = self.jobs[at].fitted(device, worker.memory)
        yield self.jobs[at]
        first = self.jobs[at].offers[device]
        free = worker.memory - first.bytes
        for job in self.jobs[at + 1 :] if device.is_gpu else []:
            offer = job.offer(device)
            if not offer or offer.group != first.group or (free := free - offer.bytes) < 0:
                return
            yield job

    def _end(self, device: Device, jobs: list[Job], start: float) -> float:
        """Estimate when the device would finish these jobs, if it begins them at `start`."""
        return start + self._compile(jobs[0], device) + self._pace(device) * _seconds(jobs, device)

    def _others_sooner(self, worker: Worker, jobs: list[Job], now: float, limit: float) -> bool:
        """Return whether the other workers, each from its end, would end `jobs` before `limit`."""
        free: dict[Device, list[float]] = {}  # for each device, a heap of its workers' free times
        for other in (w for w in self.workers if w is not worker and w not in self.absent):
            start = max(now, self.held[other].free_at) if other in self.held else now
            heappush(free.setdefault(other.device, []), start)
        left, begun = list(jobs), set()
        while left:
            bids = []
            for device in list(free):
                if (at := _next_for(device, left)) is None:
                    del free[device]
                    continue
                offer, start = left[at].offers[device], free[device][0]
                if (device, offer.group) in begun:
                    end = start + self._pace(device) * offer.seconds
                else:
                    end = self._end(device, [left[at]], start)
                bids.append((end, at, device))
            end, at, device = min(bids, key=lambda bid: bid[0], default=(math.inf, 0, CPU))
            if end >= limit:
                return False
            begun.add((device, left.pop(at).offers[device].group))
            heapreplace(free[device], end)
        return True

    def _compile(self, job: Job, device: Device) -> float:
        offer = job.offers[device]
        return 0.0 if (device, offer.group) in self._opened else offer.cost.compile

    def _pace(self, device: Device) -> float:
        """Return the real seconds that the device takes for each estimated second."""
        taken, estimated = self._timings.get(device, (1.0, 1.0))
        return taken / estimated


def _next_for(device: Device, jobs: list[Job]) -> int | None:
    """Return the index of the job nearest to the device's end of the queue that it can take."""
    order = range(len(jobs))[:: -1 if device == CPU else 1]
    return next((at for at in order if jobs[at].offer(device)), None)


def _seconds(jobs: list[Job], device: Device) -> float:
    """Estimate the time to train jobs of one group together, without the compile."""
    offers = [job.offers[device] for job in jobs]
    return max(offer.cost.fixed for offer in offers) + sum(offer.seconds for offer in offers)
