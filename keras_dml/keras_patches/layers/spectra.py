"""Keras's Fourier transforms, which its audio layers use. Its own go through complex tensors, and so the CPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from keras_dml.keras_patches.fast_paths import TensorLike, core, fast_path
from keras_dml.ops.composite import fourier
from keras_dml.tensors import constants

_WHY = "Complex tensors are kept on the host."
_WINDOWS = {"hann": torch.hann_window, "hamming": torch.hamming_window}


def _parts(x: object, axes: int = 1) -> list[Tensor]:
    """The real and imaginary parts, if they are float32 and their last axes can be transformed here, or else none."""
    parts = [*map(core.convert_to_tensor, x)] if isinstance(x, list | tuple) and len(x) == 2 else []
    are_alike = parts and parts[0].shape == parts[1].shape and all(map(_is_signal, parts))
    return parts if are_alike and parts[0].dim() >= axes and all(map(fourier.suits, parts[0].shape[-axes:])) else []


def _is_signal(x: Tensor) -> bool:
    return x.dtype is torch.float32 and x.dim() > 0 and x.numel() > 0


def _resized(x: Tensor, length: int) -> Tensor:
    return functional.pad(x, (0, length - x.shape[-1])) if length > x.shape[-1] else x[..., :length]


def _in_two_axes(real: Tensor, imaginary: Tensor) -> fourier.Parts:
    real, imaginary = fourier.transform(*(x.mT for x in fourier.transform(real, imaginary)))
    return real.mT, imaginary.mT


@fast_path("math", "fft", why=_WHY)
def fft(x: Sequence[TensorLike]) -> Any:
    return fourier.transform(*parts) if (parts := _parts(x)) else NotImplemented


@fast_path("math", "fft2", why=_WHY)
def fft2(x: Sequence[TensorLike]) -> Any:
    return _in_two_axes(*parts) if (parts := _parts(x, 2)) else NotImplemented


@fast_path("math", "ifft2", why=_WHY)
def ifft2(x: Sequence[TensorLike]) -> Any:
    """The inverse, which is the transform with the two parts exchanged, before and after."""
    if not (parts := _parts(x, 2)):
        return NotImplemented
    return tuple(y / y.shape[-2:].numel() for y in _in_two_axes(*parts[::-1])[::-1])


@fast_path("math", "rfft", why=_WHY)
def rfft(x: TensorLike, fft_length: int | None = None) -> Any:
    x = core.convert_to_tensor(x)
    if not _is_signal(x) or not fourier.suits(length := x.shape[-1] if fft_length is None else fft_length):
        return NotImplemented
    return tuple(y[..., : length // 2 + 1].contiguous() for y in fourier.transform(_resized(x, length), None))


@fast_path("math", "irfft", why=_WHY)
def irfft(x: Sequence[TensorLike], fft_length: int | None = None) -> Any:
    parts = _parts(x)
    if not parts or not fourier.suits(length := 2 * parts[0].shape[-1] - 2 if fft_length is None else fft_length):
        return NotImplemented
    places = constants.iota(length, parts[0].device)
    counts = ((places > 0) & (2 * places < length)) + 1.0  # These stand for their mirror images too.
    real, imaginary = (_resized(y[..., : length // 2 + 1], length) * counts for y in parts)
    return fourier.transform(real, -imaginary)[0] / length


@fast_path("math", "stft", why=_WHY)
def stft(
    x: Any, sequence_length: int, sequence_stride: int, fft_length: int, window: Any = "hann", center: bool = True
) -> Any:
    if not str(getattr(x, "dtype", "")).endswith("float32") or not _is_signal(x := core.convert_to_tensor(x)):
        return NotImplemented
    is_long = x.shape[-1] > fft_length // 2 if center else x.shape[-1] >= fft_length
    if not (is_long and 0 < sequence_length <= fft_length and sequence_stride > 0 and fourier.suits(fft_length)):
        return NotImplemented
    if window is None or isinstance(window, str):
        if not (make := torch.ones if window is None else _WINDOWS.get(window)):
            return NotImplemented
        options: Any = {"dtype": torch.float32, "device": "cpu"}
        window = constants.table((window, sequence_length), x.device, lambda: make(sequence_length, **options))
    if (window := core.convert_to_tensor(window, "float32")).shape != (sequence_length,):
        return NotImplemented
    if center:
        x = functional.pad(x.reshape(-1, x.shape[-1]), [fft_length // 2] * 2, "reflect").view(*x.shape[:-1], -1)
    spare = fft_length - sequence_length
    return rfft(x.unfold(-1, fft_length, sequence_stride) * functional.pad(window, (spare // 2, spare - spare // 2)))
