"""Finds an index out of bounds in a trace. JAX would read the nearest element, and say nothing.

Only indices that are constants, or follow from constants and known arguments, can be checked.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal
from jax.lax import GatherScatterMode

# JAX computes its indices with these operations. NumPy does them here, which needs no compile.
_ARITHMETIC: dict[str, Any] = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_ARITHMETIC |= {"lt": np.less, "select_n": lambda which, *cases: np.choose(which, cases)}
_CALLS = ("jit", "custom_jvp_call", "custom_vjp_call", "closed_call")


class OutOfBounds(IndexError):
    pass


def check_indices(closed: Any, arguments: Sequence[Any]) -> list[Any]:
    """Follow the known values through a jaxpr, and return its results. None is an unknown value."""
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def value(variable: Any) -> Any:
        found = variable.val if isinstance(variable, Literal) else known.get(variable)
        is_index = found is not None and getattr(variable.aval.dtype, "kind", "") in ("i", "u", "b")
        return np.asarray(found) if is_index else None

    for equation in jaxpr.eqns:
        name, given = equation.primitive.name, list(map(value, equation.invars))
        if name in _CALLS:
            inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            known |= zip(equation.outvars, check_indices(inner, given), strict=True)
        elif name in ("dynamic_slice", "gather"):
            _check_read(equation, given[1:])
        elif all(each is not None for each in given) and len(equation.outvars) == 1:
            known[equation.outvars[0]] = _result(equation, given)
    return list(map(value, jaxpr.outvars))


def _result(equation: Any, given: list[Any]) -> Any:
    name, params, result = equation.primitive.name, equation.params, equation.outvars[0].aval
    if name in _ARITHMETIC:
        return _ARITHMETIC[name](*given)
    if name == "concatenate":
        return np.concatenate(given, params["dimension"])
    if name == "iota" and len(result.shape) == 1:
        return np.arange(*result.shape)
    is_reshaping = name in ("convert_element_type", "broadcast_in_dim", "squeeze")
    return given[0].reshape(result.shape) if is_reshaping and given[0].size == result.size else None


def _check_read(equation: Any, indices: list[Any]) -> None:
    """A gather whose mode is to clip or to fill means to leave the bounds, and is let be."""
    shape, params = equation.invars[0].aval.shape, equation.params
    starts = dict(enumerate(indices))
    if equation.primitive.name == "gather":
        if params["mode"] != GatherScatterMode.PROMISE_IN_BOUNDS or indices[0] is None:
            return
        axes = params["dimension_numbers"].start_index_map
        starts = dict(zip(axes, np.moveaxis(indices[0], -1, 0), strict=True))
    for axis, start in starts.items():
        if start is None:
            continue
        if (wrong := start[(start < 0) | (start + params["slice_sizes"][axis] > shape[axis])]).size:
            index = wrong[0] - shape[axis] * (wrong[0] < 0)  # JAX has added the length to it.
            raise OutOfBounds(f"the index {index} of an array of the shape {shape}")
