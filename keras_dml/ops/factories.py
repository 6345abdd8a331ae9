"""New tensors. A dtype or an adapter that does not exist never reaches torch-directml, which would abort."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keras_dml.dispatch.registry import kernel
from keras_dml.layout import packed
from keras_dml.runtime.native import aten
from keras_dml.tensors import buffers, dtypes, transfer, wrappers
from keras_dml.tensors.constants import Number
from keras_dml.torch_compat import OpOverload


@kernel(aten.empty_strided.default, raw=True)
def empty_strided(
    size: list[int], stride: tuple[int, ...], *, device: torch.device, dtype: torch.dtype | None = None, **_: Any
) -> Tensor:
    """Checks the adapter's index, and applies the dtype policy."""
    device = transfer.checked(device)
    dtype = dtypes.stored(dtype or torch.get_default_dtype(), device)
    if dtype not in dtypes.HELD or min((*size, *stride), default=0) < 0 or len(size) != len(stride):
        return wrappers.host_tensor(torch.empty_strided(size, stride, dtype=dtype, device="cpu"), device)
    return buffers.allocate(size, stride, dtype, device)


@kernel(aten.empty.memory_format, raw=True)
def empty(size: list[int], memory_format: torch.memory_format | None = None, **options: Any) -> Tensor:
    """As `empty_strided`, in any memory format."""
    if memory_format in (None, torch.contiguous_format):
        return empty_strided(size, packed(size), **options)
    return empty_strided(size, torch.empty(size, device="meta", memory_format=memory_format).stride(), **options)


@kernel(aten.full.default, raw=True)
def full(size: list[int], value: Number, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    """A filled tensor. Natively, a Python float gives float64."""
    return empty(size, dtype=dtype or torch.tensor(value, device="cpu").dtype, **options).fill_(value)


@kernel(aten.ones_like.default, raw=True, note="Applies the dtype policy.")
def ones_like(x: Tensor, **options: Any) -> Tensor:
    return aten.empty_like(x, **options).fill_(1)


@kernel(aten._efficientzerotensor.default, raw=True, note="Ordinary zeros.")
def zeros(size: list[int], **options: Any) -> Tensor:
    return empty(size, **options).zero_()


def _made_on_host(op: OpOverload) -> Callable[..., Tensor]:
    def make(*args: Any, device: torch.device, **options: Any) -> Tensor:
        """A tensor that is made on the host and uploaded, so the values are the CPU's. A recorded step keeps it."""
        if options.get("dtype"):
            options["dtype"] = dtypes.stored(options["dtype"], transfer.checked(device))
        return transfer.upload(op(*args, device=torch.device("cpu"), **options), device)

    return make


for _op in (
    *(aten.arange.default, aten.arange.start, aten.arange.start_step, aten.linspace.default, aten.logspace.default),
    *(aten.eye.default, aten.eye.m, aten.tril_indices.default, aten.triu_indices.default),
):
    kernel(_op, raw=True)(_made_on_host(_op))
