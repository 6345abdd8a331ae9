"""Gives blocks offsets in the parts of an arena, so that two which are alive at once never overlap.

The largest goes first, into the tightest gap that is free for all its life. Where there is none, a part of just
its size is opened. Parts are thus the very buffers that an eager step has given back to torch-directml, which returns
nothing to the driver, cannot join what it holds, and without tiled resources reuses a buffer only for the same size.
"""

import collections
import heapq
import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

ALIGNMENT = 256
_SMALLEST_PART = 256 << 10
# Placing an item takes a look at all the others, so beyond the largest few thousand, items of one size share shelves.
_SINGLY = 2048
_SHELF = 16 << 20
Size = TypeVar("Size", int, np.ndarray)


class Lifetime(NamedTuple):
    """An item to be placed: its bytes, and the first and the last moment at which it is alive."""

    size: int
    first: int
    last: int


class Packing(NamedTuple):
    """Where the items go."""

    places: list[tuple[int, int]]  # For each item, its part and its offset.
    new_parts: list[int]  # Their sizes. They are numbered after the parts that there were.


def peak(items: Sequence[Lifetime]) -> int:
    """The most bytes that are alive at once, and so the least that any packing needs."""
    changes: collections.Counter[int] = collections.Counter()
    for size, first, last in items:
        changes[first] += size
        changes[last + 1] -= size
    return max(itertools.accumulate(changes[at] for at in sorted(changes)), default=0)


def pack(items: Sequence[Lifetime], parts: Sequence[int] = ()) -> Packing:
    order = sorted(range(len(items)), key=lambda at: -items[at].size)
    shelves = [{at: 0} for at in order[:_SINGLY]] + _shelved(items, order[_SINGLY:])
    wholes = [
        Lifetime(
            max(offset + items[at].size for at, offset in shelf.items()),
            min(items[at].first for at in shelf),
            max(items[at].last for at in shelf),
        )
        for shelf in shelves
    ]
    packing = _largest_first(wholes, parts)
    places = [(0, 0)] * len(items)
    for shelf, (part, start) in zip(shelves, packing.places, strict=True):
        for at, offset in shelf.items():
            places[at] = part, start + offset
    return packing._replace(places=places)


def _aligned(size: Size) -> Size:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _shelved(items: Sequence[Lifetime], chosen: Sequence[int]) -> list[dict[int, int]]:
    """Each shelf's items, with their offsets in it. An item takes the slot of one that has died."""
    shelves: dict[tuple[int, int], dict[int, int]] = collections.defaultdict(dict)
    slots: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)  # By size: when each is free, and which.
    for at in sorted(chosen, key=lambda at: items[at].first):
        size, first, last = _aligned(items[at].size), *items[at][1:]
        taken = slots[size]
        slot = heapq.heappop(taken)[1] if taken and taken[0][0] < first else len(taken)
        heapq.heappush(taken, (last, slot))
        shelf, place = divmod(slot, max(_SHELF // size, 1))
        shelves[size, shelf][at] = place * size
    return list(shelves.values())


def _largest_first(items: Sequence[Lifetime], parts: Sequence[int]) -> Packing:
    """Part n has the addresses from n << 32. What lies between two parts is an item that never dies."""
    rows = np.empty((4, 2 * len(items) + len(parts) + 1), np.int64)  # Starts, ends, firsts and lasts.
    count = 0
    places = [(0, 0)] * len(items)
    sizes: list[int] = []

    def occupy(*row: int) -> None:
        nonlocal count
        rows[:, count] = row
        count += 1

    def open_part(size: int) -> int:
        start = len(sizes) << 32
        occupy(start + size, start + (1 << 32), -1, 1 << 62)
        sizes.append(size)
        return start

    occupy(0, 0, -1, 1 << 62)
    for size in parts:
        open_part(size)
    for at in sorted(range(len(items)), key=lambda at: (-items[at].size, items[at].first - items[at].last)):
        size, first, last = items[at]
        starts, ends = rows[:2, :count][:, (rows[2, :count] <= last) & (rows[3, :count] >= first)]
        by_start = starts.argsort(kind="stable")
        free_from = _aligned(np.maximum.accumulate(ends[by_start])[:-1])
        spare = starts[by_start][1:] - free_from - size
        if len(fitting := np.flatnonzero(spare >= 0)):
            start = int(free_from[fitting[spare[fitting].argmin()]])
        else:
            start = open_part(max(size, _SMALLEST_PART))
        occupy(start, start + size, first, last)
        places[at] = divmod(start, 1 << 32)
    return Packing(places, sizes[len(parts) :])
