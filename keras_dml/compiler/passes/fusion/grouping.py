"""Joins stores into loops. A loop passes a value on without loading it, and loads once what several stores need."""

from keras_dml.compiler.graph import Instruction
from keras_dml.compiler.passes.fusion import access
from keras_dml.engines.base import Target
from keras_dml.kernels.ir import expressions, indices
from keras_dml.kernels.ir.nodes import Node
from keras_dml.kernels.ir.program import FusionGroup, Store
from keras_dml.operands import Buffer
from keras_dml.primitives.lowering import load

MAX_VIEWS = 28
MAX_NODES = 480
_MAX_REDUCTIONS = 8
_MAX_OPEN = 32
Addresses = dict[Buffer, list[Node]]


class _Opaque:
    """An instruction that is not fused, and so may touch any element of its buffers."""

    def __init__(self, each: Instruction) -> None:
        self.reads, self.writes = (
            {x.buffer: [indices.variable("all", x.buffer.size)] for x in side} for side in (each.reads, each.writes)
        )


def _meetings(a: Addresses, b: Addresses) -> list[tuple[Node, Node]]:
    return [(x, y) for each in a.keys() & b.keys() for x in a[each] for y in b[each] if access.overlap(x, y)]


def conflicts(a: FusionGroup | _Opaque, b: FusionGroup | _Opaque) -> list[tuple[Node, Node]]:
    """The pairs of indices for which the order of the two matters."""
    return _meetings(a.writes, b.reads) + _meetings(a.reads, b.writes) + _meetings(a.writes, b.writes)


def _joined(first: FusionGroup, second: FusionGroup) -> FusionGroup | None:
    """One loop that does two of one size, which it can if each thread depends only on itself."""
    if len({*first.plans, *second.plans}) > 1 or len(first.buffers | second.buffers) > MAX_VIEWS:
        return None
    met = conflicts(first, second)
    if any(x is not y for x, y in met) or (not met and len(first.nodes) + len(second.nodes) > MAX_NODES):
        return None
    stored = {load(x.buffer, x.address): x.value for x in first.stores if x.buffer in second.reads}
    later = [Store(x.target, *(expressions.substitute(node, stored) for node in x[1:])) for x in second.stores]
    group = FusionGroup(first.size, {(x.buffer, x.address): x for x in (*first.stores, *later)}.values())
    is_small = len(group.nodes) <= MAX_NODES and len(group.plans) <= _MAX_REDUCTIONS
    reloads_narrow = any(x.dtype.itemsize < 4 for x in group.reads.keys() & group.writes.keys())
    return group if is_small and not reloads_narrow else None


class Grouper:
    """Takes stores and instructions in order. The last groups stay open: a store joins one that it can move up to."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._closed: list[Instruction] = []
        self._open: list[FusionGroup] = []

    def _is_large(self, group: FusionGroup) -> bool:
        return group.reach >= self._target.cached_elements

    def _gains(self, first: FusionGroup, second: FusionGroup) -> bool:
        """Whether two independent groups are better off as one."""
        if not (self._is_large(first) or self._is_large(second)):
            return True
        return bool(access.large_loads(set(first.loads).intersection(second.loads), self._target))

    def add_store(self, size: int, store: Store) -> None:
        new = FusionGroup(size, [store])
        for at, group in reversed(list(enumerate(self._open))):
            must_follow = bool(conflicts(group, new))
            if group.size == size and (must_follow or self._gains(group, new)) and (joined := _joined(group, new)):
                self._open[at] = joined
                return
            if must_follow:
                break
        self._open.append(new)
        if len(self._open) > _MAX_OPEN:
            self._closed.append(Instruction.of(self._open.pop(0)))

    def add_instruction(self, each: Instruction) -> None:
        """Add one that is not fused. Small groups may wait until after it. Large ones would keep operands alive."""
        following: list[FusionGroup | _Opaque] = [_Opaque(each)]
        for group in reversed(self._open):
            if self._is_large(group) or any(conflicts(group, other) for other in following):
                following.append(group)
        self._closed += [*(Instruction.of(x) for x in self._open if x in following), each]
        self._open = [x for x in self._open if x not in following]

    def finish(self) -> list[Instruction]:
        return [*self._closed, *map(Instruction.of, self._open)]
