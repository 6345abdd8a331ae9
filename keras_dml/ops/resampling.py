"""Resizing, edge padding and adaptive averaging, which the native kernels get wrong.

Each is a linear map applied to one axis after another. The CPU's own kernel, run once on an identity matrix, gives
that map's weights, and the device gathers and sums by them. The gradient is the transposed map.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keras_dml.dispatch.registry import kernel
from keras_dml.ops.elementwise import in_float32
from keras_dml.ops.indexing import take
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten
from keras_dml.tensors import constants
from keras_dml.torch_compat import OpOverload


class Map(NamedTuple):
    """What `op` does along its last axis when it is given `arguments` and the other axes have length 1."""

    op: OpOverload
    rank: int
    length: int
    arguments: tuple


@functools.lru_cache(256)
def _taps(linear: Map, backward: bool) -> tuple[Tensor, Tensor]:
    """For each result along the axis, the places that it reads and their weights."""
    if linear.length > 8192:
        raise Unsupported("the axis is too long to tabulate")
    identity = torch.eye(linear.length, dtype=torch.float32, device="cpu")
    matrix = linear.op(identity.view(1, -1, *[1] * (linear.rank - 1), linear.length), *linear.arguments)
    matrix = matrix.reshape(linear.length, -1)
    matrix = matrix if backward else matrix.T
    if not matrix.numel():
        raise Unsupported("the result has no elements")
    places = matrix.abs().topk(max(int((matrix != 0).sum(1).max()), 1), 1).indices
    weights = matrix.gather(1, places)
    return torch.where(weights == 0, places[:, :1], places).int(), weights


def _mapped(x: Tensor, maps: Sequence[Map], backward: bool) -> Tensor:
    if x.dim() not in (len(maps) + 1, len(maps) + 2):
        raise Unsupported("the rank is wrong")
    for axis, linear in enumerate(maps, x.dim() - len(maps)):
        places, weights = _taps(linear, backward)
        x = take(x, axis, constants.table((linear, backward, "places"), x.device, places.flatten))
        if places.shape[1] > 1 or not bool((weights == 1).all()):
            factors = constants.table((linear, backward, "weights"), x.device, weights.clone)
            x = in_float32(_weighted)(x, axis, factors, not bool(weights.all()))
    return x


def _weighted(x: Tensor, axis: int, factors: Tensor, has_zeros: bool) -> Tensor:
    """The weighted sums of gathered values.

    A weight of zero only fills its row, and must not make NaN of an infinity.
    """
    spread = factors.view(*factors.shape, *[1] * (x.dim() - 1 - axis))
    terms = x.unflatten(axis, factors.shape) * spread
    return (terms.masked_fill(spread == 0, 0) if has_zeros else terms).sum(axis + 1)


def _register(name: str, rank: int, maps: Callable[..., list[Map]], backward: Callable[..., list[Map]]) -> None:
    op = getattr(aten, name).default
    note = "Gathers by the CPU's own weights."

    def checked(x: Tensor, *args: Any) -> Tensor:
        if not x.is_floating_point() and "pad" not in name:
            raise Unsupported("the CPU has its own rounding for integer images")
        op(torch.empty_like(x, device="meta"), *args)  # Raises if the arguments are invalid.
        return _mapped(x, maps(op, x.shape[-rank:], *args), backward=False)

    kernel(op, note=note)(checked)
    kernel(getattr(aten, f"{name}_backward").default, note=note)(
        lambda grad, *args: _mapped(grad, backward(op, grad, *args), backward=True)
    )


def _resizing(name: str, rank: int, flags: int) -> None:
    def maps(op: OpOverload, shape: Sequence[int], size: list[int], *rest: Any) -> list[Map]:
        scales = [*rest[flags:], *[None] * rank][:rank]
        return [
            Map(op, rank, old, ((*[1] * (rank - 1), new), *rest[:flags], *[None] * (rank - 1), scale))
            for old, new, scale in zip(shape, size, scales, strict=True)
        ]

    _register(name, rank, maps, lambda op, grad, size, shape, *rest: maps(op, shape[2:], size, *rest))


def _padding(name: str, rank: int) -> None:
    def maps(op: OpOverload, shape: Sequence[int], pad: list[int]) -> list[Map]:
        pairs = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
        return [Map(op, rank, old, ((*pair, *[0, 0] * (rank - 1)),)) for old, pair in zip(shape, pairs, strict=True)]

    _register(name, rank, maps, lambda op, grad, x, pad: maps(op, x.shape[-rank:], pad))


def _averaging(rank: int) -> None:
    def maps(op: OpOverload, shape: Sequence[int], size: Sequence[int]) -> list[Map]:
        return [Map(op, rank, old, ((*[1] * (rank - 1), new),)) for old, new in zip(shape, size, strict=True)]

    _register(
        f"_adaptive_avg_pool{rank}d", rank, maps, lambda op, grad, x: maps(op, x.shape[-rank:], grad.shape[-rank:])
    )


for _rank, _linear in enumerate(("linear1d", "bilinear2d", "trilinear3d"), 1):
    _resizing(f"upsample_{_linear}", _rank, flags=1)
    _resizing(f"upsample_nearest{_rank}d", _rank, flags=0)
    _resizing(f"_upsample_nearest_exact{_rank}d", _rank, flags=0)
    _padding(f"reflection_pad{_rank}d", _rank)
    _padding(f"replication_pad{_rank}d", _rank)
for _name in ("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
    _resizing(_name, 2, flags=1)
_averaging(2)
_averaging(3)
