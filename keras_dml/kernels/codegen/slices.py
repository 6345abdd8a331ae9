"""Brings the operands of a matmul through shared memory, a slice of its terms at a time."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from keras_dml.kernels.codegen.evaluators import Evaluator, Hoister, Values, Writer, bound
from keras_dml.kernels.dxil.bitcode import FLOAT, HALF
from keras_dml.kernels.dxil.builder import Scalar, Shader, Size
from keras_dml.kernels.ir import expressions, indices, vectorize, vectors
from keras_dml.kernels.ir.nodes import Op, depends_on, walk
from keras_dml.kernels.ir.program import THREADS, Matmul

Share = list[tuple[Callable[[], Scalar], Scalar]]  # Elements on their way, each with its term.
# The place (a row or a column) and the term of each element that a thread fetches, and the step from one to the next.
_Shares = tuple[list[tuple[Scalar, Scalar]], tuple[int, int]]
Place = TypeVar("Place", Scalar, int)
_RUN = 4


class Side:
    """The slices of one operand. A word holds a float, or the halves of two neighbouring terms.

    The words of a thread lie together, four at a time.
    """

    def __init__(self, shader: Shader, writer: Writer, matmul: Matmul, axis: int, batch: Scalar, block: Scalar) -> None:
        self._thread = thread = shader.thread()
        self._tile = tile = matmul.tile
        self._shader = shader
        self._batch = batch
        self._block = block
        self._terms = matmul.sizes.k
        self.length = (tile.rows, tile.columns)[axis]
        self._lanes = tile.across if axis else THREADS // tile.across
        self.count = self.length // self._lanes
        self.type, self.in_a_word = (HALF, 2) if matmul.packed else (FLOAT, 1)
        self.row = (self.length + _RUN) * self.in_a_word  # Spare words spread the banks.
        self._run = min(self.count, _RUN)
        # Neighbours share a row or a column two by two, so that a wave reads fewer words.
        self._lane = thread // 2 % tile.across if axis else thread // (2 * tile.across) * 2 + thread % 2
        self.width = matmul.width if axis else 1
        self._together = matmul.width if axis else self._run  # The neighbouring places that a thread has.
        self._size = Size(matmul.sizes[1 + axis] // self.width, "side", axis)
        self._memory = shader.shared(self.type, tile.depth // self.in_a_word * self.row)
        self._variables, operands = vectorize.fetched(matmul, axis)
        self._operands = vectors.with_vector_loads(operands, writer.lengths)
        along = 1 + matmul.fetches[axis].is_along_terms
        elements = self.length * tile.depth // THREADS
        both = len(self._operands)
        self._wide, self._deep = (1, both) if along == 2 else (both, 1)  # The elements of one share.
        self._given: Values = {}
        self._part_terms()
        self._part_places()
        turns = range(elements // both)
        is_one_term = along == 2 or self._wants_one_term(matmul.at_once == 1)
        shares, step = self._of_one_term(along == 2, turns) if is_one_term else self._of_one_place(turns)
        starts = {x: x if self._given else block * (self.length // self._wide) + x for x, _ in shares}
        self._shares = [(starts[place], depth) for place, depth in shares]
        first = self._slots_of(*shares[0])[0]  # A driver keeps it in a register, and adds the rest in its stores.
        self._slots = [first + x for each in turns for x in self._slots_of(step[0] * each, step[1] * each)]

    def _of_one_place(self, turns: range) -> _Shares:
        """A thread takes several terms of one place."""
        across = self.length // self._wide
        place, first = self._thread % across, self._thread // across
        if self.in_a_word > 1 and len(turns) > 1:  # It then stores whole words.
            return [(place, first * len(turns) + each) for each in turns], (0, 1)
        return [(place, first + THREADS // across * each) for each in turns], (0, THREADS // across)

    def _of_one_term(self, is_along_terms: bool, turns: range) -> _Shares:
        """A thread takes one term, of places that have neighbouring slots."""
        thread = self._thread
        terms = self._tile.depth // self._deep
        sharing = THREADS // terms
        own, depth = (thread // terms, thread % terms) if is_along_terms else (thread % sharing, thread // sharing)
        span = min(sharing, self._lanes)
        first = own % span + own // span * (span * len(turns))
        return [(first + span * each, depth) for each in turns], (span, 0)

    def _slots_of(self, place: Place, depth: Place) -> list[Place]:
        offsets = itertools.product(range(self._deep), range(self._wide))
        spots = ((depth * self._deep + down, self._slot(place * self._wide + x)) for down, x in offsets)
        return [self._start(term) + word * self.in_a_word for term, word in spots]

    def _start(self, term: Place) -> Place:
        return term // 2 * self.row + term % 2 if self.in_a_word > 1 else term * self.row

    def _part_terms(self) -> None:
        """Makes k count the slices, and d the terms of one. Most of what is worked out from k then has only one."""
        depth = self._tile.depth // self._deep
        whole = self._variables.pop()
        self._variables += [indices.variable("k", whole.max_value // depth + 1), indices.variable("d", depth)]
        term = indices.affine(zip(self._variables[2:], (depth, 1), strict=True))
        self._operands = [expressions.substitute(x, {whole: term}) for x in self._operands]

    def _part_places(self) -> None:
        """Does the same for the rows or columns, if something is the same for all those of a tile, as a tap may be."""
        whole = self._variables[1]
        length = self.length // self._wide
        if any(x.op is Op.DIV_MOD and x.args[0] is whole and not x.params[0] % length for x in walk(self._operands)):
            block = indices.variable("block", whole.max_value // length + 1)
            self._given = {block: self._block}
            self._variables[1] = indices.variable(str(whole.source), length)
            place = indices.affine([(block, length), (self._variables[1], 1)])
            self._operands = [expressions.substitute(x, {whole: place}) for x in self._operands]

    def _wants_one_term(self, is_tight: bool) -> bool:
        """Whether a thread should take one term of several places, and not several terms of one.

        It then divides once to find its terms, or else it needs fewer registers, if those are tight.
        """
        divisions = [x for x in walk(self._operands) if x.op is Op.DIV_MOD]
        if any(depends_on(x, "k") and depends_on(x, "d") for x in divisions):
            return True
        return is_tight and not any(depends_on(x, "m") or depends_on(x, "n") for x in divisions)

    def _slot(self, place: Place) -> Place:
        lane = place // self._together % self._lanes
        turn = place // (self._lanes * self._together) * self._together + place % self._together
        return turn // self._run * (self._lanes * self._run) + lane * self._run + turn % self._run

    def fetch(self, evaluate: Evaluator, number: Scalar) -> Share:
        """This thread's share of a slice. Past the last row or column it is anything."""
        terms = {depth: number * (self._tile.depth // self._deep) + depth for _, depth in self._shares}
        found = []
        for place, depth in self._shares:
            given = bound(
                [*zip(self._variables, (self._batch, place, number, depth), strict=True), *self._given.items()]
            )
            found += [(evaluate.start(operand, given), terms[depth]) for operand in self._operands]
        return found

    def stash(self, share: Share, scale: Scalar | None) -> None:
        for slot, (finish, term) in zip(self._slots, share, strict=True):
            terms = Size(self._terms // self._deep, "terms")
            x = finish().where(term.op("below", terms), 0) if self._terms % self._tile.depth else finish()
            x = x.cast("fptrunc", HALF) if self.type == HALF else x
            self._shader.write(self._memory, slot, x * scale if scale else x)  # A cast would not overflow to infinity.

    def start(self, depth: Scalar) -> Scalar:
        """The slot of this thread's first factor for a term."""
        return self._start(depth) + self._lane * (self._run * self.in_a_word)

    def factors(self, first: Scalar) -> list[Scalar]:
        run = self._run
        slots = (first + (each // run * self._lanes * run + each % run) * self.in_a_word for each in range(self.count))
        return [self._shader.read(self._memory, slot) for slot in slots]

    def place(self, number: Scalar) -> Scalar:
        """One of this thread's rows, columns or runs of columns."""
        run = self._together // self.width
        within = (number // run * self._lanes + self._lane) * run + number % run
        return self._block * (self.length // self.width) + within

    def has(self, place: Scalar) -> Scalar:
        """Whether a `place` exists."""
        return place.op("below", self._size)


class Slices:
    """Both sides of a matmul, as one thread sees them."""

    def __init__(self, shader: Shader, writer: Writer, matmul: Matmul, sides: Sequence[Side]) -> None:
        self.sides = sides
        self.count = -(-matmul.sizes.k // matmul.tile.depth)
        self.results = sides[0].count * sides[1].count
        self._shader = shader
        self._tile = matmul.tile
        self._hoister = Hoister(writer)

    def fetch(self, number: Scalar) -> list[Share]:
        """Start to load a slice. The first call must lie on every path to the others, which use its addresses."""
        return [side.fetch(self._hoister, number) for side in self.sides]

    def stash(self, shares: Sequence[Share], scale: Scalar | None = None) -> None:
        """Put a slice in shared memory, for all threads."""
        for side, share in zip(self.sides, shares, strict=True):
            side.stash(share, scale)
        self._shader.barrier()

    def starts(self, depth: Scalar) -> list[Scalar]:
        return [side.start(depth) for side in self.sides]

    def pairs(self, starts: Iterable[Scalar], is_widened: bool = False) -> Iterable[tuple[Scalar, ...]]:
        """The two factors of one term, for each of this thread's results."""
        factors = map(Side.factors, self.sides, starts)
        return itertools.product(*([x.cast("fpext", FLOAT) if is_widened else x for x in each] for each in factors))

    def add_term(self, starts: Iterable[Scalar], totals: Sequence[Scalar]) -> list[Scalar]:
        """Add one term to each total, in the totals' precision."""
        pairs = self.pairs(starts, totals[0].value.type != self.sides[0].type)
        return [a.times_plus(b, total) for (a, b), total in zip(pairs, totals, strict=True)]

    def add_singly(self, totals: Sequence[Scalar]) -> list[Scalar]:
        """Add a slice by a loop with one word of terms in each turn, which takes the fewest registers."""

        def add(_: Scalar, left: Scalar, right: Scalar, *sums: Scalar) -> list[Scalar]:
            found = self.add_term((left, right), sums)
            found = self.add_term((left + 1, right + 1), found) if in_a_word > 1 else found
            return [left + self.sides[0].row, right + self.sides[1].row, *found]

        in_a_word = self.sides[0].in_a_word
        # A driver that knew the number of turns would unroll them, load all their factors first, and spill.
        starts = self.starts(self._shader.thread().constant(0))
        return self._shader.repeat(Size(self._tile.depth // in_a_word, "depth"), add, [*starts, *totals])[2:]
