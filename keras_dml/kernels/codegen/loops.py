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
from keras_dml.kernels.ir.expressions import Team
from keras_dml.kernels.ir.nodes import Node, walk
from keras_dml.kernels.ir.program import THREADS, TILE, Loop, Product, Program

Values = dict[Node, Scalar]
_UNROLLED = 48  # Terms of up to this many nodes are taken four at a time, so that their loads overlap.


def generate(program: Program) -> bytes:
    """Narrow elements are stored through typed views."""
    views = [View(FLOAT if x is torch.float32 else I32) for x in program.inputs]
    views += [View(FLOAT if x is torch.float32 else I32, x.itemsize < 4) for x in program.outputs]
    shader, (width, height), start = Shader(THREADS, views), program.grid, 0
    group = shader.group(0) + shader.group(1) * width if height > 1 else shader.group(0)
    writer = _Writer(shader, (*program.inputs, *program.outputs))
    for loop in program.loops:
        own = group - start if start else group
        with shader.when(own.op("below", loop.groups)) if program.loops[1:] else contextlib.nullcontext():
            writer.loop(loop, own)
        start += loop.groups
    return shader.finish()


class _Writer:
    def __init__(self, shader: Shader, dtypes: Sequence[torch.dtype]) -> None:
        self._shader, self._dtypes, self._thread = shader, dtypes, shader.thread()
        self._unknown_zero = shader.group(2)

    def loop(self, loop: Loop | Product, group: Scalar) -> None:
        if isinstance(loop, Product):
            tiling.write(self._shader, self, loop, group)
            return
        thread, i = self._thread, indices.variable("i", loop.size)
        if team := loop.team:
            rows = THREADS // team.lanes
            row = thread // team.lanes if team.adjacent else thread % rows
            lane = thread % team.lanes if team.adjacent else thread // rows
            element = group * rows + row
            is_real = element.op("below", loop.size) & lane.op("eq", 0)
            values = {i: element.op("min", loop.size - 1)} if loop.size > 1 else {}  # All must reach the barriers.
            waiting = [x for x in loop.nodes if x.op == "reduce"]
            while waiting:
                ready = [x for x in waiting if set(waiting).isdisjoint(walk(x.args))]
                self._reduce(ready, team, lane, values)
                waiting = [x for x in waiting if x not in ready]
            turns = [(values, is_real)]
        else:
            elements = (self._element(loop, group * loop.turns + turn) for turn in range(loop.turns))
            turns = [({i: element} if loop.size > 1 else {}, is_real) for element, is_real in elements]
        roots = [node for store in loop.stores for node in store[1:]]
        for values, _ in turns if turns[1:] else ():  # A driver moves no load past a store.
            self._compute(roots, values)
        for values, is_real in turns:
            with self._shader.when(is_real):
                self._compute(roots, values)
                for view, place, value in loop.stores:
                    self.store(view, values[place], values[value])

    def store(self, view: int, place: Scalar, x: Scalar) -> None:
        self._shader.store(view, place, x.to_half_bits() if self._dtypes[view] is torch.float16 else x)

    def _element(self, loop: Loop, group: Scalar) -> tuple[Scalar, Scalar]:
        """In a tile, any 64 threads in a row take eight by eight elements, so they use whole sectors on both sides."""
        thread = self._thread
        if not loop.row:
            element = group * THREADS + thread
            return element, element.op("below", loop.size)
        across = -(-loop.row // TILE)
        column = group % across * TILE + thread // 64 % 2 * 8 + thread % 8
        element = (group // across * TILE + thread // 128 * 8 + thread // 8 % 8) * loop.row + column
        return element, element.op("below", loop.size) & column.op("below", loop.row)

    def _reduce(self, reductions: list[Node], team: Team, lane: Scalar, values: Values) -> None:
        j, terms = indices.variable("j", team.extent), [x.args[0] for x in reductions]
        varying, nodes = {j}, walk(terms, values)
        for node in nodes:
            if not varying.isdisjoint(node.args):
                varying.add(node)
        self._compute([x for x in nodes if x not in varying], values)
        ops = [x.detail[0] for x in reductions]

        def taken(first: Scalar, count: int, totals: Sequence[Scalar]) -> list[Scalar]:
            for number in range(count):
                self._compute(terms, now := {**values, j: first + number * team.lanes})
                totals = [FORMULAS[op](total, now[term]) for total, op, term in zip(totals, ops, terms, strict=True)]
            return list(totals)

        at_once, (whole, rest) = 4 if len(varying) <= _UNROLLED else 1, divmod(team.extent, team.lanes)
        (turns, left), apart = divmod(whole, at_once), at_once * team.lanes
        totals = [self.value(expressions.neutral(x.detail[0], x.is_float), []) for x in reductions]
        if turns:
            totals = self._shader.repeat(turns, lambda turn, *sums: taken(turn * apart + lane, at_once, sums), totals)
        totals = taken(lane + turns * apart, left, totals)
        if rest:
            more = taken(lane + whole * team.lanes, 1, totals)
            totals = [x.where(lane.op("below", rest), total) for x, total in zip(more, totals, strict=True)]
        if team.lanes > 1:
            totals = self._combine(ops, totals, team, lane)
        values.update(zip(reductions, totals, strict=True))

    def _combine(self, ops: list[str], totals: list[Scalar], team: Team, lane: Scalar) -> list[Scalar]:
        """Gives every lane the totals of its team."""
        shader, thread, apart = self._shader, self._thread, 1 if team.adjacent else THREADS // team.lanes
        arrays = [shader.shared(x.value.type, THREADS) for x in totals]
        for array, total in zip(arrays, totals, strict=True):
            shader.write(array, thread, total)
        shader.barrier()
        left = team.lanes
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
        op, detail = node.op, node.detail
        if op == "literal" and node.is_float:  # A driver that knew it might simplify x * 0, and so lose a NaN.
            return (self._unknown_zero | int.from_bytes(detail, "little")).cast("bitcast", FLOAT)
        if op == "literal":
            return self._thread.constant(detail)
        if op == "sum":
            parts = [x * factor if factor > 1 else x for x, factor in zip(args, detail[1:], strict=True)]
            parts += [self._thread.constant(detail[0])] * (detail[0] > 0 or not parts)
            return functools.reduce(Scalar.__add__, parts)
        if op == "digit":
            return args[0] // detail[0] % detail[1] if indices.wraps(node) else args[0] // detail[0]
        if op in ("within", "inside"):
            shifted = args[0] - detail[0] if detail[0] else args[0]
            return shifted if op == "within" else shifted.op("below", detail[1]).cast("zext", I32)
        if op == "flipped":
            return args[0].constant(detail[0] - 1) - args[0]
        if op == "position":
            return (args[0] + detail).where(args[0].op("lt", 0), args[0]).op("max", 0).op("min", detail - 1)
        if op == "where" and node.is_float and node.args[0].op != "inside":  # A driver that saw the comparison might
            return args[1].where(args[0].op("ne", self._unknown_zero), args[2])  # take a maximum, and so lose a NaN.
        return self._shader.load(detail, args[0]) if op == "load" else FORMULAS[op](*args)
