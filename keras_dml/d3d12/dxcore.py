"""Asks DXCore, the system's list of adapters, what one is, and its memory."""

import contextlib
import ctypes
import functools
import platform
import sys
from ctypes import byref, c_size_t, c_uint32, c_uint64
from typing import Any, NamedTuple

from keras_dml.d3d12 import com

WINDOWS_BUILD = 19041  # The first with DXCore.
WINDOWS = f"Windows 10 version 2004 (build {WINDOWS_BUILD}) or later"
_FACTORY = com.guid("78ee5945-c36e-4b13-a669-005dd11c0f06")
_LIST = com.guid("526c7776-40e9-459b-b711-f32ad76dfc28")
_ADAPTER = com.guid("f0db4c7f-fe5a-42a2-bd62-f2a6cf6fc83e")
_CAN_COMPUTE = com.guid("248e2800-a793-4724-abaa-23a6de1be090")
_CAN_DRAW = com.guid("0c9ece4d-2f6e-4f01-8c96-e89e331b47b1")
# Places in the interfaces' tables of methods.
_CREATE_LIST = 3
_GET_ADAPTER = 3
_COUNT = 4
_SORT = 7
_HAS_ATTRIBUTE = 4
_GET_PROPERTY = 6
_QUERY_STATE = 9
# DXCoreAdapterProperty
_DRIVER_VERSION = 1
_DESCRIPTION = 2
_HARDWARE_ID = 3
_DEDICATED_MEMORY = 7
_SHARED_MEMORY = 9
_IS_HARDWARE = 11
_IS_INTEGRATED = 12
_MEMORY_BUDGET = 1  # DXCoreAdapterState
_HIGH_PERFORMANCE = 2  # DXCoreAdapterPreference


class Facts(NamedTuple):
    """What the system says of an adapter. None is what it does not say."""

    hardware_id: str | None = None  # The vendor's and the device's, as "1002:67DF".
    driver: str | None = None  # Its version.
    total: int | None = None  # In bytes. For an integrated adapter, its share of the system's memory counts.
    budget: int | None = None  # The bytes that this process may use now, given the other programs.
    compute_only: bool | None = None  # It has no graphics, like an NPU.
    is_integrated: bool | None = None


def facts(name: str) -> Facts:
    """The facts of the adapter with this name. One on which several of that name differ is unknown."""
    found = [each for description, each in listed() if description == name]
    return Facts(*(values[0] if len(set(values)) == 1 else None for values in zip(*found, strict=True)))


def listed() -> list[tuple[str, Facts]]:
    """Every adapter, with its name. Empty if there is no DXCore."""
    try:
        return _adapters()
    except OSError:
        return []


def missing() -> str:
    """The message for a Linux that has no Direct3D."""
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


def _adapters() -> list[tuple[str, Facts]]:
    with contextlib.ExitStack() as owned:
        adapters = every()
        for each in adapters:
            owned.callback(com.release, each.address)
        return [*map(describe, adapters)]


def every() -> list[com.Object]:
    """The adapters that can compute, the fastest first. The caller releases them."""
    library = ctypes.CDLL("dxcore.dll" if sys.platform == "win32" else "libdxcore.so")
    com.check(library.DXCoreCreateAdapterFactory(_FACTORY, byref(factory := c_size_t())), "DXCore")
    with contextlib.ExitStack() as owned:
        owned.callback(com.release, factory.value)
        found = com.Object(factory.value).create(_CREATE_LIST, 1, _CAN_COMPUTE, _LIST)
        owned.callback(com.release, found.address)
        found.call(_SORT, 1, byref(c_uint32(_HIGH_PERFORMANCE)))
        return [found.create(_GET_ADAPTER, index, _ADAPTER) for index in range(found.call(_COUNT))]


def _read(adapter: com.Object, what: int, value: Any) -> Any:
    """Fill `value` with a property. One that the adapter does not answer is read as 0."""
    adapter.call(_GET_PROPERTY, what, ctypes.sizeof(value), byref(value))
    return value


def is_hardware(adapter: com.Object) -> bool:
    return _read(adapter, _IS_HARDWARE, ctypes.c_bool()).value


def budget(adapter: com.Object, is_needed: bool = False) -> tuple[int, int]:
    """The bytes that this process may use now, and those that it does use. If it fails, they are 0 or it raises."""
    local_segment = (c_uint32 * 2)()
    state = (c_uint64 * 4)()
    ask = adapter.check if is_needed else adapter.call
    ask(_QUERY_STATE, _MEMORY_BUDGET, ctypes.sizeof(local_segment), local_segment, ctypes.sizeof(state), state)
    return state[0], state[1]


def describe(adapter: com.Object) -> tuple[str, Facts]:
    """An adapter's name and facts."""
    read = functools.partial(_read, adapter)
    name = read(_DESCRIPTION, ctypes.create_string_buffer(1024)).value.decode(errors="replace").strip()
    vendor, device, *_ = read(_HARDWARE_ID, (c_uint32 * 4)())
    version = read(_DRIVER_VERSION, (ctypes.c_uint16 * 4)())[::-1]
    is_integrated = read(_IS_INTEGRATED, ctypes.c_bool()).value
    shared = read(_SHARED_MEMORY, c_uint64()).value if is_integrated else 0
    return name, Facts(
        f"{vendor:04X}:{device:04X}" if vendor else None,
        ".".join(map(str, version)) if any(version) else None,
        read(_DEDICATED_MEMORY, c_uint64()).value + shared or None,
        budget(adapter)[0] or None,
        not adapter.call(_HAS_ATTRIBUTE, _CAN_DRAW, result=ctypes.c_bool),
        is_integrated,
    )
