"""Finds this machine's SIMD width and cache folder, without importing Numba or JAX."""

import glob
import os
from pathlib import Path
from typing import Any

import numpy as np


def _vector_width() -> int:
    if asked := os.environ.get("VMAPNETS_VECTOR_WIDTH"):
        if asked not in ("4", "8", "16"):
            raise ValueError(f"VMAPNETS_VECTOR_WIDTH must be 4, 8 or 16; got {asked!r}.")
        return int(asked)
    if os.environ.get("NUMBA_CPU_NAME") == "generic":
        return 4
    listed: Any = np.show_config(mode="dicts").get("SIMD Extensions", {})
    has = {*listed.get("baseline", ()), *listed.get("found", ())}  # NumPy 2.4 names them by level
    return 16 if has & {"AVX512F", "X86_V4"} else 8 if has & {"AVX2", "X86_V3"} else 4


LANES = _vector_width()  # the number of float32 values in one vector register
COMPILING_FOR_THE_CPU = "compiling the CPU kernel, once for this machine"


def round_up(count: int, multiple: int = LANES) -> int:
    return -(-count // multiple) * multiple


def cache_folder() -> Path:
    home = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(home).expanduser() / "vmapnets"


def cpu_kernel_file(digest: str, part: str) -> Path:
    return cache_folder() / f"kernel-{digest}-{part}.bin"


def has_cpu_kernel_file(part: str) -> bool:
    """Return whether this part is cached. Only importing Numba would tell if the file is stale."""
    return bool(glob.glob(cpu_kernel_file("*", part).name, root_dir=cache_folder()))
