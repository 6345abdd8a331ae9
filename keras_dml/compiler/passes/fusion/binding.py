"""Makes kernels of loops and matmuls: buffers become numbered views, and the work is shared among threads."""

import math
from collections.abc import Iterable, Sequence

import torch

from keras_dml.compiler.graph import Instruction
from keras_dml.compiler.passes.fusion import access
from keras_dml.engines.base import Target
from keras_dml.kernels.ir import expressions, indices, vectorize
from keras_dml.kernels.ir.nodes import Node, Op, loads
from keras_dml.kernels.ir.program import (
    THREADS,
    FusedKernel,
    FusionGroup,
    Loop,
    Matmul,
    Program,
    Store,
    by_buffer,
    periods,
)
from keras_dml.operands import Buffer

_FIELDS = {torch.float16: Op.HALF_OF, torch.int8: Op.SIGNED_BYTE_OF}
_MAX_APART = 1 << 14
_MAX_TURNS = 4
_MAX_UNROLL = 8  # In elements.
_MAX_UNROLLED_NODES = 240


def loop_kernel(groups: Sequence[FusionGroup], target: Target) -> Instruction:
    """One kernel for loops that do not depend on one another."""
    views = _Views([x for group in groups for x in group.loads], [x for group in groups for x in group.stores])

    def loop(group: FusionGroup) -> Loop:
        plan = next(iter(group.plans), None)
        row = 0 if plan else access.row_to_tile(access.large_loads(group.loads, target))
        return Loop(group.size, views.stores(group.stores), plan, row)

    program = views.program(map(loop, groups), target.threads)
    return views.instruction(program._replace(loops=tuple(_unrolled(x, target) for x in program.loops)))


def kernels(instructions: Iterable[Instruction], target: Target) -> list[Instruction]:
    """The instructions with a kernel in place of each loop."""
    return [loop_kernel([x.op], target) if isinstance(x.op, FusionGroup) else x for x in instructions]


def matmul_kernel(matmul: Matmul) -> Instruction:
    views = _Views(loads(matmul.nodes), matmul.stores)
    left, right = views.values(matmul.operands)
    return views.instruction(
        views.program([matmul._replace(left=left, right=right, stores=views.stores(matmul.stores))])
    )


def _unrolled(loop: Loop | Matmul, target: Target) -> Loop | Matmul:
    """A long loop with several elements to a thread. One keeps too few loads on their way to use all the bandwidth."""
    if isinstance(loop, Matmul) or loop.plan or loop.size < 2 * target.threads:
        return loop
    most = min(_MAX_TURNS, _MAX_UNROLL // loop.width, _MAX_UNROLLED_NODES // len(loop.nodes))
    unroll = min(loop.size // target.threads, most)
    if unroll <= 1 or loop.row:
        return loop._replace(unroll=max(unroll, 1))
    apart = THREADS  # If a thread's elements have one channel, what goes by the channel is computed once.
    for period in sorted(periods(loop.nodes).values()):
        if (both := math.lcm(apart, period)) <= min(_MAX_APART, loop.size // 64):
            apart = both
    return loop._replace(unroll=unroll, apart=apart)


class _Views:
    """A kernel's views. Each starts at a multiple of 16 bytes, which leaves slices of one shape with one shader."""

    def __init__(self, loaded: Sequence[Node], stores: Sequence[Store]) -> None:
        used = by_buffer([*((x.buffer, x.args[0]) for x in loaded), *((x.buffer, x.address) for x in stores)])
        self._outputs = list({x.buffer: None for x in stores})
        self._inputs = [x for x in used if x not in self._outputs]
        self._changed = [x for x in self._outputs if any(x is load.buffer for load in loaded)]
        self._numbers = {buffer: number for number, buffer in enumerate([*self._inputs, *self._outputs])}
        self._starts = {x: min(*map(indices.min_value, used[x]), x.size - 1) & -16 // x.dtype.itemsize for x in used}
        self._spans = tuple(self._span(x, max(index.max_value for index in used[x])) for x in self._numbers)

    def _span(self, buffer: Buffer, last: int) -> tuple[int, int]:
        """A view's offset and size in bytes. It ends on a whole vector, if the buffer does."""
        start = self._starts[buffer] * buffer.dtype.itemsize
        return start, min((last * buffer.dtype.itemsize | 15) + 1, buffer.bytes) - start

    def values(self, roots: Sequence[Node]) -> list[Node]:
        def bound(node: Node, args: tuple[Node, ...]) -> Node | None:
            return self._load(node.buffer, *args) if node.op is Op.LOAD else None

        return expressions.rewrite(roots, bound)

    def _load(self, buffer: Buffer, index: Node) -> Node:
        """A load from a buffer's view. Narrow elements are loaded as words, which every GPU can do."""
        view, index = self._locate(buffer, index)
        share = 4 // buffer.dtype.itemsize
        if share == 1:
            return expressions.load(view, index, buffer.dtype.is_floating_point)
        word = expressions.load(view, indices.div_mod(index, share, index.max_value + 1), False)
        return expressions.apply(_FIELDS.get(buffer.dtype, Op.BYTE_OF), word, indices.div_mod(index, 1, share))

    def stores(self, stores: Sequence[Store]) -> tuple[Store, ...]:
        values = self.values([x.value for x in stores])
        places = self.values([x.address for x in stores])  # One may depend on a load too.
        return tuple(Store(*self._locate(x.buffer, at), new) for x, at, new in zip(stores, places, values, strict=True))

    def _locate(self, buffer: Buffer, index: Node) -> tuple[int, Node]:
        return self._numbers[buffer], indices.affine([(index, 1)], -self._starts[buffer])

    def program(self, loops: Iterable[Loop | Matmul], threads: int = 0) -> Program:
        inputs, outputs = (tuple(x.dtype for x in side) for side in (self._inputs, self._outputs))
        return vectorize.vectorize(Program(tuple(loops), inputs, outputs), [x for _, x in self._spans], threads)

    def instruction(self, program: Program) -> Instruction:
        kernel = FusedKernel(program, self._spans)
        given, changed, written = ([x.flat for x in side] for side in (self._inputs, self._changed, self._outputs))
        return Instruction(kernel, (given, changed), tuple(written))
