"""Loads and stores without bounds checks. Addresses are integers; offsets count values."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.typing import Signature

from vmapnets._engines.fused.kernel.compiling import intrinsic
from vmapnets._engines.fused.kernel.records import LAYER, PACK
from vmapnets._engines.fused.kernel.simd import (
    FLOATS,
    I32,
    I64,
    WORDS,
    Arguments,
    Builder,
    Context,
    Intrinsic,
    Lowering,
    NumbaType,
    call,
    shuffle,
    spread,
)
from vmapnets._engines.host import LANES
from vmapnets._rules.stopping import PROGRESS, Progress

Pointer = Any  # in the kernel, what `floats(address)` and its like give


def _emit_pointer(
    context: Context, builder: Builder, signature: Signature, args: Arguments
) -> ir.Value:
    return builder.inttoptr(args[-1], context.get_value_type(signature.return_type))


def _pointer_to(scalar: NumbaType) -> Intrinsic:
    return intrinsic(lambda context, address: (types.CPointer(scalar)(types.int64), _emit_pointer))


floats, doubles = _pointer_to(types.float32), _pointer_to(types.float64)
octets, words, ints, longs = map(_pointer_to, (types.uint8, types.uint32, types.int32, types.int64))


@intrinsic
def pointer_like(context: Context, pointer: NumbaType, address: NumbaType) -> Lowering:
    return pointer(pointer, types.int64), _emit_pointer


def _record_at(dtype: np.dtype) -> Intrinsic:
    """Make the function `record_at(address, index)` for an array of such records."""

    def emit(context: Context, builder: Builder, signature: Signature, args: Arguments) -> ir.Value:
        start = builder.add(args[0], builder.mul(args[1], I64(dtype.itemsize)))
        return builder.inttoptr(start, context.get_value_type(signature.return_type))

    signature = from_dtype(dtype)(types.int64, types.int64)
    return intrinsic(lambda context, address, index: (signature, emit))


layer_at, pack_at = _record_at(LAYER), _record_at(PACK)


def _vector_at(
    builder: Builder, pointer: ir.Value, offset: ir.Value, vector: ir.VectorType
) -> ir.Value:
    return builder.bitcast(builder.gep(pointer, [offset]), vector.as_pointer())


def read(builder: Builder, pointer: ir.Value, offset: ir.Value, lanes: int = LANES) -> ir.Value:
    vector = ir.VectorType(pointer.type.pointee, lanes)
    return builder.load(_vector_at(builder, pointer, offset, vector), align=4)


def write(builder: Builder, pointer: ir.Value, offset: ir.Value, value: ir.Value) -> None:
    builder.store(value, _vector_at(builder, pointer, offset, value.type), align=4)


def _write_whole(builder: Builder, pointer: ir.Value, offset: ir.Value, value: ir.Value) -> None:
    """Store behind a fence, which keeps a blend from becoming a masked store, slow on AMD."""
    fence = f"llvm.arithmetic.fence.v{LANES}f32"
    fenced = call(builder, fence, FLOATS.ir, builder.bitcast(value, FLOATS.ir))
    write(builder, pointer, offset, fenced)


@intrinsic
def load(context: Context, pointer: NumbaType, offset: NumbaType) -> Lowering:
    kind = FLOATS if pointer.dtype == types.float32 else WORDS
    return kind(pointer, types.int64), lambda context, builder, _, args: read(builder, *args)


@intrinsic
def store(context: Context, pointer: NumbaType, offset: NumbaType, value: NumbaType) -> Lowering:
    signature = types.none(pointer, types.int64, value)
    return signature, lambda context, builder, _, args: _write_whole(builder, *args)


@intrinsic
def get(context: Context, field: NumbaType) -> Lowering:
    """Load a record's field of LANES values as a vector."""

    def emit(context: Context, builder: Builder, signature: Signature, args: Arguments) -> ir.Value:
        return read(builder, context.make_array(field)(context, builder, args[0]).data, I64(0))

    return (FLOATS if field.dtype == types.float32 else WORDS)(field), emit


@intrinsic
def put(context: Context, field: NumbaType, value: NumbaType) -> Lowering:
    def emit(context: Context, builder: Builder, signature: Signature, args: Arguments) -> None:
        array = context.make_array(field)(context, builder, args[0])
        _write_whole(builder, array.data, I64(0), args[1])

    return types.none(field, value), emit


_PROGRESS = types.NamedTuple(
    [FLOATS if PROGRESS[name].kind == "f" else WORDS for name in Progress._fields], Progress
)


def _progress_fields(builder: Builder, pack: ir.Value) -> Iterator[ir.Value]:
    """Yield a pointer to each of the pack's fields of Progress."""
    fields: Any = PACK.fields
    for name, kind in zip(Progress._fields, _PROGRESS, strict=True):
        yield cgutils.get_record_member(builder, pack, fields[name][1], kind.ir.element)


@intrinsic
def get_progress(context: Context, pack: NumbaType) -> Lowering:
    def emit(context: Context, builder: Builder, signature: Signature, args: Arguments) -> ir.Value:
        vectors = [read(builder, field, I64(0)) for field in _progress_fields(builder, args[0])]
        return context.make_tuple(builder, _PROGRESS, vectors)

    return _PROGRESS(pack), emit


@intrinsic
def put_progress(context: Context, pack: NumbaType, progress: NumbaType) -> Lowering:
    def emit(context: Context, builder: Builder, signature: Signature, args: Arguments) -> None:
        vectors = cgutils.unpack_tuple(builder, args[1])
        for field, vector in zip(_progress_fields(builder, args[0]), vectors, strict=True):
            _write_whole(builder, field, I64(0), vector)

    return types.none(pack, _PROGRESS), emit


@intrinsic
def is_set(context: Context, address: NumbaType) -> Lowering:
    """Read a flag that another thread may set, anew each time."""

    def emit(context: Context, builder: Builder, signature: Signature, args: Arguments) -> ir.Value:
        flag = builder.load_atomic(builder.inttoptr(args[0], I32.as_pointer()), "monotonic", 4)
        return builder.icmp_unsigned("!=", flag, I32(0))

    return types.boolean(types.int64), emit


def fetch(builder: Builder, pointer: ir.Value) -> None:
    place = builder.bitcast(pointer, ir.IntType(8).as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), place, I32(0), I32(3), I32(1))


@intrinsic
def prefetch(context: Context, pointer: NumbaType) -> Lowering:
    return types.none(pointer), lambda context, builder, _, args: fetch(builder, args[0])


def _read_some(
    builder: Builder, pointer: ir.Value, offset: ir.Value, lanes: int, count: ir.Value
) -> ir.Value:
    """Load a vector of `lanes` values, of which only the first `count` touch memory."""
    vector = ir.VectorType(pointer.type.pointee, lanes)
    place = _vector_at(builder, pointer, offset, vector)
    limit = spread(builder, builder.trunc(count, I32))
    wanted = builder.icmp_signed("<", WORDS.ir(list(range(LANES))), limit)
    wanted = shuffle(builder, wanted, wanted, list(range(lanes)))
    name = f"llvm.masked.load.v{lanes}{vector.element.intrinsic_name}.p0"
    return call(builder, name, vector, place, I32(4), wanted, vector(None))


def _scaled_load(lanes: int, masked: bool) -> Intrinsic:
    """Make a function that gives `(row - mean) * factor` at `offset`, rounded from float64.

    If `masked`, it reads no more than `count` values of the row. `row` may also be one number.
    """

    def typing(
        context: Context,
        row: NumbaType,
        mean: NumbaType,
        factor: NumbaType,
        offset: NumbaType,
        count: NumbaType,
    ) -> Lowering:
        return FLOATS(row, mean, factor, types.int64, types.int64), emit

    def emit(context: Context, builder: Builder, signature: Signature, args: Arguments) -> ir.Value:
        row, mean, factor, offset, count = args
        centre, scale = (read(builder, p, offset, lanes) for p in (mean, factor))
        if isinstance(signature.args[0], types.Float):
            value = spread(builder, row)
        elif masked:
            value = _read_some(builder, row, offset, lanes, count)
        else:
            value = read(builder, row, offset, lanes)
        if value.type != centre.type:
            value = builder.fpext(value, centre.type)
        value = builder.fmul(builder.fsub(value, centre), scale)
        value = builder.fptrunc(value, ir.VectorType(ir.FloatType(), lanes))
        return shuffle(builder, value, value.type(None), list(range(LANES)))

    return intrinsic(typing)


load_scaled = _scaled_load(LANES, masked=False)
load_most_scaled = _scaled_load(LANES, masked=True)
load_few_scaled = _scaled_load(LANES // 2, masked=True)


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
