"""Finds JAX's devices without claiming their memory, and makes every transfer to and from them."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import jax

from vmapnets._engines import installation
from vmapnets._engines.contract import CPU, Device, OutOfMemory
from vmapnets._util import jax_runtime
from vmapnets._util.arrays import Pytree

_causes: list[str] = []  # why back ends did not start


class _Listener(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info:
            _causes.append(str(record.exc_info[1]))


def gpus() -> list[jax.Device]:
    """Return JAX's GPUs. A back end started here takes memory as needed, not 75% at once."""
    log, listener = logging.getLogger("jax"), _Listener()
    with (
        jax_runtime.starting,
        jax_runtime.default_variable("XLA_PYTHON_CLIENT_PREALLOCATE", "false"),
    ):
        log.addHandler(listener)  # JAX only logs why a plug-in did not start, and only once.
        try:
            return jax.local_devices(backend="gpu")
        except (RuntimeError, AssertionError):  # JAX asserts if JAX_PLATFORMS leaves it nothing.
            return []
        finally:
            log.removeHandler(listener)


def why_no_gpu() -> str:
    """Return the cause and the remedy, after `gpus` has found none."""
    causes = list(_causes)
    try:
        jax.local_devices(backend="cuda")
    except (RuntimeError, AssertionError) as error:
        causes.append(str(error))
    if platforms := os.environ.get("JAX_PLATFORMS"):
        causes.insert(0, f"JAX_PLATFORMS is {platforms!r}")
    said = "; ".join(cause.strip().rstrip(".") for cause in causes if cause)
    symptom = f"JAX has a GPU back end, and finds no GPU with it ({said})"
    if installation.has_card() or installation.conflict("jax"):
        return installation.diagnosis("jax", symptom)
    return f"{symptom}. Run `nvidia-smi` to check the driver"


def handle(device: Device) -> jax.Device:
    """Return JAX's device. Another engine may have found the card, and know only its index."""
    jax_runtime.require_threads()
    if device == CPU:
        return jax_runtime.cpu(device.threads)
    found = device.handle or next((gpu for gpu in gpus() if gpu.id == device.index), None)
    if found is None:
        raise RuntimeError(f"JAX does not find {device.name}")
    return found


@contextmanager
def reporting_memory() -> Iterator[None]:
    """Translate XLA's error to OutOfMemory. Queued work fails late, so any transfer may raise."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise OutOfMemory(str(error)) from None


def send(arrays: Pytree, handle: jax.Device) -> Pytree:
    with reporting_memory():
        return jax.device_put(arrays, handle)


def fetch(arrays: Pytree) -> Pytree:
    """Wait once for a whole pytree of arrays, and return them as NumPy arrays."""
    with reporting_memory():
        # Copying a result whose computation ran out of memory would abort the process.
        return jax.device_get(jax.block_until_ready(arrays))
