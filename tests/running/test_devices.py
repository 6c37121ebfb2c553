"""Several devices, memory, threads and large data. XLA's host devices stand in for GPUs."""

import threading
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import joblib
import numpy as np
import optax
import pytest

import vmapnets as vn
from tests.support import assert_same_members, regression, run_python, train
from vmapnets._data import matrices
from vmapnets._engines.fused import workspace
from vmapnets._engines.stacked import devices
from vmapnets._engines.stacked.tiles import Tile
from vmapnets._run import job_run
from vmapnets._run.planning import planner
from vmapnets._run.planning import queue as jobs

X, Y = regression(200)
STACK = vn.grid(hidden=(18, 18), activation="tanh", epochs=4, seed=range(24))


def hosts():
    return jax.devices("cpu")


@pytest.mark.slow
def test_two_devices_and_the_threads_drain_one_queue(monkeypatch):
    monkeypatch.setattr(jobs, "JOB_SECONDS", 0)
    steps, run = Counter(), job_run.JobRun.run

    def counting(self, go_on):
        state = run(self, go_on)
        taken = state.progress["updates"] - self.trainer.start.progress["updates"]
        steps.update(
            dict(zip(self.trainer.recipes["rng_key"].tolist(), taken.tolist(), strict=True))
        )
        return state

    monkeypatch.setattr(job_run.JobRun, "run", counting)
    study = train(STACK, X, Y, device=[*hosts(), "cpu"], threads=2)
    assert set(study.table()["device"]) == {"cpu:0", "cpu:1", "cpu"}
    assert list(steps.values()) == [4 * 3] * len(STACK)
    assert_same_members(study, train(STACK, X, Y), 1e-4)


def failing_above(monkeypatch, largest, after=0):
    """Make the device run out of memory for tiles above `largest`, `after` some good calls."""
    real, sizes = Tile.train, []

    def train(self, lengths):
        sizes.append(self.programs.tile)
        if sizes[-1] > largest and len(sizes) > after:
            with devices.reporting_memory():
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return real(self, lengths)

    monkeypatch.setattr(Tile, "train", train)
    return sizes


@pytest.mark.slow
def test_out_of_memory_halves_the_stack_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(job_run, "ROUND_SECONDS", 0)
    sizes = failing_above(monkeypatch, 8, after=2)
    study = train(STACK, X, Y, device=hosts()[0], threads=1)
    assert sizes[0] > 8 >= sizes[-1]
    assert_same_members(study, train(STACK, X, Y), 1e-4)


def test_a_device_with_no_room_at_all_leaves_the_work_to_the_cpu(monkeypatch):
    failing_above(monkeypatch, 0)
    study = train(STACK[:4], X, Y, device=[hosts()[0], "cpu"])
    assert set(study.table()["device"]) == {"cpu"}
    assert_same_members(study, train(STACK[:4], X, Y), 1e-4)
    with pytest.raises(MemoryError, match="cpu:0 is out of memory"):
        train(STACK[:4], X, Y, device=hosts()[0])


def test_data_too_large_for_a_device_goes_to_the_cpu_and_the_plan_says_why():
    x, y = regression(40_000)
    table = vn.plan(STACK, x, y, device=[hosts()[0], "cpu"], memory="1MB").table()
    assert set(table["device"]) == {"cpu"}
    assert table["reason"].str.contains("too large for cpu:0").all()
    with pytest.raises(MemoryError, match="too large for cpu:0"):
        train(STACK, x, y, device=hosts()[0], memory="1MB")


# The cap takes the narrow networks out of their lanes, which changes their rounding.
@pytest.mark.parametrize(("hidden", "tolerance"), [((18, 18), 0), ((4,) * 12, 1e-5)])
def test_a_memory_cap_cuts_the_work_into_parts(hidden, tolerance):
    mlps = [replace(mlp, hidden=hidden) for mlp in STACK]
    table = vn.plan(mlps, X, Y, device="cpu", threads=1, memory="20kB").table()
    assert table["memory"].max() <= 20e3
    assert table["members"].sum() == len(STACK)
    assert_same_members(train(mlps, X, Y, memory="20kB"), train(mlps, X, Y), tolerance)
    with pytest.raises(MemoryError, match="One member needs"):
        train(STACK, X, Y, memory="1kB")


def test_the_plan_trains_nothing_and_gives_reasons(monkeypatch):
    monkeypatch.setattr(job_run, "JobRun", None)
    mlps = [*STACK, vn.MLP(optimizer=optax.lion), *vn.grid(hidden=2, seed=range(64))]
    table = vn.plan(mlps, X, Y, device="cpu").table()
    assert list(table) == ["engine", "device", "shape", "members", "memory", "reason"]
    assert table.groupby("engine")["members"].sum().to_dict() == {"fused": 88, "stacked": 1}
    reasons = dict(zip(table["shape"], table["reason"], strict=True))
    assert "cannot run the optimizer 'lion'" in reasons["4-64-64-1"]
    assert "each vector lane" in reasons["4-2-1"]


def test_one_huge_network_gets_all_the_cores_once_that_repays_a_compile():
    def engine(epochs):
        mlp = vn.MLP(hidden=(1024, 1024), batch_size=256, epochs=epochs)
        return vn.plan(mlp, *regression(2000), device="cpu", threads=16).table()["engine"].item()

    assert (engine(1), engine(500)) == ("fused", "stacked")


def test_many_huge_networks_of_different_shapes_get_a_core_each():
    shapes = [(width, width) for width in (512, 768, 1024, 1536)]
    mlps = vn.grid(hidden=shapes, activation=["relu", "tanh"], batch_size=256, seed=range(4))
    table = vn.plan(mlps, *regression(20_000), device="cpu", threads=16).table()
    assert set(table["engine"]) == {"fused"}


def test_jobs_for_a_named_cpu_device_are_as_small_as_a_threads():
    mlps = vn.grid(hidden=(256, 256), seed=range(300))
    assert vn.plan(mlps, X, Y, device=hosts()[0]).table()["memory"].max() <= 2**26


def test_near_shapes_share_a_stack_and_far_ones_do_not():
    mlps = vn.grid(hidden=[(30, 30), (32, 28), (500, 500)], epochs=500, seed=range(100))
    table = vn.plan(mlps, X, Y, device="cpu", engine="stacked").table()
    assert {shape.split()[-1] for shape in table["shape"]} == {"4-32-30-1", "4-500-500-1"}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("short", [0, 1e9], ids=["a job for each", "one job for all"])
def test_threads_is_obeyed(monkeypatch, threads, short):
    monkeypatch.setattr(jobs, "JOB_SECONDS", 0)
    monkeypatch.setattr(workspace, "_WORK_FOR_A_THREAD", 1)
    monkeypatch.setattr(planner, "_SHORT_SECONDS", short)
    seen, call, all_there = set(), workspace.Workspace.call, threading.Barrier(threads)

    def watched(self, *arguments):
        if threading.current_thread() not in seen:
            seen.add(threading.current_thread())
            all_there.wait(60)
        call(self, *arguments)

    monkeypatch.setattr(workspace.Workspace, "call", watched)
    train(STACK, X, Y, threads=threads)
    assert len(seen) == threads


@pytest.mark.slow
@pytest.mark.linux
def test_the_stacked_engine_opens_no_other_back_end_and_obeys_threads():
    code = """
import contextlib, os, pathlib
from tests.support import *
train(vn.MLP(hidden=(), epochs=1), *regression(), engine="stacked", threads=1)
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized() and "PJRT_NPROC" not in os.environ
names = []
for task in pathlib.Path("/proc/self/task").iterdir():
    with contextlib.suppress(OSError):  # a worker thread may be just ending
        names.append((task / "comm").read_text())
print(sum("Eigen" in name for name in names))
"""
    assert int(run_python(code).stdout) <= 1


def test_train_may_be_called_from_threads_and_joblib_workers():
    calls = [(STACK[i : i + 6], X, Y + i) for i in range(4)]
    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(lambda call: train(*call), calls))
    in_workers = joblib.Parallel(2)(joblib.delayed(train)(*call) for call in calls)
    for call, *studies in zip(calls, threaded, in_workers, strict=True):
        for study in studies:
            assert_same_members(study, train(*call))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_large_memmap_is_read_in_place(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(matrices, "_LARGE_BYTES", 2**20)
    x = np.random.default_rng(0).normal(size=(40_000, 128)).astype(dtype)
    x[::7, 3] = np.nan
    np.save(tmp_path / "X.npy", x)
    mlp, y = vn.MLP(hidden=(), optimizer="sgd", batch_size=2048, epochs=1), x[:, 0].copy()
    expected = train(mlp, x, y)
    for engine in ("fused", "stacked"):
        mapped = np.load(tmp_path / "X.npy", "r")
        train(replace(mlp, seed=1), mapped, y, engine=engine)  # compiling is not the data's doing
        tracemalloc.start()
        study = train(mlp, mapped, y, engine=engine)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < x.nbytes / 2
        assert_same_members(study, expected, 1e-4)
