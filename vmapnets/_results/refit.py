"""Trains each problem's best configuration again, on all rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from vmapnets._members.further import require_functions
from vmapnets._members.record import Record
from vmapnets._members.start import Owners, start
from vmapnets._results.standings import Standings, healthy
from vmapnets._run import driver
from vmapnets._settings.table import groups


def refit(record: Record, X: Any, y: Any, per: Any, sample_weight: Any) -> Record:
    roster, terms, schema = record.roster, record.terms, record.roster.schema
    is_best = Standings.of(record, None).among(1)
    best = healthy(record, is_best, has_weights=False)
    require_functions(record.take(best))
    schema.key_codes(per, len(X), "The study has no best configuration for them.")
    mlps, leaders = [], []
    for group in groups(roster.problem[best]):
        members = best[group]
        epochs = int(np.ceil(np.median(record.state.progress["kept_epoch"][members])))
        rows = np.unique(roster.members["settings"][members])
        for mlp in dict.fromkeys(map(roster.settings.mlp, rows)):
            mlps.append(replace(mlp, epochs=epochs, patience=None))
            leaders.append(members[0])
    owners = roster.members[leaders]
    # Each raises an error that names the columns that differ.
    schema.inputs.matrix(X)
    if schema.targets.width > 1:
        schema.targets.matrix(y)
    fresh, data = start(
        mlps,
        _in_order(X, schema.inputs.names),
        _in_order(y, schema.targets.names),
        task=schema.targets.task,
        validation=None,
        cv=None,
        groups=None,
        per=per,
        per_target=schema.per_target,
        sample_weight=sample_weight,
        owners=Owners(
            None if schema.keys is None else schema.keys[owners["key"]], owners["target"]
        ),
        standardize=terms.standardize,
        split_seed=terms.split_seed,
        metric=None,
        keep="weights",
        device=terms.device,
        threads=terms.threads,
        memory=terms.memory,
        progress=terms.progress,
    )
    driver.run(fresh, driver.prepare(fresh, data, "auto"))
    return fresh


def _in_order(given: Any, names: list[Any] | None) -> Any:
    """A frame's columns as the study had them, since inputs and targets may go by position."""
    has_all = names is not None and set(names) <= set(getattr(given, "columns", ()))
    return given[names] if has_all else given
