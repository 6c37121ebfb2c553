"""Writes an .npz file of plain arrays and one JSON header, and reads one without trusting it."""

import json
import math
import os
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from vmapnets._io import legacy, values
from vmapnets._io.values import Arrays, Header
from vmapnets._state.consistency import Damage, require
from vmapnets._util.arrays import Values
from vmapnets._util.atomic import replacing

FORMAT, VERSION = "vmapnets", len(legacy.UPGRADES) + 1
_VERSIONS = range(1, VERSION + 1)
_PIECE_BYTES = 2**22

Path = str | os.PathLike[str]
Contents = tuple[Header, Arrays]  # what a file or a pickle holds


def stamped(header: Header, arrays: Arrays) -> Contents:
    return {"format": FORMAT, "version": VERSION} | header, arrays


def write(path: Path, contents: Contents) -> None:
    text, arrays = json.dumps(contents[0], default=values.spell), contents[1]
    with replacing(path) as file:
        # `np.savez` would close the archive after Ctrl-C, and may then raise another error.
        archive = zipfile.ZipFile(file, "w")
        try:
            for name, array in (
                {"header": np.frombuffer(text.encode(), np.uint8)} | arrays
            ).items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.lib.format.write_array(entry, np.asarray(array), allow_pickle=False)
            archive.close()
        finally:
            archive.fp = None  # This abandons an unfinished archive.


def reading(path: Path) -> AbstractContextManager[Contents]:
    """Read a file, and return its contents in the context that `upgraded` gives."""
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
            is_known = is_ours and header.get("version") in _VERSIONS
            arrays = {key: _array(archive, entry) for key, entry in entries.items() if is_known}
    if not is_ours:
        raise ValueError(f"{name} is not a vmapnets file: it has no vmapnets header.")
    return upgraded((header, arrays), name)


@contextmanager
def upgraded(contents: Contents, name: str = "The pickle") -> Iterator[Contents]:
    """Upgrade the contents to the present format. The header keeps its own version number.

    Any error inside the `with` block becomes a ValueError that calls the file corrupt.
    """
    header, arrays = contents
    if header.get("version") not in _VERSIONS:
        raise ValueError(
            f"{name} has format version {header.get('version')!r}, and this release reads up to "
            f"{VERSION}. It was saved by a newer release: upgrade vmapnets."
        )
    with _as_damage(name):
        legacy.upgrade(header, arrays)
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


def _array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Values:
    """Read one array. Its size is checked before allocating, and its CRC at the last byte."""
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
            piece = stream.read(_PIECE_BYTES)
            content[start : start + _PIECE_BYTES] = np.frombuffer(piece, np.uint8)
    return content.view(dtype).reshape(shape, order="F" if is_fortran else "C")
