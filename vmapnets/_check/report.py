"""Runs `python -m vmapnets check`: describes the machine and tests each GPU engine at length."""

import platform
import re
from importlib import metadata

import vmapnets as vn
from vmapnets._engines import installation, self_test, verdicts
from vmapnets._engines.cuda import card
from vmapnets._engines.cuda.card import Card
from vmapnets._engines.cuda.source import VARIANTS
from vmapnets._engines.stacked import options
from vmapnets._util.checks import size_text

_PACKAGES = re.compile(
    r"(numpy|numba|jax|jaxlib|cupy|nvidia.cuda.nvrtc)([-_].*)?|optax|pandas|scikit.learn"
)


def check() -> int:
    """Return the exit status: 0 if some GPU engine was tried, and all that were tried passed."""
    _say(describe_installation())
    _say(f"\nThe {card.ENGINE} engine")
    outcomes = [(card.ENGINE, _try(card.ENGINE, own.index, *VARIANTS)) for own in _kinds_of_card()]
    outcomes.append((options.ENGINE, _try_stacked()))
    failed, passed = (
        " and ".join(dict.fromkeys(engine for engine, outcome in outcomes if outcome is wanted))
        for wanted in (False, True)
    )
    if failed:
        _say(
            f"\nFAILED: {failed}. Training leaves out what failed. Please report all of the above."
        )
    elif passed:
        _say(f"\nPassed: {passed}.")
    else:
        _say("\nNo GPU can be used here. Training runs on the CPU.")
    return int(bool(failed) or not passed)


def describe_installation() -> str:
    """Return the lines of a bug report that name the versions, the driver and any conflicts."""
    found = {package.name.lower(): package.version for package in metadata.distributions()}
    names = sorted(filter(_PACKAGES.fullmatch, found))
    driver = installation.driver()
    lines = [
        f"vmapnets {vn.__version__}, Python {platform.python_version()}, {platform.platform()}",
        ", ".join(f"{name} {found[name]}" for name in names),
        f"NVIDIA driver {driver.version}: {', '.join(driver.cards)}"
        if driver
        else f"No GPU: {installation.NO_CARD}.",
    ]
    lines += [
        f"{installation.diagnosis(library, 'CONFLICT')}."
        for library in installation.LIBRARIES
        if installation.conflict(library)
    ]
    return "\n".join(lines)


def _kinds_of_card() -> list[Card]:
    """Return one card of each kind, since a verdict holds for all of a kind."""
    try:
        cards = card.cards()
    except card.NoCard as missing:
        _indented(f"Not tried: {missing}.")
        return []
    for own in cards:
        _indented(
            f"gpu:{own.index}: {own.name}, {size_text(own.memory)}, "
            f"driver for CUDA {own.driver}, NVRTC {own.compiler}"
        )
    return list({own.name: own for own in reversed(cards)}.values())


def _try_stacked() -> bool | None:
    """Test the stacked engine with our XLA options, and with XLA's defaults only if those fail."""
    passed = None
    for variant in options.variants():
        how = "CUDA graphs" if variant == options.GRAPHS else "no options of ours"
        _say(f"\nThe {options.ENGINE} engine, with {how}")
        if (passed := _try(options.ENGINE, 0, variant)) is not False:
            break
    return passed


def _try(engine: str, index: int, *variants: str) -> bool | None:
    """Run the long test and keep its verdict. Return whether it passed, or None if untested."""
    subjects, verdict = self_test.run(engine, index, "long", list(variants), _indented)
    if not verdict.passed:
        _indented(f"{'Not tried' if verdict.passed is None else 'Failed'}: {verdict.cause}.")
    if verdict.passed is not None:
        paths = [verdicts.keep(subject, verdict) for subject in subjects]
        where = f"is kept in {paths[0].parent}" if paths[0] else "cannot be written to disk"
        _indented(f"The verdict {where}.")
    return verdict.passed


def _indented(text: str) -> None:
    _say(f"  {text}")


def _say(text: str) -> None:
    print(text, flush=True)
