"""Submits our lists to the engine's queue, in order with its own work, and keeps alive what they use."""

import collections
import functools
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_uint32, c_uint64, c_void_p, sizeof
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keras_dml.d3d12 import Region, api, com

_OPTIONS4 = 23  # D3D12_FEATURE_D3D12_OPTIONS4, whose third member tells of 16-bit types.


class Memory(NamedTuple):
    """Bytes from the engine's allocator. Once freed they can be reused at once, as the queue runs in order."""

    tensor: Tensor
    region: Region


class Ticket:
    """Where a submission stands in the queue."""

    number = 0


class Queue:
    """An adapter's command queue. Its callers hold the engine's lock, and run inside `native.raw_mode`."""

    def __init__(
        self, device: torch.device, queue: com.Object, allocate: Callable[[int], Memory], flush: Callable[[], object]
    ) -> None:
        """`allocate` takes bytes from the engine, and `flush` submits the eager work that the engine holds back."""
        self.device = device
        self.queue = queue
        self.allocate = allocate
        self._flush = flush
        self._last = Ticket()
        self._era = [0]  # It counts the submissions, and the openings of an engine's own lists.
        self._owned: dict[weakref.ref, int] = {}
        self._dead: list[weakref.ref] = []
        self._retiring: collections.deque[tuple[int, int]] = collections.deque()
        self.d3d = self.queue.create(api.CommandQueue.GetDevice, api.ID3D12Device)
        self.list_type = self.queue.structure(api.CommandQueue.GetDesc, api.QueueDesc).kind
        self.descriptor_size = self.d3d.call(api.Device.GetDescriptorHandleIncrementSize, 0, result=c_uint32)
        self._fence = self.d3d.create(api.Device.CreateFence, 0, 0, api.ID3D12Fence)
        self._completed = com.method(self._fence.address, api.Fence.GetCompletedValue, 0, c_uint64)
        self._execute = com.method(self.queue.address, api.CommandQueue.ExecuteCommandLists, 2, None, slow=True)
        self._signal = com.method(self.queue.address, api.CommandQueue.Signal, 2)

    def has_float16(self) -> bool:
        """Whether the adapter's shaders can compute in float16."""
        options = (c_uint32 * 3)()
        self.d3d.call(api.Device.CheckFeatureSupport, _OPTIONS4, options, sizeof(options))  # An old system fails it.
        return bool(options[2])

    def create(self, parent: com.Object, slot: int, *args: Any, slow: bool = False) -> com.Object:
        """A new object. It is released here, once it is garbage and the work submitted until then has run.

        So no Python runs in the garbage collector, where it would swallow a Ctrl-C, or in a forked process.
        """
        return self._own(parent.create(slot, *args, slow=slow))

    def hold(self, resource: int) -> com.Object:
        """A reference to a buffer, owned as by `create`. The engine may release one that only our lists still use."""
        (held := com.Object(resource)).call(com.ADD_REFERENCE)
        return self._own(held)

    def _own(self, made: com.Object) -> com.Object:
        self._owned[weakref.ref(made, self._dead.append)] = made.address
        return made

    def _newest(self) -> int:
        """The number of the last submission that may use an object which is dead by now."""
        return self._last.number

    def release_dead(self, wait: bool = False) -> None:
        if wait:
            self.wait(self._last)
        while self._dead:
            self._retiring.append((self._newest(), self._owned.pop(self._dead.pop())))
        completed = self._completed() if self._retiring else 0
        while self._retiring and self._retiring[0][0] <= completed:
            com.release(self._retiring.popleft()[1])

    def submit(self, lists: Sequence[com.Object], ticket: Ticket) -> None:
        """Submit each list on its own, after all of the engine's work so far."""
        self.release_dead()
        is_queued = False
        while not is_queued:
            self._flush()
            is_queued = self._queue_up(self._era[0], lists, ticket)

    def _in_era(self, era: int, *calls: Callable[[], object]) -> list[Any] | None:
        """Make native calls together, unless the queue has moved on: a signal's handler may use it at any time."""
        try:
            return com.together(functools.partial(self._era.index, era), *calls)
        except ValueError as error:
            if "not in list" not in str(error):
                raise  # It is a handler's own.
            return None

    def _next_era(self, era: int) -> Callable[[], object]:
        return functools.partial(self._era.__setitem__, 0, era + 1)

    def _queue_up(self, era: int, lists: Sequence[com.Object], ticket: Ticket, *before: Callable[[], object]) -> bool:
        number = self._last.number + 1
        bound = functools.partial
        calls = list(before)
        calls += [bound(self._execute, 1, byref(c_void_p(each.address))) for each in lists]
        calls.append(bound(self._signal, self._fence.address, number))
        calls += [bound(setattr, each, "number", number) for each in (ticket, self._last)]
        return self._in_era(era, *calls, self._next_era(era)) is not None

    def is_removed(self) -> bool:
        """Whether the adapter has been reset. Any thread may ask."""
        return self.d3d.call(api.Device.GetDeviceRemovedReason) < 0

    def has_run(self, ticket: Ticket) -> bool:
        return self._completed() >= ticket.number

    def is_last(self, ticket: Ticket) -> bool:
        return ticket.number == self._last.number

    def wait(self, ticket: Ticket) -> None:
        if not self.has_run(ticket):
            self._fence.check(api.Fence.SetEventOnCompletion, ticket.number, None, slow=True)
