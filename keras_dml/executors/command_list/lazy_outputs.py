"""Outputs that are seldom read, such as the gradients after an update, stay in the arena until something needs them."""

import functools
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from keras_dml import engines
from keras_dml.d3d12 import Region
from keras_dml.d3d12.commands import Commands, Dispatch
from keras_dml.d3d12.queues import Queue
from keras_dml.engines.base import LOCK
from keras_dml.executors.command_list.arena import Part
from keras_dml.operands import Buffer, Operand
from keras_dml.primitives import directml
from keras_dml.runtime import native, queues, recovery, usage
from keras_dml.tensors import buffers, constants, memory

_PIECE = 2 << 20  # The bytes that go to the host at a time.


class LazyOutputs:
    """One run's outputs in the arena. They are copied out together, when one is read or their place is needed."""

    def __init__(self, queue: Queue, regions: Mapping[Buffer, Region], parts: set[Part]) -> None:
        self._queue = queue
        self._regions = regions
        self.parts = parts
        self._saved: dict[Buffer, Tensor] = {}
        self._is_saving = False
        self._deferred = engines.current().views.deferred

    def tensor(self, x: Operand) -> Tensor:
        fetch = functools.partial(self._fetch, x.buffer)
        return self._deferred(fetch, x.shape, x.strides, x.buffer.dtype, x.buffer.device)

    def _fetch(self, buffer: Buffer) -> Tensor:
        recovery.refuse_if_lost([buffer.device], "reading a gradient")
        with LOCK, native.raw_mode():
            self.save()
            if self._saved[buffer].is_cpu:
                self._saved[buffer] = constants.send(self._saved[buffer], buffer.device)
            return buffers.restride(self._saved[buffer], (buffer.size,), (1,))  # It dies with the view.

    def save(self) -> None:
        """Copy them out: to the host, if the adapter has no room for them beside the arena."""
        if not self.parts or self._is_saving:  # Running out of memory here releases the arena, which calls this.
            return
        try:
            self._is_saving = True
            self._saved = self._on_device() or {x: self._on_host(x) for x in self._regions}
            self.parts = set()
        finally:
            self._is_saving = False

    def _on_device(self) -> dict[Buffer, Tensor] | None:
        free = usage.free(self._queue.device.index or 0)
        if free is not None and free < sum(x.bytes for x in self._regions):
            return None
        try:
            return dict(zip(self._regions, self._copied(self._regions.items()), strict=True))
        except torch.OutOfMemoryError:
            return None

    def _on_host(self, x: Buffer) -> Tensor:
        pieces: list[Tensor] = []
        for start in range(0, x.bytes, _PIECE):
            size = min(x.bytes - start, _PIECE)
            piece = x.temporary(size // x.dtype.itemsize), self._regions[x].part(start, directml.padded(size))
            pieces += map(memory.fetch, self._copied([piece]))
        return torch.cat(pieces)

    def _copied(self, sources: Collection[tuple[Buffer, Region]]) -> list[Tensor]:
        tensors = [buffers.empty((x.size,), x.dtype, x.device) for x, _ in sources]
        copiers = [directml.copier(x.bytes) for x, _ in sources]
        kernels = queues.compiler_of(self._queue).compile(copiers)
        copies = [
            Dispatch(kernels[copier], [region], [engines.current().region(tensor).part(0, region.size)])
            for (_, region), copier, tensor in zip(sources, copiers, tensors, strict=True)
        ]
        Commands(self._queue, [[copies]]).run()
        return tensors
