"""Writing by index."""

import torch
from torch import Tensor

from keras_dml import layout
from keras_dml.dispatch.registry import kernel, shortcut
from keras_dml.ops import bounds
from keras_dml.ops.elementwise import Operand, apply, cast, constant, select
from keras_dml.ops.indexing import Advanced, cropped, in_three, pick, take
from keras_dml.ops.ordering import ordered
from keras_dml.ops.segments import summed_rows
from keras_dml.primitives import movement, pointwise, slices
from keras_dml.primitives.base import expanded
from keras_dml.runtime import native
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten
from keras_dml.tensors import buffers, constants, memory, transfer, wrappers
from keras_dml.tensors.constants import Number


@shortcut(aten.scatter.src, lambda x, dim, index, source: x.scatter(dim, index.long(), source).contiguous())
def put(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """`scatter`, for int32 indices that are known to be in range and that match x along the other axes."""
    if index.shape[dim] > x.shape[dim]:  # torch-directml refuses an index that is longer than the tensor.
        longer = torch.cat([x, source.narrow(dim, 0, index.shape[dim] - x.shape[dim])], dim)
        return memory.contiguous(put(longer, dim, index, source).narrow(dim, 0, x.shape[dim]))
    result = buffers.empty(x.shape, x.dtype, x.device)
    movement.scatter(in_three(x, dim), 1, in_three(index, dim), in_three(source, dim), out=in_three(result, dim))
    return result


def _with_last_values(index: Tensor, dim: int, size: int, source: Tensor) -> Tensor:
    """`source`, in which every repeat of an index has the value of the last: the one that the CPU keeps.

    The device writes in no fixed order. `index` has source's shape, or is a vector for its rows.
    """
    count = index.shape[dim]
    if count == 1 or not source.stride(dim):
        return source
    rising, order = ordered(index, dim, count, descending=False)
    unused = constant(size, index)
    following = torch.cat([rising.narrow(dim, 1, count - 1), unused.expand(rising.narrow(dim, 0, 1).shape)], dim)
    slots = unused.expand(*index.shape[:dim], size + 1, *index.shape[dim + 1 :])
    last = pick(put(slots, dim, torch.where(rising == following, unused, rising), order), dim, index)
    return pick(source, dim, last) if index.dim() == source.dim() else take(source, dim, last)


def _overwritten(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return put(x, dim, index, _with_last_values(index, dim, x.shape[dim], source))


def _added(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    outer, length, inner = layout.around(x.shape, dim)
    if index.shape[dim] == 1:  # No index can repeat.
        return put(x, dim, index, pick(x, dim, index) + source)
    places = in_three(index, dim)
    if outer > 1 or inner > 1:
        starts = constants.iota(outer, x.device).view(-1, 1, 1) * (length * inner) + constants.iota(inner, x.device)
        places = places * inner + starts
    return x + summed_rows(places.reshape(-1), source.reshape(-1, 1), x.numel()).view(x.shape)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Operand, accumulate: bool) -> Tensor:
    if not x.dim() or index.dtype is not torch.int64 or getattr(source, "dtype", x.dtype) is not x.dtype:
        raise Unsupported("the tensor is a scalar, or the dtypes do not match")
    dim = layout.wrap_axis(dim, x.dim())
    part = cropped(x, index.shape, dim)
    values = cropped(source, index.shape) if isinstance(source, Tensor) else x.new_full((), source).expand(index.shape)
    result = (_added if accumulate else _overwritten)(
        part, dim, bounds.index(index, x.shape[dim], "an index of scatter"), values
    )
    if part.shape == x.shape:
        return result
    whole = memory.clone(x)
    memory.copy(cropped(whole, part.shape), result)
    return whole


@kernel(aten.scatter.src, aten.scatter.value)
def scatter(x: Tensor, dim: int, index: Tensor, source: Operand) -> Tensor:
    """A scatter in which the last of repeated indices wins.
    The native kernel rejects an index that is smaller than the tensor.
    """
    return _scatter(x, dim, index, source, accumulate=False)


@kernel(aten.scatter_add.default)
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """A sum of sorted rows. The native kernel keeps one of repeated indices, which makes gather's gradient wrong."""
    return _scatter(x, dim, index, source, accumulate=True)


def _put_rows(table: Tensor, index: Tensor, rows: Tensor, accumulate: bool) -> Tensor:
    if accumulate:
        return table + summed_rows(index, rows, len(table))
    return put(table, 0, index[:, None].expand(rows.shape), _with_last_values(index, 0, len(table), rows))


@expanded(slices.UPDATE, fused=slices.update_fused)
def _update_slice(x: Tensor, dim: int, index: Tensor, source: Tensor, places: Tensor) -> Tensor:
    """One slice replaced, as in a cache of keys. Unlike a scatter, it can be fused."""
    is_chosen = apply(pointwise.eq, places, index, dtype=torch.bool)
    return select(is_chosen.view(-1, *[1] * (x.dim() - dim - 1)), source, x)


def _along(x: Tensor, dim: int, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    if not x.dim() or index.dim() > 1 or source.dtype is not x.dtype:
        raise Unsupported("the tensor is a scalar, or the arguments do not match it")
    dim = layout.wrap_axis(dim, x.dim())
    if source.shape != (*x.shape[:dim], index.numel(), *x.shape[dim + 1 :]):
        raise Unsupported("the source does not match the index")
    places = bounds.index(index, x.shape[dim], "an index").view(-1)
    if len(places) == 1 and not accumulate:
        given = map(wrappers.plain, (x, places, source, constants.iota(x.shape[dim], x.device)))
        return memory.contiguous(_update_slice(next(given), dim, *given))
    moved = x.movedim(dim, 0)
    rows = source.movedim(dim, 0).reshape(len(places), -1)
    result = _put_rows(moved.reshape(len(moved), -1), places, rows, accumulate)
    return result.reshape(moved.shape).movedim(0, dim).contiguous()


@kernel(aten.index_add.default, note="Missing natively, though it is index_select's gradient.")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Number = 1) -> Tensor:
    if alpha != 1:
        source = source * source.new_full((), alpha)
    return _along(x, dim, index, source, accumulate=True)


@kernel(aten.index_copy.default, note="Missing natively.")
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _along(x, dim, index, source, accumulate=False)


@kernel(aten._index_put_impl_.default, raw=True)
def index_put_(x: Tensor, indices: list, values: Tensor, accumulate: bool = False, unsafe: bool = False) -> Tensor:
    """A scatter for integer indices, or a selection for one mask with a scalar."""
    if not native.is_dml(x) or values.dtype is not x.dtype or not values.numel() or not x.numel():
        raise Unsupported("the tensor is on the CPU, or the values do not match it")
    values = transfer.move(values, x.device)
    given = [index for index in indices if index is not None]
    if len(given) == 1 and given[0].dtype is torch.bool and values.numel() == 1 and not accumulate:
        mask = transfer.move(given[0], x.device)
        skipped = [index is None for index in indices].index(False)
        if mask.shape == x.shape[skipped : skipped + mask.dim()]:
            mask = mask[(..., *[None] * (x.dim() - skipped - mask.dim()))]
            return memory.copy(x, x.masked_fill(mask, values.reshape(())))
    plan = Advanced(x, indices)
    selected = torch.empty([*plan.shape, *plan.rest], device="meta").movedim(plan.first, plan.placed).shape
    while values.dim() > len(selected) and len(values) == 1:
        values = values[0]
    rows = values.expand(selected).movedim(plan.placed, plan.first).reshape(len(plan.rows), -1)
    target = x.permute(plan.order)
    memory.copy(target, _put_rows(plan.table(x), plan.rows, rows, accumulate).reshape(target.shape))
    return x


@kernel(aten.embedding_dense_backward.default)
def embedding_backward(grad: Tensor, indices: Tensor, count: int, padding: int, by_frequency: bool) -> Tensor:
    """A sum of sorted rows, whose cost does not grow as vocabulary times tokens."""
    if by_frequency:
        raise Unsupported("scaling by frequency has no device kernel")
    index = cast(indices, torch.int32).reshape(-1)
    index = wrappers.plain(torch.fmin(torch.fmax(index, index.new_zeros(())), index.new_full((), count - 1)))
    rows = grad.reshape(len(index), -1)
    if padding >= 0:
        rows = rows.masked_fill((index == padding)[:, None], 0)
    return summed_rows(index, rows, count, by_products=True)


@kernel(aten.scatter_reduce.two, note="Sums and means.")
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    if reduce != "sum" and (reduce != "mean" or not x.is_floating_point()):
        raise Unsupported(f"DirectML cannot scatter {x.dtype} with {reduce!r}")
    total = scatter_add(x if include_self else scatter(x, dim, index, 0), dim, index, source)
    if reduce == "sum":
        return total
    ones = torch.ones_like(x, dtype=torch.float32)
    counts = scatter_reduce(ones, dim, index, ones.new_ones(()).expand(index.shape), "sum", include_self)
    return cast(total / counts, x.dtype)


@kernel(aten.scatter.reduce, aten.scatter.value_reduce, note="Sums.")
def scatter_with(x: Tensor, dim: int, index: Tensor, source: Operand, reduce: str) -> Tensor:
    if reduce != "add":
        raise Unsupported(f"DirectML cannot scatter with {reduce!r}")
    return _scatter(x, dim, index, source, accumulate=True)


@kernel(aten.index_fill_.int_Scalar, aten.index_fill_.int_Tensor, note="Missing natively.")
def index_fill_(x: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    if not x.dim() or index.dim() > 1 or index.dtype is not torch.int64 or (isinstance(value, Tensor) and value.dim()):
        raise Unsupported("the tensor is a scalar, or the arguments do not suit it")
    dim = layout.wrap_axis(dim, x.dim())
    places = bounds.index(index, x.shape[dim], "an index of index_fill", negative=True).view(-1)
    rows = x.new_empty(()).fill_(value).expand(*x.shape[:dim], len(places), *x.shape[dim + 1 :])
    return memory.copy(x, _along(x, dim, places, rows, accumulate=False))


@kernel(aten.unfold_backward.default, note="Missing natively.")
def unfold_backward(grad: Tensor, sizes: list[int], dim: int, size: int, step: int) -> Tensor:
    if not sizes:
        raise Unsupported("the tensor is a scalar")
    dim = layout.wrap_axis(dim, len(sizes))
    count = grad.shape[dim]
    layers = -(-size // step)
    # Cut every window into pieces of one step. Piece k of window w lands on piece w + k of the input.
    pieces = torch.constant_pad_nd(grad.movedim(dim, -2), [0, layers * step - size]).unflatten(-1, (layers, step))
    padded = torch.constant_pad_nd(pieces.transpose(-3, -2), [0, 0, 0, layers]).flatten(-3)
    length = (count + layers - 1) * step
    total = padded[..., : layers * length].unflatten(-1, (layers, length)).sum(-2, dtype=grad.dtype)
    return torch.constant_pad_nd(total, [0, sizes[dim] - length]).movedim(-1, dim).contiguous()
