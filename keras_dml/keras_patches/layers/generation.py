"""Keeps a decoding loop's position on the device.

Text generation slices its prompt and updates its caches at a position that is a tensor. Keras reads back every start
and size of such a slice, and builds the coordinates of every element of such an update.
"""

import inspect
import itertools
import traceback
from collections.abc import Sequence
from typing import Any

import keras
import torch
from torch import Tensor

from keras_dml.keras_patches import scopes, versions
from keras_dml.keras_patches.fast_paths import TensorLike, core, fast_path
from keras_dml.ops import bounds, indexing
from keras_dml.ops.elementwise import FLOATS
from keras_dml.patching import Function, patch
from keras_dml.runtime import native
from keras_dml.tensors import constants, dtypes

# These take int32 places, as Keras's other backends give. Dividing int64 ones takes a hundred dispatches.
_SAMPLERS = "keras_hub.src.samplers."
_CALLERS = 5
_HAS_STABLE_TOP_K = "is_stable" in inspect.signature(keras.ops.top_k).parameters


@fast_path("core", "while_loop", why="It reads its limit back in every round.")
def while_loop(cond: Any, body: Any, loop_vars: Any, maximum_iterations: Any = None) -> Any:
    if not native.is_dml(maximum_iterations):
        return NotImplemented
    return core.while_loop(cond, body, loop_vars, maximum_iterations.item())


@fast_path("math", "top_k", why="It sorts all of the values, to keep ties in order, as the adapter's topk does.")
def top_k(x: TensorLike, k: int, sorted: bool = True, is_stable: bool = _HAS_STABLE_TOP_K) -> Any:
    x = core.convert_to_tensor(x)
    if type(k) is not int or not x.dim() or not 0 < k < x.shape[-1] or x.dtype not in FLOATS:
        return NotImplemented
    values, places = torch.topk(x, k)
    callers = itertools.islice(traceback.walk_stack(None), _CALLERS)
    is_for_sampler = any(str(frame.f_globals.get("__name__")).startswith(_SAMPLERS) for frame, _ in callers)
    found = values, places.int() if is_for_sampler else places
    return found if is_stable else torch.return_types.topk(found)  # Keras then gives torch's, and uses its names.


@fast_path("numpy", "take_along_axis", why="It widens the indices to int64, where DirectML has little.")
def take_along_axis(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Any:
    x = core.convert_to_tensor(x)
    indices = core.convert_to_tensor(indices)
    if type(axis) is not int or indices.dtype is not torch.int32 or x.requires_grad or x.dtype not in dtypes.HELD:
        return NotImplemented
    if x.dim() != indices.dim() or not -x.dim() <= axis < x.dim() or not x.numel() or not indices.numel():
        return NotImplemented
    axis %= x.dim()
    shape = [indices.shape[at] if at == axis else size for at, size in enumerate(x.shape)]
    if any(size not in (1, whole) for size, whole in zip(indices.shape, shape, strict=True)):
        return NotImplemented
    places = bounds.index(indices, x.shape[axis], "an index of take_along_axis", negative=True)
    return indexing.pick(x, axis, places.expand(shape))


def _moving_axis(starts: Any, sizes: Any, x: Tensor) -> int | None:
    """The one axis whose start is an integer on the adapter, if all else is a Python integer."""
    if not isinstance(starts, (list, tuple)) or not isinstance(sizes, (list, tuple)):
        return None
    if not len(starts) == len(sizes) == x.dim() or not all(type(size) is int and size > 0 for size in sizes):
        return None
    axes = [axis for axis, start in enumerate(starts) if type(start) is not int]
    if len(axes) != 1 or not native.is_dml(start := starts[axes[0]]):
        return None
    if versions.cuts_slices_short() and sizes[axes[0]] > 1:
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
    return x.index_copy(moving, index.long() if x.requires_grad or updates.requires_grad else index, updates)


def _project(original: Function, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
    """Give the logits of one position, where nothing will read them."""
    if args and kwargs.get("reverse") and scopes.get(scopes.LOGITS_UNUSED) and args[0].dim() == 3:
        args = args[0][:, :1], *args[1:]
    return original(layer, *args, **kwargs)


if _embedding := getattr(keras.layers, "ReversibleEmbedding", None):
    patch(_embedding, "forward", why="A prompt's logits are thrown away.")(_project)
