"""Counts how long this process has trained without a GPU, and which warnings it has given."""

from typing import NamedTuple

from vmapnets._util.checks import warn

# A shorter call is mostly Python, which a GPU does not speed up.
LEAST_CALL_SECONDS = 0.01
WORTH_A_WARNING = 1.5  # seconds on the CPU, which is what starting a working GPU takes

_seconds = 0.0
_warned: set[str] = set()  # the topics of the warnings so far


class Notice(NamedTuple):
    """A warning that a GPU is left out."""

    topic: str  # the name of an engine, or "memory"
    message: str


def seconds() -> float:
    """Return how long the CPU has trained alone, in calls that were free to use a GPU."""
    return _seconds


def add(more_seconds: float) -> None:
    global _seconds
    _seconds += more_seconds


def warn_once(notice: Notice | None) -> None:
    """Warn, unless this process has already warned on that topic."""
    if notice and notice.topic not in _warned:
        warn_again(notice)


def warn_again(notice: Notice) -> None:
    _warned.add(notice.topic)
    warn(notice.message)
