"""Runs an engine's slow preparations in the background, so that other devices can train meanwhile.

A preparation may outlast the call that began it, and then serves a later call or process.
"""

import atexit
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import NamedTuple


class Startup(NamedTuple):
    key: Hashable
    notice: str  # a few words for the progress bar
    future: Future[None]

    def is_done(self) -> bool:
        return self.future.done()

    def finish(self) -> None:
        """Wait for the end, and raise the error if there was one. `begin` can then try again."""
        wait([self.future])
        with _lock:
            if _begun.get(self.key) is self:
                del _begun[self.key]
        self.future.result()


class Exiting(Exception):
    """Python is exiting, so a child process was killed or not started."""


_begun: dict[Hashable, Startup] = {}
_children: set[subprocess.Popen[str]] = set()
_lock = threading.Lock()
_is_exiting = _is_hurried = False


def begin(key: Hashable, notice: str, prepare: Callable[[], object]) -> Startup:
    """Call `prepare` in a new thread, unless one with this key has begun and is unfinished."""

    def run(future: Future[None]) -> None:
        try:
            prepare()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    with _lock:
        if key not in _begun:
            future = Future[None]()
            # Python would wait for any other thread before `_at_exit` could end the children.
            threading.Thread(target=run, args=(future,), name="vmapnets", daemon=True).start()
            _begun[key] = Startup(key, notice, future)
        return _begun[key]


@contextmanager
def child_python(code: str, *arguments: str) -> Iterator[subprocess.Popen[str]]:
    """Run `code` in a process that imports what this one does, and that Ctrl-C does not reach."""
    with _lock:
        if _is_exiting:
            raise Exiting
        # The last entry finds this package if it was imported before a change of folder.
        package_parent = os.path.abspath(os.path.join(__file__, "..", "..", ".."))
        path = os.pathsep.join([*map(os.path.abspath, sys.path), package_parent])
        child = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", code, *arguments],
            env=os.environ | {"PYTHONPATH": path, "PYTHONIOENCODING": "utf-8"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # Windows ignores this, and has a flag for it.
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        _children.add(child)
    with child:
        try:
            yield child
        finally:
            child.kill()
            _children.discard(child)
    if _is_exiting:
        raise Exiting


def hurry_the_exit() -> None:
    """After Ctrl-C, Python will end the child processes as it exits, and not wait for them."""
    global _is_hurried
    _is_hurried = True


def _wait_for_all(seconds: float | None = None) -> list[Startup]:
    """Wait for up to `seconds`, and return the preparations that are still under way."""
    begun = list(_begun.values())
    wait([startup.future for startup in begun], seconds)
    return [startup for startup in begun if not startup.is_done()]


@atexit.register
def _at_exit() -> None:
    """Let the preparations finish, or a script that is shorter than they are would never gain.

    Threads are waited for in any case: one that is inside a compiler could crash Python's exit.
    """
    global _is_exiting
    with suppress(KeyboardInterrupt):
        if not _is_hurried and (unfinished := _wait_for_all(1)):
            notices = " and ".join(dict.fromkeys(startup.notice for startup in unfinished))
            print(f"vmapnets is still {notices}.", file=sys.stderr, flush=True)
            while _wait_for_all(0.1):  # On Windows, Ctrl-C does not end a wait.
                pass
    with _lock:
        _is_exiting = True
    for child in list(_children):
        child.kill()
    _wait_for_all()


def _forget_the_parents() -> None:
    """Forget the threads and child processes of the parent, which a forked process lacks."""
    global _lock
    _lock = threading.Lock()
    _begun.clear()
    _children.clear()


if sys.platform != "win32":
    # A process that was forked during a compile would inherit the compiler's locks, and hang.
    os.register_at_fork(before=_wait_for_all, after_in_child=_forget_the_parents)
