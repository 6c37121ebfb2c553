"""Compiles each part of the kernel once, keeps it on disk, and loads it into this process.

Numba's own cache watches only the file of the outermost function, trusts what it reads, and raises
when it cannot write. This cache names a file after all that the kernel is compiled from, and stores
a checksum in it. Whatever goes wrong with a file costs only a compile.
"""

import contextlib
import hashlib
import inspect
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

import llvmlite
import numba
import numpy as np
from llvmlite import binding
from numba.core.registry import cpu_target

from vmapnets._engines import startup
from vmapnets._engines.contract import Signals
from vmapnets._engines.fused.kernel.calls import SIGNATURES
from vmapnets._engines.fused.kernel.catalogue import function_of
from vmapnets._engines.fused.kernel.compiling import object_code
from vmapnets._engines.fused.parts import ORDER, Part
from vmapnets._engines.host import COMPILING_FOR_THE_CPU, LANES, cpu_kernel_file
from vmapnets._util.atomic import replacing

KERNEL, RULES = "vmapnets._engines.fused.kernel.", "vmapnets._rules."
CONSTANTS = (int, float, tuple, np.dtype)  # are all that the kernel may import from elsewhere
_PARTS_FOR_A_HELPER = 5  # Fewer are compiled before a second process has imported Numba.


def _ingredients() -> Iterator[object]:
    """Yield the sources of the kernel and the rules, and the constants that the kernel imports."""
    for name, module in sorted(sys.modules.copy().items()):
        if name.startswith((KERNEL, RULES)) and name != f"{RULES}translation":
            yield inspect.getsource(module)
        if name.startswith(KERNEL):
            yield [item for item in vars(module).items() if isinstance(item[1], CONSTANTS)]


_TARGET = cpu_target.target_context.codegen().magic_tuple()
_VERSIONS = sys.version, numba.__version__, llvmlite.__version__, LANES, _TARGET
# The sources are read on import, in case the files change afterwards.
DIGEST = hashlib.sha256(repr((_VERSIONS, list(_ingredients()))).encode()).hexdigest()[:24]

_linker = binding.create_mcjit_compiler(
    binding.parse_assembly(""),
    binding.Target.from_triple(_TARGET[0]).create_target_machine(jit=True),
)
_addresses: dict[Part, int] = {}
_lock = threading.Lock()


def load(parts: frozenset[Part], signals: Signals, threads: int) -> dict[Part, int]:
    """Return the address of each part. Those that are not on disk are compiled first."""
    if not _addresses.keys() >= parts:  # Check before the lock, which another compile may hold.
        with _lock, contextlib.ExitStack() as meanwhile:
            new = sorted(parts - _addresses.keys(), key=lambda p: (ORDER.index(p.name), p.variant))
            if missing := [part for part in new if not _read(part)]:
                meanwhile.enter_context(signals.compiling(COMPILING_FOR_THE_CPU))
            if threads > 1 and len(missing) >= _PARTS_FOR_A_HELPER:
                _start_helper(meanwhile, missing[::-1])
            for part in new:
                _linker.add_object_file(binding.ObjectFileRef.from_data(_read_or_compile(part)))
                _linker.finalize_object()
                _addresses[part] = _linker.get_function_address(_symbol(part))
    return {part: _addresses[part] for part in parts}


def file_of(part: Part) -> Path:
    """Return the path of a part's file, which holds a SHA-256 checksum and then an object file."""
    return cpu_kernel_file(DIGEST, str(part))


def _start_helper(meanwhile: contextlib.ExitStack, parts: list[Part]) -> None:
    """Have another process fill the cache, as Numba compiles under the GIL. Nothing awaits it."""
    code = f"import gc; gc.disable(); from {__name__} import Part, fill; fill({parts!r})"
    with contextlib.suppress(OSError):
        meanwhile.enter_context(startup.child_python(code))


def fill(parts: Iterable[Part]) -> None:
    for part in parts:
        _read_or_compile(part)


def _symbol(part: Part) -> str:
    return f"vmapnets_{part.name}_{part.variant}"


def _read(part: Part) -> bytes | None:
    with contextlib.suppress(OSError):
        content = file_of(part).read_bytes()
        if hashlib.sha256(content[32:]).digest() == content[:32]:
            return content[32:]
    return None


def _read_or_compile(part: Part) -> bytes:
    if code := _read(part):
        return code
    code = object_code(function_of(*part), SIGNATURES[part.name], _symbol(part))
    path = file_of(part)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(hashlib.sha256(code).digest() + code)
    return code
