"""An open adapter: its Direct3D device, with a queue and an allocator that are made when they are first used."""

import ctypes
import functools
import math
import sys
from ctypes import byref, c_size_t, c_uint32, c_void_p

import torch

from keras_dml import engines
from keras_dml.d3d12 import api, com, dxcore, resources
from keras_dml.d3d12.queues import Memory
from keras_dml.engines import targets
from keras_dml.engines.direct3d.allocator import Allocator
from keras_dml.engines.direct3d.batches import EagerQueue
from keras_dml.runtime import native

_LEVEL_11 = 0xB000
_LEVEL_CORE = 0x1000  # For an adapter with no graphics.
_OPTIONS = 0  # D3D12_FEATURE_D3D12_OPTIONS, whose first member tells of float64.
_MOST_SPARED = 128 << 20
OPENED: dict[torch.device, "OpenAdapter"] = {}


class OpenAdapter:
    """One adapter's Direct3D objects. Its callers hold the engine's lock."""

    def __init__(self, device: torch.device, adapter: com.Object) -> None:
        self.device = device
        self._adapter = adapter
        self._bytes = {"dtype": torch.uint8, "device": device}
        self.name, self.facts = dxcore.describe(adapter)
        self.target = targets.of(self.facts)
        dxcore.budget(adapter, is_needed=True)
        library = ctypes.CDLL("d3d12.dll" if sys.platform == "win32" else "libd3d12.so")
        made = c_size_t()
        level = _LEVEL_CORE if self.facts.compute_only else _LEVEL_11
        result = library.D3D12CreateDevice(c_void_p(adapter.address), level, api.ID3D12Device, byref(made))
        com.check(result, "D3D12CreateDevice")
        self.d3d = com.Object(made.value)
        self.allocator = Allocator(self._create, self._room, lambda: self.queue.release_dead(wait=True))

    @functools.cached_property
    def queue(self) -> EagerQueue:
        return EagerQueue(self.device, self.d3d, self._allocate)

    def has_float64(self) -> bool:
        options = (c_uint32 * 15)()
        self.d3d.check(api.Device.CheckFeatureSupport, _OPTIONS, options, ctypes.sizeof(options))
        return bool(options[0])

    def budget(self) -> int | None:
        return dxcore.budget(self._adapter)[0] or self.facts.total

    def limit(self, reserved: int) -> int | None:
        """What the allocator may reserve now: the budget, less the process's other uses and some room for the driver.

        Beyond its budget a process gets no error from Windows, which moves memory to and fro instead.
        """
        budget, usage = dxcore.budget(self._adapter)
        if not (budget := budget or self.facts.total or 0):
            return None
        return max(budget - max(usage - reserved, 0) - min(budget // 32, _MOST_SPARED), 0)

    def _room(self, reserved: int) -> float:
        limit = self.limit(reserved)
        return math.inf if limit is None else limit - reserved

    def _create(self, size: int) -> com.Object:
        return resources.buffer(self.queue, size, resources.ON_DEVICE)

    def _allocate(self, size: int) -> Memory:
        """Bytes for a list or an operator, with the retries and the error that a tensor would get."""
        tensor = native.execute(native.aten.empty_strided.default, ((size,), (1,)), self._bytes)
        return Memory(tensor, engines.current().region(tensor).part(0, size))
