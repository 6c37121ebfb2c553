"""Traces custom losses, optimizers and Networks with JAX, and digests the traces.

A trace records the operations and the numbers that a function uses, wherever it read them from.
Tracing needs only shapes, so it also finds a Network's arrays and mistakes before any training.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import jaxpr_as_fun
from jax.tree_util import keystr

from vmapnets._model.custom.bounds import DATA, Value, first_fault, followed
from vmapnets._rules.losses import LossSpec
from vmapnets._settings.functions import Function, function_name
from vmapnets._settings.losses import Loss
from vmapnets._settings.network import EquinoxInit, KeepsState, Network
from vmapnets._util.arrays import Pytree, Values
from vmapnets._util.jax_runtime import plain_settings

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_KEY = jax.ShapeDtypeStruct((2,), np.uint32)  # A random key is passed as its two words.
_USE_JAX = " Use jax.numpy in place of NumPy and math, and jnp.where in place of if."
_READS_LEFTOVERS = "it reads a value that an earlier call stored outside its params"


def trace(function: Callable[..., Any], *shapes: Any) -> Any:
    """Return a jaxpr. The lambda keeps JAX from answering with an earlier one of this function."""
    return jax.make_jaxpr(lambda *arguments: function(*arguments))(*shapes)


def digest_of(jaxpr: Any) -> str:
    """Return "version:digest", with "+digest" of the constants of any jitted inner functions."""
    # Whether an unused constant is listed depends on the garbage collector. A replay lists none.
    jaxpr = trace(jaxpr_as_fun(jaxpr), *jaxpr.in_avals)
    text = _ADDRESS.sub("", str(jaxpr)).encode(errors="backslashreplace")
    digest, inner = _hashed(text, jaxpr.consts), list(_inner_constants(jaxpr))
    return f"{jax.__version__}:{digest}" + (f"+{_hashed(b'', inner)}" if inner else "")


def loss_digest(loss: LossSpec, outputs: int) -> str:
    """Trace a custom loss with its gradient. A mistake in it is refused in the user's terms."""
    function: Any = loss.function
    predicted, truth = _row(outputs), _row(loss.targets(outputs))
    takes, advice = "(outputs, targets)", " For classes, pass task='classification'."
    if loss.own:
        takes, advice = "(outputs, y)", f" {_what_it_gets(loss, outputs)}"
    if loss.task == "classification":
        takes, advice = "(logits, label)", " The label is the number of a class."
        truth = jax.ShapeDtypeStruct((), jnp.int32)
    rule = f"loss must be a JAX function {takes} -> scalar, of one row; {function_name(function)!r}"
    with_gradient = jax.value_and_grad(lambda *row: jnp.float32(function(*row)).sum())
    try:
        with plain_settings():
            shape = jax.eval_shape(function, predicted, truth).shape
            digest = digest_of(trace(with_gradient, predicted, truth))
    except Exception as error:
        advice = _USE_JAX if isinstance(error, jax.errors.JAXTypeError) else advice
        raise TypeError(f"{rule} raised: {str(error).rstrip('.')}.{advice}") from error
    if shape != ():
        raise TypeError(f"{rule} gave shape {shape}. Sum or average it.{advice * bool(loss.own)}")
    return digest


def prediction_shape(loss: Loss, outputs: int) -> tuple[int, ...]:
    """Trace a Loss's `predict`. A mistake in it is refused in the user's terms."""
    predict: Any = loss.predict
    rule = f"predict must be a JAX function of one row's outputs, which have the shape ({outputs},)"
    try:
        with plain_settings():
            result = jax.eval_shape(lambda row: predict(row), _row(outputs))
    except Exception as error:
        raise TypeError(f"{rule}; that of {loss!r} raised: {error}") from error
    if not isinstance(result, jax.ShapeDtypeStruct):
        raise TypeError(
            f"{rule}, and return one array; that of {loss!r} gave a {type(result).__name__}. "
            "Join several results with jnp.stack or jnp.concatenate."
        )
    if not result.size or jnp.issubdtype(result.dtype, jnp.complexfloating):
        raise TypeError(
            f"{rule}, and return real numbers; that of {loss!r} gave {result.dtype} of the shape "
            f"{result.shape}."
        )
    return result.shape


def prediction_digest(loss: LossSpec, outputs: int) -> str:
    with plain_settings():
        return digest_of(trace(loss.predict or jnp.asarray, _row(outputs)))


def _row(size: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((size,), jnp.float32)


def _what_it_gets(loss: LossSpec, outputs: int) -> str:
    if loss.own:
        return (
            f"It gets one row's outputs, of the shape ({outputs},), and that row of y, of the "
            f"shape ({loss.own.targets},). The number of outputs is set by vn.Loss(..., outputs=)."
        )
    each = "class" if loss.task == "classification" else "column of y"
    more = " For another number, use vn.Loss(function, outputs=...)." * (each != "class")
    return f"It gets one row's outputs, of the shape ({outputs},): one for each {each}.{more}"


def check_loss_indices(loss: LossSpec, outputs: int) -> None:
    """Refuse a loss that reads past the end of an array, for the first or the last class."""
    function: Any = loss.function
    is_label, row = loss.task == "classification", _row(outputs)
    with plain_settings():
        jaxpr = trace(function, row, np.int32(0) if is_label else _row(loss.targets(outputs)))
        of_predict = followed(trace(loss.predict, row), [DATA]) if loss.predict else []
    truths = [Value(np.array(label)) for label in (0, outputs - 1)] if is_label else [DATA]
    ends = [end for truth in truths for end in followed(jaxpr, [DATA, truth])]
    has_empty_arrays = any(not v.aval.size for equation in jaxpr.eqns for v in equation.outvars)
    is_lost = has_empty_arrays and not any(end.varies for end in ends)
    if fault := first_fault(ends) or "an empty slice, and so learns nothing" * is_lost:
        raise ValueError(
            f"The loss {function_name(function)!r} reads {fault}. {_what_it_gets(loss, outputs)}"
        )
    if fault := first_fault(of_predict):
        raise ValueError(
            f"The predict of {function!r} reads {fault}. It gets one row's outputs, of the shape "
            f"({outputs},)."
        )


def optimizer_digest(optimizer: Function, params_of: Callable[[Any], Pytree], size: int) -> str:
    """Trace one update of the parameters that `params_of` makes from a vector of this size."""

    def one_update(weights: Array, learning_rate: Array) -> Pytree:
        params, transformation = params_of(weights), optimizer(learning_rate)
        return transformation.update(params, transformation.init(params), params)

    shapes = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((size,), ()))
    try:
        with plain_settings():
            return digest_of(trace(one_update, *shapes))
    except Exception as error:
        raise TypeError(
            "optimizer must be a function of the learning rate, which is a JAX array, that "
            "returns an Optax transformation needing only gradients and weights; "
            f"{function_name(optimizer)!r} raised: {error}"
        ) from error


def _inner_constants(jaxpr: Any) -> Iterator[Any]:
    """Yield the arrays that jitted inner functions read, which the jaxpr's text omits."""
    for equation in jaxpr.eqns:
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from getattr(inner, "consts", ())
                yield from _inner_constants(inner)


def _hashed(text: bytes, constants: list[Any]) -> str:
    digest = hashlib.sha256(text)
    for constant in constants:
        is_key = jax.dtypes.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return digest.hexdigest()[:16]


class Traces(NamedTuple):
    """Holds a jaxpr, or its digest, for each way in which a Network is called."""

    init: Any
    training: Any
    predicting: Any


@dataclass(frozen=True, eq=False)
class TracedNetwork:
    """A Network traced for its numbers of inputs and outputs. *Weights* are its float32 arrays."""

    network: Network
    inputs: int
    outputs: int
    tree: Any
    constants: dict[int, Any]  # the leaves that are not weights, by their indices
    paths: tuple[str, ...]  # the paths of the weights in the pytree
    array_shapes: tuple[tuple[int, ...], ...]
    jaxprs: Traces  # These run in place of the functions.
    digests: Traces
    values: int = 0  # how many values the gradient of one row keeps in memory

    def first_weights(self, key: Array) -> list[Array]:
        return jaxpr_as_fun(self.jaxprs.init)(key)

    def params(self, weights: Sequence[Any], with_constants: bool = True) -> Pytree:
        """Return the Network's pytree. An optimizer gets it with None for each constant."""
        rest, constants = iter(weights), self.constants
        constants = constants if with_constants else dict.fromkeys(constants)
        indices = range(self.tree.num_leaves)
        return self.tree.unflatten(constants[i] if i in constants else next(rest) for i in indices)

    def forward(self, weights: Sequence[Array], x: Array, keys: Array | None = None) -> Array:
        """Map (rows, inputs) to (rows, outputs), with a key for each row in training."""

        def of_row(x: Array, key: Array | None) -> Array:
            if x.dtype == np.float64:  # `to_jax` may ask for float64, but the jaxprs are float32.
                require_unchanged(self.network)
                return _apply(self, weights, x, key)
            if key is None:
                return jaxpr_as_fun(self.jaxprs.predicting)(*weights, x)[0]
            return jaxpr_as_fun(self.jaxprs.training)(*weights, x, key)[0]

        with _full_precision():
            return jax.vmap(of_row)(x, keys)

    def of_members(self, weights: Sequence[Array], x: Array) -> Array:
        """Predict with weights that have a first axis of members. `x` may have that axis too."""
        return jax.vmap(self.forward, (0, 0 if x.ndim == 3 else None))(weights, x)

    def checked_arrays(self, params: Pytree, lead: tuple[int, ...]) -> list[Values]:
        """Return the weights of a pytree from the user, which must be like `net.params`."""
        weights, constants = _weights_in(self.network, params), _constants_in(self.network, params)
        example = self.params([np.zeros(1)] * len(self.paths))
        for path, constant in _constants_in(self.network, example).items():
            if not np.array_equal(constants.get(path, constant), constant):
                raise ValueError(
                    f"params{path} is a constant of the Network, and cannot be changed."
                )
        shapes = {path: np.shape(array) for path, array in weights}
        expected = {p: lead + shape for p, shape in zip(self.paths, self.array_shapes, strict=True)}
        if list(shapes.items()) != list(expected.items()):
            raise ValueError(
                f"params must be a pytree like net.params, with floats of the shapes {expected}; "
                f"got {shapes}."
            )
        return [np.asarray(array) for _, array in weights]

    def is_current(self) -> bool:
        """Return whether the Network's functions still give these traces."""
        try:
            return _traced(self.network, self.inputs, self.outputs).digests == self.digests
        except TypeError:
            return False


def traced_network(network: Network, inputs: int, outputs: int) -> TracedNetwork:
    """Trace a Network once for each size. What would fail in training is refused here."""
    traced = network._edition.traced
    if (inputs, outputs) in traced:
        return traced[inputs, outputs]
    require_unchanged(network)
    own = _traced(network, inputs, outputs)
    if _traced(network, inputs, outputs).digests != own.digests:
        with _explained(network, ""):
            raise KeepsState("it differs from call to call, as with a counter or NumPy's random")
    with plain_settings(), _explained(network, "under jax.vmap and jax.grad"):
        one, two = (_kept_values(own, rows) for rows in (1, 2))
    own = replace(own, values=max(two - one, inputs + outputs))
    return traced.setdefault((inputs, outputs), own)


def check_network_indices(own: TracedNetwork) -> None:
    for jaxpr in own.jaxprs:
        if fault := first_fault(followed(jaxpr, [DATA] * len(jaxpr.in_avals))):
            raise ValueError(
                f"The network {own.network.name!r} reads {fault}. It gets a row of {own.inputs} "
                f"inputs, and must give {own.outputs} outputs."
            )


def require_unchanged(network: Network) -> None:
    if not network._edition.is_current():
        raise ValueError(
            f"The network {network.name!r} has changed since it was first used, through a function "
            "or a value that it reads. Make a new vn.Network to train it as it is now, or undo the "
            "change to continue training earlier members."
        )


def _weights_in(network: Network, params: Pytree) -> list[tuple[str, Any]]:
    """Return each weight with its path."""
    leaves = jax.tree.leaves_with_path(params)
    return [(keystr(path), leaf) for path, leaf in leaves if _is_weight(network, leaf)]


def _constants_in(network: Network, params: Pytree) -> dict[str, Any]:
    """Return the leaves that are neither weights nor functions, by their paths."""
    leaves = jax.tree.leaves_with_path(params)
    return {keystr(path): a for path, a in leaves if not (_is_weight(network, a) or callable(a))}


class _Unfit(Exception):
    """Says what is wrong with a Network, in words that follow "The network 'name'"."""


def _traced(network: Network, inputs: int, outputs: int) -> TracedNetwork:
    with plain_settings(), _full_precision():
        own = _from_init(network, inputs, outputs)
        weights, x = _weight_shapes(own), jax.ShapeDtypeStruct((inputs,), np.float32)
        when = f"on a row of {inputs} inputs in training (levels and missing values add inputs)"
        with _explained(network, when):
            training = _without_leftovers(trace(partial(_apply, own), weights, x, _KEY))
        when = f"on a row of {inputs} inputs outside training, where key is None"
        with _explained(network, when):
            predicting = _without_leftovers(trace(partial(_apply, own), weights, x, None))
        jaxprs = Traces(own.jaxprs.init, training, predicting)
        return replace(own, jaxprs=jaxprs, digests=Traces(*map(digest_of, jaxprs)))


def _from_init(network: Network, inputs: int, outputs: int) -> TracedNetwork:
    """Trace `init` alone, and leave the other jaxprs and all the digests blank."""
    found: list[Any] = []

    def first_weights(key: Array) -> list[Array]:
        params = network.init(_as_key(key), inputs, outputs)
        (leaves, tree), weights = jax.tree.flatten_with_path(params), _weights_in(network, params)
        constants = {
            index: _constant(keystr(path), leaf)
            for index, (path, leaf) in enumerate(leaves)
            if not _is_weight(network, leaf)
        }
        shapes = tuple(np.shape(array) for _, array in weights)
        if not any(map(all, shapes)):
            raise _Unfit("has no weights: it must be a pytree with arrays of floats in it")
        found.extend([tree, constants, tuple(path for path, _ in weights), shapes])
        return [jnp.asarray(leaf, jnp.float32) for _, leaf in weights]

    with _explained(network, f"while it was made for {inputs} inputs and {outputs} outputs"):
        jaxprs = Traces(_without_leftovers(trace(first_weights, _KEY)), None, None)
    tree, constants, paths, shapes = found
    digests = Traces("", "", "")
    return TracedNetwork(network, inputs, outputs, tree, constants, paths, shapes, jaxprs, digests)


def _constant(path: str, leaf: object) -> object:
    """Check a leaf that is no weight. All members share it, so an array becomes a frozen copy."""
    if isinstance(leaf, Array):
        raise _Unfit(
            f"has params{path} of the type {leaf.dtype}, and only real floats can be trained. "
            "Make a constant a NumPy array or a Python value"
        )
    return np.broadcast_to(leaf.copy(), leaf.shape) if isinstance(leaf, np.ndarray) else leaf


def _weight_shapes(own: TracedNetwork) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, np.float32) for shape in own.array_shapes]


def _full_precision() -> Any:
    return jax.default_matmul_precision("highest")  # A GPU would default to TF32.


def _apply(own: TracedNetwork, weights: Sequence[Array], x: Array, key: Array | None) -> Array:
    """Call the Network's `apply` on one row, and check what it does."""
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
    return result.astype(x.dtype)


def _without_leftovers(jaxpr: Any) -> Any:
    """Refuse leaked tracers. A profiler, as in a Dask worker, would set off JAX's own check."""
    if any(isinstance(constant, jax.core.Tracer) for constant in jaxpr.consts):
        raise KeepsState(_READS_LEFTOVERS)
    return jaxpr


def _kept_values(own: TracedNetwork, rows: int) -> int:
    """Count the values that the forward pass over these rows keeps for the backward pass."""

    def backward(weights: list[Array], x: Array, keys: Array) -> Pytree:
        outputs, pull = jax.vjp(lambda weights: own.forward(weights, x, keys), weights)
        return pull, pull(outputs)

    x = jax.ShapeDtypeStruct((rows, own.inputs), np.float32)
    keys = jax.ShapeDtypeStruct((rows, 2), np.uint32)
    kept = jax.eval_shape(backward, _weight_shapes(own), x, keys)[0]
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
