"""Predicts the training X with the members for which each row was a test row or out of bag.

It also warns where such rows are not held out, or are held out from every member.
"""

from collections.abc import Iterator

import numpy as np

from vmapnets._data.encode.target_means import training_inner_folds
from vmapnets._data.matrices import checksum
from vmapnets._data.splits import SAMPLE, TEST, TRAIN, VALIDATION
from vmapnets._model import host
from vmapnets._model.prediction import Stack, stacks_of
from vmapnets._state.member_rows import out_of_bag
from vmapnets._state.record import Record
from vmapnets._util import checks
from vmapnets._util.arrays import MEMBERS, ROWS, Data, Floats, Ints
from vmapnets._util.grouping import group_means, groups


def predict_held_out(record: Record, X: Data, field: str) -> Floats:
    """Return the `field` "values" or "quantiles" of the predictions, in the user's shape."""
    roster, schema = record.roster, record.roster.schema
    host.require_fields(roster, (field,))
    matrix = schema.inputs.matrix(X)
    if checksum(matrix) != record.with_checksum_of(matrix).checksums[0]:
        raise ValueError(
            "predict_held_out takes the X that was trained on, with all of the same rows in the "
            "same order. For other rows, use predict."
        )
    validation_x = record.validation_data.x if record.validation_data else matrix
    record.splits.check(len(matrix), len(validation_x))
    configs, config = np.unique(roster.members["config"], return_inverse=True)
    shape = len(configs), len(matrix), *host.row_shape(roster, field)
    way_out = "Take them from a slice of the study."
    checks.require_memory("The predictions", 16.0 * np.prod(shape, dtype=float), way_out)
    sums, counts = np.zeros((2, *shape))
    rows = host.Runner(roster, matrix)
    for stack, own, inner_folds in _held_out_rows(record):
        columns = roster.result_columns(stack.members[0])
        for members, at, outputs in rows.outputs(stack, own, inner_folds):
            found = getattr(stack.head.predict(outputs, host.NUMPY), field)
            for slot, values in zip(config[members], found, strict=True):
                sums[slot, own[at], ..., columns] += values
                counts[slot, own[at], ..., columns] += 1
    rows.warn_of_far_values()
    sums /= np.where(counts > 0, counts, np.nan)
    if field == "quantiles":
        return schema.targets.decode_quantiles(sums)
    return roster.decode(sums) if schema.targets.task == "regression" else sums


def _held_out_rows(record: Record) -> Iterator[tuple[Stack, Ints[ROWS], Ints[ROWS] | None]]:
    """Yield stacks with their test rows, and then with their out-of-bag rows and inner folds."""
    roster, weights, split = record.roster, record.state.kept(), record.roster.members["split"]
    for stack in stacks_of(roster, weights, np.flatnonzero(record.splits.count[split, TEST])):
        yield stack, record.splits.of(split[stack.members[0]], TEST), None
    if len(bagged := np.flatnonzero(roster.field("bootstrap"))):
        check_resamples(record)
    for same_seed in groups(roster.members["seed"][bagged]):
        for stack in stacks_of(roster, weights, bagged[same_seed]):
            own = split[stack.members[0]]
            training = record.splits.of(own, TRAIN)  # It may repeat a row.
            rows = np.setdiff1d(training, training[~out_of_bag(record, stack.members[0])])
            order = np.argsort(training)
            places = order[np.searchsorted(training, rows, sorter=order)]
            has_means = roster.scaling.level_means.size
            yield (
                stack,
                rows,
                training_inner_folds(record.splits, own)[places] if has_means else None,
            )


def check_resamples(record: Record) -> None:
    """Raise or warn if a member may have trained on rows that its resample lacks."""
    if record.seen.is_redrawn:
        raise ValueError(
            "This study has no out-of-bag rows: train_more drew new resamples from rows that were "
            "trained on before. Train anew on all the rows, or give train_more the same X and "
            "validation."
        )
    if len(of_rows := record.splits.groups) and of_rows.max() < len(of_rows) - 1:
        checks.warn(
            "A bootstrap draws rows and not groups, so out-of-bag rows share their groups with "
            "rows that were trained on, and their errors are optimistic. Use cv for new groups."
        )
    if not record.seen.is_complete and not record.options.cv and record.epochs[:, 0].any():
        checks.warn(
            "This study was saved without a record of its rows, and has been through train_more. "
            "If the data changed there, its out-of-bag rows may have been trained on."
        )


def warn_of_folds_in_time(record: Record, members: Ints[MEMBERS]) -> None:
    """Warn of a mean over folds if one fold's test rows, the newest, were never trained on."""
    splits = record.splits.originals
    if len(np.unique(record.roster.members["fold"][members])) < 2:
        return
    part, is_used = splits.parts(), np.zeros(splits.rows.max() + 1, bool)
    is_used[splits.rows[part <= (SAMPLE if record.validation_data else VALIDATION)]] = True
    sizes, has_weight = record.held_out.stretches(splits)[1], record.held_out.weight > 0
    fold = (np.arange(len(splits)) % splits.folds).repeat(sizes)
    used = group_means(fold, np.where(has_weight, is_used[record.held_out_rows()], np.nan))
    if (used == 0).any() and (used > 0).any():
        checks.warn(
            "These folds seem to be in time order: no network was trained on the last test rows, "
            "and those of the early folds saw only the oldest rows. To predict new rows, use the "
            "study's refit(X, y), which trains the best configuration on them all."
        )
