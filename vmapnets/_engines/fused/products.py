"""The one matrix product that serves the forward pass, the backward pass and the gradient.

It is written as LLVM instructions so that a tile of sums stays in registers: up to six rows by
two vectors, which is twelve independent multiply-adds for eight loads.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vmapnets._engines.fused.compiling import step
from vmapnets._engines.fused.host import LANES
from vmapnets._engines.fused.layout import DEPTH_BLOCK
from vmapnets._engines.fused.memory import read, write
from vmapnets._engines.fused.simd import FLOATS, FUSE, I64, spread

# What happens to a finished sum on its way to memory: nothing; ReLU; zero unless the other
# matrix is positive there; multiplied by the other matrix.
PLAIN, RECTIFY, GATE, SCALE = range(4)

_TALLEST, _TALLEST_LANEWISE = 6, 4
_WIDTH_BLOCK = 256 // LANES


class Product(NamedTuple):
    """out[r, :] = finish(sum over k of left[r, k] * right[k, :]). Matrices are addresses."""

    rows: int
    vectors: int  # in a row of right and of out
    depth: int
    left: int
    left_row: int  # strides, in floats
    left_step: int
    right: int
    right_step: int
    out: int
    out_row: int
    add: int  # 1 to start from what is in out
    finish: int
    other: int  # laid out like out


def _emit_tile(builder: Any, p: Product, height: int, width: int, at: Any, lanewise: bool) -> None:
    matrices = (p.left, p.right, p.out, p.other)
    left, right, out, other = (builder.inttoptr(m, ir.FloatType().as_pointer()) for m in matrices)
    columns = [builder.mul(builder.add(at, I64(c)), I64(LANES)) for c in range(width)]
    places = [
        builder.add(builder.mul(p.out_row, I64(r)), c) for r in range(height) for c in columns
    ]
    sums = [cgutils.alloca_once(builder, FLOATS.ir) for _ in places]
    zero = FLOATS.ir(None)
    for cell in sums:
        builder.store(zero, cell)
    with builder.if_then(builder.icmp_signed("!=", p.add, I64(0))):
        for cell, place in zip(sums, places, strict=True):
            builder.store(read(builder, out, place), cell)

    with cgutils.for_range(builder, p.depth) as loop:
        start = builder.mul(loop.index, p.right_step)
        vectors = [read(builder, right, builder.add(start, column)) for column in columns]
        cells = iter(sums)
        for r in range(height):
            place = builder.add(
                builder.mul(loop.index, p.left_step), builder.mul(p.left_row, I64(r))
            )
            if lanewise:
                factor = read(builder, left, place)
            else:
                factor = spread(builder, builder.load(builder.gep(left, [place])))
            for vector, cell in zip(vectors, cells, strict=False):
                term = builder.fmul(factor, vector, flags=FUSE)
                builder.store(builder.fadd(builder.load(cell), term, flags=FUSE), cell)

    finishes = {
        PLAIN: lambda x, _: x,
        RECTIFY: lambda x, _: builder.select(builder.fcmp_ordered(">", zero, x), zero, x),
        GATE: lambda x, i: builder.select(
            builder.fcmp_ordered(">", read(builder, other, i), zero), x, zero
        ),
        SCALE: lambda x, i: builder.fmul(x, read(builder, other, i)),
    }
    for finish in _cases(builder, p.finish, finishes):
        for cell, place in zip(sums, places, strict=True):
            write(builder, out, place, finishes[finish](builder.load(cell), place))


def _cases(builder: Any, value: Any, cases: Any) -> Any:
    """Yield each of `cases` with the builder inside its arm of a switch."""
    end = builder.append_basic_block()
    switch = builder.switch(value, end)
    for case in cases:
        block = builder.append_basic_block()
        switch.add_case(I64(case), block)
        builder.position_at_end(block)
        yield case
        builder.branch(end)
    builder.position_at_end(end)


def _strip_function(module: Any, lanewise: bool) -> Any:
    """An LLVM function for a product of few rows, compiled once and called from many places."""
    signature = ir.FunctionType(ir.VoidType(), [I64] * len(Product._fields))
    function = cgutils.get_or_insert_function(module, signature, f"vmapnets_strip_{lanewise}")
    if function.is_declaration:
        function.linkage = "internal"
        builder, p = ir.IRBuilder(function.append_basic_block()), Product(*function.args)
        tallest = _TALLEST_LANEWISE if lanewise else _TALLEST
        for height in _cases(builder, p.rows, range(1, tallest + 1)):
            with cgutils.for_range(builder, builder.lshr(p.vectors, I64(1))) as pair:
                _emit_tile(builder, p, height, 2, builder.shl(pair.index, I64(1)), lanewise)
            with builder.if_then(builder.trunc(p.vectors, ir.IntType(1))):
                _emit_tile(builder, p, height, 1, builder.sub(p.vectors, I64(1)), lanewise)
        builder.ret_void()
    return function


@intrinsic
def _strip(context: Any, product: Any, lanewise: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[0])
        with builder.if_else(args[1]) as arms:
            for arm, choice in zip(arms, (True, False), strict=True):
                with arm:
                    builder.call(_strip_function(builder.module, choice), values)

    return types.none(product, types.boolean), emit


@step
def multiply(p: Product, lanewise: bool) -> None:
    """Carry out `p`, in blocks that stay in cache. If `lanewise`, left[r, k] is a vector."""
    tallest = _TALLEST_LANEWISE if lanewise else _TALLEST
    k = 0
    while k < p.depth:
        depth = DEPTH_BLOCK // 2 if p.depth - k > DEPTH_BLOCK else p.depth - k
        add, finish = p.add | (k > 0), p.finish if k + depth == p.depth else PLAIN
        for v in range(0, p.vectors, _WIDTH_BLOCK):
            vectors, r = min(_WIDTH_BLOCK, p.vectors - v), 0
            while r < p.rows:
                rest = p.rows - r
                # Share out the last rows, since a low tile cannot keep the processor busy.
                rows = (
                    tallest if rest >= 2 * tallest else rest if rest <= tallest else (rest + 1) >> 1
                )
                left = p.left + 4 * (r * p.left_row + k * p.left_step)
                right = p.right + 4 * (k * p.right_step + v * LANES)
                corner = 4 * (r * p.out_row + v * LANES)
                tile = Product(
                    rows, vectors, depth,
                    left, p.left_row, p.left_step,
                    right, p.right_step,
                    p.out + corner, p.out_row,
                    add, finish, p.other + corner,
                )  # fmt: skip
                _strip(tile, lanewise)
                r += rows
        k += depth
