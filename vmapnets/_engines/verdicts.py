"""Remembers whether an engine computed the same as the CPU when it was tested on a card."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from vmapnets._engines.host import cache_folder
from vmapnets._util.atomic import replacing

CHECK = "`python -m vmapnets check`"


class Subject(NamedTuple):
    """What a verdict is about. When any field changes, the test must be run again."""

    engine: str
    variant: str  # one of the engine's ways to build its programs
    code: str  # a digest of our own code
    card: str
    software: str  # the versions of the driver and the compiler


class Paces(NamedTuple):
    """Measured seconds for each second that the cost model estimates."""

    alone: float = 1.0  # of a member that has the card to itself
    crowded: float = 1.0  # of a member on a full card


class Verdict(NamedTuple):
    passed: bool | None  # None if the test could not be run, which says nothing about results
    paces: Paces = Paces()
    cause: str = ""  # why it did not pass


# The verdicts that are not on disk: the inconclusive ones, and those that could not be written.
_in_memory: dict[Subject, Verdict] = {}


def of(subject: Subject) -> Verdict | None:
    """Return None if the subject has not been tested, or if its file is damaged."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        kept = json.loads(_path(subject).read_bytes())
        paces = Paces(*map(float, kept["paces"]))
        if all(0 < pace < float("inf") for pace in paces):
            return Verdict(kept["passed"] is True, paces, str(kept["cause"]))
    return _in_memory.get(subject)


def has_passed(subject: Subject) -> bool:
    verdict = of(subject)
    return bool(verdict and verdict.passed)


def keep(subject: Subject, verdict: Verdict) -> Path | None:
    """Return the verdict's file, or None if only this process will remember it."""
    if verdict.passed is not None:
        with contextlib.suppress(OSError):
            (path := _path(subject)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(json.dumps(subject._asdict() | verdict._asdict()).encode())
            return path
    _in_memory[subject] = verdict
    return None


def objection(subject: Subject, verdict: Verdict | None) -> str:
    """Return why the engine is left out and what the user can do, or "" if it is not."""
    if verdict is None or verdict.passed:
        return ""
    if verdict.passed is None:
        return (
            f"the {subject.engine} engine could not be tested on {subject.card}: {verdict.cause}. "
            f"Run {CHECK} to try again, or pass engine={subject.engine!r} to use it untested"
        )
    return (
        f"the {subject.engine} engine failed its test on {subject.card}: {verdict.cause}. "
        f"Run {CHECK} to test it again, and please report the output"
    )


def digest(*texts: str) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]


def _path(subject: Subject) -> Path:
    return cache_folder() / f"check-{subject.engine}-{digest(*subject)}.json"
