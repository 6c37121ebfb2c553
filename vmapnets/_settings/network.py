"""A user's own model, and what stands for it in a file."""

import uuid
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from vmapnets._arrays import Pytree
from vmapnets._settings import libraries
from vmapnets._settings.digests import digest
from vmapnets._settings.functions import Function, SavedFunction, function_name

_in_use: "weakref.WeakValueDictionary[str, Network]" = weakref.WeakValueDictionary()


@dataclass(frozen=True, repr=False)
class Network:
    """Your own model, as two pure JAX functions. Give it to an MLP as `network=`.

    Attributes:
        init: `(key, inputs, outputs) -> params`, a pytree of float arrays, for so many inputs and
            outputs. The key is `jax.random.key(seed)`.
        apply: `(params, x, key) -> outputs` for one row, from the shape `(inputs,)` to
            `(outputs,)`. The key is new for each row and epoch, and None outside training.
        name: What tables and files call it; by default the name of `apply`.
    """

    init: Callable[[Any, int, int], Pytree]
    apply: Callable[[Pytree, Any, Any], Any]
    name: str | None = None
    # A notebook may make a new Network of the same functions, after changing what they read.
    _digest: str = field(init=False)
    _token: str = field(init=False, compare=False)

    def __post_init__(self) -> None:
        _require_function("init", "(key, inputs, outputs) -> params", self.init)
        _require_function("apply", "(params, x, key) -> outputs", self.apply)
        if not isinstance(self.name, str | None):
            raise TypeError(f"name must be text or None; got {self.name!r}.")
        name, code = self.name or function_name(self.apply), digest(self.init, self.apply)
        vars(self).update(name=name, _digest=code, _token=uuid.uuid4().hex)
        _in_use[self._token] = self

    @classmethod
    def equinox(cls, make: Callable[[int, int, Any], Any], name: str | None = None) -> "Network":
        """From a function `(inputs, outputs, key) -> module`, whose module takes one row.

        It is called with `key=` if it has that argument, and is in inference mode outside
        training. `net.params` is the module.
        """
        _require_function("make", "(inputs, outputs, key) -> module", make)
        return cls(libraries.EquinoxInit(make), libraries.equinox, name or function_name(make))

    @classmethod
    def flax(cls, make: Callable[[int, int, Any], Any], name: str | None = None) -> "Network":
        """From a function `(inputs, outputs, rngs) -> nnx_module`, whose module takes one row.

        It is called with `rngs=` if it has that argument, and is in `eval()` mode outside
        training. `nnx.merge(*net.params)` is the module.
        """
        _require_function("make", "(inputs, outputs, rngs) -> module", make)
        return cls(libraries.FlaxInit(make), libraries.flax, name or function_name(make))

    def __repr__(self) -> str:
        return f"Network({self.name!r})"

    def __reduce__(self) -> tuple[Function, tuple[object, ...]]:
        return _unpickled, (self.init, self.apply, self.name, self._digest, self._token)


def _unpickled(init: Function, apply: Function, name: str, code: str, token: str) -> Network:
    """A worker gets a notebook's functions anew with each task, and must not compile for each."""
    if (network := _in_use.get(token)) is None:
        network = _in_use[token] = object.__new__(Network)
        vars(network).update(init=init, apply=apply, name=name, _digest=code, _token=token)
    return network


class Arrays(NamedTuple):
    """A network's weights, for some number of inputs and outputs."""

    paths: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]


class SavedLayout(NamedTuple):
    arrays: Arrays
    probe: tuple[float, ...]  # its outputs for fixed weights and rows, by which it is recognised


@dataclass(frozen=True, repr=False)
class SavedNetwork(SavedFunction):
    """With a layout for each number of inputs and outputs that the file's MLPs have."""

    layouts: Mapping[tuple[int, ...], SavedLayout] = field(default_factory=dict, hash=False)

    def is_namesake(self, other: object) -> bool:
        """One that is seen to compute something else is none."""
        if not isinstance(other, SavedNetwork) or self.name != other.name:
            return False
        pairs = ((own, other.layouts.get(widths, own)) for widths, own in self.layouts.items())
        return all(
            a.arrays == b.arrays and np.allclose(a.probe, b.probe, atol=1e-4) for a, b in pairs
        )

    def __repr__(self) -> str:
        return f"SavedNetwork({self.name!r})"


def as_saved(network: Network | SavedNetwork) -> SavedNetwork:
    """A Network's has no layouts yet."""
    if isinstance(network, SavedNetwork):
        return network
    return SavedNetwork(str(network.name), network._digest)


def checked_network(name: str, value: object) -> Network | SavedNetwork:
    if not isinstance(value, Network | SavedNetwork):
        raise TypeError(
            f"{name} must be None, vn.Network(init, apply), vn.Network.equinox(make) or "
            f"vn.Network.flax(make); got a {type(value).__name__}."
        )
    return value


def _require_function(name: str, form: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function {form}; got a {type(value).__name__}.")
