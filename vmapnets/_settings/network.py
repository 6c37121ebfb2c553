"""A user's own model, and what stands for it in a file."""

import threading
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

from vmapnets._settings import libraries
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
    is_wrapper = isinstance(function, MethodType | libraries.EquinoxInit | libraries.FlaxInit)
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
        return cls(libraries.EquinoxInit(make), libraries.equinox, name or function_name(make))

    @classmethod
    def flax(cls, make: Callable[[int, int, Any], Any], name: str | None = None) -> "Network":
        """From a function `(inputs, outputs, rngs) -> nnx_module`, whose module takes one row.

        It gets `rngs=` and a flag such as `train=` if it takes them, and is in `eval()` mode
        outside training. `nnx.merge(*net.params)` is the module.
        """
        _require_function("make", "(inputs, outputs, rngs) -> module", make)
        return cls(libraries.FlaxInit(make), libraries.flax, name or function_name(make))

    def __repr__(self) -> str:
        return f"Network({self.name!r})"

    def __getstate__(self) -> tuple[Any, ...]:
        """A module's wrappers go by the name of their library, since they are not public."""
        for library, (init, apply) in libraries.WRAPPERS.items():
            if isinstance(self.init, init) and self.apply is apply:
                return self.init.make, library, self.name, self._edition.token
        return self.init, self.apply, self.name, self._edition.token

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        init, apply, name, token = state
        if isinstance(apply, str):
            wrap, apply = libraries.WRAPPERS[apply]
            init = wrap(init)
        edition = _edition_of(init, apply, name, token)
        vars(self).update(init=edition.init, apply=edition.apply, name=name, _edition=edition)


def _require_function(name: str, form: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function {form}; got a {type(value).__name__}.")
