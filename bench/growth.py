"""Ten times the size along one axis at a time, refusals past the memory, and wide frames."""

import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from sklearn.model_selection import LeaveOneOut

import vmapnets as vn
from bench.scale import Rows
from bench.timing import in_new_process, medians, train

CAP, ADDRESS_SPACE = 50 * 10**6, 4 * 10**9

Call = dict[str, Any]


def _call(rows: int = 4000, columns: int = 10, **changes: Any) -> Call:
    X = np.random.default_rng(0).normal(size=(rows, columns))
    mlps = vn.grid(hidden=16, lr=[0.003, 0.01], epochs=3, seed=range(4))
    return {"mlps": mlps, "X": X, "y": X[:, 0] ** 2, "validation": "auto"} | changes


def _codes(rows: int, count: int) -> np.ndarray:
    return np.random.default_rng(1).permutation(rows) % count


def _levels(count: int, rows: int = 20_000) -> Call:
    return _call(rows, X=pd.DataFrame({"code": pd.Categorical(_codes(rows, count))}))


def _targets(count: int) -> Call:
    return _call(1000, y=np.random.default_rng(1).normal(size=(1000, count)), per_target=True)


def _shapes(count: int) -> Call:
    widths = np.random.default_rng(1).integers(8, 64, (count, 2))
    return _call(1000, mlps=vn.grid(hidden=list(map(tuple, widths)), epochs=3))


def _planned(epochs: int) -> Call:
    mlps = vn.grid(hidden=8, lr=0.03, epochs=epochs, patience=5, seed=range(1000))
    return _call(200, mlps=mlps, y=np.random.default_rng(1).normal(size=200))


# The usual size, and the call of any size. The work is in proportion, except for planned epochs.
AXES: dict[str, tuple[int, Callable[[int], Call]]] = {
    "rows": (100_000, _call),
    "columns": (1000, lambda count: _call(2000, count)),
    "levels": (300, _levels),
    "classes": (100, lambda count: _call(20_000, y=_codes(20_000, count), task="classification")),
    "targets": (200, _targets),
    "keys": (500, lambda count: _call(100 * count, per=_codes(100 * count, count))),
    "folds": (10, lambda count: _call(20_000, cv=count)),
    "shapes": (500, _shapes),
    "planned epochs": (20_000, _planned),
}

# Calls that 4 GB cannot hold.
TOO_LARGE: dict[str, Callable[[], Call]] = {
    "rows": lambda: _call(X=np.broadcast_to(np.int8(1), (10**9, 10))),
    "columns": lambda: _call(100, 200_000, mlps=vn.grid(hidden=2000, seed=range(4))),
    "levels": lambda: _levels(50_000, 200_000) | {"per": _codes(200_000, 10_000)},
    "classes": lambda: _call(
        200_000, y=_codes(200_000, 20_000), task="classification", metric="f1_macro"
    ),
    "targets": lambda: _targets(5000) | {"mlps": vn.grid(seed=range(100))},
    "keys": lambda: _call(10**6, per=_codes(10**6, 500_000), mlps=vn.grid(seed=range(10))),
    "folds": lambda: _call(30_000, cv=LeaveOneOut()),
    "shapes": lambda: _call(mlps=vn.grid(hidden=[(width, width) for width in range(1000, 3000)])),
    "planned epochs": lambda: _planned(10**8) | {"validation": None},
}


def growth(repeats: int) -> Rows:
    for axis, (usual, make) in AXES.items():
        calls = {str(size): make(size) for size in (usual, 10 * usual)}
        runs = {size: partial(_study_and_use, call) for size, call in calls.items()}
        small, large = medians(runs, repeats)
        (few, _), (peak, kept) = map(_allocated, calls.values())
        figure = (
            f"{large:.2f} s, {large / small:.1f} times; {peak / 1e6:.0f} MB, {peak / few:.1f} "
            f"times, of which {(peak - kept) / 1e6:.0f} MB are not the Study's"
        )
        yield f"{10 * usual:,} {axis} against {usual:,}", figure, "10 times; 50 MB"


def refusals(repeats: int) -> Rows:
    for axis in TOO_LARGE:
        code = f"from bench import growth; growth._refuse({axis!r})"
        yield f"too many {axis} for 4 GB", in_new_process(code)[1].strip(), "under 2 s"


def frames(repeats: int) -> Rows:
    X = np.random.default_rng(0).normal(size=(50, 20_000))
    frame = pd.DataFrame(X).add_prefix("gene")
    net, row = train(vn.MLP(hidden=4, epochs=1), frame, X[:, 0])[0], frame[:1]
    rows = {"an array": X[:1], "pandas": row, "Polars": pl.from_pandas(row), "Arrow": pa.table(row)}
    times = medians({name: partial(net.predict, row) for name, row in rows.items()}, 3 * repeats)
    figure = ", ".join(f"{name} {t * 1e3:.1f} ms" for name, t in zip(rows, times, strict=True))
    yield "predicting one row of 20,000 columns", figure, ""


def _study_and_use(call: Call) -> None:
    """On one thread, since the cap leaves room for fewer where members are large."""
    study, per = train(**call, memory=CAP, threads=1), call.get("per")
    study.summary()
    study.ensemble(greedy=True).predict(call["X"][:1000], None if per is None else per[:1000])


def _allocated(call: Call) -> tuple[int, int]:
    """The most bytes during `train`, and those that the Study keeps. The kernel allocates none."""
    tracemalloc.start()
    study = train(**call, memory=CAP)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del study
    return peak, kept


def _refuse(axis: str) -> None:
    import resource  # Windows lacks it.

    call = TOO_LARGE[axis]()
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    started = time.perf_counter()
    try:
        train(**call)
    except MemoryError as error:
        print(f"{time.perf_counter() - started:.2f} s: {str(error).partition('. ')[0]}")
