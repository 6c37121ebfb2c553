"""Chooses XLA's options. On a GPU, ours are used only once they have passed a test on that card."""

import os
from typing import TYPE_CHECKING, Any

from vmapnets._engines import installation, self_test, verdicts
from vmapnets._engines.contract import Unusable
from vmapnets._engines.host import LANES
from vmapnets._engines.verdicts import Subject

if TYPE_CHECKING:
    import jax

ENGINE = "stacked"
GRAPHS, DEFAULTS = "graphs", "defaults"  # the variants that are tested on a card
GPU_OPTIONS: dict[str, dict[str, Any]] = {
    # A whole loop is launched as one CUDA graph, so the host is not asked at each iteration. XLA
    # leaves this off by default, and some of its versions have crashed with it.
    GRAPHS: {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,WHILE"},
    DEFAULTS: {},
}
_CODE = verdicts.digest(repr(GPU_OPTIONS))
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 32 * max(8, LANES)}  # XLA's default is 256 bits.


def for_device(handle: "jax.Device") -> dict[str, Any]:
    if handle.platform == "gpu":
        return GPU_OPTIONS[GRAPHS if passed_variant(handle) == GRAPHS else DEFAULTS]
    return _CPU_OPTIONS if handle.platform == "cpu" and _are_left_to_us(_CPU_OPTIONS) else {}


def variants() -> list[str]:
    """Return the variants that the user's XLA_FLAGS allow, the fastest first."""
    return [name for name, options in GPU_OPTIONS.items() if _are_left_to_us(options)]


def subject(handle: "jax.Device", variant: str) -> Subject:
    software = (
        f"jaxlib {installation.version('jaxlib')}, {handle.client.platform_version}, "
        f"driver {installation.driver_version()}, XLA_FLAGS {os.environ.get('XLA_FLAGS', '')!r}"
    )
    return Subject(ENGINE, variant, _CODE, handle.device_kind, software)


def passed_variant(handle: "jax.Device") -> str | None:
    return next((name for name in variants() if verdicts.has_passed(subject(handle, name))), None)


def objection(handle: "jax.Device") -> str:
    """Return why the card is left out: no variant has passed, and XLA's defaults have failed.

    A test that could not be run is no objection, since XLA's defaults are what all of JAX's users
    rely on. That happens where a card serves only one process, and this one has opened it.
    """
    verdict = verdicts.of(tested := subject(handle, DEFAULTS))
    has_failed = verdict is not None and verdict.passed is False and not passed_variant(handle)
    return verdicts.objection(tested, verdict) if has_failed else ""


def is_tested(handle: "jax.Device") -> bool:
    return bool(passed_variant(handle) or verdicts.of(subject(handle, DEFAULTS)))


def test(handle: "jax.Device", index: int) -> None:
    """Test the variants in turn until one passes. Raise Unusable if the card must be left out."""
    for variant in variants():
        if self_test.verdict_on(subject(handle, variant), index).passed:
            return
    require_no_objection(handle)


def require_no_objection(handle: "jax.Device") -> None:
    if cause := objection(handle):
        raise Unusable(ENGINE, f"{cause}.")


def _are_left_to_us(options: dict[str, Any]) -> bool:
    """Return whether these options override nothing in XLA_FLAGS, which may also name a file."""
    flags = os.environ.get("XLA_FLAGS", "").strip()
    names_a_file = flags[:1] not in ("", "-")
    return not any(names_a_file or name in flags for name in options)
