"""Checks of values, made on the device. `tensors.checks` says when a failure is raised."""

import torch
from torch import Tensor

from keras_dml.ops.elementwise import apply, cast
from keras_dml.primitives import pointwise
from keras_dml.runtime.errors import Unsupported
from keras_dml.tensors import buffers
from keras_dml.tensors.checks import require as require


def index(x: Tensor, size: int, what: str, negative: bool = False) -> Tensor:
    """Indices as int32, checked to lie in range and clamped to it, so that no kernel leaves its buffer."""
    if x.dtype not in (torch.int32, torch.int64):
        raise Unsupported(f"{x.dtype} is no dtype for indices")
    x = cast(x, x.dtype)
    if any(size > 1 and not stride for size, stride in zip(x.shape, x.stride(), strict=True)):  # Each is checked once.
        once = buffers.restride(
            x, [size if stride else 1 for size, stride in zip(x.shape, x.stride(), strict=True)], x.stride()
        )
        return index(once, size, what, negative).expand(x.shape)
    low, narrow = (-size, cast(x, torch.int32)) if negative else (0, x)  # Natively, -2**32 is above -1.
    clamped = apply(lambda y, out: pointwise.clamp(y, low, size - 1, out=out), narrow)
    require(apply(pointwise.eq, x, cast(clamped, x.dtype), dtype=torch.bool), f"{what} outside [{low}, {size})")
    result = cast(clamped, torch.int32)
    return result % size if negative else result
