"""Transposes blocks of LANES × LANES floats in registers, on their way from memory to memory."""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Signature

from vmapnets._engines.fused.kernel.compiling import intrinsic
from vmapnets._engines.fused.kernel.memory import indices_at, read, write
from vmapnets._engines.fused.kernel.simd import (
    FLOATS,
    I64,
    Arguments,
    Builder,
    Context,
    Intrinsic,
    Lowering,
    NumbaType,
    shuffle,
)
from vmapnets._engines.host import LANES


def _transposed(builder: Builder, rows: list[ir.Value]) -> list[ir.Value]:
    """Transpose each 4 × 4 block in its 128 bits, where shuffles are cheap, and then the blocks."""

    def grouped(a: ir.Value, b: ir.Value, picks: tuple[int, ...]) -> ir.Value:
        lanes = [g + p % 4 + LANES * (p // 4) for g in range(0, LANES, 4) for p in picks]
        return shuffle(builder, a, b, lanes)

    result = []
    for a, b, c, d in zip(*[iter(rows)] * 4, strict=True):
        for picks in ((0, 4, 1, 5), (2, 6, 3, 7)):
            upper, lower = grouped(a, b, picks), grouped(c, d, picks)
            result += [grouped(upper, lower, (0, 1, 4, 5)), grouped(upper, lower, (2, 3, 6, 7))]
    for size in (size for size in (4, 8) if size < LANES):
        for i in (i for i in range(LANES) if not i & size):
            a, b = result[i], result[i + size]
            near = [j - size + LANES if j & size else j for j in range(LANES)]
            result[i] = shuffle(builder, a, b, near)
            result[i + size] = shuffle(builder, a, b, [j + size for j in near])
    return result


@intrinsic
def transpose_block(
    context: Context, source: NumbaType, target: NumbaType, strides: NumbaType, shape: NumbaType
) -> Lowering:
    """Transpose LANES × LANES floats.

    Of the source only `shape[0]` rows are read, the rest being zeros, and of the target only
    `shape[1]` rows are written.
    """

    def emit(context: Context, builder: Builder, signature: Signature, args: Arguments) -> None:
        source_stride, target_stride = cgutils.unpack_tuple(builder, args[2])
        rows_in, rows_out = cgutils.unpack_tuple(builder, args[3])
        are_whole = [builder.icmp_signed(">=", n, I64(LANES)) for n in (rows_in, rows_out)]
        with builder.if_else(builder.and_(*are_whole)) as (whole, edge):
            with whole:
                rows = [
                    read(builder, args[0], builder.mul(source_stride, I64(i))) for i in range(LANES)
                ]
                for i, row in enumerate(_transposed(builder, rows)):
                    write(builder, args[1], builder.mul(target_stride, I64(i)), row)
            with edge:
                rows = []
                for i in map(I64, range(LANES)):
                    inside = builder.icmp_signed("<", i, rows_in)
                    offset = builder.select(inside, builder.mul(source_stride, i), I64(0))
                    row = read(builder, args[0], offset)
                    rows.append(builder.select(inside, row, FLOATS.ir(None)))
                for i, row in zip(map(I64, range(LANES)), _transposed(builder, rows), strict=True):
                    with builder.if_then(builder.icmp_signed("<", i, rows_out)):
                        write(builder, args[1], builder.mul(target_stride, i), row)

    pair = types.UniTuple(types.int64, 2)
    return types.none(source, target, pair, pair), emit


@intrinsic
def transpose_rows(
    context: Context,
    source: NumbaType,
    indices: NumbaType,
    target: NumbaType,
    strides: NumbaType,
    count: NumbaType,
) -> Lowering:
    """Transpose a vector from each of the rows at LANES indices, and write the first `count`."""

    def emit(context: Context, builder: Builder, signature: Signature, args: Arguments) -> None:
        source_stride, target_stride = cgutils.unpack_tuple(builder, args[3])
        offsets = [builder.mul(index, source_stride) for index in indices_at(builder, args[1])]
        rows = _transposed(builder, [read(builder, args[0], offset) for offset in offsets])
        for i, row in zip(map(I64, range(LANES)), rows, strict=True):
            with builder.if_then(builder.icmp_signed("<", i, args[4])):
                write(builder, args[2], builder.mul(target_stride, i), row)

    return types.none(source, indices, target, types.UniTuple(types.int64, 2), types.int64), emit


def _lanes_copy(inward: bool) -> Intrinsic:
    """Make `f(addresses, skip, block)`, which transposes between a block and LANES vectors.

    Each vector lies `skip` bytes past one of the addresses. If two lanes have the same address, the
    first one is what stays written there.
    """

    def emit(context: Context, builder: Builder, signature: Signature, args: Arguments) -> None:
        addresses, skip, block = args
        starts = (builder.load(builder.gep(addresses, [I64(i)])) for i in range(LANES))
        outside = [(builder.inttoptr(builder.add(at, skip), block.type), I64(0)) for at in starts]
        inside = [(block, I64(i * LANES)) for i in range(LANES)]
        sources, targets = (outside, inside) if inward else (inside, outside)
        rows = _transposed(builder, [read(builder, *place) for place in sources])
        for (pointer, offset), row in reversed(list(zip(targets, rows, strict=True))):
            write(builder, pointer, offset, row)

    return intrinsic(
        lambda context, addresses, skip, block: (types.none(addresses, types.int64, block), emit)
    )


into_lanes, out_of_lanes = _lanes_copy(inward=True), _lanes_copy(inward=False)
