"""Times dispatches with the GPU's own clock."""

import struct
from ctypes import byref, c_size_t, c_uint32, c_uint64

from keras_dml.d3d12 import api, com
from keras_dml.d3d12.queues import Queue

_HEAP_OF_TIMESTAMPS = 1
_TIMESTAMP = 2
_READBACK_HEAP = 3
_COPY_DEST = 0x400


class Timestamps:
    def __init__(self, queue: Queue, dispatches: int) -> None:
        self._queue = queue
        self._count = 2 * dispatches or 1
        desc = (c_uint32 * 3)(_HEAP_OF_TIMESTAMPS, self._count)
        self._queries = queue.create(queue.d3d, api.Device.CreateQueryHeap, desc, api.ID3D12QueryHeap)
        buffer = struct.pack("@IQQIHHIIIII0Q", 1, 0, 8 * self._count, 1, 1, 1, 0, 1, 0, 1, 0)  # D3D12_RESOURCE_DESC
        arguments = ((c_uint32 * 5)(_READBACK_HEAP), 0, buffer, _COPY_DEST, None, api.ID3D12Resource)
        self._results = queue.create(queue.d3d, api.Device.CreateCommittedResource, *arguments)

    def start(self, commands: com.Object, number: int) -> None:
        commands.call(api.List.EndQuery, self._queries, _TIMESTAMP, 2 * number)

    def stop(self, commands: com.Object, number: int) -> None:
        commands.call(api.List.EndQuery, self._queries, _TIMESTAMP, 2 * number + 1)

    def resolve(self, commands: com.Object) -> None:
        commands.call(api.List.ResolveQueryData, self._queries, _TIMESTAMP, 0, self._count, self._results, 0)

    def read(self) -> list[float]:
        self._queue.queue.check(api.CommandQueue.GetTimestampFrequency, byref(frequency := c_uint64()))
        self._results.check(api.Resource.Map, 0, None, byref(mapped := c_size_t()))
        ticks = (c_uint64 * self._count).from_address(mapped.value)[:]
        self._results.call(api.Resource.Unmap, 0, (c_size_t * 2)())
        return [(stop - start) / frequency.value for start, stop in zip(ticks[::2], ticks[1::2], strict=False)]
