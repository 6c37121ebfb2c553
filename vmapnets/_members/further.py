"""From a trained Record and data to a Record that is ready to train on."""

from dataclasses import replace
from typing import Any

import numpy as np

from vmapnets._data.columns import check_aligned
from vmapnets._data.dataset import Dataset, Table, separate_validation
from vmapnets._data.splits import TRAIN
from vmapnets._members.recipes import Recipes, has_targets
from vmapnets._members.record import Record
from vmapnets._members.start import choose_held_out, make_splitter
from vmapnets._members.state import EARLY_STOPPED, FINISHED, INTERRUPTED, RUNNING
from vmapnets._settings.mlp import SavedFunction


def further(
    record: Record, X: Any, y: Any, epochs: int, per: Any, sample_weight: Any, validation: Any
) -> tuple[Record, Dataset]:
    roster, terms, schema = record.roster, record.terms, record.roster.schema
    if not len(roster):
        raise ValueError("Training on needs at least one member; this study has none.")
    require_functions(record)
    if terms.keep != "all":
        raise ValueError(
            f"Training on needs the optimizer state, which keep={terms.keep!r} dropped. "
            "Train with keep='all'."
        )
    check_aligned(X=X, y=y, per=per, sample_weight=sample_weight, validation=validation)
    table = Table.checked(schema.inputs.matrix(X), schema.targets.matrix(y), sample_weight)
    keys = schema.key_codes(per, len(table.x), "Train a new study for new keys.")
    checksums, state = table.checksums(keys), record.state.copy()
    keeps_splits = checksums == record.checksums and validation is None
    splits, separate = record.splits, record.separate
    if not keeps_splits:
        if terms.cv:
            raise ValueError(
                "After cv, train_more takes only the same X, y, per and sample_weight, and no "
                "validation: other rows belong to no fold. Use refit for new data."
            )
        separate = separate_validation(validation, schema)
        splitter = make_splitter(schema, table, keys, None, terms.split_seed)
        splits, _ = splitter.split(validation, None, len(separate.x) if separate else 0)
    data = Dataset(table, separate, schema.inputs, splits, roster.scaling)
    if keeps_splits:
        data.check_rows()
    data.check_targets()

    progress = state.progress
    goes_on = np.isin(state.status, (FINISHED, EARLY_STOPPED, INTERRUPTED))
    goes_on &= has_targets(roster, data, TRAIN)
    schedule = record.epochs.copy()
    schedule[goes_on] = progress["epoch"][goes_on, None] + np.array([0, epochs])
    held_out = record.held_out
    if not keeps_splits:
        for name in ("batch", "loss_sum", "weight_sum", "stale"):
            progress[name][goes_on] = 0
        progress["best_loss"][goes_on] = np.inf
        state.drop(goes_on, "best")
        state.drop(np.ones(len(state), bool), "held_out")
        held_out = choose_held_out(roster, data, terms)
    result = replace(
        record,
        state=state,
        splits=splits,
        separate=separate,
        held_out=held_out,
        checksums=checksums,
        epochs=schedule,
    )
    patience = Recipes.of(result, data)["patience"]
    exhausted = goes_on & (patience > 0) & (progress["stale"] >= patience)
    state.status[goes_on] = RUNNING
    state.status[exhausted] = EARLY_STOPPED
    return result, data


def require_functions(record: Record) -> None:
    settings, rows = record.roster.settings, record.roster.members["settings"]
    for name in ("loss", "optimizer"):
        for code in np.unique(settings.codes[name][rows]):
            if isinstance(function := settings.values[name][code], SavedFunction):
                raise ValueError(
                    f"This study cannot train on: its {name} {function.name!r} was saved by name "
                    "only. Train anew with the function, and use checkpoint= to go on after a stop."
                )
