"""The `init` and `apply` of a module of Equinox or Flax. Each library is imported on first use.

Pickles name these classes and functions.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np

from vmapnets._arrays import Pytree
from vmapnets._settings.functions import Function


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

        module = self.make(inputs, outputs, key)
        if any(map(is_state, jax.tree.leaves(module, is_leaf=is_state))):
            raise KeepsState("it has a layer with an eqx.nn.StateIndex, as BatchNorm does")
        return module


def equinox(module: Pytree, x: Any, key: Any) -> Any:
    import equinox as eqx

    module = eqx.nn.inference_mode(module) if key is None else module
    return module(x, key=key) if _takes(module, "key") else module(x)


@dataclass(frozen=True)
class FlaxInit:
    make: Function

    def __call__(self, key: Any, inputs: int, outputs: int) -> Pytree:
        """Its random streams are left as constants, and `flax` seeds them."""
        import jax
        from flax import nnx

        module = self.make(inputs, outputs, nnx.Rngs(key))
        parts: Any = nnx.split(module, nnx.Param, nnx.RngKey, nnx.RngCount, ...)
        graph, params, keys, counts, rest = parts
        if paths := ["/".join(map(str, path)) for path, _ in nnx.to_flat_state(rest)]:
            raise KeepsState(f"its {paths[0]} is no nnx.Param")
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
    return module(x, rngs=rngs) if _takes(module, "rngs") else module(x)


def _takes(module: Any, argument: str) -> bool:
    return argument in inspect.signature(module.__call__).parameters
