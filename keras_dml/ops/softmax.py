"""Softmax and its logarithm."""

from collections.abc import Callable

import torch
from torch import Tensor

from keras_dml import layout
from keras_dml.dispatch.registry import kernel, shortcut
from keras_dml.ops import reusing
from keras_dml.ops.division import rough
from keras_dml.ops.elementwise import constant, in_float32
from keras_dml.primitives import reduction
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten
from keras_dml.tensors import buffers, memory, wrappers


def _normalizing(run: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def normalize(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
        """The native kernel in float32, for any rank and layout."""
        if half_to_float:
            raise Unsupported("the dtype changes")
        dim = layout.wrap_axis(dim, x.dim())
        moved = memory.contiguous(wrappers.plain(x).movedim(dim, -1))
        result = run(moved.view(-1, moved.shape[-1] if x.dim() else 1))
        return memory.contiguous(result.view(moved.shape).movedim(-1, dim))

    return in_float32(normalize)


def _shares(rows: Tensor) -> Tensor:
    reduction.softmax(rows, 1, False, out=(result := buffers.empty(rows.shape, rows.dtype, rows.device)))
    return result


@shortcut(aten._log_softmax.default, lambda rows: rows.log_softmax(1))
def logarithms_of_numbers(rows: Tensor) -> Tensor:
    """The native kernel, for a float32 matrix. In a row with NaN or +inf, it leaves the other results wrong."""
    result = buffers.empty(rows.shape, rows.dtype, rows.device)
    reduction.log_softmax(memory.contiguous(wrappers.plain(rows)), 1, False, out=result)
    return result


@rough
def _logarithms(rows: Tensor) -> Tensor:
    """The log-softmax of a matrix, with NaN spread along its row.

    A row of two or more never adds up to 0, so 0 over its sum is either 0 or NaN.
    """
    result = logarithms_of_numbers(rows)
    return reusing.add(result, constant(0, result) / result.sum(1, keepdim=True)) if rows.shape[1] > 1 else result


softmax = kernel(aten._softmax.default)(_normalizing(_shares))
log_softmax = kernel(aten._log_softmax.default)(_normalizing(_logarithms))


@kernel(aten._softmax_backward_data.default, note="A formula, in float32.")
@in_float32
def softmax_backward(grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return (grad - (grad * y).sum(dim, keepdim=True)) * y


@kernel(aten._log_softmax_backward_data.default, note="A formula, in float32.")
@in_float32
def log_softmax_backward(grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return y.exp() * -grad.sum(dim, keepdim=True) + grad
