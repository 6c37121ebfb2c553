"""Runs the benchmark and prints Markdown tables. docs/performance.md gives the method."""

import argparse
import os
from functools import partial

from bench import features, growth, networks, scale
from bench.timing import describe_machine, print_head, print_row, train
from bench.workloads import LONG, WORKLOADS

CONTESTED = {name: workload for name, workload in WORKLOADS.items() if workload.is_contested}
ON_ANY_DEVICE = {check.__name__: check for check in (scale.call, scale.restart, networks.networks)}
ON_THE_CPU = {
    check.__name__: check
    for check in (
        *(scale.cold, scale.members, scale.threads, scale.memmap, scale.folds),
        *(features.realistic, features.losses, features.encodings, features.keys),
        *(features.callbacks, features.prediction, features.moves, features.files),
        *(growth.growth, growth.refusals, growth.frames),
    )
}


def main() -> None:
    usual = [*CONTESTED, "spread", *ON_ANY_DEVICE]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--only", nargs="+", choices=[*usual, "long", *LONG, *ON_THE_CPU], metavar="PART"
    )
    options = parser.parse_args()
    device, repeats = options.device, options.repeats
    parts = options.only or [*usual, *(ON_THE_CPU if device == "cpu" else LONG)]
    parts = [name for part in parts for name in (LONG if part == "long" else [part])]
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card

    from bench import contest

    print(describe_machine(device), flush=True)
    train(WORKLOADS["micro"].mlps(), *WORKLOADS["micro"].data())  # compiles the fused kernel
    if device == "gpu":
        train(WORKLOADS["micro"].mlps(), *WORKLOADS["micro"].data(), device="gpu", engine="cuda")
    if workloads := [w for part in parts if (w := (CONTESTED | LONG).get(part))]:
        contest.contest(workloads, device, repeats)
    checks = ON_THE_CPU | {n: partial(check, device=device) for n, check in ON_ANY_DEVICE.items()}
    if chosen := [checks[part] for part in parts if part in checks]:
        print_head("Other figures", ["what", "measured", "target"])
        for check in chosen:
            for row in check(repeats):
                print_row(*row)
    if "spread" in parts:
        contest.spread(device, repeats)


if __name__ == "__main__":
    main()
