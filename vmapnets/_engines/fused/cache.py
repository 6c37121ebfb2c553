"""Compiles the kernel once, and keeps it on disk.

Numba's own cache watches only the file of the outermost function, trusts what it reads, and
raises when it cannot write. This one is named after every source file that goes into the kernel
and carries a checksum, and whatever goes wrong with it costs only a compile.
"""

import contextlib
import hashlib
import pickle
import re
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import llvmlite
import numba
from numba import types
from numba.core import caching, compiler, serialize
from numba.core.typing import Signature

from vmapnets._engines.fused.kernel import run
from vmapnets._engines.fused.layout import JOB, TABLE
from vmapnets._engines.fused.simd import Context
from vmapnets._engines.host import COMPILING_FOR_THE_CPU, LANES, cpu_kernel_file
from vmapnets._engines.trainer import Signals
from vmapnets._util.atomic import replacing

_ROOT = Path(__file__).parents[3]
_IMPORT = re.compile(rb"^from (vmapnets[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def sources() -> dict[Path, bytes]:
    """This file, and all of the package that it imports, directly or not."""
    found, waiting = dict[Path, bytes](), [Path(__file__)]
    while waiting:
        if (path := waiting.pop()) not in found and path.is_file():
            found[path] = path.read_bytes()
            for module, names in _IMPORT.findall(found[path]):
                place = _ROOT.joinpath(*module.decode().split("."))
                inside = re.findall(r"\w+", names.decode()) if place.is_dir() else []
                waiting += [f.with_suffix(".py") for f in (place, *map(place.joinpath, inside))]
    return found


# Read on import, so that it is the code which this process would compile.
_SOURCE = b"".join(sources().values())
_SIGNATURE = types.none(numba.from_dtype(JOB)[::1], numba.from_dtype(TABLE)[::1])
_lock = threading.Lock()


def kernel(signals: Signals) -> Callable[..., None]:
    with _lock:
        if not run.overloads:
            with contextlib.ExitStack() as notices:
                notice = partial(signals.compiling, COMPILING_FOR_THE_CPU)
                run._cache = _Cache(lambda: notices.enter_context(notice()))
                try:
                    run.compile(_SIGNATURE)
                finally:
                    run._cache = caching.NullCache()
            run.disable_compile()
    return run


def cache_file() -> Path:
    target = run.targetctx.codegen().magic_tuple()
    versions = sys.version, numba.__version__, llvmlite.__version__, LANES, target
    digest = hashlib.sha256(repr(versions).encode() + _SOURCE)
    return cpu_kernel_file(digest.hexdigest()[:24])


class _Cache(caching.NullCache):
    def __init__(self, on_miss: Callable[[], object]) -> None:
        self._on_miss = on_miss

    def load_overload(
        self, signature: Signature, context: Context
    ) -> compiler.CompileResult | None:
        with contextlib.suppress(Exception):
            content = cache_file().read_bytes()
            if hashlib.sha256(content[32:]).digest() == content[:32]:
                context.refresh()
                return compiler.CompileResult._rebuild(context, *pickle.loads(content[32:]))
        self._on_miss()
        return None

    def save_overload(self, signature: Signature, result: compiler.CompileResult) -> None:
        with contextlib.suppress(Exception):
            content, path = serialize.dumps(result._reduce()), cache_file()
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(hashlib.sha256(content).digest() + content)
