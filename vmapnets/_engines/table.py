"""Lists the engines. A member goes to the first that takes it, unless a later one is cheaper."""

import math
from typing import Literal

from vmapnets._engines.contract import Engine, Request
from vmapnets._engines.cuda.engine import CudaEngine
from vmapnets._engines.fused.engine import FusedEngine
from vmapnets._engines.stacked.engine import StackedEngine

EngineName = Literal["auto", "fused", "cuda", "stacked"]  # spelled out for code completion
ENGINES: dict[str, Engine] = {
    "fused": FusedEngine(),
    "cuda": CudaEngine(),
    "stacked": StackedEngine(),
}
GENERAL = "stacked"  # the engine that takes any JAX device, with nothing more to install or test


def runs_on_the_cpu(name: str) -> bool:
    return name == "auto" or bool(ENGINES[name].devices(Request("cpu", math.inf)).devices)


def runs_here(name: str) -> bool:
    request = Request("gpu", math.inf, by_name=True)
    return runs_on_the_cpu(name) or bool(ENGINES[name].devices(request).devices)
