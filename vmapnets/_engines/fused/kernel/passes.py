"""Runs the forward pass, with activations and dropout, and the backward pass over a chunk."""

from collections.abc import Callable

from vmapnets._engines.fused.kernel import calls, xp
from vmapnets._engines.fused.kernel.compiling import inline, step
from vmapnets._engines.fused.kernel.memory import (
    floats,
    get,
    layer_at,
    load,
    store,
    words,
)
from vmapnets._engines.fused.kernel.products import (
    GATE,
    PLAIN,
    RECTIFY,
    SCALE,
    Matrix,
    Product,
    lanewise_product,
    wide_product,
)
from vmapnets._engines.fused.kernel.records import LANEWISE_PITCH, Layer, Pack, row_major_stride
from vmapnets._engines.fused.kernel.simd import splat, total, where
from vmapnets._engines.fused.kernel.transposes import transpose_block
from vmapnets._engines.host import LANES
from vmapnets._rules.activations import ACTIVATIONS
from vmapnets._rules.hashing import dropout_draw

RELU = list(ACTIVATIONS).index("relu")  # It is applied inside the product unless units are dropped.

# Each use of a product has its own copy, with only the finishes that it needs.
_forward_wide = wide_product(PLAIN, RECTIFY)
_backward_wide, _gradient_wide = wide_product(GATE, SCALE), wide_product(PLAIN)
_forward_in_lanes = lanewise_product(PLAIN, RECTIFY, has_bias=True)
_backward_in_lanes, _gradient_in_lanes = lanewise_product(GATE, SCALE), lanewise_product(PLAIN)


@inline
def _by_unit(pack: Pack, address: int) -> Matrix:
    return Matrix(address, pack.pitch, LANES)


@inline
def _in_lanes(address: int) -> Matrix:
    """Return the values of a lanewise pack as a Matrix. Its constant strides need no registers."""
    return Matrix(address, LANEWISE_PITCH, LANES)


@step
def forward_wide(pack: Pack, vectors: int, training: bool, drops: bool) -> None:
    in_product = pack.activation == RELU and not drops
    for index in range(pack.depth):
        layer, hidden = layer_at(pack.layers, index), index < pack.depth - 1
        rectifies, depth = hidden and in_product and layer.terms > 0, layer.terms
        finish, looks_up = RECTIFY if rectifies else PLAIN, int(depth <= layer.inputs)
        x, out = _by_unit(pack, layer.below), _by_unit(pack, layer.above)
        W = Matrix(layer.weights, 1, layer.stride)
        if looks_up:
            calls.add_picked_rows(pack, layer, vectors)
        _forward_wide(Product(layer.outputs, vectors, depth, W, x, out, looks_up, finish, 0))
        if hidden and not rectifies:
            calls.activate(pack, layer, vectors, training, drops)


@step
def forward_lanewise(pack: Pack, vectors: int, training: bool, drops: bool) -> None:
    in_product = pack.activation == RELU and not drops
    for index in range(pack.depth):
        layer, hidden = layer_at(pack.layers, index), index < pack.depth - 1
        finish = RECTIFY if hidden and in_product else PLAIN
        x, out = _in_lanes(layer.below), _in_lanes(layer.above)
        W = Matrix(layer.weights, LANES, layer.stride)
        _forward_in_lanes(Product(layer.outputs, vectors, layer.inputs, W, x, out, 0, finish, 0))
        if hidden and not in_product:
            calls.activate(pack, layer, vectors, training, drops)


def activation_pass(name: str) -> Callable[..., None]:
    """Return `calls.activate` for the activation of this name."""
    rule = ACTIVATIONS[name]  # type: ignore[index]

    @step
    def activate(pack: Pack, layer: Layer, vectors: int, training: bool, drops: bool) -> None:
        values, slopes, pitch = floats(layer.above), floats(layer.slope), pack.pitch
        row_keys, unit_keys = words(pack.row_keys), words(layer.keys)
        threshold, scale = get(pack.drop_below), get(pack.keep_scale)
        for unit in range(layer.outputs):
            unit_key = splat(unit_keys[unit])
            for v in range(vectors):
                at = unit * pitch + v * LANES
                value, slope = rule(load(values, at), xp)
                if drops:
                    draw = dropout_draw(load(row_keys, v * LANES), unit_key)
                    kept = where(draw >= threshold, scale, 0.0)
                    value, slope = value * kept, slope * kept
                store(values, at, value)
                if training:
                    store(slopes, at, slope)

    return activate


@inline
def _slope_of(pack: Pack, under: Layer, drops: bool) -> tuple[int, int]:
    """Return how the backward product applies this layer's slope, and the matrix that has it."""
    return (GATE, under.above) if pack.activation == RELU and not drops else (SCALE, under.slope)


@step
def backward_wide(pack: Pack, vectors: int, drops: bool, add: int) -> None:
    for index in range(pack.depth - 1, -1, -1):
        layer = layer_at(pack.layers, index)
        looks_up = layer.terms <= layer.inputs
        if looks_up or not layer.narrow:
            _transpose_delta(pack, layer, vectors)
        if looks_up:
            calls.scatter(pack, layer, vectors, add)
        if layer.narrow:
            _gradient_by_dots(layer, vectors, pack.pitch, add)
        else:
            _gradient_by_product(pack, layer, vectors, add)
        if index:
            under = layer_at(pack.layers, index - 1)
            finish, other = _slope_of(pack, under, drops)
            delta, out = _by_unit(pack, layer.delta), _by_unit(pack, under.delta)
            W = Matrix(layer.weights, layer.stride, 1)
            _backward_wide(
                Product(layer.inputs, vectors, layer.outputs, W, delta, out, 0, finish, other)
            )


@step
def backward_lanewise(pack: Pack, vectors: int, drops: bool, add: int) -> None:
    for index in range(pack.depth - 1, -1, -1):
        layer = layer_at(pack.layers, index)
        inputs, outputs = layer.inputs, layer.outputs
        x, delta = _in_lanes(layer.below), Matrix(layer.delta, LANES, LANEWISE_PITCH)
        out = Matrix(layer.gradient, layer.stride, LANES)
        _gradient_in_lanes(Product(inputs + 1, outputs, vectors, x, delta, out, add, PLAIN, 0))
        if index:
            under = layer_at(pack.layers, index - 1)
            finish, other = _slope_of(pack, under, drops)
            delta, out = _in_lanes(layer.delta), _in_lanes(under.delta)
            W = Matrix(layer.weights, layer.stride, LANES)
            _backward_in_lanes(Product(inputs, vectors, outputs, W, delta, out, 0, finish, other))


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
    _gradient_wide(Product(layer.terms, columns, vectors * LANES, x, delta, out, add, PLAIN, 0))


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
