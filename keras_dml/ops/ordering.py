"""Sorting, and the places of extremes. As on the CPU, NaN counts as the most extreme value and the first tie wins."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from keras_dml import layout
from keras_dml.dispatch.registry import kernel
from keras_dml.ops.elementwise import apply, cast, computing, constant, select
from keras_dml.ops.indexing import in_three, pick
from keras_dml.ops.reductions import largest_number, reversed_order
from keras_dml.ops.wide import comparable
from keras_dml.primitives import pointwise, reduction
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten
from keras_dml.tensors import buffers


def _key(x: Tensor) -> Tensor:
    """Values that the device orders as the CPU orders x, NaN aside."""
    x = cast(x, torch.float32 if x.dtype is torch.float16 else computing(x.dtype))
    return x if x.is_floating_point() else comparable(x)


def _ranks(x: Tensor, is_largest: Tensor) -> Tensor:
    """2 for NaN, 1 for the largest numbers, and 0 for the rest. No float is left over to stand for NaN itself."""
    return select(x.isnan(), constant(2, x), cast(is_largest, x.dtype))


def _place_of_largest(x: Tensor, dim: int) -> Tensor:
    """The place of the largest value along an axis, as int32, with the axis kept."""
    key = _key(x)
    if key.is_floating_point():
        key = _ranks(key, key == largest_number(key, (dim,), keepdim=True))
    rows = in_three(key, dim)
    places = buffers.empty((rows.shape[0], 1, rows.shape[2]), torch.int32, x.device)
    reduction.argmax(rows, 1, True, out=places)
    return places.view(*x.shape[:dim], 1, *x.shape[dim + 1 :])


def _arg(largest: bool) -> Callable[..., Tensor]:
    def arg(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        """The place of the first extreme. The native kernel passes over NaN."""
        if x.dtype is torch.bool:
            raise Unsupported("bool has no argmax")
        y = x if largest else reversed_order(x)
        axis = layout.wrap_axis(dim or 0, x.dim())
        if dim is None or not x.dim():
            return cast(_place_of_largest(y.reshape(-1), 0), torch.int64).view([1] * x.dim() * keepdim)
        places = cast(_place_of_largest(y, axis), torch.int64)
        return places if keepdim else places.squeeze(axis)

    return arg


def _with_places(largest: bool) -> Callable[..., tuple[Tensor, ...]]:
    def extreme(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
        """The first extreme and its place. The native kernel passes over NaN."""
        if not x.dim():
            raise Unsupported("the tensor is a scalar")
        dim = layout.wrap_axis(dim, x.dim())
        places = _place_of_largest(x if largest else reversed_order(x), dim)
        return tuple(y if keepdim else y.squeeze(dim) for y in (pick(x, dim, places), cast(places, torch.int64)))

    return extreme


kernel(aten.argmax.default)(_arg(largest=True))
kernel(aten.argmin.default)(_arg(largest=False))
kernel(aten.max.dim)(_with_places(largest=True))
kernel(aten.min.dim)(_with_places(largest=False))


def ordered(key: Tensor, dim: int, count: int, descending: bool) -> tuple[Tensor, Tensor]:
    """The first `count` values in order, and their places as int32. Ties keep their order."""
    rows = in_three(key, dim)
    shape = (*key.shape[:dim], count, *key.shape[dim + 1 :])
    values, places = (buffers.empty(shape, dtype, key.device) for dtype in (key.dtype, torch.int64))
    reduction.topk(rows, count, 1, descending, True, values=in_three(values, dim), indices=in_three(places, dim))
    return values, cast(places, torch.int32)  # Only their low halves have been written.


@kernel(aten.topk.default, note="Any rank and dtype; NaN sorts last.")
def topk(x: Tensor, count: int, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> tuple[Tensor, Tensor]:
    if x.dtype is torch.bool:
        raise Unsupported("bool has no topk")
    return _leading(x, count, dim, largest)


def _leading(x: Tensor, count: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    if not x.dim() or not 0 < count <= x.shape[dim]:
        raise Unsupported("the tensor is a scalar, or k is out of range")
    dim = layout.wrap_axis(dim, x.dim())
    key = _key(x)
    if not key.is_floating_point():
        places = ordered(key, dim, count, largest)[1]
    else:  # NaN is sorted as infinity, and -0.0 as 0.0. A second sort, of ranks, then orders the infinite places.
        values, places = ordered(apply(pointwise.minimum, key, constant(math.inf, key)) + 0.0, dim, count, largest)
        places = select(values == math.inf, ordered(_ranks(key, key == math.inf), dim, count, largest)[1], places)
    return pick(x, dim, places), cast(places, torch.int64)


@kernel(aten.sort.stable, note="Always stable; NaN sorts last.")
def sort(x: Tensor, stable: bool | None = None, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    return _leading(x, x.shape[dim] if x.dim() else 1, dim, descending)


@kernel(aten.searchsorted.Tensor, note="Counts the boundaries below each value, so it is for short lists.")
def searchsorted(
    edges: Tensor,
    x: Tensor,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    if edges.dim() != 1 or sorter is not None or side not in (None, "right", "right" if right else "left"):
        raise Unsupported("the boundaries are not one sorted vector, or the side is invalid")
    if edges.numel() * x.numel() > 1 << 26:
        raise Unsupported("comparing every value with every boundary would take too much device memory")
    if (dtype := torch.result_type(x, edges)) is torch.bool:
        raise Unsupported("bool cannot be searched")
    edges = cast(edges, dtype)
    x = cast(x, dtype)[..., None]
    above = edges > x if right or side == "right" else edges >= x  # So NaN goes last, as on the CPU.
    return cast(len(edges) - above.sum(-1, dtype=torch.int32), torch.int32 if out_int32 else torch.int64)


@kernel(aten.bucketize.Tensor, note="As searchsorted.")
def bucketize(x: Tensor, edges: Tensor, out_int32: bool = False, right: bool = False) -> Tensor:
    return searchsorted(edges, x, out_int32, right)
