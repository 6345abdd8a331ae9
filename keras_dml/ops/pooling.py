"""Max and average pooling. A volume is pooled plane by plane, and then along its depth.

DirectML's pooling is wrong with dilation or a window that overhangs, and has no divisor. Those go to `axis_pooling`.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from keras_dml.dispatch.registry import kernel
from keras_dml.ops import axis_pooling, windows
from keras_dml.ops.elementwise import cast, in_float32
from keras_dml.ops.indexing import cropped, pick, take
from keras_dml.ops.windows import Ints, Slide
from keras_dml.primitives import pools
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten
from keras_dml.tensors import buffers, memory
from keras_dml.torch_compat import OpOverloadPacket


class Pool(NamedTuple):
    """A window that DirectML can slide."""

    size: list[int]
    stride: list[int]
    padding: list[int]

    def output(self, x: Tensor) -> list[int]:
        rank = len(self.size)
        axes = zip(x.shape[-rank:], *self, strict=True)
        return [*x.shape[:-rank], *((n + 2 * pad - size) // step + 1 for n, size, step, pad in axes)]

    def planes(self) -> "Pool":
        return Pool(*(each[1:] for each in self))

    def depth(self) -> "Pool":
        return Pool([self.size[0], 1], [self.stride[0], 1], [self.padding[0], 0])


def _slides(x: Tensor, rank: int, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil: bool) -> list[Slide]:
    if x.dim() not in (rank + 1, rank + 2):
        raise Unsupported("the window does not suit the input")
    options = size, stride or size, padding, dilation
    size, stride, padding, dilation = (list(each) * rank if len(each) == 1 else each for each in options)
    slides = windows.slides(x.shape[-rank:], size, stride, padding, dilation, ceil)
    if any(slide.padding > slide.size // 2 for slide in slides):
        raise Unsupported("the padding is more than half of the window")
    return slides


def _is_native(slides: list[Slide]) -> bool:
    return all(slide.dilation == 1 and not slide.is_ragged for slide in slides)


def _pool(slides: list[Slide]) -> Pool:
    return Pool([each.size for each in slides], [each.stride for each in slides], [each.padding for each in slides])


def _images(x: Tensor) -> Tensor:
    return memory.contiguous(x).view(1, -1, *x.shape[-2:]) if x.dim() != 4 else memory.contiguous(x)


def _keys(x: Tensor) -> Tensor:
    """Images in x's order. The native search starts from the lowest float, so negative numbers are halved."""
    return aten.leaky_relu(_images(x), 0.5)


def _columns(x: Tensor) -> Tensor:
    """A volume as images whose rows are its planes."""
    return x.flatten(-2)


def _averaged(x: Tensor, pool: Pool, with_padding: bool) -> Tensor:
    if len(pool.size) == 3:
        planes = _averaged(x, pool.planes(), with_padding)
        return _averaged(_columns(planes), pool.depth(), with_padding).view(pool.output(x))
    result = buffers.empty(pool.output(x), x.dtype, x.device)
    pools.avg_pool(_images(x), *pool, False, with_padding, None, out=_images(result))
    return result


def _spread(grad: Tensor, shape: Ints, pool: Pool, with_padding: bool) -> Tensor:
    """The gradient of `_averaged`, for an input of this shape."""
    if len(pool.size) == 3:
        grad_of_planes = _spread(_columns(grad), (*shape[:-2], math.prod(grad.shape[-2:])), pool.depth(), with_padding)
        return _spread(grad_of_planes.unflatten(-1, grad.shape[-2:]), shape, pool.planes(), with_padding)
    result = buffers.empty(shape, grad.dtype, grad.device)
    pools.avg_pool_gradient(
        _images(grad), _images(result), *pool, False, with_padding, None, grad_input=_images(result)
    )
    return result


def _largest(x: Tensor, pool: Pool) -> tuple[Tensor, Tensor]:
    """The keys of the maxima, NaN aside, and their places as int32."""
    if len(pool.size) == 3:
        planes, within = _largest(x, pool.planes())
        values, places = _largest(_columns(planes), pool.depth())
        depth = places // (planes.shape[-2] * planes.shape[-1])
        places = depth * (x.shape[-2] * x.shape[-1]) + pick(_columns(within), x.dim() - 3, depth)
        return values.view(pool.output(x)), places.view(pool.output(x))
    values, places = _native_largest(x, pool)
    return values, _within_plane(places, x)


def _native_largest(x: Tensor, pool: Pool) -> tuple[Tensor, Tensor]:
    """The keys of the maxima in images, and their places counted across all planes, as int32."""
    values, places = (buffers.empty(pool.output(x), dtype, x.device) for dtype in (x.dtype, torch.int64))
    pools.max_pool(_keys(x), *pool, [1, 1], False, out=_images(values), indices=_images(places))
    return values, cast(places, torch.int32)  # Only their low halves have been written.


def _within_plane(places: Tensor, x: Tensor) -> Tensor:
    return places % (x.shape[-2] * x.shape[-1])


def _routed(grad: Tensor, x: Tensor, pool: Pool) -> Tensor:
    """The gradient of `_largest`. DirectML finds the maxima again."""
    if len(pool.size) == 3:
        planes = _largest(x, pool.planes())[0]
        return _routed(_routed(_columns(grad), _columns(planes), pool.depth()).view(planes.shape), x, pool.planes())
    result = buffers.empty(x.shape, x.dtype, x.device)
    grad = _images(grad)
    pools.max_pool_gradient(grad, _keys(x), *pool, [1, 1], False, grad, grad_input=_images(result))
    return result


def _register_maximum(rank: int, forward: OpOverloadPacket, backward: OpOverloadPacket) -> None:
    @kernel(forward.default, note="NaN is kept. Without dilation or ceil_mode, its index may be a number's.")
    @in_float32
    def max_pool(
        x: Tensor, size: Ints, stride: Ints = (), padding: Ints = (0,), dilation: Ints = (1,), ceil_mode: bool = False
    ) -> tuple[Tensor, Tensor]:
        slides = _slides(x, rank, size, stride, padding, dilation, ceil_mode)
        if not _is_native(slides):
            return axis_pooling.maxima(x, slides)
        pool = _pool(slides)
        x = memory.contiguous(x)
        # The native maximum of a window of -inf is the lowest finite float.
        if rank == 2:
            across = _native_largest(x, pool)[1]
            values = take(x.view(-1), 0, across.view(-1))
            places = _within_plane(across, x)
        else:
            places = _largest(x, pool)[1]
            planes = x.flatten(-rank)
            values = pick(planes, planes.dim() - 1, places.flatten(-rank))
        return values.view(places.shape) + _averaged(x.sigmoid(), pool, True) * -0.0, cast(places, torch.int64)

    @kernel(backward.default, note="The maxima are found again, in float32.")
    @in_float32
    def max_pool_backward(
        grad: Tensor, x: Tensor, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool, _: Tensor
    ) -> Tensor:
        slides = _slides(x, rank, size, stride, padding, dilation, ceil_mode)
        return _routed(grad, x, _pool(slides)) if _is_native(slides) else axis_pooling.routed(grad, x, slides)


def _register_average(rank: int, forward: OpOverloadPacket, backward: OpOverloadPacket) -> None:
    @kernel(forward.default, note="Native, or with an overhanging window or a divisor, a sum for each axis.")
    @in_float32
    def avg_pool(
        x: Tensor,
        size: Ints,
        stride: Ints = (),
        padding: Ints = (0,),
        ceil_mode: bool = False,
        with_padding: bool = True,
        divisor: int | None = None,
    ) -> Tensor:
        slides = _slides(x, rank, size, stride, padding, (1,), ceil_mode)
        if _is_native(slides) and divisor is None:
            return _averaged(x, _pool(slides), with_padding)
        divisors = axis_pooling.divisors(slides, with_padding, divisor, x.device)
        return axis_pooling.sums(x, slides) / divisors

    @kernel(backward.default, note="Native, in float32.")
    @in_float32
    def avg_pool_backward(
        grad: Tensor,
        x: Tensor,
        size: Ints,
        stride: Ints,
        padding: Ints,
        ceil_mode: bool,
        with_padding: bool,
        divisor: int | None,
    ) -> Tensor:
        slides = _slides(x, rank, size, stride, padding, (1,), ceil_mode)
        pool = _pool(slides)
        if _is_native(slides) and divisor is None:
            return _spread(grad, x.shape, pool, with_padding)
        # Over an input that is long enough for every window, DirectML divides by the number of taps.
        shares = grad * (math.prod(pool.size) / axis_pooling.divisors(slides, with_padding, divisor, x.device))
        longer = *x.shape[:-rank], *(slide.length + slide.overhang for slide in slides)
        return memory.contiguous(cropped(_spread(shares, longer, pool, True), x.shape))


_register_maximum(2, aten.max_pool2d_with_indices, aten.max_pool2d_with_indices_backward)
_register_maximum(3, aten.max_pool3d_with_indices, aten.max_pool3d_with_indices_backward)
_register_average(2, aten.avg_pool2d, aten.avg_pool2d_backward)
_register_average(3, aten.avg_pool3d, aten.avg_pool3d_backward)
