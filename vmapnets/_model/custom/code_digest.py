"""Digests the Python code of a function that JAX cannot trace, such as a scorer's."""

import contextlib
import dis
import hashlib
import sys
import zlib
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType

import numpy as np

from vmapnets._settings.functions import function_name

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}:"  # each has its own bytecode
DEPTH = 4  # is how deep the functions and values inside a function are followed
_LIBRARIES = {"equinox", "flax", "jax", "numpy", "optax", "scipy", "sklearn", "vmapnets"}


def code_digest(function: object) -> str:
    """Return a digest that is the same in every process. Files hold it, so it cannot change."""
    text = repr([_described(function, DEPTH)]).encode(errors="backslashreplace")
    return _PYTHON + hashlib.sha256(text).hexdigest()[:16]


def described_numbers(value: object) -> float | str | None:
    if isinstance(value, int | float | np.number):
        return float(value)
    with contextlib.suppress(TypeError):  # JAX's random keys do not convert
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
        methods = [vars(function).get(name) for name in ("__init__", "__call__")]
        return [*methods] if with_code and with_inner else []
    if not isinstance(function, FunctionType):
        return [*getattr(function, "__dict__", {}).values()]
    code, keywords = function.__code__, function.__kwdefaults__ or {}
    parts = [code, function.__defaults__, *keywords.values()] if with_code else []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable is not assigned yet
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
