"""From a trained Record and data to a Record that is ready to train on."""

from dataclasses import replace

import numpy as np

from vmapnets._data.dataset import Dataset, Table, column_checksums, read_validation_data
from vmapnets._data.encode import target_means
from vmapnets._data.encode.scaling import rescale
from vmapnets._data.encode.target_means import Means
from vmapnets._data.read.frames import Frame, check_aligned
from vmapnets._data.read.inputs import MEAN, frame_of
from vmapnets._data.split.splits import TRAIN, Splits
from vmapnets._model.custom.identity import require_live
from vmapnets._operations.prepare import check_targets, make_splitter
from vmapnets._operations.rescaling import reset_unused_weights
from vmapnets._operations.reused_rows import seen_after
from vmapnets._rules.stopping import EARLY_STOPPED, FINISHED, INTERRUPTED, RUNNING, is_exhausted
from vmapnets._settings.functions import SavedFunction
from vmapnets._settings.options import Validation
from vmapnets._state.consistency import check_run
from vmapnets._state.recipes import MOST_EPOCHS, Recipes, has_targets
from vmapnets._state.record import Record, choose_held_out
from vmapnets._util import checks
from vmapnets._util.arrays import ROWS, Data, Ints


def further(
    record: Record,
    X: Data,
    y: Data,
    epochs: int,
    per: Data | None,
    sample_weight: Data | None,
    validation: Validation,
) -> tuple[Record, Dataset]:
    roster, options, schema = record.roster, record.options, record.roster.schema
    if not len(roster):
        raise ValueError("Training on needs at least one member; this study has none.")
    require_live(roster.settings, roster.members["settings"])
    if isinstance(record.scorer, SavedFunction):
        raise ValueError(f"This study cannot train on: its metric {record.scorer.lack()}")
    if options.keep != "all":
        raise ValueError(
            f"Training on needs the optimizer state, which keep={options.keep!r} dropped. "
            "Train with keep='all'."
        )
    check_aligned(X=X, y=y, per=per, sample_weight=sample_weight, validation=validation)
    frame = frame_of(X)
    table = Table.checked(schema.inputs.matrix(frame, learning=True), schema.targets.matrix(y))
    keys = schema.key_codes(per, len(table.x), "Train a new study for new keys.")
    table = table.weighted(sample_weight, keys)
    record, checksums = record.recognising(table.x), table.checksums(keys)
    result = replace(record, state=record.state.copy(), epochs=record.epochs.copy())
    keeps_splits = checksums == record.checksums and validation is None
    if keeps_splits:
        data = Dataset(table, record.validation_data, schema.inputs, record.splits, roster.scaling)
        data.check_rows()
        check_targets(roster, data)
    else:
        result, data = _on_other_rows(result, table, frame, keys, checksums, validation)

    state, progress = result.state, result.state.progress
    goes_on = np.isin(state.status, (FINISHED, EARLY_STOPPED, INTERRUPTED, RUNNING))
    goes_on &= has_targets(roster, data, TRAIN)
    checks.integer("epochs", epochs, 0, MOST_EPOCHS - int(progress["epoch"].max()))
    result.epochs[goes_on] = progress["epoch"][goes_on, None] + np.array([0, epochs])
    if not keeps_splits:
        for name in ("batch", "loss_sum", "weight_sum", "stale"):
            progress[name][goes_on] = 0
        progress["best_loss"][goes_on] = np.inf
        state.drop(goes_on, "best")
    recipes = Recipes.of(result, data)
    exhausted = goes_on & is_exhausted(progress["stale"], recipes["patience"])
    state.status[goes_on] = RUNNING
    check_run(result.roster, state, recipes)
    state.status[exhausted] = EARLY_STOPPED
    return result, data


def _on_other_rows(
    record: Record,
    table: Table,
    frame: Frame,
    keys: Ints[ROWS] | None,
    checksums: tuple[str, str],
    validation: Validation,
) -> tuple[Record, Dataset]:
    """With new splits. It changes `record.state`."""
    roster, options, schema = record.roster, record.options, record.roster.schema
    if options.cv:
        raise ValueError(
            "After cv, train_more takes only the same X, y, per and sample_weight, and no "
            "validation: other rows belong to no fold. Use refit for new data."
        )
    validation_data = read_validation_data(validation, schema)
    splitter = make_splitter(schema, table, keys, options.split_seed)
    splits, _ = splitter.split(validation, None, len(validation_data.x) if validation_data else 0)
    if len(splits) != len(record.splits):
        raise ValueError("The study's splits do not fit its keys: its file was changed.")
    means = _new_means(record, table, splits)
    rescaled = rescale(
        roster.scaling,
        schema.inputs,
        table.x,
        table.y,
        splits,
        options.standardize,
        schema.inputs.precisions(frame),
        means,
    )
    reset_unused_weights(roster, record.state, rescaled)
    schema = replace(schema, inputs=schema.inputs.after(table.x))
    roster = replace(roster, schema=schema, scaling=rescaled.scaling)
    data = Dataset(table, validation_data, schema.inputs, splits, roster.scaling)
    check_targets(roster, data)
    record.state.drop(np.ones(len(roster), bool), "held_out")
    return replace(
        record,
        roster=roster,
        splits=splits,
        validation_data=validation_data,
        held_out=choose_held_out(roster, data, options),
        checksums=checksums,
        column_checksums=column_checksums(frame, table.x),
        seen=seen_after(record, data, keys, checksums, validation),
    ), data


def _new_means(record: Record, table: Table, splits: Splits) -> Means:
    """The old ones may hold the targets of these very rows, so they cannot be kept."""
    roster, schema = record.roster, record.roster.schema
    used = roster.members["split"]
    now, before = (each.count[used, TRAIN] for each in (splits, record.splits))
    if (schema.inputs.level[roster.inputs_used()] == MEAN).any() and (
        (now > 0) & (2 * now < before)
    ).any():
        checks.warn(
            "Target means are taken anew from the rows that train_more is given, and these are "
            "under half as many as before. Pass the earlier rows along with the new ones."
        )
    rows = table.x, table.y, table.weight
    earlier = Means(roster.scaling.level_means, roster.scaling.level_units)
    return target_means.fit(schema.inputs, schema.targets, *rows, splits, earlier)
