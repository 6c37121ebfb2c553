"""Describes all that the kernel is compiled from, for the name of its file in the cache.

The description holds the bytecode of every module in `kernel/` and the value of each of its global
names. Constants, dtypes and tables from elsewhere are thus covered by being imported. A function
from elsewhere is described by its bytecode and, in turn, by the globals that it names. Docstrings,
comments and line numbers are left out, and nothing is skipped: an unknown value is a TypeError.
"""

import dis
import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator
from enum import Enum, EnumType
from types import BuiltinFunctionType, CodeType, FunctionType, GenericAlias, ModuleType
from typing import Any

import numpy as np

from vmapnets._engines.fused import kernel

_PLAIN = (type(None), type(...), bool, int, float, str, bytes, range, slice, GenericAlias)
_KNOWN_BY_NAME = (ModuleType, type, BuiltinFunctionType, np.ufunc)  # if from another package
_KERNEL = f"{kernel.__name__}."
_METADATA = ("__doc__", "__firstlineno__", "__static_attributes__")  # Python assigns these itself
_IMPORT_NAME, _STORE_NAME = dis.opmap["IMPORT_NAME"], dis.opmap["STORE_NAME"]


@functools.cache
def fingerprint() -> str:
    """Return a digest of the kernel's modules as this process has imported them."""
    found, seen = [], list[object]()
    for name in [name for name in sorted(sys.modules) if name.startswith(_KERNEL)]:
        module: Any = sys.modules[name]
        code = kernel.IMPORTED_CODE.get(name) or module.__loader__.get_code(name)
        values = {k: v for k, v in sorted(vars(module).items()) if not k.startswith("__")}
        found.append(describe((name, code, values), seen))
    return hashlib.sha256(repr(found).encode()).hexdigest()


def describe(value: Any, seen: list[object]) -> object:
    """Return plain data with the same repr in every process. `seen` lists the functions so far."""

    def each(*parts: object) -> list[object]:
        return [describe(part, seen) for part in parts]

    kind = type(value)
    if kind in _PLAIN or isinstance(value, np.dtype):
        return value
    if isinstance(value, tuple) or kind is list:
        return each(kind, *value)
    if kind in (dict, set, frozenset):
        return each(kind, *(value.items() if kind is dict else sorted(value, key=repr)))
    if isinstance(value, np.generic | np.ndarray) and not value.dtype.hasobject:
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, Enum):
        return each(kind, value.value)
    if kind is CodeType:
        return _bytecode(value, seen)
    if kind is functools.partial:
        return each(kind, value.func, value.args, value.keywords)

    home = value.__name__ if kind is ModuleType else getattr(value, "__module__", None) or ""
    package, name = home.split(".")[0], f"{home}.{getattr(value, '__name__', kind.__name__)}"
    if home.startswith(_KERNEL) or package in ("numba", "llvmlite"):
        return name  # only the kernel's code makes these, and that code is described whole
    if isinstance(value, _KNOWN_BY_NAME) and package not in ("vmapnets", ""):
        return name
    if package == "typing":
        return name if kind is FunctionType else repr(value)
    if kind is FunctionType:
        if value in seen:
            return "function", seen.index(value)
        seen.append(value)
        named = {k: value.__globals__[k] for k in _names(value.__code__) if k in value.__globals__}
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return each(value.__code__, value.__defaults__, value.__kwdefaults__, cells, named)
    if kind is EnumType or (kind is type and hasattr(value, "_fields")):  # an enum or NamedTuple
        if kind is EnumType:
            fields = {k: member.value for k, member in value.__members__.items()}
        else:
            fields = {k: value._field_defaults.get(k) for k in value._fields}
        methods = {k: v for k, v in vars(value).items() if k[0] != "_" and k not in fields}
        return each(name, value.__bases__, fields, methods)
    raise TypeError(
        f"The kernel's cache cannot describe {value!r}. Import only the constants and functions "
        "that the kernel needs, or add a case to `describe`."
    )


def _bytecode(code: CodeType, seen: list[object]) -> object:
    """Describe the instructions, each with the constant that it loads. `dis` is too slow for it."""
    steps, extension = list[object](), 0
    for operation, low in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        if not operation:  # padding for the interpreter's caches
            continue
        argument = extension | low
        extension = argument << 8 if operation == dis.EXTENDED_ARG else 0
        if operation == _IMPORT_NAME and code.co_name != "<module>":
            raise TypeError(f"The kernel's cache cannot follow the import in {code.co_name}.")
        if operation == _STORE_NAME and code.co_names[argument] in _METADATA:
            steps.pop()
        elif operation in dis.hasconst:
            steps.append((operation, describe(code.co_consts[argument], seen)))
        else:
            steps.append((operation, argument))
    stars = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    parameters = code.co_argcount, code.co_kwonlyargcount, stars, code.co_varnames
    return steps, code.co_names, code.co_freevars, code.co_exceptiontable, parameters


def _names(code: CodeType) -> Iterator[str]:
    """Yield every global or attribute that the code names, in nested functions too."""
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)
