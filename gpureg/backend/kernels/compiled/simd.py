"""Vector building blocks for the Numba kernels, sized for the processor that compiles them.

Each works on raw addresses and keeps a small grid of sums in vector registers. They are written
with explicit vectors because the compiler's own choice halves the width on some processors.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
LANES = 8 if "+avx512f" in _FEATURES else 4 if "+avx" in _FEATURES else 2
# The grid is SHORT x LONG. AVX2's 16 registers have no room for 16 sums and their operands.
LONG = 4
SHORT = 3 if LANES == 4 else 4
# A grid of outer products is OUTER x LANES.
OUTER = 3

_DOUBLE = ir.DoubleType()
_VECTOR = ir.VectorType(_DOUBLE, LANES)
_INT = ir.IntType(32)
_VECTOR_BYTES = 8 * LANES


def _on_integers(count: int, generate: Callable[..., None]) -> tuple[Any, Any]:
    def codegen(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        generate(builder, *arguments)
        return context.get_dummy_value()

    return types.void(*[types.int64] * count), codegen


def _at(builder: Any, kind: Any, base: Any, *steps: tuple[Any, Any]) -> Any:
    """Point at `base` plus each step's count times its size in bytes."""
    for count, size in steps:
        factors = (base.type(value) if isinstance(value, int) else value for value in (count, size))
        base = builder.add(base, builder.mul(*factors))
    return builder.inttoptr(base, kind.as_pointer())


def _grid(builder: Any, height: int = SHORT, width: int = LONG) -> list[list[Any]]:
    grid = [[cgutils.alloca_once(builder, _VECTOR) for _ in range(width)] for _ in range(height)]
    for row in grid:
        for cell in row:
            builder.store(_VECTOR([0.0] * LANES), cell)
    return grid


def _vectors(builder: Any, base: Any, stride: Any, index: Any, count: int) -> Iterator[Any]:
    """Load the vector numbered `index` from each of `count` columns, as it is asked for."""
    down = (index, _VECTOR_BYTES)
    columns = (_at(builder, _VECTOR, base, (i, stride), down) for i in range(count))
    return (builder.load(column, align=8) for column in columns)


def _add_outer(
    builder: Any, grid: list[list[Any]], short: Iterable[Any], long: Iterable[Any]
) -> None:
    """Hold `short`, and one of `long` at a time. With the sums, that fills AVX2's registers."""
    held = list(short)
    for column, b in zip(zip(*grid, strict=True), long, strict=True):
        for cell, a in zip(column, held, strict=True):
            builder.store(_add_product(builder, builder.load(cell), a, b), cell)


def _shuffle(builder: Any, a: Any, b: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(_INT, len(lanes))(list(lanes)))


def _lane_sums(builder: Any, vectors: list[Any]) -> Any:
    """Return one vector that holds the sum of the lanes of each of `vectors`."""

    def fold(a: Any, b: Any, length: int) -> Any:
        evens, odds = (_shuffle(builder, a, b, range(first, length, 2)) for first in (0, 1))
        return builder.fadd(evens, odds)

    width, pending = LANES, vectors
    while len(pending) > 1:
        pairs = list(zip(pending[::2], pending[1::2], strict=True))
        if width < len(vectors) and len(pending) * width == len(vectors):
            return _shuffle(builder, *pairs[0], range(2 * width))
        pending = [fold(a, b, 2 * width) for a, b in pairs]
    total = pending[0]
    return total if width == len(vectors) else fold(total, total, width)


def _add_to(builder: Any, value: Any, base: Any, *steps: tuple[Any, Any]) -> None:
    target = _at(builder, value.type, base, *steps)
    builder.store(builder.fadd(builder.load(target, align=8), value), target, align=8)


def _prefetch(builder: Any, base: Any, *steps: tuple[Any, Any]) -> None:
    line = _at(builder, ir.IntType(8), base, *steps)
    kind = ir.FunctionType(ir.VoidType(), [line.type, _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [line, _INT(0), _INT(2), _INT(1)])


def _dots(
    builder: Any, short: Any, long: Any, stride: Any, n_rows: Any, out: Any, out_stride: Any,
    soon: Any = None, step: Any = None,
) -> None:  # fmt: skip
    """Without `long`, the columns meet themselves, and only the upper triangle is summed."""
    grid = _grid(builder)
    with cgutils.for_range(builder, builder.udiv(n_rows, n_rows.type(LANES))) as loop:
        if soon is not None:
            _prefetch(builder, soon, (loop.index, step))
        if long is None:
            own = list(_vectors(builder, short, stride, loop.index, LONG))
            for i, row in enumerate(grid):
                _add_outer(builder, [row[i:]], [own[i]], own[i:])
        else:
            left = _vectors(builder, short, stride, loop.index, SHORT)
            _add_outer(builder, grid, left, _vectors(builder, long, stride, loop.index, LONG))
    for i, row in enumerate(grid):
        sums = _lane_sums(builder, [builder.load(cell) for cell in row])
        _add_to(builder, sums, out, (i, out_stride))


@intrinsic
def add_dots(
    _context: Any, short: Any, long: Any, stride: Any, n_rows: Any, out: Any, out_stride: Any
) -> Any:
    """Add to a grid at `out` the dot products of SHORT columns with LONG columns."""
    return _on_integers(6, _dots)


@intrinsic
def add_upper_dots(
    _context: Any, short: Any, long: Any, stride: Any, n_rows: Any, out: Any, out_stride: Any,
    soon: Any, step: Any,
) -> Any:  # fmt: skip
    """Do as `add_dots` for the upper triangle of a symmetric product.

    Meanwhile prefetch an address for each vector of rows, `step` bytes apart from `soon`. There
    they cost nothing, since the loop waits for its multiplications.
    """

    def generate(builder: Any, short: Any, long: Any, *others: Any) -> None:
        with builder.if_else(builder.icmp_signed("==", short, long)) as (diagonal, beside):
            with diagonal:
                _dots(builder, short, None, *others)
            with beside:
                _dots(builder, short, long, *others)

    return _on_integers(8, generate)


@intrinsic
def add_outers(
    _context: Any, left: Any, right: Any, n_vectors: Any, stride: Any, n_rows: Any, out: Any,
    out_stride: Any, soon: Any, step: Any,
) -> Any:  # fmt: skip
    """Add at `out` the outer products of each row's vector at `left` and `n_vectors` at `right`.

    Those are at most OUTER. An address is prefetched for each row, `step` bytes apart from `soon`.
    """

    def generate(
        builder: Any, left: Any, right: Any, n_vectors: Any, stride: Any, n_rows: Any, out: Any,
        out_stride: Any, soon: Any, step: Any,
    ) -> None:  # fmt: skip
        for count in range(1, OUTER + 1):
            with builder.if_then(builder.icmp_signed("==", n_vectors, n_vectors.type(count))):
                grid = _grid(builder, count, LANES)
                with cgutils.for_range(builder, n_rows) as loop:
                    down = loop.index, stride
                    _prefetch(builder, soon, (loop.index, step))
                    runs = (
                        _at(builder, _VECTOR, right, down, (j, _VECTOR_BYTES)) for j in range(count)
                    )
                    cells = (_at(builder, _DOUBLE, left, down, (i, 8)) for i in range(LANES))
                    numbers = (_spread(builder, builder.load(cell)) for cell in cells)
                    _add_outer(builder, grid, (builder.load(run, align=8) for run in runs), numbers)
                for j, column in enumerate(grid):
                    for i, cell in enumerate(column):
                        steps = (i, out_stride), (j, _VECTOR_BYTES)
                        _add_to(builder, builder.load(cell), out, *steps)

    return _on_integers(9, generate)


@intrinsic
def add_last_dots(
    _context: Any, short: Any, last: Any, stride: Any, n_rows: Any, out: Any, out_stride: Any
) -> Any:
    """Add to a column at `out` the dot products of SHORT columns with one more."""

    def generate(
        builder: Any, short: Any, last: Any, stride: Any, n_rows: Any, out: Any, out_stride: Any
    ) -> None:
        grid = _grid(builder)[:1]
        with cgutils.for_range(builder, builder.udiv(n_rows, n_rows.type(LANES))) as loop:
            # With SHORT below LONG, the column that is one too many has its sum ignored.
            columns = _vectors(builder, short, stride, loop.index, LONG)
            _add_outer(builder, grid, _vectors(builder, last, stride, loop.index, 1), columns)
        sums = _lane_sums(builder, [builder.load(cell) for cell in grid[0]])
        for i in range(SHORT):
            _add_to(builder, builder.extract_element(sums, _INT(i)), out, (i, out_stride))

    return _on_integers(6, generate)


@intrinsic
def combine_columns(
    _context: Any, columns: Any, stride: Any, count: Any, factors: Any, out: Any, out_stride: Any
) -> Any:
    """Write LONG vectors of SHORT combinations of `count` columns, from count x SHORT `factors`."""

    def generate(
        builder: Any, columns: Any, stride: Any, count: Any, factors: Any, out: Any, out_stride: Any
    ) -> None:
        grid = _grid(builder)
        with cgutils.for_range(builder, count) as loop:
            spread = []
            for i in range(SHORT):
                factor = builder.load(
                    _at(builder, _DOUBLE, factors, (loop.index, 8 * SHORT), (i, 8))
                )
                spread.append(_spread(builder, factor))
            sources = (
                _at(builder, _VECTOR, columns, (loop.index, stride), (j, _VECTOR_BYTES))
                for j in range(LONG)
            )
            _add_outer(builder, grid, spread, (builder.load(source, align=8) for source in sources))
        for i, row in enumerate(grid):
            for j, cell in enumerate(row):
                target = _at(builder, _VECTOR, out, (i, out_stride), (j, _VECTOR_BYTES))
                builder.store(builder.load(cell), target, align=8)

    return _on_integers(6, generate)


def _spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_VECTOR(ir.Undefined), value, _INT(0))
    return _shuffle(builder, first, first, [0] * LANES)


def _add_product(builder: Any, total: Any, a: Any, b: Any) -> Any:
    return builder.fadd(total, builder.fmul(a, b, flags=["contract"]), flags=["contract"])


def _on_lines(*, shares_centre: bool, adds_lines: bool) -> Any:
    """Make an intrinsic on LONG runs of float64, `step` bytes apart and `length` vectors long.

    Each run is centred by the one vector at `centre` if it `shares_centre`, and otherwise by its
    own number there. With `adds_lines`, the runs times their numbers at `each` are added to the
    vector at `along`. Without, their dot products with that vector are added to those numbers.
    """

    def generate(
        builder: Any, first: Any, step: Any, length: Any, centre: Any, along: Any, each: Any
    ) -> None:
        def numbers(base: Any) -> list[Any]:
            cells = (_at(builder, _DOUBLE, base, (i, 8)) for i in range(LONG))
            return [_spread(builder, builder.load(cell)) for cell in cells]

        centres = [] if shares_centre else numbers(centre)
        factors, totals = (numbers(each), []) if adds_lines else ([], _grid(builder)[0])
        with cgutils.for_range(builder, length) as loop:
            centres = centres or [*_vectors(builder, centre, 0, loop.index, 1)] * LONG
            stored = _vectors(builder, first, step, loop.index, LONG)
            runs = [builder.fsub(*pair) for pair in zip(stored, centres, strict=True)]
            cell = _at(builder, _VECTOR, along, (loop.index, _VECTOR_BYTES))
            vector = builder.load(cell, align=8)
            if adds_lines:
                for run, factor in zip(runs, factors, strict=True):
                    vector = _add_product(builder, vector, run, factor)
                builder.store(vector, cell, align=8)
            else:
                _add_outer(builder, [totals], [vector], runs)
        if not adds_lines:
            _add_to(builder, _lane_sums(builder, [builder.load(total) for total in totals]), each)

    @intrinsic
    def on_lines(
        _context: Any, first: Any, step: Any, length: Any, centre: Any, along: Any, each: Any
    ) -> Any:
        return _on_integers(6, generate)

    return on_lines


dot_rows = _on_lines(shares_centre=True, adds_lines=False)
add_rows = _on_lines(shares_centre=True, adds_lines=True)
dot_columns = _on_lines(shares_centre=False, adds_lines=False)
add_columns = _on_lines(shares_centre=False, adds_lines=True)


@intrinsic
def prefetch(_context: Any, address: Any) -> Any:
    """Start to bring a cache line into the second-level cache. Any address is allowed."""
    return _on_integers(1, _prefetch)


@intrinsic
def centred(_context: Any, base: Any, offset: Any, like: Any, centre: Any) -> Any:
    """Return the number `offset` bytes after `base`, which has the type of `like`, less `centre`.

    A loop gets vector loads only if `base` is fixed and `offset` has a constant step. The
    subtraction is made here so that a caller's freedom to reorder sums does not reach it.
    """

    def codegen(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        base, offset, _, centre = arguments
        cell = builder.gep(_at(builder, ir.IntType(8), base), [offset])
        cell = builder.bitcast(cell, context.get_value_type(like).as_pointer())
        value = builder.load(cell, align=1)
        value = context.cast(builder, value, like, types.float64)
        # Numba adds the caller's flags only to an operation that has none.
        return builder.fsub(value, centre, flags=["contract"])

    return types.float64(types.int64, types.int64, like, types.float64), codegen


@intrinsic
def copy_pairs(
    _context: Any, first: Any, down: Any, like: Any, n_pairs: Any, centre: Any, roots: Any,
    out: Any, out_stride: Any,
) -> Any:  # fmt: skip
    """Turn LANES rows, `down` bytes apart, into a vector in each of 2 * `n_pairs` columns at `out`.

    The numbers have the type of `like`. Each loses its column's `centre`, and is then multiplied
    by its row's entry of `roots`.
    """

    def codegen(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        first, down, _, n_pairs, centre, roots, out, out_stride = arguments
        pair, size = ir.VectorType(context.get_value_type(like), 2), like.bitwidth // 4

        def joined(rows: range, index: Any) -> Any:
            if len(rows) == 1:
                cell = _at(builder, pair, first, (rows[0], down), (index, size))
                return builder.load(cell, align=1)
            half = len(rows) // 2
            halves = joined(rows[:half], index), joined(rows[half:], index)
            return _shuffle(builder, *halves, range(2 * len(rows)))

        factors = builder.load(_at(builder, _VECTOR, roots), align=8)
        with cgutils.for_range(builder, n_pairs) as loop:
            evens, odds = (joined(range(start, LANES, 2), loop.index) for start in (0, 1))
            for j in (0, 1):
                lanes = [j + lane // 2 * 2 + lane % 2 * LANES for lane in range(LANES)]
                values = _shuffle(builder, evens, odds, lanes)
                values = values if values.type == _VECTOR else builder.fpext(values, _VECTOR)
                middle = builder.load(_at(builder, _DOUBLE, centre, (loop.index, 16), (j, 8)))
                values = builder.fmul(builder.fsub(values, _spread(builder, middle)), factors)
                steps = (loop.index, out_stride), (loop.index, out_stride), (j, out_stride)
                builder.store(values, _at(builder, _VECTOR, out, *steps), align=8)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, like, *[types.int64] * 5), codegen
