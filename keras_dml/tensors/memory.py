"""Moves elements between layouts, without changing them: at any rank, offset and dtype.

DirectML cannot bind a buffer at an arbitrary offset, and torch-directml's strided copy keeps only 32 bits of an
element. Both are met with gathers and scatters.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from keras_dml import engines, layout, torch_compat
from keras_dml.primitives import movement, pointwise
from keras_dml.primitives.base import TensorView, expanded
from keras_dml.runtime import native
from keras_dml.runtime.native import aten
from keras_dml.tensors import buffers, constants
from keras_dml.tensors.buffers import restride


def read(root: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int, keep_order: bool = True) -> Tensor:
    """A new dense tensor with the elements at these positions of root's buffer."""
    order = layout.memory_order(shape, strides) if keep_order else range(len(shape))
    result = buffers.allocate(shape, layout.packed(shape, order), root.dtype, root.device)
    if 0 not in shape:
        sizes, (steps,) = layout.coalesce(shape, [strides], order)
        _copy(TensorView(root, sizes, steps, offset), TensorView(result, sizes, layout.packed(sizes)))
    return result


def _copy(source: TensorView, target: TensorView) -> None:
    """Copy between views of one shape and dtype."""
    is_native = source.root.element_size() < 8 and len(source.shape) <= layout.MAX_RANK
    if is_native and not source.offset and not target.offset:
        movement.copy(_seen(source), _seen(target))
    else:
        _strided_copy(source, out=target)


def _seen(x: TensorView) -> Tensor:
    """A view without an offset, as a tensor. Making one takes longer than a kernel takes to start."""
    root, shape, strides, _ = x
    return root if root.shape == shape and root.stride() == strides else restride(root, shape, strides)


@expanded("strided_copy", fused=movement.copy_fused)
def _strided_copy(source: TensorView, *, out: TensorView) -> Tensor:
    """A copy with offsets, or of any rank and dtype: a gather, or else a scatter over a copy of the target."""
    root, sizes, steps, offset = out
    if not offset and steps == layout.packed(sizes):
        _gather(root, *source)
        return root
    reach = (offset + layout.span(sizes, steps),)
    values = restride(read(*source, keep_order=False), (math.prod(sizes),), (1,))
    patched = buffers.empty(reach, root.dtype, root.device)
    movement.scatter(restride(root, reach, (1,)), 0, _positions(sizes, steps, offset, root.device), values, out=patched)
    _copy(TensorView(patched, reach, (1,)), TensorView(root, reach, (1,)))
    return root


def _gather(result: Tensor, root: Tensor, sizes: layout.Shape, steps: layout.Shape, offset: int) -> None:
    """Fill the start of result's buffer."""
    if len(sizes) < layout.MAX_RANK:
        # Row 1 of a two-row view whose rows lie `offset` apart.
        rows = restride(root, (2, *sizes), (offset, *steps))
        shape = (1, *sizes)
        movement.index_select(
            rows, 0, constants.iota(1, root.device, 1), out=restride(result, shape, layout.packed(shape))
        )
    elif len(sizes) == layout.MAX_RANK and (view := _row_view(sizes, steps, offset)):
        count, unit = view

        def build() -> Tensor:
            return ((offset + torch.arange(sizes[0], device="cpu") * steps[0]) // unit).int()

        rows = restride(root, (count, *sizes[1:]), (unit, *steps[1:]))
        chosen = constants.table(("rows", sizes[0], steps[0], offset), root.device, build)
        movement.index_select(rows, 0, chosen, out=restride(result, sizes, layout.packed(sizes)))
    else:
        flat = restride(root, (offset + layout.span(sizes, steps),), (1,))
        positions = _positions(sizes, steps, offset, root.device)
        movement.index_select(flat, 0, positions, out=restride(result, positions.shape, (1,)))


def _row_view(sizes: layout.Shape, steps: layout.Shape, offset: int) -> tuple[int, int] | None:
    """The length and stride of a first axis that has a row wherever a wanted one starts, if DirectML can count it."""
    unit = math.gcd(offset, steps[0]) or 1
    count = (offset + (sizes[0] - 1) * steps[0]) // unit + 1
    return (count, unit) if count * math.prod(sizes[1:]) < 1 << 31 else None


def _positions(sizes: layout.Shape, steps: layout.Shape, offset: int, device: torch.device) -> Tensor:
    """Each element's place in its buffer, as the sum of two short tables."""

    def part(axes: slice, start: int) -> Tensor:
        def build() -> Tensor:
            places = torch.tensor([start], device="cpu")
            for size, step in zip(sizes[axes], steps[axes], strict=True):
                places = (places[:, None] + torch.arange(size, device="cpu") * step).flatten()
            return places.int()

        return constants.table(("positions", sizes[axes], steps[axes], start), device, build)

    middle = min(range(len(sizes)), key=lambda axis: math.prod(sizes[:axis]) + math.prod(sizes[axis:]))
    outer = part(slice(middle), offset)
    inner = part(slice(middle, None), 0)
    positions = buffers.empty((len(outer), len(inner)), torch.int32, device)
    pointwise.add(restride(outer, (len(outer), 1), (1, 1)), inner, out=positions)
    return restride(positions, (positions.numel(),), (1,))


def write(root: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int, source: Tensor) -> None:
    """Put `source`, broadcast to `shape`, at these positions of root's buffer. It has root's dtype and adapter."""
    shape = tuple(shape)
    if 0 in shape:
        return
    if any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True)):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory "
            "location. Please clone() the tensor before performing the operation."
        )
    theirs = layout.broadcast_strides((tuple(source.shape), source.stride()), shape)
    sizes, (to, steps) = layout.coalesce(shape, [strides, theirs], layout.memory_order(shape, strides))
    _copy(TensorView(source, sizes, steps), TensorView(root, sizes, to, offset))


def copy(target: Tensor, source: Tensor) -> Tensor:
    write(target, target.shape, target.stride(), 0, source)
    return target


def clone(x: Tensor) -> Tensor:
    return read(x, x.shape, x.stride(), 0)


def contiguous(x: Tensor) -> Tensor:
    return x if x.is_contiguous() else read(x, x.shape, x.stride(), 0, keep_order=False)


def dense(x: Tensor) -> Tensor:
    return x if layout.is_dense(x.shape, x.stride()) else clone(x)


def fetch(x: Tensor) -> Tensor:
    """A CPU tensor with a plain device tensor's values and memory order."""
    count = x.numel()
    if not count:
        return torch.empty(x.shape, dtype=x.dtype, device="cpu")
    if tracer := native.thread.tracer:
        tracer.reading(x)
    # torch-directml reads a view's whole buffer.
    x = clone(x) if torch_compat.base_of(x).numel() > 2 * count + 1024 else dense(x)
    host = torch.empty(0, dtype=x.dtype, device="cpu")
    with engines.current().reading():
        host = native.execute(aten._copy_from.default, (restride(x, (count,), (1,)), host), {})  # It makes its own.
    if host.untyped_storage().nbytes() > count * x.element_size():
        host = host.clone()
    return host.as_strided(x.shape, x.stride())
