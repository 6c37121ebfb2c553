"""Drains the queue with a thread for each worker, while the calling thread keeps watch."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from vmapnets._engines.contract import OutOfMemory, Signals
from vmapnets._plan.hardware import Worker
from vmapnets._plan.jobs import Job
from vmapnets._plan.queue import Queue
from vmapnets._run.board import Board
from vmapnets._run.task import Placement, Training

TICK_SECONDS = 0.1
GRACE_SECONDS = 1.3  # for the workers to hand in after Ctrl-C


class Crew:
    def __init__(self, board: Board) -> None:
        self.board, self.workers = board, board.planner.workers()
        self.turn = threading.Condition()
        self.errors: list[BaseException] = []

    def drain(self, jobs: list[Job], tick: Callable[[], None]) -> None:
        self.queue = Queue(jobs, self.workers[: len(self.board.planner.devices) + len(jobs)])
        self.threads: list[threading.Thread] = []
        try:
            with self.turn:
                self._start(self.queue.workers)
            for thread in self.threads:
                while thread.is_alive():
                    thread.join(TICK_SECONDS)
                    tick()
        except BaseException:
            self.board.stop[0], deadline = 1, time.monotonic() + GRACE_SECONDS
            while self.queue.held and time.monotonic() < deadline:
                time.sleep(0.005)
            raise
        if self.errors:
            raise self.errors[0]

    def _start(self, workers: list[Worker]) -> None:
        for worker in workers:
            thread = threading.Thread(target=self._work, args=(worker,), name="vmapnets")
            thread.start()
            self.threads.append(thread)

    def _work(self, worker: Worker) -> None:
        try:
            while jobs := self._next(worker):
                rest = jobs
                try:
                    rest = self._train(worker, jobs)
                except OutOfMemory:
                    rest = self._after_out_of_memory(worker, jobs)
                finally:
                    with self.turn:
                        self.queue.release(worker, rest)
                        self.turn.notify_all()
        except BaseException as error:
            self.errors.append(error)
            self.board.stop[0] = 1

    def _next(self, worker: Worker) -> list[Job]:
        with self.turn:
            while not self.board.stop[0] and not self.queue.is_done:
                if jobs := self.queue.take(worker, time.monotonic()):
                    return jobs
                self.turn.wait(TICK_SECONDS)
        return []

    def _train(self, worker: Worker, jobs: list[Job]) -> list[Job]:
        """Returns what is left of `jobs`."""
        board, members = self.board, np.concatenate([job.members for job in jobs])
        placement = Placement.of(jobs, worker, board.planner)
        recipes, state = board.check_out(members)
        steps, snapshot = max(1, recipes.steps_left(state.progress).sum()), board.snapshot
        clock = [time.monotonic()]

        @contextmanager
        def compiling(text: str) -> Iterator[None]:
            with board.notice(text):
                yield
            clock[0] = time.monotonic()  # compiling says nothing of the worker's pace

        def go_on() -> bool:
            nonlocal snapshot
            trainer = training.trainer
            board.note(members, trainer.progress)
            if snapshot != (snapshot := board.snapshot):
                board.hand_in(members, training.settle(final=False))
            if worker.kind == "gpu" and jobs[0].stack:
                jobs[0].stack.note_warm(worker.name, placement.tile)
            done = 1 - recipes.steps_left(trainer.progress)[trainer.active].sum() / steps
            now = time.monotonic()
            seconds, clock[0] = now - clock[0], now
            with self.turn:
                return not self.queue.report(worker, done, seconds, now)

        training = Training(
            recipes, state, board.rules, placement, board.data, Signals(board.stop, compiling)
        )
        board.hand_in(members, training.run(go_on))
        return self._rest(jobs)

    def _rest(self, jobs: list[Job]) -> list[Job]:
        rest = []
        for job in jobs:
            if len(due := self.board.due(job.members)):
                recipes, state = self.board.check_out(due)
                rest.append(
                    job.part(due, max(1, recipes.steps_left(state.progress).max()) / job.steps)
                )
        return rest

    def _after_out_of_memory(self, worker: Worker, jobs: list[Job]) -> list[Job]:
        """Halve what this worker takes at once. Its members go on from their last hand-in."""
        stack, count = jobs[0].stack, sum(len(job.members) for job in jobs)
        assert stack is not None
        with self.turn:
            self._start(self.queue.call_reserves())
        others = [
            w for w in self.queue.workers if w.name != worker.name and jobs[0].seconds(w) < np.inf
        ]
        if count == 1 and not others:
            raise MemoryError(
                f"{worker.name} is out of memory with the data and a single member. Use a smaller "
                "network or batch_size, or device='auto', which falls back to the CPU."
            )
        size = count // 2
        worker.memory = min(worker.memory, (size + 0.5) * stack.member_bytes)
        with self.turn:
            self.queue.jobs = _cut(self.queue.jobs, stack, max(1, size))
        return _cut(self._rest(jobs), stack, max(1, size))


def _cut(jobs: list[Job], stack: object, size: int) -> list[Job]:
    pieces = []
    for job in jobs:
        starts = range(0, len(job.members), size)
        pieces += (
            [job.part(job.members[at : at + size]) for at in starts]
            if job.stack is stack
            else [job]
        )
    return pieces
