"""Takes the members of a Record from where they are to their end."""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._members.recipes import Recipes
from vmapnets._members.record import Record
from vmapnets._members.state import DIVERGED, INTERRUPTED, NO_DATA, RUNNING
from vmapnets._plan.hardware import Hardware
from vmapnets._plan.planner import Planner
from vmapnets._run import halving, remote
from vmapnets._run.board import Board
from vmapnets._run.checkpoint import Checkpoint
from vmapnets._run.local import Crew
from vmapnets._run.metrics import Metric
from vmapnets._run.progress import Progress
from vmapnets._run.scoring import Rules
from vmapnets._settings import checks
from vmapnets._settings.options import Halving


def prepare(record: Record, data: Dataset, engine: str, executor: Any = None) -> Board:
    """Plan the run. Whatever cannot be trained is refused here."""
    terms, schema, recipes = record.terms, record.roster.schema, Recipes.of(record, data)
    hardware = Hardware.of(terms.device, terms.threads, terms.memory)
    if executor is not None:
        remote.check_executor(executor)
        if hardware.named:
            raise ValueError(
                "With an executor each worker uses its own devices: pass device by name."
            )
        if hardware.gpus != "no":  # the workers find their own
            hardware = replace(hardware, gpus="elsewhere")
    metric = (
        Metric.checked(terms.metric, schema.targets, schema.per_target)
        if terms.metric is not None
        else None
    )
    rules = Rules(metric, record.held_out.part, record.held_out.most, terms.keep)
    return Board(Planner(recipes, data, hardware, engine), record.state, data, rules)


def check_validation_rows(record: Record, recipes: Recipes, prune: Halving | None) -> None:
    roster = record.roster
    numeric = roster.settings.column("patience", lambda p: isinstance(p, int))[
        roster.members["settings"]
    ]
    lacking = (
        (recipes["val_rows"] == 0) & (record.state.status != NO_DATA) & (numeric | bool(prune))
    )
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
    board: Board,
    prune: Halving | None = None,
    executor: Any = None,
    checkpoint: Any = None,
) -> None:
    """Train, changing `record.state` in place."""
    everyone, status, terms = np.arange(len(record.state)), record.state.status, record.terms
    diverged_before = int((status == DIVERGED).sum())
    saver = None
    if checkpoint is not None:
        saver = Checkpoint(checkpoint, record, prune)
        board.note(everyone, record.state.progress)
    bar = Progress(board) if terms.progress else None

    def tick() -> None:
        if bar:
            bar.show()
        if saver:
            saver.tick(board)

    try:
        crew: Crew | remote.Cluster = Crew(board)
        if executor is not None:
            crew = remote.Cluster(
                board, executor, Hardware.of(terms.device, terms.threads, terms.memory)
            )
        recipes, validates = board.recipes, board.recipes["val_rows"] > 0
        pauses = halving.rungs(prune, int(recipes["last_epoch"].max()))
        for rung in range(saver.rung if saver else 0, len(pauses) + 1):
            recipes["pause_epoch"][:] = recipes["last_epoch"]
            if rung < len(pauses):
                recipes["pause_epoch"][validates] = np.minimum(
                    recipes["last_epoch"][validates], pauses[rung]
                )
            if jobs := board.jobs(crew.slots):
                crew.drain(jobs, tick)
            if prune and rung < len(pauses):
                halving.prune(record, prune, rung, validates)
                board.note(everyone, record.state.progress)
                if saver:
                    saver.rung = rung + 1
    except KeyboardInterrupt:
        pass
    finally:
        with board.lock:
            board.closed = True
        if saver:
            # A second Ctrl-C gives up this write, and not the Study.
            with contextlib.suppress(KeyboardInterrupt):
                saver.save(board)
        if bar:
            bar.close()
    if unfinished := int((status == RUNNING).sum()):
        status[status == RUNNING] = INTERRUPTED
        record.state.shed(terms.keep)
        checks.warn(f"Interrupted: {unfinished:,} of {len(status):,} members are unfinished.")
    if diverged := int((status == DIVERGED).sum()) - diverged_before:
        checks.warn(
            f"{diverged:,} of {len(status):,} members diverged: their loss or weights stopped "
            "being finite. A lower lr or a clip_norm may help."
        )
