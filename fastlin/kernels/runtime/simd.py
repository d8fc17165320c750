"""A `Vector` of float64 lanes for compiled code, with its arithmetic.

Operators work lane by lane, and a float operand is broadcast to every lane.
A vector has `LANES` lanes, unless it comes from `load_four`. Nothing here is reordered or fused
unless its name says so.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from fastlin.kernels.runtime.jit import TARGET

HAS_AVX512 = "+avx512f" in TARGET[2].split(",")
LANES = 8 if HAS_AVX512 else 4
CACHE_LINE = 64

DOUBLE = ir.DoubleType()
INT32 = ir.IntType(32)
VECTOR = ir.VectorType(DOUBLE, LANES)

Vector = Any
"""The annotation for vectors, which exist only in compiled code."""

Definition = tuple[Any, Callable[..., Any]]
"""What an intrinsic returns: its signature, and the function that emits its code."""


class VectorType(types.Type):
    """Numba's type for a `Vector`."""

    def __init__(self, n_lanes: int) -> None:
        super().__init__(f"Vector{n_lanes}")
        self.n_lanes = n_lanes


vector, _vector4 = VectorType(LANES), VectorType(4)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, ir.VectorType(DOUBLE, numba_type.n_lanes))


def emit_call(builder: ir.IRBuilder, name: str, *operands: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic whose operands and result share one floating-point type."""
    kind = operands[0].type
    suffix = f"v{kind.count}f64" if isinstance(kind, ir.VectorType) else "f64"
    signature = ir.FunctionType(kind, [kind] * len(operands))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, operands)


def emit_shuffle(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, lanes: Sequence[int]) -> ir.Value:
    """Select `lanes` from the concatenation of `a` and `b`."""
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(INT32, len(lanes)), list(lanes)))


def emit_broadcast(builder: ir.IRBuilder, value: ir.Value, n_lanes: int = LANES) -> ir.Value:
    """Broadcast a float to every lane. A vector is returned unchanged."""
    if value.type != DOUBLE:
        return value
    first = builder.insert_element(VECTOR(ir.Undefined), value, INT32(0))
    return emit_shuffle(builder, first, first, [0] * n_lanes)


def emit_interleave(
    builder: ir.IRBuilder, a: ir.Value, b: ir.Value, run: int
) -> tuple[ir.Value, ir.Value]:
    """Swap the odd runs of `run` lanes in `a` with the even runs in `b`."""
    evens = [lane + (LANES - run if lane & run else 0) for lane in range(LANES)]
    odds = [lane + run for lane in evens]
    return emit_shuffle(builder, a, b, evens), emit_shuffle(builder, a, b, odds)


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value, level: int = 2) -> None:
    """Prefetch a line into the cache of that level. An invalid address is harmless."""
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    read_access, locality, data_cache = INT32(0), INT32(4 - level), INT32(1)
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    builder.call(function, [pointer, read_access, locality, data_cache])


def emit_floor_power_of_two(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Keep only the exponent's bits."""
    int64 = ir.IntType(64)
    bits = ir.VectorType(int64, LANES) if value.type == VECTOR else int64
    exponent = builder.and_(builder.bitcast(value, bits), bits(0x7FF << 52))
    return builder.bitcast(exponent, value.type)


def _emit_max(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _overload(function: Callable[..., Any], arity: int, emit: Callable[..., ir.Value]) -> None:
    """Overload `function` for vector operands."""

    def typer(*operands: types.Type) -> types.Type | None:
        kinds = {*operands} - {types.float64}
        return kinds.pop() if kinds in ({vector}, {_vector4}) else None

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        n_lanes = signature.return_type.n_lanes
        return emit(builder, *(emit_broadcast(builder, arg, n_lanes) for arg in args))

    if arity == 1:
        type_callable(function)(lambda context: lambda a: typer(a))
        lower_builtin(function, VectorType)(lower)
    else:
        type_callable(function)(lambda context: lambda a, b: typer(a, b))
        for operands in (VectorType,) * 2, (VectorType, types.float64), (types.float64, VectorType):
            lower_builtin(function, *operands)(lower)


_overload(operator.add, 2, ir.IRBuilder.fadd)
_overload(operator.iadd, 2, ir.IRBuilder.fadd)
_overload(operator.sub, 2, ir.IRBuilder.fsub)
_overload(operator.mul, 2, ir.IRBuilder.fmul)
_overload(operator.truediv, 2, ir.IRBuilder.fdiv)
_overload(operator.neg, 1, ir.IRBuilder.fneg)
_overload(abs, 1, lambda builder, a: emit_call(builder, "fabs", a))


def _define_lanewise(emit: Callable[..., ir.Value], *operands: types.Type) -> Definition:
    """Define a function of floats and vectors that returns a vector if any operand is one."""
    kinds = [kind if isinstance(kind, VectorType) else types.float64 for kind in operands]
    result = next((kind for kind in kinds if kind != types.float64), types.float64)

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        if result != types.float64:
            args = [emit_broadcast(builder, arg, result.n_lanes) for arg in args]
        return emit(builder, *args)

    return result(*kinds), codegen


@intrinsic
def fma(typing_context: Any, a: Any, b: Any, c: Any) -> Definition:
    """Return `a * b + c` with a single rounding, even where that takes a library call."""
    return _define_lanewise(lambda builder, *args: emit_call(builder, "fma", *args), a, b, c)


@intrinsic
def muladd(typing_context: Any, a: Any, b: Any, c: Any) -> Definition:
    """Return `a * b + c` fused or unfused, whichever is faster."""
    return _define_lanewise(lambda builder, *args: emit_call(builder, "fmuladd", *args), a, b, c)


@intrinsic
def sqrt(typing_context: Any, a: Any) -> Definition:
    """Return the square root, which is NaN for a negative number."""
    return _define_lanewise(lambda builder, value: emit_call(builder, "sqrt", value), a)


@intrinsic
def maximum(typing_context: Any, a: Any, b: Any) -> Definition:
    """Return the larger value, or `b` if either is NaN."""
    return _define_lanewise(_emit_max, a, b)


@intrinsic
def where_positive(typing_context: Any, condition: Any, a: Any, b: Any) -> Definition:
    """Return `a` where `condition` is positive, and `b` elsewhere."""

    def emit(builder: ir.IRBuilder, condition: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        return builder.select(builder.fcmp_ordered(">", condition, condition.type(None)), a, b)

    return _define_lanewise(emit, condition, a, b)


@intrinsic
def floor_power_of_two(typing_context: Any, a: Any) -> Definition:
    """Return the largest power of two up to `abs(a)`, or zero if `a` is subnormal."""
    return _define_lanewise(emit_floor_power_of_two, a)


@intrinsic
def split_exponent(typing_context: Any, a: Any) -> Definition:
    """Return vectors m and e with `a == m * 2**e` and `1 <= m < 2`, for positive normal numbers."""
    result_type = types.UniTuple(vector, 2)

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        longs, ints = ir.VectorType(ir.IntType(64), LANES), ir.VectorType(INT32, LANES)
        bits = builder.bitcast(args[0], longs)
        exponent = builder.sub(builder.lshr(bits, longs(52)), longs(1023))
        mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, longs(52))), VECTOR)
        exponent = builder.sitofp(builder.trunc(exponent, ints), VECTOR)
        return context.make_tuple(builder, result_type, [mantissa, exponent])

    return result_type(vector), codegen


@intrinsic
def broadcast(typing_context: Any, a: Any) -> Definition:
    """Return a vector with `a` in every lane."""
    return vector(types.float64), lambda context, builder, _, args: emit_broadcast(builder, args[0])


@intrinsic
def is_zero(typing_context: Any, a: Any) -> Definition:
    """Return whether a float, or every lane of a vector, is zero."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        differs = builder.fcmp_unordered("!=", args[0], args[0].type(None))
        bits = builder.bitcast(differs, ir.IntType(LANES if a == vector else 1))
        return builder.icmp_unsigned("==", bits, bits.type(0))

    return types.boolean(a), codegen


def _define_reduction(combine: Callable[..., ir.Value], kind: VectorType) -> Definition:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        value = args[0]
        while half := value.type.count // 2:
            lower = emit_shuffle(builder, value, value, range(half))
            upper = emit_shuffle(builder, value, value, range(half, 2 * half))
            value = combine(builder, lower, upper)
        return builder.extract_element(value, INT32(0))

    return types.float64(kind), codegen


@intrinsic
def lane_sum(typing_context: Any, a: Any) -> Definition:
    """Return the sum of the lanes."""
    return _define_reduction(ir.IRBuilder.fadd, a)


@intrinsic
def lane_max(typing_context: Any, a: Any) -> Definition:
    """Return the largest lane."""
    return _define_reduction(_emit_max, a)


def emit_element_pointer(
    context: Any, builder: ir.IRBuilder, kind: Any, array: ir.Value, index: Sequence[ir.Value]
) -> ir.Value:
    """Point to `array[index]`, with bounds checks if they are enabled."""
    view, is_checked = context.make_array(kind)(context, builder, array), context.enable_boundscheck
    return cgutils.get_item_pointer(context, builder, kind, view, index, boundscheck=is_checked)


def emit_pointer(
    context: Any,
    builder: ir.IRBuilder,
    kind: Any,
    array: ir.Value,
    index: Sequence[ir.Value],
    n_lanes: int = LANES,
) -> ir.Value:
    """Point to the vector that starts at `array[index]`, with bounds checks if they are enabled."""
    view = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck:
        last = [*index[:-1], builder.add(index[-1], index[-1].type(n_lanes - 1))]
        cgutils.get_item_pointer(context, builder, kind, view, last, boundscheck=True)
    first = cgutils.get_item_pointer(context, builder, kind, view, index)
    return builder.bitcast(first, ir.VectorType(DOUBLE, n_lanes).as_pointer())


def _get_index_type(array: Any) -> types.Type:
    return types.UniTuple(types.intp, array.ndim) if array.ndim > 1 else types.intp


def _emit_address(
    context: Any, builder: ir.IRBuilder, signature: Any, args: Any, n_lanes: int
) -> ir.Value:
    kind = signature.args[0]
    index = cgutils.unpack_tuple(builder, args[1]) if kind.ndim > 1 else [args[1]]
    return emit_pointer(context, builder, kind, args[0], index, n_lanes)


def _define_load(kind: VectorType, array: Any) -> Definition:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.load(_emit_address(context, builder, signature, args, kind.n_lanes), align=8)

    return kind(array, _get_index_type(array)), codegen


@intrinsic
def load(typing_context: Any, array: Any, index: Any) -> Definition:
    """Return the vector that starts at `array[index]` and runs along the last axis."""
    return _define_load(vector, array)


@intrinsic
def load_four(typing_context: Any, array: Any, index: Any) -> Definition:
    """Return the four-lane vector that starts at `array[index]`."""
    return _define_load(_vector4, array)


@intrinsic
def store(typing_context: Any, array: Any, index: Any, value: Any) -> Definition:
    """Write a vector where `load` would read it."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        builder.store(
            args[2], _emit_address(context, builder, signature, args, value.n_lanes), align=8
        )

    return types.void(array, _get_index_type(array), value), codegen


def _emit_pointers(
    context: Any, builder: ir.IRBuilder, signature: Any, args: Any
) -> list[ir.Value]:
    array, indices = (signature.args[0], args[0]), cgutils.unpack_tuple(builder, args[1])
    return [emit_element_pointer(context, builder, *array, [i]) for i in indices]


@intrinsic
def gather_four(typing_context: Any, array: Any, indices: Any) -> Definition:
    """Return `array[indices]`, for a tuple of four. Hardware gathers are often slower."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        result = ir.VectorType(DOUBLE, 4)(ir.Undefined)
        for lane, pointer in enumerate(_emit_pointers(context, builder, signature, args)):
            result = builder.insert_element(result, builder.load(pointer), INT32(lane))
        return result

    return _vector4(array, indices), codegen


@intrinsic
def scatter_four(typing_context: Any, array: Any, indices: Any, value: Any) -> Definition:
    """Write a vector where `gather_four` would read it."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        for lane, pointer in enumerate(_emit_pointers(context, builder, signature, args)):
            builder.store(builder.extract_element(args[2], INT32(lane)), pointer)

    return types.void(array, indices, value), codegen


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Definition:
    """Prefetch the cache line at `address` into the level-2 cache."""
    return types.void(types.intp), lambda context, builder, _, args: emit_prefetch(builder, args[0])


@intrinsic
def prefetch_l1(typing_context: Any, address: Any) -> Definition:
    """Prefetch the cache line at `address` into the level-1 cache."""
    return types.void(types.intp), lambda _, builder, __, args: emit_prefetch(builder, args[0], 1)
