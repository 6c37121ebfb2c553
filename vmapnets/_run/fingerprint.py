"""A digest of a call, by which its checkpoint is known."""

import contextlib
import dis
import hashlib
from functools import partial
from types import CodeType, FunctionType

import numpy as np

from vmapnets._data.encodings import input_names
from vmapnets._data.matrices import checksum
from vmapnets._members.record import Record
from vmapnets._settings.functions import Function, function_name
from vmapnets._settings.mlp import FIELDS, LATER_FIELDS
from vmapnets._settings.options import Halving
from vmapnets._settings.scorers import description_of

_DEPTH = 4  # of the functions and values inside a user's function that are looked at


def fingerprint(record: Record, prune: Halving | None) -> str:
    """Of everything that decides the result. Where it runs does not."""
    roster, options, splits, separate = (
        record.roster,
        record.options,
        record.splits,
        record.separate,
    )
    schema, values = roster.schema, roster.settings.values
    # A later field counts only where it is used, so that an older checkpoint keeps its digest.
    fields = [n for n in FIELDS if n not in LATER_FIELDS or values[n] != [LATER_FIELDS[n]]]
    described: tuple[object, ...] = (
        {name: [_describe(v) if callable(v) else v for v in values[name]] for name in fields},
        checksum(*map(roster.settings.codes.get, fields), splits.rows, splits.count),
        record.checksums,
        separate.checksums(None) if separate else None,
        (input_names(schema.inputs), schema.targets.task, schema.per_target),
        [
            None if labels is None else labels.tolist()
            for labels in (schema.keys, *schema.targets.levels)
        ],
        (options.paired, options.standardize, options.metric, options.keep),
        prune and (prune.min_epochs, float(prune.factor)),
    )
    if record.scorer or record.donor:
        described += describe_scorer(record.scorer), record.donor and record.donor.checksum()
    return hashlib.sha256(repr(described).encode(errors="backslashreplace")).hexdigest()


def describe_scorer(scorer: Function | None) -> object:
    """By its arguments and its code."""
    return scorer and (description_of(scorer), _describe(scorer))


def _describe(value: object, depth: int = _DEPTH) -> object:
    """A user's function by its code and the numbers it holds, the same in every process."""
    if isinstance(value, int | float | np.number):
        return float(value)
    if hasattr(type(value), "__array__") and np.asarray(value).dtype.kind in "biuf":
        return checksum(np.asarray(value).reshape(-1))
    if isinstance(value, CodeType):
        constants = [c for c in value.co_consts if isinstance(c, int | float | tuple | CodeType)]
        return value.co_code, value.co_names, [_describe(c, depth) for c in constants]
    if isinstance(value, tuple):
        return [_describe(item, depth) for item in value]
    if not callable(value):
        return None
    parts = _parts(value) if depth else []
    return function_name(value), [_describe(part, depth - 1) for part in parts]


def _parts(function: object) -> list[object]:
    if isinstance(function, partial):
        return [function.func, *function.args, *function.keywords.values()]
    if hasattr(function, "__wrapped__"):  # as by jax.jit
        return [function.__wrapped__]
    if not isinstance(function, FunctionType):
        return [] if isinstance(function, type) else [*getattr(function, "__dict__", {}).values()]
    code, keywords = function.__code__, function.__kwdefaults__ or {}
    parts = [code, function.__defaults__, *keywords.values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that is not yet assigned
            parts.append(cell.cell_contents)
    names = (i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")
    return parts + [function.__globals__.get(name) for name in names]
