"""Says what the machine has, runs a trial of each GPU engine, and sums up."""

import contextlib
import platform
import subprocess
import sys
from importlib import metadata

import vmapnets as vn
from vmapnets._check.trial import ABSENT, FAILED, PASSED
from vmapnets._engines.cuda import card, verdicts
from vmapnets._engines.cuda.card import Card
from vmapnets._engines.cuda.verdicts import Verdict
from vmapnets._engines.stacked.engine import StackedEngine
from vmapnets._settings.checks import size_text

_PACKAGES = ("numpy", "numba", "jax", "cupy", "nvidia-cuda-nvrtc")  # by how their names begin
_MOST_SECONDS = 900  # of a trial, which usually takes one or two minutes


def check() -> int:
    """Returns the exit status: 0 if some GPU engine was tried, and all that were tried passed."""
    _say(f"vmapnets {vn.__version__}, Python {platform.python_version()}, {platform.platform()}")
    _say(_versions())
    outcomes = [(card.ENGINE, _try_cuda(own)) for own in _one_card_of_each_kind()]
    outcomes.append((StackedEngine.name, _try(StackedEngine.name, 0)))
    failed, passed = (
        " and ".join(dict.fromkeys(engine for engine, status in outcomes if status == wanted))
        for wanted in (FAILED, PASSED)
    )
    if failed:
        _say(f"\nFAILED: {failed}. Pass device='cpu' for now, and please report all of the above.")
    else:
        _say(
            f"\nPassed: {passed}."
            if passed
            else "\nNo GPU can be used here. Training runs on the CPU."
        )
    return int(bool(failed) or not passed)


def _versions() -> str:
    found = {package.name.lower(): package.version for package in metadata.distributions()}
    names = sorted(name for name in found if name.replace("_", "-").startswith(_PACKAGES))
    return ", ".join(f"{name} {found[name]}" for name in names)


def _one_card_of_each_kind() -> list[Card]:
    try:
        cards = card.cards()
    except card.NoCard as missing:
        _say(f"\nThe {card.ENGINE} engine\n  Not tried: {missing}.")
        return []
    for own in cards:
        _say(f"gpu:{own.index}: {own.name}, {size_text(own.memory)}, driver for CUDA {own.driver}")
    return list({own.name: own for own in reversed(cards)}.values())


def _try_cuda(own: Card) -> int:
    """A trial that passes keeps its own verdict, with the rates that it measured."""
    outcome = _try(card.ENGINE, own.index)
    if outcome == FAILED:
        with contextlib.suppress(OSError):  # then no earlier pass was kept there either
            verdicts.keep(own, Verdict(passed=False))
    return outcome


def _try(engine: str, index: int) -> int:
    _say(f"\nThe {engine} engine")
    command = [sys.executable, "-u", "-m", "vmapnets._check.trial", engine, str(index)]
    try:
        status = subprocess.run(command, stderr=subprocess.STDOUT, timeout=_MOST_SECONDS).returncode
    except subprocess.TimeoutExpired:
        _say(f"  It was stopped after {_MOST_SECONDS} s.")
        return FAILED
    if status not in (PASSED, FAILED, ABSENT):
        _say(f"  Its process died with the status {status}.")
        return FAILED
    return status


def _say(text: str) -> None:
    print(text, flush=True)  # in step with what the trials print
