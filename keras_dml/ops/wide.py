"""The order of int64 values. DirectML compares their low 32 bits as signed, so that 3,000,000,000 is less than 5."""

import functools

import torch
from torch import Tensor

from keras_dml.ops.elementwise import Operand, apply, cast
from keras_dml.primitives import pointwise
from keras_dml.runtime import native
from keras_dml.tensors import constants, memory

_BIT = 1 << 31


@functools.cache
def _is_misordered(device: torch.device) -> bool:
    """Whether an adapter has this fault. The remedy would be a fault on one that compares rightly."""
    with native.unrecorded():
        large, small = (constants.scalar(value, torch.int64, device) for value in (_BIT, 1))
        return bool(memory.fetch(apply(pointwise.lt, large, small, dtype=torch.bool)))


def comparable(x: Tensor) -> Tensor:
    """Values that the device orders as the CPU orders x. The map is its own inverse."""
    if x.dtype is not torch.int64 or not _is_misordered(x.device):
        return x
    return x + ((x & _BIT) * -2 + _BIT)


def comparable_operand(x: Operand, device: torch.device) -> Tensor:
    if isinstance(x, Tensor):
        return comparable(cast(x, torch.int64))
    return constants.scalar(int(x) ^ (_BIT * _is_misordered(device)), torch.int64, device)
