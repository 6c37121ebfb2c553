"""The two-ended queue, with simulated workers and a simulated clock."""

import heapq
from dataclasses import dataclass
from itertools import count

import numpy as np
import pytest

from vmapnets._plan.hardware import Worker
from vmapnets._plan.jobs import Job
from vmapnets._plan.queue import Queue

ROUND = 0.2


@dataclass(eq=False)
class FakeStack:
    member_bytes: float = 1.0

    def latency(self, kind):
        return 0.0

    def warm_tiles(self, name):
        return {1}


def make_jobs(stacks, odd, seed):
    """Stacks of 20 jobs, and small odd jobs for the CPU only. A GPU is rated at ten threads."""
    rng, numbers, jobs = np.random.default_rng(seed), count(), []
    for stack in [FakeStack() for _ in range(stacks)] + [None] * odd:
        seconds = rng.uniform(1, 4) if stack else rng.uniform(0.2, 1)
        for _ in range(20 if stack else 1):
            members = np.array([next(numbers)])
            jobs.append(
                Job(members, "fused", False, stack, "", seconds, 1.0, {"gpu": seconds / 10})
            )
    return jobs


def drain(jobs, speeds):
    """`speeds` gives each worker's true speed in threads. Returns the finish and who did what."""
    queue, events, order = Queue(jobs, list(speeds)), [], count()
    done, held, now = {}, {}, 0.0
    while not queue.is_done:
        for worker in queue.workers:
            if worker not in held and (taken := queue.take(worker, now)):
                held[worker] = taken, sum(job.thread_seconds for job in taken) / speeds[worker], now
                heapq.heappush(
                    events, (now + min(ROUND, held[worker][1]), next(order), worker, now)
                )
        now, _, worker, since = heapq.heappop(events)
        taken, seconds, started = held[worker]
        share = min(1.0, (now - started) / seconds + 1e-9)
        if queue.report(worker, share, now - since, now) or share == 1:
            for job in taken:
                done.setdefault(int(job.members[0]), []).append(
                    (worker, share * job.thread_seconds)
                )
            queue.release(worker, [job.part(job.members, 1 - share) for job in taken if share < 1])
            del held[worker]
        else:
            heapq.heappush(events, (min(now + ROUND, started + seconds), next(order), worker, now))
    return now, done


def workers(gpus, threads):
    speeds = {Worker("gpu", f"gpu:{i}", 1e9, object()): speed for i, speed in enumerate(gpus)}
    return speeds | {Worker("thread", "cpu", 1e9): speed for speed in threads}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("gpus", "threads"),
    [
        ([10], [1] * 4),  # as estimated
        ([40], [1] * 2),
        ([1], [1] * 4),  # a GPU that is ten times slower than thought
        ([0.2], [1] * 4),
        ([10, 1], [1] * 2),
        ([10, 10], [0.3] * 4),
        ([10, 3], []),
        ([], [1] * 4),
    ],
)
def test_the_finish_is_within_15_percent_of_the_ideal(gpus, threads, seed):
    jobs, speeds = make_jobs(5, 3 if threads else 0, seed), workers(gpus, threads)
    finish, done = drain(jobs, speeds)
    ideal = sum(job.thread_seconds for job in jobs) / sum(speeds.values())
    assert ideal <= finish * 1.001 <= 1.15 * ideal
    for job in jobs:
        assert sum(work for _, work in done[job.members[0]]) == pytest.approx(job.thread_seconds)


def test_the_gpu_works_from_the_front_and_threads_from_the_back():
    jobs = make_jobs(3, 5, 0)
    _, done = drain(jobs, workers([10], [1] * 2))
    kinds = [done[number][0][0].kind for number in range(len(jobs))]
    assert kinds == sorted(kinds)
    assert (kinds[0], kinds[-6]) == ("gpu", "thread")


def test_a_thread_leaves_the_last_large_job_to_a_busy_gpu():
    stack, other = FakeStack(), FakeStack()
    jobs = [
        Job(np.array([i]), "fused", False, s, "", 100.0, 1.0, {"gpu": 10.0})
        for i, s in enumerate((stack, other))
    ]
    finish, done = drain(jobs, workers([10], [1]))
    assert finish == pytest.approx(20)
    assert {worker.kind for parts in done.values() for worker, _ in parts} == {"gpu"}


@pytest.mark.parametrize(("gpu_seconds", "kind"), [(0.002, "gpu"), (0.02, "thread")])
def test_a_short_run_goes_whole_to_the_faster_side(gpu_seconds, kind):
    stack = FakeStack()
    jobs = [
        Job(np.array([i]), "fused", False, stack, "", 0.05, 1.0, {"gpu": gpu_seconds})
        for i in range(20)
    ]
    _, done = drain(jobs, workers([0.05 / gpu_seconds], [1] * 4))
    assert {worker.kind for parts in done.values() for worker, _ in parts} == {kind}
