"""Row functions as CUDA C. This module is the array namespace of the values that it traces.

A function is called once on stand-ins, each operation on which writes a line of C. Every number
in it becomes an argument of the kernel, so one compiled kernel serves every fit of a kind.
"""

import math
import sys
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

from gpureg.backend.kernels.block import Block
from gpureg.backend.kernels.rowwise import Reweighting, Row, row_vectors
from gpureg.backend.place import Place

MOST_CONSTANTS = 80

float64, inf, nan = "double", math.inf, math.nan


class Traced(NamedTuple):
    """The C function `row_function(in, constants, out)`, and how many totals end its `out`."""

    source: str
    constants: tuple[float, ...]
    n_sums: int
    n_maxima: int


class _Program:
    def __init__(self) -> None:
        self.lines: dict[str, Value] = {}
        self.constants: list[float] = []

    def value(self, dtype: str, expression: str) -> "Value":
        """Name an expression. One that was written before is not computed again."""
        if expression not in self.lines:
            self.lines[expression] = Value(self, dtype, f"v{len(self.lines)}")
        return self.lines[expression]

    def name_of(self, operand: Any) -> str:
        if isinstance(operand, Value):
            return operand.name
        if not isinstance(operand, Real) or len(self.constants) == MOST_CONSTANTS:
            raise TypeError(f"A row function takes {MOST_CONSTANTS} Python numbers, and no array.")
        self.constants.append(float(operand))
        return f"constants[{len(self.constants) - 1}]"


def _operation(dtype: str, template: str) -> Callable[..., Any]:
    def apply(*operands: Any) -> "Value":
        program = next(each.program for each in operands if isinstance(each, Value))
        return program.value(dtype, template.format(*map(program.name_of, operands)))

    return apply


def _arithmetic(sign: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operation(float64, f"{{0}} {sign} {{1}}"), _operation(float64, f"{{1}} {sign} {{0}}")


class Value:
    """One number of one row."""

    device, ndim = None, 1
    # So that a NumPy scalar on the left leaves the operation to this class.
    __array_ufunc__ = None

    def __init__(self, program: _Program, dtype: str, name: str) -> None:
        self.program, self.dtype, self.name = program, dtype, name

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return sys.modules[__name__]

    def __bool__(self) -> bool:
        raise TypeError("A row function cannot branch on a row's values. Use where().")

    @property
    def shape(self) -> "Value":
        """A row function may pass this to `full`, which needs only the program."""
        return self

    def __pow__(self, power: float) -> "Value":
        return self if power == 1 else self * self if power == 2 else _power(self, power)

    __add__, __radd__ = _arithmetic("+")
    __sub__, __rsub__ = _arithmetic("-")
    __mul__, __rmul__ = _arithmetic("*")
    __truediv__, __rtruediv__ = _arithmetic("/")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__, __and__, __or__ = (
        _operation("bool", f"{{0}} {sign} {{1}}")
        for sign in ("<", "<=", ">", ">=", "==", "!=", "&&", "||")
    )
    __neg__, __invert__ = _operation(float64, "-{0}"), _operation("bool", "!{0}")
    lgamma, erfc = _operation(float64, "lgamma({0})"), _operation(float64, "erfc({0})")


exp, expm1, log, log1p, sqrt, floor, abs = (
    _operation(float64, f"{name}({{0}})")
    for name in ("exp", "expm1", "log", "log1p", "sqrt", "floor", "fabs")
)
maximum = _operation(float64, "larger({0}, {1})")
minimum = _operation(float64, "-larger(-{0}, -{1})")
sign = _operation(float64, "{0} > 0 ? 1.0 : {0} < 0 ? -1.0 : {0}")
where = _operation(float64, "{0} ? {1} : {2}")
isnan = _operation("bool", "{0} != {0}")
isfinite = _operation("bool", "{0} - {0} == 0")
_power = _operation(float64, "pow({0}, {1})")


def full(shape: Value, value: float, **_: object) -> Value:
    return shape.program.value(float64, shape.program.name_of(value))


def astype(value: Value, dtype: str, *, copy: bool = True) -> Value:
    return value if value.dtype == dtype else value.program.value(dtype, value.name)


class _TracedRow(Row):
    """The inputs in the order of `weigh` in rows.cuh."""

    def __init__(self, program: _Program, block: Block, n_products: int) -> None:
        inputs = [Value(program, float64, f"in[{i}]") for i in range(7 + n_products)]
        self.place = Place(sys.modules[__name__], None)
        self.response, self.weights, self.offset, self.frequencies, self.trials = (
            None if vector is None else inputs[i] for i, vector in enumerate(row_vectors(block))
        )
        self._marks, self._spread, *self.products = inputs[5:]

    @property
    def spread(self) -> Value:
        return self._spread

    @property
    def marks(self) -> Value:
        return self._marks


def trace(block: Block, reweighting: Reweighting) -> Traced:
    """Return the row function as it runs on blocks that have the same vectors as this one."""
    program = _Program()
    row = _TracedRow(program, block, reweighting.width - reweighting.n_whitened)
    weights, response, sums, maxima = reweighting.function(row)
    outputs = [
        "1.0" if weights is None else program.name_of(weights),
        "0.0" if response is None else program.name_of(response),
        *map(program.name_of, (*sums, *maxima)),
    ]
    lines = [
        "__device__ inline void row_function(const double* in, const double* constants, double* out) {",  # noqa: E501
        *(
            f"    const {value.dtype} {value.name} = {text};"
            for text, value in program.lines.items()
        ),
        *(f"    out[{i}] = {name};" for i, name in enumerate(outputs)),
        "}\n",
    ]
    return Traced("\n".join(lines), tuple(program.constants), len(sums), len(maxima))
