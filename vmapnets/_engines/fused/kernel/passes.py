"""Runs the forward pass, with activations and dropout, and the backward pass over a chunk.

The first layer may look up the rows of its weights that belong to flags, in place of multiplying.
Each column of the pack then has a list of *picks*: their count, the bias, and the flags that are
on. Most rows are picked by no column of a batch. So each vector of the layer's gradient has a
*mark*. An unmarked vector of a looked-up row is zero, and is neither read nor written.
"""

from vmapnets._data.encode.encodings import OFF
from vmapnets._engines.fused.kernel.compiling import inline, step
from vmapnets._engines.fused.kernel.memory import (
    Pointer,
    doubles,
    floats,
    get,
    ints,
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
from vmapnets._engines.fused.kernel.records import (
    LANEWISE_PITCH,
    Layer,
    Pack,
    TableRecord,
    row_major_stride,
)
from vmapnets._engines.fused.kernel.rules import activation
from vmapnets._engines.fused.kernel.simd import any_lane, splat, total, where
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
                _add_picked_rows(pack, layer, vectors)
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
        _scatter(pack, layer, vectors, add)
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


@inline
def _picks(pack: Pack, column: int) -> Pointer:
    return ints(pack.picks + 4 * column * (pack.lookups + 2))


@step
def pick(pack: Pack, table: TableRecord, columns: int) -> None:
    """List the picks of the rows that `slots` names. `layout.packed` lays out `flags`."""
    flags, factor, slots = ints(pack.flags[0]), doubles(pack.x_factor[0]), ints(pack.slots)
    for column in range(columns):
        picks, count, row = _picks(pack, column), 1, table.x + slots[column] * table.x_stride
        picks[1] = layer_at(pack.layers, 0).inputs
        for j in range(pack.lookups if slots[column] >= 0 else 0):
            source, start, last = flags[3 * j], flags[3 * j + 1], flags[3 * j + 2]
            value = doubles(row)[source] if table.x_double else floats(row)[source]
            slot = int(min(max(value + 1.0, 1.0), last)) if value == value else 0
            picks[count + 1] = flag = flags[start + slot]
            count += flag != OFF and factor[flag] != 0.0
        picks[0] = count


@step
def _add_picked_rows(pack: Pack, layer: Layer, vectors: int) -> None:
    """Start the layer's sums with the rows that were picked."""
    weights, outputs, pitch = floats(layer.weights), layer.outputs, pack.pitch
    stride = row_major_stride(outputs)
    for column in range(vectors * LANES):
        picks, sums = _picks(pack, column), floats(pack.row_major + 4 * column * stride)
        for unit in range(0, outputs, LANES):
            total = splat(0.0)
            for k in range(1, picks[0] + 1):
                total += load(weights, picks[k] * layer.stride + unit)
            store(sums, unit, total)
    for column in range(0, vectors * LANES, LANES):
        for unit in range(0, outputs, LANES):
            source = floats(pack.row_major + 4 * (column * stride + unit))
            target = floats(layer.above + 4 * (unit * pitch + column))
            transpose_block(source, target, (stride, pitch), (LANES, outputs - unit))


@inline
def _clear(marks: Pointer, layer: Layer) -> None:
    for first in range(0, layer.size // LANES, LANES):
        if any_lane(load(marks, first) > 0):
            for v in range(first, first + LANES):
                if marks[v]:
                    store(floats(layer.gradient), v * LANES, splat(0.0))
            store(marks, first, splat(0))


@step
def _scatter(pack: Pack, layer: Layer, vectors: int, add: int) -> None:
    """Add each column's delta, which lies in `row_major`, to the gradient of the rows it picked."""
    outputs, stride = layer.outputs, row_major_stride(layer.outputs)
    marks = words(pack.marks)
    if not add:
        _clear(marks, layer)
    for column in range(vectors * LANES):
        picks, delta = _picks(pack, column), floats(pack.row_major + 4 * column * stride)
        for k in range(1, picks[0] + 1):
            start = picks[k] * layer.stride
            gradient = floats(layer.gradient + 4 * start)
            for v in range(start // LANES, (start + outputs - 1) // LANES + 1):
                marks[v] = 1
            if layer.narrow:
                for unit in range(outputs):
                    gradient[unit] += delta[unit]
            else:
                for unit in range(0, outputs, LANES):
                    store(gradient, unit, load(gradient, unit) + load(delta, unit))
