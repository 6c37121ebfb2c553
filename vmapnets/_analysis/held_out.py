"""Predictions on rows that a member did not train on."""

from collections.abc import Iterator

import numpy as np

from vmapnets._data.encode.target_means import training_inner_folds
from vmapnets._data.matrices import checksum
from vmapnets._data.split.splits import TEST, TRAIN
from vmapnets._model import host
from vmapnets._rules import hashing
from vmapnets._state.record import Record
from vmapnets._util import checks
from vmapnets._util.arrays import COLUMNS, ROWS, Data, Floats, Ints, Mask
from vmapnets._util.grouping import groups
from vmapnets._util.memory import require_memory


def predict_held_out(record: Record, X: Data) -> Floats:
    schema = record.roster.schema
    matrix = schema.inputs.matrix(X)
    if checksum(matrix) != record.recognising(matrix).checksums[0]:
        raise ValueError(
            "predict_held_out takes the X that was trained on, with the same rows in the same "
            "order. For other rows, use predict."
        )
    record.splits.check(
        len(matrix), len(record.validation_data.x) if record.validation_data else len(matrix)
    )
    configs, config = np.unique(record.roster.members["config"], return_inverse=True)
    shape = len(configs), len(matrix), host.result_width(schema)
    require_memory(
        "The predictions",
        16.0 * np.prod(shape, dtype=float),
        "Take them from a slice of the study.",
    )
    sums, counts = np.zeros((2, *shape))
    for piece in host.watched(schema, _held_out_pieces(record, matrix)):
        for slot, values in zip(config[piece.members], piece.values, strict=True):
            sums[slot, piece.rows, piece.columns] += values
            counts[slot, piece.rows, piece.columns] += 1
    counts[counts == 0] = np.nan
    sums /= counts
    return host.as_predictions(schema, sums) if schema.targets.task == "regression" else sums


def _held_out_pieces(record: Record, matrix: Floats[ROWS, COLUMNS]) -> Iterator[host.Piece]:
    roster, weights, members = record.roster, record.state.kept(), record.roster.members

    def test_rows(member: int) -> Ints[ROWS]:
        return record.splits.of(members["split"][member], TEST)

    def out_of_bag_rows(member: int) -> Ints[ROWS]:
        rows = record.splits.of(members["split"][member], TRAIN)
        return np.setdiff1d(rows, rows[~out_of_bag(record, member)])  # a fold may repeat a row

    def inner_folds(member: int, some: Ints[ROWS]) -> Ints[ROWS]:
        rows = record.splits.of(members["split"][member], TRAIN)
        order = np.argsort(rows)
        return training_inner_folds(rows)[order[np.searchsorted(rows, some, sorter=order)]]

    yield from host.pieces(roster, weights, matrix, np.arange(len(roster)), test_rows)
    bagged = np.flatnonzero(roster.settings.column("bootstrap")[members["settings"]])
    if len(bagged):
        check_resamples(record)
    inner_folds_of = inner_folds if roster.scaling.level_means.size else None
    for same_seed in groups(roster.settings.codes["seed"][members["settings"][bagged]]):
        yield from host.pieces(
            roster, weights, matrix, bagged[same_seed], out_of_bag_rows, inner_folds_of
        )


def check_resamples(record: Record) -> None:
    """Whether the rows that a member's resample lacks are rows that it has not seen."""
    if record.seen.is_redrawn:
        raise ValueError(
            "This study has no out-of-bag rows: train_more drew new resamples from rows that were "
            "trained on before. Train anew on all the rows, or give train_more the same X and "
            "validation."
        )
    if not record.seen.is_complete and not record.options.cv and record.epochs[:, 0].any():
        checks.warn(
            "This study was saved without a record of its rows, and has been through train_more. "
            "If the data changed there, its out-of-bag rows may have been trained on."
        )


def out_of_bag(record: Record, member: int | np.integer) -> Mask[ROWS]:
    """A mask over the member's list of training rows."""
    row = record.roster.members[member]
    count = record.splits.count[row["split"], TRAIN]
    key = hashing.seed_keys(np.array([record.roster.settings.value("seed", row["settings"])]))
    drawn = hashing.resampled(key, np.arange(count, dtype=np.uint32), np.uint32(count))
    return np.bincount(drawn, minlength=count) == 0
