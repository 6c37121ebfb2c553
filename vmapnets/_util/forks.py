"""JAX's threads do not survive a fork, and a child that waits for them hangs or dies."""

import os
import sys

_has_own_client = _is_orphaned = False


def note_own_client() -> None:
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
    """JAX has no public way to ask whether it has started, short of starting it."""
    global _is_orphaned
    back_ends = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)
    _is_orphaned = _has_own_client or bool(back_ends)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
