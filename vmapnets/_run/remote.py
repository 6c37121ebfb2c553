"""Runs jobs on a Dask client or a `concurrent.futures.Executor`, which schedules and retries.

A job goes out for a *leg* of a few seconds and comes back as a State, so that progress, Ctrl-C and
checkpoints work as they do in a local run.
"""

import concurrent.futures
import contextlib
import os
import pickle
import queue
import threading
import time
import uuid
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from vmapnets._data import matrices
from vmapnets._data.dataset import Dataset
from vmapnets._engines.contract import CPU, Device, Group, OutOfMemory, Signals, Unusable, blaming
from vmapnets._run.job_run import JobRun
from vmapnets._run.local import TICK_SECONDS, found_full, too_large
from vmapnets._run.planning import idle_gpu
from vmapnets._run.planning.hardware import Hardware
from vmapnets._run.planning.idle_gpu import Notice
from vmapnets._run.planning.planner import Planner
from vmapnets._run.planning.queue import Job
from vmapnets._run.run_state import RunState
from vmapnets._scoring.jobs import ScoringOptions
from vmapnets._state.recipes import Recipes
from vmapnets._state.state import State
from vmapnets._util.arrays import MEMBERS, Ints

LEG_SECONDS = 3.0
_KEPT_DATASETS = 2

_Future = Any  # a future of `concurrent.futures` or of Dask

# Each worker of a plain executor keeps the data of its latest runs here.
_received: OrderedDict[str, Dataset] = OrderedDict()
_gpus_in_use: set[Device] = set()
_lock = threading.Lock()


def check_executor(executor: object) -> None:
    if not _is_dask(executor) and not isinstance(executor, concurrent.futures.Executor):
        raise TypeError(
            f"executor must be a Dask Client or a concurrent.futures.Executor; got {executor!r}."
        )


def _is_dask(executor: object) -> bool:
    return hasattr(executor, "scatter") and hasattr(executor, "nthreads")


def _pack(data: Dataset, checksum: str) -> bytes:
    """Pickle the data for a worker. A large memmap travels as the name of its file."""
    x, mapped, view = data.table.x, matrices.backing(data.table.x), None
    is_shared = mapped is not None and mapped.mode != "c" and os.path.exists(mapped.filename or "")
    if mapped is not None and is_shared and matrices.is_large(x):
        offset = mapped.offset + x.ctypes.data - mapped.ctypes.data
        view = str(mapped.filename), x.shape, x.dtype, offset, x.strides, checksum
        data = replace(data, table=replace(data.table, x=np.array(x[:0])))
    return pickle.dumps((data, view), pickle.HIGHEST_PROTOCOL)


def _unpack(parcel: bytes) -> Dataset:
    """Unpickle the data inside a task, since an error in a task's arguments breaks the pool."""
    data, view = pickle.loads(parcel)
    if view is None:
        return data
    path, shape, dtype, offset, strides, checksum = view
    if not os.path.exists(path):
        raise FileNotFoundError(f"X is a large memmap, so every worker needs the file {path!r}.")
    x = None
    with contextlib.suppress(TypeError, ValueError):  # These mean that the file is too short.
        x = np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), offset, strides)
    if x is None or matrices.checksum(x) != checksum:
        raise ValueError(
            f"X is a large memmap of {path!r}, and a worker finds other contents there. If the "
            "file was replaced after X was opened, open it again."
        )
    return replace(data, table=replace(data.table, x=x))


def _data_for(token: str, parcel: bytes | None) -> Dataset | None:
    with _lock:
        if token not in _received:
            if parcel is None:
                return None
            _received[token] = _unpack(parcel)
        _received.move_to_end(token)
        while len(_received) > _KEPT_DATASETS:
            _received.popitem(last=False)
        return _received[token]


@dataclass(frozen=True)
class Leg:
    recipes: Recipes
    state: State
    scoring: ScoringOptions
    on_cpu: tuple[Group, Device] | None  # the caller's plan, so that rounding is as in a local run
    hardware: Hardware
    engine: str
    seconds: float


class LegResult(NamedTuple):
    state: State
    notices: list[Notice]  # warnings about the worker's GPUs, which the caller's process issues


def run_leg(leg: Leg, token: str, parcel: Dataset | bytes | None) -> LegResult | None:
    """Train a leg in a worker. Return None if the data is neither given nor there already."""
    data = parcel if isinstance(parcel, Dataset) else _data_for(token, parcel)
    if data is None:
        return None
    notices: list[Notice] = []
    planner = None
    if leg.hardware.gpus != "no":
        recipes = replace(leg.recipes, is_part_of_a_call=True)
        planner = Planner(recipes, data, replace(leg.hardware, threads=1), leg.engine)
        notices += [planner.advice] if planner.advice else []
        if state := _train_on_a_gpu(leg, planner, data, notices):
            return LegResult(state, notices)
    if not leg.on_cpu:
        raise RuntimeError("device='gpu', but a worker's GPU cannot take its job. Pass 'auto'.")
    started, state = time.monotonic(), _train(leg, *leg.on_cpu, data)
    if planner and planner.waits_for_gpu:
        idle_gpu.add(time.monotonic() - started)
    return LegResult(state, notices)


def _train_on_a_gpu(
    leg: Leg, planner: Planner, data: Dataset, notices: list[Notice]
) -> State | None:
    """Return None if the leg is left to the CPU. Each failure adds to `notices`."""
    while claimed := _claim_gpu(leg, planner):
        group, device, members = claimed
        try:
            with blaming(group.engine, device):
                for startup in group.start(device, planner.needs_tests):
                    if leg.on_cpu and not startup.is_done():
                        return None
                    startup.finish()
            return _train_some(leg, members, group, device, data)
        except OutOfMemory as error:
            error.free_arrays()
            if not leg.on_cpu:
                raise
            notices.append(found_full("A worker's GPU"))
            return None
        except Unusable as failure:
            planner, notice = planner.without(failure, data)
            notices.append(notice)
        finally:
            _gpus_in_use.discard(device)
    return None


def _claim_gpu(leg: Leg, planner: Planner) -> tuple[Group, Device, Ints[MEMBERS]] | None:
    """Claim a free GPU of this worker that takes the whole leg and is faster than this thread.

    If the leg cannot run on the CPU, accept a busy GPU too, or one that takes only some members.
    """
    if not planner.devices:
        return None
    jobs = planner.jobs(np.arange(len(leg.recipes)), leg.recipes.steps_left(leg.state.progress), 1)
    # Rotate the list, so that the processes of a pool do not all take the first card.
    turn = os.getpid() % len(planner.devices)
    devices = planner.devices[turn:] + planner.devices[:turn]
    with _lock:
        for device in sorted(devices, key=lambda device: device in _gpus_in_use):
            offered = [job for job in jobs if job.offer(device)]
            group = offered[0].offers[device].group if offered else None
            alike = [job for job in offered if job.offers[device].group == group]
            is_ideal = device not in _gpus_in_use and len(alike) == len(jobs)
            if group and (is_ideal or not leg.on_cpu):
                _gpus_in_use.add(device)
                return group, device, np.sort(np.concatenate([job.members for job in alike]))
    return None


def _train_some(
    leg: Leg, members: Ints[MEMBERS], group: Group, device: Device, data: Dataset
) -> State:
    """Train `members` only. The rest of the leg comes back unchanged, and is sent out again."""
    part = replace(leg, recipes=leg.recipes.take(members), state=leg.state.take(members))
    state = leg.state.copy()
    state.put(members, _train(part, group, device, data))
    return state


def _train(leg: Leg, group: Group, device: Device, data: Dataset) -> State:
    state = leg.state.copy()  # A retry must find the leg as it was sent.
    training = JobRun(group, leg.recipes, state, data, device, leg.scoring, Signals())
    deadline = time.monotonic() + leg.seconds
    return training.run(lambda: time.monotonic() < deadline)


class RemoteRunner:
    def __init__(
        self, run_state: RunState, executor: Any, hardware: Hardware, checksum: str
    ) -> None:
        """Prepare the data for the workers. They check a memmap against `checksum`, that of X."""
        self.run_state, self.executor, self.hardware = run_state, executor, hardware
        self.parcel: Any = run_state.data
        self.token = ""  # names the data in the workers of a pool, which keep it between legs
        if _is_dask(executor):
            self.parcel = _share(executor, _pack(run_state.data, checksum))
            executor.wait_for_workers(1)
            self.slots = sum(executor.nthreads().values())
        else:
            self.slots = getattr(executor, "_max_workers", None) or hardware.threads
            if not isinstance(executor, concurrent.futures.ThreadPoolExecutor):
                self.token, self.parcel = uuid.uuid4().hex, _pack(run_state.data, checksum)
        # A pool cannot address its workers, so the first legs carry the data, and one more does
        # whenever a worker turns out to lack it.
        self._parcels_due, self._parcels_sent = self.slots, 0

    def drain(self, jobs: list[Job], tick: Callable[[], None]) -> None:
        waiting = deque(reversed(jobs))
        out: dict[_Future, tuple[Job, int]] = {}
        back: queue.SimpleQueue[_Future] = queue.SimpleQueue()
        try:
            while waiting or out:
                while waiting and len(out) < 2 * self.slots:
                    future = self._submit(job := waiting.popleft())
                    out[future] = job, self._parcels_sent
                    future.add_done_callback(back.put)
                try:
                    future = back.get(timeout=TICK_SECONDS)
                except queue.Empty:
                    pass
                else:
                    job, sent_before = out.pop(future)
                    waiting.extendleft(self._take_in(job, future, sent_before))
                tick()
        finally:
            for future in out:
                future.cancel()

    def _take_in(self, job: Job, future: _Future, sent_before: int) -> list[Job]:
        """Take in the result of a leg, and return the jobs that are left of `job`."""
        try:
            result = future.result()
        except OutOfMemory:
            if (half := len(job.members) // 2) == 0:
                raise too_large("A worker's device") from None
            return [job.part(slice(half)), job.part(slice(half, None))]
        if result is None:
            self._parcels_due = max(self._parcels_due, sent_before + 1)
        else:
            self.run_state.hand_in(job.members, result.state)
            for notice in result.notices:
                idle_gpu.warn_once(notice)
        is_due = self.run_state.is_due(job.members)
        return [job.part(is_due)] if is_due.any() else []

    def _submit(self, job: Job) -> _Future:
        run_state, parcel = self.run_state, self.parcel
        thread = replace(CPU, memory=self.hardware.memory, threads=self.hardware.threads)
        on_cpu = (job.offers[CPU].group, thread) if CPU in job.offers else None
        recipes, state = run_state.check_out(job.members)
        engine = run_state.planner.forced
        leg = Leg(recipes, state, run_state.scoring, on_cpu, self.hardware, engine, LEG_SECONDS)
        if self._parcels_sent < self._parcels_due:
            self._parcels_sent += 1
        elif self.token:
            parcel = None
        options = {"pure": False} if _is_dask(self.executor) else {}
        return self.executor.submit(run_leg, leg, self.token, parcel, **options)


def _share(client: Any, parcel: bytes) -> _Future:
    """Share the data as a task's result, which Dask, unlike scattered data, can make again."""
    import dask

    with dask.config.set({"distributed.admin.large-graph-warning-threshold": 2**62}):
        return client.submit(_unpack, parcel, pure=False)
