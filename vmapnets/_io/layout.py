"""Lists a file's arrays: the name, type, shape and bounds of each, and where it comes from.

`format.py` writes and reads by this table. docs/reference/file-format.md explains the arrays.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from vmapnets._data.encode.target_means import INNER_FOLDS
from vmapnets._data.read.inputs import IS_MISSING
from vmapnets._io.values import Arrays
from vmapnets._model.roster import MEMBER, Roster
from vmapnets._model.vectors import Vectors
from vmapnets._rules.stopping import PROGRESS, STATUSES
from vmapnets._settings.mlp import FIELDS
from vmapnets._state.consistency import require, within
from vmapnets._state.recipes import MOST_EPOCHS
from vmapnets._state.state import SCORED_PARTS, TEXTS, VECTORS
from vmapnets._util.arrays import MEMBERS, Floats, Ints, Mask, Records, Values
from vmapnets._util.grouping import distinct


class Array(NamedTuple):
    """Describes one array of a file.

    An axis or a limit may be a name, whose size the header or the first array with that axis gives.
    """

    of: Callable[[Any], Values]  # takes the array from the object that is being saved
    dtype: Any  # None stands for float32 or float64, as the data was given.
    shape: tuple[int | str, ...]
    valid: int | str | Callable[[Values], Any] | None = None  # A number is a limit: 0 <= x < limit.


def _positive(x: Floats) -> Mask:
    return x > 0


def _not_infinite(x: Floats) -> Mask:
    return ~np.isinf(x)


def _at(path: str, *rest: Any) -> dict[str, Array]:
    """Describe an array whose name is its path in the object."""
    return {path: Array(attrgetter(path), *rest)}


def _columns(name: str, path: str, dtype: Any, **valid: Any) -> dict[str, Array]:
    """Describe a structured array over the members, which is saved a field at a time."""
    table = attrgetter(path)

    def column(field: str) -> Array:
        return Array(lambda x: table(x)[field], dtype[field], ("members",), valid.get(field))

    return {f"{name}.{field}": column(field) for field in dtype.names}


def _ragged(name: str, path: str) -> dict[str, Array]:
    """Describe a Vectors, which is saved as its vectors end to end and their lengths."""
    return {
        name: Array(lambda x: attrgetter(path)(x).flat(), "f4", (f"values of {name}",)),
        f"{name}.lengths": Array(attrgetter(f"{path}.lengths"), "i8", ("members",), 2**40),
    }


def _setting(field: str) -> Array:
    return Array(lambda x: x.settings.codes[field], "i4", ("mlps",), f"values of {field}")


def _text(name: str) -> Array:
    return Array(lambda x: distinct(getattr(x.state, name).tolist())[1], "i4", ("members",), name)


def _plain(name: str) -> Callable[[Roster], Ints]:
    return lambda roster: getattr(roster.schema.inputs, name)[: roster.schema.inputs.plain]


_BY_INPUT, _BY_TARGET = ("splits", "inputs"), ("splits", "scaled targets")
_BY_LEVEL = "splits", "means", "entries", INNER_FOLDS + 1
_LIMITS: dict[str, Any] = {
    "settings": "mlps",
    "key": "keys",
    "target": "target groups",
    "split": "splits",
}
_LIMITS |= dict.fromkeys(["mlp", "config", "fold", "past"], 2**31) | {"seed": 2**63}
_COUNTERS = {"status": len(STATUSES), "batch": 2**31, "updates": 2**31}

ROSTER: dict[str, Array] = {
    "inputs.source": Array(_plain("source"), "i4", ("plain inputs",), "columns"),
    "inputs.level": Array(_plain("level"), "i4", ("plain inputs",), lambda x: x >= IS_MISSING),
    **{f"settings.{field}": _setting(field) for field in FIELDS},
    **_at("scaling.x_mean", "f8", _BY_INPUT, np.isfinite),
    **_at("scaling.x_scale", "f8", _BY_INPUT, _positive),
    **_at("scaling.x_fill", "f8", _BY_INPUT, np.isfinite),
    **_at("scaling.x_spread", "f8", _BY_INPUT, _positive),
    **_at("scaling.y_mean", "f8", _BY_TARGET, np.isfinite),
    **_at("scaling.y_scale", "f8", _BY_TARGET, lambda x: np.isfinite(x) & (x >= 0)),
    **_at("scaling.y_spread", "f8", _BY_TARGET, lambda x: np.isfinite(x) & (x > 0)),
    **_at("scaling.level_means", "f4", _BY_LEVEL, np.isfinite),
    **_at("scaling.level_units", "f8", ("splits", "means", 2), np.isfinite),
    **_columns("members", "members", MEMBER, **_LIMITS),
}
MODEL: dict[str, Array] = {
    **_ragged("weights", "weights"),
    **_at("shares", "f8", ("members",), lambda x: (x >= 0) & (x <= 1)),
}
CALIBRATION: dict[str, Array] = {
    "calibration": Array(attrgetter("values"), "f8", ("calibrated values",), lambda x: x > -np.inf),
    "calibration.is_additive": Array(attrgetter("is_additive"), "?", ("keys",)),
    "calibration.counts": Array(attrgetter("counts"), "i8", ("keys", "targets"), 2**40),
}
STUDY: dict[str, Array] = {
    **_columns("progress", "state.progress", PROGRESS, **_COUNTERS),
    **{array: entry for name in VECTORS for array, entry in _ragged(name, f"state.{name}").items()},
    **{name: _text(name) for name in TEXTS},
    "scores": Array(attrgetter("state.scores"), "f8", ("members", len(SCORED_PARTS), "scores")),
    **_at("epochs", "i8", ("members", 2), MOST_EPOCHS + 1),
    **_at("splits.rows", "i4", ("listed rows",)),
    "splits.count": Array(attrgetter("splits.originals.count"), "i8", ("originals", 4), 2**40),
    **_at("splits.groups", "i4", ("grouped rows",), 2**31),
    **_at("splits.first_rows", "i4", ("datasets",), 2**31),
    **_at("held_out.y", "f8", ("held-out rows", "targets"), _not_infinite),
    **_at("held_out.weight", "f4", ("held-out rows",), lambda x: (x >= 0) & (x <= 1)),
    "seen": Array(attrgetter("seen.marks"), "u8", ("seen rows",)),
    **_at("seen.views", "?", ("views", "columns")),
    **_at("seen.chances", "f8", ("views",), lambda x: (x >= 0) & (x <= 1)),
    **_at("column_checksums", "u8", ("checked columns",)),
}
# This mask marks the members whose best weights are their last, and so are stored only once.
BEST_IS_LAST: dict[str, Array] = {"best.is_last": Array(np.asarray, "?", ("members",))}
VALIDATION_DATA: dict[str, Array] = {
    "validation.x": Array(attrgetter("x"), None, ("validation rows", "columns")),
    "validation.y": Array(attrgetter("y"), None, ("validation rows", "targets"), _not_infinite),
}
_ALL = ROSTER | STUDY | MODEL | CALIBRATION | BEST_IS_LAST | VALIDATION_DATA


def written(table: dict[str, Array], source: object) -> Arrays:
    """Take the table's arrays from the object that is being saved."""
    return {name: entry.of(source) for name, entry in table.items()}


class Reader:
    """Hands out a file's arrays, each checked against the table."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays, self.sizes = arrays, dict[str, int]()

    def __getitem__(self, name: str) -> Values:
        (_, dtype, shape, valid), saved = _ALL[name], self.arrays[name]
        with np.errstate(all="ignore"):  # A whole number that the type cannot hold wraps around.
            array = np.ascontiguousarray(saved, dtype or np.result_type(saved, np.float32))
        is_float = array.dtype in ("f4", "f8")
        require(is_float or (dtype is not None and np.array_equal(array, saved)), name)
        sizes = zip(shape, saved.shape, strict=False)
        expected = [self.sizes.setdefault(a, n) if isinstance(a, str) else a for a, n in sizes]
        require(saved.ndim == len(shape) and list(saved.shape) == expected, f"the shape of {name}")
        if callable(valid):
            require(valid(array).all(), name)
        elif valid is not None:
            require(within(array, self.sizes[valid] if isinstance(valid, str) else valid), name)
        return array

    def columns(self, name: str, dtype: Any) -> Records[MEMBERS]:
        columns = [self[f"{name}.{field}"] for field in dtype.names]
        return np.asarray(np.rec.fromarrays(columns, dtype)).view(dtype)

    def ragged(self, name: str) -> Vectors:
        flat, lengths = self[name], self[f"{name}.lengths"]
        require(len(flat) == lengths.sum(), f"the length of {name}")
        return Vectors.packed(flat, lengths)
