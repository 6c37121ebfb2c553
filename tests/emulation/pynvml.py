"""Stands in for NVIDIA's management library, with a driver that has the emulated cards.

It does not import the stand-in for CuPy, so that it also serves as a machine without CuPy.
"""

import os
from types import SimpleNamespace

machine = SimpleNamespace(
    cards=int(os.environ.get("EMULATED_CARDS", 1)), driver=13000, capability=(7, 5)
)


class NVMLError(Exception):
    pass


class NVMLError_LibraryNotFound(NVMLError):
    pass


class NVMLError_DriverNotLoaded(NVMLError):
    pass


def nvmlInit():
    if not machine.driver:
        raise NVMLError_LibraryNotFound("NVML Shared Library Not Found")


def nvmlShutdown():
    pass


def nvmlSystemGetDriverVersion():
    return "emulated"


def nvmlSystemGetCudaDriverVersion():
    return machine.driver


def nvmlDeviceGetCount():
    return machine.cards


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetName(handle):
    return "an emulated card"


def nvmlDeviceGetCudaComputeCapability(handle):
    return machine.capability
