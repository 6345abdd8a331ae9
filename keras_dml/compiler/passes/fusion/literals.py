"""Reads small constants back, so that kernels can have their values built in."""

from torch import Tensor

from keras_dml.operands import Buffer
from keras_dml.tensors import buffers, memory

_MAX_KNOWN = 1 << 15  # In elements.


def is_known(buffer: Buffer) -> bool:
    return buffer.is_constant and buffer.size <= _MAX_KNOWN


def on_host(constant: Buffer) -> tuple[Tensor, bool]:
    """A constant's elements, and whether they all have the same bits."""
    values = memory.fetch(buffers.restride(constant.tensor, (constant.size,), (1,)))
    data = values.numpy().tobytes()
    return values, data == data[: constant.dtype.itemsize] * constant.size


def contents(buffer: Buffer) -> bytes:
    """All that kernels may have built in of a buffer's contents."""
    return on_host(buffer)[0].numpy().tobytes() if is_known(buffer) else b""
