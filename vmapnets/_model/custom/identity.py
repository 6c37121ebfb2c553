"""Says which function a custom function is, so that it can be recognised later.

A Network, a loss or an optimizer is known by its name and the digests of its traces. Files,
checkpoints, `concat`, `init=` and the cache of compiled programs all use this one identity.
A digest of the Python code stands in where there are no traces to compare: for a scorer, which JAX
cannot trace, for the functions of an older file, and between functions that ran on other shapes.
"""

import contextlib
import dis
import hashlib
import sys
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from vmapnets._model.architecture import Architecture, CustomArchitecture
from vmapnets._model.roster import Roster
from vmapnets._settings.functions import (
    Function,
    SavedFunction,
    SavedNetwork,
    Traced,
    description_of,
    function_name,
    function_of,
)
from vmapnets._settings.mlp_table import Settings
from vmapnets._settings.network import Network
from vmapnets._util.arrays import Ints, N

CUSTOM_FIELDS = ("loss", "optimizer", "network")  # the fields of MLP that may hold functions
DEPTH = 4  # how deep a digest of code follows the functions and values inside a function
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}:"  # Each has its own bytecode.
_LIBRARIES = {"equinox", "flax", "jax", "numpy", "optax", "scipy", "sklearn", "vmapnets"}


def traced(architecture: Architecture, field: str) -> Traced:
    """Trace the function in this field. A TypeError says what is wrong with the function."""
    from vmapnets._model.custom.tracing import loss_digest, optimizer_digest

    function, shape = architecture.functions[field], traced_shape(architecture, field)
    if isinstance(function, SavedFunction) and (saved := function.traced_for(shape)):
        return saved
    if field == "loss":
        return Traced(shape, (loss_digest(architecture.loss, architecture.outputs),))
    if field == "optimizer":
        params_of = partial(architecture.params, with_constants=False)
        return Traced(shape, (optimizer_digest(function, params_of, architecture.size),))
    assert isinstance(architecture, CustomArchitecture)
    network = architecture.traced
    return Traced(shape, tuple(network.digests), network.paths, network.array_shapes)


def traced_shape(architecture: Architecture, field: str) -> tuple[int, ...]:
    """Return all that the trace of this field's function depends on, besides the function."""
    if field == "optimizer":
        return tuple(n for block in architecture.blocks for n in (len(block.shape), *block.shape))
    return (architecture.outputs,) if field == "loss" else architecture.widths


def digests_of(architectures: Iterable[Architecture]) -> tuple[str, ...]:
    """Return the digests of all their custom functions, as those are at this moment."""
    cases = {
        (field, function, traced_shape(each, field)): each
        for each in architectures
        for field, function in each.functions.items()
    }
    return tuple(d for (field, *_), each in cases.items() for d in traced(each, field).digests)


def may_match(digest: str, other: str) -> bool:
    """Return False only for digests that differ and come from one version of JAX or Python."""
    return is_match(digest, other) or digest.partition(":")[0] != other.partition(":")[0]


def is_match(digest: str, other: str) -> bool:
    """Compare two digests. One from a file of format version 2 lacks the part from the plus on."""
    return digest == other or digest == other.partition("+")[0] or other == digest.partition("+")[0]


def users_of(roster: Roster, field: str, function: object) -> list[Architecture]:
    """Return one architecture for each shape with which the roster uses this function."""
    users = (each for each in roster.architectures if each.functions.get(field) == function)
    return list({traced_shape(each, field): each for each in users}.values())


def by_name(roster: Roster, fields: Iterable[str] = CUSTOM_FIELDS) -> Roster:
    """Put a SavedFunction in the place of each live function in these fields."""
    settings = roster.settings
    for field in fields:
        settings = settings.with_values(field, partial(_saved, roster, field))
    return replace(roster, settings=settings)


def for_predicting(roster: Roster) -> Roster:
    """Keep only the Networks live, so that a pickle needs neither the other functions nor JAX."""
    return by_name(roster, ("loss", "optimizer"))


def saved_scorer(scorer: Function) -> SavedFunction:
    if isinstance(scorer, SavedFunction):
        return scorer
    return SavedFunction(description_of(scorer), code_digest(function_of(scorer)))


def is_live(value: object) -> bool:
    """Return whether a setting is a custom function itself, and not one saved by name."""
    return (callable(value) and not isinstance(value, SavedFunction)) or isinstance(value, Network)


def require_live(settings: Settings, rows: Ints[N] | slice = slice(None)) -> None:
    for name in CUSTOM_FIELDS:
        for code in np.unique(settings.codes[name][rows]):
            if isinstance(saved := settings.values[name][code], SavedFunction):
                raise ValueError(f"These members cannot train: their {name} {saved.why_missing()}")


def _saved(roster: Roster, field: str, value: Any) -> object:
    if not is_live(value):
        return value
    users: list[Any] = users_of(roster, field, value)
    if field == "network":
        from vmapnets._model.custom.running import probe

        traces = (traced(each, field)._replace(probe=probe(each)) for each in users)
        return SavedNetwork(str(value.name), code_digest(value.init, value.apply), tuple(traces))
    saved = SavedFunction(function_name(value), code_digest(value))
    # The function may have broken since it trained, which must not cost the user the weights.
    with contextlib.suppress(TypeError, ValueError):
        return replace(saved, traces=tuple(traced(each, field) for each in users))
    return saved


def code_digest(*functions: object) -> str:
    """Return a digest that is the same in every process. Files hold it, so it cannot change."""
    text = repr(_described(functions, DEPTH)).encode(errors="backslashreplace")
    return _PYTHON + hashlib.sha256(text).hexdigest()[:16]


def described_numbers(value: object) -> float | str | None:
    """Return what stands for a number or an array in a digest, and None for any other value."""
    if isinstance(value, int | float | np.number):
        return float(value)
    with contextlib.suppress(TypeError):  # JAX's random keys do not convert.
        if hasattr(type(value), "__array__") and (array := np.asarray(value)).dtype.kind in "biuf":
            return f"{array.size}:{zlib.crc32(array.tobytes()):08x}"
    return None


def parts_of(function: object, with_code: bool, with_inner: bool) -> list[object]:
    """Return what a callable consists of: its code, defaults, closure and the globals it reads."""
    if isinstance(function, partial):
        return [function.func, *function.args, *function.keywords.values()]
    if hasattr(function, "__wrapped__"):  # as by jax.jit
        return [function.__wrapped__]
    if isinstance(function, type):
        methods = ("__init__", "__call__") if with_code and with_inner else ()
        return [vars(function).get(name) for name in methods]
    if not isinstance(function, FunctionType):
        return [*getattr(function, "__dict__", {}).values()]
    code, keywords = function.__code__, function.__kwdefaults__ or {}
    parts = [code, function.__defaults__, *keywords.values()] if with_code else []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is not assigned yet.
            parts.append(cell.cell_contents)
    names = _globals(code, with_inner) if with_code else ()
    return parts + [function.__globals__.get(name) for name in names]


def _described(value: object, depth: int) -> object:
    if (numbers := described_numbers(value)) is not None:
        return numbers
    if isinstance(value, CodeType):
        kept = [c for c in value.co_consts if isinstance(c, int | float | tuple | CodeType | str)]
        return value.co_code, value.co_names, _described(tuple(kept), depth)
    if isinstance(value, tuple):
        return [_described(item, depth) for item in value]
    if depth and isinstance(value, list | dict):
        return _described(tuple(value.values() if isinstance(value, dict) else value), depth - 1)
    if not callable(value):
        return value if isinstance(value, str) else None
    is_library = str(getattr(value, "__module__", "")).split(".")[0] in _LIBRARIES
    parts = parts_of(value, with_code=not is_library, with_inner=True) if depth else []
    return function_name(value), _described(tuple(parts), depth - 1)


def _globals(code: CodeType, with_inner: bool) -> Iterator[str]:
    yield from (i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if with_inner and isinstance(constant, CodeType):
            yield from _globals(constant, with_inner)
