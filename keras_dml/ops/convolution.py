"""Convolutions in one to three dimensions, plain or transposed, all through DirectML's 2-D kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from keras_dml.dispatch.registry import kernel
from keras_dml.ops.elementwise import FLOATS, SMALL, computing, overflowing
from keras_dml.primitives import convolutions, reduction
from keras_dml.primitives.base import expanded
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten
from keras_dml.tensors import buffers, memory, wrappers

_MAX_PARTIAL = 1 << 23


class Geometry(NamedTuple):
    """How a convolution's window moves."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    def lifted(self) -> "Geometry":
        """The same with a leading axis of length 1."""
        return Geometry([1, *self.stride], [0, *self.padding], [1, *self.dilation], self.groups)

    def planar(self) -> "Geometry":
        """The same without the leading axis."""
        return Geometry(self.stride[1:], self.padding[1:], self.dilation[1:], self.groups)

    def reach(self, weight_shape: torch.Size) -> list[int]:
        return [(size - 1) * step + 1 for size, step in zip(weight_shape[2:], self.dilation, strict=True)]


def _native(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, transposed: bool = False) -> Tensor:
    """DirectML's convolution of images. The engine allocates its result, so that is first checked for size."""
    stride, padding, dilation, groups = geometry
    shape = [len(x), weight.shape[1] * groups if transposed else len(weight)]
    for n, reach, step, pad in zip(x.shape[2:], geometry.reach(weight.shape), stride, padding, strict=True):
        shape.append((n - 1) * step + reach - 2 * pad if transposed else (n + 2 * pad - reach) // step + 1)
    buffers.require_fit(shape, x.dtype, x.device)
    return overflowing(convolutions.convolution(x, weight, bias, stride, padding, dilation, transposed, [0, 0], groups))


def _pad(x: Tensor, amounts: list[tuple[int, int]]) -> Tensor:
    flat = [amount for pair in reversed(amounts) for amount in pair]
    return torch.constant_pad_nd(x, flat) if any(flat) else x


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    """A convolution of images. DirectML ignores the padding if the filter has the image's size and gives one pixel."""
    stride, padding, _, _ = geometry
    if any(padding) and x.shape[2:] == weight.shape[2:]:
        axes = zip(x.shape[2:], padding, geometry.reach(weight.shape), stride, strict=True)
        if all(n + 2 * pad - reach < step for n, pad, reach, step in axes):
            return _native(_pad(x, [(pad, pad) for pad in padding]), weight, bias, geometry._replace(padding=[0, 0]))
    return _native(x, weight, bias, geometry)


def _slabs(x: Tensor, weight_shape: torch.Size, geometry: Geometry) -> Tensor:
    """A volume as images, one for each output depth, whose channels are all the planes that the kernel covers."""
    x = _pad(x, [(geometry.padding[0],) * 2, (0, 0), (0, 0)])
    windows = x.unfold(2, geometry.reach(weight_shape)[0], geometry.stride[0])[..., :: geometry.dilation[0]]
    return windows.permute(0, 2, 1, 5, 3, 4).reshape(-1, x.shape[1] * weight_shape[2], *x.shape[3:])


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    if x.dim() == 3:
        return _forward(x[:, :, None], weight[:, :, None], bias, geometry.lifted())[:, :, 0]
    if x.dim() == 5:
        planes = _forward(_slabs(x, weight.shape, geometry), weight.flatten(1, 2), bias, geometry.planar())
        return planes.unflatten(0, (len(x), -1)).transpose(1, 2).contiguous()
    x = memory.contiguous(wrappers.plain(x))
    weight = memory.contiguous(wrappers.plain(weight))
    return _convolve(x, weight, bias, geometry)


def _input_gradient(grad: Tensor, weight: Tensor, size: list[int], geometry: Geometry) -> Tensor:
    """The gradient for an input of this spatial size, which is also a transposed convolution."""
    if grad.dim() == 3:
        return _input_gradient(grad[:, :, None], weight[:, :, None], [1, *size], geometry.lifted())[:, :, 0]
    stride, padding, dilation, groups = geometry
    reach = geometry.reach(weight.shape)
    covered = [(n - 1) * step + width for n, step, width in zip(grad.shape[2:], stride, reach, strict=True)]
    beyond = [n + before - end for n, before, end in zip(size, padding, covered, strict=True)]
    if grad.dim() == 4 and max(reach) == 1 < max(stride) and not any(padding):  # Most of the result is zeros.
        spread = grad.new_zeros([len(grad), weight.shape[1] * groups, *size])
        taken = spread[:, :, : covered[0] : stride[0], : covered[1] : stride[1]]
        taken.copy_(_input_gradient(grad, weight, list(grad.shape[2:]), geometry._replace(stride=[1, 1])))
        return spread
    if grad.dim() == 4 and groups == 1:
        exact = all(after == -before for before, after in zip(padding, beyond, strict=True))
        operands = memory.contiguous(grad), memory.contiguous(weight)
        result = _native(*operands, None, geometry if exact else geometry._replace(padding=[0, 0]), transposed=True)
        return (
            result if exact else _pad(result, [(-before, after) for before, after in zip(padding, beyond, strict=True)])
        )
    # The native transposed kernel has no groups, so this is a plain one, over a gradient with zeros put between.
    if max(stride) > 1:
        spread = grad.new_zeros(
            [*grad.shape[:2], *((n - 1) * s + 1 for n, s in zip(grad.shape[2:], stride, strict=True))]
        )
        spread[(..., *(slice(None, None, step) for step in stride))] = grad
        grad = spread
    amounts = [(w - 1 - before, w - 1 + after) for w, before, after in zip(reach, padding, beyond, strict=True)]
    even = [max(min(pair), 0) for pair in amounts]
    grad = _pad(grad, [(before - both, after - both) for (before, after), both in zip(amounts, even, strict=True)])
    taps = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(3)
    turned = taps.flip(3).reshape(-1, len(weight) // groups, *weight.shape[2:])
    return _forward(grad, turned, None, Geometry([1] * len(size), even, dilation, groups))


def _weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    if x.dim() == 3:
        return _weight_gradient(grad[:, :, None], x[:, :, None], weight[:, :, None], geometry.lifted())[:, :, 0]
    if x.dim() == 5:
        planes = grad.transpose(1, 2).flatten(0, 1)
        slabs = _slabs(x, weight.shape, geometry)
        return _weight_gradient(planes, slabs, weight.flatten(1, 2), geometry.planar()).reshape(weight.shape)
    stride, padding, dilation, groups = geometry
    grad = memory.contiguous(wrappers.plain(grad))
    x = memory.contiguous(wrappers.plain(x))
    axes = zip(x.shape[2:], grad.shape[2:], stride, padding, geometry.reach(weight.shape), strict=True)
    seen = [slice(n if pad else (count - 1) * step + reach) for n, count, step, pad, reach in axes]
    x = x[:, :, seen[0], seen[1]]  # Rows that no window has seen would give taps that the weight does not have.
    (batch, outputs) = grad.shape[:2]
    inputs = weight.shape[1]
    taps = (..., *map(slice, weight.shape[2:]))
    if batch * weight.numel() <= _MAX_PARTIAL:  # Each sample is a group: a small weight alone would not fill the GPU.
        images = x.view(batch * groups, inputs, *x.shape[2:]).transpose(0, 1)
        filters = grad.view(batch * outputs, 1, *grad.shape[2:])
        parts = _convolve(images, filters, None, Geometry(dilation, padding, stride, batch * groups))
        return _over_samples(parts.unflatten(1, (batch, outputs)))[taps]
    images = x.unflatten(1, (groups, inputs)).permute(2, 1, 0, 3, 4).flatten(1, 2)  # The samples are the channels.
    return _convolve(images, grad.transpose(0, 1), None, Geometry(dilation, padding, stride, groups)).transpose(0, 1)[
        taps
    ]


input_gradient = expanded("convolution_input_gradient")(_input_gradient)
weight_gradient = expanded("convolution_weight_gradient")(_weight_gradient)


def _over_samples(parts: Tensor) -> Tensor:
    """Sums (inputs, batch, outputs, height, width) to a weight's shape. A small sum is written in Keras's order."""
    if parts.numel() > SMALL or parts.dtype is not torch.float32:
        return parts.sum(1).transpose(0, 1)
    inputs, _, outputs, *size = parts.shape
    result = buffers.empty((*size, inputs, outputs), parts.dtype, parts.device).permute(3, 2, 0, 1)
    reduction.total(parts.flatten(3), [1], True, out=result.flatten(2).transpose(0, 1)[:, None])
    return result


def _geometry(
    x: Tensor, weight: Tensor, stride: list[int], padding: list[int], dilation: list[int], groups: int
) -> Geometry:
    if computing(x.dtype) not in FLOATS:
        raise Unsupported("DirectML convolves only floats")
    if x.dtype is not weight.dtype or x.dim() != weight.dim() or not 3 <= x.dim() <= 5:
        raise Unsupported("the weight does not match the input")
    rank = x.dim() - 2
    lists = [list(each) * rank if len(each) == 1 else list(each) for each in (stride, padding, dilation)]
    if any(len(each) != rank for each in lists) or min(*stride, *dilation, groups) < 1 or min(padding) < 0:
        raise Unsupported("the stride, padding or dilation is invalid")
    return Geometry(lists[0], lists[1], lists[2], groups)


@kernel(aten.convolution.default)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    """Adds 3-D and grouped transposed convolutions, and corrects `output_padding`."""
    geometry = _geometry(x, weight, stride, padding, dilation, groups)
    inputs = weight.shape[1] * groups
    outputs = len(weight)
    inputs, outputs = (outputs, inputs) if transposed else (inputs, outputs)
    if x.shape[1] != inputs or len(weight) % groups:
        raise Unsupported("the channels do not match")
    if bias is not None and (bias.shape != (outputs,) or bias.dtype is not x.dtype):
        raise Unsupported("the bias does not match")
    axes = list(zip(x.shape[2:], geometry.stride, geometry.padding, geometry.reach(weight.shape), strict=True))
    if not transposed:
        if any(n + 2 * pad < reach for n, _, pad, reach in axes):
            raise Unsupported("the kernel is larger than the input")
        return _forward(x, weight, bias if bias is None else memory.contiguous(bias), geometry)
    extras = list(output_padding) * len(axes) if len(output_padding) == 1 else output_padding
    size = [(n - 1) * step + reach - 2 * pad + extra for (n, step, pad, reach), extra in zip(axes, extras, strict=True)]
    if min(size) < 1 or any(
        not 0 <= e < max(s, d) for e, s, d in zip(extras, geometry.stride, geometry.dilation, strict=True)
    ):
        raise Unsupported("the output's size is invalid")
    result = input_gradient(x, weight, size, geometry)
    return result if bias is None else result + bias.view(-1, *[1] * len(size))


@kernel(aten.convolution_backward.default)
def convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    """Computes only the gradients that are wanted."""
    geometry = _geometry(x, weight, stride, padding, dilation, groups)
    for_x = for_weight = None
    if wanted[0] and transposed:
        for_x = _forward(grad, weight, None, geometry)[(..., *map(slice, x.shape[2:]))]
    elif wanted[0]:
        for_x = input_gradient(grad, weight, list(x.shape[2:]), geometry)
    if wanted[1] and transposed:  # Output padding may leave room for windows that the input does not have.
        axes = zip(grad.shape[2:], x.shape[2:], *geometry[:2], geometry.reach(weight.shape), strict=True)
        x = _pad(x, [(0, (n + 2 * pad - reach) // step + 1 - given) for n, given, step, pad, reach in axes])
        for_weight = weight_gradient(x, grad, weight, geometry)
    elif wanted[1]:
        for_weight = weight_gradient(grad, x, weight, geometry)
    return for_x, for_weight, grad.sum([0, *range(2, grad.dim())]) if wanted[2] else None
