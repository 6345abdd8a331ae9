"""Keeps a decoding loop's position on the device.

Text generation slices its prompt and updates its caches at a position that is a tensor. Keras reads back every start
and size of such a slice, and builds the coordinates of every element of such an update.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keras_dml.keras_patches import versions
from keras_dml.keras_patches.fast_paths import TensorLike, core, fast_path
from keras_dml.runtime import native
from keras_dml.tensors import constants


@fast_path("core", "while_loop", why="It reads its limit back in every round.")
def while_loop(cond: Any, body: Any, loop_vars: Any, maximum_iterations: Any = None) -> Any:
    if not native.is_dml(maximum_iterations):
        return NotImplemented
    return core.while_loop(cond, body, loop_vars, maximum_iterations.item())


def _moving_axis(starts: Any, sizes: Any, x: Tensor) -> int | None:
    """The one axis whose start is an integer on the adapter, if all else is a Python integer."""
    if versions.cuts_slices_short() or not isinstance(starts, (list, tuple)) or not isinstance(sizes, (list, tuple)):
        return None
    if not len(starts) == len(sizes) == x.dim() or not all(type(size) is int and size > 0 for size in sizes):
        return None
    axes = [axis for axis, start in enumerate(starts) if type(start) is not int]
    if len(axes) != 1 or not native.is_dml(start := starts[axes[0]]):
        return None
    return axes[0] if start.shape == () and start.dtype in (torch.int32, torch.int64) else None


def _wrapped(index: Tensor, length: int) -> Tensor:
    return torch.where(index < 0, index + length, index)


def gathered(x: Tensor, axis: int, start: Tensor, size: int) -> Tensor:
    """`narrow`, from a start that stays on the device."""
    return x.index_select(axis, start + constants.iota(size, x.device))


@fast_path("core", "slice", why="It reads back every start and size.")
def slice_at(inputs: TensorLike, start_indices: Any, shape: Sequence[int]) -> Any:
    x = core.convert_to_tensor(inputs)
    moving = _moving_axis(start_indices, shape, x)
    if moving is None:
        return NotImplemented
    for axis, (start, size) in enumerate(zip(start_indices, shape, strict=True)):
        if axis != moving and (start or size != x.shape[axis]):
            x = x.narrow(axis, start, size)
    return gathered(x, moving, _wrapped(start_indices[moving], x.shape[moving]), shape[moving])


@fast_path("core", "slice_update", why="It builds the coordinates of every element.")
def slice_update(inputs: TensorLike, start_indices: Any, updates: TensorLike) -> Any:
    x = core.convert_to_tensor(inputs)
    updates = core.convert_to_tensor(updates)
    moving = _moving_axis(start_indices, updates.shape, x)
    if moving is None or updates.dtype != x.dtype or updates.shape[moving] > x.shape[moving]:
        return NotImplemented
    if any(start_indices[axis] or updates.shape[axis] != x.shape[axis] for axis in range(x.dim()) if axis != moving):
        return NotImplemented
    index = _wrapped(start_indices[moving] + constants.iota(updates.shape[moving], x.device), x.shape[moving])
    return x.index_copy(moving, index.long(), updates)
