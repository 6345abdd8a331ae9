"""An adapter's memory: blocks that are split from large buffers, and joined again when they are free.

The queue runs in order, so a freed block can be used again at once. Callers hold the engine's lock, but a
Ctrl-C may end a call at any point, and a finalizer or a signal's handler may make another in the middle of it.
"""

import bisect
import collections
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

from keras_dml.d3d12 import Region, com

_ALIGNMENT = 256
_GRAIN = 64 << 10  # Direct3D rounds a buffer up to it.
# Small blocks have segments of their own, so that one which lasts never pins a large segment.
_SMALL = 512 << 10
_SMALL_SEGMENT = 2 << 20
_SEGMENT = 16 << 20
# A larger segment is not split. So no view starts beyond the 2^27 elements that Direct3D promises.
_SPLITTABLE = 128 << 20
_SEGMENT_BITS = 33
# A segment's number is the high bits of its addresses. No process can map those, so a host that reads one faults.
_numbers = itertools.count(1 << 62 - _SEGMENT_BITS)


class Block:
    """A lease on some bytes, which ends when this object dies."""

    __slots__ = ("__weakref__", "address", "region")
    address: int  # What `data_ptr` gives.
    region: Region


class _Segment(NamedTuple):
    """One Direct3D buffer."""

    buffer: com.Object
    size: int
    is_small: bool


class _Gaps:
    """The free ranges of some segments. No two are adjacent."""

    def __init__(self) -> None:
        self._by_size: list[tuple[int, int]] = []  # Sorted sizes, each with an address.
        self._sizes: dict[int, int] = {}  # By the start.
        self._starts: dict[int, int] = {}  # By the end.

    def add(self, address: int, size: int) -> None:
        if (before := self._starts.get(address)) is not None:
            size += self.remove(before)
            address = before
        if address + size in self._sizes:
            size += self.remove(address + size)
        bisect.insort(self._by_size, (size, address))
        self._sizes[address] = size
        self._starts[address + size] = address

    def remove(self, address: int) -> int:
        size = self._sizes.pop(address)
        del self._starts[address + size]
        del self._by_size[bisect.bisect_left(self._by_size, (size, address))]
        return size

    def size_at(self, address: int) -> int:
        return self._sizes.get(address, 0)

    def take(self, size: int) -> tuple[int, int] | None:
        """The address and the size of a block from the tightest gap that will do."""
        at = bisect.bisect_left(self._by_size, (size, 0))
        if at == len(self._by_size):
            return None
        found, address = self._by_size[at]
        if found > _SPLITTABLE:
            return (address, self.remove(address)) if found - size <= size // 8 else None
        self.remove(address)
        if found > size:
            self.add(address + size, found - size)
        return address, size


class _FreeLists:
    """What is free. It follows from the segments and the leases, so one that may be stale is simply made anew."""

    turn: object = None  # The call that has left it up to date.

    def __init__(self, segments: dict[int, _Segment], leases: Iterable[tuple[int, int]]) -> None:
        self.gaps = {False: _Gaps(), True: _Gaps()}  # By whether the segment is for small blocks.
        self.spare: dict[int, list[int]] = collections.defaultdict(list)  # Freed and not yet joined, by size.
        self.allocated = 0
        taken = collections.defaultdict(list)
        for address, size in sorted(leases):
            taken[address >> _SEGMENT_BITS].append((address, size))
            self.allocated += size
        for number, segment in segments.items():
            start = free = number << _SEGMENT_BITS
            for address, size in [*taken[number], (start + segment.size, 0)]:
                if address > free:
                    self.gaps[segment.is_small].add(free, address - free)
                free = max(free, address + size)


class Allocator:
    """Hands out blocks, and keeps what it has reserved within a limit."""

    def __init__(
        self, create: Callable[[int], com.Object], room: Callable[[int], float], release: Callable[[], None]
    ) -> None:
        """`room` gives the bytes that may be reserved beyond so many. `release` frees the buffers that are garbage."""
        self._create = create
        self._room = room
        self._release = release
        self._segments: dict[int, _Segment] = {}
        self._leases: dict[int, tuple[weakref.ref, int, int]] = {}  # A block, its address and size, by the first's id.
        self._ended: list[weakref.ref] = []  # So a block's death runs no Python, which could swallow a Ctrl-C.
        self._free = _FreeLists({}, ())
        self._turn: object = None  # The call that began last.
        self.peak_allocated = 0
        self.peak_reserved = 0

    @property
    def reserved(self) -> int:
        return sum(segment.size for segment in list(self._segments.values()))

    def allocated(self) -> int:
        free, turn = self._begin()
        self._commit(free, turn)
        return free.allocated

    def take(self, size: int) -> Block:
        """A block for so many bytes. If there is no room, the `RuntimeError` says "out of memory"."""
        free, turn = self._begin()
        rounded = -(-size // _ALIGNMENT) * _ALIGNMENT
        spare = free.spare.get(rounded)
        found = (spare.pop(), rounded) if spare else self._find(free, turn, rounded)
        block = Block()
        if found and (segment := self._segments.get(found[0] >> _SEGMENT_BITS)):
            block.address = found[0]
            block.region = Region(segment.buffer.address, found[0] & 0xFFFFFFFF, (size + 3) & -4)
            lease = weakref.ref(block, self._ended.append)
            self._leases[id(lease)] = lease, *found
            free.allocated += found[1]
        if not self._commit(free, turn):
            del block
            return self.take(size)
        if not found:
            raise RuntimeError(f"out of memory for {size} bytes")
        if free.allocated > self.peak_allocated:
            self.peak_allocated = free.allocated
        return block

    def trim(self) -> None:
        """Give the driver back each segment that holds no block."""
        free, turn = self._begin()
        self._join(free)
        self._drop_empty(free, turn)
        self._commit(free, turn)

    def _begin(self) -> tuple[_FreeLists, object]:
        """Start a call: its free lists, which no other will touch, and its turn."""
        free = self._free
        turn = object()
        last, self._turn = self._turn, turn
        if free.turn is not last:
            self._ended.clear()
            leases = list(self._leases.items())
            for key, (lease, _, _) in leases:
                if lease() is None:
                    self._leases.pop(key, None)
            return _FreeLists(self._segments.copy(), [each[1:] for key, each in leases if key in self._leases]), turn
        while self._ended:
            if ended := self._leases.pop(id(self._ended.pop()), None):
                _, address, size = ended
                free.allocated -= size
                free.spare[size].append(address)
        return free, turn

    def _commit(self, free: _FreeLists, turn: object) -> bool:
        """End a call. If another has come in its middle, neither's free lists are kept, and the result is false."""
        if self._turn is not turn:
            self._turn = object()
            return False
        free.turn = turn
        self._free = free
        return True

    def _join(self, free: _FreeLists) -> None:
        while free.spare:
            size, addresses = free.spare.popitem()
            for address in addresses:
                if segment := self._segments.get(address >> _SEGMENT_BITS):
                    free.gaps[segment.is_small].add(address, size)

    def _drop_empty(self, free: _FreeLists, turn: object) -> None:
        for number, (size, is_small) in [(number, each[1:]) for number, each in self._segments.copy().items()]:
            if free.gaps[is_small].size_at(number << _SEGMENT_BITS) == size:
                free.gaps[is_small].remove(number << _SEGMENT_BITS)
                if self._turn is turn:
                    del self._segments[number]
        self._release()

    def _find(self, free: _FreeLists, turn: object, size: int) -> tuple[int, int] | None:
        """A place for a block: in a gap, in a new segment, or as a last resort in a gap of the other kind."""
        self._join(free)
        is_small = size <= _SMALL
        if found := free.gaps[is_small].take(size):
            return found
        least = -(-size // _GRAIN) * _GRAIN
        usual = max(least, _SMALL_SEGMENT if is_small else _SEGMENT)
        if not self._grow(free, usual, is_small):
            self._drop_empty(free, turn)
            if not (self._grow(free, usual, is_small) or self._grow(free, least, is_small)):
                is_small = not is_small
        return free.gaps[is_small].take(size)

    def _grow(self, free: _FreeLists, size: int, is_small: bool) -> bool:
        reserved = self.reserved
        if size > self._room(reserved):
            return False
        try:
            buffer = self._create(size)
        except com.ComError:  # If the adapter is lost, the error that explains this failure says so.
            return False
        number = next(_numbers)
        self._segments[number] = _Segment(buffer, size, is_small)
        free.gaps[is_small].add(number << _SEGMENT_BITS, size)
        self.peak_reserved = max(self.peak_reserved, reserved + size)
        return True
