"""The part of a file that a Study, an Ensemble and a Net have in common."""

from typing import Any, get_args

import numpy as np
from numpy.typing import DTypeLike

from vmapnets._arrays import MEMBERS, Records, Values
from vmapnets._data import encodings, target_means
from vmapnets._data.dataset import Schema
from vmapnets._data.inputs import IS_MISSING, MEAN, RAMP, ROBUST, Extra, Inputs
from vmapnets._data.scaling import NAMES, OF_MEANS, Scaling
from vmapnets._data.targets import Targets
from vmapnets._files import values
from vmapnets._files.archive import Arrays, Header
from vmapnets._members.consistency import require, within
from vmapnets._members.record import MEMBER, Roster
from vmapnets._members.selections import extras_of
from vmapnets._members.vectors import Vectors
from vmapnets._rules.loss import TaskName
from vmapnets._settings.losses import task_of_losses
from vmapnets._settings.mlp import CHECKS, FIELDS, LAYER_FIELDS, MOST_BINS, check_layers
from vmapnets._settings.table import Settings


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
