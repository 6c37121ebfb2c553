"""Which rows' outputs a study keeps, so that a greedy ensemble needs no data."""

import math

import numpy as np

from vmapnets._data.dataset import Dataset
from vmapnets._data.splits import MOST_SPACED, SAMPLE, TEST, VALIDATION, spaced
from vmapnets._members.record import HeldOut, Roster
from vmapnets._settings.options import StudyOptions

_VALUES, _RANGE = 2**25, (256, MOST_SPACED)  # in a study, and in a member


def choose_held_out(roster: Roster, data: Dataset, options: StudyOptions) -> HeldOut:
    count = data.splits.count
    part = TEST if options.cv else VALIDATION if count[:, VALIDATION].any() else SAMPLE
    most = most_rows(roster, options, part)
    lists = [data.splits.of(split, part) for split in range(len(count) if most else 1)]
    rows, table = np.concatenate([r[spaced(len(r), most)] for r in lists]), data.table_of(part)
    weight = np.ones(len(rows), np.float32) if table.weight is None else table.weight[rows]
    return HeldOut(part, most, table.y[rows].astype(np.float64), weight)


def most_rows(roster: Roster, options: StudyOptions, part: int) -> int:
    """Of a split. It is a power of two, so that a larger study's rows are among a smaller one's."""
    is_bagged = any(roster.settings.values["bootstrap"])
    if options.keep == "scores" or (part == SAMPLE and not is_bagged):
        return 0
    outputs = max(architecture.outputs for architecture in roster.architectures)
    values = np.clip(_VALUES / len(roster), *_RANGE)
    return 2 ** round(math.log2(max(1, values / outputs)))
