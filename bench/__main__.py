"""Runs the benchmark and prints Markdown tables. docs/performance.md gives the method."""

import argparse
import os

from bench import features, scale
from bench.timing import describe_machine, print_head, print_row, train
from bench.workloads import WORKLOADS

CHECKS = {
    check.__name__: check
    for check in (
        *(scale.cold, scale.members, scale.threads, scale.memmap, scale.folds),
        *(features.realistic, features.keys, features.prediction, features.moves, features.files),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--only", nargs="+", choices=[*WORKLOADS, "spread", *CHECKS], metavar="PART"
    )
    options = parser.parse_args()
    parts = options.only or [*WORKLOADS, "spread", *(CHECKS if options.device == "cpu" else ())]
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card

    from bench import contest

    print(describe_machine(options.device))
    train(WORKLOADS["micro"].mlps(), *WORKLOADS["micro"].data())  # compiles the fused kernel
    if workloads := [part for part in parts if part in WORKLOADS]:
        contest.contest(workloads, options.device, options.repeats)
    if "spread" in parts:
        contest.spread(options.device, options.repeats)
    if checks := [CHECKS[part] for part in parts if part in CHECKS]:
        print_head("Other figures", ["what", "measured", "target"])
        for check in checks:
            for row in check(options.repeats):
                print_row(*row)


if __name__ == "__main__":
    main()
