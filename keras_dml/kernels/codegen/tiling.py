"""A matmul as a shader. A group makes one tile of the result, from slices of the operands in shared memory.

Its threads form a grid, which repeats over the tile. Terms are added in order, in float32 unless it is `packed`.
"""

import functools
from collections.abc import Sequence

from keras_dml.kernels.codegen import packed
from keras_dml.kernels.codegen.evaluators import Evaluator, Writer, bound
from keras_dml.kernels.codegen.slices import Side, Slices
from keras_dml.kernels.dxil.bitcode import FLOAT
from keras_dml.kernels.dxil.builder import Scalar, Shader, Size
from keras_dml.kernels.ir import expressions, program
from keras_dml.kernels.ir.program import Matmul, accumulator


def _position(matmul: Matmul, group: Scalar) -> tuple[Scalar, Sequence[Scalar]]:
    """A group's batch, and the row and the column of its tile."""
    counts = matmul.blocks[::-1] if matmul.goes_across else matmul.blocks
    fast, slow = (Size(count, "blocks", axis) for axis, count in enumerate(counts))
    strip = group.op("udiv", fast)  # Never by a shift, which would take another shader.
    batch = strip.op("udiv", slow)
    first, second = group - strip * fast, strip - batch * slow
    goes_across = group.constant(Size(matmul.goes_across, "order")).op("ne", 0)
    return batch, (second.where(goes_across, first), first.where(goes_across, second))


def write(shader: Shader, writer: Writer, matmul: Matmul, group: Scalar) -> None:
    sizes = matmul.sizes
    batch, blocks = _position(matmul, group)
    sides = [Side(shader, writer, matmul, axis, batch, block) for axis, block in enumerate(blocks)]
    # A grid of several rows may have a few groups too many.
    exists = [batch.op("below", sizes.b)] if matmul.groups > program.MAX_GROUPS else []
    roots = [matmul.condition, *(node for each in matmul.stores for node in (each.address, each.value))]
    rows, columns = sides
    variables = sizes._replace(n=sizes.n // matmul.width).variables
    accumulators = [*map(accumulator, range(matmul.width))]

    def finish_row(turn: Scalar, *totals: Scalar) -> list[Scalar]:
        """Stores the first row, and moves the others up. As a loop, it leaves a driver less to compile."""
        evaluate = Evaluator(writer)
        row = rows.place(turn)
        ready = []
        for number in range(columns.count // matmul.width):
            column = columns.place(turn.constant(number))
            given = bound([*zip(variables, (batch, row, column), strict=False)])
            given.update(zip(accumulators, totals[number * matmul.width :], strict=False))
            condition, *found = evaluate(roots, given)
            tests = [rows.has(row), columns.has(column)]
            tests += exists + ([] if expressions.value_of(matmul.condition) else [condition.op("ne", 0)])
            ready.append((tests, found))
        for tests, found in ready:  # After all the loads, as a driver moves none past a store.
            with shader.when(functools.reduce(Scalar.__and__, tests)):
                for each, place, x in zip(matmul.stores, found[::2], found[1::2], strict=True):
                    writer.store(each.view, place, x)
        # Zeros fill the last row: left as it is, it would make phis that name themselves, which vkd3d refuses.
        return [*totals[columns.count :], *[shader.number(0, FLOAT)] * columns.count]

    add_up = packed.totals if matmul.packed else _totals
    shader.repeat(rows.count, finish_row, add_up(shader, Slices(shader, writer, matmul, sides), matmul))


def _totals(shader: Shader, slices: Slices, matmul: Matmul) -> list[Scalar]:
    at_once = matmul.at_once

    def add(turn: Scalar, *totals: Scalar) -> list[Scalar]:
        sums = list(totals)
        for step in range(at_once):
            sums = slices.add_term(slices.starts(turn * at_once + step), sums)
        return sums

    def advance(turn: Scalar, *totals: Scalar) -> list[Scalar]:
        """The next slice is on its way while this one is used. One too many in the end spares a copy of this code."""
        shares = slices.fetch(turn + 1)
        if at_once == matmul.tile.depth:
            sums = add(zero, *totals)
        else:
            sums = (
                shader.repeat(matmul.tile.depth // at_once, add, totals) if at_once > 1 else slices.add_singly(totals)
            )
        shader.barrier()
        slices.stash(shares)
        return sums

    slices.stash(slices.fetch(zero := shader.thread().constant(0)))
    return shader.repeat(Size(slices.count, "slices"), advance, [shader.number(0, FLOAT)] * slices.results)
