"""Refuses JAX in a forked child, which would hang or die because JAX's threads are gone."""

import os
import sys

_has_own_client = _is_orphaned = False


def note_own_client() -> None:
    """Record that this package has started a private JAX client, which JAX does not list."""
    global _has_own_client
    _has_own_client = True


class Forked(RuntimeError):
    """JAX cannot run in this process."""


def require_threads() -> None:
    if _is_orphaned:
        raise Forked(
            "this process was forked after JAX had run. Start workers with 'spawn', as in "
            "ProcessPoolExecutor(mp_context=multiprocessing.get_context('spawn'))."
        )


def _after_fork() -> None:
    """Note whether JAX had started. Its public interface cannot tell without starting it."""
    global _is_orphaned
    back_ends = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)
    _is_orphaned = _has_own_client or bool(back_ends)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
