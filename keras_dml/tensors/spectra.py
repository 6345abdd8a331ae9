"""Complex results that were made on the adapter. They stay there until an operator needs them on the host."""

from typing import Any

import torch
from torch import Tensor

from keras_dml import torch_compat
from keras_dml.tensors import memory, wrappers
from keras_dml.tensors.wrappers import HostTensor


class Pairs:
    """A buffer of real and imaginary parts in turn, which all its views share."""

    def __init__(self, on_device: Tensor) -> None:
        self.on_device: Tensor | None = on_device
        self.device = on_device.device

    def view_like(self, like: Tensor) -> HostTensor:
        """A view with the dtype and geometry of a tensor without data."""
        geometry = {"strides": like.stride(), "storage_offset": like.storage_offset()}
        make: Any = torch_compat.make_wrapper_subclass
        result = make(HostTensor, like.shape, **geometry, dtype=like.dtype, device=self.device)
        result.pairs = self
        return result

    def host(self, x: HostTensor) -> Tensor:
        """x's data on the host, which keeps the whole buffer from now on, as it may be written to there."""
        if self.on_device is not None:
            with torch_compat.inference_mode(False):
                self._host = memory.fetch(self.on_device)
                self.on_device = None
        whole = torch.view_as_complex(self._host.view(-1, 2)) if x.is_complex() else self._host
        return whole.as_strided(x.shape, x.stride(), x.storage_offset())

    def read(self, x: HostTensor, part: int = 0) -> Tensor:
        """A real view's values, or one part of a complex one's, while they are `on_device`."""
        assert self.on_device is not None
        unit = 1 + x.is_complex()
        strides = [stride * unit for stride in x.stride()]
        offset = x.storage_offset() * unit + part
        return memory.read(self.on_device, x.shape, strides, offset)


def joined(real: Tensor, imaginary: Tensor) -> HostTensor:
    pairs = Pairs(memory.contiguous(wrappers.plain(torch.stack([real, imaginary], -1))).view(-1))
    return pairs.view_like(torch.empty(real.shape, dtype=torch.complex64, device="meta"))


def is_on_device(x: Any) -> bool:
    return isinstance(x, HostTensor) and x.pairs is not None and x.pairs.on_device is not None
