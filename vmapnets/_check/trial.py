"""Tries one engine on one card. It runs as a process of its own, which a faulty driver may kill."""

import math
import signal
import sys
import warnings
from typing import Any
from unittest.mock import patch

import vmapnets as vn
from vmapnets._check import cases, timings
from vmapnets._engines.contract import Request
from vmapnets._engines.cuda import card, launches, verdicts
from vmapnets._engines.cuda.verdicts import Verdict
from vmapnets._engines.table import ENGINES

PASSED, FAILED, ABSENT = 0, 1, 3  # exit statuses. Python's own are 1 and 2
_ON_THE_CPU: dict[str, Any] = {"engine": "fused", "device": "cpu"}
_TIMED_MEMBERS, _TIMED_ON_A_MULTIPROCESSOR = 1000, 8


def trial(engine: str, index: int) -> int:
    found = ENGINES[engine].devices(Request("gpu", math.inf, by_name=True))
    device = next((device for device in found.devices if device.index == index), None)
    if device is None:
        print(f"  Not tried: {found.why_none or f'it finds no gpu:{index}'}.")
        return ABSENT
    if device.handle:
        print(f"  JAX finds {device.handle.device_kind}.")
    where, is_cuda = {"engine": engine, "device": device}, engine == card.ENGINE
    outcomes = [_compare(case, where, is_cuda) for case in cases.cases(with_many_shapes=is_cuda)]
    if not all(outcomes):
        return FAILED
    if not is_cuda:
        _time(_TIMED_MEMBERS, where)
        return PASSED
    own = card.cards()[index]
    crowded = _time(_TIMED_ON_A_MULTIPROCESSOR * own.chip.multiprocessors, where)
    paces = timings.paces(own.chip, timings.seconds_a_step(1, **where), crowded)
    print(
        f"  Against the planner's estimate: {paces.alone:.2f} times as long for one member, "
        f"{paces.crowded:.2f} on a full card."
    )
    try:
        print(f"  The verdict is kept in {verdicts.keep(own, Verdict(True, paces))}.")
    except OSError as error:
        print(f"  The verdict cannot be kept ({error}), so pass engine='cuda' to use this engine.")
    return PASSED


def _compare(case: cases.Case, where: dict[str, Any], must_repeat: bool) -> bool:
    study = case.train(**where)
    apart = cases.differences(study, case.train(**_ON_THE_CPU))
    is_right = cases.agrees(apart)
    repeats = not must_repeat or _repeats(case, where, study)
    verdict = "MISMATCH" if not is_right else "ok" if repeats else "DOES NOT REPEAT"
    print(f"  {verdict}: {case.name} ({len(study)} members, at most {apart.max():.1e} apart)")
    if not is_right:
        print(f"    The furthest from the CPU's: {study[int(apart.argmax())].mlp}")
    return is_right and repeats


def _repeats(case: cases.Case, where: dict[str, Any], study: vn.Study) -> bool:
    """Bit for bit, with every launch cut short, as those of a long run are."""
    with patch.object(launches, "LAUNCH_SECONDS", 0):
        return not cases.differences(study, case.train(**where)).any()


def _time(members: int, where: dict[str, Any]) -> float:
    """Returns a member's share of the seconds of a step."""
    ours, cpu = (timings.seconds_a_step(members, **each) for each in (where, _ON_THE_CPU))
    shape = "-".join(map(str, timings.WIDTHS))
    print(
        f"  A step of {members:,} networks of {shape} on {timings.BATCH} rows: "
        f"{ours * 1e6:,.0f} microseconds, and {cpu * 1e6:,.0f} on the CPU."
    )
    return ours / members


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # `train` would take Ctrl-C, and return a Study
    # The first is reported as a mismatch, and the second is about the check before this one.
    warnings.filterwarnings("ignore", ".* members diverged|The cuda engine failed")
    sys.exit(trial(sys.argv[1], int(sys.argv[2])))
