"""The `init` and `apply` of a module of Equinox or Flax. Each library is imported on first use."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np

from vmapnets._settings.functions import Function
from vmapnets._util.arrays import Pytree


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
