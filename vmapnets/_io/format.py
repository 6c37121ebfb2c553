"""The part of a file that a Study, an Ensemble and a Net have in common."""

from dataclasses import replace
from typing import Any, get_args

import numpy as np
from numpy.typing import DTypeLike

from vmapnets._data.dataset import Schema, Table
from vmapnets._data.encode import encodings, target_means
from vmapnets._data.encode.scaling import NAMES, OF_MEANS, Scaling
from vmapnets._data.read.inputs import IS_MISSING, MEAN, RAMP, ROBUST, Extra, Inputs
from vmapnets._data.read.targets import Targets
from vmapnets._data.seen_rows import SeenRows
from vmapnets._data.split.splits import MOST_SPACED, SAMPLE, SAMPLE_ROWS, TEST, TRAIN, Splits
from vmapnets._io import archive, values
from vmapnets._io.archive import Arrays, Contents, Header, Path
from vmapnets._model.calibration import Calibration
from vmapnets._model.custom import matching
from vmapnets._model.custom.identity import saved_scorer
from vmapnets._model.fitted import Donor, FittedModel
from vmapnets._model.roster import MEMBER, Roster
from vmapnets._model.selections import extras_of
from vmapnets._model.vectors import Vectors
from vmapnets._rules.losses import TaskName
from vmapnets._rules.stopping import PROGRESS
from vmapnets._settings.losses import task_of_losses
from vmapnets._settings.mlp import CHECKS, FIELDS, LAYER_FIELDS, MOST_BINS, check_layers
from vmapnets._settings.options import Keep, RunOptions, StudyOptions
from vmapnets._settings.table import Settings
from vmapnets._state.consistency import check_lengths, check_state, require, within
from vmapnets._state.recipes import MOST_EPOCHS
from vmapnets._state.record import HeldOut, Record
from vmapnets._state.state import TEXTS, VECTORS, State
from vmapnets._util import checks
from vmapnets._util.arrays import MEMBERS, ROWS, TARGETS, Floats, Records, Values
from vmapnets._util.grouping import distinct, offsets


def dump_roster(roster: Roster, arrays: Arrays) -> Header:
    schema, settings = roster.schema, roster.settings
    inputs, targets = schema.inputs, schema.targets
    arrays |= {f"inputs.{n}": getattr(inputs, n)[: inputs.plain] for n in ("source", "level")}
    arrays |= {f"settings.{name}": codes for name, codes in settings.codes.items()}
    arrays |= {f"scaling.{name}": getattr(roster.scaling, name) for name in NAMES}
    arrays["scaling.level_means"] = roster.scaling.level_means
    arrays["scaling.level_units"] = roster.scaling.level_units
    dump_columns("members", roster.members, arrays)
    return {
        "columns": values.dump_list(inputs.names),
        "categories": [
            values.dump_labels(v, f"categories.{j}", arrays) for j, v in enumerate(inputs.levels)
        ],
        "blank": list(inputs.blank),
        "encodings": [list(extra) for extra in inputs.extras],
        "task": targets.task,
        "targets": values.dump_list(targets.names),
        "target_count": targets.width,
        "flat": targets.flat,
        "classes": [
            values.dump_labels(v, f"classes.{j}", arrays) for j, v in enumerate(targets.levels)
        ],
        "keys": values.dump_labels(schema.keys, "keys", arrays),
        "per_target": schema.per_target,
        "settings": {name: values.dump_list(found) for name, found in settings.values.items()},
    }


def restore_roster(header: Header, arrays: Arrays) -> Roster:
    schema, settings = _schema(header, arrays), _settings(header, arrays)
    require(set(extras_of(settings, schema)) <= set(schema.inputs.extras), "the encodings")
    scaling, targets = _scaling(schema, arrays), schema.targets
    members = restore_columns("members", MEMBER, arrays)
    limits = {
        "mlp": 2**31,
        "config": 2**31,
        "settings": len(settings),
        "key": schema.key_count,
        "target": targets.width if schema.per_target else 1,
        "fold": 2**31,
        "split": len(scaling.x_mean),
    }
    require(all(within(members[name], limit) for name, limit in limits.items()), "the members")
    task_of_losses(settings.values["loss"], targets.task)
    roster = Roster(schema, settings, scaling, members)
    require(all(map(len, roster.selections)), "the setting inputs")
    return roster


def _scaling(schema: Schema, arrays: Arrays) -> Scaling:
    found = {name: arrays[f"scaling.{name}"].astype(np.float64) for name in NAMES}
    widths = {
        "x": len(schema.inputs.source),
        "y": schema.targets.width * (not schema.targets.levels),
    }
    for name, numbers in found.items():
        is_valid = np.isfinite(numbers)
        if name in ("x_scale", "x_spread"):
            is_valid = numbers > 0
        elif name in ("y_scale", "y_spread"):
            is_valid &= numbers >= 0 if name == "y_scale" else numbers > 0
        shape = len(found["x_mean"]), widths[name[0]]
        require(numbers.shape == shape and is_valid.all(), f"the scaling {name}")
    means, is_mean = arrays["scaling.level_means"], schema.inputs.level == MEAN
    expected = target_means.shape_of(schema.inputs, schema.targets, len(found["x_mean"]))
    fits = means.shape == expected and means.dtype == np.float32 and np.isfinite(means).all()
    for name, value in zip(("x_mean", "x_scale", "x_fill", "x_spread"), OF_MEANS, strict=True):
        fits = fits and (found[name][:, is_mean] == value).all()
    units = arrays["scaling.level_units"].astype(np.float64)
    fits = fits and units.shape == (*expected[:2], 2) and np.isfinite(units).all()
    require(fits and (units[..., 1] >= 0).all(), "the target means")
    return Scaling(**found, level_means=np.ascontiguousarray(means), level_units=units)


def _schema(header: Header, arrays: Arrays) -> Schema:
    names = values.restore_list(header["columns"])
    target_names = values.restore_list(header["targets"])
    categories, classes = (
        [values.restore_labels(v, arrays) for v in header[k]] for k in ("categories", "classes")
    )
    source, level = (exactly(np.int32, f"inputs.{name}", arrays) for name in ("source", "level"))
    require(
        source.ndim == 1 and source.shape == level.shape and within(source, len(categories)),
        "the inputs",
    )
    counts = np.array([0 if levels is None else len(levels) for levels in categories])
    require(((level >= IS_MISSING) & (level < counts[source])).all(), "the categories")
    require(names is None or len(names) == len(categories), "the column names")
    task, width = header["task"], int(header["target_count"])
    require(
        task in get_args(TaskName) and width > 0 and len(classes) == width * (task != "regression"),
        "the task",
    )
    require(task != "classification" or width == 1, "the task")
    require(target_names is None or len(target_names) == width, "the names of the targets")
    sizes = {len(labels) for labels in classes}
    require(sizes <= {2} if task == "multilabel" else min(sizes, default=2) >= 2, "the classes")
    blank = tuple(map(int, header["blank"]))
    require(all(j >= 0 and categories[j] is None for j in blank), "the blank columns")
    targets = Targets(task, target_names, width, bool(header["flat"]), classes)
    keys = values.restore_labels(header["keys"], arrays)
    per_target = bool(header["per_target"])
    extras = [Extra(int(kind), int(size)) for kind, size in header["encodings"]]
    for extra in extras:
        is_known = extra in (Extra(ROBUST, 1), target_means.extra_of(targets, per_target))
        require(is_known or (extra.kind == RAMP and 0 < extra.size <= MOST_BINS), "the encodings")
    inputs = encodings.extended(Inputs(names, categories, source, level, blank), extras)
    return Schema(inputs, targets, keys, per_target)


def _settings(header: Header, arrays: Arrays) -> Settings:
    found = {
        n: [CHECKS[n](n, v) for v in values.restore_list(header["settings"][n])] for n in FIELDS
    }
    codes = {name: exactly(np.int32, f"settings.{name}", arrays) for name in FIELDS}
    for name in FIELDS:
        fits = codes[name].shape == (len(codes["seed"]),) and within(codes[name], len(found[name]))
        require(fits, f"the setting {name}")
    settings = Settings(found, codes)
    for row in settings.combinations([*LAYER_FIELDS, "network"])[0]:
        check_layers(settings.mlp(row))
    return settings


def exactly(dtype: DTypeLike, name: str, arrays: Arrays) -> Values:
    """The array in this type. A whole number that it cannot hold would wrap around."""
    with np.errstate(all="ignore"):
        result = arrays[name].astype(dtype, copy=False)
    require(result.dtype.kind == "f" or np.array_equal(result, arrays[name]), name)
    return result


def dump_columns(name: str, table: Records[MEMBERS], arrays: Arrays) -> None:
    arrays |= {f"{name}.{column}": table[column] for column in table.dtype.names}  # type: ignore[union-attr]  # records have names


def restore_columns(name: str, dtype: Any, arrays: Arrays) -> Records[MEMBERS]:
    columns = {column: exactly(dtype[column], f"{name}.{column}", arrays) for column in dtype.names}
    shapes = {column.shape for column in columns.values()}
    require(len(shapes) == 1 and len(shape := shapes.pop()) == 1, name)
    table = np.zeros(shape, dtype)
    for column, content in columns.items():
        table[column] = content
    return table


def dump_vectors(name: str, vectors: Vectors, arrays: Arrays) -> None:
    arrays[f"{name}.lengths"] = vectors.lengths
    arrays[name] = vectors.flat()


def restore_vectors(name: str, count: int, arrays: Arrays) -> Vectors:
    flat, sizes = arrays[name], exactly(np.int64, f"{name}.lengths", arrays)
    fits = sizes.shape == (count,) and within(sizes, flat.size + 1) and flat.shape == (sizes.sum(),)
    require(fits and flat.dtype == np.float32, name)
    return Vectors.packed(flat, sizes)


# MERGED: A study, or the networks of an Ensemble or Net, as the contents of a file or a pickle.

_DONOR = "init."
_SEEN: dict[str, type] = {"is_complete": bool, "is_redrawn": bool, "chance": float}


def dump_networks(kind: str, networks: FittedModel) -> Contents:
    """A loss or an optimizer goes by name, so that even a pickle needs neither it nor JAX."""
    roster, weights, shares, calibration = networks
    arrays: Arrays = {"shares": shares}
    if calibration:
        arrays |= {"calibration": calibration.values, "calibration.counts": calibration.counts}
    dump_vectors("weights", weights, arrays)
    header = dump_roster(roster.without_functions(), arrays)
    return archive.stamped({"kind": kind, "calibrated": bool(calibration)} | header, arrays)


def save_networks(path: Path, kind: str, networks: FittedModel) -> None:
    named = networks._replace(roster=matching.named(networks.roster))
    archive.write(path, dump_networks(kind, named))


def restore_networks(header: Header, arrays: Arrays) -> FittedModel:
    roster = restore_roster(header, arrays)
    weights = restore_vectors("weights", len(roster), arrays)
    check_lengths("weights", weights.lengths, roster.sizes())
    shares = arrays["shares"].astype(np.float64)
    require(shares.shape == (len(roster),) and ((shares > 0) & (shares <= 1)).all(), "the shares")
    require(len(roster) == 1 or (header["kind"] == "ensemble" and len(roster)), "the members")
    calibration = _calibration(roster.schema, arrays) if header["calibrated"] else None
    return FittedModel(roster, weights, shares, calibration)


def _calibration(schema: Schema, arrays: Arrays) -> Calibration:
    numbers = arrays["calibration"].astype(np.float64)
    counts = exactly(np.int64, "calibration.counts", arrays)
    shape = schema.key_count, schema.targets.width
    fits = counts.shape == shape and within(counts, numbers.size + 1)
    if schema.targets.task != "regression":
        fits = fits and within(counts, 2) and (np.isfinite(numbers) & (numbers > 0)).all()
    require(fits and numbers.shape == (counts.sum(),) and (numbers >= 0).all(), "the calibration")
    return Calibration(numbers, counts)


def save_study(path: Path, record: Record, checkpoint: Header | None = None) -> None:
    scorer = record.scorer and saved_scorer(record.scorer)
    pretrained = record.pretrained and record.pretrained._replace(
        roster=matching.named(record.pretrained.roster)
    )
    named = replace(
        record, roster=matching.named(record.roster), scorer=scorer, pretrained=pretrained
    )
    archive.write(path, dump_study(named, checkpoint))


def dump_study(record: Record, checkpoint: Header | None = None) -> Contents:
    (state, best_is_last), held_out = record.state.without_duplicate_best(), record.held_out
    arrays: Arrays = {
        "best.is_last": best_is_last,
        "scores": state.scores,
        "epochs": record.epochs,
        "splits.rows": record.splits.rows,
        "splits.count": record.splits.count,
        "held_out.y": held_out.y,
        "held_out.weight": held_out.weight,
        "seen": record.seen.marks,
        "column_checksums": record.column_checksums,
    }
    if record.validation_data:
        arrays |= {
            "validation.x": record.validation_data.x,
            "validation.y": record.validation_data.y,
        }
    header = {
        "kind": "study",
        "terms": record.options._asdict(),
        "held_out": [held_out.part, held_out.most],
        "validation": record.validation_data is not None,
        "checksums": record.checksums,
        "seen": {name: getattr(record.seen, name) for name in _SEEN},
        "checkpoint": checkpoint,
        "scorer": values.dump_list([record.scorer] if record.scorer else None),
        "init": record.pretrained and _dump_donor(record.pretrained, arrays),
    }
    for name in TEXTS:
        header[name], arrays[name] = distinct(getattr(state, name).tolist())
    dump_columns("progress", state.progress, arrays)
    for name in VECTORS:
        dump_vectors(name, getattr(state, name), arrays)
    return archive.stamped(header | dump_roster(record.roster, arrays), arrays)


def restore_study(header: Header, arrays: Arrays) -> Record:
    roster = restore_roster(header, arrays)
    state, splits = _state(roster, header, arrays), _splits(roster, arrays)
    validation_data = _separate(roster, arrays) if header["validation"] else None
    held_out = _held_out(roster, state, splits, header, arrays)
    epochs = exactly(np.int64, "epochs", arrays)
    require(epochs.shape == (len(roster), 2) and within(epochs, MOST_EPOCHS + 1), "the epochs")
    require((epochs[:, 1] >= state.progress["epoch"]).all(), "the epochs")
    of_x, of_rest = header["checksums"]
    marks = exactly(np.uint64, "seen", arrays).reshape(-1)
    seen = SeenRows(marks, **{name: kind(header["seen"][name]) for name, kind in _SEEN.items()})
    require(0 <= seen.chance <= 1, "the record of rows")
    parts = splits, validation_data, held_out, (of_x, of_rest), epochs, seen
    of_columns = exactly(np.uint64, "column_checksums", arrays)
    require(of_columns.shape in ((0,), (roster.schema.inputs.width,)), "the checksums")
    (scorer,) = values.restore_list(header["scorer"]) or [None]
    require(scorer is None or callable(scorer), "the metric")
    pretrained = _restore_donor(header["init"], arrays) if header["init"] else None
    options = _options(header["terms"])
    return Record(roster, state, options, *parts, RunOptions(), of_columns, scorer, pretrained)


def _dump_donor(pretrained: Donor, arrays: Arrays) -> Header:
    """As a Net's file within the study's."""
    header, own = dump_networks("net", FittedModel(*pretrained, np.ones(1), None))
    arrays |= {_DONOR + name: array for name, array in own.items()}
    return header


def _restore_donor(header: Header, arrays: Arrays) -> Donor:
    own = {name.removeprefix(_DONOR): a for name, a in arrays.items() if name.startswith(_DONOR)}
    roster, weights, _, _ = restore_networks(header, own)
    require(len(roster) == len(roster.settings) == 1 and weights.lengths.all(), "init")
    return Donor(roster, weights)


def load_checkpoint(path: Path) -> tuple[Record | None, Header]:
    """The record, if it is a checkpoint's, and its `call`, `rung`, `watched` and `version`."""
    with archive.reading(path) as (header, arrays):
        if not (mark := header.get("checkpoint")):
            return None, {}
        passed = {name: checks.integer(name, mark[name], 0) for name in ("rung", "watched")}
        mark = {"call": mark["call"], "version": header["version"]} | passed
        return restore_study(header, arrays), mark


def _state(roster: Roster, header: Header, arrays: Arrays) -> State:
    texts = []
    for name in TEXTS:
        require(within(codes := exactly(np.int32, name, arrays), len(header[name])), name)
        texts.append(np.array(list(map(str, header[name])), object)[codes])
    progress = restore_columns("progress", PROGRESS, arrays)
    vectors = (restore_vectors(name, len(roster), arrays) for name in VECTORS)
    state = State(progress, arrays["scores"].astype(np.float64), *texts, *vectors)
    best_is_last = exactly(np.bool_, "best.is_last", arrays)
    require(best_is_last.shape == (len(roster),), "best.is_last")
    state = state.with_duplicate_best(best_is_last)
    check_state(roster, state)
    return state


def _splits(roster: Roster, arrays: Arrays) -> Splits:
    rows, sizes = (
        exactly(np.int32, "splits.rows", arrays),
        exactly(np.int64, "splits.count", arrays),
    )
    fits = sizes.shape == (len(roster.scaling.x_mean), 4) and within(sizes, rows.size + 1)
    require(fits and rows.shape == (sizes.sum(),), "the splits")
    require((sizes[:, SAMPLE] == np.minimum(sizes[:, TRAIN], SAMPLE_ROWS)).all(), "the splits")
    return Splits(rows, offsets(sizes.reshape(-1)).reshape(-1, 4), sizes)


def _separate(roster: Roster, arrays: Arrays) -> Table:
    x, y = (np.ascontiguousarray(arrays[f"validation.{name}"]) for name in "xy")
    shapes = (len(x), roster.schema.inputs.width), (len(x), roster.schema.targets.width)
    fits = (x.shape, y.shape) == shapes and all(m.dtype in ("f4", "f8") for m in (x, y))
    require(fits and len(x) and _are_targets(roster, y), "the validation rows")
    for column, levels in zip(x.T, roster.schema.inputs.levels, strict=True):
        if levels is not None:  # whose numbers are places among the target means
            require(not ((column < 0) | (column > len(levels))).any(), "the validation rows")
    return Table(x, y, None)


def _held_out(
    roster: Roster, state: State, splits: Splits, header: Header, arrays: Arrays
) -> HeldOut:
    part, most = map(int, header["held_out"])
    require(SAMPLE <= part <= TEST and 0 <= most <= MOST_SPACED, "the held-out rows")
    y, weight = arrays["held_out.y"], arrays["held_out.weight"]
    counts = np.minimum(splits.count[:, part], most)
    shape = counts.sum(), roster.schema.targets.width
    require(y.shape == shape and weight.shape == shape[:1], "the held-out rows")
    require(_are_targets(roster, y) and ((weight >= 0) & (weight <= 1)).all(), "the held-out rows")
    outputs = roster.by_architecture(lambda architecture: architecture.outputs)
    check_lengths("held_out", state.held_out.lengths, outputs * counts[roster.members["split"]])
    return HeldOut(part, most, y, weight)


def _are_targets(roster: Roster, y: Floats[ROWS, TARGETS]) -> bool:
    known, levels = y[~np.isnan(y)], roster.schema.targets.levels
    return bool((np.isin(known, np.arange(len(levels[0]))) if levels else np.isfinite(known)).all())


def _options(saved: Header) -> StudyOptions:
    options = StudyOptions(**{name: saved[name] for name in StudyOptions._fields})
    require(options.keep in get_args(Keep), "what was kept")
    require(isinstance(options.metric, str | None), "the metric")
    checks.integer("split_seed", options.split_seed, 0, 2**32 - 1)
    for name in ("cv", "paired", "standardize"):
        checks.flag(name, getattr(options, name))
    return options
