"""Updates state in place, where a step replaces it by a copy that differs in a few slices.

A language model takes its cache of keys and values apart by layers, puts one token into each, and stacks them again.
"""

import bisect
import collections
import functools
from collections.abc import Callable

import torch

from keras_dml import layout
from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.compiler.passes.simplify import eliminate_dead_code
from keras_dml.kernels.ir import indices
from keras_dml.kernels.ir.program import MAX_VIEW
from keras_dml.operands import Buffer, Operand, Role
from keras_dml.primitives import movement, pointwise, slices
from keras_dml.primitives.lowering import address

_COPIES = (movement.copy.name, "strided_copy")


class _Unknown(Exception):
    """The new value is made in another way."""


def update_in_place(graph: Graph) -> Graph:
    """Replace each such copy by stores of its new slices."""
    if not any(each.name == slices.UPDATE for each in graph.instructions):
        return graph
    history = _History(graph)
    kept = []
    for at, each in enumerate(graph.instructions):
        try:
            kept += _Rewrite(history, at).stores()
        except _Unknown:
            kept.append(each)
    return eliminate_dead_code(graph._replace(instructions=kept))


class _History:
    """When each buffer is written."""

    def __init__(self, graph: Graph) -> None:
        self.instructions = graph.instructions
        self.writes: dict[Buffer, list[int]] = collections.defaultdict(list)
        for at, each in enumerate(graph.instructions):
            for x in each.writes:
                self.writes[x.buffer].append(at)

    def is_unchanged(self, x: Operand, start: int, end: int) -> bool:
        """Whether no instruction from `start` up to `end` writes to it."""
        return bisect.bisect_left(self.writes[x.buffer], start) == bisect.bisect_left(self.writes[x.buffer], end)


class _Rewrite:
    """Follows what one instruction writes back to where it came from."""

    def __init__(self, history: _History, at: int) -> None:
        self._history = history
        self._at = at

    def stores(self) -> list[Instruction]:
        each = self._history.instructions[self._at]
        target = each.writes[0]  # A shader cannot read and write narrow elements in one buffer.
        fits = target.dtype in (torch.float32, torch.int32) and target.buffer.size <= MAX_VIEW
        if not fits or target.buffer.role is not Role.STATE:
            raise _Unknown
        return self._of_instruction(self._at, lambda view: view, None)

    def _changes(self, x: Operand, target: Operand, read_at: int, gate: Operand | None) -> list[Instruction]:
        """The stores that give the target the values that x had at an instruction."""
        if (x.shape, x.dtype) != (target.shape, target.dtype):
            raise _Unknown
        if x.buffer is target.buffer and _is_same(x, target):
            self._require_unchanged(read_at, x)
            return []
        times = self._history.writes[x.buffer]
        if x.buffer.role is not Role.TEMPORARY or len(times) != 1 or x.offset or not x.is_whole():
            raise _Unknown
        if not self._history.instructions[times[0]].writes[0].is_whole():
            raise _Unknown
        return self._of_instruction(times[0], functools.partial(_carried, x, target), gate)

    def _of_instruction(self, at: int, carry: Callable[[Operand], Operand], gate: Operand | None) -> list[Instruction]:
        """The same for an instruction's result. `carry` gives the part of the state that a view of that becomes."""
        each = self._history.instructions[at]
        out = each.writes[0]
        if each.op is movement.cat:
            parts, dim = each.args
            found = []
            start = 0
            for part in parts:
                region = out._replace(shape=part.shape, offset=start * out.strides[dim])
                found += self._changes(part, carry(region), at, gate)
                start += part.shape[dim]
            return found
        target = carry(out)
        if each.name in _COPIES:
            return self._changes(each.reads[0], target, at, gate)
        if each.op is pointwise.where and gate is None:
            gate, new, old = each.args
            if gate.buffer.size > 1 or self._changes(old, target, at, None):
                raise _Unknown
            self._require_unchanged(at, gate)
            return self._changes(new, target, at, gate.buffer.flat)
        if each.name != slices.UPDATE:
            raise _Unknown
        old, dim, index, source, _ = each.args
        self._require_unchanged(at, index, source)
        if any(given.buffer is target.buffer for given in (index, source)):  # An earlier store might change it.
            raise _Unknown
        return [*self._changes(old, target, at, gate), Instruction(slices.store, (source, dim, index, gate), (target,))]

    def _require_unchanged(self, since: int, *operands: Operand) -> None:
        if not all(self._history.is_unchanged(x, since, self._at) for x in operands):
            raise _Unknown


def _is_same(a: Operand, b: Operand) -> bool:
    at = [indices.variable(str(axis), size) for axis, size in enumerate(a.shape)]
    return address(a, at) is address(b, at)


def _carried(source: Operand, target: Operand, view: Operand) -> Operand:
    """Where a view of a buffer ends up, if `source`, which is all of that buffer, is copied to `target`."""
    at = [indices.variable(str(axis), size) for axis, size in enumerate(view.shape)]
    order = layout.memory_order(source.shape, source.strides)
    place = address(target, indices.coordinates(address(view, at), source.shape, order))
    factors = indices.terms(place)
    if not factors.keys() <= {*at}:
        raise _Unknown
    return Operand(target.buffer, view.shape, tuple(factors.get(x, 0) for x in at), indices.min_value(place))
