"""A learner's steps, and a callback's pauses. Each yields (what, figure, target)."""

import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

import vmapnets as vn
from bench.peers import recipe
from bench.scale import Rows
from bench.timing import medians, train
from bench.workloads import WORKLOADS

_WIDTHS = {1: 32, 10: 64, 100: 32, 1000: 16}  # by the number of members


def learner(repeats: int) -> Rows:
    """Every call gets the next 64 rows of `small`, as NumPy arrays."""
    for members, width in _WIDTHS.items():
        workload = replace(WORKLOADS["small"], hidden=((width, width),) * members, epochs=0)
        X, y = workload.data()
        batches = list(zip(np.split(X, workload.steps), np.split(y, workload.steps), strict=True))
        ours, theirs = train(workload.mlps(), X, y).learner(), recipe.Online(workload)
        calls = max(20, 2000 // members)

        def block(call: Callable[..., Any], batches: Any = batches, calls: int = calls) -> None:
            rows = cycle(batches)
            np.asarray([call(*next(rows)) for _ in range(calls)][-1])  # This waits for JAX.

        contenders = {
            "step": ours.step,
            "jitted step": lambda x, y, peer=theirs: np.asarray(peer.step(x, y)),
            "queued step": theirs.step,
            "forward": lambda x, _, own=ours: own(x),
            "jitted forward": lambda x, _, peer=theirs: np.asarray(peer.forward(x)),
        }
        found = medians(
            {name: partial(block, call) for name, call in contenders.items()}, 3 * repeats
        )
        step, waiting, queued, forward, jitted = (1e6 * seconds / calls for seconds in found)
        what = f"{members:,} of 16-{width}-{width}-1 on 64 rows"
        figure = f"{step:.0f} µs, {min(waiting, queued) / step:.1f} times as fast"
        yield f"`learner.step`, {what}, against a jitted vmap step", figure, "at least 1.5"
        figure = f"{forward:.0f} µs, {jitted / forward:.1f} times as fast"
        yield f"`learner(X)`, {what}, against a jitted forward pass", figure, "at least 1"


def _read_scores(study: vn.Study) -> None:
    study.table()


def callbacks(repeats: int) -> Rows:
    """Thirty epochs of each workload, and all of `micro`'s."""
    for name in ("micro", "tiny", "small", "medium", "mixed"):
        workload = replace(WORKLOADS[name], epochs=max(30, WORKLOADS[name].epochs))
        call = partial(train, workload.mlps(), *workload.data(), every=10)
        runs = {
            "plain": call,
            "watched": partial(call, callback=lambda study: None),
            "scored": partial(call, callback=_read_scores),
        }
        plain, *others = medians(runs, repeats)
        pauses = (1e3 * (seconds - plain) / (workload.epochs // 10) for seconds in others)
        figure = "{:.1f} ms; {:.1f} ms if it reads the table".format(*pauses)
        figure += f"; the run takes {plain:.2f} s without"
        yield f"a pause of `{name}` for a callback", figure, "3 ms" if name == "micro" else ""

    study = train(WORKLOADS["call"].mlps(), *WORKLOADS["call"].data())
    (seconds,) = medians({"net": partial(timeit.timeit, lambda: study[7], number=1000)}, repeats)
    yield "`study[i]`", f"{seconds * 1e3:.0f} µs", ""
