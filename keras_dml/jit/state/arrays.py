"""Reads the arrays, tensors and buffers whose data is on the host. A recording has their contents built in."""

import array
import ctypes
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keras_dml import layout, torch_compat
from keras_dml.runtime import native

BUFFERS = (np.ndarray, bytearray, array.array)
_BY_ROWS = ("crow_indices", "col_indices", "values")
_BY_COLUMNS = ("ccol_indices", "row_indices", "values")
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: _BY_ROWS,
    torch.sparse_bsr: _BY_ROWS,
    torch.sparse_csc: _BY_COLUMNS,
    torch.sparse_bsc: _BY_COLUMNS,
}


def is_on_host(x: Tensor) -> bool:
    return not (native.is_dml(x) or x.is_meta or torch.nn.parameter.is_lazy(x))


def _parts(x: Tensor) -> list[Tensor]:
    """The dense tensors that hold a tensor's data."""
    return [getattr(x.detach(), name)() for name in _SPARSE_PARTS[x.layout]] if x.layout in _SPARSE_PARTS else [x]


def _span(x: Tensor) -> int:
    return layout.span(x.shape, x.stride()) * x.element_size() if x.numel() else 0


def _has_memory(x: Tensor) -> bool:
    if not x.is_cpu or x.layout is not torch.strided or x.is_nested or x.is_quantized:
        return False
    try:
        room = x.untyped_storage().nbytes() - x.storage_offset() * x.element_size()
        return not x.numel() or (x.data_ptr() != 0 and _span(x) <= room)
    except RuntimeError:  # It only stands for a tensor, as those of `torch.func` do.
        return False


def size(x: Any) -> int | None:
    """The bytes that `contents` reads, or None if it cannot read them."""
    if isinstance(x, Tensor):
        parts = _parts(x)
        return sum(map(_span, parts)) if all(map(_has_memory, parts)) else None
    if isinstance(x, np.ndarray):
        return None if x.dtype.hasobject and x.dtype != object else x.nbytes
    return memoryview(x).nbytes


def _geometry(x: Any) -> Hashable:
    if isinstance(x, Tensor):
        return x.dtype, x.shape, *[(part.shape, part.stride()) for part in _parts(x)]
    return (x.dtype, x.shape, x.strides) if isinstance(x, np.ndarray) else len(x)


def outline(x: object) -> Hashable:
    """What can be told of an array without reading its data."""
    return _geometry(x), isinstance(x, Tensor) and not x.is_inference() and torch_compat.version_of(x)


def contents(x: Any) -> Hashable:
    if isinstance(x, Tensor):
        data = [ctypes.string_at(part.data_ptr(), _span(part)) for part in _parts(x) if _has_memory(part)]
        return _geometry(x), *data
    return _geometry(x), np.ndarray.tobytes(x) if isinstance(x, np.ndarray) else memoryview(x).tobytes()
