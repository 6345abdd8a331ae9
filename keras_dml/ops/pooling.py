"""Max and average pooling. A volume is pooled plane by plane, and then along its depth."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keras_dml.dispatch.registry import kernel
from keras_dml.ops.elementwise import cast, in_float32
from keras_dml.ops.indexing import pick, take
from keras_dml.primitives import pools
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten
from keras_dml.tensors import buffers, memory

Ints = Sequence[int]


class Pool(NamedTuple):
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


def _pool(x: Tensor, rank: int, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool) -> Pool:
    pool = Pool(*(list(each) * rank if len(each) == 1 else list(each) for each in (size, stride or size, padding)))
    if (
        x.dim() not in (rank + 1, rank + 2)
        or any(len(each) != rank for each in pool)
        or min(pool.size + pool.stride) < 1
    ):
        raise Unsupported("the window does not suit the input")
    if min(pool.output(x)) < 1 or any(not 0 <= pad <= n // 2 for pad, n in zip(pool.padding, pool.size, strict=True)):
        raise Unsupported("the window does not suit the input")
    ragged = any((n + 2 * pad - width) % step for n, width, step, pad in zip(x.shape[-rank:], *pool, strict=True))
    if (ceil_mode and ragged) or set(dilation) != {1}:
        raise Unsupported("DirectML's pooling is wrong with ceil_mode or dilation")
    return pool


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


def _spread(grad: Tensor, x: Tensor, pool: Pool, with_padding: bool) -> Tensor:
    """The gradient of `_averaged`. Only x's shape is used."""
    if len(pool.size) == 3:
        planes = buffers.empty(pool.planes().output(x), x.dtype, x.device)
        grad = _spread(_columns(grad), _columns(planes), pool.depth(), with_padding).view(planes.shape)
        return _spread(grad, x, pool.planes(), with_padding)
    result = buffers.empty(x.shape, x.dtype, x.device)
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
    result, grad = buffers.empty(x.shape, x.dtype, x.device), _images(grad)
    pools.max_pool_gradient(grad, _keys(x), *pool, [1, 1], False, grad, grad_input=_images(result))
    return result


def _register(rank: int, maximum: Any, maximum_backward: Any, average: Any, average_backward: Any) -> None:
    @kernel(maximum.default, note="NaN is kept, and the indices count within a plane.")
    @in_float32
    def max_pool(
        x: Tensor, size: Ints, stride: Ints = (), padding: Ints = (0,), dilation: Ints = (1,), ceil_mode: bool = False
    ) -> tuple[Tensor, Tensor]:
        pool, x = _pool(x, rank, size, stride, padding, dilation, ceil_mode), memory.contiguous(x)
        # The native maximum of a window of -inf is the lowest finite float.
        if rank == 2:
            across = _native_largest(x, pool)[1]
            values, places = take(x.view(-1), 0, across.view(-1)), _within_plane(across, x)
        else:
            places, planes = _largest(x, pool)[1], x.flatten(-rank)
            values = pick(planes, planes.dim() - 1, places.flatten(-rank))
        return values.view(places.shape) + _averaged(x.sigmoid(), pool, True) * -0.0, cast(places, torch.int64)

    @kernel(maximum_backward.default, note="Native, in float32.")
    @in_float32
    def max_pool_backward(grad: Tensor, x: Tensor, *window: Any) -> Tensor:
        return _routed(grad, x, _pool(x, rank, *window[:5]))

    @kernel(average.default, note="Without ceil_mode or a divisor.")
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
        return _averaged(x, _undivided(divisor, _pool(x, rank, size, stride, padding, (1,), ceil_mode)), with_padding)

    @kernel(average_backward.default, note="Without ceil_mode or a divisor.")
    @in_float32
    def avg_pool_backward(grad: Tensor, x: Tensor, size: Ints, stride: Ints, padding: Ints, *options: Any) -> Tensor:
        ceil_mode, with_padding, divisor = options
        pool = _undivided(divisor, _pool(x, rank, size, stride, padding, (1,), ceil_mode))
        return _spread(grad, x, pool, with_padding)


def _undivided(divisor: int | None, pool: Pool) -> Pool:
    if divisor is not None:
        raise Unsupported("DirectML's pooling has no divisor_override")
    return pool


_register(
    2, aten.max_pool2d_with_indices, aten.max_pool2d_with_indices_backward, aten.avg_pool2d, aten.avg_pool2d_backward
)
_register(
    3, aten.max_pool3d_with_indices, aten.max_pool3d_with_indices_backward, aten.avg_pool3d, aten.avg_pool3d_backward
)
