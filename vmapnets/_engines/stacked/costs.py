"""Estimates time and memory from shapes alone, for one AVX2 core and for a data-centre GPU."""

from typing import NamedTuple

import numpy as np

from vmapnets._engines.contract import Device
from vmapnets._model.architecture import Architecture
from vmapnets._util.arrays import Floats, N

CPU_COMPILE_SECONDS, GPU_COMPILE_SECONDS = 5.0, 10.0
GPU_START_SECONDS = 2.0  # for importing JAX and opening the card
LEAST_CHUNK = 32  # the fewest rows that are validated at a time


class NetworkSize(NamedTuple):
    """The size of one network, or arrays of the sizes of many, which are then priced at once."""

    weights: Floats
    units: Floats  # the number of activations of one row
    depth: int

    @classmethod
    def of_widths(cls, widths: Floats) -> "NetworkSize":
        """Return the size of MLPs whose layer widths lie along the last axis."""
        weights = ((widths[..., :-1] + 1) * widths[..., 1:]).sum(axis=-1)
        return cls(weights, widths.sum(axis=-1), widths.shape[-1])

    @classmethod
    def of(cls, architecture: Architecture) -> "NetworkSize":
        if architecture.is_dense:
            return cls.of_widths(np.array(architecture.widths, float))
        # The gradient keeps about two values for each unit: its output and its slope.
        weights, units = np.array([architecture.size, architecture.widest / 2])
        return cls(weights, units, len(architecture.blocks))


def compile_seconds(device: Device) -> float:
    return GPU_COMPILE_SECONDS if device.is_gpu else CPU_COMPILE_SECONDS


def member_step(device: Device, network: NetworkSize, batch: int | Floats[N]) -> Floats:
    """Return the seconds that one member adds to a step of its stack."""
    size, units, _ = network
    if device.is_gpu:
        return batch * (size * 3e-13 + units * 1e-11) + size * 2e-11
    return batch * (size * 1.3e-10 + units * 3e-9) + size * 1e-9


def latency(device: Device, network: NetworkSize) -> float:
    """Return the seconds that a step takes, however few the members are."""
    return (1.5e-5 if device.is_gpu else 1e-5) * network.depth


def member_bytes(network: NetworkSize, batch: int, row_bytes: int) -> float:
    """Return a member's memory for its parameters, its activations and two batches of rows.

    The weights, best weights, moments and gradient count on the device and on the host. The rows
    count as they are stored, with the columns that the member does not read.
    """
    size, units, _ = network
    return float(4 * (12 * size + 4 * batch * units) + 2 * max(batch, LEAST_CHUNK) * row_bytes)


def cached_bytes(network: NetworkSize, batch: int) -> float:
    """Return the bytes that a step of one member touches."""
    size, units, _ = network
    return float(4 * (5 * size + 3 * batch * units))
