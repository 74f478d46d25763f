"""A SIMD vector type for Numba kernels, which holds consecutive columns of a row in registers.

A sum over gathered rows is only fast while the running total stays in registers. The compiler keeps an LLVM vector
there on any processor, but not an array. Vectors support + - * / with each other and with scalars.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

NARROW_LANES, MEDIUM_LANES, WIDE_LANES = 16, 32, 64
"""The lane counts of vectors. A row that is wider than `WIDE_LANES` takes several vectors."""

# `_nrt` turns off reference counting, which would double the time of these helpers. Wrappers for calls from Python and
# C would only add to the compile time.
_NO_WRAPPERS: Any = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_INLINE_OPTIONS: Any = {"forceinline": True, "error_model": "numpy", "_nrt": False} | _NO_WRAPPERS
jit_inline: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.njit(**_INLINE_OPTIONS)
"""Compile a helper that is inlined into kernels. It must not allocate arrays, and Python cannot call it."""

_INDEX = ir.IntType(32)
_FMA_FLAGS = ["contract"]  # allow fused multiply-add, but no reordering


class VectorType(types.Type):
    """The Numba type of a vector of `lanes` values of `dtype`."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


def _define_intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    return intrinsic(prefer_literal=True)(definition)


@_define_intrinsic
def make_zero_vector(typing: Any, table: Any, lanes: Any) -> Any:
    """Return a vector of zeros with the dtype of `table`. `lanes` must be a constant."""
    vector = VectorType(table.dtype, lanes.literal_value)
    return vector(table, lanes), lambda context, *_: context.get_constant_null(vector)


@_define_intrinsic
def load_vector(typing: Any, prototype: Any, table: Any, row: Any, start: Any) -> Any:
    """Return `table[row, start:]` as a vector typed like `prototype`, zero-padded. `table` must be C-contiguous."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, is_full, mask, size = _locate_vector(context, builder, signature, arguments)
        ir_type, result = address.type.pointee, cgutils.alloca_once(builder, address.type.pointee)
        with builder.if_else(is_full, likely=True) as (full, partial):
            with full:
                builder.store(builder.load(address, align=size.constant), result)
            with partial:
                part = _call_intrinsic(
                    builder, "masked.load", ir_type, ir_type, address, size, mask, ir.Constant(ir_type, None)
                )
                builder.store(part, result)
        return builder.load(result)

    return (prototype(prototype, table, types.intp, types.intp), generate_code) if table.layout == "C" else None


@_define_intrinsic
def store_vector(typing: Any, vector: Any, table: Any, row: Any, start: Any) -> Any:
    """Write `vector` to `table[row, start:]`, discarding lanes beyond the end of the row."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, is_full, mask, size = _locate_vector(context, builder, signature, arguments)
        with builder.if_else(is_full, likely=True) as (full, partial):
            with full:
                builder.store(arguments[0], address, align=size.constant)
            with partial:
                _call_intrinsic(
                    builder, "masked.store", arguments[0].type, ir.VoidType(), arguments[0], address, size, mask
                )

    return (types.none(vector, table, types.intp, types.intp), generate_code) if table.layout == "C" else None


@_define_intrinsic
def prefetch_vector(typing: Any, prototype: Any, table: Any, row: Any, start: Any) -> Any:
    """Prefetch the memory that `load_vector` would read for the same arguments."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, _, _, size = _locate_vector(context, builder, signature, arguments)
        address = builder.bitcast(address, cgutils.voidptr_t)
        ir_type = ir.FunctionType(ir.VoidType(), [address.type, _INDEX, _INDEX, _INDEX])
        function = cgutils.get_or_insert_function(builder.module, ir_type, "llvm.prefetch.p0")
        for line in range(0, prototype.lanes * size.constant, 64):
            builder.call(function, [builder.gep(address, [_INDEX(line)]), *map(_INDEX, (0, 3, 1))])  # read, L1, data

    return types.none(prototype, table, types.intp, types.intp), generate_code


@_define_intrinsic
def compute_sqrt(typing: Any, vector: Any) -> Any:
    """Return the square root of each lane of `vector`."""
    return vector(vector), lambda context, builder, signature, x: _call_intrinsic(
        builder, "sqrt", x[0].type, x[0].type, x[0]
    )


@_define_intrinsic
def compute_relu(typing: Any, vector: Any) -> Any:
    """Return `vector` with zero in place of each negative lane."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (x,), zero = arguments, arguments[0].type(None)
        return builder.select(builder.fcmp_ordered("<", x, zero), zero, x)

    return vector(vector), generate_code


@_define_intrinsic
def compute_exp2(typing: Any, vector: Any) -> Any:
    """Return 2 to the power of each lane of `vector`, within 2 ulp. The result must be a normal number."""
    bits, degree = vector.dtype.bitwidth, 7 if vector.dtype.bitwidth == 32 else 13
    info, integer_type = np.finfo(vector.dtype.name), ir.VectorType(ir.IntType(bits), vector.lanes)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (x,), splat = arguments, lambda value: arguments[0].type([float(value)] * vector.lanes)
        # Adding this rounds x to an integer and leaves its biased exponent in the low bits.
        rounder = splat(1.5 * 2**info.nmant + info.maxexp - 1)
        rounded = builder.fadd(x, rounder, flags=_FMA_FLAGS)
        fraction, series = builder.fsub(x, builder.fsub(rounded, rounder, flags=_FMA_FLAGS), flags=_FMA_FLAGS), None
        for term in (splat(math.log(2) ** n / math.factorial(n)) for n in range(degree, -1, -1)):
            series = (
                builder.fadd(builder.fmul(series, fraction, flags=_FMA_FLAGS), term, flags=_FMA_FLAGS)
                if series
                else term
            )
        power = builder.shl(builder.bitcast(rounded, integer_type), integer_type([info.nmant] * vector.lanes))
        return builder.fmul(series, builder.bitcast(power, x.type), flags=_FMA_FLAGS)

    return vector(vector), generate_code


def _locate_vector(context: Any, builder: Any, signature: Any, arguments: Any) -> tuple[Any, Any, Any, Any]:
    """Return a vector's address, whether it lies within its row, the mask of the lanes that do, and a lane's bytes."""
    (vector, table, row, start), lanes = arguments, signature.args[0].lanes
    table = context.make_array(signature.args[1])(context, builder, table)
    width = builder.extract_value(table.shape, 1)
    address = builder.gep(table.data, [builder.add(builder.mul(row, width), start)])
    remaining = builder.sub(width, start)
    is_full = builder.icmp_signed(">=", remaining, remaining.type(lanes))
    remaining = builder.trunc(remaining, _INDEX)
    mask = builder.icmp_signed(
        "<", ir.VectorType(_INDEX, lanes)(list(range(lanes))), _broadcast_scalar(builder, remaining, lanes)
    )
    size = _INDEX(signature.args[0].dtype.bitwidth // 8)
    return builder.bitcast(address, vector.type.as_pointer()), is_full, mask, size


def _broadcast_scalar(builder: Any, value: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, _INDEX(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, lanes)(None))


def _call_intrinsic(builder: Any, name: str, vector_type: Any, result: Any, *arguments: Any) -> Any:
    name = f"llvm.{name}.v{vector_type.count}{vector_type.element.intrinsic_name}" + ".p0" * name.startswith("masked")
    ir_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, ir_type, name), arguments)


def _define_operator(instruction: str, *operators: Any) -> None:
    @_define_intrinsic
    def apply_instruction(typing: Any, left: Any, right: Any) -> Any:
        vector = left if isinstance(left, VectorType) else right

        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            sides = [
                a if isinstance(a.type, ir.VectorType) else _broadcast_scalar(builder, a, vector.lanes)
                for a in arguments
            ]
            return getattr(builder, instruction)(*sides, flags=_FMA_FLAGS)

        return vector(*(side if side == vector else vector.dtype for side in (left, right))), generate_code

    def get_implementation(left: Any, right: Any) -> Any:
        return (lambda left, right: apply_instruction(left, right)) if VectorType in (type(left), type(right)) else None

    for function in operators:
        overload(function, strict=False, jit_options=_NO_WRAPPERS)(get_implementation)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub)
_define_operator("fmul", operator.mul)
_define_operator("fdiv", operator.truediv)
