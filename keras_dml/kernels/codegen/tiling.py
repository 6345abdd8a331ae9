"""A matmul as a shader. A group makes one tile of the result, from slices of the operands in shared memory.

Its threads form a square, and each has every sixteenth row and column. Terms are added in order, in float32.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

from keras_dml.kernels.dxil.bitcode import FLOAT
from keras_dml.kernels.dxil.builder import Scalar, Shader, Size
from keras_dml.kernels.ir import expressions, program, vectorize
from keras_dml.kernels.ir.nodes import Node, Op, loads, walk
from keras_dml.kernels.ir.program import ACCUMULATOR, NEXT_ACCUMULATOR, THREADS, TILE, Matmul

Values = dict[Node, Scalar]
Share = list[tuple[Callable[[], Scalar], Scalar]]  # Elements on their way, each with its term.
_DEPTH = 16  # The terms of a slice.
_UNROLLED = 256  # The multiplications in the innermost loop.


class Writer(Protocol):
    """What writes single nodes and stores."""

    def value(self, node: Node, args: list[Scalar]) -> Scalar: ...

    def store(self, view: int, place: Scalar, x: Scalar) -> None: ...


class _Evaluator:
    """Computes each node once for each set of arguments, so that what depends only on a row serves all of it."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._known: dict[tuple, Scalar] = {}

    def __call__(self, roots: Sequence[Node], given: Values) -> list[Scalar]:
        values = dict(given)
        for node in walk(roots, values):
            args = [values[x] for x in node.args]
            key = node, *args
            values[node] = self._known[key] = self._known.get(key) or self._writer.value(node, args)
        return [values[x] for x in roots]

    def start(self, root: Node, given: Values) -> Callable[[], Scalar]:
        """Asks for its loads. The function does the rest, which waits for them."""
        self(loads(walk([root])), given)
        return lambda: self([root], given)[0]


def _bound(pairs: Sequence[tuple[Node, Scalar]]) -> Values:
    """The values of those that are variables. An axis of length 1 has none."""
    return {node: value for node, value in pairs if node.op is Op.VARIABLE}


class _Side:
    """The slices of one operand. The elements of a thread lie together there, in fours."""

    def __init__(self, shader: Shader, matmul: Matmul, axis: int, batch: Scalar, block: Scalar) -> None:
        variables = matmul.sizes.variables
        thread = shader.thread()
        operand = matmul.operands[axis]
        self._shader = shader
        self._batch = batch
        self._block = block
        self._terms = matmul.sizes.k
        self.length = matmul.tile[axis]
        self.count = self.length // TILE
        self._row = self.length + 4  # Spare ones spread the banks.
        self._run = min(self.count, 4)
        self._lane = thread % TILE if axis else thread // TILE
        self.width = matmul.width if axis else 1
        self._size = Size(matmul.sizes[1 + axis] // self.width, "side", axis)
        self._memory = shader.shared(FLOAT, _DEPTH * self._row)
        own, terms = (program.pieces_fetched(operand, x, variables) for x in (variables[1 + axis], variables[3]))
        self._variables = [variables[0], variables[1 + axis], variables[3]]
        self._operands = [operand]
        along = 2 if terms < own else 1  # What neighbouring threads differ in.
        if self.count > 1 and self._variables[along].max_value % 2 and vectorize.loads_halves(operand):
            self._operands = vectorize.even_and_odd(operand, self._variables[along])
            self._variables[along] = vectorize.halved(self._variables[along])
        both = len(self._operands)
        wide, self._deep = (1, both) if along == 2 else (both, 1)  # The elements of one share.
        across = (_DEPTH if along == 2 else self.length) // both
        turns = self.length * _DEPTH // THREADS // both
        near = thread % across
        far = [thread // across + THREADS // across * each for each in range(turns)]
        shares = [(x, near) if along == 2 else (near, x) for x in far]
        starts = {place: block * (self.length // wide) + place for place, _ in shares}
        self._shares = [(starts[place], depth) for place, depth in shares]
        self._slots = [
            (depth * self._deep + down) * self._row + self._slot(place * wide + aside)
            for (place, depth), down, aside in itertools.product(shares, range(self._deep), range(wide))
        ]

    def _slot(self, place: Scalar) -> Scalar:
        lane = place // self.width % TILE
        turn = place // (TILE * self.width) * self.width + place % self.width
        return turn // self._run * (TILE * self._run) + lane * self._run + turn % self._run

    def fetch(self, evaluate: _Evaluator, number: Scalar) -> Share:
        """This thread's share of a slice. Past the last row or column it is anything."""
        terms = {depth: number * (_DEPTH // self._deep) + depth for _, depth in self._shares}
        found = []
        for place, depth in self._shares:
            given = _bound([*zip(self._variables, (self._batch, place, terms[depth]), strict=True)])
            found += [(evaluate.start(operand, given), terms[depth]) for operand in self._operands]
        return found

    def stash(self, share: Share) -> None:
        for slot, (finish, term) in zip(self._slots, share, strict=True):
            terms = Size(self._terms // self._deep, "terms")
            x = finish().where(term.op("below", terms), 0) if self._terms % _DEPTH else finish()
            self._shader.write(self._memory, slot, x)

    def factors(self, depth: Scalar) -> list[Scalar]:
        first = depth * self._row + self._lane * self._run
        run = self._run
        slots = (first + (each // run * TILE * run + each % run) for each in range(self.count))
        return [self._shader.read(self._memory, slot) for slot in slots]

    def place(self, number: Scalar) -> Scalar:
        """One of this thread's rows, columns or pairs of columns."""
        return self._block * (self.length // self.width) + self._lane + number * TILE

    def has(self, place: Scalar) -> Scalar:
        """Whether a `place` exists."""
        return place.op("below", self._size)


def write(shader: Shader, writer: Writer, matmul: Matmul, group: Scalar) -> None:
    down, across = (Size(count, "blocks", axis) for axis, count in enumerate(matmul.blocks))
    sizes = matmul.sizes
    strip = group.op("udiv", down)  # Never by a shift, which would take another shader.
    batch = strip.op("udiv", across)
    blocks = group - strip * down, strip - batch * across
    sides = [_Side(shader, matmul, axis, batch, block) for axis, block in enumerate(blocks)]
    # A grid of several rows may have a few groups too many.
    exists = [batch.op("below", sizes.b)] if matmul.groups > program.MAX_GROUPS else []
    roots = [matmul.condition, *(node for each in matmul.stores for node in (each.address, each.value))]
    rows, columns = sides
    variables = sizes._replace(n=sizes.n // matmul.width).variables

    def finish_row(turn: Scalar, *totals: Scalar) -> list[Scalar]:
        """Stores the first of the rows, and moves the others up. As a loop, it leaves a driver less to compile."""
        evaluate = _Evaluator(writer)
        row = rows.place(turn)
        ready = []
        for number in range(columns.count // matmul.width):
            column = columns.place(turn.constant(number))
            own = totals[number * matmul.width :]
            given = _bound([*zip(variables, (batch, row, column), strict=False)])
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

    shader.repeat(rows.count, finish_row, _totals(shader, sides, -(-sizes.k // _DEPTH), writer))


def _totals(shader: Shader, sides: Sequence[_Side], slices: int, writer: Writer) -> list[Scalar]:
    count = sides[0].count * sides[1].count
    at_once = min(_DEPTH, _UNROLLED // count)

    def fetch(number: Scalar) -> list[Share]:
        evaluate = _Evaluator(writer)
        return [side.fetch(evaluate, number) for side in sides]

    def stash(shares: list[Share]) -> None:
        for side, share in zip(sides, shares, strict=True):
            side.stash(share)
        shader.barrier()

    def add(turn: Scalar, *totals: Scalar) -> list[Scalar]:
        sums = list(totals)
        for step in range(at_once):
            pairs = itertools.product(*(side.factors(turn * at_once + step) for side in sides))
            sums = [a.times_plus(b, total) for (a, b), total in zip(pairs, sums, strict=True)]
        return sums

    def advance(turn: Scalar, *totals: Scalar) -> list[Scalar]:
        """The next slice is on its way while this one is used."""
        shares = fetch(turn + 1)
        sums = shader.repeat(_DEPTH // at_once, add, totals)
        shader.barrier()
        stash(shares)
        return sums

    stash(fetch(shader.thread().constant(0)))
    totals = [shader.number(0, FLOAT)] * count
    return shader.repeat(_DEPTH // at_once, add, shader.repeat(Size(slices - 1, "slices"), advance, totals))
