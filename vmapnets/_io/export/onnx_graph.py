"""Defines arrays that record what is done to them, as the nodes of an ONNX graph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partialmethod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import NodeProto, TensorProto, helper, numpy_helper

from vmapnets._model.prediction import Backend
from vmapnets._util.arrays import Values

_OPERATORS = {"add": "Add", "sub": "Sub", "mul": "Mul", "truediv": "Div"}
_COMPARISONS = {"lt": "Less", "gt": "Greater", "eq": "Equal"}
_FUNCTIONS = {"maximum": "Max", "minimum": "Min", "matmul": "MatMul"} | {
    name: name.title() for name in ("abs", "sqrt", "exp", "log", "tanh", "sin", "cos")
}


def element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@dataclass(frozen=True, eq=False)
class Tensor:
    """The result of an operator, or an input of the graph if it has no operands."""

    dtype: DTypeLike
    operator: str = ""
    operands: Sequence["Tensor | Values"] = ()
    attributes: dict[str, Any] = field(default_factory=dict)

    __array_ufunc__ = None  # This makes NumPy leave `array * tensor` to the tensor.

    def __neg__(self) -> "Tensor":
        return apply("Neg", self)

    def astype(self, dtype: DTypeLike) -> "Tensor":
        if dtype == self.dtype:
            return self
        return Tensor(dtype, "Cast", [self], {"to": element_type(dtype)})

    def reshape(self, *shape: int) -> "Tensor":
        return Tensor(self.dtype, "Reshape", [self, np.array(shape, np.int64)])

    def transpose(self, *axes: int) -> "Tensor":
        return Tensor(self.dtype, "Transpose", [self], {"perm": axes})

    def _on_the_left(self, operator: str, other: Any) -> "Tensor":
        return apply(operator, self, other)

    def _on_the_right(self, operator: str, other: Any) -> "Tensor":
        return apply(operator, other, self)


for _name, _operator in (_OPERATORS | _COMPARISONS).items():
    setattr(Tensor, f"__{_name}__", partialmethod(Tensor._on_the_left, _operator))
for _name, _operator in _OPERATORS.items():
    setattr(Tensor, f"__r{_name}__", partialmethod(Tensor._on_the_right, _operator))


def apply(operator: str, *operands: Any, **attributes: Any) -> Tensor:
    """Record an operator. Constants take the type of the first tensor among the operands."""
    dtype, typed = _typed(operands)
    gives = np.bool_ if operator in (*_COMPARISONS.values(), "IsNaN") else dtype
    return Tensor(gives, operator, typed, attributes)


def _typed(operands: Sequence[Any]) -> tuple[DTypeLike, list[Tensor | Values]]:
    dtype = next((each.dtype for each in operands if isinstance(each, Tensor)), np.float32)
    return dtype, [o if isinstance(o, Tensor) else np.asarray(o, dtype) for o in operands]


class Onnx(Backend):
    """The backend that records a prediction as a graph."""

    wide, narrow = np.float64, np.float32

    def __getattr__(self, name: str) -> Any:
        return lambda *operands: apply(_FUNCTIONS[name], *operands)

    def isnan(self, x: Tensor) -> Tensor:
        return apply("IsNaN", x)

    def expm1(self, x: Tensor) -> Tensor:
        return apply("Sub", apply("Exp", x), 1)

    def log1p(self, x: Tensor) -> Tensor:
        return apply("Log", apply("Add", x, 1))

    def ones_like(self, x: Tensor) -> float:
        return 1.0

    def where(self, condition: Tensor | Values, one: Any, other: Any) -> Tensor:
        dtype, typed = _typed([one, other])
        return Tensor(dtype, "Where", [condition, *typed])

    def take(self, x: Tensor | Values, indices: Any, axis: int) -> Tensor:
        indices = indices if isinstance(indices, Tensor) else np.asarray(indices, np.int64)
        return Tensor(x.dtype, "Gather", [x, indices], {"axis": axis})

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return parts[0] if len(parts) == 1 else apply("Concat", *parts, axis=axis)

    def sum(self, x: Tensor, axis: int) -> Tensor:
        return Tensor(x.dtype, "ReduceSum", [x, np.array([axis], np.int64)], {"keepdims": 0})

    def unflatten(self, x: Tensor, *sizes: int) -> Tensor:
        return x.reshape(0, 0, *sizes)  # A 0 keeps the length of the members, and of the rows.

    def logsumexp(self, x: Tensor, axis: int, keepdims: bool) -> Tensor:
        return apply("ReduceLogSumExp", x, axes=[axis], keepdims=int(keepdims))

    def log_softmax(self, x: Tensor, axis: int) -> Tensor:
        return apply("LogSoftmax", x, axis=axis)

    def argmax(self, x: Tensor, axis: int) -> Tensor:
        return Tensor(np.int64, "ArgMax", [x], {"axis": axis, "keepdims": 0})

    def sort(self, x: Tensor, axis: int) -> Tensor:
        length = self.take(Tensor(np.int64, "Shape", [x]), [axis], axis=0)
        return Tensor(x.dtype, "TopK", [x, length], {"axis": axis, "largest": 0})


def written(
    inputs: dict[str, Tensor], outputs: dict[str, Tensor]
) -> tuple[list[NodeProto], list[TensorProto]]:
    """Return the nodes and constants that the outputs need, which omits activations' slopes."""
    names = {id(tensor): name for name, tensor in inputs.items()}
    prefix = "t" + "_" * max(name.count("_") + 1 for name in inputs)  # No input starts like this.
    nodes, constants = [], []
    for item in _in_order(list(outputs.values()), set(names)):
        name = names[id(item)] = f"{prefix}{len(names)}"
        if not isinstance(item, Tensor):
            constants.append(numpy_helper.from_array(item, name))
            continue
        domain, _, operator = item.operator.rpartition(".")
        operands = [names[id(operand)] for operand in item.operands]
        results = [name, f"{name}_places"] if operator == "TopK" else [name]
        node = helper.make_node(operator, operands, results, domain=domain, **item.attributes)
        nodes.append(node)
    nodes += [helper.make_node("Identity", [names[id(t)]], [name]) for name, t in outputs.items()]
    return nodes, constants


def _in_order(wanted: list[Tensor | Values], done: set[int]) -> Iterator[Tensor | Values]:
    """Yield each item after its operands, without recursion, which a deep network would exhaust."""
    while wanted:
        item = wanted[-1]
        if waiting := [each for each in getattr(item, "operands", ()) if id(each) not in done]:
            wanted += waiting
        elif id(wanted.pop()) not in done:
            done.add(id(item))
            yield item
