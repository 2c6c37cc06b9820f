"""Short vectors as values in a Numba kernel, for the rows of a table.

Their width is fixed, and the compiler splits them where a processor's are narrower.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

WIDTH = 4
_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
_INT = ir.IntType(32)


class Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


_LANES = Lanes()


def _cell(context: Any, builder: Any, signature: Any, arguments: Any, step: int = 0) -> Any:
    """Point at `matrix[row + step, column]`, for the first three arguments."""
    kind = signature.args[0]
    row, column = (
        context.cast(builder, arguments[i], signature.args[i], types.intp) for i in (1, 2)
    )
    matrix = context.make_array(kind)(context, builder, arguments[0])
    at = [builder.add(row, row.type(step)), column]
    return cgutils.get_item_pointer(context, builder, kind, matrix, at)


@intrinsic
def across(_context: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Load `matrix[row, column : column + WIDTH]`, of a matrix in C order."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        cell = _cell(context, builder, signature, arguments)
        return builder.load(builder.bitcast(cell, _VECTOR.as_pointer()), align=8)

    return _LANES(matrix, row, column), codegen


@intrinsic
def put_across(_context: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        cell = _cell(context, builder, signature, arguments)
        builder.store(arguments[3], builder.bitcast(cell, _VECTOR.as_pointer()), align=8)
        return context.get_dummy_value()

    return types.void(matrix, row, column, value), codegen


@intrinsic
def down(_context: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Load `matrix[row : row + WIDTH, column]`."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = _VECTOR(ir.Undefined)
        for i in range(WIDTH):
            value = builder.load(_cell(context, builder, signature, arguments, i))
            vector = builder.insert_element(vector, value, _INT(i))
        return vector

    return _LANES(matrix, row, column), codegen


@intrinsic
def put_down(_context: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        for i in range(WIDTH):
            cell = _cell(context, builder, signature, arguments, i)
            builder.store(builder.extract_element(arguments[3], _INT(i)), cell)
        return context.get_dummy_value()

    return types.void(matrix, row, column, value), codegen


@intrinsic
def zeros(_context: Any) -> Any:
    return _LANES(), lambda *_: _VECTOR([0.0] * WIDTH)


@intrinsic
def plus(_context: Any, total: Any, factor: Any, vector: Any) -> Any:
    """Return `total + factor * vector`."""

    def codegen(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_VECTOR(ir.Undefined), arguments[1], _INT(0))
        spread = builder.shuffle_vector(first, first, ir.VectorType(_INT, WIDTH)([0] * WIDTH))
        scaled = builder.fmul(spread, arguments[2], flags=["contract"])
        return builder.fadd(arguments[0], scaled, flags=["contract"])

    return _LANES(total, types.float64, vector), codegen
