"""The adapter's counters and reports, and its switches for tests and benchmarks. All its adapters share them."""

import ctypes
import dataclasses

from .loader import DXCORE, loaded_library

_REPORT_SIZE = 256  # as in native/d3d12/status.c


@dataclasses.dataclass(frozen=True)
class Counters:
    """What this process has asked of the device so far."""

    dispatches: int
    uploads: int
    readbacks: int
    uploaded_bytes: int
    read_bytes: int
    waits: int
    pipelines: int
    allocated_bytes: int
    peak_bytes: int

    def __sub__(self, earlier: "Counters") -> "Counters":
        """The change in each counter since `earlier`."""
        return Counters(*(getattr(self, name) - getattr(earlier, name) for name in _NAMES))


_NAMES = [field.name for field in dataclasses.fields(Counters)]


class _NativeCounters(ctypes.Structure):
    _fields_ = [(name, ctypes.c_uint64) for name in _NAMES]


def counters() -> Counters | None:
    """The counters after all submitted work; None where the loaded Direct3D keeps none, as on real hardware."""
    library = _instrumented_library()
    if library is None:
        return None
    library.softdml_finish()
    native = _NativeCounters.in_dll(library, "softdml_counters")
    return Counters(*(getattr(native, name) for name in _NAMES))


def take_reports() -> list[str]:
    """The faults that the strict adapter has found since the last call, up to 20. Other adapters find none."""
    library = _instrumented_library()
    text = ctypes.create_string_buffer(_REPORT_SIZE)
    reports = []
    while library is not None and library.softdml_take_report(text):
        reports.append(text.value.decode())
    return reports


def reset_peak() -> None:
    """Lowers `peak_bytes` to what is allocated now."""
    native = _NativeCounters.in_dll(_require("Resetting the peak"), "softdml_counters")
    native.peak_bytes = native.allocated_bytes


def skip_kernels(skip: bool) -> None:
    """Stops or resumes running kernels. Without them only the host's time is left, and results are meaningless."""
    ctypes.c_int.in_dll(_require("Skipping kernels"), "softdml_skip_kernels").value = bool(skip)


def skips_kernels() -> bool:
    library = _instrumented_library()
    return library is not None and bool(ctypes.c_int.in_dll(library, "softdml_skip_kernels").value)


def set_budget(size: int | None) -> None:
    """Changes the memory budget that DXCore reports, as other programs do on Windows. None gives all the memory back.

    As on Windows, an allocation over the budget still succeeds.
    """
    if size is not None and not 0 < size < 2**64:
        raise ValueError(f"A budget is a positive number of bytes, or None, not {size}.")
    _require("Setting the budget")
    ctypes.c_uint64.in_dll(ctypes.CDLL(DXCORE), "softdml_budget").value = size or 0


def remove_device() -> None:
    """Makes every later call see a removed device, as after a driver reset. This cannot be undone."""
    ctypes.c_int.in_dll(_require("Removing the device"), "softdml_device_removed").value = 1


def _instrumented_library() -> ctypes.CDLL | None:
    library = loaded_library()
    return library if hasattr(library, "softdml_counters") else None


def _require(action: str) -> ctypes.CDLL:
    library = _instrumented_library()
    if library is None:
        raise RuntimeError(f"{action} needs the software adapter, which is not loaded.")
    return library
