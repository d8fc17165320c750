"""Sparse rows, read in place from a CSR matrix: products with vectors, and sums by column."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastlin.kernels.runtime.jit import Floats, Floats1, Ints, Ints1, Out2, helper, kernel
from fastlin.kernels.runtime.packing import DTYPE_CODES, read_element
from fastlin.kernels.runtime.simd import Definition

ROW_STARTS, COLUMNS, VALUES, START_SIZE, COLUMN_SIZE, VALUE_SIZE, VALUE_CODE, N_COLUMNS = range(8)
"""Indices into the descriptor from `describe_csr`."""

COUNT, WEIGHT, TOTAL, ABSOLUTE, SQUARES = range(5)
"""The columns of the result of `sum_columns`."""

NO_MATRIX = np.zeros(8, np.int64)


def describe_csr(matrix: Any) -> Ints:
    """Return the descriptor that kernels read. The caller must keep the CSR `matrix` alive."""
    arrays = matrix.indptr, matrix.indices, matrix.data
    addresses, sizes = [a.ctypes.data for a in arrays], [a.itemsize for a in arrays]
    return np.array([*addresses, *sizes, DTYPE_CODES[matrix.dtype], matrix.shape[1]])


@intrinsic
def _read_index(typing_context: Any, address: Any, size: Any, index: Any) -> Definition:
    """Return a non-negative element of an int32 or int64 array, whose item size is `size`."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        address, size, index = args
        result = cgutils.alloca_once(builder, index.type)
        with builder.if_else(builder.icmp_signed("==", size, size.type(4))) as branches:
            for branch, index_type in zip(branches, (ir.IntType(32), index.type), strict=True):
                with branch:
                    pointer = builder.gep(
                        builder.inttoptr(address, index_type.as_pointer()), [index]
                    )
                    builder.store(builder.zext(builder.load(pointer, align=1), index.type), result)
        return builder.load(result)

    return types.intp(types.intp, types.intp, types.intp), codegen


Csr = tuple[int, int, int, int, int, int, int]
"""The descriptor as a tuple, which the compiler can keep in registers across stores."""


@helper
def load_csr(csr: Ints) -> Csr:
    """Return a descriptor in the form that `get_row_range` and `read_entry` take."""
    return csr[0], csr[1], csr[2], csr[3], csr[4], csr[5], csr[6]


@helper
def get_row_range(matrix: Csr, row: int) -> tuple[int, int]:
    """Return the start and stop indices of the stored values in `row`."""
    address, size = matrix[ROW_STARTS], matrix[START_SIZE]
    return _read_index(address, size, row), _read_index(address, size, row + 1)


@helper
def read_entry(matrix: Csr, index: int) -> tuple[Any, float]:
    """Return the column and value stored at `index`. The column is unsigned, so it never wraps."""
    column = _read_index(matrix[COLUMNS], matrix[COLUMN_SIZE], index)
    value = read_element(matrix[VALUES] + index * matrix[VALUE_SIZE], matrix[VALUE_CODE])
    return np.uintp(column), value


@helper
def add_matvec(csr: Ints, first: int, vector: Floats, out: Floats) -> None:
    """Do `out += matrix[first:] @ vector`."""
    matrix = load_csr(csr)
    for i in range(len(out)):
        start, stop = get_row_range(matrix, first + i)
        total = out[i]
        for index in range(start, stop):
            column, value = read_entry(matrix, index)
            total += value * vector[column]
        out[i] = total


@helper
def add_transpose_matvec(csr: Ints, first: int, vector: Floats, out: Floats) -> None:
    """Do `out += vector @ matrix[first:]`."""
    matrix = load_csr(csr)
    for i in range(len(vector)):
        factor = vector[i]
        if factor != 0:
            start, stop = get_row_range(matrix, first + i)
            for index in range(start, stop):
                column, value = read_entry(matrix, index)
                out[column] += value * factor


def sum_columns(matrix: Any, first: int, weights: Floats, centre: Floats, scale: Floats) -> Floats:
    """Sum each column's stored values, over the rows from `first` on with positive weight.

    With `d = value - centre`, the sums are of 1, w, w·d, w·|d| and w·(d·scale)².
    """
    sums = np.zeros((matrix.shape[1], 5))
    _add_column_sums(
        describe_csr(matrix), first, np.ascontiguousarray(weights), centre, scale, sums
    )
    return sums


@kernel
def _add_column_sums(
    csr: Ints1, first: int, weights: Floats1, centre: Floats1, scale: Floats1, sums: Out2
) -> None:
    matrix = load_csr(csr)
    for i in range(len(weights)):
        weight = weights[i]
        start, stop = get_row_range(matrix, first + i)
        for index in range(start, stop):
            j, value = read_entry(matrix, index)
            deviation = value - centre[j]
            sums[j, COUNT] += weight > 0
            sums[j, WEIGHT] += weight
            sums[j, TOTAL] += weight * deviation
            sums[j, ABSOLUTE] += weight * abs(deviation)
            sums[j, SQUARES] += weight * (deviation * scale[j]) ** 2
