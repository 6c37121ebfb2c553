"""Start-up time, many members, many threads and much data. Each yields (what, figure, target)."""

import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

import vmapnets as vn
from bench.timing import in_new_process, in_turn, medians, train
from bench.workloads import WORKLOADS

Rows = Iterator[tuple[str, str, str]]

_MICRO = """
from bench.timing import train
from bench.workloads import WORKLOADS
train(WORKLOADS["micro"].mlps(), *WORKLOADS["micro"].data(), engine={engine!r})
"""
_TINY = """
from bench.timing import train
from bench.workloads import WORKLOADS
train(WORKLOADS["tiny"].mlps(), *WORKLOADS["tiny"].data(), engine={engine!r}, device={device!r})
"""


def call(repeats: int, device: str) -> Rows:
    workload = WORKLOADS["call"]
    run = partial(train, workload.mlps(), *workload.data(), **workload.arguments, device=device)
    for engine in ("cuda", "stacked") if device == "gpu" else ("auto",):
        (seconds,) = medians({engine: partial(run, engine=engine)}, 100 * repeats)
        yield f"call, {engine} on the {device.upper()}", f"{seconds * 1e3:.1f} ms", ""


def restart(repeats: int, device: str) -> Rows:
    if device == "gpu":
        code = _TINY.format(engine="cuda", device=device)
        seconds = median(in_new_process(code)[0] for _ in range(repeats))
        yield (
            "tiny in a new process, cuda, with CuPy's cache filled",
            f"{seconds:.1f} s",
            "under 3 s",
        )
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "JAX_COMPILATION_CACHE_DIR": folder,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        code = _TINY.format(engine="stacked", device=device)
        first, *later = (in_new_process(code, **settings)[0] for _ in range(1 + repeats))
    what = f"tiny in a new process, stacked on the {device.upper()}, with JAX's cache on"
    yield what, f"{median(later):.1f} s; {first:.1f} s while it is empty", ""


def cold(repeats: int) -> Rows:
    for engine, target in (("auto", "under 3 s"), ("stacked", "")):
        seconds = median(in_new_process(_MICRO.format(engine=engine))[0] for _ in range(repeats))
        yield f"micro in a new process, {engine}", f"{seconds:.2f} s", target
    with tempfile.TemporaryDirectory() as empty:
        seconds, _ = in_new_process(_MICRO.format(engine="auto"), NUMBA_CACHE_DIR=empty)
    yield "micro in a new process with an empty cache", f"{seconds:.1f} s", "under 40 s"


def members(repeats: int) -> Rows:
    for engine in ("auto", "stacked"):
        small, large, peak = _measured(f"_many_members({engine!r}, {repeats})")
        figure = f"{large:.2f} s, {large / small:.1f} times; {peak:.2f} GB"
        yield (
            f"100,000 micro members against 10,000, {engine}",
            figure,
            "at most 12 times, under 2 GB",
        )
    seconds, peak = _measured("_loss_map()")
    yield (
        "512 × 512 tiny networks, `keep='scores'`",
        f"{seconds:.0f} s, {peak:.2f} GB",
        "under 2 GB",
    )


def threads(repeats: int) -> Rows:
    call = partial(train, WORKLOADS["small"].mlps(), *WORKLOADS["small"].data())
    one, two = medians({str(n): partial(call, threads=n) for n in (1, 2)}, 2 * repeats + 1)
    yield "small, two threads against one", f"{one / two:.2f} times as fast", "at least 1.8"


def memmap(repeats: int) -> Rows:
    for dtype in ("float32", "float64"):
        with tempfile.TemporaryDirectory() as folder:
            seconds, added = _measured(f"_memmap_epoch({folder!r}, {dtype!r})")
        figure = f"{added * 1e3:.0f} MB of private memory, {seconds:.0f} s"
        yield f"an epoch over a 4 GB {dtype} memmap", figure, "under 500 MB"


def folds(repeats: int) -> Rows:
    (one,), (ten,) = (_measured(f"_folds({cv})") for cv in (None, 10))
    figure = f"{one * 1e3:.0f} MB and {ten * 1e3:.0f} MB"
    yield "memory added to a 400 MB X by one fold and by ten", figure, "no copy of X"


def _measured(call: str) -> list[float]:
    """Memory is measured in a process of its own."""
    return list(
        map(float, in_new_process(f"from bench import scale; print(*scale.{call})")[1].split())
    )


def _status(field: str) -> float:
    """A figure in GB from Linux's account of this process."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e9


def _private_growth(run: partial[vn.Study]) -> float:
    train(
        vn.MLP(epochs=1), *np.eye(2, 20).reshape(2, 20, 1), cv=2
    )  # imports are not the data's doing
    before, peak, done = _status("RssAnon"), [0.0], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            peak[0] = max(peak[0], _status("RssAnon"))

    (watcher := threading.Thread(target=watch)).start()
    try:
        run()
    finally:
        done.set()
        watcher.join()
    return peak[0] - before


def _many_members(engine: str, repeats: int) -> list[float]:
    micro = WORKLOADS["micro"]
    mlps = replace(micro, hidden=micro.hidden * 100).mlps()

    def run(count: int) -> None:
        train(mlps[:count], *micro.data(), engine=engine)

    run(10_000)
    timed = in_turn({str(n): partial(run, n) for n in (10_000, 100_000)}, repeats, warm=False)
    return [*(seconds for seconds, _ in timed.values()), _status("VmHWM")]


def _loss_map() -> list[float]:
    axes = {"lr": np.geomspace(1e-4, 0.1, 512), "weight_decay": np.geomspace(1e-3, 1, 512)}
    started = time.perf_counter()
    mlps = vn.grid(hidden=(16, 16), batch_size=32, epochs=2, **axes)
    train(mlps, *WORKLOADS["tiny"].data(), keep="scores").table()
    return [time.perf_counter() - started, _status("VmHWM")]


def _memmap_epoch(folder: str, dtype: str) -> list[float]:
    rng, path = np.random.default_rng(0), Path(folder) / "X.npy"
    rows = 4 * 10**9 // (64 * np.dtype(dtype).itemsize)
    X, y = np.lib.format.open_memmap(path, "w+", dtype, (rows, 64)), np.empty(rows, np.float32)
    for start in range(0, rows, 2**15):
        block = X[start : start + 2**15]
        block[:] = rng.random(block.shape, np.float32)
        y[start : start + 2**15] = block[:, :4].sum(axis=1)
    X.flush()
    mlps = vn.grid(hidden=(32,), batch_size=256, epochs=1, seed=[0, 1])
    started = time.perf_counter()
    added = _private_growth(partial(train, mlps, np.load(path, "r"), y, validation="auto"))
    return [time.perf_counter() - started, added]


def _folds(cv: int | None) -> list[float]:
    X = np.random.default_rng(0).random((200_000, 500), np.float32)
    return [_private_growth(partial(train, vn.MLP(hidden=8, epochs=1), X, X[:, 0].copy(), cv=cv))]
