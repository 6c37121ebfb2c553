"""Describes a CPU or GPU that members train on, independently of any engine."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vmapnets._util.memory import machine_memory

if TYPE_CHECKING:
    import jax


@dataclass(frozen=True)
class Device:
    """Devices of one kind and index are equal, so engines that find the same card share it."""

    kind: str  # "cpu" or "gpu"
    index: int | None = None  # None for the CPU's threads
    memory: float = field(default=math.inf, compare=False)  # bytes that members may use
    threads: int = field(default=1, compare=False)  # how many threads work on it at once
    handle: "jax.Device | None" = field(default=None, compare=False)  # JAX's device, if it is known

    @classmethod
    def of_jax(cls, handle: "jax.Device") -> "Device":
        memory = (handle.memory_stats() or {}).get("bytes_limit") or machine_memory()
        return cls(handle.platform, handle.id, memory, handle=handle)

    @property
    def name(self) -> str:
        return self.kind if self.index is None else f"{self.kind}:{self.index}"

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"


CPU = Device("cpu")
ANY_GPU = Device("gpu", 0)  # stands for a GPU in questions that come before one is found
