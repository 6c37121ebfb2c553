"""Starts JAX on the CPU: never after a fork, and without the user's settings or a GPU."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import jax

_cpus: dict[int, "jax.Device"] = {}
_is_orphaned = False  # Whether this process was forked from one in which JAX had started.
starting = threading.Lock()  # A back end starts under this lock, since it needs `os.environ` set.


class Forked(RuntimeError):
    """JAX cannot run in this process."""


@contextmanager
def plain_settings() -> Iterator[None]:
    """Apply JAX's default settings in this thread, whatever the user has chosen."""
    import jax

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


def cpu(threads: int = 1) -> "jax.Device":
    """Return a private CPU device with this many threads. JAX's default opens every GPU too."""
    require_threads()
    with starting:
        if threads not in _cpus:
            with default_variable("PJRT_NPROC", str(threads)):
                _cpus[threads] = _new_cpu()
        return _cpus[threads]


def _new_cpu() -> "jax.Device":
    import jax

    try:
        from jaxlib.xla_client import make_cpu_client  # This is not part of JAX's public API.

        client: Any = make_cpu_client(num_devices=1)
    except (ImportError, TypeError):
        with default_variable("XLA_PYTHON_CLIENT_PREALLOCATE", "false"):
            return jax.local_devices(backend="cpu")[0]
    return client.devices()[0]


def require_threads() -> None:
    """Refuse JAX in a forked child, which would hang or die because JAX's threads are gone."""
    if _is_orphaned:
        raise Forked(
            "this process was forked after JAX had run. Start workers with 'spawn', as in "
            "ProcessPoolExecutor(mp_context=multiprocessing.get_context('spawn'))."
        )


def _after_fork() -> None:
    """Note whether JAX had started. Its public interface cannot tell without starting it."""
    global _is_orphaned
    back_ends = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)
    _is_orphaned = bool(_cpus or back_ends)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
