"""Makes the Record of untrained members that `train` or `refit` starts from, and their Dataset.

A study that the machine cannot hold is refused before any of it is made.
"""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, Literal, NamedTuple

import numpy as np

from vmapnets._data.dataset import Dataset, Schema
from vmapnets._data.encode import encodings, target_means
from vmapnets._data.encode.scaling import BYTES_PER_COLUMN
from vmapnets._data.read import labels
from vmapnets._data.read.datasets import Datasets
from vmapnets._data.read.frames import check_aligned
from vmapnets._data.read.inputs import frame_of
from vmapnets._data.splits import TEST, TRAIN, VALIDATION, Splits
from vmapnets._model.custom.identity import require_live
from vmapnets._model.fitted import FittedModel
from vmapnets._model.roster import MEMBER, Roster, extras_of, widest_architectures
from vmapnets._model.seeds import independent_seeds
from vmapnets._operations import fine_tuning, follow_ups, pipeline
from vmapnets._operations.pipeline import ReadData
from vmapnets._rules.losses import TaskName
from vmapnets._rules.stopping import NO_DATA
from vmapnets._scoring.ranking import healthy, leading
from vmapnets._scoring.scores import SCORE_COLUMNS
from vmapnets._settings.functions import Function
from vmapnets._settings.mlp import MLP
from vmapnets._settings.mlp_table import Settings
from vmapnets._settings.options import DataArguments, Keep, RunOptions, StudyOptions
from vmapnets._state.recipes import has_targets, patience_epochs
from vmapnets._state.record import Record
from vmapnets._state.seen_rows import SeenRows
from vmapnets._state.state import State
from vmapnets._util import checks
from vmapnets._util.arrays import LEVELS, MEMBERS, Ints, Mask, Records
from vmapnets._util.grouping import combinations, groups

MLPs = MLP | Iterable[MLP | Mapping[str, Any]] | Mapping[Any, MLP]

_BYTES_PER_MEMBER = 900  # A member's columns take this, in the study and in a job.
_COPIES = {"all": 4, "weights": 1, "scores": 0}  # Each `keep` holds so many copies of the weights.
_LARGE_DATA = 2**19  # So many values of X repay the start of a thread.
_WORKING_BYTES = 4 * 8  # Each weight takes this while its member trains.


class Call(NamedTuple):
    """The checked arguments of a call, other than its MLPs and its data."""

    task: TaskName | Literal["auto"]
    per_target: bool
    standardize: bool
    split_seed: int
    independent: bool
    keep: Keep
    run: RunOptions
    pretrained: FittedModel | None
    metric: str | None = None
    scorer: Function | None = None
    has_callback: bool = False


def new_study(
    mlps: MLPs, given: DataArguments, call: Call, earlier: Record | None = None
) -> tuple[Record, Dataset]:
    """Return the record of untrained members, and their data.

    Every MLP gets a member on every problem. `refit` instead passes an `earlier` record with one
    member for each MLP, whose problem that MLP takes.
    """
    leaders = earlier.roster if earlier else None
    paired, pretrained = isinstance(mlps, Mapping) and given.per is not None, call.pretrained
    settings = _settings(mlps, paired)

    if pretrained:
        pretrained = fine_tuning.with_names(pretrained, given)
        settings = fine_tuning.suited(settings, pretrained, call.task, call.per_target)
        schema = replace(pretrained.roster.schema, per_target=call.per_target)
        read = pipeline.read_as(given, schema, settings.values["loss"])
    else:
        like = leaders.schema if leaders else None
        read = pipeline.read_new(given, settings, call.task, call.per_target, like)
    if paired:
        settings = settings.take(_pairing(mlps, read.schema.keys))
    inputs = encodings.extended(read.schema.inputs, extras_of(settings, read.schema))
    schema = replace(read.schema, inputs=inputs)
    read = read._replace(schema=schema)

    problems_each = schema.target_groups * (1 if paired else schema.key_count)
    count = len(settings) * (1 if leaders else problems_each)
    # At a callback's pause, every member holds all that it needs to go on.
    needs = MemoryNeeds.of(schema, settings, "all" if call.has_callback else call.keep, count)
    if given.cv is not None or given.per is not None:  # These splits may take long to make.
        folds = min(int(given.cv), len(read.frame)) if isinstance(given.cv, Integral) else 1
        needs.require(folds, given.validation is not None)
    splits, validation_data = pipeline.split(read, call.split_seed, earlier)
    # Robust losses scale y in their own way, and so get their own copy of the splits.
    is_robust = pipeline.has_robust_loss(settings, schema.targets.task)
    first, copy = combinations(is_robust.astype(int))
    folds, originals = splits.folds, len(splits)
    needs.require(folds, bool(splits.count[:, VALIDATION].any()), len(first))
    splits, is_robust = splits.repeated(len(first)), is_robust[first].repeat(originals)

    with ThreadPoolExecutor(1) as beside:  # Hashing large data takes as long as scaling it.
        hashes: Callable[[], dict[str, Any]] = partial(_hashes, read, settings, splits, call.keep)
        if read.table.x.size > _LARGE_DATA and call.run.threads != 1:
            hashes = beside.submit(hashes).result
        if pretrained:
            inherited = fine_tuning.inherited_scaling(
                pretrained, read, splits, is_robust, call.standardize
            )
            scaling = inherited.scaling
        else:
            scaling = pipeline.scale_new(
                read, splits, is_robust, call.standardize, call.independent
            )
    data = Dataset(read.table, validation_data, inputs, splits, scaling)

    if leaders:
        roster = Roster(schema, settings, scaling, _one_problem_each(settings, leaders, schema))
    else:
        roster = Roster.crossed(schema, settings, scaling, folds, paired)
    roster.members["split"] += originals * copy[roster.members["settings"]]
    if call.independent:
        roster.members["seed"] = independent_seeds(roster.members, schema, given.cv is not None)
    roster.check_losses()
    pipeline.check_targets(roster, data, read.frame)
    if given.cv is not None:
        _warn_of_keys_without_folds(schema, splits)
    state = State.fresh(len(roster), len(SCORE_COLUMNS))
    state.status[~has_targets(roster, data, TRAIN)] = NO_DATA
    if isinstance(given.per, Datasets):
        _warn_of_datasets_without_targets(roster, splits, state.status == NO_DATA, given.cv is None)
    if pretrained:
        follow_ups.warn_of_another_scale(roster, data)
        fine_tuning.give_weights(pretrained, roster, state, inherited)

    has_cv, seed = given.cv is not None, call.split_seed
    options = StudyOptions(
        has_cv, folds, paired, call.standardize, seed, call.metric, call.keep, call.independent
    )
    return Record(
        roster=roster,
        state=state,
        options=options,
        run=call.run,
        epochs=roster.field("epochs")[:, None] * np.array([0, 1]),
        scorer=call.scorer,
        pretrained=pretrained,
        **pipeline.describe_rows(data, roster, options),
        **hashes(),
    ), data


def _hashes(read: ReadData, settings: Settings, splits: Splits, keep: Keep) -> dict[str, Any]:
    """Return the fields of a Record by which it recognises its data and its training rows."""
    seen = SeenRows.nothing(settings, read.schema, is_array=read.frame.array is not None)
    if keep != "scores":
        seen = seen.and_training(read.table, read.keys, splits)
    return pipeline.checksums(read) | {"seen": seen}


def for_refit(record: Record, given: DataArguments) -> tuple[Record, Dataset]:
    """Prepare to train each problem's best configuration again, on all the given rows."""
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
        if not epochs and record.state.progress["updates"][members].any():
            raise ValueError(
                "refit trains anew for as many epochs as the study did, and it has finished none. "
                "A learner's steps are not epochs. To continue from its weights, use train_more."
            )
        rows = np.unique(roster.members["settings"][members])
        for mlp in dict.fromkeys(map(roster.settings.mlp, rows)):
            mlps.append(replace(mlp, epochs=epochs, patience=None))
            leaders.append(members[0])
    kept = schema.targets.task, schema.per_target, options.standardize, options.split_seed
    call = Call(*kept, options.independent, "weights", record.run, record.pretrained)
    return new_study(mlps, given._replace(X=frame), call, record.take(np.array(leaders)))


def _warn_of_keys_without_folds(schema: Schema, splits: Splits) -> None:
    tested = splits.originals.count[:, TEST].reshape(schema.key_count, -1).sum(axis=1)
    if schema.keys is not None and not tested.all():
        checks.warn(
            f"{(tested == 0).sum():,} keys have too few rows or groups for cv, so they get no "
            f"networks and predict NaN: {checks.some(schema.keys[tested == 0])}. Use fewer folds, "
            "train them without cv, or send their rows to another model with unknown=."
        )


def _warn_of_datasets_without_targets(
    roster: Roster, splits: Splits, has_no_data: Mask[MEMBERS], has_no_cv: bool
) -> None:
    has_a_fold = has_no_cv | (splits.count[roster.members["split"], TEST] > 0)
    if (lacking := has_no_data & has_a_fold).any():
        checks.warn(
            f"No training row has both a target and a weight{roster.named_problems(lacking)}. "
            "Those members have the status no_data: they predict NaN, and join no Ensemble."
        )


def _settings(mlps: Any, paired: bool) -> Settings:
    if isinstance(mlps, Mapping) and not paired:
        raise TypeError(
            "mlps may be a mapping only as {key: MLP}, together with per. "
            "For the fields of one network, pass vn.MLP(**fields)."
        )
    if not isinstance(mlps, MLP | Iterable):
        raise TypeError(f"mlps must be an MLP or an iterable of them; got {mlps!r}.")
    listed: Any = mlps.values() if isinstance(mlps, Mapping) else mlps
    settings = Settings.of([mlps] if isinstance(mlps, MLP) else listed)
    require_live(settings)
    return settings


def _pairing(mlps: Any, keys: Any) -> Ints[LEVELS]:
    """Return the position of each key's MLP in the mapping `mlps`."""
    found = labels.positions(keys, mlps)
    if (found < 0).any():
        extra = [key for key, position in zip(mlps, found, strict=True) if position < 0]
        raise ValueError(f"mlps has keys that are not in per: {checks.some(extra)}. Drop them.")
    if len(absent := np.setdiff1d(np.arange(len(keys)), found)):
        lacking = checks.some(keys[absent])
        raise ValueError(f"mlps must have an MLP for each key; it lacks {lacking}.")
    return np.unique(found, return_index=True)[1]


def _one_problem_each(settings: Settings, leaders: Roster, schema: Schema) -> Records[MEMBERS]:
    """Make a member for each MLP on its earlier problem, unless its key has no rows here."""
    members = np.zeros(len(settings), MEMBER)
    members["mlp"] = members["settings"] = np.arange(len(settings))
    members["config"], members["target"] = settings.configurations(), leaders.members["target"]
    members["seed"] = settings.column("seed")
    if schema.keys is not None and (earlier := leaders.schema.keys) is not None:
        keys = labels.positions(schema.keys, earlier[leaders.members["key"]])
        members["key"] = members["split"] = keys
    return members[members["key"] >= 0]


@dataclass(frozen=True)
class MemoryNeeds:
    schema: Schema
    settings: Settings
    members: int  # the number in each fold
    kept: float  # the average bytes of a member, without its history
    working: float  # the bytes of the largest member while it trains

    @classmethod
    def of(cls, schema: Schema, settings: Settings, keep: str, members: int) -> "MemoryNeeds":
        architectures, which = widest_architectures(settings, schema)
        sizes = np.array([float(architecture.size) for architecture in architectures])[which]
        kept = 4 * _COPIES[keep] * sizes.mean() + _BYTES_PER_MEMBER
        return cls(schema, settings, members, kept, _WORKING_BYTES * sizes.max())

    def require(self, folds: int, validates: bool, copies: int = 1) -> None:
        schema, epochs = self.schema, self.settings.column("epochs")
        splits = copies * folds * schema.key_count
        columns = len(schema.inputs.source) + schema.targets.width
        checks.require_memory(
            f"The scaling of {columns:,} inputs and targets in {splits:,} keys and folds",
            float(splits) * columns * BYTES_PER_COLUMN,
            "Leave out a column of many levels, or use fewer bins, keys or folds.",
        )
        target_means.require_room(schema.inputs, schema.targets, splits)
        if validates:  # Count only the epochs that are sure to be run.
            patience = self.settings.column("patience", patience_epochs)
            epochs = np.where(patience > 0, np.minimum(epochs, patience), epochs)
        checks.require_memory(
            f"A study of {self.members * folds:,} members",
            self.members * folds * (self.kept + 8.0 * epochs.mean()) + self.working,
            "Train fewer or smaller networks, or keep less of them: keep='weights' or "
            "keep='scores'.",
        )
