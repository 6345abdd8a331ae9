"""Keeps the weights of Keras's quantized layers packed, up to the matmul that uses them.

Each release unpacks, casts, scales and reshapes all of a layer's weights in every call, in an order of its own. Inside
such a call these steps only describe a `QuantizedTensor`. Any other use of that unpacks it.
"""

import dataclasses
import math
import threading
from collections.abc import Sequence
from typing import Any

import keras
import torch
from keras.src.quantizers import quantizers
from torch import Tensor

from keras_dml import layout, torch_compat, weak
from keras_dml.executors import eager_shaders
from keras_dml.keras_patches import versions
from keras_dml.keras_patches.fast_paths import TensorLike, core, fast_path, overrides
from keras_dml.ops import quantized
from keras_dml.ops.quantized import QuantizedTensor
from keras_dml.patching import Function, patch
from keras_dml.primitives.lowering import FLOATS
from keras_dml.runtime import native
from keras_dml.tensors import dtypes, memory, wrappers

_WHY = "Quantized weights stay packed."
_BYTES = (torch.int8, torch.uint8)
_LAYERS = (keras.layers.Dense, keras.layers.EinsumDense, keras.layers.Embedding)
_numpy: Any = versions.backend_module("numpy")


class _Scope(threading.local):
    is_open = False


_scope = _Scope()
_group_sizes: weak.KeyDictionary[Tensor, tuple[int, int]] = weak.KeyDictionary()  # Each with the version that was read.


def _within(is_open: bool, function: Function, *args: Any, **kwargs: Any) -> Any:
    before = _scope.is_open
    try:
        _scope.is_open = is_open
        result = function(*args, **kwargs)
    finally:
        _scope.is_open = before
    return result.dequantize() if type(result) is QuantizedTensor else result


@patch(keras.Layer, "quantized_call", why=_WHY)
def _quantized_call(original: Function, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
    """Only in Keras's own layers, since a method of the user's would be given what is no tensor."""
    kind = next(each for each in type(layer).__mro__ if each.__module__.startswith("keras."))
    is_open = issubclass(kind, _LAYERS) and not overrides(layer, kind, "_int8_call", "_int4_call")
    if is_open and isinstance(groups := getattr(layer, "g_idx", None), keras.Variable):
        _group_size(groups.value)  # Once a traced step has used it, reading it would end the trace.
    return _within(is_open, original, layer, *args, **kwargs)


@patch(core.CustomGradientFunction, "forward", why=_WHY)
def _forward(original: Function, context: Any, *args: Any, **kwargs: Any) -> Any:
    context.is_quantized = _scope.is_open
    return original(context, *args, **kwargs)


@patch(core.CustomGradientFunction, "backward", why=_WHY)
def _backward(original: Function, context: Any, *grads: Any) -> Any:
    return _within(getattr(context, "is_quantized", False), original, context, *grads)


def _weights(x: Any) -> QuantizedTensor | None:
    """An argument as quantized weights, if it is such."""
    if type(x) is QuantizedTensor:
        return x
    if not _scope.is_open:
        return None
    x = x.value if isinstance(x, keras.Variable) else x
    if not (native.is_dml(x) and x.dtype in _BYTES and x.dim() > 1 and x.device == torch.device(core.get_device())):
        return None
    is_weight = isinstance(torch_compat.base_of(x), torch.nn.Parameter)
    return QuantizedTensor.of(x) if is_weight and eager_shaders.are_usable(x.device) else None


def _is_fixed(x: Tensor) -> bool:
    return x.dtype in FLOATS and not x.requires_grad


@fast_path("core", "convert_to_tensor", why=_WHY)
def convert_to_tensor(x: Any, *args: Any, **kwargs: Any) -> Any:
    return core.convert_to_tensor(x.dequantize(), *args, **kwargs) if type(x) is QuantizedTensor else NotImplemented


@fast_path(versions.int4_module(), "unpack_int4", why=_WHY)
def unpack_int4(packed: Any, orig_len: int, axis: int = 0, dtype: str = "int8") -> Any:
    weights = None if type(packed) is QuantizedTensor else _weights(packed)
    if weights is None or weights.dtype is not core.to_torch_dtype(dtype) or not 0 < orig_len <= 2 * packed.shape[axis]:
        return NotImplemented
    return QuantizedTensor.of(weights.codes, axis % weights.ndim, orig_len)


@fast_path("core", "cast", why=_WHY)
def cast(x: Any, dtype: Any) -> Any:
    if (weights := _weights(x)) is None:
        return NotImplemented
    kind = dtypes.stored(core.to_torch_dtype(dtype), weights.codes.device)
    return dataclasses.replace(weights, dtype=kind) if kind in FLOATS else NotImplemented


@fast_path("numpy", "divide", why=_WHY)
def divide(x1: Any, x2: TensorLike) -> Any:
    if type(x1) is not QuantizedTensor or not x1.is_plain:
        return NotImplemented
    scale = core.convert_to_tensor(x2)
    if not _is_fixed(scale) or layout.broadcast_shapes([tuple(x1.shape), tuple(scale.shape)]) != x1.shape:
        return NotImplemented
    return x1.scaled(scale[(None,) * (x1.ndim - scale.dim())], None, None, divides=True)


@fast_path(quantizers, "dequantize_with_sz_map", why=_WHY)
def dequantize_with_sz_map(weights_matrix: Any, scale: Any, zero: Any, g_idx: Any, group_axis: int = -1) -> Any:
    if (weights := _weights(weights_matrix)) is None or not weights.is_plain:
        return NotImplemented
    scale, zero, groups = map(core.convert_to_tensor, (scale, zero, g_idx))
    axis = group_axis % weights.ndim
    shape = [*weights.shape[:axis], scale.shape[group_axis], *weights.shape[axis + 1 :]]
    are_usual = _is_fixed(scale) and zero.dtype in _BYTES and groups.dtype in (torch.float32, torch.int32)
    if not are_usual or not [*scale.shape] == [*zero.shape] == shape or groups.shape != (weights.shape[axis],):
        return NotImplemented
    size = _group_size(groups)
    size *= len(groups) <= size * shape[axis]
    return weights.scaled(scale, zero, None if size else groups, group_axis=axis, group_size=size)


def _group_size(groups: object) -> int:
    """The size of the groups if they come in order, as all but GPTQ's do, or else 0. It is read back once."""
    if not (isinstance(groups, torch.nn.Parameter) and native.is_dml(groups) and groups.dim() == 1):
        return 0
    version, size = _group_sizes.get(groups, (None, 0))
    if version != torch_compat.version_of(groups):
        with native.raw_mode():
            found = memory.fetch(wrappers.plain(groups))
        size = int((found == 0).sum())
        size *= size > 0 and bool((found == torch.arange(len(found), device="cpu") // size).all())
        _group_sizes[groups] = torch_compat.version_of(groups), size
    return size


@patch(keras.Variable, "assign", why="A recording has built in the size of the groups of quantized weights.")
def _assign(original: Function, variable: keras.Variable, value: Any) -> Any:
    if variable.name == "g_idx" and _group_sizes.pop(variable._value, None):
        variable._keras_dml_changes = getattr(variable, "_keras_dml_changes", 0) + 1  # The guards see this.
    return original(variable, value)


@fast_path("numpy", "reshape", why=_WHY)
def reshape(x: Any, newshape: Sequence[int]) -> Any:
    if type(x) is not QuantizedTensor or x.strides != layout.packed(x.shape) or not isinstance(newshape, list | tuple):
        return NotImplemented
    is_spelled_out = math.prod(newshape) == x.shape.numel() and min(newshape) > 0
    return x.viewed(newshape, layout.packed(tuple(newshape))) if is_spelled_out else NotImplemented


@fast_path("numpy", "transpose", why=_WHY)
def transpose(x: Any, axes: Sequence[int] | None = None) -> Any:
    if type(x) is not QuantizedTensor:
        return NotImplemented
    return x.permuted(range(x.ndim)[::-1] if axes is None else axes)


@fast_path("numpy", "take", why=_WHY)
def take(x: Any, indices: TensorLike, axis: int | None = None) -> Any:
    """An embedding's rows. Only those are unpacked."""
    if type(x) is not QuantizedTensor or axis != 0 or not x.is_plain or (x.ndim, x.encoding.packed_axis) != (2, 1):
        return NotImplemented
    rows = _numpy.take(x.codes, indices, axis=0)
    return QuantizedTensor.of(rows, rows.dim() - 1, x.shape[1]).dequantize().to(x.dtype)


@fast_path("numpy", "matmul", why=_WHY)
def matmul(x1: TensorLike, x2: Any) -> Any:
    return einsum("...k,kn->...n", x1, x2)


@fast_path("numpy", "einsum", why=_WHY)
def einsum(subscripts: str, *operands: Any, **options: Any) -> Any:
    if len(operands) != 2 or options or (weights := _weights(operands[1])) is None:
        return NotImplemented
    product = quantized.einsum(subscripts, core.convert_to_tensor(operands[0]), weights)
    return NotImplemented if product is None else product
