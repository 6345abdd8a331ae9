"""Reading by index. Natively `x[index]` goes through the host, and an index out of range is clamped in silence."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from keras_dml import layout
from keras_dml.dispatch.registry import kernel, shortcut
from keras_dml.ops import bounds
from keras_dml.primitives import movement
from keras_dml.runtime import native
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten
from keras_dml.tensors import buffers, constants, transfer, wrappers
from keras_dml.tensors.buffers import restride


@shortcut(aten.index_select.default, lambda x, dim, index: x.index_select(dim, index).contiguous())
def take(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`index_select`, for an int32 vector that is known to be in range."""
    x = wrappers.plain(x)
    index = wrappers.plain(index)
    result = buffers.empty((*x.shape[:dim], len(index), *x.shape[dim + 1 :]), x.dtype, x.device)
    if x.dim() <= layout.MAX_RANK:
        movement.index_select(x, dim, index, out=result)
    else:
        movement.index_select(x.reshape(layout.around(x.shape, dim)), 1, index, out=in_three(result, dim))
    return result


def in_three(x: Tensor, dim: int) -> Tensor:
    return wrappers.plain(x).reshape(layout.around(x.shape, dim))


@shortcut(aten.gather.default, lambda x, dim, index: x.gather(dim, index.long()).contiguous())
def pick(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`gather`, for int32 indices that are known to be in range and that match x along the other axes."""
    result = buffers.empty(index.shape, x.dtype, x.device)
    movement.gather(in_three(x, dim), 1, in_three(index, dim), out=in_three(result, dim))
    return result


def cropped(x: Tensor, shape: Sequence[int], but: int | None = None) -> Tensor:
    """The corner of x that has this shape, except along one axis."""
    if x.dim() != len(shape) or any(n > x.shape[axis] for axis, n in enumerate(shape) if axis != but):
        raise Unsupported("the index does not fit the tensor")
    return restride(x, [x.shape[axis] if axis == but else n for axis, n in enumerate(shape)], x.stride())


@kernel(aten.index_select.default, note="The indices are checked on the device.")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    if not x.dim() or index.dim() > 1:
        raise Unsupported("the tensor is a scalar, or the index is no vector")
    dim = layout.wrap_axis(dim, x.dim())
    return take(x, dim, bounds.index(index, x.shape[dim], "an index of index_select").view(-1))


@kernel(aten.embedding.default, note="The indices are checked on the device.")
def embedding(weight: Tensor, indices: Tensor, *_: object) -> Tensor:
    if weight.dim() != 2:
        raise Unsupported("the weight is not a matrix")
    rows = bounds.index(indices, len(weight), "an embedding's index")
    return take(weight, 0, rows.reshape(-1)).view(*indices.shape, weight.shape[1])


@kernel(aten.gather.default, note="Any rank, and an index smaller than the tensor.")
def gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    if not x.dim() or index.dtype is not torch.int64:
        raise Unsupported("the tensor is a scalar, or the index is not int64")
    dim = layout.wrap_axis(dim, x.dim())
    return pick(cropped(x, index.shape, dim), dim, bounds.index(index, x.shape[dim], "an index of gather"))


@kernel(aten.take.default, note="Missing natively.")
def take_flat(x: Tensor, index: Tensor) -> Tensor:
    places = bounds.index(index, x.numel(), "an index of take", negative=True)
    return take(x.reshape(-1), 0, places.reshape(-1)).view(index.shape)


class Advanced:
    """What `x[indices]` selects, as rows of x with its indexed axes first."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if not native.is_dml(x) or not given or len(indices) > x.dim():
            raise Unsupported("the tensor is on the CPU, or the indices do not fit it")
        if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
            raise Unsupported("the number of elements that a mask selects is known only on the host")
        if not x.numel() or not all(index.numel() for index in given.values()):
            raise Unsupported("a tensor has no elements")
        axes = list(given)
        self.order = axes + [axis for axis in range(x.dim()) if axis not in given]
        self.rest = [x.shape[axis] for axis in self.order[len(axes) :]]
        self.count = math.prod(x.shape[axis] for axis in axes)
        flat = None
        for axis, index in given.items():
            places = bounds.index(transfer.move(index, x.device), x.shape[axis], "an index", negative=True)
            flat = places if flat is None else flat * x.shape[axis] + places
        assert flat is not None
        self.rows = flat.reshape(-1)
        self.shape = flat.shape
        # As in NumPy, the indexed axes stay in place if they are adjacent, and otherwise come first.
        start = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        self.first = list(range(flat.dim()))
        self.placed = list(range(start, start + flat.dim()))

    def table(self, x: Tensor) -> Tensor:
        return x.permute(self.order).reshape(self.count, -1)


@kernel(aten.index.Tensor, raw=True, note="Integer indices stay on the device.")
def index(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    plan = Advanced(x, indices)
    rows = take(plan.table(x), 0, plan.rows).view([*plan.shape, *plan.rest])
    return rows.movedim(plan.first, plan.placed).contiguous()


@kernel(aten.one_hot.default, differentiable=True, note="torch's own reads the smallest and largest class back.")
def one_hot(x: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes <= 0 or not x.numel() or x.dtype is not torch.int64:
        return aten.one_hot.default.decompose(x, num_classes)
    return (
        bounds.index(x, num_classes, "a class of one_hot")[..., None] == constants.iota(num_classes, x.device)
    ).long()
