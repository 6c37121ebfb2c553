"""What a rule is written in.

A rule is a plain function of numbers, with no loop and no branch on them. It uses Python's
operators and the FUNCTIONS of its last argument `xp`, which is `numpy`, `jax.numpy`, the kernel's
`fused/kernel/xp.py`, or a `Trace`. It may call another rule. Each result must be worked out from an
argument: for a constant, use `xp.ones_like`.
"""

from typing import Annotated, Any

# A value may be an array of NumPy or JAX, a vector of the kernel, or a symbol. The texts are its
# type in NumPy.
Real = Annotated[Any, "f4"]
Count = Annotated[Any, "u4"]
Flag = Annotated[Any, "?"]
Xp = Annotated[Any, "xp"]

FUNCTIONS = (
    *("where", "maximum", "minimum", "abs", "sqrt", "ones_like", "float32"),
    *("exp", "expm1", "log", "log1p", "tanh", "sin", "cos"),
)


def kind_of(annotation: Any) -> str:
    """The text of one of the four types above."""
    return annotation.__metadata__[0]
