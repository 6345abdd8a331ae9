"""Horizontal fusion: small loops share a dispatch. They are neighbours, or links of chains such as two directions."""

import collections
import heapq
from collections.abc import Sequence

from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.compiler.passes.fusion import binding, grouping
from keras_dml.kernels.ir.program import MAX_TOTALS, FusionGroup
from keras_dml.operands import Buffer, Role
from keras_dml.primitives.lowering import FEW_TERMS

Bundle = list[FusionGroup] | Instruction  # One dispatch.
_MAX_SHARING = 1 << 20  # A longer loop fills the GPU, and is better off with a shader that others can use too.
_MAX_LIGHT = 1 << 22
_FEW_NODES = 12
_LONG = 16  # In links.
_BACK = 12  # How many dispatches a loop may move up, to share one.
_TRIED = 4  # How many other links are tried beside one.
# What may run before its turn, so that a chain can go on.
_MAX_EARLY = 64
_MAX_EARLY_BYTES = 64 << 20


def batch_kernels(graph: Graph) -> Graph:
    """Make kernels of the loops, with several in one where they can share it."""
    order = _Order(graph.instructions)
    for at in range(len(graph.instructions)):
        order.run(at)
    target = graph.target()
    return graph._replace(
        instructions=[binding.loop_kernel(x, target) if isinstance(x, list) else x for x in order.bundles]
    )


def _is_small(group: FusionGroup) -> bool:
    return group.size <= _MAX_SHARING and all(group.size * plan.extent <= FEW_TERMS for plan in group.plans)


def _is_light(group: FusionGroup) -> bool:
    """Whether it is little more than a copy, as of a weight, and so no burden to any kernel."""
    return not group.plans and group.size <= _MAX_LIGHT and len(group.nodes) <= _FEW_NODES


def _can_share(groups: list[FusionGroup], more: list[FusionGroup]) -> bool:
    both = groups + more
    if not (all(map(_is_small, both)) or all(map(_is_light, more))):
        return False
    if any(grouping.conflicts(x, y) for x in groups for y in more):
        return False
    reads = {x for each in both for x in each.reads}
    writes = {x for each in both for x in each.writes}
    return (
        len(reads | writes) <= grouping.MAX_VIEWS
        and sum(len(x.nodes) for x in both) <= grouping.MAX_NODES
        and sum(len(x.plans) for x in both) <= MAX_TOTALS
        and all(x.dtype.itemsize == 4 for x in reads & writes)
    )


def _predecessors(instructions: Sequence[Instruction]) -> list[set[int]]:
    """For each instruction, those that must run before it."""
    writer: dict[Buffer, int] = {}
    readers: dict[Buffer, list[int]] = collections.defaultdict(list)
    found = []
    for at, instruction in enumerate(instructions):
        reads, writes = ([x.buffer for x in side] for side in (instruction.reads, instruction.writes))
        earlier = {writer[x] for x in (*reads, *writes) if x in writer}
        found.append(earlier.union(*(readers.pop(x, ()) for x in writes)))
        for x in reads:
            readers[x].append(at)
        writer |= dict.fromkeys(writes, at)
    return found


class _Order:
    """Orders instructions into bundles. Only a ready link of another chain moves up, with what it needs."""

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self.bundles: list[Bundle] = []
        self._instructions = instructions
        self._before = _predecessors(instructions)
        self._after: list[list[int]] = [[] for _ in instructions]
        for at, earlier in enumerate(self._before):
            for each in earlier:
                self._after[each].append(at)
        small = [
            at
            for at, instruction in enumerate(instructions)
            if isinstance(instruction.op, FusionGroup) and _is_small(instruction.op)
        ]
        up = _depths(small, self._before)
        down = _depths(small[::-1], self._after)
        self._links = {at for at in small if up[at] + down[at] > _LONG}
        self._done: dict[int, int] = {}  # The bundle that each is in.
        self._ready: set[int] = set()  # The links that wait for no other link.
        self._waits = [len(earlier) + 1 for earlier in self._before]
        self._release(range(len(instructions)))

    def _release(self, waiting: Sequence[int]) -> None:
        pending = list(waiting)
        while pending:
            self._waits[at := pending.pop()] -= 1
            if not self._waits[at] and at in self._links:
                self._ready.add(at)
            elif not self._waits[at]:
                pending += self._after[at]

    def run(self, first: int) -> None:
        if first in self._done:
            return
        chosen = [first]
        for other in heapq.nsmallest(_TRIED, self._ready - {first}) if first in self._links else ():
            early = self._needed_by(other)
            if early is not None and _can_share(self._groups(chosen), self._groups([other])):
                for at in early:
                    self._add([at])
                chosen.append(other)
        self._add(chosen)

    def _groups(self, numbers: list[int]) -> list[FusionGroup]:
        return [op for at in numbers if isinstance(op := self._instructions[at].op, FusionGroup)]

    def _needed_by(self, link: int) -> list[int] | None:
        """What must run first, unless that is too much."""
        found: set[int] = set()
        pending = [link]
        while pending and len(found) <= _MAX_EARLY:
            new = {at for at in self._before[pending.pop()] if at not in self._done} - found
            found |= new
            pending += new
        made = {x.buffer for at in found for x in self._instructions[at].writes if x.buffer.role is Role.TEMPORARY}
        return None if pending or sum(x.bytes for x in made) > _MAX_EARLY_BYTES else sorted(found)

    def _add(self, numbers: list[int]) -> None:
        instruction = self._instructions[numbers[0]]
        groups = self._groups(numbers)
        count = len(self.bundles)
        earliest = max(count - _BACK, 0, *(self._done[each] for at in numbers for each in self._before[at]))
        for place in reversed(range(earliest, count) if groups else ()):
            if isinstance(host := self.bundles[place], list) and _can_share(host, groups):
                host += groups
                break
        else:
            self.bundles.append(groups or instruction)
            place = count
        self._done |= dict.fromkeys(numbers, place)
        self._ready.difference_update(numbers)
        self._release([each for at in numbers if at in self._links for each in self._after[at]])


def _depths(order: Sequence[int], neighbours: Sequence[set[int] | list[int]]) -> dict[int, int]:
    """The longest path that ends at each of these items, and passes through no others."""
    depths: dict[int, int] = {}
    for at in order:
        depths[at] = 1 + max((depths.get(each, 0) for each in neighbours[at]), default=0)
    return depths
