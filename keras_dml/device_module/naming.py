"""What the names "cuda" and "dml" stand for, and each thread's current adapter."""

import re
import threading
from collections.abc import Callable
from typing import Any

import torch

from keras_dml.engines.base import DEVICE_TYPE
from keras_dml.runtime import adapters

Device = torch.device
_CPU = Device("cpu")
_NAME = re.compile(r"(?:cuda|dml)(?=:|$)")


class _CurrentAdapter(threading.local):
    index: int | None = None  # None is the adapter that `use_device` chose.


thread = _CurrentAdapter()
# `activation` sets them to `current_device` and `use_device`.
chosen: Callable[[], torch.device | None] = type(None)
choose: Callable[[torch.device], object] = str


def current() -> torch.device:
    """The device that a bare "cuda" means on this thread."""
    device = chosen() or _CPU
    return device if thread.index is None or device == _CPU else Device(DEVICE_TYPE, thread.index)


def on_cpu() -> bool:
    return chosen() == _CPU


def renamed(device: Any) -> Any:
    """A CUDA device, in any of torch's spellings, as the adapter. Anything else is returned as it is."""
    if isinstance(device, Device):
        if device.type != "cuda":
            return device
        text = str(device)
    elif type(device) is int and device >= 0:
        text = f"cuda:{device}"
    elif isinstance(device, str) and _NAME.match(device):
        text = device
    else:
        return device
    index = Device(_NAME.sub("cuda", text, 1)).index  # torch has the error for a malformed one.
    return _CPU if on_cpu() else Device(DEVICE_TYPE, index)


def placed(device: Any) -> Any:
    """As `renamed`, for a device that is about to be used: one without an index is the current one."""
    device = renamed(device)
    if isinstance(device, Device) and device.type == DEVICE_TYPE and device.index is None:
        return current()
    return _CPU if isinstance(device, Device) and device.type == "cpu" else device  # Moving to "cpu:0" would copy.


def checked(device: Any) -> torch.device:
    """The `device` argument of a function of `torch.cuda`, as an adapter that exists, or as the chosen CPU."""
    found = current() if device is None else placed(Device(renamed(device)))
    if found.type == DEVICE_TYPE:
        return adapters.device(found.index)
    if found != current():
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return found
