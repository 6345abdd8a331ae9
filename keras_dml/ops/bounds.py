"""Checks of values, made on the device. `tensors.checks` says when a failure is raised."""

import torch
from torch import Tensor

from keras_dml.ops.elementwise import apply, cast, equal, select
from keras_dml.runtime import native
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten, primitive
from keras_dml.tensors import checks, constants, wrappers
from keras_dml.tensors.buffers import restride

clamp = primitive(aten.clamp.out)
_amax = primitive(aten.amax.out)


def require(condition: Tensor, problem: str) -> None:
    """Every element of a bool tensor must be true."""
    if not (count := condition.numel()):
        return
    device = condition.device
    status = checks.status(device)
    if listener := native.thread.listener:
        listener.checking(status)
    checks.begin(device)
    codes = select(wrappers.plain(condition), status, constants.scalar(checks.code(problem), torch.int32, device))
    _amax(restride(codes, (count,), (1,)), [0], True, out=restride(status, (1,), (1,)))
    checks.settle_if_due(device)


def all_passed(device: torch.device) -> Tensor:
    """A bool scalar on the device: whether this thread's pending checks have all passed."""
    return apply(equal, checks.status(device), constants.scalar(0, torch.int32, device), dtype=torch.bool)


def index(x: Tensor, size: int, what: str, negative: bool = False) -> Tensor:
    """Indices as int32, checked to lie in range and clamped to it, so that no kernel leaves its buffer."""
    if x.dtype not in (torch.int32, torch.int64):
        raise Unsupported(f"{x.dtype} is no dtype for indices")
    x = cast(x, x.dtype)
    low, narrow = (-size, cast(x, torch.int32)) if negative else (0, x)  # Natively, -2**32 is above -1.
    clamped = apply(lambda y, out: clamp(y, low, size - 1, out=out), narrow)
    require(apply(equal, x, cast(clamped, x.dtype), dtype=torch.bool), f"{what} outside [{low}, {size})")
    result = cast(clamped, torch.int32)
    return result % size if negative else result
