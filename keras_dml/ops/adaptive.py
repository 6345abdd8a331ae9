"""Adaptive max pooling. Every window is gathered into a row of one length, so uneven windows need no loop."""

import math
from typing import Any

import torch
from torch import Tensor

from keras_dml.dispatch.registry import kernel
from keras_dml.ops.indexing import take
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten
from keras_dml.tensors import constants


def _windows(lengths: tuple[int, ...], counts: tuple[int, ...]) -> Tensor:
    """A row of flat places for each window. A short window repeats its last place along each axis."""
    places = torch.zeros(1, 1, dtype=torch.int64, device="cpu")
    for length, count in zip(lengths, counts, strict=True):
        edges = torch.arange(count + 1, device="cpu")[:, None] * length
        first = edges[:-1] // count
        last = (edges[1:] - 1) // count
        along = (first + torch.arange(int((last - first).max()) + 1, device="cpu")).minimum(last)
        places = (places[:, None, :, None] * length + along[:, None]).flatten(2).flatten(0, 1)
    return places.int()


def _register(rank: int, forward: Any, backward: Any) -> None:
    @kernel(forward.default, note="A gather and a maximum.")
    def pool(x: Tensor, size: list[int]) -> tuple[Tensor, Tensor]:
        if x.dim() - rank not in (1, 2) or len(size) != rank or min(size) < 1 or not x.is_floating_point():
            raise Unsupported("the output's size does not suit the input")
        geometry = (tuple(x.shape[-rank:]), tuple(size))
        planes = x.flatten(-rank)
        places = constants.table(("windows", geometry), x.device, lambda: _windows(*geometry))
        values, within = take(planes, planes.dim() - 1, places.view(-1)).unflatten(-1, places.shape).max(-1)
        starts = constants.iota(math.prod(size), x.device) * places.shape[1]
        indices = take(places.view(-1), 0, (within.int() + starts).view(-1)).long()
        return values.view(*x.shape[:-rank], *size), indices.view(*x.shape[:-rank], *size)

    @kernel(backward.default, note="A scattered sum.")
    def pool_backward(grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
        planes = x.new_zeros(x.shape).flatten(-rank)
        return planes.scatter_add(-1, indices.flatten(-rank), grad.flatten(-rank)).reshape(x.shape)


_register(2, aten.adaptive_max_pool2d, aten.adaptive_max_pool2d_backward)
_register(3, aten.adaptive_max_pool3d, aten.adaptive_max_pool3d_backward)
