"""Compiles each program once, on whichever thread asks first, and says so meanwhile."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax

from vmapnets._engines.contract import OutOfMemory, Signals
from vmapnets._engines.fused.host import LANES

_MOST_PROGRAMS = 256
_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_prefer_vector_width": 32 * max(8, LANES)},  # XLA stops at 256 bits by itself
    # A whole loop is launched as one CUDA graph.
    "gpu": {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,WHILE"},
}

_programs: OrderedDict[Any, list[Any]] = OrderedDict()
_lock = threading.Lock()


@contextmanager
def running_on(device: Any) -> Iterator[None]:
    """Our own settings, for this thread only, whatever the user has chosen for theirs."""
    with (
        jax.default_device(device),
        jax.enable_x64(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise OutOfMemory(str(error)) from None


def run(
    function: Callable[..., Any],
    static: tuple[Any, ...],
    args: tuple[Any, ...],
    device: Any,
    signals: Signals,
) -> Any:
    """`function(*static, *args)`, compiled for `device`."""
    leaves, tree = jax.tree.flatten(args)
    key = function, static, device, tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    with _lock:
        entry = _programs.setdefault(key, [threading.Lock(), None])
        _programs.move_to_end(key)
        if len(_programs) > _MOST_PROGRAMS:
            _programs.popitem(last=False)
    with entry[0]:
        if entry[1] is None:
            shape = "-".join(map(str, static[0].architecture.widths))
            with signals.compiling(f"compiling for the shape {shape}"):
                entry[1] = _compile(jax.jit(partial(function, *static)).lower(*args), device)
    return entry[1](*args)


def _compile(lowered: Any, device: Any) -> Any:
    try:
        return lowered.compile(_OPTIONS.get(device.platform))
    except jax.errors.JaxRuntimeError as error:
        if "option" not in str(error):
            raise
        return lowered.compile()  # XLA's options come and go, and ours only save time
