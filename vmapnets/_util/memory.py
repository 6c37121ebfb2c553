"""TODO."""

import contextlib
import math
import re
from pathlib import Path

from vmapnets._util.checks import number

CGROUP_LIMITS = (
    "/sys/fs/cgroup/memory.max",
    "/sys/fs/cgroup/memory/memory.limit_in_bytes",
)  # v2, v1
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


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
    """Refuse, before allocating, what this machine cannot hold."""
    if needed > 2**27 and needed > machine_memory():
        raise MemoryError(
            f"{what} would take about {size_text(needed)}, and this machine has "
            f"{size_text(machine_memory())}. {way_out}"
        )


def machine_memory() -> int:
    """Within a container's limit, and this process's own (`ulimit -v`)."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for path in CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no container, or one without a limit
            limits.append(int(Path(path).read_text()))
    if hasattr(psutil, "RLIMIT_AS") and (own := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append(own)
    return min(limits)
