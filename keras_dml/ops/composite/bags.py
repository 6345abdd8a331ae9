"""`EmbeddingBag`, from lookups and sums that autograd can follow."""

import math
from typing import Any

import torch
from torch import Tensor

from keras_dml.dispatch.registry import kernel
from keras_dml.ops import bounds
from keras_dml.ops.elementwise import FLOATS
from keras_dml.runtime import native
from keras_dml.runtime.native import aten
from keras_dml.tensors import constants

_SUM, _MEAN, _MAX = range(3)


@kernel(aten.embedding_bag.default, aten.embedding_bag.padding_idx, differentiable=True, note="Lookups and sums.")
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int | None = None,
) -> tuple[Tensor, ...]:
    count = offsets.numel() - has_last_offset
    device = table.device
    are_vectors = all(x.dim() == 1 and x.dtype in (torch.int32, torch.int64) for x in (indices, offsets))
    are_usual = weights is None or (mode == _SUM and (weights.shape, weights.dtype) == (indices.shape, table.dtype))
    is_plain = native.is_dml(table) and table.dim() == 2 and table.dtype in FLOATS and not (sparse or by_frequency)
    if not (are_vectors and are_usual and is_plain and table.numel() and indices.numel() and count > 0):
        given: Any = table, indices, offsets, by_frequency, mode, sparse, weights, has_last_offset, padding
        return aten.embedding_bag.padding_idx.decompose(*given)
    indices = indices.to(device)
    offsets = offsets.to(device)
    edges = torch.cat([offsets, offsets.new_full((1,), len(indices))])[: count + 1]
    bounds.require((edges[1:] >= edges[:-1]) & (edges[0] == 0), "offsets of bags that do not rise from 0")
    starts = torch.zeros(len(indices) + 1, dtype=torch.int32, device=device)
    bags = starts.index_add(0, edges[1:], torch.ones_like(edges[1:], dtype=torch.int32)).cumsum(0)[:-1]
    rows = torch.nn.functional.embedding(indices, table, padding).float()
    sizes = edges[1:] - edges[:-1]
    rows = rows if weights is None else rows * weights.to(device)[:, None]
    if padding is not None:
        is_real = indices != padding % len(table)
        rows = torch.where(is_real[:, None], rows, -math.inf if mode == _MAX else 0.0)
        sizes = sizes.new_zeros(count + 1).index_add(0, bags, is_real.to(sizes.dtype))[:count]
    if mode == _MAX:
        last = _running_maxima(rows, bags).index_select(0, (edges[1:] - 1).clamp_min(0))
        pooled = torch.where(sizes[:, None] > 0, last, 0.0)
    else:
        pooled = rows.new_zeros(count + 1, rows.shape[1]).index_add(0, bags, rows)[:count].clone()
        pooled = pooled / sizes.clamp_min(1)[:, None] if mode == _MEAN else pooled
    return pooled.to(table.dtype), bags, sizes, sizes  # Only torch's own gradient has use for the last three.


def _running_maxima(rows: Tensor, bags: Tensor) -> Tensor:
    """The running maxima within each bag. Of equal values, the first gets the gradient."""
    reach = 1
    while reach < len(rows):
        places = (constants.iota(len(rows), rows.device) - reach).clamp_min(0)
        is_within = bags.index_select(0, places) == bags
        earlier = torch.cat([rows[:1].expand(reach, -1), rows[:-reach]])
        rows = torch.where(is_within[:, None] & ~(rows > earlier), earlier, rows)
        reach = 2 * reach
    return rows
