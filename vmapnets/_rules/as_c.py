"""The rules as C, which is valid CUDA C++ too.

Each function takes its rule's arguments, with records spread out, and then a pointer for each
result. The file that includes the text defines `RULE`, such as `static __device__ inline`.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

from vmapnets._rules import schedules, stopping
from vmapnets._rules.activations import ACTIVATIONS
from vmapnets._rules.loss import Form
from vmapnets._rules.losses import LINKS, RULES
from vmapnets._rules.tracing import Operand, Step, Symbol, Trace

# The functions that choose a rule by its place, which they take first.
CHOICES: dict[str, Iterable[Callable[..., Any]]] = {
    "activation": ACTIVATIONS.values(),
    "pointwise_loss": RULES[Form.POINTWISE],
    "paired_loss": RULES[Form.PAIRED],
    "link": LINKS,
    "schedule": schedules.SCHEDULES.values(),
}
SINGLE_RULES: list[Callable[..., Any]] = [schedules.stage, stopping.is_active, stopping.close_epoch]

_TYPES = {"f4": "float", "u4": "unsigned", "?": "bool"}
# Any other is the function of that name for floats, such as `expf`.
_EXPRESSIONS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "floor_divide": "{0} / {1}",  # this and the next two are for counts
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
    "maximum": "{0} < {1} ? {1} : {0}",  # NaN in the first stays, which fmaxf would hide
    "minimum": "{0} > {1} ? {1} : {0}",
    "abs": "fabsf({0})",
    "ones_like": "1",
    "float32": "(float){0}",
}


def source() -> str:
    """Every rule. The names begin with `rule_`, since C has a `tanh` and a `link` of its own."""
    parts = [function(rule) for rule in SINGLE_RULES]
    for name, rules in CHOICES.items():
        parts += [*map(function, rules), _choice(name, list(rules))]
    return "\n".join(parts)


def function(rule: Callable[..., Any]) -> str:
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
    if math.isinf(operand):  # NVRTC has no <math.h>, and so no INFINITY
        return f"({math.copysign(1, operand)}f / 0.0f)"
    return f"{float(operand)!r}f"
