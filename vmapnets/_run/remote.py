"""Runs jobs on a Dask client or a `concurrent.futures.Executor`, which schedules and retries.

A job goes out for a *leg* of a few seconds and comes back as a State, so that progress, Ctrl-C
and checkpoints work as they do at home.
"""

import concurrent.futures
import contextlib
import os
import queue
import threading
import time
import uuid
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vmapnets._data import matrices
from vmapnets._data.dataset import Dataset
from vmapnets._engines.contract import OutOfMemory, Signals
from vmapnets._members.recipes import Recipes
from vmapnets._members.state import State
from vmapnets._plan.hardware import Hardware, Worker
from vmapnets._plan.jobs import Job, total_seconds
from vmapnets._plan.planner import Planner
from vmapnets._run.board import Board
from vmapnets._run.local import TICK_SECONDS
from vmapnets._run.scoring import Rules
from vmapnets._run.task import Placement, Training

LEG_SECONDS = 3.0
_KEPT_DATASETS = 2

# In a worker of a plain executor: the data of its latest runs.
_received: OrderedDict[str, Dataset] = OrderedDict()
_gpus_in_use: set[str] = set()
_lock = threading.Lock()


def check_executor(executor: Any) -> None:
    if not _is_dask(executor) and not isinstance(executor, concurrent.futures.Executor):
        raise TypeError(
            f"executor must be a Dask Client or a concurrent.futures.Executor; got {executor!r}."
        )


def _is_dask(executor: Any) -> bool:
    return hasattr(executor, "scatter") and hasattr(executor, "nthreads")


class Parcel:
    """The data on its way to a worker. A large memmap travels as the name of its file."""

    def __init__(self, data: Dataset) -> None:
        self.data = data

    def __reduce__(self) -> tuple[Any, ...]:
        x, table = self.data.table.x, self.data.table
        mapped = matrices.backing(x)
        if mapped is None or not mapped.filename or mapped.mode == "c" or not matrices.is_large(x):
            return Parcel, (self.data,)
        offset = mapped.offset + x.ctypes.data - mapped.ctypes.data
        view = x.shape, x.dtype, offset, x.strides
        return _reopened, (
            replace(self.data, table=replace(table, x=x[:0].copy())),
            str(mapped.filename),
            view,
        )


def _reopened(data: Dataset, path: str, view: tuple[Any, ...]) -> Parcel:
    if not os.path.exists(path):
        raise FileNotFoundError(f"X is a large memmap, so every worker needs the file {path!r}.")
    x = np.ndarray(*view[:2], np.memmap(path, np.uint8, "r"), *view[2:])  # type: ignore[call-arg]
    return Parcel(replace(data, table=replace(data.table, x=x)))


@dataclass(frozen=True)
class Leg:
    recipes: Recipes
    state: State
    rules: Rules
    placement: Placement  # on the CPU
    hardware: Hardware
    engine: str
    seconds: float


def run_leg(leg: Leg, token: str, parcel: Parcel | None) -> State | None:
    """Runs in a worker. Returns None if the data is neither given nor there already."""
    data = parcel.data if parcel else None
    if token:
        with _lock:
            data = _received.setdefault(token, data) if data else _received.get(token)
            while len(_received) > _KEPT_DATASETS:
                _received.popitem(last=False)
    if data is None:
        return None
    if on_gpu := _claim_gpu(leg, data):
        try:
            return _train(leg, on_gpu, data)
        except OutOfMemory:
            if not leg.hardware.cpu:
                raise
        finally:
            _gpus_in_use.discard(on_gpu.name)
    return _train(leg, leg.placement, data)


def _claim_gpu(leg: Leg, data: Dataset) -> Placement | None:
    """A GPU of this worker, if one is free and would be faster than this thread."""
    if leg.hardware.gpus == "no" or leg.engine == "fused":
        return None
    planner = Planner(leg.recipes, data, replace(leg.hardware, threads=1), leg.engine)
    if not planner.devices or len(planner.stacks) != 1:
        return None
    jobs = planner.jobs(np.arange(len(leg.recipes)), leg.recipes.steps_left(leg.state.progress))
    with _lock:
        for worker in sorted(planner.devices, key=lambda worker: worker.name in _gpus_in_use):
            seconds = jobs[0].compile_seconds(worker) + total_seconds(jobs, worker)
            is_faster = worker.name not in _gpus_in_use and seconds < sum(
                j.thread_seconds for j in jobs
            )
            if jobs[0].stack and (is_faster or not leg.hardware.cpu):
                _gpus_in_use.add(worker.name)
                placement = Placement.of(jobs, worker, planner)
                jobs[0].stack.note_warm(worker.name, placement.tile)
                return placement
    return None


def _train(leg: Leg, placement: Placement, data: Dataset) -> State:
    state = leg.state.take(np.arange(len(leg.state)))  # a retry must find the leg as it was sent
    training = Training(leg.recipes, state, leg.rules, placement, data, Signals())
    deadline = time.monotonic() + leg.seconds
    return training.run(lambda: time.monotonic() < deadline)


class Cluster:
    def __init__(self, board: Board, executor: Any, hardware: Hardware) -> None:
        self.board, self.executor, self.hardware = board, executor, hardware
        self.parcel: Any = Parcel(board.data)
        self.token = ""
        if _is_dask(executor):
            executor.wait_for_workers(1)
            self.slots = sum(executor.nthreads().values())
            self.parcel = executor.scatter(self.parcel, broadcast=True, hash=False)
        else:
            self.slots = getattr(executor, "_max_workers", None) or hardware.threads
            if not isinstance(executor, concurrent.futures.ThreadPoolExecutor):
                self.token = uuid.uuid4().hex
        self._parcels_owed = self.slots  # a plain executor cannot address its workers

    def drain(self, jobs: list[Job], tick: Callable[[], None]) -> None:
        board, waiting = self.board, deque(reversed(jobs))
        out: dict[Any, Job] = {}
        back: queue.SimpleQueue[Any] = queue.SimpleQueue()
        try:
            while waiting or out:
                while waiting and len(out) < 2 * self.slots:
                    job = waiting.popleft()
                    out[future := self._submit(job)] = job
                    future.add_done_callback(back.put)
                with contextlib.suppress(queue.Empty):
                    future = back.get(timeout=TICK_SECONDS)
                    job, state = out.pop(future), future.result()
                    if state is None:
                        self._parcels_owed += 1
                    else:
                        board.hand_in(job.members, state)
                    if len(due := board.due(job.members)):
                        waiting.appendleft(job.part(due))
                tick()
        finally:
            for future in out:
                future.cancel()

    def _submit(self, job: Job) -> Any:
        board = self.board
        placement = Placement.of(
            [job], Worker("thread", "cpu", self.hardware.memory), board.planner
        )
        leg = Leg(
            *board.check_out(job.members),
            board.rules,
            placement,
            self.hardware,
            board.planner.forced,
            LEG_SECONDS,
        )
        parcel = self.parcel if not self.token or self._parcels_owed > 0 else None
        self._parcels_owed = max(0, self._parcels_owed - 1)
        options = {"pure": False} if _is_dask(self.executor) else {}
        return self.executor.submit(run_leg, leg, self.token, parcel, **options)
