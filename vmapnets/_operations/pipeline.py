"""Prepares the data for a run: reads it, splits it, scales it, and checks its targets.

`train` and `refit` take these steps in `new_study.py`, and `train_more` takes them in its own file.
A step that is given what an earlier model learned keeps it, and does not fit it anew.
"""

from collections.abc import Hashable
from dataclasses import replace
from itertools import product
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from vmapnets._data.dataset import (
    Dataset,
    Schema,
    Table,
    column_checksums,
    labelled_rows,
    read_validation_data,
)
from vmapnets._data.encode import target_means
from vmapnets._data.encode.encodings import flags_lacking
from vmapnets._data.encode.scaling import NO_INPUT, Rescaled, Scaling, fit_scaling, rescale
from vmapnets._data.encode.target_means import Means
from vmapnets._data.read.frames import Frame, as_frame, check_aligned
from vmapnets._data.read.inputs import MEAN, Inputs, frame_of, is_flag
from vmapnets._data.read.targets import Targets, whole_rows
from vmapnets._data.splits import TEST, TRAIN, VALIDATION, Splits, Splitter
from vmapnets._model.head import Head
from vmapnets._model.roster import Roster
from vmapnets._model.vectors import Vectors
from vmapnets._rules.losses import TaskName
from vmapnets._settings.losses import LossSetting, loss_of
from vmapnets._settings.mlp_table import Settings
from vmapnets._settings.options import DataArguments, StudyOptions
from vmapnets._state.record import Record, choose_held_out
from vmapnets._state.state import State
from vmapnets._util import checks
from vmapnets._util.arrays import MEMBERS, MLPS, ROWS, SPLITS, TARGETS, Floats, Ints, Mask
from vmapnets._util.grouping import groups

# The weights from an input that was constant are scaled by this. They then move predictions by no
# more than rounding does, and unlike zero they let a gradient through a ReLU with no other input.
_NEAR_ZERO = 2.0**-22


class ReadData(NamedTuple):
    """A call's data as numbers, before it is split."""

    given: DataArguments
    frame: Frame  # X itself
    schema: Schema
    table: Table
    keys: Ints[ROWS] | None  # the number of each row's key
    losses: list[LossSetting]  # those of the members, which decide what a missing target means


def read_new(
    given: DataArguments,
    settings: Settings,
    task: TaskName | Literal["auto"],
    per_target: bool,
    like: Schema | None,
) -> ReadData:
    """Learn the columns, levels and classes from the data, in the order of `like` if given."""
    frame = _frame(given)
    inputs, x = Inputs.fit(frame, settings.values["inputs"], like.inputs if like else None)
    losses = settings.values["loss"]
    targets, y = Targets.fit(given.y, task, losses, like.targets if like else None)
    found = _with_keys(given, frame, Schema(inputs, targets, None, per_target), x, y, losses)
    if (counted := found.table.counted) is None:
        return found
    return found._replace(schema=replace(found.schema, inputs=inputs.of_rows(x, counted)))


def read_as(given: DataArguments, schema: Schema, losses: list[LossSetting]) -> ReadData:
    """Read the data as an earlier model's was read. If that has keys, the rows must have those."""
    frame = _frame(given)
    x = schema.inputs.matrix(frame, learning=True)
    y = schema.targets.matrix(given.y)
    schema = with_names(replace(schema, inputs=schema.inputs.with_blanks_of(x)), given)
    return _with_keys(given, frame, schema, x, y, losses)


def with_names(schema: Schema, given: DataArguments) -> Schema:
    """Give a model of arrays the column names of these frames, by which later ones are matched."""
    inputs, targets = schema.inputs, schema.targets
    if inputs.names is None and (X := frame_of(given.X)).width == inputs.width:
        inputs = replace(inputs, names=_given_names(X))
    has_its_width = getattr(given.y, "shape", ())[1:] == (targets.width,)
    if targets.names is None and targets.width > 1 and has_its_width:
        targets = replace(targets, names=_given_names(as_frame("y", given.y)))
    return replace(schema, inputs=inputs, targets=targets)


def split(read: ReadData, seed: int, earlier: Record | None = None) -> tuple[Splits, Table | None]:
    """Return the splits, and the rows of `validation=(X_val, y_val)`."""
    given, _, schema, table, keys, losses = read
    groups = _groups(read, earlier)
    validation_data = read_validation_data(given.validation, schema, losses)
    stratify = schema.targets.task != "regression" and schema.targets.width == 1
    splitter = Splitter(
        table.x, table.y, stratify, keys, schema.key_count, groups, table.counted, seed, given
    )
    validation_rows = len(validation_data.x) if validation_data else 0
    return splitter.split(given.validation, given.cv, validation_rows), validation_data


def has_robust_loss(settings: Settings, task: TaskName) -> Mask[MLPS]:
    return settings.column("loss", lambda loss: loss_of(loss, task).is_robust)


def fit_target_means(
    read: ReadData, splits: Splits, is_robust: Mask[SPLITS], earlier: Scaling | None = None
) -> Means:
    schema, table = read.schema, read.table
    means = Means(earlier.level_means, earlier.level_units) if earlier else None
    return target_means.fit(
        schema.inputs, schema.targets, table.x, table.y, table.weight, splits, is_robust, means
    )


def scale_new(
    read: ReadData, splits: Splits, is_robust: Mask[SPLITS], standardize: bool, independent: bool
) -> Scaling:
    """Fit a scaling. `independent` keys get no flags for the levels that only other keys have."""
    inputs, task, table = read.schema.inputs, read.schema.targets.task, read.table
    y, means = table.y if task == "regression" else None, fit_target_means(read, splits, is_robust)
    precisions = inputs.precisions(read.frame)
    scaling = fit_scaling(inputs, table.x, y, splits, standardize, precisions, means, is_robust)
    if independent and read.keys is not None and is_flag(inputs.level).any():
        lacks = flags_lacking(inputs, table.x, table.counted, read.keys, read.schema.key_count)
        scaling.x_fill[np.tile(lacks.repeat(splits.folds, axis=0), (splits.copies, 1))] = NO_INPUT
    return scaling


def scale_as(
    read: ReadData,
    splits: Splits,
    is_robust: Mask[SPLITS],
    standardize: bool,
    earlier: Scaling,
    means: Means,
) -> Rescaled:
    """Keep an earlier scaling, except for what was constant then and differs in these rows."""
    inputs, x, y = read.schema.inputs, read.table.x, read.table.y
    precisions = inputs.precisions(read.frame)
    return rescale(earlier, inputs, x, y, splits, standardize, precisions, means, is_robust)


def describe_rows(data: Dataset, roster: Roster, options: StudyOptions) -> dict[str, Any]:
    """Return the fields of a Record that say which rows it trains on."""
    return {
        "splits": data.splits,
        "validation_data": data.validation_data,
        "held_out": choose_held_out(roster, data, options),
    }


def checksums(read: ReadData) -> dict[str, Any]:
    """Return the fields of a Record by which it recognises its data."""
    return {
        "checksums": read.table.checksums(read.keys),
        "column_checksums": column_checksums(read.frame, read.table.x),
    }


def check_targets(roster: Roster, data: Dataset, frame: Frame) -> None:
    """Refuse targets that a member's loss cannot take, and data that has no targets at all."""
    targets, codes = roster.schema.targets, roster.codes("loss")
    for code in np.unique(codes):
        setting = roster.settings.values["loss"][code]
        if (least := loss_of(setting, targets.task).least) > -np.inf:
            is_low = data.table.y < least
            splits = np.unique(roster.members["split"][codes == code])
            if len(splits) < len(data.splits):  # The other keys have other losses.
                is_low &= _in_splits(data, splits)[:, None]
            _refuse_low("y", data.table, is_low, setting, targets, frame)
            if validation := data.validation_data:
                _refuse_low("y_val", validation, validation.y < least, setting, targets, frame)
    data.check_targets()


def reset_unused_weights(roster: Roster, state: State, rescaled: Rescaled) -> None:
    """Let members learn an input or a target that was constant, with no jump in predictions.

    The weights from those inputs and to those outputs never counted, so they are cut in `state`.
    """
    table = roster.members
    is_touched = np.hstack([rescaled.inputs, rescaled.targets]).max(axis=1)[table["split"]]
    members = np.flatnonzero(is_touched)
    split, target = table["split"][members], table["target"][members]
    which, selection = roster.architecture[members], roster.selection[members]
    for group in groups(split, target, which, selection):
        first = group[0]
        architecture = roster.architectures[which[first]]
        if not architecture.is_dense:  # It is not known which of its weights read an input.
            continue
        factors = np.ones(architecture.size, np.float32)
        shifts = np.zeros_like(factors)
        layers = architecture.params(factors)
        (first_W, _), (last_W, last_b) = layers[0], layers[-1]
        first_W[rescaled.inputs[split[first], roster.selections[selection[first]]]] = _NEAR_ZERO
        own = split[first], roster.columns_of(members[first])
        if rescaled.targets[own].any() and not architecture.loss.own:
            outputs = np.tile(rescaled.targets[own], architecture.loss.copies)
            last_W[:, outputs] = last_b[outputs] = 0
            head = Head.of(architecture, rescaled.scaling, *own)
            biases = np.tile(_first_outputs(head, rescaled.new_means[own]), head.loss.copies)
            architecture.params(shifts)[-1][1][outputs] = biases[outputs]
        for vectors in (state.weights, state.best):
            _change(vectors, members[group], factors, shifts)
        if not callable(architecture.optimizer):
            _change(state.moments, members[group], np.tile(factors == 1, 2), 0.0)


def _frame(given: DataArguments) -> Frame:
    names = "X", "y", "per", "groups", "sample_weight", "validation"
    check_aligned(**{name: getattr(given, name) for name in names})
    return frame_of(given.X)


def _given_names(frame: Frame) -> list[Hashable] | None:
    """The numbers that pandas gives to unnamed columns are no names."""
    return None if frame.names == list(range(frame.width)) else frame.names


def _groups(read: ReadData, earlier: Record | None) -> Ints[ROWS] | None:
    """Return each row's group. An `earlier` study remembers the groups of its own rows."""
    given, table = read.given, read.table
    if given.groups is not None:
        return labelled_rows("groups", given.groups, len(table.x))[1]
    if earlier is None or not len(groups := earlier.splits.groups):
        return None
    if len(groups) == len(table.x) and earlier.has_the_rows_of(table):
        return groups
    if isinstance(given.validation, str | Real) or (read.schema.inputs.level == MEAN).any():
        checks.warn(
            "This study was trained with groups, and these rows have none. Validation rows and "
            "target means may then leak between the rows of a group. Pass groups."
        )
    return None


def _with_keys(
    given: DataArguments,
    frame: Frame,
    schema: Schema,
    x: Floats,
    y: Floats,
    losses: list[LossSetting],
) -> ReadData:
    """Join the matrices of X and y with the rows' keys and weights."""
    table = Table.checked(x, whole_rows(y, losses, schema.per_target))
    classes, keys = schema.targets.class_count, None
    if schema.per_target and classes > 2:
        raise ValueError(
            f"per_target takes at most two classes; y has {classes}. It is for several columns of "
            "y, so leave it out: one network then learns all the classes of this column."
        )
    if schema.keys is not None:
        keys = schema.key_codes(given.per, len(table.x), "Train a new study for new keys.")
    elif given.per is not None:
        labels, keys = labelled_rows("per", given.per, len(table.x))
        schema = replace(schema, keys=labels)
    return ReadData(given, frame, schema, table.weighted(given.sample_weight, keys), keys, losses)


def _in_splits(data: Dataset, splits: Ints[SPLITS]) -> Mask[ROWS]:
    found = np.zeros(len(data.table.y), bool)
    parts = (TRAIN, TEST) if data.validation_data else (TRAIN, TEST, VALIDATION)
    for split, part in product(splits, parts):
        found[data.splits.of(int(split), part)] = True
    return found


def _refuse_low(
    what: str,
    table: Table,
    is_low: Mask[ROWS, TARGETS],
    setting: LossSetting,
    targets: Targets,
    frame: Frame,
) -> None:
    if not is_low.any():
        return
    (row, column), least = np.argwhere(is_low)[0], loss_of(setting, targets.task).least
    if not targets.flat:
        what = f"Column {checks.some([targets.labels[column]])} of {what}"
    raise ValueError(
        f"{what} has {table.y[row, column]:g} in {frame.name_row(row)}, and loss={setting!r} takes "
        f"no {'negative values' if least == 0 else f'values below {least:g}'}. If it stands "
        "for a missing value, replace it with NaN; else use another loss."
    )


@np.errstate(all="ignore")
def _first_outputs(head: Head, new_means: Floats[TARGETS]) -> Floats[TARGETS]:
    """Return outputs that predict the old constant, or the new mean if no output can give that."""
    origin, unit = head.training_units()
    old, new = (head.loss.link.output((y - origin) / unit) for y in (head.mean, new_means))
    return np.where(np.isfinite(old), old, new)


def _change(
    vectors: Vectors, members: Ints[MEMBERS], factors: Floats | Mask, shifts: Floats | float
) -> None:
    if len(members := members[vectors.lengths[members] > 0]):
        vectors.put(members, Vectors.of_rows(vectors.take(members).matrix() * factors + shifts))
