"""Estimates of time and memory, from shapes alone.

The rates are rough, for one AVX2 core and a data-centre GPU. They need only rank the choices: the
queue corrects them as it goes. On the CPU nothing here depends on the clock or on what is already
compiled, so that the same call makes the same plan.
"""

import numpy as np

from vmapnets._engines.fused.host import LANES

COMPILE_SECONDS = {"host": 5.0, "gpu": 10.0}
GPU_START_SECONDS = 2.0  # importing JAX and opening the card
ROUND_SECONDS = 0.2
JOB_SECONDS = 0.002  # of Python around each job, which threads can only take in turn


def shortest_job(total: float, threads: int) -> float:
    """Seconds. Shorter jobs keep threads waiting for Python, longer ones leave them idle."""
    ample = JOB_SECONDS * max(20, 4 * threads)
    return min(ample, max(total / threads, (total * JOB_SECONDS) ** 0.5, 2 * JOB_SECONDS))


def shape_terms(widths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weights and units, from widths along the last axis."""
    widths = np.asarray(widths, np.float64)
    return ((widths[..., :-1] + 1) * widths[..., 1:]).sum(axis=-1), widths.sum(axis=-1)


def fused_step(
    size: np.ndarray, units: np.ndarray, batch: np.ndarray, lanewise: np.ndarray
) -> np.ndarray:
    rows = np.where(lanewise, batch, np.ceil(batch / LANES) * LANES)
    overhead = np.where(lanewise, 2e-7 / LANES + 2e-10 * rows, 4e-7 + 1e-8 * rows)
    return overhead + rows * (size * 8e-11 + units * 3e-10) + size * 6e-10


def stacked_step(kind: str, size: np.ndarray, units: np.ndarray, batch: np.ndarray) -> np.ndarray:
    """What one member adds to a step of its stack."""
    if kind == "gpu":
        return batch * (size * 3e-13 + units * 1e-11) + size * 2e-11
    return batch * (size * 1.3e-10 + units * 3e-9) + size * 1e-9


def stacked_latency(kind: str, depth: int) -> float:
    """What a step costs however few the members are."""
    return (1.5e-5 if kind == "gpu" else 1e-5) * (depth + 1)


def stacked_bytes(size: np.ndarray, units: np.ndarray, batch: np.ndarray) -> np.ndarray:
    """Weights, best weights, moments and gradient, twice for a call's input and output; values."""
    return 4 * (12 * size + 4 * batch * units)


def fused_bytes(size: np.ndarray) -> np.ndarray:
    return 4 * 6 * size
