"""The activation functions. Each returns its value and its slope at `z`."""

import math
from collections.abc import Callable
from typing import Literal, get_args

from vmapnets._rules.language import Real, Xp

# Each name is that of a function below.
ActivationName = Literal[
    "relu", "leaky_relu", "tanh", "sigmoid", "gelu", "silu", "elu", "sine", "identity"
]

_GELU_LINEAR = math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715


def relu(z: Real, xp: Xp) -> tuple[Real, Real]:
    return xp.maximum(z, 0.0), xp.where(z > 0.0, 1.0, 0.0)


def leaky_relu(z: Real, xp: Xp) -> tuple[Real, Real]:
    return xp.maximum(z, 0.01 * z), xp.where(z < 0.0, 0.01, 1.0)


def tanh(z: Real, xp: Xp) -> tuple[Real, Real]:
    value = xp.tanh(z)
    return value, 1.0 - value * value


def sigmoid(z: Real, xp: Xp) -> tuple[Real, Real]:
    value = 0.5 + 0.5 * xp.tanh(0.5 * z)
    return value, value - value * value


def gelu(z: Real, xp: Xp) -> tuple[Real, Real]:
    square = z * z
    gate = 0.5 + 0.5 * xp.tanh(z * (_GELU_LINEAR + _GELU_CUBIC * square))
    value = z * gate
    return value, gate + (value - value * gate) * (2 * _GELU_LINEAR + 6 * _GELU_CUBIC * square)


def silu(z: Real, xp: Xp) -> tuple[Real, Real]:
    gate = sigmoid(z, xp)[0]
    value = z * gate
    return value, gate + (value - value * gate)


def elu(z: Real, xp: Xp) -> tuple[Real, Real]:
    below = xp.expm1(xp.minimum(z, 0.0))
    return xp.maximum(z, 0.0) + below, below + 1.0


def sine(z: Real, xp: Xp) -> tuple[Real, Real]:
    return xp.sin(z), xp.cos(z)


def identity(z: Real, xp: Xp) -> tuple[Real, Real]:
    return z, xp.ones_like(z)


ACTIVATIONS: dict[ActivationName, Callable[[Real, Xp], tuple[Real, Real]]] = {
    name: globals()[name] for name in get_args(ActivationName)
}
