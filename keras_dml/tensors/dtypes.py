"""Which dtypes an adapter holds, and what becomes of the others."""

import torch

from keras_dml import reporting
from keras_dml.runtime import adapters

HELD = frozenset(
    [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.half, torch.float, torch.double]
)
_QUANTIZED = frozenset([torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4])
_replaced: set[tuple[torch.dtype, int]] = set()  # The dtypes for which float32 has stood in, and on which adapter.


def stored(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype of a tensor that is asked for as `dtype`. If it is not in HELD, the tensor's data stays on the host."""
    if dtype is torch.bfloat16:
        reporting.warn_once("DirectML has no bfloat16, so it is held as float32. For speed, use mixed_float16.")
        _replaced.add((dtype, device.index or 0))
        return torch.float32
    if dtype is torch.float64 and not adapters.has_float64(device.index or 0):
        reporting.warn_once(f"Adapter {device.index or 0} has no float64, so float64 is held as float32.")
        _replaced.add((dtype, device.index or 0))
        return torch.float32
    if dtype in _QUANTIZED:
        raise TypeError(f"DirectML cannot hold {dtype}. Call dequantize() first, or keep the tensor on the CPU.")
    return dtype


def require_own_bits(x: torch.Tensor, dtype: torch.dtype) -> None:
    """Refuse `x.view(dtype)` where it may be meant for the bits of a dtype that float32 stands in for."""
    if x.dtype is not torch.float32 or dtype.is_complex:
        return
    for asked in (torch.bfloat16, torch.float64):
        if asked.itemsize == dtype.itemsize and (asked, x.device.index) in _replaced:
            raise TypeError(
                f"This adapter holds {asked} as float32, so it cannot tell whose bits view({dtype}) should show. "
                f"For those of {asked}, use x.cpu().to({asked}).view({dtype}). "
                f"For float32's, use x.view(torch.int32).view({dtype})."
            )
