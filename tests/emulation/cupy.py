"""Stands in for CuPy, with cards that run the kernel's own source on the host.

It has only what `card.py` calls, and holds those calls to the limits of a real card. With this
folder first on the path, a new process finds the cards too. Nothing here is a time on a GPU.

EMULATED_CARDS is their number, and EMULATED_SANITIZERS goes to the compiler's `-fsanitize`.
"""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from filelock import FileLock

__version__ = "emulated"

# A T4's multiprocessors, but two of them.
PROPERTIES = {
    "name": b"an emulated card",
    "totalGlobalMem": 2**32,
    "multiProcessorCount": 2,
    "sharedMemPerBlockOptin": 2**16,
    "sharedMemPerMultiprocessor": 2**16,
    "reservedSharedMemPerBlock": 0,
}
machine = SimpleNamespace(
    cards=int(os.environ.get("EMULATED_CARDS", 1)),
    driver=13000,
    nvrtc=(13, 0),  # None if it is missing
    compiled=[],  # the variant of each module
    free_bytes=PROPERTIES["totalGlobalMem"],
    launches=[],  # (card, kernel, blocks, threads, shared bytes)
)

_UNASKED_SHARED_BYTES, _MOST_THREADS, _ALIGNMENT = 48 * 1024, 512, 16
_HERE = Path(__file__).parent
_current, _one_launch = threading.local(), threading.Lock()


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


class CUDADriverError(CUDARuntimeError):
    pass


class OutOfMemoryError(MemoryError):
    pass


def _device_count():
    if machine.driver < 13000:
        raise CUDARuntimeError(35)
    if not machine.cards:
        raise CUDARuntimeError(100)
    return machine.cards


def _nvrtc_version():
    if not machine.nvrtc:
        raise RuntimeError("CuPy failed to load libnvrtc.so.13")
    return machine.nvrtc


def _card():
    return getattr(_current, "cards", [0])[-1]


class Device:
    def __init__(self, device):
        assert 0 <= device < machine.cards
        self.id = device

    def __enter__(self):
        _current.cards = [*getattr(_current, "cards", [0]), self.id]

    def __exit__(self, *error):
        _current.cards.pop()


class Event:
    def __init__(self, block, disable_timing):
        self.stream = None

    def synchronize(self):
        self.stream.drain()


class Stream:
    """A launch runs only when it is waited for, so that a missing wait shows."""

    def __init__(self):
        self.card, self.waiting = _card(), []

    def __enter__(self):
        _current.stream = self

    def __exit__(self, *error):
        del _current.stream

    def record(self, event):
        assert self.card == _card()
        event.stream = self
        return event

    def drain(self):
        with _one_launch:
            while self.waiting:
                self.waiting.pop(0)()


class MemoryPointer:
    def __init__(self, memory, offset):
        self.memory, self.offset, self.ptr = memory, offset, memory.ctypes.data + offset

    def __add__(self, offset):
        return MemoryPointer(self.memory, self.offset + offset)

    def copy_from_host(self, mem, size):
        assert self.offset + size <= self.memory.size
        ctypes.memmove(self.ptr, mem, size)

    def copy_to_host(self, mem, size):
        assert self.offset + size <= self.memory.size
        ctypes.memmove(mem, self.ptr, size)


def Memory(size):
    if size > machine.free_bytes:
        raise CUDARuntimeError(2)
    memory = np.full(size, 0xFF, np.uint8)  # NaN, or an absurd count
    assert size and memory.ctypes.data % _ALIGNMENT == 0
    machine.free_bytes -= size
    weakref.finalize(memory, _free, size)
    return memory


class MemoryPool:
    """Like CuPy's, it keeps a freed block for the next request, until it runs short of memory.

    Only the bookkeeping is kept. Each request gets new memory, so that a stale read shows.
    """

    def __init__(self):
        self._kept, self._used_bytes, self._limit = [], 0, 0

    def malloc(self, size):
        if size in self._kept:
            self._kept.remove(size)
            _free(size)
        if not self._has_room(size):
            self.free_all_blocks()
        if not self._has_room(size):
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
        memory = Memory(size)
        self._used_bytes += size
        weakref.finalize(memory, self._keep, size)
        return MemoryPointer(memory, 0)

    def free_all_blocks(self):
        while self._kept:
            _free(self._kept.pop())

    def set_limit(self, size):
        self._limit = size

    def total_bytes(self):
        return self._used_bytes + sum(self._kept)

    def _has_room(self, size):
        return size <= machine.free_bytes and not 0 < self._limit < self.total_bytes() + size

    def _keep(self, size):
        self._kept.append(size)
        self._used_bytes -= size
        machine.free_bytes -= size


def _free(size):
    machine.free_bytes += size


class RawKernel:
    def __init__(self, library, name):
        self.library, self.name, self.card = library, name, _card()
        self.max_dynamic_shared_size_bytes = _UNASKED_SHARED_BYTES

    def __call__(self, grid, block, args, *, shared_mem):
        (blocks,), (threads,), (records, count, cycles) = grid, block, args
        assert self.card == _card() == _current.stream.card
        assert blocks > 0 and 0 < threads <= _MOST_THREADS and threads % 32 == 0
        limit = PROPERTIES["sharedMemPerBlockOptin"]
        assert shared_mem <= self.max_dynamic_shared_size_bytes <= limit
        assert list(map(type, args)) == [np.uint64, np.uint32, np.uint32]
        machine.launches.append((self.card, self.name, blocks, threads, shared_mem))
        resident = min(_MOST_THREADS // threads, limit // max(1, shared_mem))
        at_once = min(blocks, resident * PROPERTIES["multiProcessorCount"])
        kernel, first = self.library[self.name], ctypes.c_void_p(int(records))
        given = kernel, blocks, threads, shared_mem, first, int(count), int(cycles), at_once
        _current.stream.waiting.append(lambda: self.library.launch(*given))


class RawModule:
    def __init__(self, *, code, options):
        self.library = ctypes.CDLL(built(code, os.environ.get("EMULATED_SANITIZERS")))
        machine.compiled.append(re.search(r"NAMED\(job\) job##_(\w+)", code)[1])

    def get_function(self, name):
        return RawKernel(self.library, name)


def built(code, sanitizers):
    """The library, which is kept in the folder for temporary files."""
    text = "\n".join(
        [(_HERE / "cuda.h").read_text("utf-8"), code, (_HERE / "launch.h").read_text("utf-8")]
    )
    options = ["-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-math-errno"]
    options += ["-U_FORTIFY_SOURCE", "-D_XOPEN_SOURCE=700"]  # for the fibres
    options += ["-Wall", "-Wno-unknown-pragmas", "-Wdouble-promotion"]
    if sanitizers:
        # With the checks of addresses, optimizing takes far longer than the run that it shortens.
        options += ["-O0" if "address" in sanitizers else "-O1"]
        options += ["-g1", "-DREAL_THREADS", "-pthread"]
        options += [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    else:
        options += ["-O1" if "IS_SHAPED 1" in code else "-O3"]  # those are many, and run briefly
    digest = hashlib.sha256(repr([text, options]).encode()).hexdigest()[:24]
    folder = Path(tempfile.gettempdir()) / f"vmapnets-emulation-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    library, draft = folder / f"{digest}.so", folder / f"{digest}.part"
    with FileLock(folder / f"{digest}.lock"):
        if not library.exists():
            command = ["c++", *options, "-o", draft, "-x", "c++", "-"]
            subprocess.run(command, input=text, text=True, check=True)
            draft.rename(library)
    return str(library)


cuda = SimpleNamespace(
    Device=Device,
    Event=Event,
    Stream=Stream,
    Memory=Memory,
    MemoryPointer=MemoryPointer,
    MemoryPool=MemoryPool,
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    driver=SimpleNamespace(CUDADriverError=CUDADriverError),
    nvrtc=SimpleNamespace(getVersion=_nvrtc_version),
    runtime=SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        getDeviceCount=_device_count,
        getDeviceProperties=lambda device: PROPERTIES,
        driverGetVersion=lambda: machine.driver,
        runtimeGetVersion=lambda: 13000,
    ),
)
