"""Whether each member's loss takes the targets of its rows."""

from itertools import product

import numpy as np

from vmapnets._arrays import ROWS, SPLITS, TARGETS, Ints, Mask
from vmapnets._data.dataset import Dataset, Table
from vmapnets._data.splits import TEST, TRAIN, VALIDATION
from vmapnets._data.targets import Targets
from vmapnets._members.record import Roster
from vmapnets._settings import checks
from vmapnets._settings.losses import LossSetting, loss_of


def check_targets(roster: Roster, data: Dataset) -> None:
    settings, targets = roster.settings, roster.schema.targets
    codes = settings.codes["loss"][roster.members["settings"]]
    for code in np.unique(codes):
        setting = settings.values["loss"][code]
        if (least := loss_of(setting, targets.task).least) > -np.inf:
            is_low = data.table.y < least
            splits = np.unique(roster.members["split"][codes == code])
            if len(splits) < len(data.splits):  # the other keys have other losses
                is_low &= _in_splits(data, splits)[:, None]
            _refuse_low("y", data.table, is_low, setting, targets)
            if data.separate:
                _refuse_low("y_val", data.separate, data.separate.y < least, setting, targets)
    data.check_targets()


def _in_splits(data: Dataset, splits: Ints[SPLITS]) -> Mask[ROWS]:
    found = np.zeros(len(data.table.y), bool)
    for split, part in product(splits, (TRAIN, TEST) + (VALIDATION,) * (not data.separate)):
        found[data.splits.of(int(split), part)] = True
    return found


def _refuse_low(
    what: str, table: Table, is_low: Mask[ROWS, TARGETS], setting: LossSetting, targets: Targets
) -> None:
    if not is_low.any():
        return
    (row, column), least = np.argwhere(is_low)[0], loss_of(setting, targets.task).least
    if not targets.flat:
        what = f"Column {checks.some([targets.labels[column]])} of {what}"
    raise ValueError(
        f"{what} has {table.y[row, column]:g} in row {row}, and loss={setting!r} takes no "
        f"{'negative values' if least == 0 else f'values below {least:g}'}. If it stands "
        "for a gap, replace it with NaN; else use another loss."
    )
