"""Finds an index out of bounds in a trace. JAX would read the nearest element, and say nothing.

Only an index that follows from constants and from a class's label can be checked. Such a read is a
mistake if its value reaches the result. Code often reads past an end and then masks the value.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import tree
from jax.extend.core import Literal
from jax.lax import GatherScatterMode

# JAX computes its indices and masks with these operations. NumPy does them here, with no compile.
_ARITHMETIC: dict[str, Any] = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_ARITHMETIC |= {"lt": np.less, "select_n": lambda which, *cases: np.choose(which, cases)}
_RESHAPING = ("convert_element_type", "broadcast_in_dim", "squeeze")
_CALLS = ("jit", "custom_jvp_call", "custom_vjp_call", "closed_call", "remat2", "checkpoint")


class Value(NamedTuple):
    """What is known of an array of a trace."""

    array: Any = None  # its numbers, if they could be worked out
    varies: bool = False  # whether it depends on the data or the weights
    fault: str = ""  # a read out of bounds that it depends on


DATA = Value(varies=True)


def followed(traced: Any, arguments: Sequence[Value]) -> list[Value]:
    """Follow the arguments through a jaxpr, and return what is known of its results."""
    jaxpr = getattr(traced, "jaxpr", traced)
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    values |= zip(jaxpr.constvars, map(_constant, getattr(traced, "consts", ())), strict=False)

    def value(variable: Any) -> Value:
        return (
            _constant(variable.val) if isinstance(variable, Literal) else values.get(variable, DATA)
        )

    for equation in jaxpr.eqns:
        name, given = equation.primitive.name, list(map(value, equation.invars))
        inner = [each for each in tree.leaves(equation.params) if hasattr(each, "eqns")]
        if name in _CALLS:
            values |= zip(equation.outvars, followed(inner[0], given), strict=True)
            continue
        found = _result(equation, given)
        if name != "cond" or given[0].varies:  # This looks into loops and branches.
            ends = (
                end
                for f in inner
                for end in followed(f, [DATA] * len(getattr(f, "jaxpr", f).invars))
            )
            found = found._replace(fault=found.fault or first_fault(list(ends)))
        for variable in equation.outvars:
            values[variable] = found if getattr(variable.aval, "size", 1) else Value()
    return list(map(value, jaxpr.outvars))


def first_fault(values: Sequence[Value]) -> str:
    return next((value.fault for value in values if value.fault), "")


def _constant(array: Any) -> Value:
    is_plain = getattr(getattr(array, "dtype", np.dtype(float)), "kind", "") in ("i", "u", "b", "f")
    return Value(np.asarray(array) if is_plain else None)


@np.errstate(all="ignore")
def _result(equation: Any, given: list[Value]) -> Value:
    name, params, arrays = equation.primitive.name, equation.params, [v.array for v in given]
    varies, fault, array = any(value.varies for value in given), first_fault(given), None
    fixed = [value.array for value in given if not value.varies and not value.fault]
    is_mask = name == "mul" and any(each is None or not each.all() for each in fixed)
    if is_mask or name == "slice" or (name == "select_n" and not given[0].varies):
        fault = ""
    if name in ("dynamic_slice", "gather"):
        fault = fault or _out_of_bounds(equation, arrays[1:])
    elif all(each is not None for each in arrays) and len(equation.outvars) == 1:
        result = equation.outvars[0].aval
        if name in _ARITHMETIC:
            array = np.asarray(_ARITHMETIC[name](*arrays))
        elif name == "concatenate":
            array = np.concatenate(arrays, params["dimension"])
        elif name == "iota" and len(result.shape) == 1:
            array = np.arange(*result.shape)
        elif name in _RESHAPING and arrays[0].size == result.size:
            array = arrays[0].reshape(result.shape).astype(result.dtype)
    return Value(array, varies, fault)


def _out_of_bounds(equation: Any, indices: list[Any]) -> str:
    """A gather whose mode is to clip or to fill means to leave the bounds, and is let be."""
    shape, params = equation.invars[0].aval.shape, equation.params
    starts = dict(enumerate(indices))
    if equation.primitive.name == "gather":
        if params["mode"] != GatherScatterMode.PROMISE_IN_BOUNDS or indices[0] is None:
            return ""
        axes = params["dimension_numbers"].start_index_map
        starts = dict(zip(axes, np.moveaxis(indices[0], -1, 0), strict=True))
    for axis, start in starts.items():
        if start is None:
            continue
        if (wrong := start[(start < 0) | (start + params["slice_sizes"][axis] > shape[axis])]).size:
            index = wrong[0] - shape[axis] * (wrong[0] < 0)  # JAX has added the length to it.
            return f"the index {index} of an array of the shape {shape}"
    return ""
