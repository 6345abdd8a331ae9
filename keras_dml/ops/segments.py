"""Adds up rows that share an index. DirectML has no atomic addition, so its own scatter keeps only one of them."""

import math

import torch
from torch import Tensor

from keras_dml.ops.elementwise import cast, computing
from keras_dml.ops.indexing import take
from keras_dml.ops.matmul import product
from keras_dml.ops.ordering import ordered
from keras_dml.primitives import movement
from keras_dml.runtime.errors import Unsupported
from keras_dml.tensors import buffers, constants, wrappers

_FALLING = 256.0  # More than a block has rows.


def summed_rows(index: Tensor, rows: Tensor, count: int, by_products: bool = False) -> Tensor:
    """A (count, width) matrix whose row i is the sum of the `rows` that have index i.

    The rows are sorted by index and cut into blocks. Each gets the total of its index within its block. Only a
    block's first and last index can occur in another block, so those two rows of each are summed again, as a far
    shorter problem. The work grows with the number of rows, plus `count`.

    With `by_products`, a block's totals are a matrix product, which is much faster for wide rows of floats.
    """
    dtype = rows.dtype
    device = rows.device
    width = rows.shape[1]
    block = 128 if by_products else 16
    if not by_products and rows.numel() * block > 1 << 28:
        raise Unsupported("summing this many rows would take too much device memory")
    rows = cast(rows, torch.float32 if dtype is torch.float16 else computing(dtype))
    if len(index) > block:
        index, order = ordered(index, 0, len(index), descending=False)
        rows = take(rows, 0, order)
    zero = constants.scalar(0, rows.dtype, device)
    parts = [zero.expand(1, width)]
    filled = 1
    # torch-directml refuses to scatter more elements than the target has.
    slots = constants.scalar(0, torch.int32, device).expand(max(count + 1, len(index) + block))
    while True:
        size = min(block, len(index))
        if spare := -len(index) % size:
            index = torch.cat([index, constants.scalar(count, torch.int32, device).expand(spare)])
            rows = torch.cat([rows, zero.expand(spare, width)])
        blocks = index.reshape(-1, size)
        values = rows.reshape(-1, size, width)
        same = blocks[:, :, None] == blocks[:, None, :]
        totals = _multiplied_sum(same, values, zero) if by_products else _masked_sum(same, values, zero)
        parts.append(totals.reshape(-1, width))
        newest = buffers.empty(slots.shape, torch.int32, device)
        slots = movement.scatter(slots, 0, index, constants.iota(len(index), device, filled), out=newest)
        filled += len(index)
        if len(blocks) == 1:
            return cast(take(torch.cat(parts), 0, slots[:count]), dtype)
        ends = blocks[:, :: size - 1].contiguous()
        counted = (ends == blocks[:, :1]).logical_xor(constants.iota(2, device) == 1)  # Not twice, if both are one.
        index = ends.view(-1)
        rows = torch.where(counted[:, :, None], totals[:, :: size - 1], zero).reshape(-1, width)


def _masked_sum(same: Tensor, values: Tensor, zero: Tensor) -> Tensor:
    return torch.where(same[..., None], values[:, None], zero).sum(2, dtype=values.dtype)


def _multiplied_sum(same: Tensor, values: Tensor, zero: Tensor) -> Tensor:
    """`_masked_sum` as a product. Zero times infinity is NaN, so only the finite values are multiplied.

    The others are counted in further columns: +inf as 1, -inf as `_FALLING`, and NaN as both.
    """
    marks = torch.where(values < math.inf, zero, 1.0) + torch.where(values > -math.inf, zero, _FALLING)
    both = torch.cat([torch.where(marks == 0, values, zero), marks], 2)
    totals, counts = map(wrappers.plain, product(same.float(), both).chunk(2, 2))
    falling = (counts * (1 / _FALLING)).floor() * _FALLING
    return totals + torch.where(counts > falling, math.inf, zero) + torch.where(falling > 0, -math.inf, zero)
