"""Between the vectors of a State and a pack's padded buffers."""

from typing import Any

from vmapnets._engines.fused.compiling import step
from vmapnets._engines.fused.host import LANES
from vmapnets._engines.fused.memory import floats, layer_at, load, store, words
from vmapnets._engines.fused.simd import splat
from vmapnets._hashing import dropout_unit_key

WEIGHTS, FIRST, SECOND = range(3)


@step
def copy(pack: Any, lane: int, kind: int, vector: int, inward: bool) -> int:
    """Copy one of a member's WEIGHTS, FIRST or SECOND. Returns the address past `vector`."""
    spacing = LANES if pack.lanewise else 1
    for index in range(pack.depth):
        layer = layer_at(pack.layers, index)
        start = layer.weights if kind == WEIGHTS else layer.first if kind == FIRST else layer.second
        outputs = layer.outputs
        whole = 0 if pack.lanewise else outputs // LANES * LANES
        for row in range(layer.inputs + 1):
            inside, outside = floats(start + 4 * (row * layer.stride + lane)), floats(vector)
            source, target = (outside, inside) if inward else (inside, outside)
            for at in range(0, whole, LANES):
                store(target, at, load(source, at))
            source_step, target_step = (1, spacing) if inward else (spacing, 1)
            for at in range(whole, outputs):
                target[at * target_step] = source[at * source_step]
            vector += 4 * outputs
    return vector


@step
def _fill(address: int, count: int, value: float) -> None:
    for v in range(count // LANES):
        store(floats(address), v * LANES, splat(value))


@step
def open_pack(pack: Any, training: bool) -> None:
    """Bring a pack into the workspace. Padding is zero, and has zero gradient ever after."""
    pack.gathered = 0
    for index in range(pack.depth):
        layer = layer_at(pack.layers, index)
        _fill(layer.weights, layer.size, 0.0)
        _fill(layer.below + 4 * layer.inputs * pack.pitch, pack.chunk * LANES, 1.0)
        if training:
            for address in (layer.gradient, layer.first, layer.second):
                _fill(address, layer.size, 0.0)
            keys = words(layer.keys)
            for unit in range(layer.outputs):
                keys[unit] = unit
            for at in range(0, layer.outputs, LANES):
                store(keys, at, dropout_unit_key(splat(index), load(keys, at)))
    if training:
        exchange(pack, True)
    else:
        for lane in range(pack.members):
            copy(pack, lane, WEIGHTS, pack.saved_best[lane], True)


@step
def exchange(pack: Any, inward: bool) -> None:
    for lane in range(pack.members):
        copy(pack, lane, WEIGHTS, pack.saved_weights[lane], inward)
        second = copy(pack, lane, FIRST, pack.saved_moments[lane], inward)
        copy(pack, lane, SECOND, second, inward)
