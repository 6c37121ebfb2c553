"""Traces a custom function with JAX, and digests the trace. The digest is its identity.

A trace records the operations and the numbers that a function uses, wherever it read them from.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from vmapnets._rules.losses import Loss
from vmapnets._settings.functions import Function, function_name
from vmapnets._util.arrays import Pytree
from vmapnets._util.jax_runtime import plain_settings

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def trace(function: Callable[..., Any], *shapes: Any) -> Any:
    """Return a jaxpr. The lambda keeps JAX from answering with an earlier one of this function."""
    return jax.make_jaxpr(lambda *arguments: function(*arguments))(*shapes)


def digest_of(jaxpr: Any) -> str:
    """Return JAX's version, a colon and a digest. One of any inner constants follows a plus."""
    # Whether an unused constant is listed depends on the garbage collector. A replay lists none.
    jaxpr = trace(jaxpr_as_fun(jaxpr), *jaxpr.in_avals)
    text = _ADDRESS.sub("", str(jaxpr)).encode(errors="backslashreplace")
    inner = list(_inner_constants(jaxpr))
    return f"{jax.__version__}:{_hashed(text, jaxpr.consts)}" + f"+{_hashed(b'', inner)}" * bool(
        inner
    )


def loss_digest(loss: Loss, outputs: int) -> str:
    """Trace a custom loss with its gradient. A mistake in it is refused in the user's terms."""
    function: Any = loss.function
    predicted = truth = jax.ShapeDtypeStruct((outputs,), jnp.float32)
    takes, advice = "(outputs, targets)", " For classes, pass task='classification'."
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
        raise TypeError(f"{rule} raised: {str(error).rstrip('.')}.{advice}") from error
    if shape != ():
        raise TypeError(f"{rule} gave shape {shape}. Sum or average it.")
    return digest


def optimizer_digest(optimizer: Function, params_of: Callable[[Any], Pytree], size: int) -> str:
    """Trace one update of the parameters that `params_of` makes from a vector of this size."""

    def one_update(weights: jax.Array, rate: jax.Array) -> Pytree:
        params, transformation = params_of(weights), optimizer(rate)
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
    """A jitted function keeps the arrays that it reads to itself, and its text omits them."""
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
