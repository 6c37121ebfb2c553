"""Runs JAX on the CPU without opening a GPU, and without the user's global settings for it."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

from vmapnets._util import forks

_cpus: dict[int, jax.Device] = {}
starting = threading.Lock()  # A back end starts under this lock, since it needs `os.environ` set.


@contextmanager
def plain_settings() -> Iterator[None]:
    """Apply JAX's default settings in this thread, whatever the user has chosen."""
    with (
        jax.enable_x64(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


@contextmanager
def default_variable(name: str, value: str) -> Iterator[None]:
    """Give an environment variable a temporary default, for XLA to read as a client starts."""
    ours = name not in os.environ
    os.environ.setdefault(name, value)
    try:
        yield
    finally:
        if ours:
            del os.environ[name]


def cpu(threads: int = 1) -> jax.Device:
    """Return a private CPU device with this many threads. JAX's default opens every GPU too."""
    forks.require_threads()
    with starting:
        if threads not in _cpus:
            with default_variable("PJRT_NPROC", str(threads)):
                _cpus[threads] = _new_cpu()
            forks.note_own_client()
        return _cpus[threads]


def _new_cpu() -> jax.Device:
    try:
        from jaxlib.xla_client import make_cpu_client  # This is not part of JAX's public API.

        client: Any = make_cpu_client(num_devices=1)
    except (ImportError, TypeError):
        with default_variable("XLA_PYTHON_CLIENT_PREALLOCATE", "false"):
            return jax.local_devices(backend="cpu")[0]
    return client.devices()[0]
