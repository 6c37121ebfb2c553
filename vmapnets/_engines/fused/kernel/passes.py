"""Runs the forward pass, with activations and dropout, and the backward pass over a chunk."""

from vmapnets._engines.fused.kernel.compiling import inline, step
from vmapnets._engines.fused.kernel.lookups import add_up, scatter
from vmapnets._engines.fused.kernel.memory import (
    floats,
    get,
    layer_at,
    load,
    store,
    transpose_block,
    words,
)
from vmapnets._engines.fused.kernel.products import (
    GATE,
    PLAIN,
    RECTIFY,
    SCALE,
    Matrix,
    Product,
    multiply,
    multiply_lanewise,
)
from vmapnets._engines.fused.kernel.rules import activation
from vmapnets._engines.fused.kernel.simd import splat, total, where
from vmapnets._engines.fused.records import LANEWISE_PITCH, Layer, Pack, row_major_stride
from vmapnets._engines.host import LANES
from vmapnets._rules.activations import ACTIVATIONS
from vmapnets._rules.hashing import dropout_draw

# ReLU is applied inside the product unless units are dropped.
RELU, TANH, GELU = (list(ACTIVATIONS).index(name) for name in ("relu", "tanh", "gelu"))


@inline
def _by_unit(pack: Pack, address: int) -> Matrix:
    return Matrix(address, pack.pitch, LANES)


@inline
def _in_lanes(address: int) -> Matrix:
    """Return the values of a lanewise pack as a Matrix. Its constant strides need no registers."""
    return Matrix(address, LANEWISE_PITCH, LANES)


@step
def forward(pack: Pack, vectors: int, training: bool, drops: bool) -> None:
    in_product = pack.activation == RELU and not drops
    for index in range(pack.depth):
        layer, hidden = layer_at(pack.layers, index), index < pack.depth - 1
        rectifies, depth = hidden and in_product and layer.terms > 0, layer.terms
        finish, looks_up = RECTIFY if rectifies else PLAIN, int(depth <= layer.inputs)
        if pack.lanewise:
            x, out = _in_lanes(layer.below), _in_lanes(layer.above)
            W = Matrix(layer.weights, LANES, layer.stride)
            multiply_lanewise(Product(layer.outputs, vectors, depth, W, x, out, 0, finish, 0))
        else:
            x, out = _by_unit(pack, layer.below), _by_unit(pack, layer.above)
            W = Matrix(layer.weights, 1, layer.stride)
            if looks_up:
                add_up(pack, layer, vectors)
            multiply(Product(layer.outputs, vectors, depth, W, x, out, looks_up, finish, 0))
        if hidden and not rectifies:
            _activate(pack, index, vectors, training, drops)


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
def _activate(pack: Pack, index: int, vectors: int, training: bool, drops: bool) -> None:
    """Turn the sums of a hidden layer into its values, in place."""
    layer, kind = layer_at(pack.layers, index), pack.activation
    # The most expensive activations get a loop of their own, with no branch inside.
    if kind == TANH:
        _apply(TANH, pack, layer, vectors, training, drops)
    elif kind == GELU:
        _apply(GELU, pack, layer, vectors, training, drops)
    else:
        _apply(kind, pack, layer, vectors, training, drops)


@step
def backward(pack: Pack, vectors: int, drops: bool, add: int) -> None:
    """Fill each layer's gradient, or add to it, from the gradient at the outputs."""
    in_product = pack.activation == RELU and not drops
    for index in range(pack.depth - 1, -1, -1):
        layer = layer_at(pack.layers, index)
        if pack.lanewise:
            _gradient_lanewise(layer, vectors, add)
        else:
            _gradient(pack, layer, vectors, add)
        if index == 0:
            break
        under, depth = layer_at(pack.layers, index - 1), layer.outputs
        finish, other = GATE if in_product else SCALE, under.above if in_product else under.slope
        if pack.lanewise:
            delta, out = _in_lanes(layer.delta), _in_lanes(under.delta)
            W = Matrix(layer.weights, layer.stride, LANES)
            multiply_lanewise(
                Product(layer.inputs, vectors, depth, W, delta, out, 0, finish, other)
            )
        else:
            delta, out = _by_unit(pack, layer.delta), _by_unit(pack, under.delta)
            W = Matrix(layer.weights, layer.stride, 1)
            multiply(Product(layer.inputs, vectors, depth, W, delta, out, 0, finish, other))


@inline
def _gradient_lanewise(layer: Layer, vectors: int, add: int) -> None:
    x, delta = _in_lanes(layer.below), Matrix(layer.delta, LANES, LANEWISE_PITCH)
    out = Matrix(layer.gradient, layer.stride, LANES)
    multiply_lanewise(
        Product(layer.inputs + 1, layer.outputs, vectors, x, delta, out, add, PLAIN, 0)
    )


@inline
def _gradient(pack: Pack, layer: Layer, vectors: int, add: int) -> None:
    looks_up = layer.terms <= layer.inputs
    if looks_up or not layer.narrow:
        _transpose_delta(pack, layer, vectors)
    if looks_up:
        scatter(pack, layer, vectors, add)
    if layer.narrow:
        _gradient_by_dots(layer, vectors, pack.pitch, add)
    else:
        _gradient_by_product(pack, layer, vectors, add)


@step
def _transpose_delta(pack: Pack, layer: Layer, vectors: int) -> None:
    """Transpose delta into `row_major`, since the gradient's product wants units in a vector."""
    outputs, pitch, stride = layer.outputs, pack.pitch, row_major_stride(layer.outputs)
    for unit in range(0, outputs, LANES):
        source, target = layer.delta + 4 * unit * pitch, pack.row_major + 4 * unit
        for v in range(vectors):
            corners = floats(source + 4 * v * LANES), floats(target + 4 * v * LANES * stride)
            transpose_block(corners[0], corners[1], (pitch, stride), (outputs - unit, LANES))


@step
def _gradient_by_product(pack: Pack, layer: Layer, vectors: int, add: int) -> None:
    outputs, pitch, stride = layer.outputs, pack.pitch, row_major_stride(layer.outputs)
    x, delta = Matrix(layer.below, pitch, 1), Matrix(pack.row_major, stride, LANES)
    out, columns = Matrix(layer.gradient, layer.stride, LANES), (outputs + LANES - 1) // LANES
    multiply(Product(layer.terms, columns, vectors * LANES, x, delta, out, add, PLAIN, 0))


@step
def _gradient_by_dots(layer: Layer, vectors: int, pitch: int, add: int) -> None:
    """Find the gradient of a layer too narrow for a vector. Three rows share each load of delta."""
    last, stride, below = layer.terms - 1, layer.stride, layer.below
    for unit in range(layer.outputs):
        delta, gradient = floats(layer.delta + 4 * unit * pitch), floats(layer.gradient + 4 * unit)
        for i in range(0, last + 1, 3):
            j, k = min(i + 1, last), min(i + 2, last)
            a = b = c = splat(0.0)
            for v in range(vectors):
                d = load(delta, v * LANES)
                a += d * load(floats(below + 4 * i * pitch), v * LANES)
                b += d * load(floats(below + 4 * j * pitch), v * LANES)
                c += d * load(floats(below + 4 * k * pitch), v * LANES)
            sums = total(a), total(b), total(c)
            if add:
                before = gradient[i * stride], gradient[j * stride], gradient[k * stride]
                sums = sums[0] + before[0], sums[1] + before[1], sums[2] + before[2]
            gradient[i * stride], gradient[j * stride], gradient[k * stride] = sums
