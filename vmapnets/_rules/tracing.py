"""Runs a rule on symbols, which writes it down as a list of steps, to be printed."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, partialmethod
from typing import Any, NamedTuple, NoReturn, get_args, get_origin

from vmapnets._rules.language import FUNCTIONS, kind_of

# Python's name for each operator, and NumPy's.
_OPERATORS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "rshift": "right_shift",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
}
_COMPARISONS = {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
}


@dataclass(frozen=True, eq=False)
class Symbol:
    trace: "Trace"
    name: str
    kind: str  # as in `language.py`

    def __bool__(self) -> NoReturn:
        raise TypeError("A rule may not branch on a number. Use xp.where.")

    def __neg__(self) -> "Symbol":
        return self.trace.apply("negative", self)

    def _on_the_left(self, function: str, other: "Operand") -> "Symbol":
        return self.trace.apply(function, self, other)

    def _on_the_right(self, function: str, other: "Operand") -> "Symbol":
        return self.trace.apply(function, other, self)


for _name, _function in (_OPERATORS | _COMPARISONS).items():
    setattr(Symbol, f"__{_name}__", partialmethod(Symbol._on_the_left, _function))
for _name, _function in _OPERATORS.items():
    setattr(Symbol, f"__r{_name}__", partialmethod(Symbol._on_the_right, _function))

Operand = Symbol | float | int


class Step(NamedTuple):
    result: Symbol
    function: str  # its name in NumPy
    operands: tuple[Operand, ...]
    kind: str  # of the numbers among them


class Trace:
    """One rule, run once. It is the rule's `xp` as well."""

    def __init__(self, rule: Callable[..., Any]) -> None:
        self.steps: list[Step] = []
        parameters = inspect.signature(rule).parameters.values()
        given = [self._argument(parameter.name, parameter.annotation) for parameter in parameters]
        self.arguments, self.results = list(_symbols(given)), list(_symbols(rule(*given)))

    def __getattr__(self, function: str) -> Callable[..., Symbol]:
        if function not in FUNCTIONS:
            raise AttributeError(f"A rule may not use xp.{function}, which not every engine has.")
        return partial(self.apply, function)

    def apply(self, function: str, *operands: Operand) -> Symbol:
        numbers = operands[1:] if function == "where" else operands
        kinds = [operand.kind for operand in numbers if isinstance(operand, Symbol)]
        kind = kinds[0] if kinds else "f4" if isinstance(numbers[0], float) else "u4"
        gives = (
            "?" if function in _COMPARISONS.values() else "f4" if function == "float32" else kind
        )
        result = Symbol(self, f"t{len(self.steps)}", gives)
        self.steps.append(Step(result, function, operands, kind))
        return result

    def steps_to(self, results: list[Symbol]) -> list[Step]:
        """Without those that only other results need."""
        needed, kept = {result.name for result in results}, []
        for step in reversed(self.steps):
            if step.result.name in needed:
                needed.update(symbol.name for symbol in _symbols(step.operands))
                kept.append(step)
        return kept[::-1]

    def _argument(self, name: str, annotation: Any) -> Any:
        if hasattr(annotation, "_fields"):  # a record, such as Progress
            fields = annotation.__annotations__.items()
            return annotation(*(self._argument(f"{name}_{n}", kind) for n, kind in fields))
        if get_origin(annotation) is tuple:
            kinds = enumerate(get_args(annotation))
            return tuple(self._argument(f"{name}{i}", kind) for i, kind in kinds)
        return self if kind_of(annotation) == "xp" else Symbol(self, name, kind_of(annotation))


def _symbols(value: object) -> Iterator[Symbol]:
    if isinstance(value, Symbol):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _symbols(item)
