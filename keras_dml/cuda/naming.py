"""`torch.device` takes CUDA's names, and tells a program that an adapter's type is "cuda"."""

import ctypes
import gc
from collections.abc import Callable
from typing import Any

import torch

from keras_dml.cuda.stand_ins import NAMES_CUDA, asked_by_program, stand_in
from keras_dml.device_module.naming import Device, placed, renamed
from keras_dml.engines.base import DEVICE_TYPE
from keras_dml.patching import derive, patch, replace


def _make_device(*args: Any, **kwargs: Any) -> torch.device:
    """`torch.device`, which takes one description, or a type and an index."""
    args = tuple("cuda" + x[3:] if isinstance(x, str) and x.partition(":")[0] == "dml" else x for x in args)
    if len(args) == 1 and not kwargs:
        return Device(renamed(args[0]))
    if "device" in kwargs:
        return Device(*args, **{**kwargs, "device": renamed(kwargs["device"])})
    if kwargs.get("type") == "dml":
        kwargs["type"] = "cuda"
    return renamed(Device(*args, **kwargs))


@patch(torch.utils._device.DeviceContext, "__init__", why=NAMES_CUDA)
def _enter_default(original: Callable[..., None], context: Any, device: Any) -> None:
    original(context, placed(device))


class _Either(str):
    """A device type that equals "cuda" and DirectML's own name, for programs that were written for either."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other in ("cuda", DEVICE_TYPE)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple:
        return str, ("cuda",)


class _Members:
    """A writable view of the members of `torch.device`, which is written in C and so refuses new ones."""

    __name__ = "torch.device"

    def __init__(self) -> None:
        object.__setattr__(self, "__dict__", gc.get_referents(vars(Device))[0])

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(Device))


def _disguised(original: Any) -> property:
    real = original.__get__
    cuda = _Either("cuda")

    def kind(device: torch.device) -> str:
        return cuda if (found := real(device)) == DEVICE_TYPE and asked_by_program() else found

    return property(kind)


derive(_Members(), "type", _disguised, why='Libraries ask whether it is "cuda" before they use a GPU.')
replace(torch, "device", stand_in("torch.device", _make_device, Device.__instancecheck__), why=NAMES_CUDA)
