"""The one matrix product that serves the forward pass, the backward pass and the gradient.

It is written as LLVM instructions so that a tile of sums stays in registers: up to six rows by
two vectors, which is twelve independent multiply-adds for eight loads. It is inlined at each use,
where the strides that are constants make the addressing simpler.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from vmapnets._engines.fused.compiling import inline, intrinsic
from vmapnets._engines.fused.layout import DEPTH_BLOCK
from vmapnets._engines.fused.memory import read, write
from vmapnets._engines.fused.simd import FLOATS, FUSE, I64, spread
from vmapnets._engines.host import LANES

# What happens to a finished sum on its way to memory: nothing; ReLU; zero unless the other
# matrix is positive there; multiplied by the other matrix.
PLAIN, RECTIFY, GATE, SCALE = range(4)

_TALLEST = 6
_WIDTH_BLOCK = 256 // LANES


class Matrix(NamedTuple):
    address: int
    row: int  # strides, in floats
    column: int


class Product(NamedTuple):
    """out[r, c] = finish(sum over k of left[r, k] * right[k, c]). A column is a vector."""

    rows: int
    columns: int
    depth: int
    left: Matrix
    right: Matrix
    out: Matrix
    add: int  # 1 to start from what is in out
    finish: int
    other: int  # the address of a matrix laid out like out


def _cases(builder: Any, value: Any, cases: Iterable[int]) -> Iterator[int]:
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


def _emit_tile(builder: Any, p: Any, height: int, width: int, column: Any, lanewise: bool) -> None:
    def place(matrix: Any, r: Any, c: Any) -> Any:
        return builder.add(builder.mul(r, matrix.row), builder.mul(c, matrix.column))

    addresses = p.left.address, p.right.address, p.out.address, p.other
    left, right, out, other = (builder.inttoptr(a, ir.FloatType().as_pointer()) for a in addresses)
    rows = list(map(I64, range(height)))
    columns = [builder.add(column, I64(c)) for c in range(width)]
    cells = [(cgutils.alloca_once(builder, FLOATS.ir), r, c) for r in rows for c in columns]
    zero = FLOATS.ir(None)
    for cell, _, _ in cells:
        builder.store(zero, cell)
    with builder.if_then(builder.icmp_signed("!=", p.add, I64(0))):
        for cell, r, c in cells:
            builder.store(read(builder, out, place(p.out, r, c)), cell)

    with cgutils.for_range(builder, p.depth) as k:
        vectors = [read(builder, right, place(p.right, k.index, c)) for c in columns]
        for i, r in enumerate(rows):
            if lanewise:
                factor = read(builder, left, place(p.left, r, k.index))
            else:
                factor = spread(
                    builder, builder.load(builder.gep(left, [place(p.left, r, k.index)]))
                )
            for vector, (cell, _, _) in zip(vectors, cells[i * width :], strict=False):
                term = builder.fmul(factor, vector, flags=FUSE)
                builder.store(builder.fadd(builder.load(cell), term, flags=FUSE), cell)

    for finish in _cases(builder, p.finish, (PLAIN, RECTIFY, GATE, SCALE)):
        for cell, r, c in cells:
            at, value = place(p.out, r, c), builder.load(cell)
            if finish == RECTIFY:
                value = builder.select(builder.fcmp_ordered(">", zero, value), zero, value)
            elif finish == GATE:
                is_open = builder.fcmp_ordered(">", read(builder, other, at), zero)
                value = builder.select(is_open, value, zero)
            elif finish == SCALE:
                value = builder.fmul(value, read(builder, other, at))
            write(builder, out, at, value)


def _strip(lanewise: bool) -> Any:
    """Carries out a Product of at most _TALLEST rows."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        p: Any = Product(*cgutils.unpack_tuple(builder, args[0]))
        names = ("left", "right", "out")
        p = p._replace(**{n: Matrix(*cgutils.unpack_tuple(builder, getattr(p, n))) for n in names})
        for height in _cases(builder, p.rows, range(1, _TALLEST + 1)):
            with cgutils.for_range(builder, builder.lshr(p.columns, I64(1))) as pair:
                _emit_tile(builder, p, height, 2, builder.shl(pair.index, I64(1)), lanewise)
            with builder.if_then(builder.trunc(p.columns, ir.IntType(1))):
                _emit_tile(builder, p, height, 1, builder.sub(p.columns, I64(1)), lanewise)

    return intrinsic(lambda context, product: (types.none(product), emit))


_wide_strip, _lanewise_strip = _strip(False), _strip(True)


@inline
def _moved(matrix: Matrix, row: int, column: int) -> Matrix:
    address = matrix.address + 4 * (row * matrix.row + column * matrix.column)
    return Matrix(address, matrix.row, matrix.column)


@inline
def _next_strip(p: Product, row: int) -> Product:
    """The last rows are shared out, since a low tile cannot keep the processor busy."""
    rest, out = p.rows - row, _moved(p.out, row, 0)
    rows = _TALLEST if rest >= 2 * _TALLEST else rest if rest <= _TALLEST else (rest + 1) >> 1
    left, other = _moved(p.left, row, 0), p.other + out.address - p.out.address
    return Product(rows, p.columns, p.depth, left, p.right, out, p.add, p.finish, other)


@inline
def multiply_lanewise(p: Product) -> None:
    """Every entry, of `left` too, is a vector with a member in each lane."""
    row = 0
    while row < p.rows:
        strip = _next_strip(p, row)
        _lanewise_strip(strip)
        row += strip.rows


@inline
def multiply(p: Product) -> None:
    """The entries of `left` are single floats. Large products go in blocks that stay in cache."""
    k = 0
    while k < p.depth:
        depth = DEPTH_BLOCK // 2 if p.depth - k > DEPTH_BLOCK else p.depth - k
        add, finish, column = p.add | (k > 0), p.finish if k + depth == p.depth else PLAIN, 0
        while column < p.columns:
            columns, row = min(_WIDTH_BLOCK, p.columns - column), 0
            left = _moved(p.left, 0, k)
            right = _moved(p.right, k, column)
            out = _moved(p.out, 0, column)
            other = p.other + out.address - p.out.address
            block = Product(p.rows, columns, depth, left, right, out, add, finish, other)
            while row < p.rows:
                strip = _next_strip(block, row)
                _wide_strip(strip)
                row += strip.rows
            column += columns
        k += depth
