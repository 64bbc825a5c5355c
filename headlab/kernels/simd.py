"""A Numba type for one SIMD register of float32, with arithmetic.

An episode's loops are a few registers long, too short for the compiler to vectorise well. So
every row that a kernel touches is padded to whole registers, and kernels step by `LANES`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, models, register_model, type_callable

WIDE = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
LANES = 16 if WIDE else 8
I32 = ir.IntType(32)
REGISTER = ir.VectorType(ir.FloatType(), LANES)
Vector = Any  # for annotations
intrinsic: Callable[..., Any] = extending.intrinsic  # callers omit the first argument


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Vector")


VECTOR = _VectorType()
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, REGISTER))


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def broadcast(builder: Any, number: Any) -> Any:
    empty = ir.Constant(ir.VectorType(number.type, LANES), ir.Undefined)
    single = builder.insert_element(empty, number, I32(0))
    return shuffle(builder, single, single, [0] * LANES)


def first_lanes(builder: Any, count: Any) -> Any:
    """A mask that is true in the first `count` lanes."""
    lanes = ir.Constant(ir.VectorType(I32, LANES), list(range(LANES)))
    return builder.icmp_signed("<", lanes, broadcast(builder, builder.trunc(count, I32)))


def register_at(builder: Any, address: Any) -> Any:
    return builder.bitcast(address, REGISTER.as_pointer())


def _as_registers(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    return [
        value
        if kind == VECTOR
        else broadcast(builder, context.cast(builder, value, kind, types.float32))
        for kind, value in zip(signature.args, values, strict=True)
    ]


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind = signature.args[0]
    array = context.make_array(kind)(context, builder, values[0])
    return register_at(
        builder, cgutils.get_item_pointer(context, builder, kind, array, values[1:3])
    )


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row, column : column + LANES]`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=4)

    return VECTOR(matrix, types.intp, types.intp), generate


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[3], _address(context, builder, signature, values), align=4)

    return types.void(matrix, types.intp, types.intp, VECTOR), generate


def _masked(builder: Any, verb: str, kind: Any, result: Any, *arguments: Any) -> Any:
    element = kind.element.intrinsic_name
    declared = ir.FunctionType(result, [argument.type for argument in arguments])
    name = f"llvm.masked.{verb}.v{kind.count}{element}.p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, declared, name), arguments)


def masked_store(builder: Any, vector: Any, address: Any, mask: Any) -> None:
    target = builder.bitcast(address, vector.type.as_pointer())
    _masked(builder, "store", vector.type, ir.VoidType(), vector, target, I32(1), mask)


def _within_row(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Any, Any, Any]:
    """For `matrix[row, column : column + LANES]`: its type, its address, and which lanes exist."""
    matrix = context.make_array(signature.args[0])(context, builder, values[0])
    kind = ir.VectorType(context.get_data_type(signature.args[0].dtype), LANES)
    address = builder.bitcast(_address(context, builder, signature, values), kind.as_pointer())
    room = builder.sub(builder.extract_value(matrix.shape, 1), values[2])
    return kind, address, first_lanes(builder, room)


@intrinsic
def load_within(_: Any, matrix: Any, row: Any, column: Any, beyond: Any) -> Any:
    """`load` from unpadded floats or integers. Lanes past the row's end get `beyond`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind, address, mask = _within_row(context, builder, signature, values)
        read = _masked(builder, "load", kind, kind, address, I32(1), mask, ir.Constant(kind, None))
        numbers = read if kind == REGISTER else builder.sitofp(read, REGISTER)
        return builder.select(mask, numbers, broadcast(builder, values[3]))

    return VECTOR(matrix, types.intp, types.intp, types.float32), generate


@intrinsic
def store_within(_: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind, address, mask = _within_row(context, builder, signature, values)
        numbers = values[3] if kind == REGISTER else builder.fptosi(values[3], kind)
        masked_store(builder, numbers, address, mask)

    return types.void(matrix, types.intp, types.intp, VECTOR), generate


def _lanewise(function: Any, arity: int, emit: Callable[..., Any]) -> None:
    """Define `function` on vectors. A plain number among the arguments fills all lanes."""

    def infer(_: Any) -> Any:
        def result(*kinds: Any) -> Any:
            return VECTOR if VECTOR in kinds else None

        return (lambda a, b: result(a, b)) if arity == 2 else lambda a, b, c, d: result(a, b, c, d)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_as_registers(context, builder, signature, values))

    type_callable(function)(infer)
    mixes = [(VECTOR, VECTOR), (VECTOR, types.Number), (types.Number, VECTOR)]
    for kinds in mixes if arity == 2 else [(types.Any,) * arity]:
        lower_builtin(function, *kinds)(generate)


def _arithmetic(instruction: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])


def _if_less(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return _if_less(builder, a, b, b, a)


def if_less(a: Vector, b: Vector, then: Vector, otherwise: Vector) -> Vector:
    """In each lane, `then if a < b else otherwise`. For kernels only."""


def maximum(a: Vector, b: Vector) -> Vector:
    """The larger in each lane. For kernels only."""


_lanewise(if_less, 4, _if_less)
_lanewise(maximum, 2, _larger)
for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _prefix in ("", "i"):
        _lanewise(getattr(operator, _prefix + _name), 2, _arithmetic(_instruction))


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """A vector with `number` in every lane."""
    return VECTOR(types.float32), lambda _, builder, __, values: broadcast(builder, values[0])


@intrinsic
def lane_numbers(_: Any) -> Any:
    return VECTOR(), lambda *_: ir.Constant(REGISTER, [float(lane) for lane in range(LANES)])


def _across_lanes(merge: Callable[..., Any]) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        vector, width = values[0], LANES
        while width := width // 2:
            halves = (list(range(start, start + width)) for start in (0, width))
            vector = merge(builder, *(shuffle(builder, vector, vector, half) for half in halves))
        return builder.extract_element(vector, I32(0))

    return intrinsic(lambda _, vector: (types.float32(VECTOR), generate))


total = _across_lanes(_arithmetic("fadd"))
largest = _across_lanes(_larger)


@intrinsic
def tag_of(_: Any, tags: Any, vector: Any, number: Any) -> Any:
    """The whole number that `tags` holds in the first lane where `vector` equals `number`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        equal = builder.fcmp_ordered("==", values[1], broadcast(builder, values[2]))
        bits = builder.zext(builder.bitcast(equal, ir.IntType(LANES)), I32)
        lane = builder.cttz(builder.or_(bits, I32(1 << LANES - 1)), cgutils.true_bit)
        return builder.fptosi(builder.extract_element(values[0], lane), cgutils.intp_t)

    return types.intp(VECTOR, VECTOR, types.float32), generate
