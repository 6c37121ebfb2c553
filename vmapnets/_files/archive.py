"""An .npz file of plain arrays and one JSON header, read without trusting it."""

import json
import math
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from vmapnets._atomic import replacing
from vmapnets._files.upgrades import UPGRADES, VERSION
from vmapnets._members.consistency import Damage, require

FORMAT = "vmapnets"
_PIECE_BYTES = 2**22

Path = str | os.PathLike[str]


def write(path: Path, header: dict[str, Any], arrays: dict[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, "version": VERSION} | header)
    with replacing(path) as file:
        np.savez(file, header=np.frombuffer(text.encode(), np.uint8), **arrays)


@contextmanager
def reading(path: Path) -> Iterator[tuple[dict[str, Any], dict[str, np.ndarray]]]:
    """The contents, as the present version has them; the header keeps the file's own version.

    Whatever goes wrong while making sense of them becomes one kind of error.
    """
    name = repr(os.fspath(path))
    with open(path, "rb") as file:
        if file.read(4) != b"PK\x03\x04":
            raise ValueError(f"{name} is not a vmapnets file: it is not an .npz archive.")
        with _as_damage(name), zipfile.ZipFile(file) as archive:
            entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
            header = {}
            if "header" in entries:
                claimed = sum(entry.file_size for entry in entries.values())
                if claimed > os.fstat(file.fileno()).st_size:
                    raise Damage(f"it claims {claimed:,} bytes, more than it has")
                header = json.loads(_array(archive, entries.pop("header")).tobytes())
            is_ours = isinstance(header, dict) and header.get("format") == FORMAT
            is_known = is_ours and header.get("version") in range(1, VERSION + 1)
            arrays = {key: _array(archive, entry) for key, entry in entries.items() if is_known}
    if not is_ours:
        raise ValueError(f"{name} is not a vmapnets file: it has no vmapnets header.")
    if not is_known:
        raise ValueError(
            f"{name} has format version {header.get('version')!r}, and this release reads up to "
            f"{VERSION}. It was saved by a newer release: upgrade vmapnets."
        )
    with _as_damage(name):
        for upgrade in UPGRADES[header["version"] - 1 :]:
            upgrade(header, arrays)
        yield header, arrays


@contextmanager
def _as_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        cause = error if isinstance(error, Damage) else f"{type(error).__name__}: {error}"
        raise ValueError(f"{name} is cut short or corrupt ({cause}).") from error


def _array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    """The size is checked before anything is allocated, and the CRC as the last byte is read."""
    require(entry.compress_type == zipfile.ZIP_STORED, f"the compression of {entry.filename}")
    with archive.open(entry) as stream:
        require(np.lib.format.read_magic(stream) == (1, 0), f"the start of {entry.filename}")
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
        require(dtype.kind in "biufMm", f"the type of {entry.filename}")
        size = math.prod(shape) * dtype.itemsize
        if size != entry.file_size - stream.tell() or max(shape, default=0) > 2**40:
            raise Damage(f"{entry.filename} claims the shape {shape}, which is not its size")
        content = np.empty(size, np.uint8)
        for start in range(0, size, _PIECE_BYTES):
            content[start : start + _PIECE_BYTES] = np.frombuffer(
                stream.read(_PIECE_BYTES), np.uint8
            )
    return content.view(dtype).reshape(shape, order="F" if is_fortran else "C")
