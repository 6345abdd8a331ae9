"""Fourier transforms of real and imaginary parts, as matrix products. DirectML has no complex numbers."""

import math

import torch
from torch import Tensor

from keras_dml.dispatch.registry import kernel
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten
from keras_dml.tensors import constants, spectra

Parts = tuple[Tensor, Tensor]
_DIRECT = 128  # A longer transform is cut in two if it can be.
_LONGEST = 2048  # A longer one must be.


def _factor(length: int) -> int:
    return next((x for x in range(min(math.isqrt(length), _DIRECT), 1, -1) if not length % x), 1)


def suits(length: int) -> bool:
    return 0 < length <= _LONGEST or (length > 0 and _factor(length) > 1 and suits(length // _factor(length)))


def _roots(rows: int, columns: int, length: int, device: torch.device) -> Parts:
    """The powers of a root of unity, with the exponent row times column."""

    def table(function: str) -> Tensor:
        def build() -> Tensor:
            turns = torch.outer(*(torch.arange(each, device="cpu") for each in (rows, columns))) % length
            return getattr(turns.double() * (-math.tau / length), function)().round(decimals=14).float()

        return constants.table(("roots", function, rows, columns, length), device, build)

    return table("cos"), table("sin")


def transform(real: Tensor, imaginary: Tensor | None) -> Parts:
    """The Fourier transform along the last axis. A long one is made of short ones, as by Cooley and Tukey."""
    length = real.shape[-1]
    if length <= _DIRECT or (rows := _factor(length)) == 1:
        cosines, sines = _roots(length, length, length, real.device)
        if imaginary is None:
            return real @ cosines, real @ sines
        return real @ cosines - imaginary @ sines, real @ sines + imaginary @ cosines
    a, b = transform(*(x if x is None else x.unflatten(-1, (rows, -1)).mT for x in (real, imaginary)))  # type: ignore[arg-type]
    cosines, sines = _roots(length // rows, rows, length, real.device)
    a, b = transform((a * cosines - b * sines).mT, (a * sines + b * cosines).mT)
    return a.mT.flatten(-2), b.mT.flatten(-2)


@kernel(aten._fft_r2c.default, note="Matrix products. The result's views, parts and magnitude stay on the device too.")
def of_real(x: Tensor, dims: list[int], normalization: int, one_sided: bool) -> Tensor:
    if x.dtype is not torch.float32:
        raise Unsupported(f"it has no kernel for {x.dtype}")
    if len(dims) != 1 or not suits(length := x.shape[dims[0]]):
        raise Unsupported("only one axis is transformed on the device, if its length has small factors")
    kept = length // 2 + 1 if one_sided else length
    factor = length ** (-normalization / 2)
    parts = transform(x.movedim(dims[0], -1), None)
    return spectra.joined(*((y[..., :kept] * factor).movedim(-1, dims[0]) for y in parts))
