"""The bounds that the encodings "robust" and "bins" put on a shifted and scaled value."""

from vmapnets._rules.language import Real, Xp

_BOUND = 3.0  # in interquartile ranges, which is four standard deviations of a normal column
_FLAT = 1e6  # Beyond this value `squash` is flat in float32, and the square could overflow.


def squash(x: Real, xp: Xp) -> Real:
    """Clip smoothly, as RealMLP does (Holzmüller et al.). Values near zero hardly change."""
    x = xp.minimum(xp.maximum(x, -_FLAT), _FLAT)
    return x / xp.sqrt(1.0 + x * x * _BOUND**-2)


def ramp(x: Real, xp: Xp) -> Real:
    return xp.minimum(xp.maximum(x, 0.0), 1.0)
