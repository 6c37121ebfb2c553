"""Drives a run: plans it, trains a record's members from pause to pause, and handles Ctrl-C."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._engines import startup
from vmapnets._engines.contract import Unusable
from vmapnets._rules.stopping import DIVERGED, INTERRUPTED, NO_DATA, RUNNING
from vmapnets._run import local, remote
from vmapnets._run.checkpoint import Checkpoint
from vmapnets._run.local import LocalRunner
from vmapnets._run.pauses import Callback, CallbackPauses, Controller, PausesPassed, Pruner
from vmapnets._run.planning import idle_gpu
from vmapnets._run.planning.hardware import Hardware
from vmapnets._run.planning.planner import Planner
from vmapnets._run.planning.queue import Job
from vmapnets._run.progress import ProgressBar
from vmapnets._run.run_state import RunState
from vmapnets._scoring.jobs import ScoringOptions
from vmapnets._scoring.metrics import Metric
from vmapnets._settings.options import Executor, Halving
from vmapnets._state.recipes import Recipes
from vmapnets._state.record import Record
from vmapnets._util import checks, interrupts


class Runner(Protocol):
    """Trains jobs, in this process or in others, and hands their members in to the RunState."""

    slots: int  # the number of jobs that can be under way at once

    def drain(self, jobs: list[Job], tick: Callable[[], None]) -> None:
        """Train all the jobs, and call `tick` several times a second until they are done."""


def prepare(
    record: Record, data: Dataset, executor: Executor = None, has_callback: bool = False
) -> RunState:
    """Plan the run. Whatever cannot be trained is refused here."""
    options, schema, recipes = record.options, record.roster.schema, Recipes.of(record, data)
    hardware = Hardware.of(record.run)
    if executor is not None:
        remote.check_executor(executor)
        if hardware.named:
            raise ValueError(
                "With an executor each worker uses its own devices: pass device by name."
            )
        gpus = "no" if hardware.gpus == "no" else "elsewhere"  # The workers find their own.
        hardware = replace(hardware, gpus=gpus, has_executor=True)
    metric = None
    if (name := options.metric) is not None:
        record.roster.require_predictions_of_y("metric")
        metric = Metric.checked(name, record.scorer, schema.targets, schema.member_targets)
    keep = "weights" if has_callback and options.keep == "scores" else options.keep
    scoring = ScoringOptions(metric, record.held_out.part, record.held_out.most, keep)
    scoring_bytes = scoring.scoring_bytes(recipes, data)
    planner = Planner(recipes, data, hardware, record.run.engine, scoring_bytes)
    return RunState(planner, record.state, data, scoring)


def check_validation_rows(record: Record, recipes: Recipes, prune: Halving | None) -> None:
    """Raise if pruning or a numeric patience lacks validation rows. With keys, only warn."""
    roster = record.roster
    needs_rows = roster.field("patience", lambda patience: isinstance(patience, int)) | bool(prune)
    lacking = needs_rows & (recipes["val_rows"] == 0) & (record.state.status != NO_DATA)
    if not lacking.any():
        return
    what = "prune" if prune else "A numeric patience"
    if roster.schema.keys is None:
        raise ValueError(
            f"{what} needs validation rows, and there are none (validation='auto' takes none "
            "from under 20 rows). Pass a fraction as validation."
        )
    keys = roster.schema.keys[np.unique(roster.members["key"][lacking])]
    checks.warn(
        f"{what} needs validation rows. {len(keys):,} keys have none, and train all their "
        f"epochs: {checks.some(keys)}."
    )


def run(
    record: Record,
    run_state: RunState,
    prune: Halving | None = None,
    executor: Executor = None,
    saver: Checkpoint | None = None,
    watch: Callback | None = None,
) -> None:
    """Train the members, changing `record.state` in place.

    Ctrl-C ends the run with a warning. The caller defers it, with `interrupts.deferred`.
    """
    status = record.state.status
    diverged_before = int((status == DIVERGED).sum())
    passed, validates = saver.passed if saver else PausesPassed(), run_state.recipes["val_rows"] > 0
    pruner = Pruner(record, prune, passed, validates) if prune else None
    idle_gpu.warn_once(run_state.planner.advice)
    if saver:
        saver.begin()
    bar = ProgressBar(run_state) if record.run.progress else None

    def tick() -> None:
        interrupts.check()
        if bar:
            bar.show()
        if saver:
            saver.tick(run_state)

    interrupted_before = int((status == INTERRUPTED).sum())
    try:
        drain = _drainer(record, run_state, executor, tick)
        score, watcher = partial(_score_those_waiting, run_state, drain), None
        if watch:  # A checkpoint has every member's scores, whether or not the callback reads them.
            watcher = CallbackPauses(
                record, watch, passed, run_state.scoring.keep, score, not saver
            )
        _train_through_pauses(run_state, [c for c in (pruner, watcher) if c], drain)
    except KeyboardInterrupt:
        startup.hurry_the_exit()
    else:
        if record.options.keep == "scores":  # The weights may have been kept for a callback.
            record.state.shed("scores")
    finally:
        run_state.close(local.GRACE_SECONDS)
        if saver:
            with contextlib.suppress(KeyboardInterrupt):  # Ctrl-C loses this write, not the Study.
                saver.save(run_state)
        if bar:
            bar.close()
    if (is_running := status == RUNNING).any() or record.options.keep == "scores":
        status[is_running] = INTERRUPTED
        record.state.shed(record.options.keep)
    if pruner and pruner.warning:
        checks.warn(pruner.warning)
    if unfinished := int((status == INTERRUPTED).sum()) - interrupted_before:
        checks.warn(f"Interrupted: {unfinished:,} of {len(status):,} members are unfinished.")
    if diverged := int((status == DIVERGED).sum()) - diverged_before:
        checks.warn(
            f"{diverged:,} of {len(status):,} members diverged: their loss or weights stopped "
            "being finite. A lower lr or a clip_norm may help."
        )


def _train_through_pauses(
    run_state: RunState, controllers: list[Controller], drain: Callable[[], None]
) -> None:
    """Train from pause to pause, and then to the end. Controllers decide in the order given."""
    recipes, state = run_state.recipes, run_state.state
    while True:
        pauses = {c: epoch for c in controllers if (epoch := c.next_pause()) is not None}
        until = recipes["last_epoch"]
        for controller, epoch in pauses.items():
            until = np.where(controller.waiting, np.minimum(until, epoch), until)
        recipes["pause_epoch"][:] = until
        deciding = [c for c, epoch in pauses.items() if epoch == min(pauses.values())]
        run_state.wants_scores = any(controller.wants_scores for controller in deciding)
        run_state.may_stay_open = not all(controller.stops_many for controller in deciding)
        drain()
        if not pauses:
            return
        for controller in deciding:
            if (stopped := controller.decide() & (state.status == RUNNING)).any():
                _score_those_waiting(run_state, drain)
                run_state.prune(np.flatnonzero(stopped))
            controller.move_on()


def _score_those_waiting(run_state: RunState, drain: Callable[[], None]) -> None:
    """Score the members that wait at a pause without scores."""
    if run_state.unscored.any() and not run_state.closed:
        run_state.wants_scores = True
        drain()


def _drainer(
    record: Record, run_state: RunState, executor: Executor, tick: Callable[[], None]
) -> Callable[[], None]:
    """Return a function that trains all that is due, and plans anew if an engine is unusable."""
    runner: Runner = LocalRunner(run_state)
    if executor is not None:
        hardware = Hardware.of(record.run)
        runner = interrupts.interruptible(  # This waits for a cluster's first worker.
            lambda: remote.RemoteRunner(run_state, executor, hardware, record.checksums[0])
        )

    def drain() -> None:
        nonlocal runner
        while jobs := run_state.jobs(runner.slots):
            interrupts.check()
            try:
                return runner.drain(jobs, tick)
            except Unusable as failure:
                run_state.planner, notice = run_state.planner.without(failure, run_state.data)
                idle_gpu.warn_again(notice)
                run_state.open_runs.close()
                run_state.stop[0] = 0
                runner = LocalRunner(run_state) if executor is None else runner

    return drain
