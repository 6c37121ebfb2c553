"""Turns a study or a fitted model into the contents of a file or a pickle, and back.

The arrays go by the table in `layout.py`. This file has the header, and the checks that involve
several parts of a file.
"""

from dataclasses import fields, replace
from typing import Any, get_args

import numpy as np

from vmapnets._data.dataset import Schema, Table
from vmapnets._data.encode import encodings, target_means
from vmapnets._data.encode.scaling import OF_MEANS, Scaling
from vmapnets._data.encode.unions import X_NAMES
from vmapnets._data.read.inputs import MEAN, RAMP, ROBUST, Extra, Inputs
from vmapnets._data.read.targets import Targets
from vmapnets._data.splits import MOST_SPACED, SAMPLE, SAMPLE_ROWS, TEST, TRAIN, Splits
from vmapnets._io import archive, layout, values
from vmapnets._io.archive import Contents, Path
from vmapnets._io.layout import Reader
from vmapnets._io.values import Arrays, Header, Json
from vmapnets._model.custom.identity import by_name, for_predicting, saved_scorer
from vmapnets._model.fitted import Calibration, FittedModel
from vmapnets._model.roster import MEMBER, Roster, extras_of
from vmapnets._rules.losses import TaskName
from vmapnets._rules.stopping import PROGRESS
from vmapnets._scoring.scores import SCORE_COLUMNS
from vmapnets._settings.losses import task_of_losses
from vmapnets._settings.mlp import CHECKS, FIELDS, LAYER_FIELDS, MOST_BINS, check_layers
from vmapnets._settings.mlp_table import Settings
from vmapnets._settings.options import Keep, RunOptions, StudyOptions
from vmapnets._state.consistency import check_lengths, check_state, require, within
from vmapnets._state.record import HeldOut, Record
from vmapnets._state.seen_rows import SeenRows
from vmapnets._state.state import TEXTS, VECTORS, State
from vmapnets._util import checks
from vmapnets._util.arrays import ROWS, TARGETS, Floats
from vmapnets._util.grouping import combinations, distinct, offsets

_SEEN = "is_complete", "is_redrawn"


def dump_model(kind: str, model: FittedModel) -> Contents:
    header, arrays = _dump_roster(for_predicting(model.roster))
    arrays |= layout.written(layout.MODEL, model)
    if model.calibration:
        arrays |= layout.written(layout.CALIBRATION, model.calibration)
    return archive.stamped({"kind": kind, "calibrated": bool(model.calibration)} | header, arrays)


def save_model(path: Path, kind: str, model: FittedModel) -> None:
    archive.write(path, dump_model(kind, replace(model, roster=by_name(model.roster))))


def restore_model(header: Header, arrays: Arrays) -> FittedModel:
    roster = _restore_roster(header, read := Reader(arrays))
    require(len(roster) == 1 or (header["kind"] == "ensemble" and len(roster)), "the members")
    check_lengths("weights", (weights := read.ragged("weights")).lengths, roster.sizes())
    calibration = None
    if header["calibrated"]:
        numbers, counts = read["calibration"], read["calibration.counts"]
        are_temperatures = within(counts, 2) and (np.isfinite(numbers) & (numbers > 0)).all()
        are_residuals = bool(roster.losses[0].levels) or (numbers >= 0).all()
        is_regression = roster.schema.targets.task == "regression"
        is_valid = are_residuals if is_regression else are_temperatures
        require(is_valid and len(numbers) == counts.sum(), "the calibration")
        calibration = Calibration(numbers, counts, read["calibration.is_additive"])
    totals = np.bincount(combinations(roster.problem)[1], shares := read["shares"])
    require(totals.all(), "shares")
    return FittedModel(roster, weights, shares, calibration)


def dump_study(record: Record, checkpoint: Header | None = None) -> Contents:
    header, arrays = _dump_roster(record.roster)
    state, best_is_last = record.state.without_duplicate_best()
    arrays |= layout.written(layout.STUDY, replace(record, state=state))
    arrays |= layout.written(layout.BEST_IS_LAST, best_is_last)
    if record.validation_data:
        arrays |= layout.written(layout.VALIDATION_DATA, record.validation_data)
    init, init_arrays = dump_model("net", record.pretrained) if record.pretrained else (None, {})
    arrays |= values.as_pretrained(init_arrays)
    header |= {name: distinct(getattr(state, name).tolist())[0] for name in TEXTS} | {
        "kind": "study",
        "terms": record.options._asdict(),  # Every version has this name for the StudyOptions.
        "scores": list(SCORE_COLUMNS),
        "held_out": [record.held_out.part, record.held_out.most],
        "validation": record.validation_data is not None,
        "checksums": record.checksums,
        "seen": {name: getattr(record.seen, name) for name in _SEEN},
        "checkpoint": checkpoint,
        "scorer": values.dump_list([record.scorer] if record.scorer else None),
        "init": init,
    }
    return archive.stamped(header, arrays)


def with_names_only(record: Record) -> Record:
    """Replace every live function by its identity, which is all that a file holds of it."""
    if init := record.pretrained:
        init = replace(init, roster=by_name(init.roster))
    scorer = record.scorer and saved_scorer(record.scorer)
    return replace(record, roster=by_name(record.roster), scorer=scorer, pretrained=init)


def save_study(path: Path, record: Record, checkpoint: Header | None = None) -> None:
    archive.write(path, dump_study(with_names_only(record), checkpoint))


def restore_study(header: Header, arrays: Arrays) -> Record:
    roster = _restore_roster(header, read := Reader(arrays))
    options, state, epochs = _options(header["terms"]), _state(roster, header, read), read["epochs"]
    splits = _splits(read, options.folds, bool(header["validation"]))
    require((epochs[:, 1] >= state.progress["epoch"]).all(), "the epochs")
    flags = (bool(header["seen"][name]) for name in _SEEN)
    seen = SeenRows(read["seen"], read["seen.views"], read["seen.chances"], *flags)
    (of_x, of_rest), of_columns = header["checksums"], read["column_checksums"]
    require(len(of_columns) in (0, roster.schema.inputs.width), "the checksums")
    (scorer,) = values.restore_list(header["scorer"]) or [None]
    require(scorer is None or callable(scorer), "the metric")
    return Record(
        roster=roster,
        state=state,
        options=options,
        run=RunOptions(),
        splits=splits,
        validation_data=_validation_data(roster, read) if header["validation"] else None,
        held_out=_held_out(roster, state, splits, header["held_out"], read),
        checksums=(of_x, of_rest),
        column_checksums=of_columns,
        epochs=epochs,
        seen=seen,
        scorer=scorer,
        pretrained=_pretrained(header["init"], arrays) if header["init"] else None,
    )


def _dump_roster(roster: Roster) -> Contents:
    header, arrays = values.dump_schema(roster.schema, roster.settings)
    inputs = roster.schema.inputs
    header |= {"blank": list(inputs.blank), "encodings": [list(each) for each in inputs.extras]}
    return header, arrays | layout.written(layout.ROSTER, roster)


def _restore_roster(header: Header, read: Reader) -> Roster:
    schema, settings = _schema(header, read), _settings(header, read)
    require(set(extras_of(settings, schema)) <= set(schema.inputs.extras), "the encodings")
    task_of_losses(settings.values["loss"], (targets := schema.targets).task)
    _, means, entries, _ = target_means.shape_of(schema.inputs, targets, 1)
    read.sizes |= {"inputs": len(schema.inputs.source), "means": means, "entries": entries}
    read.sizes |= {"targets": targets.width}
    read.sizes |= {"scaled targets": 0 if targets.levels else targets.width}
    read.sizes |= {"keys": schema.key_count, "target groups": schema.target_groups}
    scaling = Scaling(**{field.name: read[f"scaling.{field.name}"] for field in fields(Scaling)})
    of_means = [getattr(scaling, name)[:, schema.inputs.level == MEAN] for name in X_NAMES]
    is_unscaled = all((own == value).all() for own, value in zip(of_means, OF_MEANS, strict=True))
    require(is_unscaled and (scaling.level_units[..., 1] >= 0).all(), "the target means")
    roster = Roster(schema, settings, scaling, read.columns("members", MEMBER))
    require(all(map(len, roster.selections)), "the setting inputs")
    roster.check_losses()
    return roster


def _schema(header: Header, read: Reader) -> Schema:
    names, categories = values.restore_list(header["columns"]), _labels(header["categories"], read)
    require(names is None or len(names) == len(categories), "the column names")
    read.sizes["columns"] = len(categories)
    source, level = read["inputs.source"], read["inputs.level"]
    counts = np.array([0 if levels is None else len(levels) for levels in categories])
    require((level < counts[source]).all(), "the categories")
    blank = tuple(map(int, header["blank"]))
    require(all(j >= 0 and categories[j] is None for j in blank), "the blank columns")
    targets, per_target = _targets(header, read), bool(header["per_target"])
    extras = [Extra(int(kind), int(size)) for kind, size in header["encodings"]]
    for extra in extras:
        is_known = extra in (Extra(ROBUST, 1), target_means.extra_of(targets, per_target))
        require(is_known or (extra.kind == RAMP and 0 < extra.size <= MOST_BINS), "the encodings")
    inputs = encodings.extended(Inputs(names, categories, source, level, blank), extras)
    return Schema(inputs, targets, values.restore_labels(header["keys"], read.arrays), per_target)


def _targets(header: Header, read: Reader) -> Targets:
    task, width = header["task"], int(header["target_count"])
    names, classes = values.restore_list(header["targets"]), _labels(header["classes"], read)
    require(task in get_args(TaskName), "the task")
    require(len(classes) == (0 if task == "regression" else width), "the task")
    require(width == 1 or (width > 1 and task != "classification"), "the task")
    require(names is None or len(names) == width, "the names of the targets")
    sizes = {len(labels) for labels in classes}
    require(sizes <= {2} if task == "multilabel" else min(sizes, default=2) >= 2, "the classes")
    return Targets(task, names, width, bool(header["flat"]), classes)


def _labels(items: list[Json], read: Reader) -> list[Any]:
    return [values.restore_labels(item, read.arrays) for item in items]


def _settings(header: Header, read: Reader) -> Settings:
    saved = {name: values.restore_list(header["settings"][name]) for name in FIELDS}
    checked = {name: [CHECKS[name](name, value) for value in saved[name]] for name in FIELDS}
    read.sizes |= {f"values of {name}": len(saved[name]) for name in FIELDS}
    settings = Settings(checked, {name: read[f"settings.{name}"] for name in FIELDS})
    for row in settings.combinations([*LAYER_FIELDS, "network"])[0]:
        check_layers(settings.mlp(row))
    return settings


def _state(roster: Roster, header: Header, read: Reader) -> State:
    """Read the state. A score that the file lacks is NaN, so a new score needs no new format."""
    read.sizes |= {name: len(header[name]) for name in (*TEXTS, "scores")}
    scores, saved = State.fresh(len(roster), len(SCORE_COLUMNS)).scores, read["scores"]
    for index, name in enumerate(header["scores"]):
        if name in SCORE_COLUMNS:
            scores[..., SCORE_COLUMNS.index(name)] = saved[..., index]
    texts = (np.array(list(map(str, header[name])), object)[read[name]] for name in TEXTS)
    state = State(read.columns("progress", PROGRESS), scores, *texts, *map(read.ragged, VECTORS))
    check_state(roster, state := state.with_duplicate_best(read["best.is_last"]))
    return state


def _splits(read: Reader, folds: int, has_validation_data: bool) -> Splits:
    rows, count, groups = (read[f"splits.{name}"] for name in ("rows", "count", "groups"))
    has_sample = (count[:, SAMPLE] == np.minimum(count[:, TRAIN], SAMPLE_ROWS)).all()
    copies, rest = divmod(read.sizes["splits"], len(count))
    has_folds = len(count) == folds * read.sizes["keys"] and copies and not rest
    require(has_sample and has_folds and len(rows) == count.sum(), "the splits")
    require(len(firsts := read["splits.first_rows"]) in (0, read.sizes["keys"]), "the datasets")
    start = offsets(count.reshape(-1)).reshape(count.shape)
    splits = Splits(rows, start, count, folds, groups, first_rows=firsts)
    if len(firsts):
        own = firsts.repeat(count.reshape(len(firsts), -1).sum(axis=1))
        require(
            firsts[0] == 0 and (np.diff(firsts) >= 0).all() and (rows >= own).all(), "the datasets"
        )
    if len(groups):
        splits.check(len(groups), 2**31 - 1 if has_validation_data else len(groups))
    return splits.repeated(copies)


def _validation_data(roster: Roster, read: Reader) -> Table:
    x, y = read["validation.x"], read["validation.y"]
    require(len(x) and _are_classes(roster, y), "the validation rows")
    for column, levels in zip(x.T, roster.schema.inputs.levels, strict=True):
        if levels is not None:  # The kernels use a level's number as an index.
            require(not ((column < 0) | (column > len(levels))).any(), "the validation rows")
    return Table(x, y, None)


def _held_out(roster: Roster, state: State, splits: Splits, rows: Json, read: Reader) -> HeldOut:
    part, most = map(int, rows)
    require(SAMPLE <= part <= TEST and 0 <= most <= MOST_SPACED, "the held-out rows")
    y, counts = read["held_out.y"], np.minimum(splits.count[:, part], most)
    require(len(y) * splits.copies == counts.sum() and _are_classes(roster, y), "the held-out rows")
    outputs = roster.by_architecture(lambda architecture: architecture.outputs)
    check_lengths("held_out", state.held_out.lengths, outputs * counts[roster.members["split"]])
    return HeldOut(part, most, y, read["held_out.weight"])


def _are_classes(roster: Roster, y: Floats[ROWS, TARGETS]) -> bool:
    """Return whether y holds only numbers of classes, where the task has any."""
    count = roster.schema.targets.class_count
    return not count or bool(np.isin(y[~np.isnan(y)], np.arange(count)).all())


def _pretrained(header: Header, arrays: Arrays) -> FittedModel:
    model = restore_model(header, values.of_pretrained(arrays))
    roster = model.roster
    require(len(roster) == len(roster.settings) == 1 and model.weights.lengths.all(), "init")
    return model


def _options(saved: Header) -> StudyOptions:
    options = StudyOptions(**{name: saved[name] for name in StudyOptions._fields})
    require(options.keep in get_args(Keep), "what was kept")
    require(isinstance(options.metric, str | None), "the metric")
    checks.integer("folds", options.folds, 1)
    checks.integer("split_seed", options.split_seed, 0, 2**32 - 1)
    for name in ("cv", "paired", "standardize", "independent"):
        checks.flag(name, getattr(options, name))
    return options
