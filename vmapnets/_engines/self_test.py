"""Tests an engine on a card in a child process, where a crash or a hang harms nobody.

`_check/trial.py` is the child's side. Among its ordinary output it prints two reports, each a line
of JSON: the subjects, once the card is open and the test begins, and at the end the verdict.
"""

import json
import sys
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from vmapnets._engines import startup, verdicts
from vmapnets._engines.verdicts import Paces, Subject, Verdict

NOTICE = "testing the GPU, once for this machine"
REPORT = "vmapnets reports: "  # precedes a report's JSON
# The child ends itself when a part of its work takes too long. This limit is for all that does not
# run on the card: imports, compiling, and the CPU's side of a comparison.
HOST_SECONDS = 300
_SENT_BY_OTHERS = (9, 15)  # SIGKILL and SIGTERM, as from a user or a system that is short of memory

_CHILD = f"""
import faulthandler, signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
faulthandler.dump_traceback_later({HOST_SECONDS}, exit=True)
from vmapnets._check.trial import main
main()
"""


class Outcome(NamedTuple):
    subjects: list[Subject]  # empty if the test did not begin
    verdict: Verdict


def verdict_on(subject: Subject, index: int) -> Verdict:
    """Return the kept verdict. If there is none, run the short test on that card and keep it."""
    if (verdict := verdicts.of(subject)) is None:
        verdict = run(subject.engine, index, "short", [subject.variant]).verdict
        verdicts.keep(subject, verdict)
    return verdict


def run(
    engine: str,
    index: int,
    length: Literal["short", "long"],
    variants: list[str],
    show: Callable[[str], None] = lambda line: None,
) -> Outcome:
    """Test these variants of the engine on one card. `show` gets the child's lines as they come."""
    if getattr(sys, "frozen", False):  # `sys.executable` would start the whole application again
        return Outcome([], Verdict(None, cause="a frozen application cannot start Python"))
    reported: dict[str, Any] = {}
    lines = []
    try:
        with startup.child_python(_CHILD, engine, str(index), length, *variants) as child:
            for line in child.stdout or ():
                text, _, report = line.rstrip().partition(REPORT)
                reported |= json.loads(report or "{}")
                if text:
                    lines.append(text)
                    show(text)
            status = child.wait()
    except OSError as error:
        return Outcome([], Verdict(None, cause=f"its process does not start ({error})"))
    subjects = [Subject(*fields) for fields in reported.get("subjects", [])]
    if "verdict" in reported:
        passed, paces, cause = reported["verdict"]
        return Outcome(subjects, Verdict(passed, Paces(*paces), cause))
    is_to_blame = bool(subjects) and -status not in _SENT_BY_OTHERS
    return Outcome(subjects, Verdict(False if is_to_blame else None, cause=_death(status, lines)))


def _death(status: int, lines: list[str]) -> str:
    """Say why a child ended without a verdict."""
    if any(line.startswith("Timeout (") for line in lines):  # as `faulthandler` writes it
        return "it hung, and was stopped"
    last_words = f" ({lines[-1].strip()})" if lines and not lines[-1].startswith(" ") else ""
    return f"its process died with the status {status}{last_words}"
