"""The two-ended queue: devices take from the front, CPU threads from the back, until they meet.

It knows neither threads nor a clock, and is told the time.
"""

import heapq
from collections import defaultdict
from dataclasses import dataclass
from itertools import takewhile
from math import inf

from vmapnets._plan.costs import JOB_SECONDS
from vmapnets._plan.hardware import Worker
from vmapnets._plan.jobs import Job, total_seconds

_WORTH_HANDING_BACK = 0.9  # of the time to the finish
_SHORTEST_HAND_BACK = 0.5  # seconds
_PRIOR_SECONDS = 0.02
_SHORTEST_SHARED = 0.5  # seconds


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
        # By name, so that the CPU threads learn from each other: [seconds taken, estimated].
        self._timings: dict[str, list[float]] = defaultdict(lambda: [_PRIOR_SECONDS] * 2)
        self._horizon = -inf  # when all should be done, as last worked out
        self.workers = self._team()
        self._reserves = [worker for worker in workers if worker not in self.workers]

    @property
    def is_done(self) -> bool:
        return not self.jobs and not self.held

    @property
    def _only_threads(self) -> bool:
        return self.workers[0].kind == "thread"

    def take(self, worker: Worker, now: float) -> list[Job]:
        """The jobs that `worker` should train next, as one; none if others would be sooner."""
        if not self.jobs:
            return []
        last = self.jobs[-1]
        is_safe = now + 2 * self._pace(worker) * last.seconds(worker) < self._horizon
        if worker.kind == "thread" and (self._only_threads or is_safe):
            taken = [last]
        else:
            shares, self._horizon = self.simulate(self.jobs, now, worker)
            taken = next(iter(shares[worker]), [])
        if taken:
            gone = set(taken)
            self.jobs = [job for job in self.jobs if job not in gone]
            seconds = total_seconds(taken, worker)
            free_at = now + taken[0].compile_seconds(worker) + self._pace(worker) * seconds
            self.held[worker] = _Holding(taken, seconds, free_at)
        return taken

    def report(self, worker: Worker, done: float, seconds: float, now: float) -> bool:
        """`worker` took `seconds` to bring its jobs to the share `done`. Should it hand them back?

        It should if it turns out to be holding up the finish.
        """
        if self._only_threads:
            return False
        holding, timing = self.held[worker], self._timings[worker.name]
        timing[:] = (
            0.8 * timing[0] + seconds,
            0.8 * timing[1] + (done - holding.done) * holding.seconds,
        )
        remaining = self._pace(worker) * holding.seconds * (1 - done)
        holding.done, holding.free_at = done, now + remaining
        others_idle = len(self.held) < len(self.workers) or holding.free_at > self._horizon
        if remaining < _SHORTEST_HAND_BACK or not others_idle:
            return False
        self._horizon = self.simulate(self.jobs, now, worker)[1]
        del self.held[worker]
        rest = [job.part(job.members, 1 - done) for job in holding.jobs]
        sooner = self.simulate(self._with(rest, worker), now, worker)[1]
        self.held[worker] = holding
        return sooner - now < _WORTH_HANDING_BACK * (self._horizon - now)

    def release(self, worker: Worker, rest: list[Job]) -> None:
        """`worker` is free again, and `rest` goes back to the end that it came from."""
        del self.held[worker]
        self.jobs = self._with(rest, worker)

    def call_reserves(self) -> list[Worker]:
        """Bring in the workers that a short run had left out, and return them."""
        reserves, self._reserves = self._reserves, []
        self.workers = sorted(self.workers + reserves, key=lambda worker: worker.kind == "thread")
        return reserves

    def simulate(
        self, jobs: list[Job], now: float, asking: Worker | None = None
    ) -> tuple[dict[Worker, list[list[Job]]], float]:
        """Give each job in turn to whoever would finish the one at their end first.

        Returns each worker's jobs, grouped as they would be trained together, and the finish.
        """
        free = {w: max(now, self.held[w].free_at) if w in self.held else now for w in self.workers}
        shares: dict[Worker, list[list[Job]]] = {worker: [] for worker in self.workers}
        devices = sorted(
            (w for w in self.workers if w.kind != "thread"), key=lambda w: w is not asking
        )
        # Among equals, the one who asks goes first, then the idle.
        threads = [
            (free[w], (w is not asking, w in self.held, i), w)
            for i, w in enumerate(self.workers)
            if w.kind == "thread"
        ]
        heapq.heapify(threads)
        left = list(jobs)
        while left:
            offers = [self._offer(w, left, free[w], shares[w]) for w in devices]
            offers += [self._offer(w, left, free[w], shares[w]) for _, _, w in threads[:1]]
            end, worker, index, joins = min(offers, key=lambda offer: offer[0])
            if end == inf:
                break
            if not joins:
                shares[worker].append([])
            shares[worker][-1].append(left.pop(index))
            free[worker] = end
            if worker.kind == "thread":
                heapq.heapreplace(threads, (end, *threads[0][1:]))
        return shares, max(free.values())

    def _team(self) -> list[Worker]:
        """A short run goes whole to the devices or to the threads.

        Shared, each side would lose more in waiting for the interpreter than it gains.
        """
        threads = [worker for worker in self.workers if worker.kind == "thread"]
        devices = [worker for worker in self.workers if worker.kind != "thread"]
        if not threads or not devices or any(worker.named for worker in devices):
            return self.workers
        finishes = [(_SHORTEST_SHARED, self.workers)]
        for team, python in ((threads, len(self.jobs) * JOB_SECONDS), (devices, 0)):
            if all(job.seconds(team[0]) < inf for job in self.jobs):
                finishes.append((Queue(self.jobs, team).simulate(self.jobs, python)[1], team))
        return min(finishes, key=lambda pair: pair[0])[1]

    def _offer(
        self, worker: Worker, left: list[Job], free: float, share: list[list[Job]]
    ) -> tuple[float, Worker, int, bool]:
        """When `worker` would finish its next job, which that is, and if it joins its stack."""
        pace = self._pace(worker)
        if worker.kind == "thread":
            return free + pace * left[-1].seconds(worker), worker, -1, False
        stacked = takewhile(lambda pair: pair[1].stack is not None, enumerate(left))
        index = next((i for i, job in stacked if job.seconds(worker) < inf), 0)
        job = left[index]
        end = free + pace * job.seconds(worker)
        same = bool(share) and share[-1][0].stack is job.stack
        joins = False
        if same and job.stack and worker.kind == "gpu":
            members = (len(share[-1]) + 1) * max(len(share[-1][0].members), len(job.members))
            joins = members * job.stack.member_bytes <= worker.memory
        if not joins:
            end += pace * job.latency(worker) + (0 if same else job.compile_seconds(worker))
        if (
            worker.named
            and worker.name not in self._timings
            and not share
            and worker not in self.held
        ):
            end = min(end, free) if end < inf else end
        return end, worker, index, joins

    def _pace(self, worker: Worker) -> float:
        """Real seconds to each estimated one."""
        taken, estimated = self._timings.get(worker.name, (1, 1))
        return taken / estimated

    def _with(self, rest: list[Job], worker: Worker) -> list[Job]:
        if worker.kind != "thread":
            return rest + self.jobs
        stacked = sum(job.stack is not None for job in self.jobs)
        return self.jobs[:stacked] + rest + self.jobs[stacked:]
