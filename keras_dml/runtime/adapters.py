"""Lists the DirectML adapters and their capabilities. The only importer of torch_directml."""

from __future__ import annotations

import functools
import os
import platform
import re
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING

from keras_dml import software
from keras_dml.runtime import dxcore, hresults

if TYPE_CHECKING:
    import torch

DEVICE_TYPE = "privateuseone"
VARIABLE, TILED = "KERAS_DML_DEVICE", "KERAS_DML_TILED"
# Every call into torch-directml holds it: a cached DirectML operator holds its bindings, so two must not run at once.
LOCK = threading.RLock()
WINDOWS_BUILD = 19041  # The first with DXCore, through which torch-directml finds adapters.
WINDOWS = f"Windows 10 version 2004 (build {WINDOWS_BUILD}) or later"
BASIC_RENDER = "Windows's Basic Render Driver, which is no GPU: it computes on the processor, slowly"
COMPUTE_ONLY = "a compute-only device, such as an NPU"
_UNOPENED = "(cannot be opened)"
_faults: dict[int, str] = {}
#: The system's memory budget for each adapter when it was opened, from which its pool has its limit.
first_budgets: list[int | None] = []


class DeviceError(RuntimeError, ValueError):
    """The device asked for cannot be used. The message lists the adapters, or names the remedy."""


class NoAdapterError(DeviceError):
    """This machine offers no adapter at all, or the one asked for cannot be opened."""


@dataclass(frozen=True)
class Adapter:
    """A DirectML adapter. `use_device` takes it, its index, or part of its name."""

    index: int
    name: str
    float64: bool
    software: bool
    basic_render: bool = False
    compute_only: bool = False
    fault: str | None = None  # Why it cannot be opened.


def list_devices() -> list[Adapter]:
    """The adapters, in order of index. Empty where there is none."""
    return [
        Adapter(
            index,
            name,
            float64=not fault(index) and has_float64(index),
            software=software.is_loaded(),
            basic_render=is_basic_render(index),
            compute_only=is_compute_only(index),
            fault=fault(index),
        )
        for index, name in enumerate(names())
    ]


def device_count() -> int:
    """How many adapters there are."""
    return len(names())


def is_available() -> bool:
    """Whether there is an adapter. The software adapter counts once it has been asked for."""
    return device_count() > 0


def names() -> tuple[str, ...]:
    """The adapters' names, in order of index."""
    try:
        return _names()
    except NoAdapterError:
        return ()


def require() -> tuple[str, ...]:
    """Like `names`, but having none is an error that says why."""
    if found := _names():
        return found
    if visible := os.environ.get("DML_VISIBLE_DEVICES"):
        cause = f"DML_VISIBLE_DEVICES={visible.rstrip(',')} leaves none visible: correct or unset it"
    else:
        cause = "It needs a DirectX 12 GPU: install the GPU maker's current Windows driver"
    raise NoAdapterError(f"DirectML found no adapter. {cause}, or choose 'cpu'.")


@functools.cache
def _names() -> tuple[str, ...]:
    """An adapter that cannot be opened keeps its index. If none can, the next call tries again."""
    directml = native()
    found, faults = [], {}
    for index in range(directml.device_count()):
        try:  # Asking for an adapter's name opens it, and makes its first tensors.
            found.append(directml.device_name(index).split("\0")[0].strip())
        except (MemoryError, RuntimeError, UnicodeDecodeError) as error:
            found.append(_UNOPENED)
            faults[index] = f"Adapter {index} cannot be opened{_cause_and_remedy(error)}"
    if faults and len(faults) == len(found):
        raise NoAdapterError(" ".join(faults.values()))
    _faults.update(faults)
    first_budgets[:] = [dxcore.facts(name).budget for name in found]
    return tuple(found)


def _cause_and_remedy(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return (
            ", as it has too little free memory: torch-directml needs more than 225 MiB. Close other programs that use "
            "the GPU, and start again."
        )
    untiled = f", or set {TILED}=0, since some drivers fail with tiled resources" if allows_tiled_resources() else ""
    return f" ({hresults.read(error)[1]}). Update its driver{untiled}. `python -m keras_dml doctor` examines it."


def fault(index: int) -> str | None:
    """Why an adapter cannot be opened, and the remedy. None if it can."""
    require()
    return _faults.get(index)


def describe(names: Sequence[str]) -> str:
    """A list of adapters, for an error message."""
    return "The adapters are:" + "".join(f"\n  {index}: {name}" for index, name in enumerate(names))


def device(index: int) -> torch.device:
    """The torch device of an adapter. torch-directml segfaults on an index that does not exist."""
    if not 0 <= index < len(require()):
        raise DeviceError(f"There is no adapter {index}. {describe(names())}")
    if index in _faults:
        raise NoAdapterError(_faults[index])
    return native().device(index)


@functools.cache
def has_float64(index: int) -> bool:
    """Whether an adapter's shaders can compute in float64."""
    device(index)  # The query segfaults on an adapter that has not been opened.
    return bool(native().has_float64_support(index))


def is_basic_render(index: int) -> bool:
    """By its ids, since it can claim to be hardware, and its name may be translated."""
    return dxcore.facts(names()[index]).hardware_id == "1414:008C"


def is_compute_only(index: int) -> bool:
    """Whether it has no graphics, like an NPU, which DirectML lists but which runs few of its operators."""
    return bool(dxcore.facts(names()[index]).compute_only)


def best() -> int:
    """The index of the fastest GPU, or for one of torchrun's workers the next fastest in turn."""
    if not (found := gpus()):
        remedy = "Install the GPU maker's current driver, or choose 'cpu', or try that device by its index."
        words = [*_faults.values(), f"There is no GPU to choose, only {COMPUTE_ONLY}.", remedy, describe(names())]
        raise DeviceError(" ".join(words))
    return found[int(rank) % len(found) if (rank := unquote(os.environ.get("LOCAL_RANK", ""))).isdecimal() else 0]


def gpus() -> list[int]:
    """The indices of the adapters that are worth using. torch-directml has the system sort them by performance."""
    indices = [index for index in range(len(require())) if not (fault(index) or is_compute_only(index))]
    return [index for index in indices if not is_basic_render(index)] or indices[:1]


def load_software() -> None:
    """Make the software adapter the one that DirectML finds."""
    try:
        software.load()
    except RuntimeError as error:
        raise DeviceError(str(error)) from error


def variable() -> str:
    """The value of KERAS_DML_DEVICE, or "" if it is unset."""
    return unquote(os.environ.get(VARIABLE, ""))


def allows_tiled_resources() -> bool:
    """What KERAS_DML_TILED says. Without them, torch-directml uses its other allocator."""
    text = unquote(os.environ.get(TILED, ""))
    if text.lower() not in ("", "1", "on", "true", "yes", "0", "off", "false", "no"):
        raise DeviceError(f"{TILED} is {text!r}. Set it to 0 to do without tiled resources, or to 1, or unset it.")
    return text.lower() not in ("0", "off", "false", "no")


def unquote(text: str) -> str:
    """cmd's `set` keeps quotes and trailing spaces in a value."""
    return text.strip("\"' \t\r\n\0")


@functools.cache
def native() -> ModuleType:
    """The loaded torch_directml module."""
    if sys.platform != "win32" and not (software.is_loaded() or software.system_provides_directx()):
        if variable().lower() != "software":
            raise NoAdapterError(_missing_directx())
        load_software()
    _normalize_visible_devices()
    try:
        import torch_directml
    except (ImportError, OSError) as error:
        if "libd3d12.so" in str(error) or "libdxcore.so" in str(error):
            raise NoAdapterError(_missing_directx()) from error
        raise NoAdapterError(
            f"torch-directml cannot be loaded: {error}. It needs {WINDOWS}, or WSL 2, and torch 2.4.1. "
            "Reinstall both with `pip install --force-reinstall torch-directml==0.2.5.dev240914`."
        ) from error
    if not allows_tiled_resources():
        torch_directml.disable_tiled_resources(True)
    return torch_directml


def _missing_directx() -> str:
    if "microsoft" in platform.release().lower():
        return (
            "DirectML found no adapter, because WSL's libd3d12.so and libdxcore.so cannot be loaded. In Windows, "
            "update the GPU's driver and run `wsl --update` (WSL 2 is needed); then check that /usr/lib/wsl/lib "
            "is on LD_LIBRARY_PATH. Without a GPU, choose 'software' or 'cpu'."
        )
    return (
        "DirectML found no adapter: it reaches GPUs only on Windows and in WSL 2, which provides libd3d12.so. "
        "Choose 'software' to try DirectML without a GPU, or 'cpu'."
    )


def _normalize_visible_devices() -> None:
    """torch-directml drops an entry that no comma follows, and shows every adapter if it cannot read the list."""
    text = os.environ.get("DML_VISIBLE_DEVICES")
    if text is None:
        return
    entries = [entry for entry in map(unquote, text.split(",")) if entry]
    if not all(re.fullmatch(r"-1|[0-9]{1,9}", entry) for entry in entries):
        raise DeviceError(f"DML_VISIBLE_DEVICES={text} is not a list of indices. Write 1 or 0,2, or -1 for none.")
    os.environ["DML_VISIBLE_DEVICES"] = "".join(f"{entry}," for entry in entries)
