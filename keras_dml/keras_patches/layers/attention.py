"""Sends both of Keras's attention paths, with and without dropout, to one fused function."""

import math
from typing import Any

import keras
import torch
from keras import layers, tree
from torch import Tensor

from keras_dml.keras_patches.fast_paths import TensorLike, can_skip, core, fast_path, overrides
from keras_dml.keras_patches.layers.randomness import next_key
from keras_dml.ops import generator
from keras_dml.ops.composite.attention import attend, causal_mask, in_blocks
from keras_dml.ops.elementwise import FLOATS

_PROBE = "This probe for CUDA formats its tensors into a message, which reads them back."
fast_path("nn", "_can_use_flash_attention", why=_PROBE, under_vmap=True)(lambda *_, **__: False)
_FUSED = "Keras's products and copies take several times the dispatches and the memory."
_PASSED_OVER = ("call", "_compute_attention", "_masked_softmax", "_compute_causal_mask")


def _suits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    if not all(
        x.dim() == 4 and x.numel() and x.dtype is query.dtype and x.dtype in FLOATS for x in (query, key, value)
    ):
        return False
    scores = (len(query), query.shape[2], query.shape[1], key.shape[1])
    fits = mask is None or (
        mask.dim() <= 4 and all(n in (1, m) for n, m in zip(mask.shape[::-1], scores[::-1], strict=False))
    )
    shared = key.shape[:3] == value.shape[:3] and len(key) in (1, len(query)) and not query.shape[2] % key.shape[2]
    return fits and shared and key.shape[3] == query.shape[3]


def _and_causal(mask: Tensor | None, query: Tensor, key: Tensor, first: int) -> Tensor:
    causal = causal_mask(query.shape[1], key.shape[1], query.device, first)
    return causal if mask is None else mask & causal


@fast_path("nn", "dot_product_attention", why=_FUSED)
def dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    is_causal: bool = False,
    flash_attention: bool | None = None,
    attn_logits_soft_cap: float | None = None,
) -> Any:
    query, key, value = map(core.convert_to_tensor, (query, key, value))
    if attn_logits_soft_cap is not None or (bias is not None and (mask is not None or is_causal)):
        return NotImplemented
    mask = None if mask is None else core.convert_to_tensor(mask, "bool")
    bias = None if bias is None else core.convert_to_tensor(bias).to(query.dtype)
    if not _suits(query, key, value, bias if mask is None else mask):
        return NotImplemented
    scale = query.shape[3] ** -0.5 if scale is None else scale

    def masked(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, first: int) -> Tensor:
        """Attend under a mask, with Keras's own large negative number, so that a fully masked query is even."""
        lowest = -0.7 * (65500.0 if query.dtype is torch.float16 else 3.38953e38)
        mask = _and_causal(mask, query, key, first) if is_causal else mask
        if query.dtype is torch.float32 and (query.requires_grad or key.requires_grad):
            # Beside that number such a query's scores round away, so neither it nor the keys may get a gradient.
            query = torch.where(mask[(None,) * (4 - mask.dim())].any(-1, keepdim=True).transpose(1, 2), query, 0.0)
        return attend(query, key, value, scale, torch.where(mask, 0.0, lowest))

    def biased(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, first: int) -> Tensor:
        bias = torch.where(_and_causal(None, query, key, first), 0.0, -math.inf) if is_causal else bias
        return attend(query, key, value, scale, bias)

    return in_blocks(biased, query, key, value, bias) if mask is None else in_blocks(masked, query, key, value, mask)


def _with_dropout(
    layer: keras.Layer, scale: float, query: Tensor, key: Tensor, value: Tensor, mask: Any, training: Any, causal: bool
) -> Any:
    dropout = layer._dropout_layer
    softmax = layer._softmax
    if not can_skip(dropout, layers.Dropout) or not can_skip(softmax, layers.Softmax) or dropout.noise_shape:
        return NotImplemented
    if tree.flatten(softmax.axis) not in ([-1], [3]):
        return NotImplemented
    if mask is not None:
        mask = core.convert_to_tensor(mask)
        mask = mask[(None,) * max(3 - mask.dim(), 0)]
        mask = mask[:, None] if mask.dim() == 3 else mask
    if (
        not 0 < dropout.rate < 1
        or not _suits(query, key, value, mask)
        or (mask is not None and mask.dtype is not torch.bool)
    ):
        return NotImplemented
    rate = dropout.rate
    noise = next_key(dropout.seed_generator) if training else None

    def dropping(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, first: int) -> Tensor:
        mask = _and_causal(mask, query, key, first)[(None,) * 2 * (mask is None)] if causal else mask
        shape = (len(query), query.shape[2], query.shape[1], key.shape[1])
        factors = None if noise is None else generator.dropout_factors(shape, rate, generator.branch(noise, first))
        result = attend(query, key, value, scale, None if mask is None else torch.where(mask, 0.0, -1e9), factors)
        # On this path Keras gives a fully masked query zeros.
        return result if mask is None else result * mask.any(-1, keepdim=True).transpose(1, 2)

    return in_blocks(dropping, query, key, value, mask), None


@fast_path(layers.MultiHeadAttention, "_compute_attention", why=_FUSED)
def _multi_head(
    layer: keras.Layer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    training: bool | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> Any:
    # A subclass may want the scores, which are not kept.
    if return_attention_scores or overrides(layer, layers.MultiHeadAttention, *_PASSED_OVER):
        return NotImplemented
    if not layer._dropout > 0 or tuple(layer._attention_axes) != (1,):
        return NotImplemented
    return _with_dropout(
        layer, layer._inverse_sqrt_key_dim, query, key, value, attention_mask, training, use_causal_mask
    )


@fast_path(layers.GroupQueryAttention, "_compute_attention", why=_FUSED)
def _grouped_query(
    layer: keras.Layer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    training: bool | None = None,
    use_causal_mask: bool = False,
    **others: Any,
) -> Any:
    wants_scores = any(others.values()) or getattr(layer, "_return_attention_scores", False)
    if wants_scores or not layer.dropout > 0 or overrides(layer, layers.GroupQueryAttention, *_PASSED_OVER):
        return NotImplemented
    return _with_dropout(
        layer, layer._inverse_sqrt_head_dim, query, key, value, attention_mask, training, use_causal_mask
    )
