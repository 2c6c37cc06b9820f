"""A vector register as a value in Numba, with the arithmetic of a float in each of its lanes.

A kernel then solves one small problem in each lane, with code that reads as if it solved one.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from gpureg.backend.kernels.compiled.compiler import kernel
from gpureg.backend.kernels.compiled.simd import LANES
from gpureg.backend.place import Array

_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_LANE = ir.IntType(32)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


VECTOR = VectorType()


@register_model(VectorType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


@kernel("f8[::1](i8)")
def aligned(count: int) -> Array:
    """Return zeros that start on a cache line, so that no vector of them straddles two."""
    memory = np.zeros(count + 8)
    skip = (-np.int64(memory.ctypes.data) % 64) // 8
    return memory[skip : skip + count]


def _pointer(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [index])


@intrinsic
def load(_context: Any, array: Any, index: Any) -> Any:
    """Return the vector that starts `index` entries after the first of an array."""

    def codegen(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointer = _pointer(context, builder, array, *arguments)
        return builder.load(builder.bitcast(pointer, _VECTOR.as_pointer()), align=8)

    return VECTOR(array, types.int64), codegen


@intrinsic
def load_at(_context: Any, address: Any, like: Any) -> Any:
    """Return as a vector the numbers at `address`, which have the type of `like`."""

    def codegen(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        kind = ir.VectorType(context.get_value_type(like), LANES)
        values = builder.load(builder.inttoptr(arguments[0], kind.as_pointer()), align=1)
        return values if kind == _VECTOR else builder.fpext(values, _VECTOR)

    return VECTOR(types.int64, like), codegen


@intrinsic
def store(_context: Any, array: Any, index: Any, value: Any) -> Any:
    def codegen(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointer = _pointer(context, builder, array, *arguments[:2])
        builder.store(arguments[2], builder.bitcast(pointer, _VECTOR.as_pointer()), align=8)
        return context.get_dummy_value()

    return types.void(array, types.int64, VECTOR), codegen


@intrinsic
def load_strided(_context: Any, array: Any, index: Any, stride: Any) -> Any:
    """Return the vector of every `stride`-th entry from `index` on."""

    def codegen(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointer, vector = _pointer(context, builder, array, *arguments[:2]), _VECTOR(ir.Undefined)
        for lane in range(LANES):
            vector = builder.insert_element(vector, builder.load(pointer), _LANE(lane))
            pointer = builder.gep(pointer, [arguments[2]])
        return vector

    return VECTOR(array, types.int64, types.int64), codegen


@intrinsic
def spread(_context: Any, value: Any) -> Any:
    """Return the vector with `value` in every lane."""

    def codegen(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_VECTOR(ir.Undefined), arguments[0], _LANE(0))
        return builder.shuffle_vector(first, first, ir.VectorType(_LANE, LANES)([0] * LANES))

    return VECTOR(types.float64), codegen


def _call(builder: Any, name: str, arguments: Any) -> Any:
    kind = ir.FunctionType(_VECTOR, [_VECTOR] * len(arguments))
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f64")
    return builder.call(function, arguments)


@intrinsic
def root(_context: Any, value: Any) -> Any:
    return VECTOR(VECTOR), lambda _c, builder, _s, arguments: _call(builder, "sqrt", arguments)


@intrinsic
def with_sign(_context: Any, size: Any, sign: Any) -> Any:
    return VECTOR(VECTOR, VECTOR), lambda _c, builder, _s, both: _call(builder, "copysign", both)


def _define(operation: Any, instruction: str) -> None:
    @intrinsic
    def apply(_context: Any, first: Any, second: Any) -> Any:
        def codegen(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            # A product may fuse with a sum, but sums keep their order.
            return getattr(builder, instruction)(*arguments, flags=["contract"])

        return VECTOR(VECTOR, VECTOR), codegen

    @overload(operation, strict=False)
    def _on_vectors(first: Any, second: Any) -> Any:
        return (lambda first, second: apply(first, second)) if first == second == VECTOR else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
