"""The calls about memory, answered from `memory_stats`. Scripts do arithmetic on them, so unknown is NaN."""

import math
from typing import Any, Literal

from keras_dml import reporting
from keras_dml.device_module import naming
from keras_dml.patching import nothing
from keras_dml.runtime import usage


def figure(name: Literal["allocated", "reserved", "budget", "total"], device: Any) -> float:
    size = usage.measure(naming.checked(device).index)[name]
    if size is None:
        reporting.warn_once(f"This device does not report its {name} memory, so torch.cuda gives NaN for it.")
    return math.nan if size is None else size


def memory_allocated(device: Any = None) -> float:
    return figure("allocated", device)


def memory_reserved(device: Any = None) -> float:
    """The bytes taken from the driver. The pool never shrinks, so this is its peak too."""
    return figure("reserved", device)


def max_memory_allocated(device: Any = None) -> float:
    reporting.warn_once(
        "DirectML keeps no peak of allocated memory, so torch.cuda.max_memory_allocated gives the peak of reserved "
        "memory, which is at least as large and cannot be reset."
    )
    return memory_reserved(device)


def mem_get_info(device: Any = None) -> tuple[float, float]:
    """What can still be allocated, and the total."""
    limit = usage.limit(naming.checked(device).index) or figure("budget", device)
    return max(limit - memory_allocated(device), 0), figure("total", device)


def memory_stats(device: Any = None) -> dict[str, float]:
    allocated = memory_allocated(device)
    reserved = memory_reserved(device)
    return {
        **{"allocated_bytes.all.current": allocated, "active_bytes.all.current": allocated},
        **{"reserved_bytes.all.current": reserved, "reserved_bytes.all.peak": reserved},
        **{"allocated_bytes.all.peak": math.nan, "active_bytes.all.peak": math.nan},
    }


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    found = naming.checked(device)
    return f"{found}: {(found.index is not None and usage.summary(found.index)) or 'no figures'}"


def set_per_process_memory_fraction(fraction: float, device: Any = None) -> None:
    reporting.warn_once("DirectML cannot limit a process's memory, so set_per_process_memory_fraction does nothing.")


_RESETS = ("peak_memory_stats", "accumulated_memory_stats", "max_memory_allocated", "max_memory_cached")
MEMBERS: dict[str, Any] = {
    **{x.__name__: x for x in (memory_allocated, max_memory_allocated, mem_get_info, memory_stats, memory_summary)},
    **dict.fromkeys(("memory_reserved", "max_memory_reserved", "memory_cached", "max_memory_cached"), memory_reserved),
    **dict.fromkeys(["empty_cache", "ipc_collect", *(f"reset_{name}" for name in _RESETS)], nothing),
    "set_per_process_memory_fraction": set_per_process_memory_fraction,
}
