"""Prepares `Study.refit`, which trains each problem's best configuration again on all rows."""

from dataclasses import replace

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._data.read.frames import check_aligned
from vmapnets._data.read.inputs import frame_of
from vmapnets._model.custom.identity import require_live
from vmapnets._operations.new_study import Call, new_study
from vmapnets._scoring.leaderboard import healthy, leading
from vmapnets._settings.options import DataArguments
from vmapnets._state.record import Record
from vmapnets._util.grouping import groups


def for_refit(record: Record, given: DataArguments) -> tuple[Record, Dataset]:
    roster, options, schema = record.roster, record.options, record.roster.schema
    best = healthy(record, leading(record, None, 1), has_weights=False)
    require_live(roster.settings, roster.members["settings"][best])
    check_aligned(X=given.X, y=given.y, per=given.per, sample_weight=given.sample_weight)
    frame = frame_of(given.X)
    schema.key_codes(given.per, len(frame), "The study has no best configuration for them.")

    mlps, leaders = [], []
    for group in groups(roster.problem[best]):
        members = best[group]
        epochs = int(np.ceil(np.median(record.state.progress["kept_epoch"][members])))
        rows = np.unique(roster.members["settings"][members])
        for mlp in dict.fromkeys(map(roster.settings.mlp, rows)):
            mlps.append(replace(mlp, epochs=epochs, patience=None))
            leaders.append(members[0])
    kept = schema.targets.task, schema.per_target, options.standardize, options.split_seed
    call = Call(*kept, "weights", record.run, record.pretrained)
    return new_study(mlps, given._replace(X=frame), call, roster.take(np.array(leaders)))
