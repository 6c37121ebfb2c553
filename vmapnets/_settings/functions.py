"""A user's own loss or optimizer, and what stands for it in a file."""

import contextlib
import dis
import hashlib
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import CodeType, FunctionType
from typing import Any, NoReturn

import numpy as np

Function = Callable[..., Any]


@dataclass(frozen=True)
class SavedFunction:
    """Stands for a user's function in a file, which holds its name and never its code."""

    name: str
    digest: str = ""  # of its code, after a Python version and a colon. The first release had none

    def is_namesake(self, other: object) -> bool:
        return isinstance(other, SavedFunction) and self.name == other.name

    def may_be(self, other: "SavedFunction") -> bool:
        return self.is_namesake(other) and may_match(self.digest, other.digest)

    def __call__(self, *args: object) -> NoReturn:
        raise ValueError(self.lack())

    def lack(self) -> str:
        return f"{self.name!r} was saved by name only. Pass it in vn.load(path, functions=[...])."


def may_match(digest: str, other: str) -> bool:
    """Only digests with one version before their colon compare."""
    return digest == other or digest.partition(":")[0] != other.partition(":")[0]


def function_name(function: Function) -> str:
    if isinstance(function, SavedFunction):
        return function.name
    if isinstance(function, partial):
        return function_name(function.func)
    return getattr(function, "__name__", type(function).__name__)


# MERGED: Tells a user's functions apart by their code and the values they hold, in any process.

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}:"  # each has its own bytecode
_DEPTH = 4  # of the functions and values inside a user's function that are looked at
_LIBRARIES = {"equinox", "flax", "jax", "numpy", "optax", "scipy", "sklearn", "vmapnets"}


def digest(*parts: object) -> str:
    text = repr(describe(parts, is_full=True)).encode(errors="backslashreplace")
    return _PYTHON + hashlib.sha256(text).hexdigest()[:16]


def describe(value: object, depth: int = _DEPTH, is_full: bool = False) -> object:
    """If `is_full`, texts, lists, classes and inner functions count, and libraries' code not.

    The other form is in the digests of checkpoints since the first release, and so cannot change.
    """
    if isinstance(value, int | float | np.number):
        return float(value)
    if is_full and isinstance(value, str):
        return value
    with contextlib.suppress(TypeError):  # a random key of JAX's
        if hasattr(type(value), "__array__") and (array := np.asarray(value)).dtype.kind in "biuf":
            return f"{array.size}:{zlib.crc32(array.tobytes()):08x}"
    if isinstance(value, CodeType):
        counted = (int, float, tuple, CodeType) + (str,) * is_full
        constants = [c for c in value.co_consts if isinstance(c, counted)]
        return value.co_code, value.co_names, [describe(c, depth, is_full) for c in constants]
    if isinstance(value, tuple):
        return [describe(item, depth, is_full) for item in value]
    if is_full and depth and isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return [describe(item, depth - 1, is_full) for item in items]
    if not callable(value):
        return None
    parts = _parts(value, is_full) if depth else []
    return function_name(value), [describe(part, depth - 1, is_full) for part in parts]


def _parts(function: object, is_full: bool) -> list[object]:
    if isinstance(function, partial):
        return [function.func, *function.args, *function.keywords.values()]
    if hasattr(function, "__wrapped__"):  # as by jax.jit
        return [function.__wrapped__]
    is_library = is_full and str(getattr(function, "__module__", "")).split(".")[0] in _LIBRARIES
    if isinstance(function, type):
        methods = (vars(function).get(name) for name in ("__init__", "__call__"))
        return [*methods] if is_full and not is_library else []
    if not isinstance(function, FunctionType):
        return [*getattr(function, "__dict__", {}).values()]
    code, keywords = function.__code__, function.__kwdefaults__ or {}
    parts = [] if is_library else [code, function.__defaults__, *keywords.values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that is not yet assigned
            parts.append(cell.cell_contents)
    names = () if is_library else _globals(code, is_full)
    return parts + [function.__globals__.get(name) for name in names]


def _globals(code: CodeType, with_inner: bool) -> Iterator[str]:
    yield from (i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if with_inner and isinstance(constant, CodeType):
            yield from _globals(constant, with_inner)


def is_scorer(value: object) -> bool:
    return hasattr(value, "_score_func")


def description_of(scorer: Any) -> str:
    """Its name and arguments, which is all that a file holds of it."""
    if isinstance(scorer, SavedFunction):
        return scorer.name
    given = getattr(scorer._score_func, "keywords", {}) | scorer._kwargs  # a partial has keywords
    if scorer._response_method != "predict":
        given["response_method"] = scorer._response_method
    shown = {n: function_name(v) if callable(v) else repr(v) for n, v in sorted(given.items())}
    return f"{_name(scorer)}({', '.join(f'{name}={text}' for name, text in shown.items())})"


def function_of(scorer: Any) -> Function:
    return scorer._score_func


def _name(scorer: Any) -> str:
    return "neg_" * (scorer._sign < 0) + function_name(scorer._score_func).strip("<>")
