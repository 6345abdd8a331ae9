"""`grid_sample`, from lookups that autograd can follow."""

import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from keras_dml import torch_compat
from keras_dml.dispatch.registry import kernel
from keras_dml.ops.elementwise import FLOATS
from keras_dml.runtime import native
from keras_dml.runtime.native import Key, aten
from keras_dml.tensors import constants

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_A = -0.75  # Of torch's cubic.


def _confined(place: Tensor, size: int, padding: int, aligned: bool) -> Tensor:
    """Coordinates clamped to the image. As in torch, there is no gradient on the border itself."""
    if padding == _REFLECTION and (span := size - aligned):
        distance = (place + (0 if aligned else 0.5)).abs()
        rest = distance - (distance.detach() / (2 * span)).floor() * (2 * span)
        place = torch.where(rest < span, rest, 2 * span - rest) - (0 if aligned else 0.5)
    if padding == _ZEROS:
        return place
    return torch.where(place > 0, torch.where(place < size - 1, place, size - 1.0), 0.0)


def _taps(at: Tensor, size: int, mode: int, padding: int, aligned: bool) -> list[tuple[Tensor, Tensor]]:
    """The places along one axis, and their weights."""
    place = (at + 1) * ((size - aligned) / 2) - (0 if aligned else 0.5)
    if mode != _CUBIC:
        place = _confined(place, size, padding, aligned)
    if mode == _NEAREST:
        nearest = place.round()
        return [(nearest.detach(), torch.where(nearest.isfinite(), nearest, 0.0) * 0 + 1)]  # Its gradient is zero.
    low = place.detach().floor()
    t = place - low
    if mode == _LINEAR:
        return [(low, 1 - t), (low + 1, t)]
    near = [((_A + 2) * d - (_A + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [((_A * d - 5 * _A) * d + 8 * _A) * d - 4 * _A for d in (t + 1, 2 - t)]
    return [(_confined(low + step, size, padding, aligned), x) for step, x in enumerate([far[0], *near, far[1]], -1)]


@kernel(aten.grid_sampler.default, differentiable=True, note="One lookup for all the neighbours.")
def grid_sampler(x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Tensor:
    are_alike = all(native.is_dml(y) and y.numel() and (y.dim(), y.dtype) == (x.dim(), x.dtype) for y in (x, grid))
    is_known = x.dtype in FLOATS and x.dim() in (4, 4 + (mode != _CUBIC))
    if not (are_alike and is_known and (len(grid), grid.shape[-1]) == (len(x), x.dim() - 2)):
        return torch_compat.kernel_at(aten.grid_sampler.default, Key.CompositeImplicitAutograd)(
            x, grid, mode, padding, aligned
        )
    (count, channels, *sizes) = x.shape
    axes = []
    for axis, at in enumerate(reversed(grid.float().flatten(1, -2).unbind(2))):
        taps = _taps(at, sizes[axis], mode, padding, aligned)
        size = sizes[axis]
        step = math.prod(sizes[axis + 1 :])
        axes.append([(place.int().clamp(0, size - 1) * step, (place >= 0) & (place < size), w) for place, w in taps])
    joins: Any = torch.add, torch.logical_and, torch.mul
    rows, inside, weights = (
        torch.stack([functools.reduce(join, (tap[part] for tap in corner)) for corner in itertools.product(*axes)])
        for part, join in enumerate(joins)
    )
    rows = rows + constants.iota(count, x.device)[:, None] * math.prod(sizes)
    values = x.float().movedim(1, -1).reshape(-1, channels).index_select(0, rows.flatten()).view(*rows.shape, channels)
    sampled = (torch.where(inside[..., None], values, 0.0) * weights[..., None]).sum(0)
    return sampled.mT.reshape(count, channels, *grid.shape[1:-1]).to(x.dtype).contiguous()
