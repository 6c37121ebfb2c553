"""From the arguments of a call to a Record of untrained members and the Dataset they read."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import product
from numbers import Integral
from typing import Any, Literal, NamedTuple

import numpy as np

from vmapnets._data import seen_rows
from vmapnets._data.dataset import (
    Dataset,
    Schema,
    Table,
    column_checksums,
    labelled_rows,
    read_validation_data,
)
from vmapnets._data.encode import encodings, target_means
from vmapnets._data.encode.scaling import Scaling, fit_scaling, without_outliers
from vmapnets._data.read import labels
from vmapnets._data.read.frames import Frame, check_aligned
from vmapnets._data.read.inputs import Inputs, frame_of
from vmapnets._data.read.targets import Targets
from vmapnets._data.split.folds import Given
from vmapnets._data.split.splits import TEST, TRAIN, VALIDATION, Splits, Splitter
from vmapnets._model.custom.identity import require_live
from vmapnets._model.fitted import Donor
from vmapnets._model.roster import MEMBER, Roster
from vmapnets._model.selections import extras_of
from vmapnets._operations import fine_tuning
from vmapnets._operations.memory_check import MemoryNeeds
from vmapnets._rules.losses import TaskName
from vmapnets._rules.stopping import NO_DATA
from vmapnets._settings.functions import Function
from vmapnets._settings.losses import LossSetting, loss_of
from vmapnets._settings.mlp import MLP
from vmapnets._settings.options import (
    CrossValidation,
    Keep,
    RunOptions,
    StudyOptions,
    Validation,
)
from vmapnets._settings.table import Settings
from vmapnets._state.recipes import has_targets
from vmapnets._state.record import Record, choose_held_out
from vmapnets._state.state import State
from vmapnets._util import checks
from vmapnets._util.arrays import (
    INPUTS,
    LEVELS,
    MEMBERS,
    MLPS,
    ROWS,
    SPLITS,
    TARGETS,
    Data,
    Floats,
    Ints,
    Mask,
    Records,
    Values,
)

MLPs = MLP | Iterable[MLP | Mapping[str, Any]] | Mapping[Any, MLP]


class Owners(NamedTuple):
    """The one problem that each MLP is for, in an earlier study, where they are not crossed."""

    schema: Schema
    keys: Values[MLPS] | Any  # None without per
    targets: Ints[MLPS]


def start(
    mlps: MLPs,
    X: Data | Frame,
    y: Data,
    *,
    task: TaskName | Literal["auto"],
    validation: Validation,
    cv: CrossValidation,
    groups: Data | None,
    per: Data | None,
    per_target: bool,
    sample_weight: Data | None,
    standardize: bool,
    split_seed: int,
    metric: str | None,
    keep: Keep,
    run: RunOptions,
    owners: Owners | None = None,
    scorer: Function | None = None,
    pretrained: Donor | None = None,
    has_callback: bool = False,
) -> tuple[Record, Dataset]:
    by_key = mlps if isinstance(mlps, Mapping) and per is not None else None
    paired, settings = by_key is not None, _settings(mlps, by_key)
    require_live(settings)
    check_aligned(
        X=X, y=y, per=per, groups=groups, sample_weight=sample_weight, validation=validation
    )
    frame = frame_of(X)
    if pretrained:
        settings = fine_tuning.suited(settings, pretrained, task, per_target)
        inputs, targets = pretrained.roster.schema.inputs, pretrained.roster.schema.targets
        table = Table.checked(inputs.matrix(frame, learning=True), targets.matrix(y))
    else:
        inputs, targets, table = _read(frame, y, settings, task, owners.schema if owners else None)
    x = table.x
    if per_target and targets.task == "classification" and len(targets.levels[0]) > 2:
        raise ValueError(f"per_target takes at most two classes; y has {len(targets.levels[0])}.")
    keys, key_codes = (None, None) if per is None else labelled_rows("per", per, len(x))
    if by_key is not None:
        settings = settings.take(_pairing(by_key, keys))  # type: ignore[arg-type]  # per was given
    table = table.weighted(sample_weight, key_codes)
    if pretrained:
        inputs = inputs.after(x)
    elif (counted := table.counted) is not None:
        inputs = inputs.of_rows(x, counted)
    inputs = encodings.extended(
        inputs, extras_of(settings, Schema(inputs, targets, keys, per_target))
    )
    schema = Schema(inputs, targets, keys, per_target)
    splitter = make_splitter(schema, table, key_codes, split_seed)
    group_codes = None if groups is None else labelled_rows("groups", groups, len(x))[1]
    splitter = replace(splitter, groups=group_codes, given=Given(X, y, groups))
    validation_data = read_validation_data(validation, schema)
    # At a pause, every member holds all that it needs to go on.
    room = MemoryNeeds.of(
        schema, settings, "all" if has_callback else keep, paired, crossed=owners is None
    )
    if cv is not None or keys is not None:  # whose splits may take long to make
        folds = min(int(cv), len(x)) if isinstance(cv, Integral) else 1
        room.require(folds, validation is not None)
    splits, folds = splitter.split(validation, cv, len(validation_data.x) if validation_data else 0)
    room.require(folds, bool(splits.count[:, VALIDATION].any()))
    precisions = inputs.precisions(frame)
    if pretrained:
        inherited = fine_tuning.scaling_of(pretrained, table, splits, standardize, precisions)
        scaling = inherited.scaling
    else:
        scaling = _fitted_scaling(schema, settings, table, splits, standardize, precisions)
    data = Dataset(table, validation_data, inputs, splits, scaling)
    if owners is None:
        roster = Roster.crossed(schema, settings, scaling, folds, paired)
    else:
        roster = Roster(schema, settings, scaling, _owned(settings, owners, keys))
    check_targets(roster, data)
    state = State.fresh(len(roster))
    state.status[~has_targets(roster, data, TRAIN)] = NO_DATA
    if pretrained:
        fine_tuning.warn_of_target_means(pretrained, settings)
        fine_tuning.give_weights(pretrained, roster, state, inherited)
    epochs = settings.column("epochs")[roster.members["settings"], None] * np.array([0, 1])
    options = StudyOptions(cv is not None, folds, paired, standardize, split_seed, metric, keep)
    held_out = choose_held_out(roster, data, options)
    checksums = table.checksums(key_codes)
    has_weights = options.keep != "scores"
    rows = (
        seen_rows.NOTHING.and_training(table, key_codes, splits)
        if has_weights
        else seen_rows.NOTHING
    )
    parts = splits, validation_data, held_out, checksums, epochs, rows, run
    return Record(
        roster, state, options, *parts, column_checksums(frame, x), scorer, pretrained
    ), data


def make_splitter(schema: Schema, table: Table, keys: Ints[ROWS] | None, seed: int) -> Splitter:
    stratify = schema.targets.task != "regression" and schema.targets.width == 1
    return Splitter(
        table.x, table.y, stratify, keys, schema.key_count, None, table.counted, seed, Given()
    )


def _read(
    frame: Frame, y: Data, settings: Settings, task: TaskName | Literal["auto"], like: Schema | None
) -> tuple[Inputs, Targets, Table]:
    inputs, x = Inputs.fit(frame, settings.values["inputs"], like.inputs if like else None)
    targets, values = Targets.fit(y, task, settings.values["loss"], like.targets if like else None)
    return inputs, targets, Table.checked(x, values)


def _fitted_scaling(
    schema: Schema,
    settings: Settings,
    table: Table,
    splits: Splits,
    standardize: bool,
    precisions: Floats[INPUTS],
) -> Scaling:
    inputs, targets = schema.inputs, schema.targets
    values = table.y if targets.task == "regression" else None
    means = target_means.fit(inputs, targets, table.x, table.y, table.weight, splits)
    scaling = fit_scaling(inputs, table.x, values, splits, standardize, precisions, means)
    if standardize and all(loss_of(s, targets.task).is_robust for s in settings.values["loss"]):
        return without_outliers(scaling, table.y, splits)
    return scaling


def _settings(mlps: MLPs, by_key: Mapping[Any, MLP] | None) -> Settings:
    if by_key is not None:
        return Settings.of(by_key.values())
    if isinstance(mlps, Mapping):
        raise TypeError(
            "mlps may be a mapping only as {key: MLP}, together with per. "
            "For the fields of one network, pass vn.MLP(**fields)."
        )
    if not isinstance(mlps, MLP | Iterable):
        raise TypeError(f"mlps must be an MLP or an iterable of them; got {mlps!r}.")
    return Settings.of([mlps] if isinstance(mlps, MLP) else mlps)


def _pairing(mlps: Mapping[Any, MLP], keys: Values[LEVELS]) -> Ints[LEVELS]:
    """For each key, the position of its MLP."""
    found = labels.positions(keys, mlps)
    if (found < 0).any():
        extra = [key for key, position in zip(mlps, found, strict=True) if position < 0]
        raise ValueError(f"mlps has keys that are not in per: {checks.some(extra)}. Drop them.")
    if len(absent := np.setdiff1d(np.arange(len(keys)), found)):
        raise ValueError(
            f"mlps must have an MLP for each key; it lacks {checks.some(keys[absent])}."
        )
    return np.unique(found, return_index=True)[1]


def _owned(settings: Settings, owners: Owners, keys: Values[LEVELS] | None) -> Records[MEMBERS]:
    members = np.zeros(len(settings), MEMBER)
    members["mlp"] = members["settings"] = np.arange(len(settings))
    members["config"], members["target"] = settings.configurations(), owners.targets
    if keys is not None:
        members["key"] = members["split"] = labels.positions(keys, owners.keys)
    return members[members["key"] >= 0]


# MERGED: Whether each member's loss takes the targets of its rows.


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
            if data.validation_data:
                _refuse_low(
                    "y_val", data.validation_data, data.validation_data.y < least, setting, targets
                )
    data.check_targets()


def _in_splits(data: Dataset, splits: Ints[SPLITS]) -> Mask[ROWS]:
    found = np.zeros(len(data.table.y), bool)
    for split, part in product(splits, (TRAIN, TEST) + (VALIDATION,) * (not data.validation_data)):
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
