"""Activations and dropout. Each activation returns its value and its slope."""

from typing import Any

from vmapnets._engines.fused.compiling import inline, step
from vmapnets._engines.fused.functions import tanh
from vmapnets._engines.fused.memory import floats, get, layer_at, load, store, words
from vmapnets._engines.fused.simd import maximum, splat, where
from vmapnets._engines.host import LANES
from vmapnets._hashing import dropout_draw
from vmapnets._settings.mlp import ACTIVATIONS

RELU, LEAKY_RELU, TANH, SIGMOID, GELU, SILU = range(len(ACTIVATIONS))

_GELU_LINEAR = 0.7978845608028654  # sqrt(2 / π)
_GELU_CUBIC = _GELU_LINEAR * 0.044715


@inline
def _activation(kind: int, z: Any) -> tuple[Any, Any]:
    if kind == RELU:
        return maximum(z, 0.0), where(z > 0.0, 1.0, 0.0)
    if kind == LEAKY_RELU:
        slope = where(z < 0.0, 0.01, 1.0)
        return z * slope, slope
    if kind == TANH:
        value = tanh(z)
        return value, 1.0 - value * value
    if kind == GELU:
        square = z * z
        gate = 0.5 + 0.5 * tanh(z * (_GELU_LINEAR + _GELU_CUBIC * square))
        value = z * gate
        return value, gate + (value - value * gate) * (2 * _GELU_LINEAR + 6 * _GELU_CUBIC * square)
    gate = 0.5 + 0.5 * tanh(0.5 * z)
    if kind == SIGMOID:
        return gate, gate - gate * gate
    value = z * gate  # SILU
    return value, gate + value - value * gate


@inline
def _apply(kind: int, pack: Any, layer: Any, vectors: int, training: bool, drops: bool) -> None:
    values, slopes, pitch = floats(layer.above), floats(layer.slope), pack.pitch
    row_keys, unit_keys = words(pack.row_keys), words(layer.keys)
    threshold, scale = get(pack.drop_below), get(pack.keep_scale)
    for unit in range(layer.outputs):
        unit_key = splat(unit_keys[unit])
        for v in range(vectors):
            at = unit * pitch + v * LANES
            value, slope = _activation(kind, load(values, at))
            if drops:
                draw = dropout_draw(load(row_keys, v * LANES), unit_key)
                kept = where(draw >= threshold, scale, 0.0)
                value, slope = value * kept, slope * kept
            store(values, at, value)
            if training:
                store(slopes, at, slope)


@step
def activate(pack: Any, index: int, vectors: int, training: bool, drops: bool) -> None:
    """Turn the sums of a hidden layer into its values, in place."""
    layer, kind = layer_at(pack.layers, index), pack.activation
    # The dearest get a loop of their own, with no branch inside.
    if kind == TANH:
        _apply(TANH + 0, pack, layer, vectors, training, drops)
    elif kind == GELU:
        _apply(GELU + 0, pack, layer, vectors, training, drops)
    else:
        _apply(kind, pack, layer, vectors, training, drops)
