"""How everything here is timed and printed."""

import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from statistics import median
from typing import Any

import vmapnets as vn
from vmapnets._engines.installation import driver, version


def train(mlps: Any, X: Any, y: Any, **arguments: Any) -> vn.Study:
    defaults = {"validation": None, "progress": False, "device": "cpu"}
    return vn.train(mlps, X, y, **(defaults | arguments))


def in_turn(
    runs: Mapping[str, Callable[[], Any]],
    repeats: int,
    warm: bool = True,
    before_each: Callable[[], None] = lambda: None,
) -> dict[str, tuple[float, Any]]:
    """Each run's median seconds and last result. They take turns, to share the noise.

    `before_each` is not timed.
    """
    times: dict[str, list[float]] = {name: [] for name in runs}
    results = {}
    for turn in range(repeats + warm):
        for name, run in runs.items():
            results.pop(name, None)
            before_each()
            started = time.perf_counter()
            results[name] = run()
            times[name] += [time.perf_counter() - started] * (turn >= warm)
    return {name: (median(times[name]), results[name]) for name in runs}


def medians(runs: Mapping[str, Callable[[], Any]], repeats: int) -> list[float]:
    return [seconds for seconds, _ in in_turn(runs, repeats).values()]


def in_new_process(code: str, **environment: str) -> tuple[float, str]:
    """The seconds from start to exit, and what it printed."""
    started = time.perf_counter()
    result = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[1],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return time.perf_counter() - started, result.stdout


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(title: str, columns: Iterable[str]) -> None:
    names = list(columns)
    print(f"\n### {title}\n")
    print_row(*names)
    print_row(*["---"] * len(names))


def describe_machine(device: str) -> str:
    processor = platform.processor() or platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        names = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        processor = names[0].partition(":")[2].strip() if names else processor
    parts = [f"{os.cpu_count()} cores of {processor}", f"Python {platform.python_version()}"]
    packages = ("jax", "numba", "torch", "scikit-learn")
    parts += [f"{name} {version(name) or 'missing'}" for name in packages]
    if device == "gpu":
        parts = [*(found.cards if (found := driver()) else ["no NVIDIA card"]), *parts]
    return ", ".join(parts)
