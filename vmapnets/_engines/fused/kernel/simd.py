"""Gives Numba vector types with the usual operators.

FLOATS, WORDS (uint32) and MASK hold LANES values each. A scalar operand is broadcast to all lanes.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Signature
from numba.extending import lower_builtin, models, register_model, type_callable

from vmapnets._engines.fused.kernel.compiling import intrinsic
from vmapnets._engines.host import LANES

FUSE = ("contract",)  # a product and a sum may become one instruction; nothing is reordered
I32, I64 = ir.IntType(32), ir.IntType(64)

# These are only annotations: Numba ignores them, and a type checker cannot follow Numba's types.
Lanes = Any  # in the kernel, a value of FLOATS, WORDS or MASK
NumbaType = Any
Context = Any  # Numba's typing or lowering context
Builder: TypeAlias = ir.IRBuilder
Arguments = Sequence[ir.Value]  # what the code of an intrinsic is given
Intrinsic = Any  # a function that only the kernel can call
Lowering = tuple[Signature, Callable[..., ir.Value | None]]  # what defines an intrinsic


class Vector(types.Type):
    def __init__(self, name: str, scalar: NumbaType, element: ir.Type) -> None:
        self.scalar, self.ir = scalar, ir.VectorType(element, LANES)
        super().__init__(f"vmapnets.{name}x{LANES}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, kind: Vector) -> None:
        super().__init__(manager, kind, kind.ir)


FLOATS = Vector("floats", types.float32, ir.FloatType())
WORDS = Vector("words", types.uint32, I32)
MASK = Vector("mask", types.boolean, ir.IntType(1))


def shuffle(builder: Builder, a: ir.Value, b: ir.Value, lanes: list[int]) -> ir.Value:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def spread(builder: Builder, scalar: ir.Value) -> ir.Value:
    blank = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return shuffle(builder, builder.insert_element(blank, scalar, I32(0)), blank, [0] * LANES)


def call(builder: Builder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _as_vector(
    context: Context, builder: Builder, value: ir.Value, given: NumbaType, kind: Vector
) -> ir.Value:
    if isinstance(given, Vector):
        return value
    return spread(builder, context.cast(builder, value, given, kind.scalar))


def _common(*given: NumbaType) -> Vector | None:
    """Return the operands' one vector type, or None unless all others are plain numbers."""
    kinds = {kind for kind in given if isinstance(kind, Vector)}
    plain = all(isinstance(kind, Vector | types.Number) for kind in given)
    return kinds.pop() if len(kinds) == 1 and plain else None


def _define(
    op: Callable[..., Lanes], emit: Callable[..., ir.Value], result: Vector | None = None
) -> None:
    """Give the binary `op` a meaning on vectors: `emit(builder, kind, a, b)`."""

    @type_callable(op)
    def typing(context: Context) -> Callable[..., Vector | None]:
        return lambda a, b: (result or kind) if (kind := _common(a, b)) else None

    @lower_builtin(op, Vector, Vector)
    @lower_builtin(op, Vector, types.Number)
    @lower_builtin(op, types.Number, Vector)
    def lowering(
        context: Context, builder: Builder, signature: Signature, args: Arguments
    ) -> ir.Value:
        kind: Any = _common(*signature.args)
        pairs = zip(args, signature.args, strict=True)
        return emit(builder, kind, *(_as_vector(context, builder, *pair, kind) for pair in pairs))


def _arithmetic(name: str, on_floats: str | None, on_words: str | None) -> None:
    def emit(builder: Builder, kind: Vector, a: ir.Value, b: ir.Value) -> ir.Value:
        if kind == FLOATS:
            return getattr(builder, str(on_floats))(a, b, flags=FUSE)
        return getattr(builder, str(on_words))(a, b)

    _define(getattr(operator, name), emit)
    _define(getattr(operator, "i" + name.rstrip("_")), emit)


def _comparison(symbol: str) -> Callable[..., ir.Value]:
    def emit(builder: Builder, kind: Vector, a: ir.Value, b: ir.Value) -> ir.Value:
        return (builder.fcmp_ordered if kind == FLOATS else builder.icmp_unsigned)(symbol, a, b)

    return emit


def _extreme(symbol: str) -> Callable[..., ir.Value]:
    def emit(builder: Builder, kind: Vector, a: ir.Value, b: ir.Value) -> ir.Value:
        return builder.select(_comparison(symbol)(builder, kind, b, a), b, a)

    return emit


def minimum(a: Lanes, b: Lanes) -> Lanes:
    """Return the smaller value in each lane. NaN in `a` stays NaN."""


def maximum(a: Lanes, b: Lanes) -> Lanes:
    """Return the larger value in each lane. NaN in `a` stays NaN."""


for _row in [
    ("add", "fadd", "add"),
    ("sub", "fsub", "sub"),
    ("mul", "fmul", "mul"),
    ("truediv", "fdiv", None),
    ("floordiv", None, "udiv"),
    ("mod", None, "urem"),
    ("and_", None, "and_"),
    ("or_", None, "or_"),
    ("xor", None, "xor"),
    ("lshift", None, "shl"),
    ("rshift", None, "lshr"),
]:
    _arithmetic(*_row)
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _define(getattr(operator, _name), _comparison(_symbol), MASK)
_define(minimum, _extreme("<"))
_define(maximum, _extreme(">"))


@type_callable(operator.neg)
def _type_of_negation(context: Context) -> Callable[..., Vector | None]:
    return lambda x: FLOATS if x == FLOATS else None


@lower_builtin(operator.neg, Vector)
def _negation(
    context: Context, builder: Builder, signature: Signature, args: Arguments
) -> ir.Value:
    return builder.fneg(args[0])


def _unary(result: NumbaType, emit: Callable[[Builder, ir.Value], ir.Value]) -> Intrinsic:
    def typing(context: Context, x: NumbaType) -> Lowering:
        return result(x), lambda context, builder, signature, args: emit(builder, args[0])

    return intrinsic(typing)


def _any(builder: Builder, mask: ir.Value) -> ir.Value:
    return builder.icmp_unsigned(
        "!=", builder.bitcast(mask, ir.IntType(LANES)), ir.IntType(LANES)(0)
    )


def _total(builder: Builder, x: ir.Value) -> ir.Value:
    while (half := x.type.count // 2) >= 1:
        low, high = (shuffle(builder, x, x, list(range(s, s + half))) for s in (0, half))
        x = builder.fadd(low, high)
    return builder.extract_element(x, I32(0))


def _sqrt(builder: Builder, x: ir.Value) -> ir.Value:
    return call(builder, f"llvm.sqrt.v{LANES}f32", x.type, x)


def _inverse_sqrt(builder: Builder, x: ir.Value) -> ir.Value:
    """Let x86 refine its estimate, to a few units in the last place, in place of dividing."""
    return builder.fdiv(FLOATS.ir([1.0] * LANES), _sqrt(builder, x), flags=("arcp", "afn"))


sqrt, inverse_sqrt = _unary(FLOATS, _sqrt), _unary(FLOATS, _inverse_sqrt)
absolute = _unary(FLOATS, lambda b, x: call(b, f"llvm.fabs.v{LANES}f32", x.type, x))
to_floats = _unary(FLOATS, lambda b, x: b.sitofp(x, FLOATS.ir))  # the words are read as signed
bits = _unary(WORDS, lambda b, x: b.bitcast(x, WORDS.ir))
from_bits = _unary(FLOATS, lambda b, x: b.bitcast(x, FLOATS.ir))
invert = _unary(MASK, lambda b, x: b.not_(x))
any_lane = _unary(types.boolean, _any)
total = _unary(types.float32, _total)
largest = _unary(
    types.int64, lambda b, x: b.zext(call(b, f"llvm.vector.reduce.umax.v{LANES}i32", I32, x), I64)
)


@intrinsic
def at_lane(context: Context, x: NumbaType, lane: NumbaType) -> Lowering:
    def emit(context: Context, builder: Builder, signature: Signature, args: Arguments) -> ir.Value:
        if x != MASK:
            return builder.extract_element(*args)
        flags = builder.zext(builder.bitcast(args[0], ir.IntType(LANES)), I64)
        return builder.trunc(builder.lshr(flags, args[1]), ir.IntType(1))

    return x.scalar(x, types.int64), emit


@intrinsic
def splat(context: Context, x: NumbaType) -> Lowering:
    """Broadcast a float to FLOATS, or an integer to WORDS."""
    kind = FLOATS if isinstance(x, types.Float) else WORDS
    return kind(x), lambda context, builder, _, args: _as_vector(context, builder, args[0], x, kind)


@intrinsic
def lane_numbers(context: Context) -> Lowering:
    return WORDS(), lambda *_: WORDS.ir(list(range(LANES)))


@intrinsic
def where(context: Context, mask: NumbaType, a: NumbaType, b: NumbaType) -> Lowering:
    kind = _common(a, b) or (FLOATS if isinstance(a, types.Float) else WORDS)

    def emit(context: Context, builder: Builder, signature: Signature, args: Arguments) -> ir.Value:
        pairs = zip(args[1:], (a, b), strict=True)
        return builder.select(args[0], *(_as_vector(context, builder, *p, kind) for p in pairs))

    return kind(mask, a, b), emit


@intrinsic
def multiply_add(context: Context, a: NumbaType, b: NumbaType, c: NumbaType) -> Lowering:
    """Compute `a * b + c` with `a * b` as the fused product, for when `c` is a product too.

    Left to itself the compiler could fuse either, and choose differently in two copies of a loop.
    """

    def emit(context: Context, builder: Builder, signature: Signature, args: Arguments) -> ir.Value:
        return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS.ir, *args)

    return FLOATS(FLOATS, FLOATS, FLOATS), emit
