"""torch-directml as an `Engine`."""

import contextlib
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from keras_dml import environment, software, torch_compat
from keras_dml.d3d12 import dxcore, hresults
from keras_dml.d3d12.queues import Memory, Queue
from keras_dml.engines import directml_files, targets, visibility
from keras_dml.engines.base import LOCK, DeviceError, Engine, MemoryStats, NoAdapterError, Runner, Target
from keras_dml.engines.torch_directml import private_layout, slots
from keras_dml.torch_compat import OpOverload

TILED = "KERAS_DML_TILED"
_KEY = torch_compat.DispatchKey.PrivateUse1
_ALLOCATE = torch.ops.aten.empty_strided.default
_COPY = torch.ops.aten._copy_from.default
_TILE = 1 << 20
_KEPT = 512  # Without tiled resources it keeps so many freed buffers, each for reuse at its own size only.


class TorchDirectML(Engine):
    """Microsoft's frozen binary for torch 2.4.1. Most of its queries segfault on an adapter that is not open."""

    name = "torch-directml"
    own_operators = slots.OWN_OPERATORS
    follows_budget = False
    register = staticmethod(slots.register)
    reading = staticmethod(slots.reading)
    require_lists = staticmethod(private_layout.require_known_build)
    region = staticmethod(private_layout.region)

    def __init__(self) -> None:
        _normalize_visible_devices()
        self._is_tiled = environment.flag(TILED, DeviceError) is not False
        self._first_budgets: dict[int, int | None] = {}  # It reads each once, and its pool keeps to that.
        self._names: dict[int, str] = {}
        self._targets: dict[int, Target] = {}
        self._module = _load()
        if not self._is_tiled:
            self._module.disable_tiled_resources(True)

    def attach(self) -> None:
        from keras_dml.engines.torch_directml import placeholders
        from keras_dml.engines.torch_directml.views import WrappedViews

        self.region = placeholders.region
        self.views = WrappedViews()

    def install(self) -> None:
        from keras_dml.engines.torch_directml import patches  # Listing the adapters need not import the compiler.

        patches.install()

    def adapter_count(self) -> int:
        return self._module.device_count()

    def open(self, index: int) -> str:
        try:  # Asking for an adapter's name opens it, and makes its first tensors.
            name = self._names[index] = self._module.device_name(index).split("\0")[0].strip()
            self._module.device(index)
        except MemoryError as error:
            raise NoAdapterError(
                f"Adapter {index} cannot be opened, as it has too little free memory: torch-directml needs more than "
                "225 MiB. Close other programs that use the GPU, and start again."
            ) from error
        except hresults.ERRORS as error:
            untiled = f", or set {TILED}=0, since some drivers fail with tiled resources" * self._is_tiled
            raise NoAdapterError(
                f"Adapter {index} cannot be opened ({hresults.read(error)[1]}). Update its driver{untiled}. "
                "`python -m keras_dml doctor` examines it."
            ) from error
        facts = dxcore.facts(name)
        self._first_budgets[index] = facts.budget
        self._targets[index] = targets.of(facts)
        return name

    def has_float64(self, index: int) -> bool:
        return bool(self._module.has_float64_support(index))

    def target(self, device: torch.device) -> Target:
        return self._targets.get(device.index, targets.LARGE)

    def identity(self) -> str:
        return private_layout.build()

    def is_dry_run(self) -> bool:
        return software.skips_kernels()

    def execute(self, op: OpOverload, args: tuple, kwargs: dict) -> Any:
        with LOCK, torch_compat.no_torch_function():  # A mode, such as a default device, would call it anew.
            return torch_compat.kernel_caller(op)(_KEY, *args, **kwargs)

    def is_lost(self, device: torch.device) -> bool:
        """Whether two numbers fail to come back, for another reason than that the adapter is full."""
        try:
            with LOCK, torch_compat.no_dispatch_modes():
                sent = torch.tensor([1.0, 2.0], dtype=torch.float32, device="cpu")
                probe = self.execute(_ALLOCATE, ((2,), (1,)), {"dtype": sent.dtype, "device": device})
                self.execute(_COPY, (sent, probe), {})
                return not torch.equal(sent, self.execute(_COPY, (probe, torch.zeros_like(sent)), {}))
        except hresults.ERRORS as error:
            return hresults.read(error)[0] is not hresults.Kind.MEMORY

    def memory_stats(self, index: int) -> MemoryStats:
        """Read the figures from the pool of tiles. Without tiled resources, its allocator keeps no account."""
        tiles = self._tiles(index)
        system = dxcore.facts(self._names[index])
        return {
            "allocated": round(sum(tiles) * _TILE) if tiles else None,
            "reserved": len(tiles) * _TILE or None,
            "budget": self._first_budgets[index] if tiles else system.budget,
            "total": system.total,
        }

    def _tiles(self, index: int) -> list[float]:
        """How full each tile of the pool is. The query takes megabytes, and may hang if they are not whole bytes."""
        with LOCK:
            return self._module.gpu_memory(index, _TILE / 1e6)

    def memory_peaks(self, index: int, reset: bool = False) -> tuple[int | None, int | None]:
        """It keeps no peaks, but its pool never shrinks."""
        return None, self.memory_stats(index)["reserved"]

    def memory_limit(self, index: int) -> int | None:
        if not (self._tiles(index) and (budget := self._first_budgets[index])):
            return None
        return budget - (225 << 20 if budget < 2 << 30 else max(300 << 20, budget // 20))

    def trim(self, device: torch.device) -> None:
        """Push the freed buffers out by freeing many tiny ones. The pool of tiles never shrinks."""
        if not self._tiles(device.index or 0):
            options = {"dtype": torch.uint8, "device": device}
            with LOCK, torch_compat.no_dispatch_modes(), contextlib.suppress(*hresults.ERRORS):
                [self.execute(_ALLOCATE, ((1,), (1,)), options) for _ in range(_KEPT)]

    def open_queue(self, device: torch.device, execute: Runner) -> Queue:
        """Wrap its queue. It holds commands back until an upload, so a tiny one precedes each of our submissions."""

        def allocate(size: int) -> Memory:
            tensor = execute(_ALLOCATE, ((-(-size // 4),), (1,)), {"dtype": torch.float32, "device": device})
            return Memory(tensor, self.region(tensor).part(0, size))

        source = torch.zeros(2, dtype=torch.float32, device="cpu")
        target = allocate(8).tensor
        return Queue(device, private_layout.queue(target), allocate, lambda: execute(_COPY, (source, target), {}))

    def directml_library(self) -> Path:
        return Path(self._module.__path__[0], directml_files.NAME)


def create() -> Engine:
    return TorchDirectML()


def _load() -> ModuleType:
    try:
        import torch_directml
    except (ImportError, OSError) as error:
        if "libd3d12.so" in str(error) or "libdxcore.so" in str(error):
            raise NoAdapterError(dxcore.missing()) from error
        raise NoAdapterError(
            f"torch-directml cannot be loaded: {error}. It needs {dxcore.WINDOWS}, or WSL 2, and torch 2.4.1. "
            "Reinstall both with `pip install --force-reinstall torch-directml==0.2.5.dev240914`."
        ) from error
    return torch_directml


def _normalize_visible_devices() -> None:
    """Rewrite DML_VISIBLE_DEVICES with a comma after each entry. torch-directml misreads any other form."""
    if (indices := visibility.indices()) is not None:
        os.environ[visibility.VARIABLE] = "".join(f"{index}," for index in indices)
