"""The memory of steps' temporaries. All the plans on an adapter share it, since its queue runs one at a time."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Protocol

import torch

from keras_dml import weak
from keras_dml.d3d12 import Region
from keras_dml.d3d12.queues import Memory, Queue
from keras_dml.engines.base import LOCK
from keras_dml.executors.command_list import packing
from keras_dml.executors.command_list.schedule import MemoryBlock
from keras_dml.runtime import native, pool, recovery, usage

# A plan that needs no more has parts of its own: it neither keeps a large one alive, nor disturbs what lies in one.
PRIVATE = 4 << 20
_LARGE = 256 << 20
_SLACK = 1.5
_WORTH_A_WAIT = 64 << 20


@dataclasses.dataclass(eq=False)
class Part:
    """One allocation. It is freed with the last plan that uses it."""

    memory: Memory


Places = dict[MemoryBlock, tuple[Part, Region]]


class Tenant(Protocol):
    """A plan that has places in an arena."""

    def evict(self) -> None:
        """Let go of all parts."""


class PendingResults(Protocol):
    """What a run has left in some parts, for as long as anything may read it."""

    parts: set[Part]

    def save(self) -> None: ...


class Arena:
    """An adapter's parts, with the plans that use them."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._parts: weak.Set[Part] = weak.Set()
        self.tenants: weak.Set[Tenant] = weak.Set()
        self.results: weak.Set[PendingResults] = weak.Set()
        self._most = 0  # The peak of the largest plan that has had places in these parts.
        self._large = min(_budget(queue.device) // 8, _LARGE)
        recovery.reclaimers[queue.device] = self.release

    @property
    def bytes(self) -> int:
        return sum(part.memory.region.size for part in self._parts)

    def place(self, lives: Mapping[MemoryBlock, tuple[int, int]], allowed: float) -> Places | None:
        """Find places for a plan's blocks, unless the arena would then be larger than `allowed`."""
        items = [packing.Lifetime(block.size, *life) for block, life in lives.items()]
        if (peak := packing.peak(items)) > max(allowed, self.bytes):
            return None
        is_private = peak <= PRIVATE
        parts = [] if is_private else sorted(self._parts, key=lambda part: -part.memory.region.size)
        places, new_parts = packing.pack(items, [part.memory.region.size for part in parts])
        self._most = max(self._most if self._parts else 0, peak)
        most = min(allowed, max(_SLACK * self._most, self._large)) if peak == self._most else allowed
        if parts and new_parts and sum(new_parts) + self.bytes > most:
            parts.clear()  # Its parts suit another shape. If that is a smaller one, the new parts will serve it too.
            self.release()
            places, new_parts = packing.pack(items)
        if sum(new_parts) > allowed:
            return None
        if sum(new_parts) > _WORTH_A_WAIT:
            pool.drain(self._queue.device)
        parts += [Part(self._queue.allocate(size)) for size in new_parts]
        self._parts.update(dict.fromkeys(() if is_private else parts))
        return {
            block: (parts[part], parts[part].memory.region.part(offset, block.size))
            for block, (part, offset) in zip(lives, places, strict=True)
        }

    def clear(self, parts: set[Part]) -> None:
        """Copy out the results that lie in these parts, which are about to be written to."""
        for results in list(self.results):
            if not parts.isdisjoint(results.parts):
                results.save()

    def release(self) -> None:
        """Give the memory back. Each plan finds new places when it next runs."""
        with LOCK, native.raw_mode():
            for tenant in list(self.tenants):
                tenant.evict()
            for results in list(self.results):
                with contextlib.suppress(torch.OutOfMemoryError):  # Then they stay where they are.
                    results.save()
            self._queue.release_dead(wait=True)

    def make_room(self, needed: int | None) -> None:
        """Release a large arena before a step runs without it: not every allocator says when it is full."""
        if self.bytes > self._large and (needed is None or is_tight(self._queue.device, self.bytes + 2 * needed)):
            self.release()
        else:
            self._queue.release_dead()


@functools.cache
def _budget(device: torch.device) -> int:
    return usage.measure(device.index)["budget"] or 8 * _LARGE


def is_tight(device: torch.device, size: int) -> bool:
    """Whether so many bytes of temporaries might not fit beside a model's weights and its optimizer's state."""
    return size > _budget(device) // 2


_arenas: dict[torch.device, Arena] = {}


def of(queue: Queue) -> Arena:
    return _arenas.get(queue.device) or _arenas.setdefault(queue.device, Arena(queue))


def size(device: torch.device) -> int:
    return _arenas[device].bytes if device in _arenas else 0


def make_room(device: torch.device, needed: int | None = None) -> None:
    """Prepare for a step that does not run from a list. `needed` is the peak of its temporaries, if that is known."""
    if (arena := _arenas.get(device)) and device not in recovery.lost:
        with LOCK:
            arena.make_room(needed)
