"""vmapnets against its peers, on each workload."""

import operator
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

from bench.peers import Device, limit, pytorch, recipe, scikit
from bench.timing import in_turn, print_head, print_row, train
from bench.workloads import SPREAD, Workload
from vmapnets._engines.stacked import cache

# Peers too slow to run whole are timed on this many members, and their times scaled up.
_SKLEARN_MEMBERS = {"micro": 4, "tiny": 12, "small": 16, "medium": 8, "large": 4, "mixed": 16}
_MEMBERS_COMPILED_SINGLY = 2

Runs = dict[str, Callable[[], Any]]


def contest(workloads: list[Workload], device: Device, repeats: int) -> None:
    """A workload's rows are printed as soon as it is done."""
    ceiling = limit.flops_per_second(device)
    print(f"\nMatrix-product limit: {ceiling / 1e9:,.0f} GFLOP/s")
    columns = ["seconds", "final loss", "times the fastest peer's speed", "of the limit"]
    print_head("Against other ways", ["workload", "contender", *columns])
    fields = {w: (_ours(w, device), *_peers(w, device)) for w in workloads}
    if device == "gpu":
        _compile_side_by_side([o | p for w, (o, p, _) in fields.items() if w.name != "mixed"])
    for workload, (ours, peers, shares) in fields.items():
        # Compiling is what `mixed` is about, so there nothing is warm.
        timed = in_turn(ours | peers, repeats, warm=workload.name != "mixed")
        seconds = {name: time / shares.get(name, 1) for name, (time, _) in timed.items()}
        fastest = min(map(seconds.__getitem__, peers))
        for name, (_, result) in timed.items():
            loss = result.table()["train_loss"].mean() if name in ours else result
            part = f" (timed on {shares[name]:.1%})" if shares.get(name, 1) < 1 else ""
            print_row(
                workload.name,
                name + part,
                f"{seconds[name]:.3g}",
                f"{loss:.3f}",
                f"{fastest / seconds[name]:.2f}",
                f"{workload.flops / seconds[name] / ceiling:.1%}",
            )


def _compile_side_by_side(fields: list[Runs]) -> None:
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


def _ours(workload: Workload, device: Device) -> Runs:
    call = partial(train, workload.mlps(), *workload.data())
    if device == "cpu":
        runs = {"stacked": partial(call, engine="stacked"), "auto": call}
    else:
        runs = {
            "cuda": partial(call, device="gpu", engine="cuda"),
            "stacked": partial(call, device="gpu", engine="stacked"),
            "gpu": partial(call, device="gpu"),
            "cpu": call,
            "auto": partial(call, device="auto"),
        }
    return (
        {name: partial(_afresh, run) for name, run in runs.items()}
        if workload.name == "mixed"
        else runs
    )


def _afresh(run: Callable[[], Any]) -> Any:
    """Without the programs that JAX compiled earlier. The other engines' kernels serve all."""
    cache.clear()
    jax.clear_caches()
    return run()


def _peers(workload: Workload, device: Device) -> tuple[Runs, dict[str, float]]:
    few = _SKLEARN_MEMBERS[workload.name.removesuffix("-long")]
    some = workload.subset(few * (8 if device == "gpu" else 1))
    runs: Runs = {}
    if device == "cpu" or workload.name == "mixed":
        runs["sklearn"] = scikit.prepare(some, "cpu")
    shares = {"sklearn": some.members / workload.members}
    if workload.name != "mixed":
        runs["recipe"] = recipe.prepare(workload, device)
        if workload.steps > 1:
            runs["recipe, shared order"] = recipe.prepare(workload, device, shared_order=True)
        return runs | {"torch": pytorch.prepare(workload, device)}, shares
    runs["sklearn"]()  # starts its worker processes
    singly = workload.subset(_MEMBERS_COMPILED_SINGLY * (4 if device == "gpu" else 1))
    runs["recipe, by shape"] = lambda: recipe.prepare(singly, device, shared_order=True)()
    runs["recipe, padded"] = lambda: recipe.prepare(
        workload, device, shared_order=True, padded=True
    )()
    runs["torch, by shape"] = lambda: pytorch.prepare(singly, device)()
    return runs, shares | dict.fromkeys(
        ["recipe, by shape", "torch, by shape"], singly.members / workload.members
    )
