"""Runs the queue's jobs in this process, with one thread for each worker."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from vmapnets._engines.contract import CPU, Device, OutOfMemory, Signals, blaming
from vmapnets._engines.startup import Startup
from vmapnets._rules.stopping import RUNNING
from vmapnets._run import job_run
from vmapnets._run.job_run import JobRun
from vmapnets._run.open_runs import OpenRun
from vmapnets._run.planning import idle_gpu
from vmapnets._run.planning.hardware import Worker
from vmapnets._run.planning.idle_gpu import Notice
from vmapnets._run.planning.queue import Job, Queue
from vmapnets._run.run_state import RunState
from vmapnets._util import interrupts

TICK_SECONDS = 0.1
GRACE_SECONDS = 1.3  # for the workers to hand in their states after Ctrl-C
_STARTUP_POLL_SECONDS = 0.01
_BRIEF_SHARE = 0.1  # of a round. A job within it is not worth a thread.
_MOST_OPEN_BYTES = 2**28  # Open jobs hold a second copy of their members in the host's memory.
_WHO_HOLDS_IT = "`nvidia-smi` shows whether another program holds a GPU's memory."


class LocalRunner:
    def __init__(self, run_state: RunState) -> None:
        self.run_state, self.turn = run_state, threading.Condition()
        self.workers = run_state.planner.workers()
        self.slots = len(self.workers)
        self.errors: list[BaseException] = []
        self.notice: Notice | None = None

    def drain(self, jobs: list[Job], tick: Callable[[], None]) -> None:
        """Train all the jobs. This thread calls `tick` meanwhile, and receives Ctrl-C."""
        self.queue = Queue(jobs, self.workers[: len(self.run_state.planner.devices) + len(jobs)])
        self._require_takers()
        self.has_one_job, self.may_stay_open = len(jobs) == 1, self._fit_at_once(jobs)
        self.startups = {d: self._start(d, jobs) for d in self.run_state.planner.assignments}
        # A device that the user named is owed a job, so it takes one before its startup has ended.
        self.queue.absent = {w for w in self.workers if self.startups[w.device] and not w.named}
        if self._is_brief(jobs):
            self._work(self.queue.workers[0])
            tick()
        else:
            self._work_in_threads(tick)
        if self.errors:
            raise self.errors[0]
        idle_gpu.warn_once(self.notice)

    def _is_brief(self, jobs: list[Job]) -> bool:
        """Return whether one job is all there is, and so quick that Ctrl-C can wait for it."""
        run_state, offer = self.run_state, jobs[0].offers.get(CPU)
        if len(jobs) > 1 or not offer or run_state.planner.devices or run_state.scoring.metric:
            return False
        is_ready = not (offer.group.start_seconds or offer.cost.compile)
        return is_ready and run_state.seconds_to_pause() < _BRIEF_SHARE * job_run.ROUND_SECONDS

    def _work_in_threads(self, tick: Callable[[], None]) -> None:
        threads = [
            threading.Thread(target=self._work, args=(worker,), name="vmapnets")
            for worker in self.queue.workers
        ]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    thread.join(TICK_SECONDS)
                    tick()
        except BaseException:
            self.run_state.stop[0] = 1
            interrupts.wait_while(lambda: bool(self.queue.held), GRACE_SECONDS)
            raise

    def _fit_at_once(self, jobs: list[Job]) -> bool:
        """Return whether all the jobs may stay open, whichever devices take them."""
        return self.run_state.may_stay_open and all(
            sum(job.offers[worker.device].bytes for job in jobs if worker.device in job.offers)
            <= min(worker.memory, math.inf if worker.device.is_gpu else _MOST_OPEN_BYTES)
            for worker in {worker.device: worker for worker in self.workers}.values()
        )

    def _start(self, device: Device, jobs: list[Job]) -> list[tuple[str, Startup]]:
        """Begin the preparations of the engines that have jobs for this device."""
        startups = []
        for group in dict.fromkeys(job.offers[device].group for job in jobs if job.offer(device)):
            with blaming(group.engine, device):
                begun = group.start(device, self.run_state.planner.needs_tests)
            startups += [(group.engine, startup) for startup in begun]
        return startups

    def _wait_until_started(self, worker: Worker) -> bool:
        """Return False if the run ends first. The preparations then continue for a later call."""
        for engine, startup in self.startups[worker.device]:
            with self.run_state.notice(startup.notice), self.turn:
                while not startup.is_done():
                    if self.run_state.stop[0] or self.queue.is_done:
                        return False
                    self.turn.wait(_STARTUP_POLL_SECONDS)
            with blaming(engine, worker.device):
                startup.finish()
        self.queue.absent.discard(worker)
        return True

    def _work(self, worker: Worker) -> None:
        try:
            if not worker.named and not self._wait_until_started(worker):
                return
            while jobs := self._next(worker):
                try:
                    self._train(worker, jobs)
                except OutOfMemory as error:
                    error.free_arrays()
                    self.may_stay_open = False
                    if not self.run_state.open_runs.close():  # They may have held the memory.
                        self._halve_memory(worker, jobs)
                finally:
                    self._release(worker, jobs)
        except BaseException as error:
            self.errors.append(error)
            self.run_state.stop[0] = 1

    def _next(self, worker: Worker) -> list[Job]:
        with self.turn:
            while not self.run_state.stop[0] and not self.queue.is_done:
                if jobs := self.queue.take(worker, time.monotonic()):
                    return jobs
                self.turn.wait(TICK_SECONDS)
        return []

    def _train(self, worker: Worker, jobs: list[Job]) -> None:
        if worker.named and not self._wait_until_started(worker):
            return
        run_state, snapshot, clock = self.run_state, self.run_state.snapshot, time.monotonic()

        @contextmanager
        def compiling(text: str) -> Iterator[None]:
            nonlocal clock
            with run_state.notice(text):
                yield
            clock = time.monotonic()  # Compile time says nothing about the worker's pace.

        def go_on() -> bool:
            """Report on the round that has just ended, and return whether to train another."""
            nonlocal clock, snapshot
            trainer = training.trainer
            if trainer.active.any():
                run_state.note(members, trainer.progress)
                if snapshot != (snapshot := run_state.snapshot):
                    run_state.hand_in(members, training.settle(final=False), ~training.is_scored)
            is_running = trainer.progress["status"] == RUNNING
            done = 1 - trainer.recipes.steps_left(trainer.progress)[is_running].sum() / steps
            now = time.monotonic()
            seconds, clock = now - clock, now
            with self.turn:
                if run_state.planner.waits_for_gpu:
                    idle_gpu.add(seconds / len(self.queue.workers))
                return not self.queue.report(worker, done, seconds, now)

        if not (run := self._open(worker, jobs, Signals(run_state.stop, compiling))):
            return
        members, training = run.members, run.training
        steps = max(1, training.trainer.recipes.steps_left(training.trainer.progress).sum())
        if worker.device.is_gpu:
            self._warm_up_next(worker)
        run_state.hand_in(members, training.run(go_on), ~training.is_scored)
        if training.can_go_on:
            run_state.open_runs.add(run)

    def _open(self, worker: Worker, jobs: list[Job], signals: Signals) -> OpenRun | None:
        """Take up the jobs' run from the last pause, or start one for the members that are due."""
        run_state, stays_open = self.run_state, self.may_stay_open
        if run := run_state.open_runs.take(jobs, worker.device):
            stays_open = True
        else:
            members = np.concatenate([job.members for job in jobs])
            if not len(members := members[run_state.is_due(members)]):
                return None
            group = jobs[0].offers[worker.device].group
            device = replace(worker.device, memory=worker.memory)
            recipes, state = run_state.check_out(members)
            threads = device.threads if self.has_one_job else 1
            options = device, run_state.scoring, signals, threads, stays_open
            training = JobRun(group, recipes, state, run_state.data, *options)
            run = OpenRun(jobs, worker.device, members, training)
        if stays_open:
            run.training.pause_at(
                run_state.recipes["pause_epoch"][run.members], run_state.wants_scores
            )
        return run

    def _warm_up_next(self, worker: Worker) -> None:
        with self.turn:
            jobs = self.queue.upcoming(worker)
        if jobs:
            group = jobs[0].offers[worker.device].group
            members = sum(len(job.members) for job in jobs)
            with blaming(group.engine, worker.device):
                group.warm_up(members, self.run_state.data, worker.device)

    def _release(self, worker: Worker, jobs: list[Job]) -> None:
        """Put the unfinished members back in the queue, to continue from their last hand-in."""
        rest = []
        for job in jobs:
            if (is_due := self.run_state.is_due(job.members)).any():
                recipes, state = self.run_state.check_out(job.members[is_due])
                rest.append(job.part(is_due, np.maximum(recipes.steps_left(state.progress), 1)))
        with self.turn:
            self.queue.release(worker, rest)
            self.turn.notify_all()
            if rest:
                self._require_takers()

    def _require_takers(self) -> None:
        if self.queue.is_stuck:
            raise too_large(self.workers[0].device.name)

    def _halve_memory(self, worker: Worker, jobs: list[Job]) -> None:
        """Make the queue cut this worker's jobs smaller, or give a single member to others."""
        size = sum(job.offers[worker.device].bytes for job in jobs)
        with self.turn:
            worker.most_bytes = size / 2
            if sum(len(job.members) for job in jobs) == 1:
                worker.device = replace(worker.device, memory=size - 1)
                if worker.device.is_gpu:
                    self.notice = found_full(worker.device.name)


def too_large(device_name: str) -> MemoryError:
    return MemoryError(
        f"{device_name} is out of memory with the data and a single member. Use a smaller network "
        f"or batch_size, or device='auto', which falls back to the CPU. {_WHO_HOLDS_IT}"
    )


def found_full(device_name: str) -> Notice:
    message = f"{device_name} is out of memory, so some members train elsewhere. {_WHO_HOLDS_IT}"
    return Notice("memory", message)
