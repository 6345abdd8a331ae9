"""A program as a shader. It assumes no wave size, has no atomics, and adds in a fixed order, so results repeat."""

import contextlib
import functools
from collections.abc import Iterable, Sequence

import torch

from keras_dml.kernels.codegen import tiling
from keras_dml.kernels.codegen.formulas import FORMULAS
from keras_dml.kernels.dxil.bitcode import FLOAT, I32
from keras_dml.kernels.dxil.builder import Scalar, Shader, View
from keras_dml.kernels.ir import expressions, indices
from keras_dml.kernels.ir.nodes import REDUCTIONS, Node, Op, ReductionPlan, walk
from keras_dml.kernels.ir.program import THREADS, TILE, Loop, Matmul, Program

Values = dict[Node, Scalar]
_UNROLLED = 48  # Terms of up to this many nodes are taken four at a time, so that their loads overlap.


def generate(program: Program) -> bytes:
    """A program's signed shader. Narrow elements are stored through typed views."""
    views = [View(FLOAT if x is torch.float32 else I32) for x in program.inputs]
    views += [View(FLOAT if x is torch.float32 else I32, x.itemsize < 4) for x in program.outputs]
    shader = Shader(THREADS, views)
    (width, height) = program.grid
    start = 0
    group = shader.group(0) + shader.group(1) * width if height > 1 else shader.group(0)
    writer = _LoopWriter(shader, (*program.inputs, *program.outputs))
    for loop in program.loops:
        own = group - start if start else group
        with shader.when(own.op("below", loop.groups)) if program.loops[1:] else contextlib.nullcontext():
            writer.loop(loop, own)
        start += loop.groups
    return shader.finish()


class _LoopWriter:
    """Writes loops into a shader."""

    def __init__(self, shader: Shader, dtypes: Sequence[torch.dtype]) -> None:
        self._shader = shader
        self._dtypes = dtypes
        self._thread = shader.thread()
        self._unknown_zero = shader.group(2)

    def loop(self, loop: Loop | Matmul, group: Scalar) -> None:
        if isinstance(loop, Matmul):
            tiling.write(self._shader, self, loop, group)
            return
        thread = self._thread
        i = indices.variable("i", loop.size)
        if plan := loop.plan:
            rows = THREADS // plan.lanes
            row = thread // plan.lanes if plan.adjacent else thread % rows
            lane = thread % plan.lanes if plan.adjacent else thread // rows
            element = group * rows + row
            is_real = element.op("below", loop.size) & lane.op("eq", 0)
            values = {i: element.op("min", loop.size - 1)} if loop.size > 1 else {}  # All must reach the barriers.
            waiting = [x for x in loop.nodes if x.op in REDUCTIONS]
            while waiting:
                ready = [x for x in waiting if set(waiting).isdisjoint(walk(x.args))]
                self._reduce(ready, plan, lane, values)
                waiting = [x for x in waiting if x not in ready]
            turns = [(values, is_real)]
        else:
            elements = (self._element(loop, group * loop.unroll + turn) for turn in range(loop.unroll))
            turns = [({i: element} if loop.size > 1 else {}, is_real) for element, is_real in elements]
        roots = [node for store in loop.stores for node in (store.address, store.value)]
        for values, _ in turns if turns[1:] else ():  # A driver moves no load past a store.
            self._compute(roots, values)
        for values, is_real in turns:
            with self._shader.when(is_real):
                self._compute(roots, values)
                for x in loop.stores:
                    self.store(x.view, values[x.address], values[x.value])

    def store(self, view: int, place: Scalar, x: Scalar) -> None:
        self._shader.store(view, place, x.to_half_bits() if self._dtypes[view] is torch.float16 else x)

    def _element(self, loop: Loop, group: Scalar) -> tuple[Scalar, Scalar]:
        """A thread's element, and whether it exists. In a tile, 64 threads take eight by eight: whole sectors."""
        thread = self._thread
        if not loop.row:
            element = group * THREADS + thread
            return element, element.op("below", loop.size)
        across = -(-loop.row // TILE)
        column = group % across * TILE + thread // 64 % 2 * 8 + thread % 8
        element = (group // across * TILE + thread // 128 * 8 + thread // 8 % 8) * loop.row + column
        return element, element.op("below", loop.size) & column.op("below", loop.row)

    def _reduce(self, reductions: list[Node], plan: ReductionPlan, lane: Scalar, values: Values) -> None:
        j = indices.variable("j", plan.extent)
        terms = [x.args[0] for x in reductions]
        varying = {j}
        nodes = walk(terms, values)
        for node in nodes:
            if not varying.isdisjoint(node.args):
                varying.add(node)
        self._compute([x for x in nodes if x not in varying], values)
        ops = [REDUCTIONS[x.op] for x in reductions]

        def taken(first: Scalar, count: int, totals: Sequence[Scalar]) -> list[Scalar]:
            for number in range(count):
                self._compute(terms, now := {**values, j: first + number * plan.lanes})
                totals = [FORMULAS[op](total, now[term]) for total, op, term in zip(totals, ops, terms, strict=True)]
            return list(totals)

        at_once = 4 if len(varying) <= _UNROLLED else 1
        (whole, rest) = divmod(plan.extent, plan.lanes)
        (turns, left) = divmod(whole, at_once)
        apart = at_once * plan.lanes
        totals = [self.value(expressions.neutral(REDUCTIONS[x.op], x.is_float), []) for x in reductions]
        if turns:
            totals = self._shader.repeat(turns, lambda turn, *sums: taken(turn * apart + lane, at_once, sums), totals)
        totals = taken(lane + turns * apart, left, totals)
        if rest:
            more = taken(lane + whole * plan.lanes, 1, totals)
            totals = [x.where(lane.op("below", rest), total) for x, total in zip(more, totals, strict=True)]
        if plan.lanes > 1:
            totals = self._combine(ops, totals, plan, lane)
        values.update(zip(reductions, totals, strict=True))

    def _combine(self, ops: list[Op], totals: list[Scalar], plan: ReductionPlan, lane: Scalar) -> list[Scalar]:
        """Gives every lane the totals of its reduction."""
        shader = self._shader
        thread = self._thread
        apart = 1 if plan.adjacent else THREADS // plan.lanes
        arrays = [shader.shared(x.value.type, THREADS) for x in totals]
        for array, total in zip(arrays, totals, strict=True):
            shader.write(array, thread, total)
        shader.barrier()
        left = plan.lanes
        while left > 1:
            ways = min(left, 8)
            left //= ways
            with shader.when(lane.op("below", left)):
                for op, array in zip(ops, arrays, strict=True):
                    parts = [shader.read(array, thread + way * left * apart) for way in range(ways)]
                    shader.write(array, thread, functools.reduce(FORMULAS[op], parts))
            shader.barrier()
        return [shader.read(array, thread - lane * apart) for array in arrays]

    def _compute(self, roots: Iterable[Node], values: Values) -> None:
        for node in walk(roots, values):
            values[node] = self.value(node, [values[x] for x in node.args])

    def value(self, node: Node, args: list[Scalar]) -> Scalar:
        op = node.op
        params = node.params
        if op is Op.LITERAL and node.is_float:  # A driver that knew it might simplify x * 0, and so lose a NaN.
            return (self._unknown_zero | params[0]).cast("bitcast", FLOAT)
        if op is Op.LITERAL:
            return self._thread.constant(params[0])
        if op is Op.LOAD:
            return self._shader.load(node.view, args[0])
        if op is Op.AFFINE:
            parts = [x * factor if factor > 1 else x for x, factor in zip(args, params[1:], strict=True)]
            parts += [self._thread.constant(params[0])] * (params[0] > 0 or not parts)
            return functools.reduce(Scalar.__add__, parts)
        if op is Op.DIV_MOD:
            return args[0] // params[0] % params[1] if indices.wraps(node) else args[0] // params[0]
        if op in (Op.WITHIN, Op.INSIDE):
            shifted = args[0] - params[0] if params[0] else args[0]
            return shifted if op is Op.WITHIN else shifted.op("below", params[1]).cast("zext", I32)
        if op is Op.FLIPPED:
            return args[0].constant(params[0] - 1) - args[0]
        if op is Op.POSITION:
            return (args[0] + params[0]).where(args[0].op("lt", 0), args[0]).op("max", 0).op("min", params[0] - 1)
        if op is Op.WHERE and node.is_float and node.args[0].op is not Op.INSIDE:
            # A driver that saw the comparison might take a maximum, and so lose a NaN.
            return args[1].where(args[0].op("ne", self._unknown_zero), args[2])
        return FORMULAS[op](*args)
