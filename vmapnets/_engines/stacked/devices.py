"""JAX's devices, started without claiming more than is used, and all traffic with them."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jaxlib import xla_client

from vmapnets._engines.device import CPU, Device
from vmapnets._engines.trainer import OutOfMemory

_cpus: dict[int, Any] = {}
_lock = threading.Lock()


@contextmanager
def _unless_set(name: str, value: str) -> Iterator[None]:
    """XLA reads these variables once, as a client starts, so they need not outlast it."""
    ours = name not in os.environ
    os.environ.setdefault(name, value)
    try:
        yield
    finally:
        if ours:
            del os.environ[name]


def gpus() -> list[Any]:
    """Start JAX's back ends, so that they take GPU memory as needed rather than 75% at once."""
    with _lock, _unless_set("XLA_PYTHON_CLIENT_PREALLOCATE", "false"):
        try:
            return jax.local_devices(backend="gpu")
        except RuntimeError:
            return []


def handle(device: Device) -> Any:
    """The JAX device. Another engine may have found the card, and knows only its index."""
    if device == CPU:
        return _cpu(device.threads)
    return device.handle or next(gpu for gpu in gpus() if gpu.id == device.index)


@contextmanager
def reporting_memory() -> Iterator[None]:
    """Queued work fails late, so any transfer may be the one to hear of it."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise OutOfMemory(str(error)) from None


def send(arrays: Any, handle: Any) -> Any:
    with reporting_memory():
        return jax.device_put(arrays, handle)


def fetch(arrays: Any) -> Any:
    """Wait for a tree of arrays, once, and return them as NumPy's."""
    with reporting_memory():
        return jax.device_get(arrays)


def _cpu(threads: int) -> Any:
    """A CPU device of our own with this many threads. JAX's own would open every GPU as well."""
    with _lock:
        if threads not in _cpus:
            with _unless_set("PJRT_NPROC", str(threads)):
                client: Any = xla_client.make_cpu_client(num_devices=1)
            _cpus[threads] = client.devices()[0]
        return _cpus[threads]
