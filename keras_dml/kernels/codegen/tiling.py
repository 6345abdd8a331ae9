"""A matmul as a shader. A group makes one tile of the result, from slices of the operands in shared memory.

Its threads form a grid, which repeats over the tile. Terms are added in order, in float32.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

from keras_dml.kernels.dxil.bitcode import FLOAT
from keras_dml.kernels.dxil.builder import Scalar, Shader, Size
from keras_dml.kernels.ir import expressions, indices, program, vectorize
from keras_dml.kernels.ir.nodes import Node, Op, depends_on, loads, make, walk
from keras_dml.kernels.ir.program import ACCUMULATOR, NEXT_ACCUMULATOR, THREADS, Matmul

Values = dict[Node, Scalar]
Share = list[tuple[Callable[[], Scalar], Scalar]]  # Elements on their way, each with its term.
Place = TypeVar("Place", Scalar, int)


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
            values[node] = self._value(node, values)
        return [values[x] for x in roots]

    def _value(self, node: Node, values: Values) -> Scalar:
        key = node, *(args := [values[x] for x in node.args])
        self._known[key] = self._known.get(key) or self._writer.value(node, args)
        return self._known[key]

    def start(self, root: Node, given: Values) -> Callable[[], Scalar]:
        """Asks for its loads. The function does the rest, which waits for them."""
        self(loads(walk([root])), given)
        return lambda: self([root], given)[0]


class _Hoister(_Evaluator):
    """An evaluator for all the slices. What is the same for each, as most of an address is, comes from the first."""

    def _value(self, node: Node, values: Values) -> Scalar:
        if node.op is Op.AFFINE and (total := self._sum(node, 0, values)):
            return total
        if node.op is Op.INSIDE and (total := self._sum(node.args[0], node.params[0], values)):
            return super()._value(make(Op.INSIDE, node.args, (0, node.params[1])), {node.args[0]: total})
        return super()._value(node, values)

    def _sum(self, index: Node, less: int, values: Values) -> Scalar | None:
        """An index less a number, as what is fixed plus what moves with the slice. It is None if it lacks either."""
        parts = []
        for atom, factor in indices.terms(index).items():
            is_shifted = atom.op is Op.WITHIN
            parts.append((atom.args[0] if is_shifted else atom, factor))
            less += atom.params[0] * factor if is_shifted else 0
        whole = indices.affine(parts, indices.min_value(index))
        moving = [(x, factor) for x, factor in indices.terms(whole).items() if depends_on(x, "k")]
        fixed = [x for x in indices.terms(whole).items() if x not in moving]
        if not (moving and fixed):
            return None
        first, second = self([indices.affine(fixed, indices.min_value(whole)), indices.affine(moving)], values)
        if less:  # It may wrap below zero, as `indices.within` does.
            first = super()._value(make(Op.WITHIN, (index,), (less, 0)), {index: first})
        self._known[first, second] = self._known.get((first, second)) or first + second
        return self._known[first, second]


def _bound(pairs: Sequence[tuple[Node, Scalar]]) -> Values:
    """The values of those that are variables. An axis of length 1 has none."""
    return {node: value for node, value in pairs if node.op is Op.VARIABLE}


class _Side:
    """The slices of one operand. The elements of a thread lie together there, in fours."""

    def __init__(self, shader: Shader, matmul: Matmul, axis: int, batch: Scalar, block: Scalar) -> None:
        variables = matmul.sizes.variables
        thread = shader.thread()
        operand = matmul.operands[axis]
        self._tile = tile = matmul.tile
        self._shader = shader
        self._batch = batch
        self._block = block
        self._terms = matmul.sizes.k
        self.length = (tile.rows, tile.columns)[axis]
        self._lanes = tile.across if axis else THREADS // tile.across
        self.count = self.length // self._lanes
        self.row = self.length + 4  # Spare ones spread the banks.
        self._run = min(self.count, 4)
        self._lane = thread % tile.across if axis else thread // tile.across
        self.width = matmul.width if axis else 1
        self._size = Size(matmul.sizes[1 + axis] // self.width, "side", axis)
        self._memory = shader.shared(FLOAT, tile.depth * self.row)
        own, terms = (program.pieces_fetched(operand, x, variables) for x in (variables[1 + axis], variables[3]))
        self._variables = [variables[0], variables[1 + axis], variables[3]]
        self._operands = [operand]
        along = 2 if terms < own else 1  # What neighbouring threads differ in.
        elements = self.length * tile.depth // THREADS
        if elements > 1 and self._variables[along].max_value % 2 and vectorize.loads_halves(operand):
            self._operands = vectorize.even_and_odd(operand, self._variables[along])
            self._variables[along] = vectorize.halved(self._variables[along])
        both = len(self._operands)
        wide, self._deep = (1, both) if along == 2 else (both, 1)  # The elements of one share.
        if tile.is_lean:
            self._part_terms()
        turns = range(elements // both)
        if tile.is_lean and (along == 2 or self._wants_one_term()):  # Its places then have neighbouring slots.
            terms = tile.depth // self._deep
            sharing = THREADS // terms
            own, depth = (thread // terms, thread % terms) if along == 2 else (thread % sharing, thread // sharing)
            span = min(sharing, self._lanes)
            first = own % span + own // span * (span * len(turns))
            shares = [(first + span * each, depth) for each in turns]
            step = span, 0
        else:
            across = (tile.depth if along == 2 else self.length) // both
            near = thread % across
            far = [thread // across + THREADS // across * each for each in turns]
            shares = [(x, near) if along == 2 else (near, x) for x in far]
            step = 0, THREADS // across
        starts = {place: block * (self.length // wide) + place for place, _ in shares}
        self._shares = [(starts[place], depth) for place, depth in shares]

        def slots(place: Place, depth: Place) -> list[Place]:
            offsets = itertools.product(range(self._deep), range(wide))
            return [(depth * self._deep + down) * self.row + self._slot(place * wide + x) for down, x in offsets]

        if tile.is_lean:  # A driver then keeps one in a register, and adds the rest in its stores.
            first = slots(*shares[0])[0]
            self._slots = [first + x for each in turns for x in slots(step[0] * each, step[1] * each)]
        else:
            self._slots = [x for share in shares for x in slots(*share)]

    def _part_terms(self) -> None:
        """Makes k count the slices, and d the terms of one. Most of what is worked out from k then has only one."""
        depth = self._tile.depth // self._deep
        whole = self._variables.pop()
        self._variables += [indices.variable("k", whole.max_value // depth + 1), indices.variable("d", depth)]
        term = indices.affine(zip(self._variables[2:], (depth, 1), strict=True))
        self._operands = [expressions.substitute(x, {whole: term}) for x in self._operands]

    def _wants_one_term(self) -> bool:
        """Whether a thread should take one term of several places, and not several terms of one.

        It then divides once to find its terms, or else it needs fewer registers, if the tile is short of those.
        """
        divisions = [x for x in walk(self._operands) if x.op is Op.DIV_MOD]
        if any(depends_on(x, "k") and depends_on(x, "d") for x in divisions):
            return True
        return self._tile.at_once == 1 and not any(depends_on(x, "m") or depends_on(x, "n") for x in divisions)

    def _slot(self, place: Place) -> Place:
        lane = place // self.width % self._lanes
        turn = place // (self._lanes * self.width) * self.width + place % self.width
        return turn // self._run * (self._lanes * self._run) + lane * self._run + turn % self._run

    def fetch(self, evaluate: _Evaluator, number: Scalar) -> Share:
        """This thread's share of a slice. Past the last row or column it is anything."""
        terms = {depth: number * (self._tile.depth // self._deep) + depth for _, depth in self._shares}
        found = []
        for place, depth in self._shares:
            term = (number, depth) if self._tile.is_lean else (terms[depth],)
            given = _bound([*zip(self._variables, (self._batch, place, *term), strict=True)])
            found += [(evaluate.start(operand, given), terms[depth]) for operand in self._operands]
        return found

    def stash(self, share: Share) -> None:
        for slot, (finish, term) in zip(self._slots, share, strict=True):
            terms = Size(self._terms // self._deep, "terms")
            x = finish().where(term.op("below", terms), 0) if self._terms % self._tile.depth else finish()
            self._shader.write(self._memory, slot, x)

    def start(self, depth: Scalar) -> Scalar:
        """The slot of this thread's first factor for a term."""
        return depth * self.row + self._lane * self._run

    def factors(self, first: Scalar) -> list[Scalar]:
        run = self._run
        slots = (first + (each // run * self._lanes * run + each % run) for each in range(self.count))
        return [self._shader.read(self._memory, slot) for slot in slots]

    def place(self, number: Scalar) -> Scalar:
        """One of this thread's rows, columns or pairs of columns."""
        return self._block * (self.length // self.width) + self._lane + number * self._lanes

    def has(self, place: Scalar) -> Scalar:
        """Whether a `place` exists."""
        return place.op("below", self._size)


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

    shader.repeat(rows.count, finish_row, _totals(shader, sides, matmul, writer))


def _totals(shader: Shader, sides: Sequence[_Side], matmul: Matmul, writer: Writer) -> list[Scalar]:
    tile = matmul.tile
    count = sides[0].count * sides[1].count
    at_once = tile.at_once
    hoister = _Hoister(writer)

    def fetch(number: Scalar) -> list[Share]:
        evaluate = hoister if tile.is_lean else _Evaluator(writer)
        return [side.fetch(evaluate, number) for side in sides]

    def stash(shares: list[Share]) -> None:
        for side, share in zip(sides, shares, strict=True):
            side.stash(share)
        shader.barrier()

    def add_term(starts: Iterable[Scalar], totals: Sequence[Scalar]) -> list[Scalar]:
        pairs = itertools.product(*map(_Side.factors, sides, starts))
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
