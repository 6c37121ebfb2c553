"""Opens a study's members for a learner, and makes a Record of them as they are after its steps."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vmapnets._data.dataset import Dataset, Table
from vmapnets._data.splits import TRAIN, Splits
from vmapnets._engines.contract import (
    CPU,
    Device,
    Feed,
    Group,
    JobSpec,
    Signals,
    Trainer,
    Unusable,
    blaming,
)
from vmapnets._model.custom.identity import require_live
from vmapnets._model.roster import Roster
from vmapnets._operations.revisions import with_a_past
from vmapnets._operations.train_more import require_moments, start_afresh
from vmapnets._rules.stopping import DIVERGED, FINISHED, NO_DATA, RUNNING
from vmapnets._run.job_run import ROUND_SECONDS
from vmapnets._run.planning import idle_gpu
from vmapnets._run.planning.assignment import NONE
from vmapnets._run.planning.hardware import Hardware
from vmapnets._run.planning.planner import Planner
from vmapnets._state.consistency import check_run
from vmapnets._state.recipes import Recipes
from vmapnets._state.record import Record
from vmapnets._state.state import HISTORIES, State
from vmapnets._util import checks
from vmapnets._util.arrays import MEMBERS, Ints
from vmapnets._util.grouping import groups

_USUAL_ROWS = 64  # Engines plan for a step of the MLP's batch size, or of this many rows if fewer.


class OpenMembers(NamedTuple):
    """Members that have the same loss, and that one trainer holds."""

    members: Ints[MEMBERS]
    trainer: Trainer
    feed: Feed


def open_members(record: Record) -> list[OpenMembers]:
    """Open all the members that have not failed, at the weights that they predict with."""
    roster = record.roster
    if not len(roster):
        raise ValueError("A learner needs at least one member; this study has none.")
    require_live(roster.settings, roster.members["settings"])
    require_moments(record, "A learner")
    data, state = _without_rows(roster), record.state.copy()
    recipes = Recipes.of(replace(record, epochs=np.zeros_like(record.epochs)), data)
    goes_on = (state.status != DIVERGED) & (state.status != NO_DATA)
    state.status[goes_on], state.progress["batch"] = RUNNING, 0
    check_run(roster, state, recipes)
    state.weights.put(goes_on, state.kept().take(goes_on))
    start_afresh(state, goes_on)
    state.drop(goes_on, *HISTORIES)
    state.progress["epoch"] = 0
    rows = roster.field("batch_size", lambda size: min(size or _USUAL_ROWS, _USUAL_ROWS))
    # With a pause at epoch 0, engines plan for one step and never take it by themselves.
    fixed = {"schedule": 0, "warmup": 0, "bootstrap": 0, "last_epoch": 1, "batch_size": rows}
    for name, value in fixed.items():
        recipes.table[name] = value
    if not len(members := np.flatnonzero(goes_on)):
        return []
    _warn_of_constants(roster.take(members))
    planner = Planner(recipes.take(members), data, _hardware(record), record.run.engine)
    while True:
        try:
            return [
                _opened(group, device, members[own], recipes, state, data)
                for group, device, own in _placed(planner, roster.loss[members])
            ]
        except Unusable as failure:
            planner, notice = planner.without(failure, data)
            idle_gpu.warn_again(notice)


def record_after(record: Record, opened: list[OpenMembers]) -> Record:
    """Return the members as they are now. Those that have stepped have no scores."""
    state, has_stepped = record.state.copy(), np.zeros(len(record.state), bool)
    for members, trainer, _ in opened:
        moved = trainer.progress["updates"] != state.progress["updates"][members]
        with trainer.job_spec.blaming():
            for name in ("weights", "moments"):
                getattr(state, name).put(members[moved], trainer.vectors(name, False).take(moved))
        now, members = trainer.progress[moved], members[moved]
        state.progress["updates"][members], has_stepped[members] = now["updates"], True
        state.status[members] = np.where(now["status"] == RUNNING, FINISHED, DIVERGED)
    start_afresh(state, has_stepped)
    state.progress["train_loss"][has_stepped], state.fault[has_stepped] = np.nan, ""
    state.drop(has_stepped, "held_out")
    state.shed("all")
    return replace(with_a_past(record) if has_stepped.any() else record, state=state)


def _without_rows(roster: Roster) -> Dataset:
    """Return a Dataset with the members' scaling, in which one row of zeros stands for the data."""
    schema, count = roster.schema, np.zeros((len(roster.scaling.x_mean), 4), np.int64)
    table = Table(np.zeros((1, schema.inputs.width)), np.zeros((1, schema.targets.width)), None)
    count[:, TRAIN] = 1
    start = np.arange(len(count))[:, None] + (np.arange(4) != TRAIN)
    splits = Splits(np.zeros(len(count), np.int32), start, count)
    return Dataset(table, None, schema.inputs, splits, roster.scaling)


def _hardware(record: Record) -> Hardware:
    """A GPU is used only if it was asked for, since it is not known how many steps will come."""
    hardware = Hardware.of(record.run)
    if hardware.named or hardware.gpus == "required":
        return replace(hardware, cpu=False, gpus="no" if hardware.named else "required")
    return hardware if record.run.engine != "auto" else replace(hardware, gpus="no")


def _placed(planner: Planner, loss: Ints[MEMBERS]) -> Iterator[tuple[Group, Device, Ints[MEMBERS]]]:
    """Yield the members of each group and loss, on the first device that takes them."""
    left = np.ones(len(loss), bool)
    for device, assignment in planner.assignments.items():
        members = np.flatnonzero(left & (assignment.group != NONE))
        left[members], size = False, float(assignment.bytes[members].sum())
        way_out = "Make it from a slice of the study."
        checks.require_memory("A learner", size * (not device.is_gpu), way_out)
        if size > (free := device.memory * (device.threads if device == CPU else 1)):
            raise MemoryError(
                f"A learner holds all its members at once, in about {checks.size_text(size)}, and "
                f"{device.name} has {checks.size_text(free)} for them. {way_out}"
            )
        for own in groups(assignment.group[members], loss[members]) if len(members) else ():
            group = assignment.groups[assignment.group[members[own[0]]]]
            with blaming(group.engine, device):
                for startup in group.start(device, planner.needs_tests):
                    startup.finish()
            yield group, device, members[own]


def _opened(
    group: Group,
    device: Device,
    members: Ints[MEMBERS],
    recipes: Recipes,
    state: State,
    data: Dataset,
) -> OpenMembers:
    own = recipes.take(members), state.take(members)
    job_spec = JobSpec(
        group.engine, *own, data, device, Signals(), ROUND_SECONDS, [], "all", device.threads
    )
    with job_spec.blaming():
        trainer = group.open(job_spec)
        return OpenMembers(members, trainer, trainer.feed())


def _warn_of_constants(roster: Roster) -> None:
    """A learner keeps the scaling, by which a column that was constant counts for nothing."""
    inputs, scaling, used = roster.schema.inputs, roster.scaling, roster.inputs_used()
    splits = np.unique(roster.members["split"])
    is_constant = (scaling.x_scale[splits[:, None], used] == math.inf).all(axis=0)
    columns = np.setdiff1d(inputs.source[used], inputs.source[used[~is_constant]])
    way_out = "Pass standardize=False, or rows in which they vary and validation=None."
    if len(columns):
        names = checks.some(map(inputs.column_name, columns))
        checks.warn(
            f"The learner ignores columns that were constant in training: {names}. {way_out}"
        )
    is_constant = (scaling.y_scale[splits] == 0).all(axis=0)
    if is_constant.any() and not all(loss.own for loss in roster.losses):
        names = checks.some(roster.schema.targets.labels[is_constant])
        checks.warn(
            f"The learner cannot learn targets that were constant in training: {names}. {way_out}"
        )
