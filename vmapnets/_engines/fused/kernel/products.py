"""Defines the one matrix product that serves the forward pass, backward pass and gradient.

It is written as LLVM instructions so that a tile of sums stays in registers. Each use gets its own
copy, where the strides that are constants make the addressing simpler.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Signature

from vmapnets._engines.fused.kernel.compiling import inline, intrinsic
from vmapnets._engines.fused.kernel.memory import read, write
from vmapnets._engines.fused.kernel.records import DEPTH_BLOCK
from vmapnets._engines.fused.kernel.simd import FLOATS, FUSE, I64, Context, Intrinsic, spread
from vmapnets._engines.host import LANES

# A finished sum is stored as it is, or after ReLU, or zeroed unless the other matrix is positive
# there, or multiplied by the other matrix.
PLAIN, RECTIFY, GATE, SCALE = range(4)

# A tile is up to six rows by two vectors in 16 registers, and by four in the 32 of AVX-512. That is
# 24 multiply-adds for 10 loads, and not 12 for 8, which Intel's processors need to keep busy. A
# lower tile is wider, since it takes eight independent sums to hide a multiply-add's latency.
_HEIGHT, _WIDTH, _ENOUGH_SUMS = 6, 4 if LANES == 16 else 2, 8
# Over so few terms, a tile would spend most of its time on its start and its end.
_SHALLOW = 6
_ZERO = FLOATS.ir(None)
_WIDTH_BLOCK = 256 // LANES


class Matrix(NamedTuple):
    address: int
    row: int  # strides, in floats
    column: int


class Product(NamedTuple):
    """Means out[r, c] = finish(sum over k of left[r, k] * right[k, c]). A column is a vector."""

    rows: int
    columns: int
    depth: int
    left: Matrix
    right: Matrix
    out: Matrix
    add: int  # 1 to start from what is in out
    finish: int
    other: int  # the address of a matrix laid out like out


class Use(NamedTuple):
    """What is known in advance of all the Products at one place in the kernel."""

    finishes: tuple[int, ...]
    lanewise: bool  # whether each entry of `left` too is a vector, with a member in each lane
    has_bias: bool = False  # whether the sums start from left[r, depth], and never from `out`


def _cases(builder: ir.IRBuilder, value: ir.Value, cases: Iterable[int]) -> Iterator[int]:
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


def _widths(height: int) -> list[int]:
    """Return the widths of the tiles of this height, which are falling powers of two."""
    return [w for w in (8, 4, 2, 1) if w <= max(_WIDTH, _ENOUGH_SUMS // height)]


class _Emitter:
    """Writes the instructions for one Product, whose fields are LLVM values here."""

    def __init__(self, builder: ir.IRBuilder, p: Any, use: Use) -> None:
        self.builder, self.p, self.use = builder, p, use
        self.other = p.out._replace(address=p.other)

    @contextmanager
    def apart(self) -> Iterator["_Emitter"]:
        """Yield an emitter into a new function, which is called here.

        Within one function LLVM would work out the addresses for every case before it takes one.
        That takes as long as a small product.
        """
        p, module = self.p, self.builder.module
        given = [p.rows, p.columns, p.depth, *p.left, *p.right, *p.out, p.add, p.finish, p.other]
        kind = ir.FunctionType(ir.VoidType(), [I64] * len(given))
        function = ir.Function(module, kind, module.get_unique_name("tiles"))
        function.linkage = "internal"
        self.builder.call(function, given)
        own, builder = function.args, ir.IRBuilder(function.append_basic_block())
        matrices = (Matrix(*own[at : at + 3]) for at in (3, 6, 9))
        yield _Emitter(builder, Product._make([*own[:3], *matrices, *own[12:]]), self.use)
        builder.ret_void()

    def entry(self, matrix: Any, row: ir.Value, column: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Return the pointer and the offset of one entry."""
        builder = self.builder
        offset = builder.add(builder.mul(row, matrix.row), builder.mul(column, matrix.column))
        return builder.inttoptr(matrix.address, ir.FloatType().as_pointer()), offset

    def vector(self, matrix: Any, row: ir.Value, column: ir.Value) -> ir.Value:
        return read(self.builder, *self.entry(matrix, row, column))

    def single(self, matrix: Any, row: ir.Value, column: ir.Value) -> ir.Value:
        """Load one float into every lane."""
        pointer, offset = self.entry(matrix, row, column)
        return spread(self.builder, self.builder.load(self.builder.gep(pointer, [offset])))

    def plus_product(self, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.fadd(total, self.builder.fmul(a, b, flags=FUSE), flags=FUSE)

    def put(self, finish: int, row: ir.Value, column: ir.Value, value: ir.Value) -> None:
        builder = self.builder
        if finish == RECTIFY:
            value = builder.select(builder.fcmp_ordered(">", _ZERO, value), _ZERO, value)
        elif finish == GATE:
            is_open = builder.fcmp_ordered(">", self.vector(self.other, row, column), _ZERO)
            value = builder.select(is_open, value, _ZERO)
        elif finish == SCALE:
            value = builder.fmul(value, self.vector(self.other, row, column))
        write(builder, *self.entry(self.p.out, row, column), value)

    def strip(self) -> None:
        """Emit a Product of at most one tile's height."""
        for height in _cases(self.builder, self.p.rows, range(1, _HEIGHT + 1)):
            with self.apart() as own:
                own.tiles(height)

    def tiles(self, height: int) -> None:
        builder, columns, (widest, *narrower) = self.builder, self.p.columns, _widths(height)
        with cgutils.for_range(builder, builder.udiv(columns, I64(widest))) as tile:
            self._tile(height, widest, builder.mul(tile.index, I64(widest)))
        for width in narrower:  # the binary digits of the columns left over
            digit = builder.and_(columns, I64(width))
            with builder.if_then(builder.icmp_signed("!=", digit, I64(0))):
                self._tile(height, width, builder.and_(columns, I64(-2 * width)))

    def _tile(self, height: int, width: int, column: ir.Value) -> None:
        builder, p, left = self.builder, self.p, self.vector if self.use.lanewise else self.single
        rows = list(map(I64, range(height)))
        columns = [builder.add(column, I64(c)) for c in range(width)]
        cells = [(cgutils.alloca_once(builder, FLOATS.ir), r, c) for r in rows for c in columns]
        for cell, r, _ in cells:
            builder.store(self._start(r), cell)
        with builder.if_then(builder.icmp_signed("!=", p.add, I64(0))):
            for cell, r, c in cells:
                builder.store(self.vector(p.out, r, c), cell)
        with cgutils.for_range(builder, p.depth) as k:
            vectors = [self.vector(p.right, k.index, c) for c in columns]
            for i, r in enumerate(rows):
                factor = left(p.left, r, k.index)
                for vector, (cell, _, _) in zip(vectors, cells[i * width :], strict=False):
                    builder.store(self.plus_product(builder.load(cell), factor, vector), cell)
        for finish in _cases(builder, p.finish, self.use.finishes):
            for cell, r, c in cells:
                self.put(finish, r, c, builder.load(cell))

    def _start(self, row: ir.Value) -> ir.Value:
        return self.vector(self.p.left, row, self.p.depth) if self.use.has_bias else _ZERO

    def shallow(self) -> None:
        """Emit a lanewise Product of little depth that overwrites `out`."""
        for depth in _cases(self.builder, self.p.depth, range(1, _SHALLOW + 1)):
            for finish in _cases(self.builder, self.p.finish, self.use.finishes):
                with self.apart() as own:
                    own.pairs_of_rows(depth, finish)

    def pairs_of_rows(self, depth: int, finish: int) -> None:
        builder, rows = self.builder, self.p.rows
        with cgutils.for_range(builder, builder.lshr(rows, I64(1))) as pair:
            first = builder.shl(pair.index, I64(1))
            self._rows([first, builder.add(first, I64(1))], depth, finish)
        with builder.if_then(builder.trunc(rows, ir.IntType(1))):
            self._rows([builder.sub(rows, I64(1))], depth, finish)

    def _rows(self, rows: list[ir.Value], depth: int, finish: int) -> None:
        """These rows of `left` stay in registers. Each sum is taken in a tile's order."""
        p, terms = self.p, list(map(I64, range(depth)))
        factors = [[self.vector(p.left, row, k) for k in terms] for row in rows]
        starts = list(map(self._start, rows))
        with cgutils.for_range(self.builder, p.columns) as column:
            totals = starts
            for k, own in zip(terms, zip(*factors, strict=True), strict=True):
                vector = self.vector(p.right, k, column.index)
                totals = [self.plus_product(t, f, vector) for t, f in zip(totals, own, strict=True)]
            for row, total in zip(rows, totals, strict=True):
                self.put(finish, row, column.index, total)


def _emitted(write_code: Callable[[_Emitter], None], use: Use) -> Intrinsic:
    def emit(
        context: Context, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        p = cgutils.unpack_tuple(builder, args[0])
        p[3:6] = (Matrix(*cgutils.unpack_tuple(builder, matrix)) for matrix in p[3:6])
        write_code(_Emitter(builder, Product(*p), use))

    return intrinsic(lambda context, product: (types.none(product), emit))


@inline
def _moved(matrix: Matrix, row: int, column: int) -> Matrix:
    address = matrix.address + 4 * (row * matrix.row + column * matrix.column)
    return Matrix(address, matrix.row, matrix.column)


@inline
def _next_strip(p: Product, row: int) -> Product:
    """Return the strip at `row`. The last two share their rows, since a low tile is slow."""
    rest, out = p.rows - row, _moved(p.out, row, 0)
    rows = rest if rest <= _HEIGHT else _HEIGHT if rest >= 2 * _HEIGHT else (rest + 1) >> 1
    left, other = _moved(p.left, row, 0), p.other + out.address - p.out.address
    return Product(rows, p.columns, p.depth, left, p.right, out, p.add, p.finish, other)


def lanewise_product(*finishes: int, has_bias: bool = False) -> Callable[[Product], None]:
    use = Use(finishes, True, has_bias)
    shallow, strip = _emitted(_Emitter.shallow, use), _emitted(_Emitter.strip, use)

    @inline
    def multiply(p: Product) -> None:
        if p.depth <= _SHALLOW and not p.add:
            shallow(p)
            return
        row = 0
        while row < p.rows:
            own = _next_strip(p, row)
            strip(own)
            row += own.rows

    return multiply


def wide_product(*finishes: int) -> Callable[[Product], None]:
    """Make a product in which `left` has single floats. It goes in blocks that stay in cache."""
    strip = _emitted(_Emitter.strip, Use(tuple({PLAIN, *finishes}), False))

    @inline
    def multiply(p: Product) -> None:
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
                    own = _next_strip(block, row)
                    strip(own)
                    row += own.rows
                column += columns
            k += depth

    return multiply
