"""A program as a shader. It assumes no wave size, has no atomics, and adds in a fixed order, so results repeat."""

import contextlib
import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence

import torch

from keras_dml.kernels.codegen import tiling, totals
from keras_dml.kernels.codegen.formulas import FORMULAS
from keras_dml.kernels.dxil.bitcode import FLOAT, I32, Type, Value
from keras_dml.kernels.dxil.builder import Scalar, Shader, Size, Vector, View
from keras_dml.kernels.ir import expressions, indices, vectors
from keras_dml.kernels.ir.nodes import REDUCTIONS, Node, Op, ReductionPlan, depends_on, loads, scalars, walk
from keras_dml.kernels.ir.program import THREADS, TILE, Loop, Matmul, Program, Store, nodes_of, periods

Values = dict[Node, Scalar]
_UNROLLED = 192  # Terms are taken several at a time, so that their loads overlap, up to this many nodes.
_AT_ONCE = 4
_MAX_LOADS = 32  # The words that a thread has on their way at once. More would spill on a small GPU.
_WAYS = 8
_SMALL = 5
_LONG = 1 << 20  # In elements or terms.
_COMMON = {expressions.literal(x * sign) for x in (0.0, 0.5, 1.0, 2.0, math.inf) for sign in (1, -1)}


def generate(program: Program) -> Shader:
    """A program's shader. Narrow elements are stored through typed views."""
    dtypes = (*program.inputs, *program.outputs)
    strides = zip(dtypes, program.strides, strict=True)
    views = [View(FLOAT if x is torch.float32 else I32, size < 4, max(size // 4, 1)) for x, size in strides]
    shader = Shader(THREADS, views)
    (width, height) = program.grid
    group = shader.group(0) + shader.group(1) * Size(width, "grid") if height > 1 else shader.group(0)
    writer = _LoopWriter(shader, dtypes, dict(program.vectors))
    for number, loop in enumerate(program.loops):
        groups = Size(loop.groups, "groups", number)
        with shader.when(group.op("below", groups)) if program.loops[1:] else contextlib.nullcontext():
            writer.loop(loop, group)
        if number < len(program.loops) - 1:
            group = group - groups
    return shader


def _repeating(loop: Loop) -> list[Node]:
    """The nodes that are the same for all of a thread's elements."""
    nodes = loop.nodes
    steady = {x for x, period in periods(nodes).items() if not (loop.row or loop.apart % period)}
    varying = _depending_on(indices.variable("i", loop.size), (x for x in nodes if x not in steady))
    return [x for x in nodes if x not in varying]


def _has_windows(loop: Loop) -> bool:
    """Whether a long loop takes its index apart by many divisions, as one over an image's windows does.

    It is bound by that arithmetic, which takes a quarter longer with numbers that the driver does not know.
    """
    divisors = {n for x in loop.nodes if x.op is Op.DIV_MOD for n in x.params[: 1 + indices.wraps(x)]}
    is_long = loop.size * loop.width * (loop.plan.extent if loop.plan else 1) >= _LONG
    return is_long and sum(n > _SMALL and n.bit_count() > 1 for n in divisors) >= 3


def _depending_on(variable: Node, nodes: Iterable[Node]) -> set[Node]:
    """A variable, and those of these nodes that depend on it. Each comes after its arguments."""
    found = {variable}
    for node in nodes:
        if not found.isdisjoint(node.args):
            found.add(node)
    return found


class _LoopWriter:
    """Writes loops into a shader."""

    def __init__(self, shader: Shader, dtypes: Sequence[torch.dtype], lengths: Mapping[int, int]) -> None:
        self.lengths = lengths
        self._shader = shader
        self._dtypes = dtypes
        self._thread = shader.thread()
        self._unknown_zero = shader.group(2)
        self._number = -1  # Of the loop.
        self._arrays: list[Value] = []  # In shared memory. A group runs one loop, so each may use them all.
        self._unused: list[Value] = []
        self._is_built_in = False  # Whether all the numbers of its indices are.

    def loop(self, loop: Loop | Matmul, group: Scalar) -> None:
        self._number += 1
        self._unused = list(self._arrays)
        loop = loop._replace(stores=vectors.with_vector_stores(loop.stores, self.lengths))
        self._is_built_in = isinstance(loop, Loop) and _has_windows(loop)
        if isinstance(loop, Matmul):
            tiling.write(self._shader, self, loop, group)
            return
        thread = self._thread
        i = indices.variable("i", loop.size)
        for_terms = loop.term_stores
        stores = [x for x in loop.stores if x not in for_terms]
        if plan := loop.plan:
            lanes = self._size(plan.lanes, "lanes")
            rows = self._size(THREADS // plan.lanes, "rows")
            row = thread // lanes if plan.adjacent else thread % rows
            lane = thread % lanes if plan.adjacent else thread // rows
            element = group * rows + row
            exists = element.op("below", self._size(loop.size, "size"))
            is_real = exists & lane.op("eq", 0)
            values = {i: element.where(exists, 0)} if loop.size > 1 else {}  # All must reach the barriers.
            waiting = [x for x in loop.nodes if x.op in REDUCTIONS]
            while waiting:
                ready = [x for x in waiting if set(waiting).isdisjoint(walk(x.args))]
                self._reduce(ready, plan, lane, values, for_terms, exists)
                for_terms = []
                waiting = [x for x in waiting if x not in ready]
            turns = [(values, is_real)]
        else:
            turns = [({i: x} if loop.size > 1 else {}, is_real) for x, is_real in self._elements(loop, group)]
        roots = [node for store in stores for node in (store.address, store.value)]
        if turns[1:]:  # All loads come first, as a driver moves none past a store.
            self._compute(roots, turns[0][0])
            shared = {x: turns[0][0][x] for x in _repeating(loop)}
            for values, _ in turns[1:]:
                values.update(shared)
                self._compute(roots, values)
        for values, is_real in turns:
            with self._shader.when(is_real):
                self._compute(roots, values)
                for x in stores:
                    self.store(x.view, values[x.address], values[x.value])

    def _size(self, number: int, role: str) -> Size:
        return Size(number, role, self._number)

    def _of_index(self, number: int, *role: Hashable) -> int:
        """A number of an index. A small one, such as a window's side, seldom differs, and is worth building in."""
        return number if number <= _SMALL or self._is_built_in else Size(number, *role)

    def store(self, view: int, place: Scalar, x: Scalar) -> None:
        if self._dtypes[view] is torch.int8:  # Its view has no sign.
            x = x & 0xFF
        self._shader.store(view, place, x.to_half_bits() if self._dtypes[view] is torch.float16 else x)

    def _elements(self, loop: Loop, group: Scalar) -> list[tuple[Scalar, Scalar]]:
        """A thread's elements, and whether each exists."""
        size = self._size(loop.size, "size")
        if loop.row:
            return [self._in_tile(loop, group * loop.unroll + turn, size) for turn in range(loop.unroll)]
        elements = [group * THREADS + self._thread]
        if loop.unroll > 1:
            apart = self._size(loop.apart, "apart")
            elements[0] += group.op("udiv", self._size(loop.apart // THREADS, "together")) * apart * (loop.unroll - 1)
            elements += [elements[0] + self._thread.constant(apart) * turn for turn in range(1, loop.unroll)]
        return [(x, x.op("below", size)) for x in elements]

    def _in_tile(self, loop: Loop, tile: Scalar, size: Size) -> tuple[Scalar, Scalar]:
        """A thread's element of a tile, and whether it exists. 64 threads take eight by eight: whole sectors."""
        thread = self._thread
        row = self._size(loop.row, "row")
        across = self._size(-(-loop.row // TILE), "across")
        column = tile % across * TILE + thread // 64 % 2 * 8 + thread % 8
        element = (tile // across * TILE + thread // 128 * 8 + thread // 8 % 8) * row + column
        return element, element.op("below", size) & column.op("below", row)

    def _reduce(
        self,
        reductions: list[Node],
        plan: ReductionPlan,
        lane: Scalar,
        values: Values,
        stores: Sequence[Store],
        exists: Scalar,
    ) -> None:
        """Adds the reductions to `values`. If the element `exists`, it makes some stores for each term meanwhile."""
        j = indices.variable("j", plan.extent)
        roots = [*(term for x in reductions for term in x.args), *nodes_of(stores)]
        nodes = walk(roots, values)
        varying = _depending_on(j, nodes)
        self._compute([x for x in nodes if x not in varying], values)
        lanes = self._size(plan.lanes, "lanes")

        # Those whose address waits for another come last.
        fetched = sorted(loads(x for x in nodes if x in varying), key=lambda x: bool(loads(walk(x.args))))

        words = sum(self.lengths.get(x.view, 1) for x in fetched) or 1
        count = -(-plan.extent // plan.lanes)
        unroll = max(min(_AT_ONCE, _UNROLLED // len(varying), _MAX_LOADS // words), 1)
        if plan.is_streaming:
            most = max(min(_MAX_LOADS // words, count), 1)
            unroll = next((x for x in range(most, most // 2, -1) if not count % x), most)
        is_even = plan.is_streaming and not plan.extent % (plan.lanes * unroll)

        def take(_: Scalar, first: Scalar, *sums: Scalar) -> list[Scalar]:
            """All the loads come before any use. In another order a driver may wait for each, to save registers."""
            *places, following = itertools.accumulate([lanes] * unroll, Scalar.__add__, initial=first)
            are_real = [None if is_even else x.op("below", self._size(plan.extent, "extent")) for x in places]
            turns = [
                {**values, j: x.where(real, lane) if real else x} for x, real in zip(places, are_real, strict=True)
            ]
            for load, now in itertools.product(fetched, turns):
                self._compute([load], now)
            for now, is_real in zip(turns, are_real, strict=True):
                self._compute(roots, now)
                more = totals.joined(reductions, sums, totals.of_terms(reductions, now))
                sums = tuple(x.where(is_real, old) if is_real else x for x, old in zip(more, sums, strict=True))
            for now, is_real in zip(turns, are_real, strict=True) if stores else ():
                with self._shader.when(exists & is_real if is_real else exists):
                    for x in stores:
                        self.store(x.view, now[x.address], now[x.value])
            return [following, *sums]

        nothing = (expressions.neutral(REDUCTIONS[x.op], x.is_float) for x in reductions for _ in range(scalars(x)))
        state = [lane, *(self.value(x, []) for x in nothing)]
        sums = self._shader.repeat(self._size(-(-count // unroll), "turns"), take, state)[1:]
        if plan.lanes > 1:
            sums = self._combine(reductions, sums, plan, lane)
        values.update(zip(reductions, (own[0] for own in totals.parted(reductions, sums)), strict=True))

    def _combine(self, reductions: list[Node], sums: list[Scalar], plan: ReductionPlan, lane: Scalar) -> list[Scalar]:
        """Gives every lane the totals of its reduction. Each stage joins up to eight partial ones."""
        shader = self._shader
        thread = self._thread
        apart = 1 if plan.adjacent else self._size(THREADS // plan.lanes, "rows")
        arrays = [self._array(x.value.type) for x in sums]
        for array, total in zip(arrays, sums, strict=True):
            shader.write(array, thread, total)
        shader.barrier()

        def stage(_: Scalar, count: Scalar) -> list[Scalar]:
            left = (count // _WAYS).op("max", 1)
            with shader.when(lane.op("below", left)):
                are_real = [(left * way).op("below", count) for way in range(1, _WAYS)]
                places = [thread + (left * way * apart).where(x, 0) for way, x in enumerate(are_real, 1)]
                for each, own in zip(reductions, totals.parted(reductions, arrays), strict=True):
                    total = [shader.read(array, thread) for array in own]
                    for place, is_real in zip(places, are_real, strict=True):
                        both = totals.joined([each], total, [shader.read(array, place) for array in own])
                        total = [x.where(is_real, old) for x, old in zip(both, total, strict=True)]
                    for array, x in zip(own, total, strict=True):
                        shader.write(array, thread, x)
            shader.barrier()
            return [left]

        stages = -(-(plan.lanes.bit_length() - 1) // (_WAYS.bit_length() - 1))
        shader.repeat(self._size(stages, "stages"), stage, [thread.constant(self._size(plan.lanes, "lanes"))])
        return [shader.read(array, thread - lane * apart) for array in arrays]

    def _array(self, type_: Type) -> Value:
        """A word of shared memory for each thread, which this loop has not used yet."""
        if found := next((x for x in self._unused if x.type[1][2] == type_), None):
            self._unused.remove(found)
            return found
        self._arrays.append(self._shader.shared(type_, THREADS))
        return self._arrays[-1]

    def _compute(self, roots: Iterable[Node], values: Values) -> None:
        for node in walk(roots, values):
            values[node] = self.value(node, [values[x] for x in node.args])

    def value(self, node: Node, args: list[Scalar]) -> Scalar:
        op = node.op
        params = node.params
        if op is Op.LITERAL and node.is_float:  # A driver that knew it might simplify x * 0, and so lose a NaN.
            return (self._unknown_zero | (params[0] if node in _COMMON else Size(params[0], "float"))).cast(
                "bitcast", FLOAT
            )
        if op is Op.LITERAL:
            return self._thread.constant(params[0])
        if op is Op.LOAD:
            return self._shader.load(node.view, args[0])
        if op is Op.COMPONENT:
            assert isinstance(args[0], Vector)
            return args[0].parts[params[0]]
        if op is Op.VECTOR:
            return Vector(args)
        if op is Op.AFFINE:
            factors = [self._of_index(factor, "factor", x) for x, factor in zip(node.args, params[1:], strict=True)]
            parts = [x * factor if factor > 1 else x for x, factor in zip(args, factors, strict=True)]
            parts += [self._thread.constant(self._of_index(params[0], "start"))] * (params[0] > 0 or not parts)
            return functools.reduce(Scalar.__add__, parts)
        if op is Op.DIV_MOD:
            # Dividing by a number that it does not know takes a driver several times as long.
            is_hot = depends_on(node, "k")
            unit, size = (
                x if is_hot and x.bit_count() > 1 else self._of_index(x, "divisor", node.args[0]) for x in params
            )
            return args[0] // unit % size if indices.wraps(node) else args[0] // unit
        if op in (Op.WITHIN, Op.INSIDE):
            shifted = args[0] - self._of_index(params[0], "start") if params[0] else args[0]
            return (
                shifted
                if op is Op.WITHIN
                else shifted.op("below", self._of_index(params[1], "bound")).cast("zext", I32)
            )
        if op is Op.FLIPPED:
            return args[0].constant(self._of_index(params[0] - 1, "last")) - args[0]
        if op is Op.POSITION:
            from_the_end = args[0] + (size := self._of_index(params[0], "bound"))
            return from_the_end.where(args[0].op("lt", 0), args[0]).op("max", 0).op("min", args[0].constant(size) - 1)
        if op is Op.WHERE and node.is_float and node.args[0].op is not Op.INSIDE:
            # A driver that saw the comparison might take a maximum, and so lose a NaN.
            return args[1].where(args[0].op("ne", self._unknown_zero), args[2])
        return FORMULAS[op](*args)
