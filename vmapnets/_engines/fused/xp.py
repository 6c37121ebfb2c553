"""The `xp` of a rule in the kernel: each of `language.FUNCTIONS`, on vectors."""

from vmapnets._engines.fused.functions import cos, exp, expm1, log, log1p, ones_like, sin, tanh
from vmapnets._engines.fused.simd import absolute as abs
from vmapnets._engines.fused.simd import maximum, minimum, sqrt, where
from vmapnets._engines.fused.simd import to_floats as float32

__all__ = [
    "abs", "cos", "exp", "expm1", "float32", "log", "log1p", "maximum", "minimum", "ones_like",
    "sin", "sqrt", "tanh", "where",
]  # fmt: skip
