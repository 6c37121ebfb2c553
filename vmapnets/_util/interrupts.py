"""Defers Ctrl-C to the places where a run can stop with a whole Study.

Python raises KeyboardInterrupt between any two instructions: halfway through a change of state, or
inside a library that turns it into another error. Within `deferred`, the signal is only noted, and
the earlier handler gets it at the next `check`, or at once inside `interruptible`.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
PATIENCE_SECONDS = 2.0  # If a Ctrl-C has waited this long, a further one is not deferred.


class _Handler:
    def __init__(self, earlier: Callable[..., Any]) -> None:
        self.earlier, self.is_open = earlier, False
        self.raised: BaseException | None = None
        self.waiting_since: float | None = None

    def __call__(self, *arguments: object) -> None:
        now = time.monotonic()
        self.waiting_since = self.waiting_since or now
        if self.is_open or now > self.waiting_since + PATIENCE_SECONDS:
            self.deliver()

    def deliver(self) -> None:
        """Once the earlier handler has raised, the cleaning up is not interrupted again."""
        if self.waiting_since is not None:
            was_open, self.is_open, self.waiting_since = self.is_open, False, None
            try:
                self.earlier(signal.SIGINT, None)
            except BaseException as error:
                self.raised = error
                raise
            self.is_open = was_open  # A custom handler need not raise.


class _Thread(threading.local):
    handler: _Handler | None = None  # Only the main thread gets signals, and ever has one.


_thread = _Thread()


@contextmanager
def deferred() -> Iterator[None]:
    """Defer Ctrl-C. One that still waits at the end is dropped, since the work is then done."""
    earlier, outer = signal.getsignal(signal.SIGINT), _thread.handler
    if not callable(earlier) or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        _thread.handler = _Handler(earlier)
        signal.signal(signal.SIGINT, _thread.handler)
        yield
    finally:
        _thread.handler = outer
        try:  # noqa: SIM105  # `suppress` would run more code in which Ctrl-C can strike.
            signal.signal(signal.SIGINT, earlier)
        except KeyboardInterrupt:  # This call hands the earlier handler any signal that just came.
            pass


@contextmanager
def held() -> Iterator[None]:
    """Defer Ctrl-C until the end of a step that must not be left half done, and raise it there."""
    with deferred():
        yield
        check()


def check() -> None:
    """Raise KeyboardInterrupt if a Ctrl-C is waiting."""
    if _thread.handler:
        _thread.handler.deliver()


def wait_while(is_busy: Callable[[], bool], seconds: float) -> None:
    """Wait for other threads for up to `seconds`, or until a further Ctrl-C comes."""
    deadline, handler = time.monotonic() + seconds, _thread.handler
    while is_busy() and time.monotonic() < deadline and not (handler and handler.waiting_since):
        time.sleep(0.005)


def interruptible(step: Callable[[], T]) -> T:
    """Run a step that may take long and can be given up, such as a callback or a write.

    Ctrl-C comes out even if the step has swallowed it, or has turned it into another error.
    """
    if (handler := _thread.handler) is None:
        return step()
    handler.raised = None
    try:
        handler.is_open = True
        handler.deliver()
        return step()
    finally:
        handler.is_open = False
        if handler.raised:
            raise handler.raised


def _after_fork() -> None:
    """A worker that is forked during a call never reaches the end of `deferred`."""
    _thread.handler = None
    while isinstance(handler := signal.getsignal(signal.SIGINT), _Handler):
        signal.signal(signal.SIGINT, handler.earlier)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
