"""An activation's value alone, so that a prediction pays for no slope."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from vmapnets._arrays import Floats
from vmapnets._rules.tracing import Symbol, Trace


@cache
def value_in_place(rule: Callable[..., Any]) -> Callable[[Floats], Floats]:
    """A function of one array, which it may overwrite.

    On one row a NumPy call costs more than its arithmetic, so the steps are compiled to straight
    Python, with arrays for constants, and with each result in the place of a spent operand.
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
