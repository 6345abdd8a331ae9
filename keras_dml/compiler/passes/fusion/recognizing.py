"""Finds the eager kernels' idioms among the instructions, and puts one step in place of each."""

import bisect
import collections
import functools
import struct
from collections.abc import Hashable
from typing import Any

from keras_dml.compiler.graph import COPY, Buffer, Graph, Instruction, Operand, Role
from keras_dml.compiler.passes.fusion import inlining
from keras_dml.compiler.passes.fusion.definitions import define
from keras_dml.compiler.passes.simplify import scope
from keras_dml.tensors import idioms, layout
from keras_dml.tensors.idioms import Idiom


def recognize(graph: Graph) -> Graph:
    """An idiom's other instructions are left as dead code. One that an earlier pass has changed fuses as it is."""
    history, kept = _History(graph), []
    for at, each in enumerate(graph.instructions):
        found = (_step(x, history.inputs(x, at), each.writes[0]) for x in idioms.ALL if x.steps[-1][1] is each.op)
        kept += next(filter(None, found), [each])
    return graph._replace(instructions=kept)


def _step(idiom: Idiom, inputs: list[Operand] | None, target: Operand) -> list[Instruction]:
    """Only a whole temporary can be given any definition. Another target gets a copy."""
    if inputs is None:
        return []
    if target.buffer.role is Role.TEMPORARY and target.is_whole():
        steps = [Instruction(idiom.name, tuple(inputs), {"out": target})]
    else:
        buffer = Buffer(Role.TEMPORARY, target.buffer.dtype, target.buffer.device, target.elements)
        own = Operand(buffer, target.shape, layout.packed(target.shape))
        steps = [Instruction(idiom.name, tuple(inputs), {"out": own}), Instruction(COPY, (own, target), {})]
    return steps if define(steps[0]) else []


class _History:
    def __init__(self, graph: Graph) -> None:
        self._instructions, self._contents = graph.instructions, functools.cache(inlining.literals)
        self._writes: dict[Hashable, list[int]] = collections.defaultdict(list)
        for at, each in enumerate(graph.instructions):
            for x in each.writes:
                self._writes[scope(x.buffer)].append(at)

    def _last_write(self, buffer: Buffer, before: int) -> int | None:
        places = self._writes[scope(buffer)]
        return places[count - 1] if (count := bisect.bisect_left(places, before)) else None

    def inputs(self, idiom: Idiom, end: int) -> list[Operand] | None:
        """Those of the idiom that ends with this instruction, if one does and they still hold what it read."""
        found: dict[str, Operand] = {}

        def is_step(number: int, at: int) -> bool:
            each, (_, op, *wanted) = self._instructions[at], idiom.steps[number]
            return each.op is op and all(is_operand(*pair, number, at) for pair in zip(wanted, each.given, strict=True))

        def is_operand(wanted: str | float, x: Any, number: int, at: int) -> bool:
            if not isinstance(x, Operand):
                return x == wanted
            if not isinstance(wanted, str):
                return x.elements == 1 and self._contents(x.buffer).startswith(struct.pack("f", wanted))
            written = self._last_write(x.buffer, at)
            if wanted in set(idiom.inputs):
                return found.setdefault(wanted, x) == x and written == self._last_write(x.buffer, end)
            source = max(earlier for earlier in range(number) if idiom.steps[earlier][0] == wanted)
            return written is not None and self._instructions[written].writes == [x] and is_step(source, written)

        return [found[name] for name in idiom.inputs] if is_step(len(idiom.steps) - 1, end) else None
