"""Views. torch builds them all on `as_strided`, which natively makes a copy whenever there is an offset."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keras_dml import layout, torch_compat
from keras_dml.dispatch import wrapper_handlers
from keras_dml.dispatch.registry import kernel
from keras_dml.runtime import native
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten
from keras_dml.tensors import buffers, wrappers
from keras_dml.torch_compat import OpOverload


@kernel(aten.as_strided.default, raw=True)
def as_strided(x: Tensor, size: list[int], stride: list[int], offset: int | None = None) -> Tensor:
    """A view. One with an offset reads and writes its base's buffer."""
    if len(size) != len(stride) or min((*size, *stride, offset or 0)) < 0:
        raise RuntimeError(f"as_strided: invalid size {size}, stride {stride} or storage offset {offset}")
    try:
        if torch.is_inference_mode_enabled():
            with buffers.viewing(x):
                return wrappers.view(x, size, stride, offset or 0)
        return wrappers.view(x, size, stride, offset or 0)
    except Unsupported:  # The fallback would return a copy.
        raise RuntimeError(f"as_strided: size {size}, stride {stride} and offset {offset} are out of bounds") from None


@kernel(aten.as_strided_.default, raw=True)
def as_strided_(x: Tensor, size: list[int], stride: list[int], offset: int | None = None) -> Tensor:
    """A change of view.
    `t_` and `unsqueeze_` end here. The native kernel also reshapes the tensor that x was detached from.
    """
    if offset and 0 not in size:
        raise NotImplementedError("DirectML cannot move a tensor's start in place. Use as_strided, which makes a view.")
    with buffers.viewing(x):
        x.data = as_strided(x, size, stride)
    return x


@kernel(aten._neg_view.default, raw=True, note="A copy, so that no kernel meets a pending negation.")
def negated_view(x: Tensor) -> Tensor:
    return -x


def _composite(op: OpOverload) -> Callable[..., Any]:
    key = native.Key.CompositeExplicitAutograd
    return lambda *args: torch_compat.kernel_at(op, key)(*args)


for _op in (aten.split.Tensor, aten.split_with_sizes.default):
    kernel(_op, raw=True, note="The native kernel returns copies.")(_composite(_op))


for _op in (aten.view.dtype, aten.view_as_complex.default):
    kernel(_op, raw=True, note="Each use of the view goes through the host.")(
        functools.partial(wrapper_handlers.reinterpreted, _op)
    )


@kernel(aten.tensor_split.tensor_indices_or_sections, differentiable=True, note="The indices may be on the adapter.")
def tensor_split(x: Tensor, indices: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return torch.tensor_split(x, indices.tolist(), dim)


def _writing_to(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def scatter(x: Tensor, source: Tensor, *args: Any) -> Tensor:
        """A copy, written to through a view. torch's own kernel needs a storage."""
        result = x.clone()
        part = view(result, *args)
        if part.shape != source.shape:
            raise RuntimeError(f"expected src of size {list(part.shape)}, but got {list(source.shape)}")
        part.copy_(source)
        return result

    return scatter


for _op, _view in (
    (aten.slice_scatter, aten.slice.Tensor),
    (aten.select_scatter, aten.select.int),
    (aten.diagonal_scatter, aten.diagonal.default),
):
    kernel(_op.default, raw=True)(_writing_to(_view))


kernel(aten.as_strided_scatter.default, note="torch's own kernel needs a storage.")(wrappers.scatter_strided)


@kernel(aten.select_backward.default, note="One padding.")
def select_backward(grad: Tensor, sizes: list[int], dim: int, index: int) -> Tensor:
    dim = layout.wrap_axis(dim, len(sizes))
    index %= sizes[dim]
    return slice_backward(grad.unsqueeze(dim), sizes, dim, index, index + 1, 1)


@kernel(aten.slice_backward.default, raw=True, note="One padding.")
def slice_backward(grad: Tensor, sizes: list[int], dim: int, start: int, end: int, step: int) -> Tensor:
    dim = layout.wrap_axis(dim, len(sizes))
    start, end, step = slice(start, end, step).indices(sizes[dim])
    if step > 1 or not grad.numel():
        result = grad.new_zeros(sizes)
        aten.slice(result, dim, start, end, step).copy_(grad)
        return result
    return torch.constant_pad_nd(grad, [0, 0] * (len(sizes) - 1 - dim) + [start, sizes[dim] - end])


def _reach(x: Tensor) -> int:
    return x.storage_offset() + layout.span(x.shape, x.stride())


@kernel(aten._has_same_storage_numel.default, raw=True, note="For forward-mode gradients; torch's needs a storage.")
def same_reach(a: Tensor, b: Tensor) -> bool:
    return _reach(a) == _reach(b)


@kernel(aten._new_zeros_with_same_feature_meta.default, raw=True, note="As _has_same_storage_numel.")
def zeros_laid_out_like(x: Tensor, other: Tensor, self_num_batch_dims: int = 0) -> Tensor:
    batch = x.shape[:self_num_batch_dims]
    buffer = torch.zeros((*batch, max(_reach(other), 1)), dtype=x.dtype, device=x.device)
    return buffer.as_strided((*batch, *other.shape), (*buffer.stride()[:-1], *other.stride()), other.storage_offset())


@kernel(aten.is_set_to.default, raw=True, note="Raises where the answer depends on the buffers, which cannot be seen.")
def is_set_to(a: Tensor, b: Tensor) -> bool:
    if a is not b and (a.device, a.shape, a.stride()) == (b.device, b.shape, b.stride()):
        raise NotImplementedError("DirectML cannot tell whether two tensors share a buffer.")
    return a is b
