"""What can be told about the GPU path without a card. None of it is a time on a GPU.

XLA compiles for a card from its description alone, given JAX's CUDA plug-in, and NVRTC needs
no driver: `make cardless`.
"""

import argparse
import os
import re
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
from jax.experimental import topologies

import vmapnets as vn
from bench import networks, resources, traffic
from bench.peers import recipe
from bench.timing import in_turn, print_head, print_row, train
from bench.workloads import WORKLOADS, Workload
from vmapnets._data.splits import VALIDATION
from vmapnets._engines.stacked.compiled import Programs
from vmapnets._engines.stacked.options import GPU_OPTIONS, GRAPHS

# An H200, with the figures of XLA's own list of cards. Under a driver older than 12.3, which is
# what XLA assumes if it is not told, loops stay out of CUDA graphs.
_CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 141 * 2**30,
    "memory_bandwidth": 48 * 10**11,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
}
_LAUNCH = re.compile(r"( *)\d+: k(\w+)")
_NOT_LAUNCHES = {"While", "Sequential", "CommandBuffer"}


class Built(NamedTuple):
    seconds: float  # of tracing, lowering and compiling
    step_launches: int


def host_report(names: list[str], repeats: int) -> None:
    columns = ["workload", "keep", "host, ms", "executions", "waits", "kB sent", "kB fetched"]
    print_head("The host's part of a warm call, with the device's results replayed", columns)
    for workload in map(WORKLOADS.__getitem__, names):
        for keep in ("all", "weights", "scores"):
            options = workload.arguments | {"device": traffic.stand_in_gpu(), "keep": keep}
            call = partial(train, workload.mlps(), *workload.data(), **options)
            with traffic.watched() as seen:
                call()
            ((seconds, _),) = in_turn({"": partial(traffic.replayed, call, seen)}, repeats).values()
            sizes = (f"{size / 1e3:,.0f}" for size in (seen.sent, seen.fetched))
            print_row(
                workload.name, keep, f"{seconds * 1e3:.1f}", len(seen.results), seen.waits, *sizes
            )


def program_report(names: list[str]) -> None:
    columns = ["workload", "launches a step", "the recipe's"]
    columns += ["compile, s: start, train, judge", "the recipe's"]
    print_head("Compiled for an H200, one after another and without autotuning", columns)
    card = _absent_card()
    for workload in map(WORKLOADS.__getitem__, names):
        depth = max(map(len, workload.hidden))
        programs = _programs([m for m in workload.mlps() if len(m.hidden) == depth], workload)
        theirs = _build(partial(recipe.traced, workload, card), {})
        launches, seconds = _build_ours(programs, card)
        print_row(workload.name, launches, theirs.step_launches, seconds, f"{theirs.seconds:.1f}")
    for network in networks.NETWORKS:
        _, seconds = _build_ours(_programs(networks.mlps(network), networks.WORKLOAD), card)
        print_row(f"custom `{network.name}`", "-", "-", seconds, "-")


def _build_ours(programs: Programs, card: Any) -> tuple[int, str]:
    """The launches of a step, and the seconds to compile each program."""
    start, training, judge = (
        _build(partial(programs.trace, name, VALIDATION, card), GPU_OPTIONS[GRAPHS])
        for name in ("first_state", "train", "judge")
    )
    return training.step_launches, ", ".join(f"{b.seconds:.1f}" for b in (start, training, judge))


def _absent_card() -> Any:
    fields = " ".join(f"{name}: {value}" for name, value in _CARD.items())
    description = (
        f'platform_name: "CUDA" device_description_str: "NVIDIA H200" gpu_device_info {{{fields}}}'
        " runtime_version {major: 13} dnn_version_info {major: 9 minor: 12}"
    )
    options = {"target_config": description, "topology": "1x1x1"}
    return topologies.get_topology_desc(platform="cuda", **options).devices[0]


def _programs(mlps: list[vn.MLP], workload: Workload) -> Programs:
    """Those of the first stack that a call would open on a GPU. Nothing is compiled or run."""

    class Opened(BaseException):  # an Exception would be taken for a fault of the card
        pass

    def stop(programs: Programs) -> None:
        raise Opened(programs)

    try:
        with patch.object(Programs, "compile_ahead", stop):
            train(mlps, *workload.data(), **workload.arguments, device=traffic.stand_in_gpu())
    except Opened as opened:
        return opened.args[0]
    raise RuntimeError(f"{workload.name} opened no stack.")


def _build(trace: Any, options: dict[str, Any]) -> Built:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        trace().lower().compile(options | {"xla_dump_to": folder})
        seconds = time.perf_counter() - started
        # The longest name is that of the list after XLA's last pass over it.
        listing = max(Path(folder).glob("*thunk_sequence*.txt"), key=lambda path: len(path.name))
        return Built(seconds, _step_launches(listing.read_text()))


def _step_launches(listing: str) -> int:
    """Kernels, products and copies in the most deeply indented loop, its condition included."""
    found = [match.groups() for match in map(_LAUNCH.match, listing.splitlines()) if match]
    by_indent = Counter(len(indent) for indent, kind in found if kind not in _NOT_LAUNCHES)
    return by_indent[max(by_indent)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cardless", description=__doc__)
    sized = [name for name, workload in WORKLOADS.items() if workload.is_contested]
    parser.add_argument("--host", nargs="*", choices=WORKLOADS, default=["call", "tiny"])
    parser.add_argument("--programs", nargs="*", choices=sized, default=sized)
    parser.add_argument("--blocks", nargs="*", choices=sized, default=sized)
    options = parser.parse_args()
    if options.blocks:
        resources.compiler_report()
        resources.block_report([WORKLOADS[name] for name in options.blocks])
    # The plug-in is registered, and no client of it is started.
    jax.config.update("jax_platforms", "cpu")
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    host_report(options.host, repeats=50)
    if options.programs:
        program_report(options.programs)


if __name__ == "__main__":
    main()
