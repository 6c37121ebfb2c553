"""Activations and dropout."""

from vmapnets._engines.fused.compiling import inline, step
from vmapnets._engines.fused.layout import Layer, Pack
from vmapnets._engines.fused.memory import floats, get, layer_at, load, store, words
from vmapnets._engines.fused.rules import activation
from vmapnets._engines.fused.simd import splat, where
from vmapnets._engines.host import LANES
from vmapnets._rules.activations import ACTIVATIONS
from vmapnets._rules.hashing import dropout_draw

# ReLU is part of the product unless units are dropped. The other two get loops of their own.
RELU, TANH, GELU = (list(ACTIVATIONS).index(name) for name in ("relu", "tanh", "gelu"))


@inline
def _apply(kind: int, pack: Pack, layer: Layer, vectors: int, training: bool, drops: bool) -> None:
    values, slopes, pitch = floats(layer.above), floats(layer.slope), pack.pitch
    row_keys, unit_keys = words(pack.row_keys), words(layer.keys)
    threshold, scale = get(pack.drop_below), get(pack.keep_scale)
    for unit in range(layer.outputs):
        unit_key = splat(unit_keys[unit])
        for v in range(vectors):
            at = unit * pitch + v * LANES
            value, slope = activation(kind, load(values, at))
            if drops:
                draw = dropout_draw(load(row_keys, v * LANES), unit_key)
                kept = where(draw >= threshold, scale, 0.0)
                value, slope = value * kept, slope * kept
            store(values, at, value)
            if training:
                store(slopes, at, slope)


@step
def activate(pack: Pack, index: int, vectors: int, training: bool, drops: bool) -> None:
    """Turn the sums of a hidden layer into its values, in place."""
    layer, kind = layer_at(pack.layers, index), pack.activation
    # The dearest get a loop of their own, with no branch inside.
    if kind == TANH:
        _apply(TANH, pack, layer, vectors, training, drops)
    elif kind == GELU:
        _apply(GELU, pack, layer, vectors, training, drops)
    else:
        _apply(kind, pack, layer, vectors, training, drops)
