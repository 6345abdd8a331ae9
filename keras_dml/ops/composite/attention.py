"""Scaled dot-product attention, forward and backward."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keras_dml.ops.composite.functions import Gradients, differentiable_gradients
from keras_dml.ops.matmul import product
from keras_dml.primitives.lowering import FEW_ROWS
from keras_dml.tensors import constants, memory, wrappers
from keras_dml.tensors.autograd_graph import needs_formula

_LONG = 512  # With fewer keys, all scores are held at once.
_WHOLE = 1 << 24  # So they are if there are no more than this.
_BLOCK = 1 << 23  # The scores of a block.
_FEWEST = 32  # The fewest queries of a block.
# It takes a query, a key, a value, a mask or a bias, and the place of the first query.
Attend = Callable[[Tensor, Tensor, Tensor, Any, int], Tensor]


def causal_mask(queries: int, keys: int, device: torch.device, first: int = 0) -> Tensor:
    """True where a query may see a key. It is made on the device, since its size is the square of the length."""
    places = constants.iota(queries, device)[:, None]
    return (places + first if first else places) >= constants.iota(keys, device)


def _batch(x: Tensor) -> Tensor:
    """(batch, heads, rows, columns) as contiguous matrices."""
    return memory.contiguous(wrappers.plain(x)).flatten(0, 1)


def _wide(query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """The scaled query, the key and the value in float32, since scores would overflow in float16."""
    return query.float() if scale == 1 else query.float() * scale, key.float(), value.float()


def _formula(query: Tensor, key: Tensor, value: Tensor, bias: Any, factors: Any, scale: float) -> Tensor:
    query, key, value = _wide(query, key, value, scale)
    scores = query @ key.mT
    weights = (scores if bias is None else scores + bias).softmax(-1)
    return (weights if factors is None else weights * factors) @ value


class Attention(torch.autograd.Function):
    """Attention with its gradient. It takes (batch, heads, length, width) tensors, and gives float32.

    `bias` is added to the scores, and `factors` multiply the weights, as dropout does. The score-sized tensors are
    never transposed: where a product needs that, the small operand is transposed instead.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Any, factors: Any, scale: float) -> Tensor:
        given = (query, key, value)
        lead = query.shape[:2]
        ctx.scale = scale
        query, key, value = _wide(*given, scale)
        keys = _batch(key).mT if query.shape[2] <= FEW_ROWS else _batch(key.mT)  # For few queries it is read as it is.
        scores = product(_batch(query), keys).unflatten(0, lead)
        weights = (scores if bias is None else scores.add_(bias)).softmax(-1)
        kept = weights if factors is None else weights * factors
        ctx.save_for_backward(*given, bias, weights, None if factors is None else kept)
        return product(_batch(kept), _batch(value)).unflatten(0, lead)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        query, key, value, bias, weights, kept = ctx.saved_tensors
        if needs_formula(grad):
            factors = None if kept is None else (kept / weights).nan_to_num(0.0)
            formula = functools.partial(_formula, scale=ctx.scale)
            return differentiable_gradients(ctx, formula, (query, key, value, bias, factors), (grad,))
        query, key, value = _wide(query, key, value, ctx.scale)
        lead = query.shape[:2]
        kept = weights if kept is None else kept
        for_value = product(_batch(grad.mT), _batch(kept)).unflatten(0, lead).mT
        scores = product(_batch(grad), _batch(value.mT)).unflatten(0, lead).mul_(kept)
        scores.add_(weights * -scores.sum(-1, keepdim=True))
        for_query = product(_batch(scores), _batch(key)).unflatten(0, lead)
        for_key = product(_batch(query.mT), _batch(scores)).unflatten(0, lead).mT
        for_bias = scores.sum_to_size(bias.shape) if ctx.needs_input_grad[3] else None
        return for_query if ctx.scale == 1 else for_query * ctx.scale, for_key, for_value, for_bias, None, None


def attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | None, factors: Tensor | None = None
) -> Tensor:
    """Attention over Keras's (batch, length, heads, width) tensors. Several query heads may share a key head."""
    dtype = query.dtype
    heads = query.shape[2]
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    if dtype is torch.float32:  # Scaled once, it serves both passes. A float16 one is kept as it is, at half the size.
        query = query * scale
        scale = 1
    key, value = (x[:, :, None].expand(len(query), -1, heads // x.shape[1], -1, -1).flatten(1, 2) for x in (key, value))
    result = Attention.apply(query, key, value, None if bias is None else bias.float(), factors, scale)
    return result.transpose(1, 2).to(dtype)


class _Block(torch.autograd.Function):
    """Attention for one block of queries. It keeps only its inputs for the backward pass."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, first: int, function: Attend) -> Tensor:
        ctx.save_for_backward(query, key, value, mask)
        ctx.again = lambda query, key, value, mask: function(query, key, value, mask, first)
        return function(query, key, value, mask, first)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return differentiable_gradients(ctx, ctx.again, ctx.saved_tensors, (grad,))


def in_blocks(function: Attend, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Attention over a long sequence, a block of queries at a time. The backward pass makes the scores again."""
    (batch, queries, heads, _) = query.shape
    keys = key.shape[1]
    rows = max(_BLOCK // (batch * heads * keys), _FEWEST)
    if keys < _LONG or batch * heads * queries * keys <= _WHOLE or rows >= queries:
        return function(query, key, value, mask, 0)
    key = key.float()  # Its gradients add up in float32, as the value's do.
    value = value.float()
    starts = range(0, queries, rows)
    has_rows = mask is not None and mask.dim() > 1 and mask.shape[-2] > 1
    masks = mask.split(rows, -2) if mask is not None and has_rows else [mask] * len(starts)
    blocks = zip(query.split(rows, 1), masks, starts, strict=True)
    return torch.cat([_Block.apply(block, key, value, own, first, function) for block, own, first in blocks], 1)
