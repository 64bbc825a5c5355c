"""Elementary functions of a SIMD register, in a few instructions each."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from cache.compiling import subroutine
from headlab.kernels.simd import I32, LANES, REGISTER, VECTOR, Vector, intrinsic, maximum


@intrinsic
def _power_of_two(_: Any, rounded: Any) -> Any:
    """2 ** n, for `rounded` = n + ROUNDER, whose lowest bits are n."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        whole = ir.VectorType(I32, LANES)
        biased = builder.add(builder.bitcast(values[0], whole), ir.Constant(whole, [127] * LANES))
        return builder.bitcast(builder.shl(biased, ir.Constant(whole, [23] * LANES)), REGISTER)

    return VECTOR(VECTOR), generate


ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to a whole number
LN2 = float(np.log(2))
LN2_HEAD = 355 / 512  # few enough bits that its multiples are exact


@subroutine
def exp(power: Vector) -> Vector:
    """e ** power to float32 precision, for power <= 0. Powers under -60 count as -60."""
    power = maximum(power, -60.0)
    rounded = power * (1 / LN2) + ROUNDER
    doublings = rounded - ROUNDER
    rest = power - doublings * LN2_HEAD - doublings * (LN2 - LN2_HEAD)
    series = 1 / 24 + rest * (1 / 120 + rest * (1 / 720 + rest * (1 / 5040)))
    return (1 + rest * (1 + rest * (1 / 2 + rest * (1 / 6 + rest * series)))) * _power_of_two(
        rounded
    )


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind, name = ir.FunctionType(REGISTER, [REGISTER]), f"llvm.sqrt.v{LANES}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)

    return VECTOR(VECTOR), generate


@intrinsic
def _bits(_: Any, vector: Any) -> Any:
    """Each lane's bits, read as a whole number."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.sitofp(builder.bitcast(values[0], ir.VectorType(I32, LANES)), REGISTER)

    return VECTOR(VECTOR), generate


@subroutine
def log(number: Vector) -> Vector:
    """The natural logarithm to float32 precision, for numbers from 1 up."""
    rough = (_bits(number) * 2.0**-23 - 127) * LN2  # at most 0.06 too low
    rest = number * exp(0 - rough)
    ratio = (rest - 1) / (rest + 1)
    return rough + ratio * (2 + ratio * ratio * (2 / 3))
