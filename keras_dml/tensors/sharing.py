"""Finds the buffer behind a tensor, and the tensors that share it. On other devices, torch's storages do this."""

import gc

from torch import Tensor

from keras_dml import engines, torch_compat
from keras_dml.d3d12 import Region
from keras_dml.engines.base import LOCK
from keras_dml.runtime import native
from keras_dml.tensors import buffers
from keras_dml.tensors.wrappers import OffsetView


def region(x: Tensor) -> Region:
    """Where the buffer of a plain tensor or an offset view is. It tells buffers apart while they live."""
    root = x.root if isinstance(x, OffsetView) else x
    with LOCK:
        return engines.current().region(root)


def whole(x: Tensor) -> Tensor:
    """The buffer of a plain tensor or an offset view, as a vector that is rounded up to four bytes."""
    root = x.root if isinstance(x, OffsetView) else x
    with buffers.viewing(root):
        return buffers.restride(root, (region(root).size // x.element_size(),), (1,))


def has_buffer(x: Tensor) -> bool:
    """Whether it is a plain tensor on an adapter. One that wraps another, as under `torch.func`, is not."""
    keys = torch_compat.keys_of(x)  # One whose data the garbage collector has cleared has none, and no device.
    if not keys.has(native.DML) or keys.has(native.Key.Python):
        return False
    return not torch_compat.is_transform_wrapper(x)


def tensors_on_buffer(x: Tensor) -> list[Tensor]:
    """A plain tensor, and all others that view its buffer. Nothing lists them, so all objects are searched: slowly."""
    own = region(x)
    with torch_compat.no_torch_function():
        tensors = (each for each in gc.get_objects() if issubclass(type(each), Tensor) and each is not x)
        return [x, *(each for each in tensors if has_buffer(each) and each.device == x.device and region(each) == own)]
