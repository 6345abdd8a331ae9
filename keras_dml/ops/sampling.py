"""torch's random operators. All but dropout keep the CPU's draws, which are uploaded. None reads anything back."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keras_dml import layout, torch_compat
from keras_dml.dispatch.registry import kernel
from keras_dml.ops import bounds, generator
from keras_dml.ops.elementwise import FLOATS
from keras_dml.runtime import native
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten
from keras_dml.tensors import draws, transfer
from keras_dml.torch_compat import OpOverload

_NOTE = "The CPU's draws, uploaded."
_MAX_COMPARISONS = 1 << 26
_RANK_STRIDE = 0x3C6EF35E  # Even, so that a key stays odd.


def _fill(op: OpOverload, shape: Any, strides: Any, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Tensor:
    filled = op(torch.empty_strided(shape, strides, dtype=dtype, device="cpu"), *args, **kwargs)
    return filled if layout.is_dense(shape, strides) else filled.clone()


def _like(x: Tensor, op: OpOverload, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Tensor:
    """What an in-place operator would leave in a CPU tensor like x."""
    strides = torch.empty_like(x, device="meta").stride()
    return draws.drawn(functools.partial(_fill, op, x.shape, strides, dtype or x.dtype, *args, **kwargs), x.device)


def _in_place(op: OpOverload, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """An in-place random operator that draws on the CPU.

    The CPU draws otherwise for a tensor with gaps, so its stand-in has gaps too.
    """
    strides = layout.compact(x.shape, x.stride())
    return x.copy_(draws.drawn(functools.partial(_fill, op, x.shape, strides, x.dtype, *args, **kwargs), x.device))


for _op in (
    *(aten.normal_.default, aten.uniform_.default, aten.exponential_.default, aten.bernoulli_.float),
    *(aten.cauchy_.default, aten.log_normal_.default, aten.geometric_.default),
    *(aten.random_.default, aten.random_.to, getattr(aten.random_, "from")),
):
    kernel(_op, note=_NOTE)(functools.partial(_in_place, _op))


@kernel(aten.randperm.generator_out, raw=True, note=_NOTE)
def randperm(count: int, *, generator: torch.Generator | None, out: Tensor) -> Tensor:
    if count < 1:
        raise Unsupported("the result has no elements")
    make = functools.partial(torch.randperm, count, generator=generator, dtype=out.dtype, device="cpu")
    transfer.assign(out, draws.drawn(make, out.device))
    return out


def _require(x: Tensor, *dtypes: torch.dtype) -> None:
    if x.dtype not in dtypes:
        raise Unsupported(f"it has no kernel for {x.dtype}")


def _floats(*given: Any) -> list[Tensor]:
    tensors = [x for x in given if isinstance(x, Tensor)]
    for x in tensors:
        _require(x, torch.float32)
    return tensors


@kernel(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor, note=_NOTE)
def normal(mean: Any, std: Any = 1.0, *, generator: torch.Generator | None = None) -> Tensor:
    tensors = _floats(mean, std)
    like = tensors[0] if len(tensors) == 1 else tensors[0].new_empty(torch.broadcast_shapes(mean.shape, std.shape))
    if not isinstance(std, Tensor):
        return _like(like.contiguous(), aten.normal_.default, 0, std, generator=generator) + mean
    bounds.require(std >= 0, "a standard deviation that is negative or NaN")
    return _like(like.contiguous(), aten.normal_.default, generator=generator) * std + mean


@kernel(aten.bernoulli_.Tensor, note=_NOTE)
def bernoulli_(x: Tensor, chance: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
    _floats(chance)
    bounds.require((chance >= 0) & (chance <= 1), "a probability outside [0, 1]")
    return x.copy_(_like(x, aten.uniform_.default, dtype=torch.float32, generator=generator) < chance)


@kernel(aten.bernoulli.default, note=_NOTE)
def bernoulli(chance: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
    return bernoulli_(chance.new_empty(chance.shape), chance, generator=generator)


def _uniforms(shape: Sequence[int], generator: torch.Generator | None) -> Tensor:
    return torch.rand(shape, dtype=torch.float64, generator=generator, device="cpu").float()


@kernel(aten.multinomial.default, note=_NOTE)
def multinomial(x: Tensor, count: int, replacement: bool = False, *, generator: Any = None) -> Tensor:
    _require(x, *FLOATS)
    if x.dim() not in (1, 2) or not 0 < count <= (math.inf if replacement else x.shape[-1]):
        raise Unsupported("these are no weights for so many samples")
    if replacement and x.numel() * count > _MAX_COMPARISONS:
        raise Unsupported("this many samples would take too much device memory")
    weights = x.float()
    are_valid = (weights.amin(-1) >= 0) & (weights.amax(-1) < math.inf) & (weights.sum(-1) > 0)
    bounds.require(are_valid, "weights to draw from that are negative, infinite, NaN or all zero")
    if count == 1 or not replacement:
        scores = weights / _like(x, aten.exponential_.default, generator=generator).float()
        return scores.argmax(-1, keepdim=True) if count == 1 else scores.topk(count).indices
    totals = weights.cumsum(-1)
    totals = torch.where(weights > 0, totals / totals[..., -1:], -1.0)  # A scan's rounding must not favour a zero.
    points = draws.drawn(functools.partial(_uniforms, (*x.shape[:-1], count), generator=generator), x.device)
    points = torch.minimum(points, totals.amax(-1, keepdim=True))
    return (totals[..., None, :] >= points[..., None]).float().argmax(-1)


def _key() -> Tensor:
    """A key for the device's generator. Workers with one seed get different keys, and so different masks."""
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    return ((torch.randint(1 << 32, (1, 1, 1), device="cpu") | 1) + rank * _RANK_STRIDE).int()


def _factors(x: Tensor, rate: float) -> Tensor:
    return generator.dropout_factors(x.shape, rate, draws.drawn(functools.partial(_key), x.device))


@kernel(aten.native_dropout.default)
def dropout(x: Tensor, rate: float, training: bool | None) -> tuple[Tensor, Tensor]:
    """A product with a mask of the device's own. Its key is the CPU's, so `manual_seed` and checkpointing repeat it."""
    _require(x, *FLOATS)
    if not 0 <= rate <= 1:
        raise Unsupported("the rate is not in [0, 1]")
    if training is False or rate in (0, 1):
        keeps = training is False or not rate
        return x * float(keeps), torch.full_like(x, keeps, dtype=torch.bool)
    factors = _factors(x, rate)
    return (x * factors).to(x.dtype), factors != 0


@kernel(aten.native_dropout_backward.default, note="A product.")
def dropout_backward(grad: Tensor, mask: Tensor, scale: float) -> Tensor:
    return grad * mask * scale


@kernel(aten.dropout_.default, differentiable=True, note="As native_dropout.")
def dropout_(x: Tensor, rate: float, training: bool) -> Tensor:
    if not (training and 0 < rate < 1 and x.numel() and x.dtype in FLOATS):
        return torch_compat.kernel_at(aten.dropout_.default, native.Key.CompositeImplicitAutograd)(x, rate, training)
    return x.mul_(_factors(x, rate).to(x.dtype))
