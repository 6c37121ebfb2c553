"""vmapnets against its peers, on each workload. A peer is imported only if it takes part."""

import json
import operator
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.peers import Device, Run, limit
from bench.timing import in_turn, print_head, print_row, train
from bench.workloads import SPREAD, WORKLOADS, Workload

# Peers too slow to run whole are timed on this many members, and their times scaled up.
_SKLEARN_MEMBERS = {"micro": 4, "tiny": 12, "small": 16, "medium": 8, "large": 4, "mixed": 16}
_MEMBERS_COMPILED_SINGLY = 2
# The arguments of `vn.train` for each of our own contenders.
_OURS: dict[Device, dict[str, dict[str, str]]] = {
    "cpu": {"stacked": {"engine": "stacked"}, "auto": {}},
    "gpu": {
        "cuda": {"device": "gpu", "engine": "cuda"},
        "cpu": {},
        "gpu": {"device": "gpu"},
        "auto": {"device": "auto"},
        "stacked": {"device": "gpu", "engine": "stacked"},
    },
}


class Contender(NamedTuple):
    prepare: Callable[[], Callable[[], Any]]  # returns the call that is timed
    share: float = 1.0  # of the members that it trains


class Timing(NamedTuple):
    workload: str
    contender: str
    is_ours: bool
    share: float
    seconds: float  # for all members
    loss: float
    flops: int


def contest(
    workloads: list[Workload],
    device: Device,
    repeats: int,
    names: list[str] | None = None,
    record: Path | None = None,
) -> None:
    """Time the named contenders, or all. A workload is printed and recorded once it is done."""
    ceiling = None if names else print_limit(device)
    _print_head(ceiling)
    fields = {
        w: {name: each for name, each in contenders(w, device).items() if name in (names or [name])}
        for w in workloads
    }
    runs = {w: {name: each.prepare() for name, each in own.items()} for w, own in fields.items()}
    if device == "gpu":
        _compile_side_by_side([own for w, own in runs.items() if w.name != "mixed"])
    for workload, field in fields.items():
        timings = []
        if workload.name == "mixed":  # which is about compiling, so nothing is warm
            timed = in_turn(runs[workload], repeats, warm=False, before_each=_forget_programs)
        else:
            timed = in_turn(runs[workload], repeats)
        for name, (seconds, result) in timed.items():
            is_ours, share = name in _OURS[device], field[name].share
            loss = float(result.table()["train_loss"].mean() if is_ours else result)
            timings.append(
                Timing(workload.name, name, is_ours, share, seconds / share, loss, workload.flops)
            )
        _print_rows(timings, ceiling)
        if record:
            with record.open("a") as file:
                file.writelines(f"{json.dumps(timing)}\n" for timing in timings)


def print_limit(device: Device) -> float:
    ceiling = limit.flops_per_second(device)
    print(f"\nMatrix-product limit: {ceiling / 1e9:,.0f} GFLOP/s")
    return ceiling


def print_recorded(record: Path) -> None:
    """Compare the contenders that several processes have timed."""
    timings = [Timing(*json.loads(line)) for line in record.read_text().splitlines()]
    _print_head(None)
    for workload in dict.fromkeys(timing.workload for timing in timings):
        _print_rows([timing for timing in timings if timing.workload == workload], None)


def _print_head(ceiling: float | None) -> None:
    columns = ["workload", "contender", "seconds", "final loss", "times the fastest peer's speed"]
    print_head("Against other ways", [*columns, "of the limit" if ceiling else "GFLOP/s"])


def _print_rows(timings: list[Timing], ceiling: float | None) -> None:
    """They are all of one workload."""
    fastest = min((timing.seconds for timing in timings if not timing.is_ours), default=None)
    for timing in timings:
        rate = timing.flops / timing.seconds
        print_row(
            timing.workload,
            timing.contender + f" (timed on {timing.share:.1%})" * (timing.share < 1),
            f"{timing.seconds:.3g}",
            f"{timing.loss:.3f}",
            f"{fastest / timing.seconds:.2f}" if fastest else "-",
            f"{rate / ceiling:.1%}" if ceiling else f"{rate / 1e9:,.1f}",
        )


def _compile_side_by_side(fields: list[dict[str, Callable[[], Any]]]) -> None:
    """One after another, the warm-up calls would take most of the run."""
    with_jax = [
        run for runs in fields for n, run in runs.items() if n.startswith(("stacked", "recipe"))
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(operator.call, with_jax))


def spread(device: Device, repeats: int) -> None:
    """Many shapes from small to large, on the CPU, the GPU and both."""
    places = ["cpu", "gpu", "auto"] if device == "gpu" else ["cpu"]
    call = partial(train, SPREAD.mlps(), *SPREAD.data(), keep="weights")
    runs = {place: partial(call, device=place) for place in places}
    cold = in_turn(runs, 1, warm=False) if device == "gpu" else {}
    print_head("spread", ["device", "seconds", "first call", "final loss", "members on the GPU"])
    for place, (seconds, study) in in_turn(runs, repeats, warm=False).items():
        table, first = study.table(), f"{cold[place][0]:.3g}" if cold else "-"
        print_row(
            place,
            f"{seconds:.3g}",
            first,
            f"{table['train_loss'].mean():.3f}",
            np.sum(table["device"] != "cpu"),
        )


def contenders(workload: Workload, device: Device) -> dict[str, Contender]:
    """Ours come first. Nothing is imported or compiled until a contender is prepared."""
    ours = {name: partial(_ours, workload, where) for name, where in _OURS[device].items()}
    return {name: Contender(prepare) for name, prepare in ours.items()} | _peers(workload, device)


def _ours(workload: Workload, where: dict[str, str]) -> Callable[[], Any]:
    run = partial(train, workload.mlps(), *workload.data(), **where)
    if workload.name == "mixed":
        # The fused and cuda kernels serve every shape, so only JAX's compiles count there.
        micro = WORKLOADS["micro"].subset(2)
        train(micro.mlps(), *micro.data(), **where)
    return run


def _forget_programs() -> None:
    """Make JAX compile anew whatever it has compiled so far."""
    import jax

    from vmapnets._engines.stacked import cache

    cache.clear()
    jax.clear_caches()


def _peers(workload: Workload, device: Device) -> dict[str, Contender]:
    def peer(module: str, members: int = workload.members, **options: bool) -> Contender:
        some = workload.subset(members)

        def prepare() -> Run:
            build = partial(import_module(f"bench.peers.{module}").prepare, some, **options)
            if module == "scikit":
                run = build("cpu")
                if workload.name == "mixed":
                    run()  # starts its worker processes
                return run
            return (lambda: build(device)()) if workload.name == "mixed" else build(device)

        return Contender(prepare, some.members / workload.members)

    few = _SKLEARN_MEMBERS[workload.name.removesuffix("-long")] * (8 if device == "gpu" else 1)
    if workload.name == "mixed":
        singly = _MEMBERS_COMPILED_SINGLY * (4 if device == "gpu" else 1)
        return {
            "sklearn": peer("scikit", few),
            "recipe, by shape": peer("recipe", singly, shared_order=True),
            "recipe, padded": peer("recipe", shared_order=True, padded=True),
            "torch, by shape": peer("pytorch", singly),
        }
    peers = {"sklearn": peer("scikit", few)} if device == "cpu" else {}
    peers["recipe"] = peer("recipe")
    if workload.steps > 1:
        peers["recipe, shared order"] = peer("recipe", shared_order=True)
    return peers | {"torch": peer("pytorch")}
