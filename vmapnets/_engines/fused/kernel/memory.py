"""Loads and stores without bounds checks. Addresses are integers; offsets count values."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.typing import Signature

from vmapnets._engines.fused.kernel.compiling import intrinsic
from vmapnets._engines.fused.kernel.records import LAYER, PACK, TABLE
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


layer_at, pack_at, table_at = map(_record_at, (LAYER, PACK, TABLE))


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


@intrinsic
def current(context: Context, address: NumbaType) -> Lowering:
    """Read an int64 that other threads may replace."""

    def emit(context: Context, builder: Builder, signature: Signature, args: Arguments) -> ir.Value:
        return builder.load_atomic(builder.inttoptr(args[0], I64.as_pointer()), "monotonic", 8)

    return types.int64(types.int64), emit


@intrinsic
def replace_if(context: Context, address: NumbaType, old: NumbaType, new: NumbaType) -> Lowering:
    """Replace such a number unless another thread has changed it, and return whether it was."""

    def emit(context: Context, builder: Builder, signature: Signature, args: Arguments) -> ir.Value:
        place = builder.inttoptr(args[0], I64.as_pointer())
        return builder.extract_value(builder.cmpxchg(place, args[1], args[2], "monotonic"), 1)

    return types.boolean(types.int64, types.int64, types.int64), emit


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


def indices_at(builder: Builder, pointer: ir.Value) -> list[ir.Value]:
    return [builder.zext(builder.load(builder.gep(pointer, [I64(i)])), I64) for i in range(LANES)]


@intrinsic
def load_at(context: Context, source: NumbaType, indices: NumbaType) -> Lowering:
    """Load the floats at LANES indices one by one. A gather instruction is slower on most CPUs."""

    def emit(context: Context, builder: Builder, signature: Signature, args: Arguments) -> ir.Value:
        vector = FLOATS.ir(None)
        for lane, index in enumerate(indices_at(builder, args[1])):
            value = builder.load(builder.gep(args[0], [index]))
            vector = builder.insert_element(vector, value, I32(lane))
        return vector

    return FLOATS(source, indices), emit
