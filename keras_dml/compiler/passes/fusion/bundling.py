"""Lets small loops share a dispatch: neighbours, and the links of long chains, such as a sequence's two directions."""

import collections
import heapq
from collections.abc import Sequence

from keras_dml.compiler.graph import Buffer, Instruction, Role
from keras_dml.compiler.passes.fusion import grouping, teams
from keras_dml.compiler.passes.fusion.definitions import FEW_TERMS
from keras_dml.compiler.passes.fusion.grouping import Group, Item

Bundle = list[Group] | Instruction
_MAX_SHARING = 1 << 20  # A longer loop fills the GPU, and is better off with a shader that others can use too.
_MAX_LIGHT, _FEW_NODES = 1 << 22, 12
_LONG = 16  # In links.
_BACK = 12  # How many dispatches a loop may move up, to share one.
_TRIED = 4  # How many other links are tried beside one.
_MAX_EARLY, _MAX_EARLY_BYTES = 64, 64 << 20  # What may run before its turn, so that a chain can go on.


def bundles(items: Sequence[Item]) -> list[Bundle]:
    order = _Order(items)
    for at in range(len(items)):
        order.run(at)
    return order.bundles


def _is_small(item: Item) -> bool:
    if isinstance(item, Instruction):
        return False
    return item.size <= _MAX_SHARING and all(item.size * team.extent <= FEW_TERMS for team in item.teams)


def _is_light(group: Group) -> bool:
    """Whether it is little more than a copy, as of a weight, and so no burden to any kernel."""
    return not group.teams and group.size <= _MAX_LIGHT and len(group.nodes) <= _FEW_NODES


def _can_share(groups: list[Group], more: list[Group]) -> bool:
    both = groups + more
    if not (all(map(_is_small, both)) or all(map(_is_light, more))):
        return False
    if any(grouping.conflicts(x, y) for x in groups for y in more):
        return False
    reads, writes = {x for each in both for x in each.reads}, {x for each in both for x in each.writes}
    return (
        len(reads | writes) <= grouping.MAX_VIEWS
        and sum(len(x.nodes) for x in both) <= grouping.MAX_NODES
        and sum(len(x.teams) for x in both) <= teams.MAX_REDUCTIONS
        and all(x.dtype.itemsize == 4 for x in reads & writes)
    )


def _predecessors(items: Sequence[Item]) -> list[set[int]]:
    writer: dict[Buffer, int] = {}
    readers: dict[Buffer, list[int]] = collections.defaultdict(list)
    found = []
    for at, (reads, writes) in enumerate(map(grouping.touched, items)):
        earlier = {writer[x] for x in (*reads, *writes) if x in writer}
        found.append(earlier.union(*(readers.pop(x, ()) for x in writes)))
        for x in reads:
            readers[x].append(at)
        writer |= dict.fromkeys(writes, at)
    return found


class _Order:
    """Items keep their order, but for a link of another chain that is ready, and what must run just before that."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.bundles: list[Bundle] = []
        self._items, self._before = items, _predecessors(items)
        self._after: list[list[int]] = [[] for _ in items]
        for at, earlier in enumerate(self._before):
            for each in earlier:
                self._after[each].append(at)
        small = [at for at, item in enumerate(items) if _is_small(item)]
        up, down = _depths(small, self._before), _depths(small[::-1], self._after)
        self._links = {at for at in small if up[at] + down[at] > _LONG}
        self._done: dict[int, int] = {}  # The bundle that each is in.
        self._ready: set[int] = set()  # The links that wait for no other link.
        self._waits = [len(earlier) + 1 for earlier in self._before]
        self._release(range(len(items)))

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

    def _groups(self, numbers: list[int]) -> list[Group]:
        return [item for at in numbers if isinstance(item := self._items[at], Group)]

    def _needed_by(self, link: int) -> list[int] | None:
        """What must run first, unless that is too much."""
        found: set[int] = set()
        pending = [link]
        while pending and len(found) <= _MAX_EARLY:
            new = {at for at in self._before[pending.pop()] if at not in self._done} - found
            found |= new
            pending += new
        made = {x for at in found for x in grouping.touched(self._items[at])[1] if x.role is Role.TEMPORARY}
        return None if pending or sum(x.bytes for x in made) > _MAX_EARLY_BYTES else sorted(found)

    def _add(self, numbers: list[int]) -> None:
        item, groups = self._items[numbers[0]], self._groups(numbers)
        count = len(self.bundles)
        earliest = max(count - _BACK, 0, *(self._done[each] for at in numbers for each in self._before[at]))
        for place in reversed(range(earliest, count) if groups else ()):
            if isinstance(host := self.bundles[place], list) and _can_share(host, groups):
                host += groups
                break
        else:
            self.bundles.append(item if isinstance(item, Instruction) else groups)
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
