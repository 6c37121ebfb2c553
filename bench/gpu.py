"""`make gpu`: times, checks and tests the GPU engines, the most telling steps first.

Each step, and each contender of the benchmark, is a process with a time limit of its own. One that
fails, hangs or lacks a package therefore loses only its own results.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from bench import contest
from bench.timing import print_head, print_row
from bench.workloads import LONG, WORKLOADS

_FIRST = ["tiny-long", "micro-long", "small-long", "tiny", "micro", "small"]
_LATER = ["mixed", "medium-long", "large-long"]
_LIMIT = "from bench.contest import print_limit; print_limit('gpu')"


class Step(NamedTuple):
    name: str
    seconds: float  # after which it is stopped
    arguments: list[str]  # of Python


def steps(bench_options: list[str]) -> Iterator[Step]:
    bench = ["-m", "bench", "--device", "gpu", *bench_options]
    tests = ["-m", "pytest", "-v", "-m", "gpu", "tests"]
    needs_the_card_alone = "takes_no_gpu_memory"

    def timing(workloads: list[str], *more: str) -> list[Step]:
        names = [n for w in workloads for n in contest.contenders((WORKLOADS | LONG)[w], "gpu")]
        return [
            Step(
                f"{name} on {workloads[0]} and others",
                90,
                [*bench, *more, "--contenders", name, "--only", *workloads],
            )
            for name in dict.fromkeys(names)
        ]

    cuda, *others = timing(_FIRST)
    yield cuda
    yield Step("the check", 240, ["-m", "vmapnets", "check"])
    yield from others
    yield Step("the tests", 300, [*tests, "-n", "auto", "-k", f"not {needs_the_card_alone}"])
    yield from timing(_LATER, "--repeats", "1")
    for part in ("call", "restart", "networks"):
        yield Step(part, 120, [*bench, "--repeats", "1", "--only", part])
    yield Step("the matrix-product limit", 60, ["-c", _LIMIT])
    yield Step("the test of GPU memory", 120, [*tests, "-k", needs_the_card_alone])


def run_all(chosen: list[Step], seconds: float) -> dict[str, str]:
    """Return how each step ended. Those that would begin after `seconds` are not run."""
    end, outcomes = time.monotonic() + seconds, {}
    for step in chosen:
        left = end - time.monotonic()
        outcomes[step.name] = _run(step, min(step.seconds, left)) if left > 0 else "no time left"
    return outcomes


def _run(step: Step, seconds: float) -> str:
    print(f"\n## {step.name}", flush=True)
    process = psutil.Popen([sys.executable, "-u", *step.arguments], stdin=subprocess.DEVNULL)
    try:
        status = process.wait(seconds)
    except psutil.TimeoutExpired:
        for each in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
        return f"stopped after {seconds:.0f} s"
    return f"failed with the status {int(status)}" if status else "ok"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--seconds", type=float, default=470, help="for all steps together")
    parser.add_argument("--rehearse", action="store_true", help="shrink the contested workloads")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (record := Path(folder, "timings.jsonl")).touch()
        chosen = steps(["--record", str(record), *["--rehearse"] * options.rehearse])
        outcomes = run_all(list(chosen), options.seconds)
        print("\n## Summary")
        contest.print_recorded(record)
    print_head("Steps", ["step", "outcome"])
    for row in outcomes.items():
        print_row(*row)
    sys.exit(any(outcome != "ok" for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
