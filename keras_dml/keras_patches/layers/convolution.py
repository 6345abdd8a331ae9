"""Spares a convolution the copies and the extra pass that Keras's way of calling it would cost."""

from typing import Any

import keras
import torch
from keras import layers
from keras.src.layers.convolutional.base_conv import BaseConv
from torch import Tensor

from keras_dml.keras_patches import versions
from keras_dml.keras_patches.fast_paths import TensorLike, core, fast_path, is_open, overrides
from keras_dml.ops.elementwise import FLOATS
from keras_dml.patching import Function, patch

_TWO_COPIES = "DirectML's convolutions give channels first, so channels_last would cost two copies for each."
fast_path("nn", "_maybe_convert_to_channels_last", why=_TWO_COPIES)(lambda tensor: tensor)
fast_path("nn", "_contiguous_with_optional_memory_format", why=_TWO_COPIES)(lambda x, *_, **__: x.contiguous())


@patch(versions.backend_module("nn"), "_transpose_conv_kernel", why="A copy above autograd serves both passes.")
def _packed(original: Function, kernel: Tensor) -> Tensor:
    return original(kernel).contiguous() if is_open() else original(kernel)


def _even_padding(layer: keras.Layer) -> list[int] | None:
    """What each axis gets on both sides, if that is the same for inputs of any size."""
    if layer.padding == "valid":
        return [0, 0]
    totals = [(size - 1) * step for size, step in zip(layer.kernel_size, layer.dilation_rate, strict=True)]
    return [total // 2 for total in totals] if max(layer.strides) == 1 and not any(n % 2 for n in totals) else None


@fast_path(layers.Conv2D, "call", why="DirectML can add the bias within the convolution.")
def _with_bias(layer: keras.Layer, inputs: TensorLike) -> Any:
    padding = _even_padding(layer) if layer.use_bias and max(layer.kernel_size) > 1 else None
    if padding is None or overrides(layer, BaseConv, "convolution_op"):
        return NotImplemented
    x, kernel, bias = map(core.convert_to_tensor, (inputs, layer.kernel, layer.bias))
    axis = -1 if layer.data_format == "channels_last" else 1
    if x.dim() != 4 or x.shape[axis] != kernel.shape[2] * layer.groups:
        return NotImplemented
    if x.dtype not in FLOATS or not x.dtype is kernel.dtype is bias.dtype:
        return NotImplemented
    x = x.movedim(axis, 1).contiguous()
    kernel = kernel.permute(3, 2, 0, 1).contiguous()
    result = torch.conv2d(x, kernel, bias, layer.strides, padding, layer.dilation_rate, layer.groups).movedim(1, axis)
    return result if layer.activation is None else layer.activation(result)
