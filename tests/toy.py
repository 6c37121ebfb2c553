"""The package's NumPy engine, on any device and at any estimated speed."""

from dataclasses import dataclass

from vmapnets._check.numpy_engine import STEP_SECONDS, NumpyEngine
from vmapnets._engines.contract import CPU, Device


@dataclass(frozen=True)
class ToyEngine(NumpyEngine):
    device: Device = CPU
    step_seconds: float = STEP_SECONDS
    name = engine = "toy"
