"""Compiles the kernel once, and keeps it on disk.

Numba's own cache watches only the file of the outermost function, trusts what it reads, and raises
when it cannot write. This cache names its file after all that the kernel is compiled from and
stores a checksum in it. Whatever goes wrong with the file costs only a compile.
"""

import contextlib
import hashlib
import inspect
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, serialize
from numba.core.typing import Signature

from vmapnets._engines.contract import Signals
from vmapnets._engines.fused.kernel.loop import SIGNATURE, run
from vmapnets._engines.fused.kernel.simd import Context
from vmapnets._engines.host import COMPILING_FOR_THE_CPU, LANES, cpu_kernel_file
from vmapnets._util.atomic import replacing

KERNEL, RULES = "vmapnets._engines.fused.kernel.", "vmapnets._rules."
CONSTANTS = (int, float, tuple, np.dtype)  # are all that the kernel may import from elsewhere


def _ingredients() -> Iterator[object]:
    """Yield the sources of the kernel and the rules, and the constants that the kernel imports."""
    for name, module in sorted(sys.modules.copy().items()):
        if name.startswith((KERNEL, RULES)) and name != f"{RULES}translation":
            yield inspect.getsource(module)
        if name.startswith(KERNEL):
            yield [item for item in vars(module).items() if isinstance(item[1], CONSTANTS)]


_CODE = repr(list(_ingredients()))  # is read on import, in case the files change afterwards
_lock = threading.Lock()


def kernel(signals: Signals) -> Callable[..., None]:
    """Return the kernel, which the first call loads from disk or compiles."""
    with _lock:
        if not run.overloads:
            with contextlib.ExitStack() as notices:
                notice = partial(signals.compiling, COMPILING_FOR_THE_CPU)
                run._cache = _Cache(lambda: notices.enter_context(notice()))
                try:
                    run.compile(SIGNATURE)
                finally:
                    run._cache = caching.NullCache()
            run.disable_compile()
    return run


def cache_file() -> Path:
    target = run.targetctx.codegen().magic_tuple()
    versions = sys.version, numba.__version__, llvmlite.__version__, LANES, target
    digest = hashlib.sha256(repr((versions, _CODE)).encode())
    return cpu_kernel_file(digest.hexdigest()[:24])


class _Cache(caching.NullCache):
    """Stands in for Numba's cache. The file holds a SHA-256 checksum and then a pickle."""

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
