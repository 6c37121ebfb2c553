"""Defines `Network`, a custom model, and wraps modules of Equinox and Flax as its two functions.

Each of those libraries is imported on first use.
"""

import inspect
import threading
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import numpy as np

from vmapnets._settings.functions import Function, function_name
from vmapnets._util import checks
from vmapnets._util.arrays import Pytree

_in_use: weakref.WeakValueDictionary[str, "Edition"] = weakref.WeakValueDictionary()
_lock = threading.RLock()


class KeepsState(Exception):
    """A model keeps state between calls, which is not supported. The argument says how it does."""


@dataclass(eq=False)
class Edition:
    """A version of a Network's functions, which is current while they compute what was traced.

    A notebook may change a helper or a value that the functions read. Trained members then keep
    using the traces, and the next Network of the same functions gets a new Edition.
    """

    init: Function
    apply: Function
    name: str
    token: str  # the key by which an unpickled Network finds this Edition
    traced: dict[tuple[int, int], Any] = field(default_factory=dict)  # by inputs and outputs

    def is_current(self) -> bool:
        return all(trace.is_current() for trace in list(self.traced.values())[:1])


def _edition_of(init: Function, apply: Function, name: str, token: str) -> Edition:
    """Find or make the functions' Edition, so that equal Networks share their compiles."""
    with _lock:
        # A worker gets new copies of a notebook's functions with each task, but the same token.
        if (known := _in_use.get(token)) is not None:
            return known
        for other in list(_in_use.values()):
            is_twin = _is_same(init, other.init) and _is_same(apply, other.apply)
            if is_twin and name == other.name and other.is_current():
                return other
        return _in_use.setdefault(token, Edition(init, apply, name, token))


def _is_same(function: Function, other: Function) -> bool:
    """Compare by value only the wrappers that each use makes anew. A custom `==` is unsafe."""
    is_wrapper = isinstance(function, MethodType | EquinoxInit | FlaxInit)
    return function == other if is_wrapper else function is other


@dataclass(frozen=True, repr=False)
class Network:
    """A custom model, given as two pure JAX functions. Pass it as an MLP's `network`.

    Attributes:
        init: A function `(key, inputs, outputs) -> params`, which makes a pytree of float arrays
            for that many inputs and outputs. The key is `jax.random.key(seed)`.
        apply: A function `(params, x, key) -> outputs` of one row, from the shape `(inputs,)` to
            `(outputs,)`. The key is new for each row and epoch, and is None outside training.
        name: What tables and files call the model. By default it is the name of `apply`.

    >>> def init(key, inputs, outputs):
    ...     return np.zeros((inputs, outputs), np.float32)
    >>> vn.MLP(network=vn.Network(init, lambda w, x, key: x @ w, name="linear"))
    MLP(network=Network('linear'))
    """

    init: Callable[[Any, int, int], Pytree] = field(compare=False)
    apply: Callable[[Pytree, Any, Any], Any] = field(compare=False)
    name: str | None = None
    _edition: Edition = field(init=False)

    def __post_init__(self) -> None:
        checks.function("init", "(key, inputs, outputs) -> params", self.init)
        checks.function("apply", "(params, x, key) -> outputs", self.apply)
        if not isinstance(self.name, str | None):
            raise TypeError(f"name must be text or None; got {self.name!r}.")
        name = self.name or function_name(self.apply)
        edition = _edition_of(self.init, self.apply, name, uuid.uuid4().hex)
        vars(self).update(name=name, _edition=edition)

    @classmethod
    def equinox(cls, make: Callable[[int, int, Any], Any], name: str | None = None) -> "Network":
        """Make a Network from an Equinox module that takes one row.

        `make` is a function `(inputs, outputs, key) -> module`, and `name` defaults to its name.
        The module is called with `key=` and a flag such as `inference=` if it takes them, and is in
        inference mode outside training. After training, `net.params` is the module.
        """
        checks.function("make", "(inputs, outputs, key) -> module", make)
        return cls(EquinoxInit(make), equinox, name or function_name(make))

    @classmethod
    def flax(cls, make: Callable[[int, int, Any], Any], name: str | None = None) -> "Network":
        """Make a Network from a Flax NNX module that takes one row.

        `make` is a function `(inputs, outputs, rngs) -> module`, and `name` defaults to its name.
        The module is called with `rngs=` and a flag such as `train=` if it takes them, and is in
        `eval()` mode outside training. After training, `nnx.merge(*net.params)` is the module.
        """
        checks.function("make", "(inputs, outputs, rngs) -> module", make)
        return cls(FlaxInit(make), flax, name or function_name(make))

    def __repr__(self) -> str:
        return f"Network({self.name!r})"

    def __getstate__(self) -> tuple[Any, ...]:
        """Pickle a module's wrappers as the name of their library, since they are not public."""
        for library, (init, apply) in WRAPPERS.items():
            if isinstance(self.init, init) and self.apply is apply:
                return self.init.make, library, self.name, self._edition.token
        return self.init, self.apply, self.name, self._edition.token

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        init, apply, name, token = state
        if isinstance(apply, str):
            wrap, apply = WRAPPERS[apply]
            init = wrap(init)
        edition = _edition_of(init, apply, name, token)
        vars(self).update(init=edition.init, apply=edition.apply, name=name, _edition=edition)


@dataclass(frozen=True)
class EquinoxInit:
    make: Function

    def __call__(self, key: Any, inputs: int, outputs: int) -> Pytree:
        import equinox as eqx
        import jax

        def is_state(node: object) -> bool:
            return isinstance(node, eqx.nn.StateIndex)

        module = _made(self.make, inputs, outputs, "key", key)
        if any(map(is_state, jax.tree.leaves(module, is_leaf=is_state))):
            raise KeepsState("it has a layer with an eqx.nn.StateIndex, as BatchNorm does")
        return module


def equinox(module: Pytree, x: Any, key: Any) -> Any:
    import equinox as eqx

    module = eqx.nn.inference_mode(module) if key is None else module
    return _called(module, x, "key", key)


@dataclass(frozen=True)
class FlaxInit:
    make: Function

    def __call__(self, key: Any, inputs: int, outputs: int) -> Pytree:
        """Split a new module. Its random streams become constants, which `flax` seeds later."""
        import jax
        from flax import nnx

        module = _made(self.make, inputs, outputs, "rngs", nnx.Rngs(key))
        if not isinstance(module, nnx.Module):
            raise TypeError(f"Flax models must be of nnx.Module; got {type(module).__name__}")
        parts: Any = nnx.split(module, nnx.Param, nnx.RngKey, nnx.RngCount, ...)
        graph, params, keys, counts, rest = parts
        if paths := ["/".join(map(str, path)) for path, _ in nnx.to_flat_state(rest)]:
            raise KeepsState(f"its {paths[0]} is no nnx.Param (keep a fixed array outside it)")
        keys = jax.tree.map(lambda leaf: np.zeros((*leaf.shape, 2), np.uint32), keys)
        counts = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.uint32), counts)
        return graph, params, keys, counts


def flax(parts: Pytree, x: Any, key: Any) -> Any:
    import jax
    from flax import nnx

    graph, params, keys, counts = parts
    rngs = None if key is None else nnx.Rngs(key)
    if rngs is not None:
        keys = jax.tree.map(lambda leaf: jax.random.split(rngs(), leaf.shape[:-1]), keys)
    # Mapping makes new Variables, so that calling the module changes nothing of `parts`.
    module = nnx.merge(graph, *jax.tree.map(jax.numpy.asarray, (params, keys, counts)))
    if key is None:
        module.eval()
    return _called(module, x, "rngs", rngs)


WRAPPERS: dict[str, Any] = {"equinox": (EquinoxInit, equinox), "flax": (FlaxInit, flax)}


def _made(make: Function, inputs: int, outputs: int, name: str, randomness: Any) -> Any:
    """Call `make`, with the randomness by keyword if it demands that, as built-in layers do."""
    function = make.__init__ if inspect.isclass(make) else make
    argument = inspect.signature(function).parameters.get(name)
    if argument and argument.kind is argument.KEYWORD_ONLY:
        return make(inputs, outputs, **{name: randomness})
    return make(inputs, outputs, randomness)


def _called(module: Any, x: Any, name: str, randomness: Any) -> Any:
    """Pass the module each flag that it takes, since a default would ignore whether it trains."""
    is_training = randomness is not None
    offered = {name: randomness} | dict.fromkeys(("train", "training", "is_training"), is_training)
    offered |= dict.fromkeys(("deterministic", "inference"), not is_training)
    taken = inspect.signature(type(module).__call__).parameters  # The class sees through a jit.
    return module(x, **{flag: value for flag, value in offered.items() if flag in taken})
