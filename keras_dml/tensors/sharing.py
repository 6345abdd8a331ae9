"""Finds the buffer behind a tensor, and the tensors that share it. On other devices, torch's storages do this."""

import gc

import torch
from torch import Tensor

from keras_dml.runtime import native
from keras_dml.runtime.adapters import LOCK
from keras_dml.runtime.direct3d import private_layout
from keras_dml.tensors import buffers
from keras_dml.tensors.wrappers import Window


def region(x: Tensor) -> private_layout.Region:
    """Where the buffer of a plain tensor or a window is. It tells buffers apart for as long as they live."""
    root = x.root if isinstance(x, Window) else x
    with LOCK:
        return private_layout.region(root)


def whole(x: Tensor) -> Tensor:
    """The buffer of a plain tensor or a window, as a vector. Its size is rounded up to a multiple of four bytes."""
    root = x.root if isinstance(x, Window) else x
    with buffers.viewing(root):
        return buffers.restride(root, (region(root).size // x.element_size(),), (1,))


def has_buffer(x: Tensor) -> bool:
    """Whether it is a plain tensor on an adapter. One that wraps another, as under `torch.func`, is not."""
    keys = torch._C._dispatch_keys(x)  # One whose data the garbage collector has cleared has none, and no device.
    if not keys.has(native.DML) or keys.has(native.Key.Python):
        return False
    return not torch._C._functorch.is_functorch_wrapped_tensor(x)


def tensors_on_buffer(x: Tensor) -> list[Tensor]:
    """A plain tensor, and all others that view its buffer. Nothing lists them, so all objects are searched: slowly."""
    own = region(x)
    with torch._C.DisableTorchFunction():
        tensors = (each for each in gc.get_objects() if issubclass(type(each), Tensor) and each is not x)
        return [x, *(each for each in tensors if has_buffer(each) and each.device == x.device and region(each) == own)]
