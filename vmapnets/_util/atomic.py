"""Writes a file atomically, so that a reader finds either the old file or the whole new one."""

import contextlib
import glob
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a draft file beside `path`, which replaces `path` if the block ends without error."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {os.fspath(path)!r}: its folder does not exist.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {os.fspath(path)!r}: it is not a file. Name a file instead.")
    draft = target.with_name(f"{_draft_stem(target)}.{uuid.uuid4().hex[:8]}.part")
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


def remove_drafts(path: str | os.PathLike[str]) -> None:
    """Remove the drafts left by any process that was killed while it was writing `path`."""
    target = Path(os.path.realpath(path))
    for draft in target.parent.glob(f"{glob.escape(_draft_stem(target))}.????????.part"):
        with contextlib.suppress(OSError):
            draft.unlink()


def _draft_stem(target: Path) -> str:
    """Return a name that any file system accepts, and that tells similar long names apart."""
    return f".{target.name[:40]}.{zlib.crc32(os.fsencode(target.name)):08x}"
