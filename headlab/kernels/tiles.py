"""The innermost loops of our two matrix products, unrolled so that all sums stay in registers.

A tile that overhangs its matrix repeats the last row. Every entry is summed in the same order
wherever it falls, so no result depends on its neighbours.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from headlab.kernels.buffers import PADDING
from headlab.kernels.simd import (
    I32,
    LANES,
    REGISTER,
    WIDE,
    broadcast,
    first_lanes,
    intrinsic,
    masked_store,
    register_at,
    shuffle,
)

HEIGHT = 5
WIDTH = 5 if WIDE else 2  # AVX-512 has 32 registers, and AVX2 has 16
BROAD = 4 if WIDE else 2  # registers across the widest tile of a blend
INDEX = cgutils.intp_t
ZEROS = ir.Constant(REGISTER, None)
Pairs = Iterable[tuple[Any, Any]]  # two factors for each running sum


class _Emitter:
    """The few operations from which the tiles are built."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.builder = builder
        self.arguments = [
            context.make_array(kind)(context, builder, value)
            if isinstance(kind, types.Array)
            else value
            for kind, value in zip(signature.args, values, strict=True)
        ]

    def length(self, array: Any, axis: int = 0) -> Any:
        return self.builder.extract_value(array.shape, axis)

    def clamped(self, first: Any, offsets: range, array: Any) -> list[Any]:
        last = self.builder.sub(self.length(array), INDEX(1))
        places = [self.builder.add(first, INDEX(offset)) for offset in offsets]
        return [
            self.builder.select(self.builder.icmp_signed("<", p, last), p, last) for p in places
        ]

    def row(self, matrix: Any, number: Any) -> Any:
        return self.builder.gep(matrix.data, [self.builder.mul(number, self.length(matrix, 1))])

    def listed_row(self, matrix: Any, rows: Any, place: Any) -> Any:
        number = self.builder.load(self.builder.gep(rows.data, [place]))
        return self.row(matrix, self.builder.sext(number, INDEX))

    def register(self, row: Any, column: Any) -> Any:
        return register_at(self.builder, self.builder.gep(row, [column]))

    def prefetch(self, row: Any, column: Any, level: int) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
        function = cgutils.get_or_insert_function(self.builder.module, kind, "llvm.prefetch.p0")
        reading, nearness, data = I32(0), I32(4 - level), I32(1)
        byte = self.builder.bitcast(self.register(row, column), cgutils.voidptr_t)
        self.builder.call(function, [byte, reading, nearness, data])

    def zeros(self, count: int) -> list[Any]:
        """Variables for running sums, which the compiler keeps in registers."""
        return [cgutils.alloca_once_value(self.builder, ZEROS) for _ in range(count)]

    def accumulate(
        self, sums: list[Any], loop: tuple, factors: Callable[[Any], Iterator[Pairs]]
    ) -> list[Any]:
        """Add each round of pairs' products to the `sums`, over a loop's start, stop and step."""
        builder = self.builder
        with cgutils.for_range_slice(builder, *loop) as (place, _):
            for pairs in factors(place):
                for running, pair in zip(sums, pairs, strict=True):
                    product = builder.fmul(*pair, flags=["contract"])
                    builder.store(
                        builder.fadd(builder.load(running), product, flags=["contract"]), running
                    )
        return [builder.load(running) for running in sums]

    def totals(self, registers: list[Any]) -> list[Any]:
        """Each register's sum across its lanes, side by side. Folding in twos saves shuffles."""
        span = LANES
        while span := span // 2:
            low = [lane for lane in range(2 * LANES) if not lane & span]
            high = [lane + span for lane in low]
            pairs = zip(registers[::2], [*registers[1::2], registers[-1]], strict=False)
            registers = [
                self.builder.fadd(
                    shuffle(self.builder, *pair, low), shuffle(self.builder, *pair, high)
                )
                for pair in pairs
            ]
        return registers

    def store_line(self, sums: list[Any], lanes: list[int], row: Any, at: Any, listed: Any) -> None:
        """Put these `lanes` of two registers into `row[at:]`, as far as `listed` has entries."""
        builder = self.builder
        line = shuffle(builder, sums[0], sums[1], np.resize(lanes, 8).tolist())
        if not WIDE:  # AVX2's masked store is slow on AMD
            for lane, column in enumerate(self.clamped(at, range(len(lanes)), listed)):
                builder.store(builder.extract_element(line, I32(lane)), builder.gep(row, [column]))
            return
        within = first_lanes(builder, builder.sub(self.length(listed), at))
        mask = builder.and_(within, first_lanes(builder, INDEX(len(lanes))))
        masked_store(
            builder, line, builder.gep(row, [at]), shuffle(builder, mask, mask, [*range(8)])
        )


def _all_contiguous(*arrays: Any) -> bool:
    return all(array.layout == "C" for array in arrays)


def dot_tile(mirrored: bool) -> Any:
    """Make `out[i + a, j + b] = left[left_rows[i + a]] . right[right_rows[j + b]]`.

    Meanwhile it fetches `ahead`, a tuple of rows: two for the next episode, and any more for the
    next tiles.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emit = _Emitter(context, builder, signature, values)
        out, left, left_rows, i, right, right_rows, j, ahead = emit.arguments
        downs = emit.clamped(i, range(HEIGHT), left_rows)
        acrosses = emit.clamped(j, range(WIDTH), right_rows)
        rows = [emit.listed_row(left, left_rows, place) for place in downs]
        rows += [emit.listed_row(right, right_rows, place) for place in acrosses]
        as_array = context.make_array(signature.args[-1][0])
        wanted = [
            as_array(context, builder, row).data for row in cgutils.unpack_tuple(builder, ahead)
        ]

        def factors(line: Any) -> Iterator[Pairs]:
            """A cache line of each row, so that none is fetched twice."""
            for place, row in enumerate(wanted[: 2 + WIDTH]):
                emit.prefetch(row, line, level=2 if place < 2 else 1)
            for offset in range(0, PADDING, LANES):
                column = builder.add(line, INDEX(offset))
                loaded = [builder.load(emit.register(row, column), align=4) for row in rows]
                yield itertools.product(loaded[:HEIGHT], loaded[HEIGHT:])

        loop = INDEX(0), emit.length(left, 1), INDEX(PADDING)
        sums = emit.totals(emit.accumulate(emit.zeros(HEIGHT * WIDTH), loop, factors))
        places = np.arange(HEIGHT * WIDTH).reshape(HEIGHT, WIDTH)
        sides = [(places, downs, j, right_rows), (places.T, acrosses, i, left_rows)]
        for lines, numbers, column, columns in sides[: 1 + mirrored]:
            for lanes, number in zip(lines.tolist(), numbers, strict=True):
                emit.store_line(sums, lanes, emit.row(out, number), column, columns)

    @intrinsic
    def tile(
        _: Any,
        out: Any,
        left: Any,
        left_rows: Any,
        i: Any,
        right: Any,
        rows: Any,
        j: Any,
        ahead: Any,
    ) -> Any:
        assert _all_contiguous(out, left, left_rows, right, rows)
        return types.void(
            out, left, left_rows, types.intp, right, rows, types.intp, ahead
        ), generate

    return tile


def blend_tile(height: int, registers: int) -> Any:
    """Make `out[i + a, j:] = sum over s of weights[i + a, s] * table[rows[s], j:]`.

    `s` runs over `part`, a start and a stop. A part that starts past 0 goes on from `out`.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emit = _Emitter(context, builder, signature, values)
        out, weights, i, table, rows, j, part = emit.arguments
        start, stop = cgutils.unpack_tuple(builder, part)
        downs = emit.clamped(i, range(height), out)
        columns = [builder.add(j, INDEX(LANES * register)) for register in range(registers)]
        # The first tile of a column fetches the next column's part of each row. Where the whole
        # table is walked, the tiles below it find the rows in a cache, and bring later ones nearer.
        whole = builder.icmp_signed("==", emit.length(rows), emit.length(table))
        again = builder.and_(whole, builder.icmp_signed(">", i, INDEX(0)))
        later_row = builder.mul(INDEX(10), emit.length(table, 1))
        ahead = builder.select(again, later_row, INDEX(LANES * registers))

        def factors(place: Any) -> Iterator[Pairs]:
            row = emit.listed_row(table, rows, place)
            for column in columns[:: PADDING // LANES] if registers >= BROAD else ():
                emit.prefetch(row, builder.add(column, ahead), level=2)
            loaded = [builder.load(emit.register(row, column), align=4) for column in columns]
            numbers = [
                builder.load(builder.gep(emit.row(weights, down), [place])) for down in downs
            ]
            yield [(broadcast(builder, number), piece) for number in numbers for piece in loaded]

        targets = [emit.register(emit.row(out, down), at) for down in downs for at in columns]
        sums = emit.zeros(len(targets))
        with builder.if_then(builder.icmp_signed(">", start, INDEX(0))):
            for running, target in zip(sums, targets, strict=True):
                builder.store(builder.load(target, align=4), running)
        loop = start, stop, INDEX(1)
        for value, target in zip(emit.accumulate(sums, loop, factors), targets, strict=True):
            builder.store(value, target, align=4)

    @intrinsic
    def tile(
        _: Any, out: Any, weights: Any, i: Any, table: Any, rows: Any, j: Any, part: Any
    ) -> Any:
        assert _all_contiguous(out, weights, table, rows)
        span = types.UniTuple(types.intp, 2)
        return types.void(out, weights, types.intp, table, rows, types.intp, span), generate

    return tile


@intrinsic
def transpose_tile(_: Any, out: Any, i: Any, table: Any, rows: Any, j: Any) -> Any:
    """`out[i + a, j + b] = table[rows[j + b], i + a]` for a square, with zeros past `rows`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emit = _Emitter(context, builder, signature, values)
        out, i, table, rows, j = emit.arguments
        sources = (emit.listed_row(table, rows, at) for at in emit.clamped(j, range(LANES), rows))
        square = [builder.load(emit.register(row, i), align=4) for row in sources]
        half = LANES // 2
        zipped = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
        for _ in range(half.bit_length()):  # as many perfect shuffles as it takes to transpose
            square = [
                shuffle(builder, *pair, lanes)
                for pair in zip(square[:half], square[half:], strict=True)
                for lanes in (zipped[:LANES], zipped[LANES:])
            ]
        real = first_lanes(builder, builder.sub(emit.length(rows), j))
        for offset, line in enumerate(square):
            target = emit.register(emit.row(out, builder.add(i, INDEX(offset))), j)
            builder.store(builder.select(real, line, ZEROS), target, align=4)

    assert _all_contiguous(out, table, rows)
    return types.void(out, types.intp, table, rows, types.intp), generate
