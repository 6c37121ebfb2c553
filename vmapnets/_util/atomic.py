"""Writes a file atomically, so that a reader finds either the old file or the whole new one."""

import contextlib
import os
import platform
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# A draft's name ends in the machine and the process that write it, and in a random number.
_WRITER = re.compile(r"(?:(?P<machine>[0-9a-f]{8})-(?P<process>\d{1,9})-)?[0-9a-f]{8}\.part")
_STALE_SECONDS = 3600  # A draft that has not grown for so long has no writer, on any machine.


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a draft file beside `path`, which replaces `path` if the block ends without error."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {os.fspath(path)!r}: its folder does not exist.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {os.fspath(path)!r}: it is not a file. Name a file instead.")
    _remove_abandoned_drafts(target)
    writer = f"{_checksum(platform.node())}-{os.getpid()}-{uuid.uuid4().hex[:8]}"
    draft = target.with_name(f"{_draft_stem(target)}{writer}.part")
    try:
        with open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def _remove_abandoned_drafts(target: Path) -> None:
    """Remove the drafts of processes that were killed, and leave those that are being written."""
    stem = _draft_stem(target)
    with contextlib.suppress(OSError):  # A folder may take new files and not list them.
        for name in os.listdir(target.parent):
            if name.startswith(stem) and (writer := _WRITER.fullmatch(name, len(stem))):
                with contextlib.suppress(OSError):
                    if _is_abandoned(draft := target.with_name(name), *writer.groups()):
                        draft.unlink()


def _is_abandoned(draft: Path, machine: str | None, process: str | None) -> bool:
    import psutil

    if process is None:  # Earlier releases did not name the writer.
        return True
    has_ended = machine == _checksum(platform.node()) and not psutil.pid_exists(int(process))
    return has_ended or time.time() > draft.stat().st_mtime + _STALE_SECONDS


def _draft_stem(target: Path) -> str:
    """Return a name that any file system accepts, and that tells similar long names apart."""
    return f".{target.name[:40]}.{_checksum(target.name)}."


def _checksum(name: str) -> str:
    return f"{zlib.crc32(os.fsencode(name)):08x}"
