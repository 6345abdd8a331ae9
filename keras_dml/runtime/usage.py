"""How much of an adapter's memory is in use. Every figure is read from the allocator or the system."""

import importlib
from typing import TYPE_CHECKING

from keras_dml import engines
from keras_dml.engines.base import MemoryStats
from keras_dml.runtime import adapters

if TYPE_CHECKING:
    import torch


def measure(index: int | None) -> MemoryStats:
    """An adapter's figures. None is the CPU, which has none."""
    if index is None:
        return {"allocated": None, "reserved": None, "budget": None, "total": None}
    return engines.current().memory_stats(adapters.device(index).index)


def limit(index: int | None) -> int | None:
    """The bytes at which an adapter's allocator stops growing, if it has such a limit."""
    return None if index is None else engines.current().memory_limit(adapters.device(index).index)


def free(index: int) -> int | None:
    """The bytes that an adapter's allocator can still hand out, if it has a limit and keeps an account."""
    most = limit(index)
    allocated = measure(index)["allocated"]
    return None if most is None or allocated is None else most - allocated


def synchronize(device: "torch.device") -> None:
    """Wait for an adapter's work. Its one queue runs in order, so a read-back does that, and raises as any would."""
    torch = importlib.import_module("torch")
    torch.empty(1, dtype=torch.float32, device=device).cpu()


def in_units(size: int) -> str:
    """A number of bytes, for a message."""
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> shift:
            return f"{size / (1 << shift):.2f} {unit}"
    return f"{size} bytes"


def summary(index: int) -> str:
    """The known figures of an adapter, as "1.00 GiB allocated, ..."."""
    figures = measure(index).items()
    return ", ".join(f"{in_units(size)} {name}" for name, size in figures if isinstance(size, int))
