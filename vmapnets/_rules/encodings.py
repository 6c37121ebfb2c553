"""The bounds that the encodings of numbers put on a value, once it is shifted and scaled."""

from vmapnets._rules.language import Real, Xp

_BOUND = 3.0  # in ranges between the quartiles: four standard deviations of a normal column
_FLAT = 1e6  # beyond it `squash` no longer changes in float32, and the square could overflow


def squash(x: Real, xp: Xp) -> Real:
    """Nearly `x` itself around zero. It is the smooth clipping of RealMLP (Holzmüller et al.)."""
    x = xp.minimum(xp.maximum(x, -_FLAT), _FLAT)
    return x / xp.sqrt(1.0 + x * x * _BOUND**-2)


def ramp(x: Real, xp: Xp) -> Real:
    return xp.minimum(xp.maximum(x, 0.0), 1.0)
