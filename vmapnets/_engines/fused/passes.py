"""The forward and the backward pass over the columns that were gathered."""

from typing import Any

from vmapnets._engines.fused.activations import RELU, activate
from vmapnets._engines.fused.compiling import inline, step
from vmapnets._engines.fused.host import LANES
from vmapnets._engines.fused.layout import row_major_stride
from vmapnets._engines.fused.memory import floats, layer_at, load, store, transpose_block
from vmapnets._engines.fused.products import GATE, PLAIN, RECTIFY, SCALE, Product, multiply
from vmapnets._engines.fused.simd import splat, total


@step
def forward(pack: Any, vectors: int, training: bool, drops: bool) -> None:
    lanewise, pitch = pack.lanewise != 0, pack.pitch
    in_product = pack.activation == RELU and not drops
    for index in range(pack.depth):
        layer, hidden = layer_at(pack.layers, index), index < pack.depth - 1
        sums = Product(
            layer.outputs, vectors, layer.inputs + 1,
            layer.weights, LANES if lanewise else 1, layer.stride,
            layer.below, pitch,
            layer.above, pitch,
            0, RECTIFY if hidden and in_product else PLAIN, 0,
        )  # fmt: skip
        multiply(sums, lanewise)
        if hidden and not in_product:
            activate(pack, index, vectors, training, drops)


@step
def backward(pack: Any, vectors: int, drops: bool, add: int) -> None:
    """Fill each layer's gradient, or add to it, from the gradient at the outputs."""
    lanewise, pitch = pack.lanewise != 0, pack.pitch
    in_product = pack.activation == RELU and not drops
    for index in range(pack.depth - 1, -1, -1):
        layer = layer_at(pack.layers, index)
        if layer.narrow:
            _gradient_by_dots(layer, vectors, pitch, lanewise, add)
        else:
            _gradient_by_product(pack, layer, vectors, add)
        if index > 0:
            under = layer_at(pack.layers, index - 1)
            delta = Product(
                layer.inputs, vectors, layer.outputs,
                layer.weights, layer.stride, LANES if lanewise else 1,
                layer.delta, pitch,
                under.delta, pitch,
                0, GATE if in_product else SCALE, under.above if in_product else under.slope,
            )  # fmt: skip
            multiply(delta, lanewise)


@inline
def _gradient_by_product(pack: Any, layer: Any, vectors: int, add: int) -> None:
    """The sum runs over columns, so the units of delta are first turned into the vectors."""
    outputs, pitch, stride = layer.outputs, pack.pitch, row_major_stride(layer.outputs)
    for unit in range(0, outputs, LANES):
        for column in range(0, vectors * LANES, LANES):
            source = floats(layer.delta + 4 * (unit * pitch + column))
            target = floats(pack.row_major + 4 * (column * stride + unit))
            transpose_block(source, target, (pitch, stride), (outputs - unit, LANES))
    gradient = Product(
        layer.inputs + 1, (outputs + LANES - 1) // LANES, vectors * LANES,
        layer.below, pitch, 1,
        pack.row_major, stride,
        layer.gradient, layer.stride,
        add, PLAIN, 0,
    )  # fmt: skip
    multiply(gradient, False)


@inline
def _gradient_by_dots(layer: Any, vectors: int, pitch: int, lanewise: bool, add: int) -> None:
    """Three rows of weights at a time, which share the loads of delta and do not wait."""
    rows, stride, gradient = layer.inputs + 1, layer.stride, floats(layer.gradient)
    for unit in range(layer.outputs):
        delta = floats(layer.delta + 4 * unit * pitch)
        for row in range(0, rows, 3):
            first = floats(layer.below + 4 * row * pitch)
            second = floats(layer.below + 4 * min(row + 1, rows - 1) * pitch)
            third = floats(layer.below + 4 * min(row + 2, rows - 1) * pitch)
            a = b = c = splat(0.0)
            for v in range(vectors):
                d = load(delta, v * LANES)
                a += d * load(first, v * LANES)
                b += d * load(second, v * LANES)
                c += d * load(third, v * LANES)
            at = row * stride + (unit * LANES if lanewise else unit)
            _deposit(gradient, at, a, lanewise, add)
            if row + 1 < rows:
                _deposit(gradient, at + stride, b, lanewise, add)
            if row + 2 < rows:
                _deposit(gradient, at + 2 * stride, c, lanewise, add)


@inline
def _deposit(gradient: Any, at: int, sums: Any, lanewise: bool, add: int) -> None:
    if lanewise:
        store(gradient, at, sums + load(gradient, at) if add else sums)
    else:
        gradient[at] = total(sums) + gradient[at] if add else total(sums)
