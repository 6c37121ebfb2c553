"""JAX's devices, started without claiming more than is used."""

import os
import threading
from functools import cache
from typing import Any

import jax

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_lock = threading.Lock()


def gpus() -> list[Any]:
    """Start JAX's back ends, so that they take GPU memory as needed rather than 75% at once."""
    with _lock:
        ours = _PREALLOCATE not in os.environ
        os.environ.setdefault(_PREALLOCATE, "false")
        try:
            return jax.local_devices(backend="gpu")
        except RuntimeError:
            return []
        finally:
            if ours:
                del os.environ[_PREALLOCATE]


def cpu() -> Any:
    with _lock:
        return _cpu()


@cache
def _cpu() -> Any:
    """A client of our own, because `jax.devices("cpu")` opens every GPU as well.

    It runs a program on the thread that calls it, which is how `threads` is obeyed.
    """
    from jaxlib import xla_client

    return xla_client.make_cpu_client(asynchronous=False).devices()[0]
