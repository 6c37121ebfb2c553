"""Defines the small language of rules, the formulas that every engine runs.

A rule is a plain function of numbers, with no loop and no branch on them. It uses Python's
operators and the FUNCTIONS of its last argument `xp`, which is `numpy`, `jax.numpy`, the module
`_engines/fused/kernel/xp.py`, or a `Trace` from `translation.py`. It may call another rule. Each
result must be computed from an argument: for a constant, use `xp.ones_like`.
"""

from typing import Annotated, Any

# A value is a NumPy or JAX array, a vector of the fused kernel or a symbol, of the dtype given.
Real = Annotated[Any, "f4"]
Count = Annotated[Any, "u4"]
Flag = Annotated[Any, "?"]
Xp = Annotated[Any, "xp"]

FUNCTIONS = (
    *("where", "maximum", "minimum", "abs", "sqrt", "ones_like", "float32"),
    *("exp", "expm1", "log", "log1p", "tanh", "sin", "cos"),
)


def kind_of(annotation: Any) -> str:
    """Return the string that one of the four types above is annotated with."""
    return annotation.__metadata__[0]
