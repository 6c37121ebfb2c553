"""Serves as the `xp` of a rule in the kernel: it has each of `language.FUNCTIONS` for vectors.

LLVM's elementary functions work on one value at a time, so they are written out here. They are
accurate to a few units in the last place of float32.
"""

import math

from vmapnets._engines.fused.kernel.compiling import inline
from vmapnets._engines.fused.kernel.simd import (
    Lanes,
    bits,
    from_bits,
    maximum,
    minimum,
    splat,
    sqrt,
    where,
)
from vmapnets._engines.fused.kernel.simd import absolute as abs
from vmapnets._engines.fused.kernel.simd import to_floats as float32

__all__ = [
    "abs", "cos", "exp", "expm1", "float32", "log", "log1p", "maximum", "minimum", "ones_like",
    "sin", "sqrt", "tanh", "where",
]  # fmt: skip

_LOG2_E = 1.4426950408889634
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469057e-4  # a multiple of the first is exact
_ROUNDER = 12582912.0  # 1.5 * 2**23: adding it leaves the nearest integer in the low bits
_SQRT_HALF_BITS = 0x3F3504F3
_LARGEST_EXPONENT = 88.0  # it gives the largest power of two that float32 has
# π is split in three. Multiples of the first two parts are exact up to some thousands of turns.
_PI_HIGH = 3.140625
_PI_MIDDLE = 2029 / 2**21
_PI_LOW = math.pi - _PI_HIGH - _PI_MIDDLE


@inline
def exp_parts(x: Lanes) -> tuple[Lanes, Lanes]:
    """Return a power of two `s` and a small `p` with exp(x) = s * (1 + p)."""
    x = minimum(maximum(x, -87.0), _LARGEST_EXPONENT)
    shifted = x * _LOG2_E + _ROUNDER
    k = shifted - _ROUNDER
    r = x - k * _LN2_HIGH - k * _LN2_LOW
    series = 1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))))
    return from_bits((bits(shifted) + 127) << 23), r + r * r * series


@inline
def exp(x: Lanes) -> Lanes:
    """Return exp(x), or zero below -40, where the result would only lead to denormals."""
    scale, part = exp_parts(x)
    return where(x < -40.0, 0.0, where(x > _LARGEST_EXPONENT, math.inf, scale * part + scale))


@inline
def expm1(x: Lanes) -> Lanes:
    scale, part = exp_parts(x)
    return where(x > _LARGEST_EXPONENT, math.inf, scale * part + (scale - 1.0))


@inline
def twice_atanh(s: Lanes) -> Lanes:
    """Return log((1 + s) / (1 - s)), for |s| up to 1/3."""
    u = s * s
    return s * (
        2 + u * (2 / 3 + u * (2 / 5 + u * (2 / 7 + u * (2 / 9 + u * (2 / 11 + u * (2 / 13))))))
    )


@inline
def _log_parts(x: Lanes) -> tuple[Lanes, Lanes]:
    """Return a whole `e` and a small `f` with x = 2**e * (1 + f)."""
    offset = bits(x) + (0x3F800000 - _SQRT_HALF_BITS)
    return float32((offset >> 23) - 127), from_bits((offset & 0x7FFFFF) + _SQRT_HALF_BITS) - 1.0


@inline
def log(x: Lanes) -> Lanes:
    """Return the logarithm of a positive x. Infinity and NaN give NaN."""
    exponent, part = _log_parts(x)
    return exponent * (1 / _LOG2_E) + twice_atanh(part / (part + 2.0)) + x * 0.0


@inline
def log1p(x: Lanes) -> Lanes:
    exponent, part = _log_parts(1.0 + x)
    part = where(exponent == 0.0, x, part)  # x has the digits that adding 1 rounded away
    return exponent * (1 / _LOG2_E) + twice_atanh(part / (part + 2.0)) + x * 0.0


@inline
def tanh(x: Lanes) -> Lanes:
    """Use a rational function fitted to the relative error on [0, 9]. Past 9, tanh rounds to 1."""
    u = minimum(x * x, 81.0)
    above = 1 + u * (0.133839803 + u * (3.49899615e-3 + u * (2.06612638e-5 + u * 1.34198236e-8)))
    below = 1 + u * (0.467173018 + u * (2.58902067e-2 + u * (3.2910385e-4 + u * 7.80473006e-7)))
    # The tails must be exactly ±1: GELU's slope multiplies any remainder by the cube of z.
    return minimum(maximum(x * above / below, -1.0), 1.0)


@inline
def _sine_from(x: Lanes, half_turns: Lanes, parity: Lanes) -> Lanes:
    """Return sin(x - half_turns * π), negated where the last bit of `parity` is set."""
    r = x - half_turns * _PI_HIGH - half_turns * _PI_MIDDLE - half_turns * _PI_LOW
    r = minimum(maximum(r, -1.6), 1.6)  # past 1e7, x no longer tells one turn from the next
    u = r * r
    tail = 1 / 5040 - u * (1 / 362880 - u * (1 / 39916800))
    return from_bits(bits(r * (1 - u * (1 / 6 - u * (1 / 120 - u * tail)))) ^ (bits(parity) << 31))


@inline
def sin(x: Lanes) -> Lanes:
    shifted = x * (1 / math.pi) + _ROUNDER
    return _sine_from(x, shifted - _ROUNDER, shifted)


@inline
def cos(x: Lanes) -> Lanes:
    shifted = (x * (1 / math.pi) + 0.5) + _ROUNDER
    return _sine_from(x, (shifted - _ROUNDER) - 0.5, shifted)


@inline
def ones_like(x: Lanes) -> Lanes:
    return splat(1.0)
