"""Prepares `Study.train_more`, which continues training on the same rows or on new ones."""

from dataclasses import replace

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._data.encode.scaling import take_scaling
from vmapnets._data.read.inputs import MEAN
from vmapnets._data.splits import TRAIN
from vmapnets._engines.table import runs_here, runs_on_the_cpu
from vmapnets._model.custom.identity import require_live
from vmapnets._operations import follow_ups, pipeline
from vmapnets._operations.pipeline import ReadData, reset_unused_weights
from vmapnets._operations.revisions import Changes, with_settings
from vmapnets._rules.stopping import (
    EARLY_STOPPED,
    FINISHED,
    INTERRUPTED,
    PRUNED,
    RUNNING,
    is_exhausted,
)
from vmapnets._settings.functions import SavedFunction
from vmapnets._settings.options import DataArguments, Devices
from vmapnets._state.consistency import check_run
from vmapnets._state.recipes import MOST_EPOCHS, Recipes, has_targets
from vmapnets._state.record import Record
from vmapnets._state.seen_rows import seen_after
from vmapnets._state.state import State
from vmapnets._util import checks
from vmapnets._util.arrays import MEMBERS, Ints, Mask
from vmapnets._util.grouping import combinations


def for_more_epochs(
    record: Record, given: DataArguments, epochs: int, changes: Changes
) -> tuple[Record, Dataset]:
    roster, schema = record.roster, record.roster.schema
    if not len(roster):
        raise ValueError("train_more needs at least one member; this study has none.")
    require_live(roster.settings, roster.members["settings"])
    if isinstance(record.scorer, SavedFunction):
        raise ValueError(
            f"This study cannot continue training: its metric {record.scorer.why_missing()}"
        )
    require_moments(record, "Continued training")
    if schema.keys is None:
        schema.key_codes(given.per, 0)  # This refuses a `per`.
    read = pipeline.read_as(given, schema, roster.loss_settings)
    record = record.with_checksum_of(read.table.x)
    result = replace(record, state=record.state.copy(), epochs=record.epochs.copy())
    keeps_splits = given.validation is None and read.table.checksums(read.keys) == record.checksums
    if keeps_splits:
        splits, scaling = record.splits, roster.scaling
        data = Dataset(read.table, record.validation_data, schema.inputs, splits, scaling)
        data.check_rows()
        if (read.schema.inputs.names, read.schema.targets.names) != (
            schema.inputs.names,
            schema.targets.names,
        ):
            result = replace(result, roster=replace(roster, schema=read.schema))
        pipeline.check_targets(roster, data, read.frame)
    else:
        result, data = _on_other_rows(result, read)

    state, progress = result.state, result.state.progress
    continues = np.isin(state.status, (FINISHED, EARLY_STOPPED, INTERRUPTED, RUNNING))
    continues &= has_targets(result.roster, data, TRAIN)
    checks.integer("epochs", epochs, 0, MOST_EPOCHS - int(progress["epoch"].max()))
    result.epochs[continues] = progress["epoch"][continues, None] + np.array([0, epochs])
    if not keeps_splits:
        start_afresh(state, continues)
    result = with_settings(result, changes, continues)
    recipes = Recipes.of(result, data)
    exhausted = continues & is_exhausted(progress["stale"], recipes["patience"])
    state.status[continues] = RUNNING
    check_run(result.roster, state, recipes)
    state.status[exhausted] = EARLY_STOPPED
    state.detach(np.flatnonzero(state.status != RUNNING))
    if not (state.status == RUNNING).any():
        checks.warn(
            "No member trains on: each has run out of patience, diverged, been pruned or has no "
            "rows here. New settings, such as a lower lr, or a validation start patience again."
        )
    return result, data


def require_moments(record: Record, who: str) -> None:
    if (keep := record.options.keep) != "all":
        raise ValueError(
            f"{who} needs the optimizer state, which keep={keep!r} dropped. Train with keep='all'."
        )


def _on_other_rows(record: Record, read: ReadData) -> tuple[Record, Dataset]:
    """Split and scale the new rows. This changes `record.state` in place."""
    roster, options = record.roster, record.options
    if options.cv:
        raise ValueError(
            "After cv, train_more takes only the same X, y, per and sample_weight, and no "
            "validation: other rows belong to no fold. Use refit for new data."
        )
    splits, validation_data = pipeline.split(read, options.split_seed, record)
    if (originals := len(splits)) != len(record.splits.originals):
        raise ValueError("The study's splits do not fit its keys: its file was changed.")
    # Members share a copy of the splits only if their scaling is the same before and after.
    members, is_pruned = roster.members.copy(), record.state.status == PRUNED
    is_robust = pipeline.has_robust_loss(roster.settings, read.schema.targets.task)
    is_robust = is_robust[members["settings"]]
    old_copy, original = np.divmod(members["split"], originals)
    first, copy = combinations(old_copy, is_pruned + 2 * is_robust)
    members["split"], splits = copy * originals + original, splits.repeated(len(first))
    old_splits = (old_copy[first, None] * originals + np.arange(originals)).reshape(-1)
    earlier, is_robust = (
        take_scaling(roster.scaling, old_splits),
        is_robust[first].repeat(originals),
    )
    _warn_of_few_rows(record, splits.count[members["split"], TRAIN])
    # Pruned members learn nothing more, so their scaling is fitted on no rows, and stays.
    fitted = replace(splits, count=splits.count * ~is_pruned[first].repeat(originals)[:, None])
    # The earlier target means may hold the targets of these very rows, so they cannot be kept.
    means = pipeline.fit_target_means(read, fitted, is_robust, earlier)
    rescaled = pipeline.scale_as(read, fitted, is_robust, options.standardize, earlier, means)
    before = replace(roster, members=members, scaling=earlier)
    reset_unused_weights(before, record.state, rescaled)
    roster = replace(before, schema=read.schema, scaling=rescaled.scaling)
    data = Dataset(read.table, validation_data, read.schema.inputs, splits, roster.scaling)
    pipeline.check_targets(roster, data, read.frame)
    follow_ups.warn_of_another_scale(roster, data)
    record.state.drop(np.ones(len(roster), bool), "held_out")
    rows = pipeline.describe_rows(data, roster, options) | pipeline.checksums(read)
    seen = seen_after(record, data, read.keys, read.given.validation)
    return replace(record, roster=roster, seen=seen, **rows), data


def start_afresh(state: State, members: Mask[MEMBERS]) -> None:
    """Forget the best epoch and its scores, which belong to the earlier rows."""
    progress = state.progress
    had_other_best = members & (progress["kept_epoch"] != progress["epoch"])
    progress["train_loss"][had_other_best] = progress["val_loss"][members] = np.nan
    for name in ("batch", "loss_sum", "weight_sum", "stale"):
        progress[name][members] = 0
    progress["kept_epoch"][members] = progress["epoch"][members]
    progress["best_loss"][members], state.scores[members] = np.inf, np.nan
    state.drop(members, "best")


def _warn_of_few_rows(record: Record, now: Ints[MEMBERS]) -> None:
    roster = record.roster
    before = record.splits.count[roster.members["split"], TRAIN]
    has_means = (roster.schema.inputs.level[roster.inputs_used()] == MEAN).any()
    if has_means and ((now > 0) & (2 * now < before)).any():
        checks.warn(
            "Target means are taken anew from the rows that train_more is given, and these are "
            "under half as many as before. Pass the earlier rows along with the new ones."
        )


def for_this_machine(
    record: Record, device: Devices | None = None, progress: bool | None = None
) -> Record:
    """Keep the earlier call's engine, unless it cannot run on this machine or on `device`."""
    run = record.run
    if not runs_here(run.engine):  # It ran on an executor's card, or before a pickle.
        run = run._replace(engine="auto", device="auto")
    if progress is not None:
        run = run._replace(progress=checks.flag("progress", progress))
    if device is not None:
        suits_the_cpu = device == "cpu" and runs_on_the_cpu(run.engine)
        can_run = suits_the_cpu or device in (run.device, "auto")
        run = run._replace(device=device, engine=run.engine if can_run else "auto")
    return replace(record, run=run)
