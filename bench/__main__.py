"""Runs the benchmark and prints Markdown tables. docs/performance.md gives the method."""

import argparse
import os
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from bench import contest
from bench.timing import describe_machine, print_head, print_row, train
from bench.workloads import LONG, WORKLOADS

CONTESTED = {name: workload for name, workload in WORKLOADS.items() if workload.is_contested}
# Each of these parts is a function of that name. Its module is imported only if it is chosen.
ON_ANY_DEVICE = {"call": "scale", "restart": "scale", "networks": "networks"}
ON_THE_CPU = {
    **dict.fromkeys(["cold", "members", "threads", "memmap", "folds"], "scale"),
    **dict.fromkeys(["realistic", "losses", "encodings", "keys"], "features"),
    **dict.fromkeys(["prediction", "moves", "files"], "features"),
    **dict.fromkeys(["learner", "callbacks"], "steps"),
    **dict.fromkeys(["datasets", "stack"], "member_axis"),
    **dict.fromkeys(["growth", "refusals", "frames"], "growth"),
}


def main() -> None:
    usual = [*CONTESTED, "spread", *ON_ANY_DEVICE]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--only", nargs="+", choices=[*usual, "long", *LONG, *ON_THE_CPU], metavar="PART"
    )
    parser.add_argument("--contenders", nargs="+", metavar="NAME", help="time only these")
    parser.add_argument("--record", type=Path, help="append the contenders' timings to this file")
    parser.add_argument("--rehearse", action="store_true", help="train two members for one epoch")
    options = parser.parse_args()
    device, repeats = options.device, options.repeats
    parts = options.only or [*usual, *(ON_THE_CPU if device == "cpu" else LONG)]
    parts = [name for part in parts for name in (LONG if part == "long" else [part])]
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card

    print(describe_machine(device), flush=True)
    if workloads := [w for part in parts if (w := (CONTESTED | LONG).get(part))]:
        if options.rehearse:
            workloads = [replace(workload.subset(2), epochs=1) for workload in workloads]
        contest.contest(workloads, device, repeats, options.contenders, options.record)
    modules = ON_ANY_DEVICE | ON_THE_CPU
    if chosen := [part for part in parts if part in modules]:
        if device == "cpu":
            train(WORKLOADS["micro"].mlps(), *WORKLOADS["micro"].data())  # loads the fused kernel
        print_head("Other figures", ["what", "measured", "target"])
        for part in chosen:
            measure = getattr(import_module(f"bench.{modules[part]}"), part)
            for row in measure(repeats, *[device] * (part in ON_ANY_DEVICE)):
                print_row(*row)
    if "spread" in parts:
        contest.spread(device, repeats)


if __name__ == "__main__":
    main()
