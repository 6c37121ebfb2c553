"""When a study trains on with other splits: whether rows that it has seen are now held out."""

from dataclasses import replace
from numbers import Real

from typing import TYPE_CHECKING
import numpy as np

from vmapnets._data.dataset import Dataset, Table
from vmapnets._data.seen_rows import MOST_MARKS, NOTHING, SeenRows
from vmapnets._data.split.splits import TRAIN, VALIDATION
from vmapnets._model.roster import Roster
from vmapnets._util import checks
from vmapnets._util.arrays import ROWS, Data, Ints

if TYPE_CHECKING:
    from vmapnets._state.record import Record


def seen_after(
    record: "Record",
    data: Dataset,
    keys: Ints[ROWS] | None,
    checksums: tuple[str, str],
    validation: object,
) -> SeenRows:
    """The record of rows once `data` too is trained on. It warns of old validation rows."""
    if not record.state.progress["updates"].any():
        return NOTHING.and_training(data.table, keys, data.splits)
    in_place = _has_the_same_rows(record, data, checksums)
    if len(data.splits.all_of(VALIDATION)):
        _check_validation(record, data, keys, in_place, isinstance(validation, str | Real))
    is_bagged = any(record.roster.settings.values["bootstrap"])
    is_redrawn = record.seen.is_redrawn or (is_bagged and _redraws(record, data, keys, in_place))
    return replace(record.seen.and_training(data.table, keys, data.splits), is_redrawn=is_redrawn)


def _has_the_same_rows(record: "Record", data: Dataset, checksums: tuple[str, str]) -> bool:
    """In the same places. Either X shows it, or a y that is too varied to come again by chance."""
    if checksums[0] == record.checksums[0]:
        return True
    is_same_y, y = checksums[1].split()[0] == record.checksums[1].split()[0], data.table.y
    return is_same_y and 2 * len(np.unique(y[:MOST_MARKS])) > max(y[:MOST_MARKS].size, 20)


def _check_validation(
    record: "Record", data: Dataset, keys: Ints[ROWS] | None, in_place: bool, is_drawn: bool
) -> None:
    seen, held = record.seen, data.splits.all_of(VALIDATION)
    found, by_chance = seen.overlap(data.table_of(VALIDATION), keys, held)
    is_old = found > by_chance
    if not data.validation_data and in_place:
        is_old |= bool(np.isin(held, record.splits.all_of(TRAIN)).any())
    elif is_drawn and found:  # few rows prove little, but they are a draw from all the others
        is_old |= seen.has_some(data.table, keys, data.splits.all_of(TRAIN))
    is_known = seen.is_complete or (in_place and not record.epochs[:, 0].any())
    if is_old:
        checks.warn(
            "Some of the validation rows were trained on before, so their scores are optimistic. "
            "Pass a mask of rows that are new, or that were validation rows then."
        )
    elif not is_known and not data.validation_data:
        checks.warn(
            "This study was saved without a record of its rows. If it trained on some of the "
            "validation rows, their scores are optimistic."
        )


def _redraws(record: "Record", data: Dataset, keys: Ints[ROWS] | None, in_place: bool) -> bool:
    before, rows = record.splits, data.splits.all_of(TRAIN)
    if not in_place:
        return record.seen.has_some(data.table, keys, rows)
    has_same_counts = np.array_equal(data.splits.count[:, TRAIN], before.count[:, TRAIN])
    return not (has_same_counts and np.array_equal(rows, before.all_of(TRAIN)))


def warn_if_trained_on(roster: Roster, seen: SeenRows, X: Data, y: Data, per: Data | None) -> None:
    """Warn if the rows for a calibration include some that were trained on."""
    schema = roster.schema
    table = Table.checked(schema.inputs.encoded(X, roster.inputs_used()), schema.targets.matrix(y))
    if seen.has_some(table, schema.key_codes(per, len(table.x)), np.arange(len(table.x))):
        checks.warn(
            "Some of these rows were trained on, so the calibrated Ensemble will be too sure of "
            "itself. Calibrate on rows that were kept out of train."
        )
