"""Where members train, in a form that belongs to no engine."""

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
    memory: float = field(default=math.inf, compare=False)  # bytes that members may take
    threads: int = field(default=1, compare=False)  # that work on it side by side
    handle: "jax.Device | None" = field(default=None, compare=False)  # where there is one at hand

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
ANY_GPU = Device("gpu", 0)  # to ask about a GPU before any is found
