"""Operators that are written in others, so that they and their gradients stay on the device."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from keras_dml import layout
from keras_dml.dispatch.registry import kernel
from keras_dml.ops.elementwise import FLOATS, in_float32
from keras_dml.ops.indexing import take
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten
from keras_dml.tensors import constants

_MAX_COMPARISONS = 1 << 24
_EXPONENTS = range(-126, 127)  # Of the powers of two that float32 holds, with their reciprocals.
_SAFE_DOUBLINGS = 7  # A product of 2**7 factors near 1 lies between 2**-64 and 2**64.


@kernel(aten.cumprod.default)
def cumprod(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Products over spans that double. Floats keep their exponents apart, so that no part of a product overflows."""
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    if dtype not in (*FLOATS, torch.int32, torch.int64):
        raise Unsupported(f"it has no kernel for {dtype}")
    dim = layout.wrap_axis(dim, max(x.dim(), 1))
    x = x.to(dtype, copy=True)
    if not x.dim():
        return x
    return _scanned_floats(x.float(), dim).to(dtype) if dtype in FLOATS else _scanned(x, dim)


def _shifted(x: Tensor, dim: int, by: int, fill: int) -> Tensor:
    return torch.cat([torch.full_like(x.narrow(dim, 0, by), fill), x.narrow(dim, 0, x.shape[dim] - by)], dim)


def _spans(length: int) -> list[int]:
    return [1 << power for power in range((length - 1).bit_length())]


def _scanned(x: Tensor, dim: int) -> Tensor:
    for span in _spans(x.shape[dim]):
        x = x * _shifted(x, dim, span, 1)
    return x


def _scaled(x: Tensor, exponents: Tensor) -> Tensor:
    """x times 2 to these powers, exactly. They are whole floats, and may be too large for one factor."""
    powers = constants.table(
        "float powers of two", x.device, lambda: torch.tensor([2.0**n for n in _EXPONENTS], dtype=x.dtype, device="cpu")
    )
    whole = exponents.clamp(2 * _EXPONENTS[0], 2 * _EXPONENTS[-1])
    half = (whole * 0.5).floor()
    for part in (half, whole - half):
        x = x * take(powers, 0, (part - _EXPONENTS[0]).int().reshape(-1)).view(x.shape)
    return x


def _parted(x: Tensor) -> tuple[Tensor, Tensor]:
    """A factor between 0.7 and 1.5 in size, and an exponent. Zeros, infinities and NaN are their own factors."""
    exponents = x.abs().log2().round()
    exponents = torch.where(exponents.abs() < math.inf, exponents, 0.0)
    return _scaled(x, -exponents), exponents


def _scanned_floats(x: Tensor, dim: int) -> Tensor:
    factors, exponents = _parted(x)
    spans = _spans(x.shape[dim])
    for done, span in enumerate(spans, 1):
        factors = factors * _shifted(factors, dim, span, 1)
        exponents = exponents + _shifted(exponents, dim, span, 0)
        if done % _SAFE_DOUBLINGS == 0:
            factors, gained = _parted(factors)
            exponents = exponents + gained
    return _scaled(factors, exponents)


@kernel(aten.cumprod_backward.default, differentiable=True, note="Sums and scans, with no search for 0 on the host.")
def cumprod_backward(grad: Tensor, x: Tensor, dim: int, result: Tensor) -> Tensor:
    if not x.is_floating_point() or not x.dim() or not x.numel():
        return aten.cumprod_backward.default.decompose(grad, x, dim, result)
    wide = torch.promote_types(x.dtype, torch.float32)
    if torch.is_grad_enabled():
        return _differentiable_gradient(grad.to(wide), x.to(wide), dim, result).to(grad.dtype)
    return _gradient(grad.to(wide), x.to(wide), dim).to(grad.dtype)


def _gradient(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    """The sum of a factor's later products, divided by that factor. The first zero is taken for 1."""
    zeros = (x == 0).cumsum(dim, dtype=torch.int32)
    is_first = (x == 0) & (zeros == 1)
    factors = x.masked_fill(is_first, 1)
    terms = grad * factors.cumprod(dim)
    before = terms.masked_fill(zeros > 0, 0).flip(dim).cumsum(dim).flip(dim) / factors
    at_first = terms.masked_fill(zeros != 1, 0).sum(dim, keepdim=True)
    return torch.where(is_first, at_first, before.masked_fill(zeros > 0, 0))


def _differentiable_gradient(grad: Tensor, x: Tensor, dim: int, result: Tensor) -> Tensor:
    """A scan with no division, whose own derivatives are right at zeros too."""
    sums = grad.flip(dim)
    factors = _shifted(x.flip(dim), dim, 1, 1)
    for span in _spans(x.shape[dim]):
        sums = sums + factors * _shifted(sums, dim, span, 0)
        factors = factors * _shifted(factors, dim, span, 1)
    return sums.flip(dim) * _shifted(result, dim, 1, 1)


@kernel(aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, note="Comparisons.")
def isin(x: Tensor, among: Any, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    if torch.bool in (x.dtype, getattr(among, "dtype", None)) or isinstance(among, bool):
        raise Unsupported("it takes no bool")
    if not isinstance(among, Tensor):
        return (x != among) if invert else (x == among)
    if among.numel() == 1:  # A vector, so that it takes part in promotion.
        found = (x[..., None] == among.reshape(1)).squeeze(-1)
        return ~found if invert else found
    if x.numel() * among.numel() > 64 * _MAX_COMPARISONS:
        raise Unsupported("sorting on the CPU is faster than this many comparisons")
    found = torch.zeros_like(x, dtype=torch.bool)
    for part in among.reshape(-1).split(max(_MAX_COMPARISONS // x.numel(), 1)):
        found = found | (x[..., None] == part).any(-1)
    return ~found if invert else found


@kernel(aten.sinc.default)
@functools.partial(in_float32, promoting=True)
def sinc(x: Tensor) -> Tensor:
    """A series near 0. There torch's decomposition would divide the error of a GPU's sine by a tiny angle."""
    angle = x * math.pi
    square = angle * angle
    series = (((square * (1 / 362880) - 1 / 5040) * square + 1 / 120) * square - 1 / 6) * square + 1
    return torch.where(square < 1, series, angle.sin() / angle)


@kernel(aten.linalg_cross.default)
def cross(a: Tensor, b: Tensor, dim: int = -1) -> Tensor:
    """Products of rotations. torch's decomposition takes hundreds of dispatches, for remainders of int64."""
    if a.dtype is not b.dtype or a.dtype is torch.bool or a.dim() != b.dim() or not a.dim():
        raise Unsupported("the dtypes or the ranks do not suit it")
    if a.size(dim) != 3 or b.size(dim) != 3:
        raise Unsupported("the vectors do not have three elements")
    if a.dtype is torch.float16:
        return in_float32(cross)(a, b, dim)
    return (a * b.roll(-1, dim) - a.roll(-1, dim) * b).roll(-1, dim)
