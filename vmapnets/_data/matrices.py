"""Copies, scans and checksums matrices a chunk at a time, since they may not fit in memory."""

import math
import mmap
import tempfile
import zlib
from collections.abc import Iterator

import numpy as np

from vmapnets._rules import hashing
from vmapnets._util.arrays import COLUMNS, ROWS, Floats, Ints, Mask, Values
from vmapnets._util.checks import require_memory

_CHUNK_VALUES = 2**18
IN_CACHE = 2**17  # Several passes over so many values, as float64, find them in a core's cache.
_LARGE_BYTES = 2**26
_LARGEST = float(np.finfo(np.float32).max)


def chunks(rows: int, width: int, values: int = _CHUNK_VALUES) -> Iterator[slice]:
    step = max(1, values // max(1, width))
    return (slice(start, min(rows, start + step)) for start in range(0, rows, step))


def backing(array: Values) -> np.memmap | None:
    """Return the memmap that `array` is a view of, if there is one."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        if isinstance(owner, np.memmap) and isinstance(owner.base, mmap.mmap):
            return owner
        owner = owner.base
    return None


def is_large(array: Values) -> bool:
    return array.nbytes > _LARGE_BYTES


def as_matrix(array: Values[ROWS, COLUMNS]) -> Floats[ROWS, COLUMNS]:
    """Return `array` if it has contiguous float32 or float64 rows, or else a copy that has."""
    is_float = array.dtype in (np.float32, np.float64)
    rows_contiguous = array.strides[1] == array.itemsize or array.shape[1] == 1
    if is_float and rows_contiguous and array.flags.aligned:
        return array
    exact = np.can_cast(array.dtype, np.float32)
    return contiguous(array, np.float32 if exact else np.float64)


def contiguous(array: Values, dtype: type | np.dtype) -> Values:
    """Return a C-ordered copy. A large memmap is copied to a temporary file, not to memory."""
    if backing(array) is None or array.size * np.dtype(dtype).itemsize <= _LARGE_BYTES:
        require_memory_for(array.shape, dtype)
        return np.array(array, dtype, order="C")
    with tempfile.TemporaryFile() as file:
        copy = np.memmap(file, dtype, "w+", shape=array.shape)
    for rows in chunks(len(array), array[0].size):
        copy[rows] = array[rows]
    return np.asarray(copy)


def take_rows(matrix: Floats[ROWS, COLUMNS], rows: Ints) -> Floats:
    """Index the first axis. `take` is quicker, but copies all of a matrix that has gaps."""
    return matrix.take(rows, 0) if matrix.flags.c_contiguous else matrix[rows]


def blank(rows: int, width: int) -> Floats[ROWS, COLUMNS]:
    require_memory_for((rows, width), np.float64)
    return np.zeros((rows, width))


def require_memory_for(shape: tuple[int, ...], dtype: type | np.dtype) -> None:
    require_memory(
        f"A matrix of the data, of shape {shape},",
        math.prod(shape) * np.dtype(dtype).itemsize,
        "Pass a float32 array or memmap with contiguous rows, which is read where it lies.",
    )


def scan(
    matrix: Floats[ROWS, COLUMNS], used: Ints[COLUMNS]
) -> tuple[Mask[COLUMNS], tuple[int, int] | None]:
    """Return which columns have NaN, and the first (row, column) of `used` beyond float32."""
    has_missing = np.zeros(matrix.shape[1], bool)
    for rows in chunks(*matrix.shape):
        block = matrix[rows]
        if block.max() <= _LARGEST and block.min() >= -_LARGEST:
            continue
        has_missing |= np.isnan(block).any(axis=0)
        bad = np.argwhere(np.abs(block[:, used]) > _LARGEST)
        if len(bad):
            return has_missing, (rows.start + int(bad[0, 0]), int(used[bad[0, 1]]))
    return has_missing, None


def checksum(*arrays: Values | None) -> str:
    """Return a checksum of the arrays. It guards against mistakes, not against forgery."""
    parts = []
    for array in arrays:
        crc = 0
        if array is not None:
            for rows in chunks(len(array), array[:1].size):
                crc = zlib.crc32(np.ascontiguousarray(array[rows]).view(np.uint8).data, crc)
        parts.append("-" if array is None else f"{array.size}:{crc:08x}")
    return " ".join(parts)


def column_checksums(matrix: Floats[ROWS, COLUMNS]) -> Ints[COLUMNS]:
    """Return a uint64 for each column. It is 0 for a column of zeros, such as an unread one."""
    sums = np.zeros(matrix.shape[1], np.uint64)
    for rows in chunks(*matrix.shape):
        bits = matrix[rows].astype(np.float64, copy=False).view(np.uint64)
        halves = hashing.mix(np.arange(2 * rows.start, 2 * rows.stop).astype(np.uint32))
        # Fold the high bits down: a whole number's low bits are zero, and products carry upwards.
        sums += (halves.view(np.uint64) | np.uint64(1)) @ (bits ^ (bits >> np.uint64(32)))
    return sums
