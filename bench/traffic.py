"""What passes between the host and a device of the stacked engine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import jax
import numpy as np

from vmapnets._engines.contract import Device
from vmapnets._engines.stacked import devices
from vmapnets._engines.stacked.compiled import Programs


def stand_in_gpu() -> Device:
    """A CPU device of JAX that is planned for and driven as a card would be."""
    return Device("gpu", 0, memory=1e10, handle=jax.devices("cpu")[-1])


@dataclass
class Traffic:
    waits: int = 0
    sent: int = 0  # bytes
    fetched: int = 0
    results: list[Any] = field(default_factory=list)  # of each execution


@contextmanager
def watched() -> Iterator[Traffic]:
    traffic, send, fetch, get = Traffic(), devices.send, devices.fetch, Programs.get

    def counted_send(arrays: Any, handle: Any) -> Any:
        traffic.sent += _bytes(arrays, np.ndarray)
        return send(arrays, handle)

    def counted_fetch(arrays: Any) -> Any:
        traffic.waits += 1
        traffic.fetched += _bytes(arrays, jax.Array)
        return fetch(arrays)

    def counted_get(*which: Any) -> Callable[..., Any]:
        def execute(*arguments: Any) -> Any:
            traffic.sent += _bytes(arguments, np.ndarray)
            result = get(*which)(*arguments)
            traffic.results.append(result)
            return result

        return execute

    with (
        patch.object(devices, "send", counted_send),
        patch.object(devices, "fetch", counted_fetch),
        patch.object(Programs, "get", counted_get),
    ):
        yield traffic


def replayed(call: Callable[[], Any], traffic: Traffic) -> Any:
    """The same call again, with a device that has each result at once: only the host works."""
    results, get = iter(traffic.results), Programs.get

    def replaying_get(*which: Any) -> Callable[..., Any]:
        get(*which)
        return lambda *arguments: next(results)

    with patch.object(Programs, "get", replaying_get):
        return call()


def _bytes(tree: Any, kind: type) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree) if isinstance(leaf, kind))
