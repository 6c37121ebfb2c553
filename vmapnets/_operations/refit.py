"""Trains each problem's best configuration again, on all rows."""

from dataclasses import replace

import numpy as np

from vmapnets._data.read.frames import check_aligned
from vmapnets._data.read.inputs import frame_of
from vmapnets._model.custom.identity import require_live
from vmapnets._operations.prepare import Owners, start
from vmapnets._run import driver
from vmapnets._scoring.leaderboard import healthy, leading
from vmapnets._state.record import Record
from vmapnets._util.arrays import Data
from vmapnets._util.grouping import groups


def refit(record: Record, X: Data, y: Data, per: Data | None, sample_weight: Data | None) -> Record:
    roster, options, schema = record.roster, record.options, record.roster.schema
    best = healthy(record, leading(record, None, 1), has_weights=False)
    require_live(roster.settings, roster.members["settings"][best])
    check_aligned(X=X, y=y, per=per, sample_weight=sample_weight)
    frame = frame_of(X)
    schema.key_codes(per, len(frame), "The study has no best configuration for them.")
    mlps, leaders = [], []
    for group in groups(roster.problem[best]):
        members = best[group]
        epochs = int(np.ceil(np.median(record.state.progress["kept_epoch"][members])))
        rows = np.unique(roster.members["settings"][members])
        for mlp in dict.fromkeys(map(roster.settings.mlp, rows)):
            mlps.append(replace(mlp, epochs=epochs, patience=None))
            leaders.append(members[0])
    owners = roster.members[leaders]
    fresh, data = start(
        mlps,
        frame,
        y,
        task=schema.targets.task,
        validation=None,
        cv=None,
        groups=None,
        per=per,
        per_target=schema.per_target,
        sample_weight=sample_weight,
        owners=Owners(
            schema, None if schema.keys is None else schema.keys[owners["key"]], owners["target"]
        ),
        standardize=options.standardize,
        split_seed=options.split_seed,
        metric=None,
        keep="weights",
        run=record.run,
        pretrained=record.pretrained,
    )
    driver.run(fresh, driver.prepare(fresh, data))
    return fresh
