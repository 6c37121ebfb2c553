"""What `vn.plan` returns."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vmapnets._display import tables, views
from vmapnets._engines.device import CPU, Device
from vmapnets._engines.table import runs_on_the_cpu
from vmapnets._run.planning.jobs import Job
from vmapnets._run.planning.planner import Planner
from vmapnets._run.planning.queue import Queue
from vmapnets._run.run_state import RunState
from vmapnets._util.memory import size_text

if TYPE_CHECKING:
    import pandas as pd


class _Row(NamedTuple):
    engine: str
    device: str
    shape: str
    members: int
    memory: int
    reason: str


class Plan:
    """Where each job would go. It is a forecast: workers share the queue as they run."""

    def __init__(self, run_state: RunState) -> None:
        planner, workers = run_state.planner, run_state.planner.workers()
        takings = Queue(run_state.jobs(len(workers)), workers).forecast()
        takings.sort(key=lambda taking: workers.index(taking[0]))
        self._rows = [tuple(_row(jobs, worker.device, planner)) for worker, jobs in takings]

    def table(self) -> "pd.DataFrame":
        """A row for each job. `memory` is an estimate of its working memory, in bytes."""
        return tables.frame(
            {name: [row[i] for row in self._rows] for i, name in enumerate(_Row._fields)}
        )

    def _view(self) -> views.View:
        table = self.table()
        jobs, members = views.plural(len(table), "job"), int(table["members"].sum())
        heading = [f"Plan of {jobs} for {views.plural(members, 'member')}"]
        if table.empty:
            return views.View(heading, {})
        totals = table.groupby(["engine", "device", "reason"], sort=False, as_index=False).agg(
            jobs=("members", "size"), members=("members", "sum"), memory=("memory", "max")
        )
        columns = {name: views.cells(totals[name]) for name in ("engine", "device")}
        columns |= {name: [f"{n:,}" for n in totals[name]] for name in ("jobs", "members")}
        columns["largest job"] = [size_text(size) for size in totals["memory"]]
        columns["reason"] = views.cells(totals["reason"])
        return views.View(heading, columns)

    def __repr__(self) -> str:
        return views.as_text(*self._view())

    def _repr_html_(self) -> str:
        return views.as_html(*self._view())


def _row(jobs: list[Job], device: Device, planner: Planner) -> _Row:
    recipes = planner.recipes.take(np.concatenate([job.members for job in jobs]))
    group, architectures = jobs[0].offers[device].group, recipes.architectures
    widths = {architecture.widths for architecture in architectures}
    largest = max(architectures, key=lambda architecture: sum(architecture.widths))
    shape = largest.changed(widths=group.describe(device).padded_to or largest.widths).text
    shape = shape if len(widths) == 1 else f"{len(widths)} shapes up to {shape}"
    memory = sum(job.offers[device].bytes for job in jobs)
    reason = _reason(jobs[0], device, planner)
    return _Row(group.engine, device.name, shape, len(recipes), int(memory), reason)


def _reason(job: Job, device: Device, planner: Planner) -> str:
    reason, first = job.offers[device].group.describe(device).reason, planner.engines[0]
    if device != CPU:
        return "; ".join(filter(None, [reason, *_why_not_others(job, device, planner)]))
    if planner.forced != "auto":
        reason = f"engine={planner.forced!r} was asked for"
    elif refusal := first.refusals(planner.recipes.take(job.members[:1]), CPU)[0]:
        reason = f"the {first.name} engine {refusal}"
    elif planner.devices and len(job.offers) == 1:
        reason = "a thread is done with these sooner than a GPU would be, with any compile counted"
    return f"{reason}; {planner.no_gpu}" if planner.no_gpu else reason


def _why_not_others(job: Job, device: Device, planner: Planner) -> Iterator[str]:
    """Of the engines that are for GPUs alone, and would have had the first claim."""
    for engine in planner.engines:
        if engine.name == job.offers[device].group.engine:
            return
        if not runs_on_the_cpu(engine.name):
            yield planner.why_not(engine, job.members[:1])
