"""Direct3D 12 and DirectML's public API as an `Engine`."""

import atexit
import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from keras_dml import software, torch_compat
from keras_dml.d3d12 import com, dxcore, hresults
from keras_dml.d3d12.queues import Queue
from keras_dml.dispatch import fallback, registry
from keras_dml.engines import targets, visibility
from keras_dml.engines.base import DEVICE_TYPE, LOCK, Engine, MemoryStats, NoAdapterError, Runner, Target
from keras_dml.engines.direct3d import backend, library, operators, storage, views
from keras_dml.engines.direct3d.device import OPENED, OpenAdapter
from keras_dml.primitives import movement
from keras_dml.primitives.base import BY_KERNEL
from keras_dml.runtime import native, recovery
from keras_dml.torch_compat import OpOverload


class Direct3D(Engine):
    """The engine for torch 2.10 and later."""

    name = "direct3d"
    follows_budget = True
    own_operators = views.KERNELS.keys()
    reading = staticmethod(contextlib.nullcontext)
    region = staticmethod(storage.region)

    def __init__(self) -> None:
        visible = visibility.indices()
        try:
            found = [*filter(dxcore.is_hardware, dxcore.every())]
        except OSError as error:
            raise NoAdapterError(
                f"The adapters cannot be listed: {error}. It takes {dxcore.WINDOWS}, or WSL 2."
            ) from error
        self._adapters = [each for index, each in enumerate(found) if not visible or index in visible]
        self.views = views.StorageViews()

    def attach(self) -> None:
        from keras_dml.device_module import devices

        backend.register(devices.MEMBERS)
        for op, kernel in views.KERNELS.items():
            registry.register(op, kernel, "PrivateUse1")
        registry.register_fallback(_on_cpu)
        atexit.register(_finish)

    def register(self, op: OpOverload, entry: Callable[..., Any]) -> None:
        registry.register(op, views.without_offsets(op, entry), "PrivateUse1")

    def install(self) -> None:
        from keras_dml.engines.direct3d import patches

        patches.install()

    def adapter_count(self) -> int:
        return len(self._adapters)

    def open(self, index: int) -> str:
        device = torch.device(DEVICE_TYPE, index)
        with LOCK:
            if device not in OPENED:
                try:
                    adapter = OpenAdapter(device, self._adapters[index])
                except OSError as error:
                    raise NoAdapterError(
                        f"Adapter {index} cannot be opened ({hresults.read(error)[1]}). Update its driver. "
                        "`python -m keras_dml doctor` examines it."
                    ) from error
                library.find(adapter.d3d)
                OPENED[device] = adapter
            return OPENED[device].name

    def has_float64(self, index: int) -> bool:
        return _opened(index).has_float64()

    def target(self, device: torch.device) -> Target:
        return adapter.target if (adapter := OPENED.get(device)) else targets.LARGE

    def identity(self) -> str:
        return f"{self.name} {_digest(self.directml_library())}"

    def is_dry_run(self) -> bool:
        return software.skips_kernels()

    def execute(self, op: OpOverload, args: tuple, kwargs: dict) -> Any:
        primitive = BY_KERNEL[op]
        if primitive is movement.restride:
            return storage.restride(*args)
        if primitive.is_on_host:
            return torch_compat.kernel_at(op, native.DML)(*args, **kwargs)
        with LOCK:
            try:
                if primitive is movement.empty:
                    return storage.empty_dense(*args, **kwargs)
                if primitive is movement.copy and (args[0].is_cpu or args[1].is_cpu):
                    return _transfer(*args)
                return operators.run(primitive, args, kwargs)
            except com.ComError as error:
                operators.recover()
                raise RuntimeError(str(error)) from None

    def is_lost(self, device: torch.device) -> bool:
        with LOCK:
            try:
                queue = OPENED[device].queue
                queue.release_dead(wait=True)
                queue.require_present()
            except com.ComError as error:
                return hresults.read(error)[0] is not hresults.Kind.MEMORY
        return False

    def memory_stats(self, index: int) -> MemoryStats:
        adapter = _opened(index)
        with LOCK:
            return {
                "allocated": adapter.allocator.allocated(),
                "reserved": adapter.allocator.reserved,
                "budget": adapter.budget(),
                "total": adapter.facts.total,
            }

    def memory_peaks(self, index: int, reset: bool = False) -> tuple[int, int]:
        allocator = _opened(index).allocator
        with LOCK:
            if reset:
                allocator.peak_allocated = allocator.allocated()
                allocator.peak_reserved = allocator.reserved
            return allocator.peak_allocated, allocator.peak_reserved

    def memory_limit(self, index: int) -> int | None:
        adapter = _opened(index)
        with LOCK:
            return adapter.limit(adapter.allocator.reserved)

    def trim(self, device: torch.device) -> None:
        with LOCK:
            OPENED[device].allocator.trim()

    def require_lists(self) -> None:
        """Do nothing: they always can."""

    def open_queue(self, device: torch.device, execute: Runner) -> Queue:
        return OPENED[device].queue

    def directml_library(self) -> Path:
        return library.find(next(iter(OPENED.values())).d3d)


def create() -> Engine:
    return Direct3D()


def _opened(index: int) -> OpenAdapter:
    return OPENED[torch.device(DEVICE_TYPE, index)]


@functools.cache
def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def _transfer(source: Tensor, target: Tensor) -> Tensor:
    """Copy a contiguous tensor to or from an adapter. For a read-back the result is a new tensor."""
    if source.is_cpu:
        OPENED[target.device].queue.upload(source.data_ptr(), storage.reaching(target, source.nbytes), source.nbytes)
        return target
    target = torch.empty(source.shape, dtype=source.dtype, device="cpu")
    OPENED[source.device].queue.download(storage.reaching(source, source.nbytes), target.data_ptr(), source.nbytes)
    return target


def _on_cpu(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run an operator of another library's, which has no kernel for the adapter."""
    return fallback.on_cpu(op, args, kwargs, registry.NO_KERNEL if op.namespace == "aten" else fallback.FOREIGN)


def _finish() -> None:
    """Wait for the queues at exit. A driver may not survive the end of a process that has work in flight."""
    with LOCK:
        for device, adapter in OPENED.items():
            if device not in recovery.lost and "queue" in vars(adapter):
                adapter.queue.release_dead(wait=True)
