"""Sums, means, extremes and norms over any axes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from keras_dml import layout
from keras_dml.dispatch.registry import kernel, shortcut
from keras_dml.layout import Shape
from keras_dml.ops import division
from keras_dml.ops.elementwise import FLOATS, SMALL, cast, computing, in_float32
from keras_dml.ops.indexing import in_three
from keras_dml.ops.wide import comparable
from keras_dml.primitives import reduction
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten
from keras_dml.tensors import buffers, constants, memory, wrappers
from keras_dml.tensors.buffers import restride
from keras_dml.tensors.constants import Number

Dims = Sequence[int] | int | None
_FEW_ROWS = 256
_LONG_SCAN = 4096
_FEW_TERMS = 8  # A native sum of fewer may be -0.0. The CPU's starts from 0.0.


def axes_of(x: Tensor, dims: Dims) -> Shape:
    """The axes to reduce, sorted. None given means all."""
    dims = [dims] if isinstance(dims, int) else dims
    if not dims:
        return tuple(range(x.dim()))
    axes = {layout.wrap_axis(dim, x.dim()) for dim in dims}
    if len(axes) < len(dims):
        raise Unsupported("an axis is repeated")
    return tuple(sorted(axes)) if x.dim() else ()


@functools.lru_cache(4096)
def _plan(shape: Shape, strides: Shape, axes: Shape) -> tuple[Shape, Shape, Shape, list[int]]:
    """The input's sizes and strides in few axes, the result's sizes, and the axes to reduce."""
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    following = iter(kept)  # Memory order, except that the kept axes keep theirs, so the result is contiguous.
    order = [axis if axis in axes else next(following) for axis in layout.memory_order(shape, strides)]
    packed = layout.packed([1 if axis in axes else size for axis, size in enumerate(shape)])
    result = [0 if axis in axes else step for axis, step in enumerate(packed)]
    sizes, (steps, outward) = layout.coalesce(shape, [strides, result], order)
    reduced = [axis for axis, step in enumerate(outward) if not step]
    return sizes, steps, tuple(1 if axis in reduced else size for axis, size in enumerate(sizes)), reduced


def reduce(run: Callable[..., Any], x: Tensor, axes: Shape, keepdim: bool) -> Tensor:
    """Run a native reduction over a plain tensor of any rank and layout."""
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]
    sizes, steps, outer, reduced = _plan(x.shape, x.stride(), axes)
    if len(sizes) > layout.MAX_RANK or not reduced:
        x = memory.contiguous(x.permute([axis for axis in range(x.dim()) if axis not in axes] + list(axes)))
        count = math.prod(shape)
        sizes = (count, x.numel() // count)
        outer = (count, 1)
        reduced = [1]
        steps = layout.packed(sizes)
    result = buffers.empty(outer, x.dtype, x.device)
    run(restride(x, sizes, steps), reduced, True, out=result)
    return restride(result, shape, layout.packed(shape))


def _accumulator(x: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, torch.dtype]:
    """x in the dtype to add it up in, and the result's dtype."""
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    work = torch.float32 if dtype is torch.float16 else computing(dtype)
    return cast(cast(x, dtype), work), dtype


@kernel(aten.sum.dim_IntList, note="Any rank and dtype; float16 is summed in float32.")
def total(x: Tensor, dims: Dims, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    x, dtype = _accumulator(x, dtype)
    axes = axes_of(x, dims)
    if axes == (0,) and x.dim() == 2 and x.dtype is torch.float32 and len(x) <= _FEW_ROWS and x.numel() <= SMALL:
        # A bias's gradient. The native sum takes two dispatches, where a product can take one.
        ones = constants.table("ones", x.device, lambda: torch.ones(1, _FEW_ROWS, dtype=x.dtype, device="cpu"))
        row = torch.mm(restride(ones, (1, len(x)), (len(x), 1)), x)
        return cast(row if keepdim else restride(row, x.shape[1:], (1,)), dtype)
    result = reduce(reduction.total, x, axes, keepdim)
    if x.is_floating_point() and 1 < x.numel() < _FEW_TERMS * result.numel():
        result = result + 0.0
    return cast(result, dtype)


@kernel(aten.nansum.default, note="Missing natively.")
def nansum(x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    return total(x.masked_fill(x.isnan(), 0), dims, keepdim, dtype)


@kernel(aten.mean.dim, note="Any rank; float16 is summed in float32. A whole mean is exact.")
def mean(x: Tensor, dims: Dims, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    if not (dtype or x.dtype).is_floating_point:
        raise Unsupported("integers have no mean")
    x, dtype = _accumulator(x, dtype)
    count = math.prod(x.shape[axis] for axis in axes_of(x, dims))
    if dtype is torch.float16 or count.bit_count() == 1 or division.is_rough():
        return cast(reduce(reduction.mean, x, axes_of(x, dims), keepdim), dtype)
    return division.quotient(reduce(reduction.total, x, axes_of(x, dims), keepdim), count, dtype, x.device)


def _halving_product(x: Tensor, axes: Shape, keepdim: bool) -> Tensor:
    """Multiply one half of an axis by the other, until one element is left."""
    (axis,) = axes
    while (count := x.shape[axis]) > 1:
        if count % 2:
            x = torch.cat([x, torch.ones_like(x.narrow(axis, 0, 1))], axis)
        x = torch.mul(*x.chunk(2, axis))
    return (x if keepdim else x.squeeze(axis)).clone(memory_format=torch.contiguous_format)


@kernel(aten.prod.default, aten.prod.dim_int, note="Integers are multiplied in pairs: natively it is inexact.")
def prod(x: Tensor, dim: int | None = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    x, dtype = _accumulator(x, dtype)
    y = x.reshape(-1) if dim is None or not x.dim() else x
    axes = axes_of(y, dim if x.dim() else None)
    if dtype not in FLOATS:
        return cast(_halving_product(y, axes, keepdim and x.dim() > 0), dtype)
    return cast(
        reduce(lambda z, dims, keep, out: reduction.prod(z, dims[0], keep, out=out), y, axes, keepdim and x.dim() > 0),
        dtype,
    )


@kernel(aten.cumsum.default, note="The native kernel rejects bool and int32.")
def cumsum(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x, dtype = _accumulator(x, dtype)
    dim = layout.wrap_axis(dim, x.dim())
    rows = in_three(x, dim) if x.dim() else x.view(1, 1, 1)
    return cast(_scanned(rows).reshape(x.shape), dtype)


def _scanned(rows: Tensor) -> Tensor:
    """Running sums along the second of three axes. DirectML gives each to one thread, so a few long ones are cut up."""
    outer, length, inner = rows.shape
    if length < _LONG_SCAN or outer * inner > length or not rows.is_floating_point():
        result = buffers.empty(rows.shape, rows.dtype, rows.device)
        reduction.cumsum(wrappers.plain(rows), 1, out=result)
        return result
    side = math.isqrt(length)
    parts = _scanned(torch.constant_pad_nd(rows, [0, 0, 0, -length % side]).reshape(-1, side, inner))
    parts = parts.view(outer, -1, side, inner)
    before = _scanned(torch.constant_pad_nd(parts[:, :-1, -1], [0, 0, 1, 0]))
    return (parts + before[:, :, None]).view(outer, -1, inner)[:, :length].contiguous()


def largest_number(x: Tensor, axes: Shape, keepdim: bool) -> Tensor:
    """The native maximum of a plain tensor, which passes over NaN."""
    return reduce(reduction.amax, x, axes, keepdim)


def _has_one_term(x: Tensor, axes: Shape) -> bool:
    return all(x.shape[axis] == 1 for axis in axes)


def _only_term(x: Tensor, axes: Shape, keepdim: bool) -> Tensor:
    """A reduction over axes of size 1, as over a batch of one. It is a copy."""
    return (x if keepdim else x.squeeze(axes)).clone(memory_format=torch.contiguous_format)


@kernel(aten.amax.default, note="NaN is kept.")
def amax(x: Tensor, dims: Dims = (), keepdim: bool = False) -> Tensor:
    axes = axes_of(x, dims)
    wide = cast(x, computing(x.dtype))
    if x.dtype is torch.int64 and _has_one_term(x, axes):
        return _only_term(wide, axes, keepdim)
    result = comparable(largest_number(comparable(wide), axes, keepdim))
    if x.dtype is torch.int64:  # The native search starts from a value that is not the lowest in its own order.
        lowest = torch.iinfo(x.dtype).min
        shifted = comparable(largest_number(comparable(wide + lowest), axes, keepdim)) + lowest
        result = torch.where(result == lowest + 2**31, shifted, result)
    if x.is_floating_point():  # The sigmoid is finite for all but NaN, so this adds NaN or nothing.
        result = result + (total(wide.sigmoid(), axes, keepdim, torch.float32) * -0.0).to(x.dtype)
    return cast(result, x.dtype)


def reversed_order(x: Tensor) -> Tensor:
    """A map that is its own inverse, and turns the smallest into the largest without overflow."""
    return -x if x.is_floating_point() else ~x


@kernel(aten.amin.default, note="NaN is kept.")
def amin(x: Tensor, dims: Dims = (), keepdim: bool = False) -> Tensor:
    return reversed_order(amax(reversed_order(x), dims, keepdim))


kernel(aten.max.default, note="NaN is kept.")(lambda x: amax(x))
kernel(aten.min.default, note="NaN is kept.")(lambda x: amin(x))


def _quantifier(every: bool) -> Callable[..., Tensor]:
    def quantify(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        """A maximum. The native kernel goes through the host."""
        truth = cast(x, torch.bool)
        if isinstance(dims, int) or dims is None or dims:
            axes = axes_of(x, dims)
            if _has_one_term(x, axes):
                truth = _only_term(truth, axes, keepdim)
            else:
                truth = largest_number(cast(~truth if every else truth, torch.int32), axes, keepdim) == int(not every)
        return truth.to(torch.uint8 if x.dtype is torch.uint8 else torch.bool, copy=truth is x)

    return quantify


kernel(aten.all.default, aten.all.dim, aten.all.dims)(_quantifier(every=True))
kernel(aten.any.default, aten.any.dim, aten.any.dims)(_quantifier(every=False))


@kernel(aten.count_nonzero.dim_IntList, note="Missing natively.")
def count_nonzero(x: Tensor, dims: Dims) -> Tensor:
    return total(cast(x, torch.bool), dims)


@shortcut(aten.linalg_vector_norm.default, lambda x, axes, keepdim: torch.linalg.vector_norm(x, 2, axes, keepdim))
def length(x: Tensor, axes: Shape, keepdim: bool) -> Tensor:
    """The Euclidean norm of a float32 tensor, in one pass."""
    return reduce(lambda y, dims, keep, out: reduction.norm(y, 2, dims, keep, out=out), x, axes, keepdim)


@kernel(aten.linalg_vector_norm.default)
def vector_norm(
    x: Tensor, order: Number = 2, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    """A formula for each order. The native kernel is wrong for orders other than 1 and 2."""
    if dtype not in (None, x.dtype):
        raise Unsupported("the dtype changes")

    def norm(y: Tensor) -> Tensor:
        if order == 2:
            return length(y, axes_of(y, dims), keepdim)
        if math.isinf(order):
            return (amax if order > 0 else amin)(y.abs(), dims, keepdim)
        if order == 0:
            return total(y != 0, dims, keepdim, y.dtype)
        return total(y.abs() ** order, dims, keepdim) ** (1 / order)

    return in_float32(norm)(x)


@kernel(aten.var_mean.correction, note="Natively, the variance of a whole tensor ignores the correction.")
@in_float32
def var_mean(
    x: Tensor, dims: Dims = None, correction: Number | None = None, keepdim: bool = False
) -> tuple[Tensor, ...]:
    axes = axes_of(x, dims)
    freedom = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    if freedom <= 0:
        raise Unsupported("there are no degrees of freedom")
    centre = reduce(reduction.mean, x, axes, True)
    deviation = x - centre
    variance = reduce(reduction.total, deviation * deviation, axes, keepdim) / freedom
    return variance, centre.view(variance.shape)


@kernel(aten.std_mean.correction, note="As var_mean.")
@in_float32
def std_mean(x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, centre = var_mean(x, *args, **kwargs)
    return variance.sqrt(), centre


kernel(aten.var.correction, note="As var_mean.")(lambda *args, **kwargs: var_mean(*args, **kwargs)[0])
kernel(aten.std.correction, note="As var_mean.")(lambda *args, **kwargs: std_mean(*args, **kwargs)[0])


@kernel(aten.trace.default, note="Missing natively.")
def trace(x: Tensor) -> Tensor:
    if x.dim() != 2 or x.dtype is torch.bool:
        raise Unsupported("it is not a matrix of numbers")
    return total(x.diagonal(), None)
