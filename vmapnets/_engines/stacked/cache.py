"""Keeps this process's compiled programs. The planner can look at them without importing JAX."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple

from vmapnets._engines.contract import Device
from vmapnets._engines.stacked.stacks import ProgramSpec

if TYPE_CHECKING:
    from jax.stages import Compiled

_MOST_PROGRAMS = 256


class Key(NamedTuple):
    spec: ProgramSpec
    tile: int
    device: Device
    rest: Hashable  # the program's name, and whatever else is compiled into it


_programs: OrderedDict[Key, Future["Compiled"]] = OrderedDict()
_lock = threading.Lock()


def entry(key: Key) -> tuple[Future["Compiled"], bool]:
    """Return the future program, and whether the caller must compile it."""
    with _lock:
        program = _programs.pop(key, None)
        is_new = program is None or (program.done() and program.exception() is not None)
        if program is None or is_new:
            program = Future()
        _programs[key] = program
        if len(_programs) > _MOST_PROGRAMS:
            _programs.popitem(last=False)
        return program, is_new


def tiles(spec: ProgramSpec, device: Device) -> set[int]:
    """Return the tile sizes for which this spec has programs, compiled or under way."""
    with _lock:
        return {key.tile for key in _programs if key.device == device and key.spec == spec}


def has_gpu_programs() -> bool:
    with _lock:
        return any(key.device.is_gpu for key in _programs)


def clear() -> None:
    with _lock:
        _programs.clear()
