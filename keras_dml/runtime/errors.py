"""What can go wrong on the device, put into words that name the operator, its shapes and dtypes, and the remedy."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from keras_dml import engines
from keras_dml.d3d12 import hresults
from keras_dml.engines.base import DEVICE_TYPE
from keras_dml.runtime import usage
from keras_dml.torch_compat import OpOverload

_ALLOCATE = torch.ops.aten.empty_strided.default
_CALL = "<call>"


class Unsupported(RuntimeError):
    """The device lacks an operator, or gets it wrong, for these arguments. The message is the reason."""


class DeviceRemovedError(RuntimeError):
    """The driver has reset the GPU, and everything on it is gone."""

    cause = "the device was removed"


class WorkerError(ConnectionError):
    """Another worker of the job has ended, is silent or is at another point. No retry helps, and none is made."""


# No retry on the CPU helps with these.
FAILURES = (torch.OutOfMemoryError, DeviceRemovedError)


def translate(error: Exception, device: torch.device | None = None) -> Exception:
    """The exception that a native kernel's message stands for. Only `Unsupported` leads to a retry on the CPU."""
    kind, words = hresults.read(error)
    if kind is hresults.Kind.MEMORY:
        asked = re.search(r"(\d+) bytes", words)
        return out_of_memory(int(asked[1]) if asked else None, device)
    if kind is hresults.Kind.REMOVED:
        return removed(words)
    return _failure(Unsupported, f"{engines.current().name} rejects {_CALL}: {words}")


def explain(
    error: Exception,
    op: OpOverload | str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    device: torch.device | None = None,
) -> Exception:
    """The exception to raise for a failed native call. An unreadable one is judged by whether the device works."""
    if isinstance(error, FAILURES):
        return error
    device = device or adapter_of(args, kwargs)
    explained = translate(error, device)
    if isinstance(explained, Unsupported) and device is not None and engines.current().is_lost(device):
        explained = removed(f"it no longer answers: {hresults.read(error)[1]}")
    if op is _ALLOCATE and not isinstance(explained, DeviceRemovedError):  # Its arguments are always valid.
        explained = out_of_memory(math.prod(args[0]) * kwargs["dtype"].itemsize, device)
    return blame(explained, op, args, kwargs)


def adapter_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.device | None:
    values = [x for each in (*args, *kwargs.values()) for x in (each if isinstance(each, (list, tuple)) else [each])]
    places = (x.device if isinstance(x, Tensor) else x for x in values)
    return next((x for x in places if isinstance(x, torch.device) and x.type == DEVICE_TYPE), None)


def blame(error: Exception, op: OpOverload | str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Exception:
    """Name a call in an error's message. The last one named is the outermost, which is the one that a user wrote."""
    if wording := getattr(error, "_wording", None):
        listed = [*map(_brief, args), *(f"{name}={_brief(x)}" for name, x in kwargs.items() if x is not None)]
        error.args = (wording.replace(_CALL, f"{op if isinstance(op, str) else op.name()}({', '.join(listed)})"),)
    return error


def out_of_memory(asked: int | None, device: torch.device | None = None, asker: str = _CALL) -> Exception:
    """The error for a failed allocation. It says "out of memory", which scripts that retry look for."""
    index = device.index or 0 if device else None
    figures, limit = ("", None) if index is None else (usage.summary(index), usage.limit(index))
    others = "close other programs that use the GPU"
    if limit and engines.current().follows_budget:
        others += f": the limit of {usage.in_units(limit)} comes from the budget"
    elif limit:
        others += f" and start again: the limit of {usage.in_units(limit)} comes from the budget at the start"
    return _failure(
        torch.OutOfMemoryError,
        f"DirectML out of memory. {asker} needed {'more' if asked is None else usage.in_units(asked)}"
        f"{f' (adapter {index}: {figures})' if figures else ''}. This process can go on. Use a smaller batch or "
        f"input, or mixed_float16, or {others}.",
    )


def does_not_fit(device: torch.device) -> Exception:
    """The error for a graph of which no form has fitted. None of it has run."""
    error = out_of_memory(None, device, "Even with recomputation, a step")
    vars(error)["_is_before_step"] = True
    return error


def is_before_step(error: BaseException) -> bool:
    return "_is_before_step" in vars(error)


def too_large(asked: int) -> Exception:
    return _failure(
        torch.OutOfMemoryError,
        f"DirectML out of memory. {_CALL} needed {usage.in_units(asked)} for one tensor, and no tensor can reach "
        "4 GiB, however much memory is free. Use a smaller batch or input, or mixed_float16. This process can go on.",
    )


def removed(cause: str) -> Exception:
    error = _failure(
        DeviceRemovedError,
        f"The DirectML adapter was reset or removed ({cause}). This showed in {_CALL}, but earlier work may be the "
        "cause. A fault in the driver, a driver update or sleep can do that. So can Windows's time-out, though only "
        "if the GPU cannot interrupt a long operation when another program needs it. The tensors on it are lost, and "
        "saved files are unharmed. To resume, start a new process and load the last checkpoint, as "
        "keras.callbacks.BackupAndRestore does by itself. If it recurs, update the driver, run `python -m keras_dml "
        "doctor`, and try a smaller batch or input. KERAS_DML_EXECUTOR=command-list does without keras-dml's shaders, "
        "and KERAS_DML_META_COMMANDS=0 without the driver's own kernels.",
    )
    vars(error)["cause"] = cause
    return error


def _failure(kind: type[Exception], wording: str) -> Exception:
    error = kind(wording.replace(_CALL, "an operator"))
    vars(error)["_wording"] = wording
    return error


def _brief(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{_brief(value.dtype)}{list(value.shape)}"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join([*map(_brief, value[:8]), *['...'] * (len(value) > 8)])}]"
    return str(value).removeprefix("torch.")
