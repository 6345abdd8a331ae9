"""A matmul as a shader. A group makes one tile of the result, from slices of the operands in shared memory.

Its threads form a grid, which repeats over the tile. Terms are added in order, in float32.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence

from keras_dml.kernels.codegen.evaluators import Evaluator, Hoister, Writer, bound
from keras_dml.kernels.codegen.slices import Share, Side
from keras_dml.kernels.dxil.bitcode import FLOAT
from keras_dml.kernels.dxil.builder import Scalar, Shader, Size
from keras_dml.kernels.ir import expressions, program
from keras_dml.kernels.ir.program import ACCUMULATOR, NEXT_ACCUMULATOR, Matmul


def _position(matmul: Matmul, group: Scalar) -> tuple[Scalar, Sequence[Scalar]]:
    """A group's batch, and the row and the column of its tile."""
    counts = matmul.blocks[::-1] if matmul.goes_across else matmul.blocks
    fast, slow = (Size(count, "blocks", axis) for axis, count in enumerate(counts))
    strip = group.op("udiv", fast)  # Never by a shift, which would take another shader.
    batch = strip.op("udiv", slow)
    first, second = group - strip * fast, strip - batch * slow
    if not matmul.tile.is_lean:
        return batch, (first, second)
    goes_across = group.constant(Size(matmul.goes_across, "order")).op("ne", 0)
    return batch, (second.where(goes_across, first), first.where(goes_across, second))


def write(shader: Shader, writer: Writer, matmul: Matmul, group: Scalar) -> None:
    sizes = matmul.sizes
    batch, blocks = _position(matmul, group)
    sides = [Side(shader, matmul, axis, batch, block) for axis, block in enumerate(blocks)]
    # A grid of several rows may have a few groups too many.
    exists = [batch.op("below", sizes.b)] if matmul.groups > program.MAX_GROUPS else []
    roots = [matmul.condition, *(node for each in matmul.stores for node in (each.address, each.value))]
    rows, columns = sides
    variables = sizes._replace(n=sizes.n // matmul.width).variables

    def finish_row(turn: Scalar, *totals: Scalar) -> list[Scalar]:
        """Stores the first of the rows, and moves the others up. As a loop, it leaves a driver less to compile."""
        evaluate = Evaluator(writer)
        row = rows.place(turn)
        ready = []
        for number in range(columns.count // matmul.width):
            column = columns.place(turn.constant(number))
            own = totals[number * matmul.width :]
            given = bound([*zip(variables, (batch, row, column), strict=False)])
            condition, *found = evaluate(roots, given | dict(zip((ACCUMULATOR, NEXT_ACCUMULATOR), own, strict=False)))
            tests = [rows.has(row), columns.has(column)]
            tests += exists + ([] if expressions.value_of(matmul.condition) else [condition.op("ne", 0)])
            ready.append((tests, found))
        for tests, found in ready:  # After all the loads, as a driver moves none past a store.
            with shader.when(functools.reduce(Scalar.__and__, tests)):
                for each, place, x in zip(matmul.stores, found[::2], found[1::2], strict=True):
                    writer.store(each.view, place, x)
        # Zeros fill the last row: left as it is, it would make phis that name themselves, which vkd3d refuses.
        return [*totals[columns.count :], *[shader.number(0, FLOAT)] * columns.count]

    shader.repeat(rows.count, finish_row, _totals(shader, sides, matmul, writer))


def _totals(shader: Shader, sides: Sequence[Side], matmul: Matmul, writer: Writer) -> list[Scalar]:
    tile = matmul.tile
    count = sides[0].count * sides[1].count
    at_once = matmul.at_once
    hoister = Hoister(writer)

    def fetch(number: Scalar) -> list[Share]:
        evaluate = hoister if tile.is_lean else Evaluator(writer)
        return [side.fetch(evaluate, number) for side in sides]

    def stash(shares: list[Share]) -> None:
        for side, share in zip(sides, shares, strict=True):
            side.stash(share)
        shader.barrier()

    def add_term(starts: Iterable[Scalar], totals: Sequence[Scalar]) -> list[Scalar]:
        pairs = itertools.product(*map(Side.factors, sides, starts))
        return [a.times_plus(b, total) for (a, b), total in zip(pairs, totals, strict=True)]

    def add(turn: Scalar, *totals: Scalar) -> list[Scalar]:
        sums = list(totals)
        for step in range(at_once):
            sums = add_term((side.start(turn * at_once + step) for side in sides), sums)
        return sums

    def add_one(_: Scalar, left: Scalar, right: Scalar, *totals: Scalar) -> list[Scalar]:
        return [left + sides[0].row, right + sides[1].row, *add_term((left, right), totals)]

    def add_slice(totals: Sequence[Scalar]) -> list[Scalar]:
        if at_once > 1:
            return shader.repeat(tile.depth // at_once, add, totals)
        # A driver that knew the number of turns would unroll them, load all their factors first, and spill.
        starts = [side.start(shader.thread().constant(0)) for side in sides]
        return shader.repeat(Size(tile.depth, "depth"), add_one, [*starts, *totals])[2:]

    def advance(turn: Scalar, *totals: Scalar) -> list[Scalar]:
        """The next slice is on its way while this one is used."""
        shares = fetch(turn + 1)
        sums = add_slice(totals)
        shader.barrier()
        stash(shares)
        return sums

    stash(fetch(shader.thread().constant(0)))
    totals = [shader.number(0, FLOAT)] * count
    slices = -(-matmul.sizes.k // tile.depth)
    return add_slice(shader.repeat(Size(slices - 1, "slices"), advance, totals))
