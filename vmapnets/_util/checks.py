"""Checks arguments and memory. Each error gives the rule, the value received and a way out."""

import contextlib
import difflib
import inspect
import math
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

_Name = TypeVar("_Name", bound=str)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# These files hold a container's memory limit under cgroup v2 and v1.
CGROUP_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def warn(message: str) -> None:
    """Issue a warning that points at the first calling line outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def suggest(value: object, valid: Iterable[str]) -> str:
    """Return a question that suggests a name which is spelt alike or holds `value`, or else ""."""
    text, names = str(value).lower(), {name.lower(): name for name in valid}
    parts = [n for n in names if min(len(n), len(text)) > 2 and (text in n or n in text)]
    close = difflib.get_close_matches(text, names, 1, 0.7) or difflib.get_close_matches(
        text, parts, 1, 0
    )
    return f" Did you mean {names[close[0]]!r}?" if close else ""


def some(values: Iterable[object], most: int = 5) -> str:
    """List the first few values for a message, and say how many more there are."""
    items = list(values)
    shown = ", ".join(repr(v.item() if isinstance(v, np.generic) else v) for v in items[:most])
    return shown + (f" and {len(items) - most} more" if len(items) > most else "")


def choice(name: str, value: object, valid: Iterable[_Name]) -> _Name:
    names = list(valid)
    if isinstance(value, str) and value in names:
        return cast(_Name, str(value))
    options = ", ".join(map(repr, names))
    raise ValueError(f"{name} must be one of {options}; got {value!r}.{suggest(value, names)}")


def _scalar(value: object) -> object:
    """Unwrap an array without axes, which is how JAX represents a scalar."""
    return np.asarray(value)[()] if getattr(value, "shape", None) == () else value


def integer(name: str, value: object, low: int, high: int = 2**31 - 1) -> int:
    value = _scalar(value)
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer; got {value!r}.")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be at least {low} and at most {high}; got {value}.")
    return int(value)


def number(name: str, value: object, *, below: float = math.inf, positive: bool = False) -> float:
    """Return `value` as a float in [0, below), or in (0, below) if it must be `positive`."""
    value = _scalar(value)
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number; got {value!r}.")
    # Convert through text, so that float32(0.1) is the 0.1 that was meant.
    result = float(str(value)) if isinstance(value, np.float32 | np.float16) else float(value)
    if not 0 <= result < below or (positive and result == 0):
        lower = "above 0" if positive else "at least 0"
        upper = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{name} must be {lower} and {upper}; got {value}.")
    return result


def items(name: str, value: Any) -> list[object]:
    """Return the items of an ordered collection. A text or a scalar counts as one item."""
    if isinstance(value, set | frozenset | Mapping):
        raise TypeError(f"{name} must be in a definite order; got {value!r}. Pass a tuple.")
    if hasattr(value, "ndim"):
        return list(np.atleast_1d(value))
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def function(name: str, form: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function {form}; got a {type(value).__name__}.")


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False; got {value!r}.")
    return bool(value)


def byte_count(name: str, value: object) -> int:
    if not isinstance(value, str):
        return math.ceil(number(name, value, positive=True))
    found = re.fullmatch(r"\s*(\d+\.?\d*)\s*([kmgt]i?)?b\s*", value.lower())
    if not found or not float(found[1]):
        raise ValueError(f"{name} must be a number of bytes or a size like '4GB'; got {value!r}.")
    return math.ceil(float(found[1]) * _UNITS[found[2] or ""])


def size_text(count: float) -> str:
    for unit in ("t", "g", "m", "k"):
        if count >= _UNITS[unit]:
            return f"{count / _UNITS[unit]:,.1f} {unit.upper()}B"
    return f"{count:.0f} B"


def require_memory(what: str, needed: float, way_out: str) -> None:
    """Raise a MemoryError if the machine cannot hold `needed` bytes. Call it before allocating."""
    if needed > 2**27 and needed > machine_memory():
        raise MemoryError(
            f"{what} would take about {size_text(needed)}, and this machine has "
            f"{size_text(machine_memory())}. {way_out}"
        )


def machine_memory() -> int:
    """Return the bytes of memory, capped by the limits of a container and of `ulimit -v`."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for path in CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no container, or one without a limit
            limits.append(int(Path(path).read_text()))
    if hasattr(psutil, "RLIMIT_AS") and (own := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append(own)
    return min(limits)
