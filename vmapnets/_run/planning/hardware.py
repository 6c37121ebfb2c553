"""Interprets the arguments `device`, `threads` and `memory`, and defines the workers."""

import math
import os
from dataclasses import dataclass
from functools import cache

from vmapnets._engines.contract import CPU, Device
from vmapnets._settings.options import RunOptions
from vmapnets._util import checks


@dataclass(eq=False)
class Worker:
    """A CPU thread, or the thread that feeds one device."""

    device: Device  # its `memory` is what this worker may use
    named: bool = False  # whether the user named this device, which then works even if it is slow
    most_bytes: float = math.inf  # for a job of several members; lowered when memory runs out

    @property
    def memory(self) -> float:
        """The bytes that this worker's next job may take."""
        return min(self.device.memory, self.most_bytes)

    @property
    def is_thread(self) -> bool:
        return self.device == CPU


@dataclass(frozen=True)
class Hardware:
    """The devices, threads and memory that the user allows a run."""

    threads: int
    memory: float  # the user's cap for each device
    cpu: bool
    gpus: str  # "no", "if useful", "required", or "elsewhere" if an executor's workers have them
    named: tuple[Device, ...]
    has_executor: bool = False

    @classmethod
    def of(cls, run: RunOptions) -> "Hardware":
        device = run.device
        items: list[object] = list(device) if isinstance(device, list | tuple) else [device]
        if not items:
            raise ValueError("device must name at least one device; got an empty list.")
        items = [Device.of_jax(item) if hasattr(item, "platform") else item for item in items]
        named = tuple(dict.fromkeys(item for item in items if isinstance(item, Device)))
        for item in items:
            if isinstance(item, str) and item.startswith(("cuda", "gpu:")):
                raise ValueError(
                    f"device must be 'auto', 'cpu' or 'gpu'; got {item!r}. Did you mean 'gpu'? To "
                    "use only some cards, set CUDA_VISIBLE_DEVICES."
                )
        choices = ["auto", "cpu", "gpu"]
        words = {checks.choice("device", item, choices) for item in items if item not in named}
        gpus = "required" if "gpu" in words else "if useful" if "auto" in words else "no"
        cpu = bool(words & {"auto", "cpu"})
        return cls(run.threads or available_threads(), run.memory or math.inf, cpu, gpus, named)


def available_threads() -> int:
    """Count the cores that this process may use. Joblib and Dask limit them by OMP_NUM_THREADS."""
    cores = _cores(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None)
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(cores, int(asked))) if asked.isdigit() else cores


@cache
def _cores(affinity: int | None) -> int:
    """Count the cores within a container's quota. That is slow, so it is cached by `affinity`."""
    import joblib

    return joblib.cpu_count()
