"""A user's own model, and what stands for it in a file."""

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
from vmapnets._util.arrays import Pytree


@dataclass(eq=False)
class Edition:
    """A pair of functions, for as long as they compute what they did when first traced.

    A notebook may change a helper or a value that they read. Trained members go on with the
    traces, and the next Network of the same functions gets a new Edition.
    """

    init: Function
    apply: Function
    name: str
    token: str  # by which a pickle finds it
    traced: dict[tuple[int, int], Any] = field(default_factory=dict)  # an OwnNetwork by its widths

    def is_current(self) -> bool:
        return all(own.is_current() for own in list(self.traced.values())[:1])


_in_use: weakref.WeakValueDictionary[str, Edition] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def _edition_of(init: Function, apply: Function, name: str, token: str) -> Edition:
    """A worker gets a notebook's functions anew with each task, and must not compile for each."""
    with _lock:
        if (known := _in_use.get(token)) is not None:
            return known
        for other in list(_in_use.values()):
            is_twin = _is_same(init, other.init) and _is_same(apply, other.apply)
            if is_twin and name == other.name and other.is_current():
                return other
        return _in_use.setdefault(token, Edition(init, apply, name, token))


def _is_same(function: Function, other: Function) -> bool:
    """These wrappers are made anew at each use. A user's own `==` may mean anything."""
    is_wrapper = isinstance(function, MethodType | EquinoxInit | FlaxInit)
    return function == other if is_wrapper else function is other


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

    init: Callable[[Any, int, int], Pytree] = field(compare=False)
    apply: Callable[[Pytree, Any, Any], Any] = field(compare=False)
    name: str | None = None
    _edition: Edition = field(init=False)

    def __post_init__(self) -> None:
        _require_function("init", "(key, inputs, outputs) -> params", self.init)
        _require_function("apply", "(params, x, key) -> outputs", self.apply)
        if not isinstance(self.name, str | None):
            raise TypeError(f"name must be text or None; got {self.name!r}.")
        name = self.name or function_name(self.apply)
        edition = _edition_of(self.init, self.apply, name, uuid.uuid4().hex)
        vars(self).update(name=name, _edition=edition)

    @classmethod
    def equinox(cls, make: Callable[[int, int, Any], Any], name: str | None = None) -> "Network":
        """From a function `(inputs, outputs, key) -> module`, whose module takes one row.

        It gets `key=` and a flag such as `inference=` if it takes them, and is in inference mode
        outside training. `net.params` is the module.
        """
        _require_function("make", "(inputs, outputs, key) -> module", make)
        return cls(EquinoxInit(make), equinox, name or function_name(make))

    @classmethod
    def flax(cls, make: Callable[[int, int, Any], Any], name: str | None = None) -> "Network":
        """From a function `(inputs, outputs, rngs) -> nnx_module`, whose module takes one row.

        It gets `rngs=` and a flag such as `train=` if it takes them, and is in `eval()` mode
        outside training. `nnx.merge(*net.params)` is the module.
        """
        _require_function("make", "(inputs, outputs, rngs) -> module", make)
        return cls(FlaxInit(make), flax, name or function_name(make))

    def __repr__(self) -> str:
        return f"Network({self.name!r})"

    def __getstate__(self) -> tuple[Any, ...]:
        """A module's wrappers go by the name of their library, since they are not public."""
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


def _require_function(name: str, form: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function {form}; got a {type(value).__name__}.")


# MERGED: The `init` and `apply` of a module of Equinox or Flax. Each library is imported on first use.


class KeepsState(Exception):
    """Its argument says how."""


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
        """Its random streams are left as constants, and `flax` seeds them."""
        import jax
        from flax import nnx

        module = _made(self.make, inputs, outputs, "rngs", nnx.Rngs(key))
        if not isinstance(module, nnx.Module):
            raise TypeError(f"Flax models must be of nnx.Module; got {type(module).__name__}")
        parts: Any = nnx.split(module, nnx.Param, nnx.RngKey, nnx.RngCount, ...)
        graph, params, keys, counts, rest = parts
        if paths := ["/".join(map(str, path)) for path, _ in nnx.to_flat_state(rest)]:
            raise KeepsState(f"its {paths[0]} is no nnx.Param (keep a fixed array outside it)")
        keys = jax.tree.map(lambda own: np.zeros((*own.shape, 2), np.uint32), keys)
        counts = jax.tree.map(lambda own: np.zeros(own.shape, np.uint32), counts)
        return graph, params, keys, counts


def flax(parts: Pytree, x: Any, key: Any) -> Any:
    import jax
    from flax import nnx

    graph, params, keys, counts = parts
    rngs = None if key is None else nnx.Rngs(key)
    if rngs is not None:
        keys = jax.tree.map(lambda own: jax.random.split(rngs(), own.shape[:-1]), keys)
    # Mapping makes new Variables, so that calling the module changes nothing of `parts`.
    module = nnx.merge(graph, *jax.tree.map(jax.numpy.asarray, (params, keys, counts)))
    if key is None:
        module.eval()
    return _called(module, x, "rngs", rngs)


WRAPPERS: dict[str, Any] = {"equinox": (EquinoxInit, equinox), "flax": (FlaxInit, flax)}


def _made(make: Function, inputs: int, outputs: int, name: str, randomness: Any) -> Any:
    """Both libraries' own layers take their randomness by keyword only."""
    argument = inspect.signature(make.__init__ if inspect.isclass(make) else make).parameters.get(
        name
    )
    if argument and argument.kind is argument.KEYWORD_ONLY:
        return make(inputs, outputs, **{name: randomness})
    return make(inputs, outputs, randomness)


def _called(module: Any, x: Any, name: str, randomness: Any) -> Any:
    """With those arguments that it has. A flag's default would hold in and out of training."""
    is_training = randomness is not None
    offered = {name: randomness} | dict.fromkeys(("train", "training", "is_training"), is_training)
    offered |= dict.fromkeys(("deterministic", "inference"), not is_training)
    taken = inspect.signature(type(module).__call__).parameters  # the class sees through a jit
    return module(x, **{flag: value for flag, value in offered.items() if flag in taken})
