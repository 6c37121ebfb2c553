"""The two-ended queue, with simulated workers and a simulated clock."""

import heapq
from itertools import count

import numpy as np
import pytest

from vmapnets._engines.contract import CPU, Cost, Device
from vmapnets._run.planning.hardware import Worker
from vmapnets._run.planning.queue import Job, Offer, Queue

ROUND = 0.2
GPUS = [Device("gpu", index) for index in range(2)]


def job(number, seconds, stack=None, gpu_seconds=None):
    """One member. Only those of a stack may go to a GPU, which is rated at ten threads."""

    def offer(group, seconds):
        return Offer.of(group, Cost(0, 0, np.array([seconds]), np.ones(1)), slice(None))

    on_gpus = dict.fromkeys(GPUS if stack else [], offer(stack, gpu_seconds or seconds / 10))
    return Job(np.array([number]), np.ones(1), {CPU: offer("alone", seconds)} | on_gpus)


def work(jobs):
    return sum(job.offers[CPU].seconds for job in jobs)


def make_jobs(stacks, odd, seed):
    """Stacks of 20 jobs, and small odd jobs for the CPU only."""
    rng, numbers, jobs = np.random.default_rng(seed), count(), []
    for stack in [object() for _ in range(stacks)] + [None] * odd:
        seconds = rng.uniform(1, 4) if stack else rng.uniform(0.2, 1)
        jobs += [job(next(numbers), seconds, stack) for _ in range(20 if stack else 1)]
    return jobs


def drain(jobs, speeds):
    """`speeds` gives each worker's true speed in threads. Returns the finish and who did what."""
    queue, events, order = Queue(jobs, list(speeds)), [], count()
    done, held, now = {}, {}, 0.0
    while not queue.is_done:
        for worker in queue.workers:
            if worker not in held and (taken := queue.take(worker, now)):
                held[worker] = taken, work(taken) / speeds[worker], now
                heapq.heappush(
                    events, (now + min(ROUND, held[worker][1]), next(order), worker, now)
                )
        now, _, worker, since = heapq.heappop(events)
        taken, seconds, started = held[worker]
        share = min(1.0, (now - started) / seconds + 1e-9)
        if queue.report(worker, share, now - since, now) or share == 1:
            for each in taken:
                done.setdefault(int(each.members[0]), []).append((worker, share * work([each])))
            rest = [each.part(slice(None), each.steps * (1 - share)) for each in taken]
            queue.release(worker, rest * (share < 1))
            del held[worker]
        else:
            heapq.heappush(events, (min(now + ROUND, started + seconds), next(order), worker, now))
    return now, done


def workers(gpus, threads):
    speeds = {Worker(device): speed for device, speed in zip(GPUS, gpus, strict=False)}
    return speeds | {Worker(CPU): speed for speed in threads}


def kinds(done):
    return [done[number][0][0].device.kind for number in sorted(done)]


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
    ideal = work(jobs) / sum(speeds.values())
    assert ideal <= finish * 1.001 <= 1.15 * ideal
    for each in jobs:
        assert sum(part for _, part in done[each.members[0]]) == pytest.approx(work([each]))


def test_the_gpu_works_from_the_front_and_threads_from_the_back():
    found = kinds(drain(make_jobs(3, 5, 0), workers([10], [1] * 2))[1])
    assert found == sorted(found, reverse=True)
    assert (found[0], found[-6]) == ("gpu", "cpu")


def test_a_thread_leaves_the_last_large_job_to_a_busy_gpu():
    finish, done = drain([job(0, 100.0, "one"), job(1, 100.0, "other")], workers([10], [1]))
    assert finish == pytest.approx(20)
    assert kinds(done) == ["gpu", "gpu"]


@pytest.mark.parametrize("gpu_seconds", [0.002, 0.02])
def test_a_short_run_is_no_slower_than_the_faster_side_alone(gpu_seconds):
    jobs = [job(number, 0.05, "stack", gpu_seconds) for number in range(20)]
    finish, _ = drain(jobs, workers([0.05 / gpu_seconds], [1] * 4))
    assert finish <= 1.001 * min(20 * gpu_seconds, 5 * 0.05)


def test_a_device_hears_which_stack_comes_next():
    jobs, (gpu,) = make_jobs(3, 0, 0), workers([10], [])
    queue = Queue(jobs, [gpu])
    assert queue.take(gpu, 0) == jobs[:20]
    assert queue.upcoming(gpu) == jobs[20:40]
