"""Joins stores into loops. A loop passes a value on without loading it, and loads once what several stores need."""

import collections
from collections.abc import Iterable

from keras_dml.compiler.graph import Buffer, Instruction
from keras_dml.compiler.passes.fusion import access
from keras_dml.kernels.ir import expressions, indices
from keras_dml.kernels.ir.nodes import Node
from keras_dml.kernels.ir.program import Store, nodes_of

MAX_VIEWS, MAX_NODES = 28, 480
_MAX_REDUCTIONS, _MAX_OPEN = 8, 32
Places = dict[Buffer, list[Node]]


def by_buffer(pairs: Iterable[tuple[Buffer, Node]]) -> Places:
    found = collections.defaultdict(list)
    for buffer, place in pairs:
        found[buffer].append(place)
    return dict(found)


class Group:
    """The stores of one loop."""

    def __init__(self, size: int, stores: Iterable[Store]) -> None:
        self.size, self.stores = size, tuple(stores)
        self.nodes = nodes_of(self.stores)
        self.loads = [x for x in self.nodes if x.op == "load"]
        self.teams = [x.detail[1] for x in self.nodes if x.op == "reduce"]
        self.reads = by_buffer((x.detail, x.args[0]) for x in self.loads)
        self.writes = by_buffer(store[:2] for store in self.stores)
        self.buffers = self.reads.keys() | self.writes.keys()
        self.is_large = size >= access.LARGE or any(access.reach(x) >= access.LARGE for x in self.loads)


Item = Group | Instruction


def touched(item: Item) -> tuple[list[Buffer], list[Buffer]]:
    """What it reads, and what it writes."""
    if isinstance(item, Group):
        return [*item.reads], [*item.writes]
    return [x.buffer for x in item.reads], [x.buffer for x in item.writes]


class _Whole:
    """What an instruction touches."""

    def __init__(self, each: Instruction) -> None:
        self.reads, self.writes = (
            {x.buffer: [indices.variable("all", x.buffer.size)] for x in side} for side in (each.reads, each.writes)
        )


def _meetings(a: Places, b: Places) -> list[tuple[Buffer, Node, Node]]:
    return [(each, x, y) for each in a.keys() & b.keys() for x in a[each] for y in b[each] if access.overlap(x, y)]


def conflicts(a: Group | _Whole, b: Group | _Whole) -> list[tuple[Buffer, Node, Node]]:
    """Where their order matters."""
    return _meetings(a.writes, b.reads) + _meetings(a.reads, b.writes) + _meetings(a.writes, b.writes)


def _joined(first: Group, second: Group) -> Group | None:
    """One loop can do two of one size if each thread depends only on itself."""
    if len({*first.teams, *second.teams}) > 1 or len(first.buffers | second.buffers) > MAX_VIEWS:
        return None
    met = conflicts(first, second)
    if any(x is not y for _, x, y in met) or (not met and len(first.nodes) + len(second.nodes) > MAX_NODES):
        return None
    stored = {access.load(target, place): value for target, place, value in first.stores if target in second.reads}
    later = [x._replace(value=expressions.substitute(x.value, stored)) for x in second.stores]
    group = Group(first.size, {x[:2]: x for x in (*first.stores, *later)}.values())
    is_small = len(group.nodes) <= MAX_NODES and len(group.teams) <= _MAX_REDUCTIONS
    reloads_narrow = any(x.dtype.itemsize < 4 for x in group.reads.keys() & group.writes.keys())
    return group if is_small and not reloads_narrow else None


def _gains(first: Group, second: Group) -> bool:
    """Whether two independent groups are better off as one."""
    if not (first.is_large or second.is_large):
        return True
    return any(access.reach(x) >= access.LARGE for x in set(first.loads).intersection(second.loads))


class Groups:
    """Takes stores and instructions in order. The last groups stay open: a store joins one that it can move up to."""

    def __init__(self) -> None:
        self._items: list[Item] = []
        self._open: list[Group] = []

    def add_store(self, size: int, store: Store) -> None:
        new = Group(size, [store])
        for at, group in reversed(list(enumerate(self._open))):
            must_follow = bool(conflicts(group, new))
            if group.size == size and (must_follow or _gains(group, new)) and (joined := _joined(group, new)):
                self._open[at] = joined
                return
            if must_follow:
                break
        self._open.append(new)
        if len(self._open) > _MAX_OPEN:
            self._items.append(self._open.pop(0))

    def add_instruction(self, each: Instruction) -> None:
        """Small groups may wait until after it. Large ones would keep their operands alive."""
        following: list[Group | _Whole] = [_Whole(each)]
        for group in reversed(self._open):
            if group.is_large or any(conflicts(group, other) for other in following):
                following.append(group)
        self._items += [*(x for x in self._open if x in following), each]
        self._open = [x for x in self._open if x not in following]

    def finish(self) -> list[Item]:
        return self._items + self._open
