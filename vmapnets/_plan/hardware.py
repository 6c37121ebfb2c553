"""From `device`, `threads` and `memory` to the workers that take jobs."""

import importlib.util
import math
import os
import sys
from dataclasses import dataclass
from typing import Any

from vmapnets._settings import checks

_NO_GPU = (
    "device='gpu', but JAX finds no GPU. For an NVIDIA card, install its back end with "
    "`pip install 'jax[cuda13]'` (this package's extra `cuda`) and check the driver with "
    "nvidia-smi. To use whatever there is, pass device='auto'."
)


@dataclass(eq=False)
class Worker:
    """A CPU thread, or the thread that feeds one JAX device."""

    kind: str  # "thread", "gpu", or "host" for one of JAX's CPU devices
    name: str
    memory: float  # bytes for the members of one job
    device: Any = None
    named: bool = False  # the user listed this very device, so it works even if that is slower


@dataclass(frozen=True)
class Hardware:
    threads: int
    memory: float  # the user's cap for each device
    cpu: bool
    gpus: str  # "no", "if useful" or "required"
    named: tuple[Any, ...]

    @classmethod
    def of(cls, device: Any, threads: int | None, memory: int | None) -> "Hardware":
        items = list(device) if isinstance(device, list | tuple) else [device]
        if not items:
            raise ValueError("device must name at least one device; got an empty list.")
        named = tuple(dict.fromkeys(item for item in items if hasattr(item, "platform")))
        if "cuda" in items:
            raise ValueError(
                "device must be 'auto', 'cpu' or 'gpu'; got 'cuda'. Did you mean 'gpu'?"
            )
        words = {
            checks.choice("device", i, ["auto", "cpu", "gpu"]) for i in items if i not in named
        }
        gpus = "required" if "gpu" in words else "if useful" if "auto" in words else "no"
        cpu = bool(words & {"auto", "cpu"})
        return cls(threads or available_threads(), memory or math.inf, cpu, gpus, named)

    def devices(self, wanted: bool) -> list[Worker]:
        """The JAX devices. Optional GPUs are not even started unless `wanted`."""
        found = []
        if self.gpus == "required" or (self.gpus == "if useful" and wanted):
            if may_have_gpu():
                from vmapnets._engines.stacked.devices import gpus

                found = gpus()
            if self.gpus == "required" and not found:
                raise RuntimeError(_NO_GPU)
        return [self._worker(device) for device in dict.fromkeys([*self.named, *found])]

    def _worker(self, device: Any) -> Worker:
        limit = (device.memory_stats() or {}).get("bytes_limit") or checks.machine_memory()
        kind = "host" if device.platform == "cpu" else "gpu"
        name = f"{device.platform}:{device.id}"
        return Worker(kind, name, min(limit, self.memory), device, device in self.named)


def may_have_gpu() -> bool:
    """JAX's GPU back ends are plug-ins, which can be looked for without importing JAX."""
    return "jax_plugins" in sys.modules or importlib.util.find_spec("jax_plugins") is not None


def available_threads() -> int:
    """The cores that this process may use. Joblib's and Dask's workers set OMP_NUM_THREADS."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    limits = [cores]
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        limits.append(int(asked))
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = map(int, file.read().split())
        limits.append(math.ceil(quota / period))
    except (OSError, ValueError):  # not in a container, or in one without a quota
        pass
    return max(1, min(limits))
