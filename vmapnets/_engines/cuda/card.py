"""Makes every call to CuPy: finds cards, manages their memory, and compiles and runs kernels."""

import importlib.util
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from vmapnets._data import matrices
from vmapnets._engines import installation
from vmapnets._engines.contract import OutOfMemory, Signals, Unusable, error_text
from vmapnets._engines.cuda.source import OPTIONS, Kernel
from vmapnets._engines.cuda.work import Chip
from vmapnets._util.arrays import Ints, N, Values

ENGINE = "cuda"
LOADING = "loading the CUDA kernel"
STREAMS = 8  # as many as the driver runs concurrently by default
# Buffers up to this size come from a pool, since the driver allocates slowly. Larger ones go
# straight back to the driver, for JAX or another program to use.
_POOLED_BYTES = 2**23
_NO_MEMORY, _OLD_DRIVER, _NO_DEVICE = 2, 35, 100  # values of cudaError_t


class NoCard(Exception):
    """No card can be used. The message says what is missing."""


class Launch(NamedTuple):
    kernel: Kernel
    job: str  # the kernel's entry point: "train", "judge" or "to_pairs"
    address: int  # of the first record, such as a MEMBER
    records: int
    blocks: int
    threads: int
    shared_bytes: int


class Buffer:
    """An array on a card. Its memory is freed with this object."""

    def __init__(self, card: "Card", pointer: Any, dtype: Any, row_bytes: int) -> None:
        self._card, self._pointer, self._dtype, self._row_bytes = card, pointer, dtype, row_bytes
        self.address: int = pointer.ptr

    def at(self, rows: Ints[N]) -> Ints[N]:
        """Return the address of each of these rows."""
        return self.address + np.int64(self._row_bytes) * rows

    def write(self, array: Values) -> None:
        """Copy an array to the card, in pieces if it must be converted or made contiguous."""
        is_whole = array.flags.c_contiguous and array.dtype == self._dtype
        pieces = [slice(0, None)] if is_whole else matrices.chunks(len(array), array[0].size)
        with self._card.in_use():
            for rows in pieces:
                piece = np.ascontiguousarray(array[rows], self._dtype)
                target = self._pointer + rows.start * self._row_bytes
                target.copy_from_host(piece.ctypes.data, piece.nbytes)

    def read(self, array: Values) -> Values:
        """Fill a contiguous array from the start of the buffer, and return it."""
        with self._card.in_use():
            self._pointer.copy_to_host(array.ctypes.data, array.nbytes)
        return array


class Card:
    """One NVIDIA GPU. Call `load` before any other method; until then it takes no GPU memory.

    Copies go on CUDA's default stream, which is ordered with the streams that kernels run on.
    """

    def __init__(self, cupy: Any, index: int, compiler: str) -> None:
        self.cupy, self.index, self._lock = cupy, index, threading.Lock()
        told = cupy.cuda.runtime.getDeviceProperties(index)
        self.name: str = told["name"].decode()
        self.memory: int = told["totalGlobalMem"]
        self.driver = _version_text(cupy.cuda.runtime.driverGetVersion())
        self.compiler = compiler  # NVRTC's version
        self.chip = Chip(
            told["multiProcessorCount"],
            told["sharedMemPerBlockOptin"],
            told["sharedMemPerMultiprocessor"],
            told["reservedSharedMemPerBlock"],
        )
        self.loaded: dict[Kernel, dict[str, Any]] = {}  # each kernel's entry points, by job

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Make this card current, and turn CUDA's errors into OutOfMemory or Unusable."""
        cuda = self.cupy.cuda
        try:
            with cuda.Device(self.index):
                yield
        except cuda.memory.OutOfMemoryError as error:
            raise OutOfMemory(str(error)) from None
        except (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError) as error:
            if error.status == _NO_MEMORY:
                raise OutOfMemory(str(error)) from None
            raise Unusable(ENGINE, f"{self.name} reports {error}.") from error

    def load(self, kernel: Kernel, signals: Signals) -> None:
        """Compile the kernel, or load it from CuPy's cache on disk."""
        if kernel in self.loaded:  # Check before the lock, which another compile may hold.
            return
        with signals.compiling(LOADING), self._lock:
            if kernel in self.loaded:
                return
            try:
                with self.cupy.cuda.Device(self.index):
                    module = self.cupy.RawModule(code=kernel.text(), options=OPTIONS)
                    functions = {job: module.get_function(kernel.name(job)) for job in kernel.jobs}
                    for function in functions.values():
                        function.max_dynamic_shared_size_bytes = self.chip.block_bytes
                    if not self.loaded:
                        self._streams = [self.cupy.cuda.Stream() for _ in range(STREAMS)]
                        self._pool = self.cupy.cuda.MemoryPool()  # leaves CuPy's default pool alone
            except Exception as error:
                cause = _explained("its kernel does not build or load", error)
                raise Unusable(ENGINE, f"{cause}.") from error
            self.loaded[kernel] = functions

    def empty(self, shape: tuple[int, ...], dtype: Any = np.float32) -> Buffer:
        row_bytes = int(np.prod(shape[1:])) * np.dtype(dtype).itemsize
        size, cuda = max(1, int(shape[0]) * row_bytes), self.cupy.cuda  # never a null pointer
        with self.in_use():
            if size <= _POOLED_BYTES:
                return Buffer(self, self._pool.malloc(size), dtype, row_bytes)
            try:
                memory = cuda.Memory(size)
            except cuda.runtime.CUDARuntimeError:  # The pool's unused blocks may hold the memory.
                self._pool.free_all_blocks()
                memory = cuda.Memory(size)
            return Buffer(self, cuda.MemoryPointer(memory, 0), dtype, row_bytes)

    def send(self, array: Values, dtype: Any = None) -> Buffer:
        buffer = self.empty(array.shape, array.dtype if dtype is None else dtype)
        buffer.write(array)
        return buffer

    def run(self, launches: list[Launch], cycles: int) -> None:
        """Run the launches side by side, and wait for them. Each block ends after `cycles`.

        The thread sleeps meanwhile, which leaves its core to others.
        """
        streams = self._streams[: len(launches)]
        with self.in_use():
            for number, launch in enumerate(launches):
                function = self.loaded[launch.kernel][launch.job]
                grid, block = (launch.blocks,), (launch.threads,)
                arguments = np.uint64(launch.address), np.uint32(launch.records), np.uint32(cycles)
                with streams[number % STREAMS]:
                    function(grid, block, arguments, shared_mem=launch.shared_bytes)
            for stream in streams:
                stream.record(self.cupy.cuda.Event(block=True, disable_timing=True)).synchronize()


# Each process's cards, or why it has none. A failing import is too slow to repeat in each call.
_found: dict[int, list[Card] | str] = {}
_lock = threading.Lock()


def has_cupy() -> bool:
    return importlib.util.find_spec("cupy") is not None


def why_no_cupy() -> str:
    symptom = f"CuPy is not installed. It comes with this package's extra `{installation.extra()}`"
    if not installation.driver():  # so no command would help
        return f"{installation.NO_CARD}, and {symptom}"
    return installation.diagnosis("cupy", symptom, is_broken=True)


def known_cards() -> list[Card]:
    """Return the cards that `cards` has already found in this process, without importing CuPy."""
    found = _found.get(os.getpid(), [])
    return [] if isinstance(found, str) else found


def cards() -> list[Card]:
    """Return this machine's cards, or raise NoCard if there is none."""
    with _lock:
        if os.getpid() not in _found:
            if any(isinstance(found, list) for found in _found.values()):
                raise NoCard(
                    "CUDA does not work in a process that was forked after it had started. Start "
                    "workers with multiprocessing.get_context('spawn')"
                )
            if not has_cupy():
                raise NoCard(why_no_cupy())
            _found[os.getpid()] = _find_cards()
        if isinstance(found := _found[os.getpid()], str):
            raise NoCard(found)
        return found


def _find_cards() -> list[Card] | str:
    try:
        import cupy

        runtime = cupy.cuda.runtime
    except Exception as error:
        return _explained("CuPy is installed, and fails to import", error, is_broken=True)
    try:
        count = runtime.getDeviceCount()
    except Exception as error:
        return _why_no_card(runtime, error)
    try:
        compiler = ".".join(map(str, cupy.cuda.nvrtc.getVersion()))
    except Exception as error:  # CuPy has many ways to say that a library is missing
        symptom = f"CuPy finds no NVRTC, which compiles the kernel ({error_text(error)})"
        return installation.diagnosis("cupy", symptom)
    try:
        return [Card(cupy, index, compiler) for index in range(count)]
    except Exception as error:
        return _why_no_card(runtime, error)


def _why_no_card(runtime: Any, error: Exception) -> str:
    status = getattr(error, "status", None)
    if status == _NO_DEVICE:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "" if hidden is None else f" (CUDA_VISIBLE_DEVICES is {hidden!r})"
        return f"the NVIDIA driver finds no card{hint}"
    if status != _OLD_DRIVER:
        return f"{_explained('CUDA does not start', error)}. Run `nvidia-smi` to check the driver"
    if not (driver := runtime.driverGetVersion()):
        return "there is no NVIDIA driver"
    symptom = (
        f"the NVIDIA driver is for CUDA {_version_text(driver)}, and this CuPy is for "
        f"{_version_text(runtime.runtimeGetVersion())}"
    )
    return installation.diagnosis("cupy", symptom)


def _explained(symptom: str, error: Exception, is_broken: bool = False) -> str:
    """Quote an error of CuPy's, and add the remedy if the installation is the likely cause."""
    symptom = f"{symptom} ({error_text(error)})"
    if isinstance(error, OSError) and error.filename and not isinstance(error, FileNotFoundError):
        folder = os.path.join(tempfile.gettempdir(), "cupy")
        return f"{symptom}. Set CUPY_CACHE_DIR to a folder that can be written, such as {folder}"
    if is_broken or installation.is_unsuitable("cupy"):
        return installation.diagnosis("cupy", symptom, is_broken)
    return symptom


def _version_text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
