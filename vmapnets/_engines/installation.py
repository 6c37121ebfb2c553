"""Looks at the NVIDIA driver and the installed GPU packages, and words the command that mends them.

Nothing here opens a card, starts a process, or imports CuPy or JAX.
"""

import contextlib
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import metadata
from typing import Any, Literal, NamedTuple, TypeVar, get_args

Library = Literal["cupy", "jax"]
LIBRARIES: tuple[Library, ...] = get_args(Library)
NO_CARD = "the NVIDIA driver is missing, or offers no card"

_PACKAGES: dict[Library, tuple[str, ...]] = {
    "cupy": ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x"),
    "jax": ("jax-cuda12-plugin", "jax-cuda12-pjrt", "jax-cuda13-plugin", "jax-cuda13-pjrt"),
}
# Packages that show which CUDA an environment uses, the most telling first. The runtime comes last,
# since an environment that has moved to CUDA 13 may keep the older one too, as Colab's does.
_SIGNS_OF_CUDA = (
    {12: "cupy-cuda12x", 13: "cupy-cuda13x"},
    {12: "jax-cuda12-plugin", 13: "jax-cuda13-plugin"},
    {12: "cudf-cu12", 13: "cudf-cu13"},
    {12: "nvidia-cuda-runtime-cu12", 13: "nvidia-cuda-runtime"},
)
_CUDA_13 = 13000  # as the driver numbers it
_TURING = (7, 5)  # the oldest compute capability that CUDA 13 builds for

_T = TypeVar("_T")


class Driver(NamedTuple):
    version: str
    cuda: int  # the newest CUDA that it runs, such as 12040 for 12.4
    cards: list[str]
    oldest_capability: tuple[int, int]


@cache
def driver() -> Driver | None:
    """Return None if there is no NVIDIA driver, or if it has no card.

    A driver that answers wrongly may still run CUDA, so what it does not tell rules nothing out.
    """
    import pynvml as nvml

    def of_each_card(query: Callable[[Any], _T], default: _T) -> list[_T]:
        def of_card(index: int) -> _T:
            return query(nvml.nvmlDeviceGetHandleByIndex(index))

        count = _answer(nvml.nvmlDeviceGetCount, 1)
        return [_answer(partial(of_card, index), default) for index in range(count)]

    with contextlib.suppress(Exception):
        try:
            nvml.nvmlInit()
        except (nvml.NVMLError_LibraryNotFound, nvml.NVMLError_DriverNotLoaded):
            return None
    found = Driver(
        _answer(nvml.nvmlSystemGetDriverVersion, "of unknown version"),
        _answer(nvml.nvmlSystemGetCudaDriverVersion, _CUDA_13),
        of_each_card(nvml.nvmlDeviceGetName, "a card of unknown name"),
        min(of_each_card(nvml.nvmlDeviceGetCudaComputeCapability, _TURING), default=_TURING),
    )
    _answer(nvml.nvmlShutdown, None)
    return found if found.cards else None


def driver_version() -> str | None:
    return found.version if (found := driver()) else None


def has_card() -> bool:
    """Return whether there is an NVIDIA card that the user has not hidden on purpose."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip()[:1] in ("", "-")
    return not is_hidden and driver() is not None


def jax_supports_cuda() -> bool:
    return sys.platform == "linux"


@cache
def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def conflict(library: Library) -> str:
    """Name the library's packages that do not go together, or return ""."""
    installed = _installed(library)
    builds = [name for name in installed if not name.endswith("-pjrt")]
    if len(builds) > 1:
        return f"{' and '.join(builds)} are installed together, and only one of them may be"
    stale = [name for name in installed if library == "jax" and version(name) != version("jaxlib")]
    if stale:
        return f"{stale[0]} {version(stale[0])} does not match jaxlib {version('jaxlib')}"
    return ""


def is_unsuitable(library: Library) -> bool:
    """Return whether the library's packages conflict, or are for a CUDA that is too new here."""
    is_too_new = _needs_cuda_12() and any("cuda13" in name for name in _installed(library))
    return is_too_new or bool(conflict(library))


def extra() -> str:
    """Return the name of this package's extra that suits the machine."""
    return "cuda12" if _cuda_major() == 12 else "cuda"


def remedy(library: Library, is_broken: bool = False) -> str:
    """Return a sentence, without its full stop, with the commands that give a working library.

    `is_broken` says that a package is damaged even if it is the right one.
    """
    if (found := driver()) and found.cuda < 12000:
        return f"Update the NVIDIA driver from {found.version} to 525 or later"
    major, installed = _cuda_major(), _installed(library)
    unwanted = [name for name in installed if f"cuda{major}" not in name]
    if library == "cupy":
        wanted = f"cupy-cuda{major}x[ctk]>=14"
        # CuPy's builds share their files, so removing one of them damages the others.
        unwanted = installed if unwanted or is_broken else []
    else:
        wanted = f"jax[cuda{major}]"  # pip keeps the JAX that is there, if it has such a plug-in
    removal = f"`pip uninstall -y {' '.join(unwanted)}`, then " if unwanted else ""
    return f'Run {removal}`pip install "{wanted}"`, and restart Python'


def diagnosis(library: Library, symptom: str, is_broken: bool = False) -> str:
    """Return the symptom, then the conflict of packages if there is one, and then the remedy."""
    cause = f": {found}" if (found := conflict(library)) else ""
    return f"{symptom}{cause}. {remedy(library, is_broken)}"


def _installed(library: Library) -> list[str]:
    return list(filter(version, _PACKAGES[library]))


def _cuda_major() -> int:
    """Return the CUDA that the machine needs, else the one that other packages use, else 13."""
    if _needs_cuda_12():
        return 12
    for packages in _SIGNS_OF_CUDA:
        if len(majors := [major for major, name in packages.items() if version(name)]) == 1:
            return majors[0]
    return 13


def _needs_cuda_12() -> bool:
    found = driver()
    return found is not None and (found.cuda < _CUDA_13 or found.oldest_capability < _TURING)


def _answer(query: Callable[[], _T], default: _T) -> _T:
    """Return `default` after any error: some WSL drivers raise UnicodeError, not NVMLError."""
    try:
        return query()
    except Exception:
        return default
