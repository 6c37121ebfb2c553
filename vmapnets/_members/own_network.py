"""What a user's Network is made of, found by running it on shapes alone. This imports JAX."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vmapnets._arrays import Pytree
from vmapnets._settings.libraries import EquinoxInit, KeepsState
from vmapnets._settings.network import Arrays, Network

_KEY = jax.ShapeDtypeStruct((2,), np.uint32)
_READS_LEFTOVERS = "it reads a value that an earlier call stored outside its params"


@dataclass(frozen=True)
class OwnNetwork:
    """A Network with so many inputs and outputs. Its *weights* are a list of float32 arrays."""

    network: Network
    inputs: int
    outputs: int
    tree: Any
    constants: dict[int, Any]  # the leaves that are no weights, by their places
    arrays: Arrays
    values: int = 0  # that the gradient of one row needs kept

    def first_weights(self, key: Array) -> list[Array]:
        """Keys come as their two words."""
        params = self.network.init(_as_key(key), self.inputs, self.outputs)
        return [jnp.asarray(leaf, jnp.float32) for _, leaf in weights_in(self.network, params)]

    def params(self, weights: Sequence[Any], with_constants: bool = True) -> Pytree:
        """The user's pytree. An optimizer gets it with None for each constant."""
        rest, constants = iter(weights), self.constants
        constants = constants if with_constants else dict.fromkeys(constants)
        places = range(self.tree.num_leaves)
        return self.tree.unflatten(constants[i] if i in constants else next(rest) for i in places)

    def forward(self, weights: Sequence[Array], x: Array, keys: Array | None = None) -> Array:
        """(rows, inputs) to (rows, outputs), with a key for each row in training."""

        def of_row(x: Array, key: Array | None) -> Array:
            return self.network.apply(self.params(weights), x, _as_key(key)).astype(x.dtype)

        with jax.default_matmul_precision("highest"):  # not a GPU's default, TF32
            return jax.vmap(of_row)(x, keys)


@lru_cache(maxsize=1024)
def own_network(network: Network, inputs: int, outputs: int) -> OwnNetwork:
    """Whatever would go wrong in training is refused here, in the user's terms."""
    with plain_settings():
        own = _from_init(network, inputs, outputs)
        weights = [jax.ShapeDtypeStruct(shape, np.float32) for shape in own.arrays.shapes]
        x = jax.ShapeDtypeStruct((inputs,), np.float32)
        training = _KEY, "in training"  # twice, so that it meets whatever it stored
        for key, when in (training, training, (None, "outside training, where key is None")):
            with _explained(network, f"on a row of {inputs} inputs {when}"):
                _refuse_leftovers(jax.make_jaxpr(partial(_try_apply, own))(weights, x, key).consts)
        with _explained(network, "under jax.vmap and jax.grad"):
            one, two = (_kept_values(own, weights, rows) for rows in (1, 2))
    return replace(own, values=max(two - one, inputs + outputs))


@contextmanager
def plain_settings() -> Iterator[None]:
    """JAX's defaults, for this thread only, whatever the user has chosen for theirs."""
    with (
        jax.enable_x64(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def weights_in(network: Network, params: Pytree) -> list[tuple[str, Any]]:
    """Each with its path."""
    leaves = jax.tree.leaves_with_path(params)
    return [(jax.tree_util.keystr(path), a) for path, a in leaves if _is_weight(network, a)]


class _Unfit(Exception):
    """Its argument goes on from the network's name."""


def _from_init(network: Network, inputs: int, outputs: int) -> OwnNetwork:
    found = []

    def look(key: Array) -> None:
        params = network.init(_as_key(key), inputs, outputs)
        (leaves, tree), weights = jax.tree.flatten_with_path(params), weights_in(network, params)
        constants = {i: a for i, (_, a) in enumerate(leaves) if not _is_weight(network, a)}
        for place, leaf in constants.items():
            if isinstance(leaf, Array):
                path = jax.tree_util.keystr(leaves[place][0])
                raise _Unfit(
                    f"has params{path} of the type {leaf.dtype}, and only real floats can be "
                    "trained. Make a constant a NumPy array or a Python value"
                )
        arrays = Arrays(tuple(p for p, _ in weights), tuple(np.shape(a) for _, a in weights))
        if not any(all(shape) for shape in arrays.shapes):
            raise _Unfit("has no weights: it must be a pytree with arrays of floats in it")
        found.append(OwnNetwork(network, inputs, outputs, tree, constants, arrays))

    with _explained(network, f"while it was made for {inputs} inputs and {outputs} outputs"):
        jax.eval_shape(look, _KEY)
    return found[0]


def _try_apply(own: OwnNetwork, weights: list[Array], x: Array, key: Array | None) -> Array:
    params = own.params(weights)
    before = jax.tree.leaves(params)
    result = own.network.apply(params, x, _as_key(key))
    if list(map(id, jax.tree.leaves(params))) != list(map(id, before)):
        raise KeepsState("it changes its params as it runs")
    if isinstance(result, tuple) and len(result) == 2:
        raise KeepsState("it returns a pair, and not its outputs alone")
    is_array = isinstance(result, Array)
    if not (is_array and result.shape == (own.outputs,) and _is_real(result)):
        got = f"{result.dtype} of shape {result.shape}" if is_array else type(result).__name__
        raise _Unfit(
            f"must return floats of the shape (outputs,) for one row, which is ({own.outputs},) "
            f"for this y and loss; got {got}"
        )
    return result


def _refuse_leftovers(constants: list[Any]) -> None:
    """JAX's own search for leaks would be set off by a profiler, such as a Dask worker's."""
    if any(isinstance(constant, jax.core.Tracer) for constant in constants):
        raise KeepsState(_READS_LEFTOVERS)


def _kept_values(own: OwnNetwork, weights: list[Any], rows: int) -> int:
    def backward(weights: list[Array], x: Array, keys: Array) -> Pytree:
        outputs, pull = jax.vjp(lambda weights: own.forward(weights, x, keys), weights)
        return pull, pull(outputs)

    x = jax.ShapeDtypeStruct((rows, own.inputs), np.float32)
    kept = jax.eval_shape(backward, weights, x, jax.ShapeDtypeStruct((rows, 2), np.uint32))[0]
    return sum(leaf.size for leaf in jax.tree.leaves(kept))


@contextmanager
def _explained(network: Network, when: str) -> Iterator[None]:
    subject = f"The network {network.name!r}"
    try:
        yield
    except _Unfit as fault:
        raise TypeError(f"{subject} {fault}.") from None
    except Exception as error:
        how = error.args[0] if isinstance(error, KeepsState) else None
        if isinstance(error, jax.errors.UnexpectedTracerError):
            how = _READS_LEFTOVERS
        if how is None:
            cause = f"{type(error).__name__}: {error}"
            raise TypeError(f"{subject} failed {when}. It raised {cause}") from error
        raise TypeError(
            f"{subject} keeps state: {how}. A network's outputs must follow from its weights, one "
            "row and a key. For batch normalisation, use layer normalisation."
        ) from None


def _is_weight(network: Network, leaf: object) -> bool:
    """To Equinox a Python float is a setting, such as a dropout rate. To JAX it is a weight."""
    if type(leaf) is float:
        return not isinstance(network.init, EquinoxInit)
    return isinstance(leaf, Array | np.ndarray | np.generic) and _is_real(leaf)


def _is_real(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _as_key(words: Array | None) -> Array | None:
    return None if words is None else jax.random.wrap_key_data(words, impl="threefry2x32")
