"""Turns labels, keys, column names and settings into JSON and back, keeping their types.

In a header, any value that plain JSON would not bring back waits in a holder. A file spells it out
as it is written. A pickle keeps it as it is, so it may be of any type.
"""

import datetime
import decimal
import uuid
import zoneinfo
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np

from vmapnets._data.dataset import Schema
from vmapnets._data.read.labels import objects
from vmapnets._settings.functions import SavedFunction, SavedLoss, SavedNetwork, Traced
from vmapnets._settings.losses import Quantiles
from vmapnets._settings.mlp_table import Settings
from vmapnets._util import checks
from vmapnets._util.arrays import LEVELS, Values

Json = Any  # a part of a header
Header = dict[str, Json]
Arrays = dict[str, Values]
_INIT = "init."  # begins the names of the pretrained network's arrays in a study's file

# These types are rebuilt from their text.
_FROM_TEXT: dict[str, tuple[type, Callable[[Any], str], Callable[[str], object]]] = {
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "uuid": (uuid.UUID, str, uuid.UUID),
}


def spell(holder: SimpleNamespace) -> Json:
    """Spell out a holder's value, when `json.dumps` reaches it."""
    return dump(holder.value)


def dump(value: Any) -> Json:
    """Plain JSON values stand for themselves; any other is a list that starts with its type."""
    kind = type(value)
    if value is None or kind in (str, int, float, bool):
        return value
    if isinstance(value, np.datetime64 | np.timedelta64):
        return ["numpy", value.dtype.str, int(value.astype(np.int64))]
    if isinstance(value, np.generic) and not isinstance(value, np.longdouble):
        return dump(value.item())
    if isinstance(value, tuple):
        return ["tuple", *map(dump, value)]
    if kind.__module__.startswith("pandas"):
        return _dump_pandas(value)
    if kind is datetime.datetime:
        return ["datetime", value.isoformat(), _zone(value)]
    if kind is datetime.timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    for name, (known, to_text, _) in _FROM_TEXT.items():
        if kind is known:
            return [name, to_text(value)]
    if isinstance(value, SavedFunction):
        traces = [tuple(each) for each in value.traces]
        if isinstance(value, SavedLoss):
            return ["loss", value.name, value.digest, traces, value.outputs, dump(value.shape)]
        return ["network" if kind is SavedNetwork else "function", value.name, value.digest, traces]
    if isinstance(value, Quantiles):
        return ["quantiles", *value.levels]
    raise _unsupported(value)


def restore(item: Json) -> Any:
    if isinstance(item, SimpleNamespace):
        return item.value
    if not isinstance(item, list):
        return item
    kind, *parts = item
    if kind == "numpy":
        return np.array(parts[1], np.int64).view(np.dtype(parts[0]))[()]
    if kind == "tuple":
        return tuple(map(restore, parts))
    if kind == "datetime":
        moment = datetime.datetime.fromisoformat(parts[0])
        return moment.astimezone(zoneinfo.ZoneInfo(parts[1])) if parts[1] else moment
    if kind == "timedelta":
        return datetime.timedelta(*parts)
    if kind in ("function", "network", "loss"):
        identity = str(parts[0]), str(parts[1]), tuple(map(_restore_trace, parts[2]))
        if kind == "loss":
            return SavedLoss(*identity, *_restore_sizes(*parts[3:]))
        return (SavedNetwork if kind == "network" else SavedFunction)(*identity)
    if kind == "quantiles":
        return Quantiles(parts)
    return _FROM_TEXT[kind][2](parts[0]) if kind in _FROM_TEXT else _restore_pandas(kind, parts)


def dump_list(values: Iterable[object] | None) -> list[Json] | None:
    return None if values is None else [_in_header(value) for value in values]


def _in_header(value: object) -> Json:
    """Spell out plain values and the package's records at once, and put others in a holder."""
    own_classes = SavedFunction, SavedLoss, SavedNetwork, Quantiles
    if value is None or type(value) in (str, int, float, bool, *own_classes):
        return dump(value)
    return SimpleNamespace(value=value)


def restore_list(items: Json) -> Any:
    return None if items is None else [restore(item) for item in items]


def dump_schema(schema: Schema, settings: Settings) -> tuple[Header, Arrays]:
    """Return the header fields for columns, labels and settings that every format version has."""
    inputs, targets, arrays = schema.inputs, schema.targets, Arrays()
    header = {
        "columns": dump_list(inputs.names),
        "task": targets.task,
        "targets": dump_list(targets.names),
        "target_count": targets.width,
        "flat": targets.flat,
        "keys": _dump_labels(schema.keys, "keys", arrays),
        "per_target": schema.per_target,
        "settings": {name: dump_list(own) for name, own in settings.values.items()},
    }
    for name, labels in (("categories", inputs.levels), ("classes", targets.levels)):
        header[name] = [_dump_labels(own, f"{name}.{j}", arrays) for j, own in enumerate(labels)]
    return header, arrays


def _dump_labels(labels: Values[LEVELS] | None, name: str, arrays: Arrays) -> Json:
    """Labels of a NumPy type go into `arrays`, and the header has their name."""
    if labels is None or labels.dtype == object:
        return dump_list(None if labels is None else labels.tolist())
    arrays[name] = labels
    return name


def restore_labels(item: Json, arrays: Arrays) -> Any:
    if isinstance(item, str):
        return arrays[item].reshape(-1)
    return None if item is None else objects(restore_list(item))


def _restore_trace(item: Json) -> Traced:
    shape, digests, paths, shapes, probe = item
    shapes = tuple(tuple(checks.integer("a shape", n, 0) for n in each) for each in shapes)
    paths = tuple(str(path) for path, _ in zip(paths, shapes, strict=True))
    shape, digests = tuple(map(int, shape)), tuple(map(str, digests))
    return Traced(shape, digests, paths, shapes, tuple(map(float, probe)))


def _restore_sizes(outputs: Json, shape: Json) -> tuple[int | None, tuple[int, ...] | None]:
    """Check a Loss's number of outputs and the shape of its predictions. Either may be None."""
    return (
        None if outputs is None else checks.integer("outputs", outputs, 1),
        None if shape is None else tuple(checks.integer("a shape", n, 1) for n in restore(shape)),
    )


def _zone(moment: datetime.datetime) -> str | None:
    return getattr(moment.tzinfo, "key", None) or getattr(moment.tzinfo, "zone", None)


def _dump_pandas(value: Any) -> Json:
    match type(value).__name__:
        case "Timestamp":
            return ["pandas.Timestamp", value.isoformat(), _zone(value), value.unit]
        case "Timedelta":
            return ["pandas.Timedelta", dump(value.to_timedelta64())]
        case "Period":
            return ["pandas.Period", value.ordinal, value.freqstr]
        case "Interval":
            return ["pandas.Interval", dump(value.left), dump(value.right), value.closed]
    raise _unsupported(value)


def _restore_pandas(kind: str, parts: list[Json]) -> object:
    import pandas as pd

    match kind:
        case "pandas.Timestamp":
            moment = pd.Timestamp(parts[0]).as_unit(parts[2])
            return moment.tz_convert(zoneinfo.ZoneInfo(parts[1])) if parts[1] else moment
        case "pandas.Timedelta":
            return pd.Timedelta(restore(parts[0]))
        case "pandas.Period":
            return pd.Period(ordinal=parts[0], freq=parts[1])
        case "pandas.Interval":
            return pd.Interval(restore(parts[0]), restore(parts[1]), parts[2])
    raise KeyError(kind)


def _unsupported(value: object) -> TypeError:
    return TypeError(
        "Only labels, keys and column names of ordinary types (text, numbers, booleans, dates, "
        f"times, tuples) can be saved; got {value!r}. Nothing was written."
    )


def as_pretrained(arrays: Arrays) -> Arrays:
    return {_INIT + name: array for name, array in arrays.items()}


def of_pretrained(arrays: Arrays) -> Arrays:
    return {name.removeprefix(_INIT): a for name, a in arrays.items() if name.startswith(_INIT)}
