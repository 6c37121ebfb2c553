"""Translates rules into C, which is valid CUDA C++ too, and into straight-line NumPy.

A rule is first run on symbols, which records its steps. Its C function takes the rule's arguments,
with tuples flattened, and then a pointer for each result. The file that includes the C text must
define `RULE`, for example as `static __device__ inline`.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial, partialmethod
from typing import Any, NamedTuple, NoReturn, get_args, get_origin

import numpy as np

from vmapnets._rules import schedules, stopping
from vmapnets._rules.activations import ACTIVATIONS
from vmapnets._rules.language import FUNCTIONS, kind_of
from vmapnets._rules.losses import LINKS, RULES, LossKind
from vmapnets._util.arrays import Floats

# These tables map Python's name for each operator to NumPy's.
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

# Each key names a C function whose first argument is the index of the rule to run.
CHOICES: dict[str, Iterable[Callable[..., Any]]] = {
    "activation": ACTIVATIONS.values(),
    "pointwise_loss": RULES[LossKind.POINTWISE],
    "paired_loss": RULES[LossKind.PAIRED],
    "link": LINKS,
    "schedule": schedules.SCHEDULES.values(),
}
SINGLE_RULES: list[Callable[..., Any]] = [schedules.stage, stopping.is_active, stopping.close_epoch]

_TYPES = {"f4": "float", "u4": "unsigned", "?": "bool"}
# A function that is not listed here becomes C's float function of that name, such as `expf`.
_EXPRESSIONS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "floor_divide": "{0} / {1}",  # This and the next two are only for counts.
    "remainder": "{0} % {1}",
    "right_shift": "{0} >> {1}",
    "negative": "-{0}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "equal": "{0} == {1}",
    "where": "{0} ? {1} : {2}",
    "maximum": "{0} < {1} ? {1} : {0}",  # This keeps a NaN in {0}, which fmaxf would hide.
    "minimum": "{0} > {1} ? {1} : {0}",
    "abs": "fabsf({0})",
    "ones_like": "1",
    "float32": "(float){0}",
}


@dataclass(frozen=True, eq=False)
class Symbol:
    trace: "Trace"
    name: str
    kind: str  # the dtype: "f4", "u4" or "?"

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
    function: str  # the function's name in NumPy
    operands: tuple[Operand, ...]
    kind: str  # the dtype of the operands, apart from the condition of a `where`


class Trace:
    """The steps that a rule takes when it is run on symbols. A trace is also the rule's `xp`."""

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
        result_kind = "f4" if function == "float32" else kind
        is_comparison = function in _COMPARISONS.values()
        result = Symbol(self, f"t{len(self.steps)}", "?" if is_comparison else result_kind)
        self.steps.append(Step(result, function, operands, kind))
        return result

    def steps_to(self, results: list[Symbol]) -> list[Step]:
        """Return the steps that these results depend on."""
        needed, kept = {result.name for result in results}, []
        for step in reversed(self.steps):
            if step.result.name in needed:
                needed.update(symbol.name for symbol in _symbols(step.operands))
                kept.append(step)
        return kept[::-1]

    def _argument(self, name: str, annotation: Any) -> Any:
        if hasattr(annotation, "_fields"):  # a named tuple, such as Progress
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


def source() -> str:
    """Return every rule as C. Names begin with `rule_`, as C already has `tanh` and `link`."""
    parts = [function(rule) for rule in SINGLE_RULES]
    for name, rules in CHOICES.items():
        parts += [*map(function, rules), _choice(name, list(rules))]
    return "\n".join(parts)


def function(rule: Callable[..., Any]) -> str:
    """Return the definition of one rule as a C function."""
    trace = Trace(rule)
    lines = [_statement(step) for step in trace.steps_to(trace.results)]
    lines += [f"*result{i} = {result.name};" for i, result in enumerate(trace.results)]
    return _definition(rule.__name__, _parameters(trace), lines)


def _choice(name: str, rules: list[Callable[..., Any]]) -> str:
    parameters = _parameters(Trace(rules[0]))
    passed = ", ".join(parameters)
    cases = [f"  case {i}: rule_{rule.__name__}({passed}); break;" for i, rule in enumerate(rules)]
    return _definition(name, {"which": "unsigned"} | parameters, ["switch (which) {", *cases, "}"])


def _parameters(trace: Trace) -> dict[str, str]:
    given = {argument.name: _TYPES[argument.kind] for argument in trace.arguments}
    return given | {f"result{i}": f"{_TYPES[r.kind]}*" for i, r in enumerate(trace.results)}


def _definition(name: str, parameters: dict[str, str], lines: list[str]) -> str:
    head = ", ".join(f"{kind} {parameter}" for parameter, kind in parameters.items())
    return "\n  ".join([f"RULE void rule_{name}({head}) {{", *lines]) + "\n}\n"


def _statement(step: Step) -> str:
    expression = _EXPRESSIONS.get(step.function, step.function + "f({0})")
    operands = (_operand(operand, step.kind) for operand in step.operands)
    return f"{_TYPES[step.result.kind]} {step.result.name} = {expression.format(*operands)};"


def _operand(operand: Operand, kind: str) -> str:
    if isinstance(operand, Symbol):
        return operand.name
    if kind != "f4":
        return f"{int(operand)}u"
    if math.isinf(operand):  # NVRTC has no <math.h>, and so no INFINITY.
        return f"({math.copysign(1, operand)}f / 0.0f)"
    return f"{float(operand)!r}f"


@cache
def value_in_place(rule: Callable[..., Any]) -> Callable[[Floats], Floats]:
    """Return a NumPy function for an activation's value without its slope, for prediction.

    The function may overwrite its argument. On one row a NumPy call costs more than its arithmetic,
    so constants are made arrays in advance, and each result overwrites an operand that is spent.
    """
    trace = Trace(rule)
    (argument,), value = trace.arguments, trace.results[0]
    steps, names, lines = trace.steps_to([value]), dict[str, Any](), []
    last_use = {o.name: step for step in steps for o in step.operands if isinstance(o, Symbol)}
    for step in steps:
        function = names[step.function] = getattr(np, step.function)
        operands, spent = [], []
        for operand in step.operands:
            if isinstance(operand, Symbol):
                operands.append(operand.name)
                if last_use[operand.name] is step and operand.kind == step.result.kind:
                    spent.append(f"out={operand.name}")
            else:
                operands.append(f"constant{len(names)}")
                names[operands[-1]] = np.array(operand, step.kind)
        operands += spent[:1] if isinstance(function, np.ufunc) else []
        lines.append(f"{step.result.name} = {step.function}({', '.join(operands)})")
    exec("\n    ".join([f"def value({argument.name}):", *lines, f"return {value.name}"]), names)
    return names["value"]
