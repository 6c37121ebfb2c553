"""What `vn.plan` returns."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vmapnets._plan import costs
from vmapnets._plan.hardware import Worker
from vmapnets._plan.jobs import Job
from vmapnets._plan.planner import Planner
from vmapnets._plan.queue import Queue
from vmapnets._results import tables, views
from vmapnets._run.board import Board
from vmapnets._run.task import Placement
from vmapnets._settings.checks import size_text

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

    def __init__(self, board: Board) -> None:
        planner, due = board.planner, board.due(np.arange(len(board.state)))
        jobs = planner.jobs(due, board.recipes.steps_left(board.state.progress)[due])
        shares, _ = Queue(jobs, planner.workers()).simulate(jobs, 0.0)
        self._rows = [
            _row(jobs, worker, planner) for worker, share in shares.items() for jobs in share
        ]

    def table(self) -> "pd.DataFrame":
        """A row for each job. `memory` is an estimate of its working memory, in bytes."""
        return tables.frame({n: [getattr(row, n) for row in self._rows] for n in _Row._fields})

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


def _row(jobs: list[Job], worker: Worker, planner: Planner) -> _Row:
    members, stack = np.concatenate([job.members for job in jobs]), jobs[0].stack
    placement, recipes = Placement.of(jobs, worker, planner), planner.recipes
    widths = {recipes.architectures[a].widths for a in np.unique(recipes["architecture"][members])}
    if placement.form and stack:
        shape, memory = placement.form.architecture.widths, len(members) * stack.member_bytes
    else:
        shape, memory = max(widths, key=sum), costs.fused_bytes(planner.size[members]).sum()
    text = "-".join(map(str, shape))
    text = text if len(widths) == 1 else f"{len(widths)} shapes up to {text}"
    reason = jobs[0].reason
    if worker.device is not None:
        reason = "the device's end of the queue, where the large stacks are"
    engine = "stacked" if placement.form else "fused"
    return _Row(engine, worker.name, text, len(members), int(memory), reason)
