"""Makes Keras's masks and noise on the device, from a seed state that is never read back.

Initial weights are the exception: they are drawn on the CPU, so that a seed gives the same model as it does there.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
from keras import config, initializers
from keras.src import backend
from keras.src.initializers import random_initializers
from keras.src.random.seed_generator import SeedGenerator, draw_seed
from torch import Tensor

from keras_dml.keras_patches import versions
from keras_dml.keras_patches.fast_paths import Seed, TensorLike, core, fast_path, is_open, on_adapter, overrides
from keras_dml.ops import bounds, generator
from keras_dml.patching import Function, patch, replace
from keras_dml.tensors import constants

_MAX_RANGE = 1 << 12  # Beyond it, 24 random bits would favour some integers noticeably.
_MAX_DRAWS = 1 << 24


_ON_DEVICE = "It reads its seed back, and draws on the CPU."


@patch(initializers.Orthogonal, "__call__", why="The adapter lacks a QR decomposition, and the CPU does for float16.")
def _orthogonal(original: Function, initializer: keras.Initializer, shape: Any, dtype: str | None = None) -> Tensor:
    if not is_open():
        return original(initializer, shape, dtype)
    narrow = core.to_torch_dtype(dtype or config.floatx()).itemsize < 4
    values = _on_host(initializer.seed, original, initializer, shape, "float32" if narrow else dtype)
    return core.cast(values, dtype or config.floatx())


class _OnHost:
    """Stands in for `backend.random` in the module of the initializers."""

    def __getattr__(self, name: str) -> Any:
        function = getattr(backend.random, name)
        if name not in ("normal", "truncated_normal", "uniform"):
            return function
        return lambda *args, **kwargs: _on_host(kwargs.get("seed"), function, *args, **kwargs)


replace(random_initializers, "random", _OnHost(), why="A seed must give the CPU's initial weights.")


def _on_host(seed: Seed, function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    if not on_adapter() or not isinstance(seed, int):
        return function(*args, **kwargs)
    with core.device_scope("cpu"):
        values = function(*args, **kwargs)
    return core.convert_to_tensor(values)


def next_key(seed: Seed) -> Tensor:
    """Advance a seed as Keras does, and give the key for one draw."""
    if type(seed) is not SeedGenerator or overrides(seed, SeedGenerator, "next"):
        return generator.key_of(core.convert_to_tensor(draw_seed(seed)).int())
    state = core.convert_to_tensor(seed.state.value)
    key = generator.key_of(state.int())
    seed.state.assign(state + constants.iota(2, state.device))
    return key


def _sizes(shape: Sequence[int] | Tensor) -> list[int]:
    return [int(size) for size in (shape.tolist() if isinstance(shape, Tensor) else shape)]


def _float_dtype(dtype: str | None) -> torch.dtype | None:
    """The torch dtype, or None for one that the generator's 24 bits cannot fill."""
    found = core.to_torch_dtype(dtype or config.floatx())
    return found if found in (torch.float32, torch.float16, torch.bfloat16) else None


def _number(x: TensorLike) -> Any:
    return x if isinstance(x, (int, float)) else core.convert_to_tensor(x, "float32")


@fast_path("random", "normal", why=_ON_DEVICE)
def normal(shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: str | None = None, seed: Seed = None) -> Any:
    kind = _float_dtype(dtype)
    shape = _sizes(shape)
    if kind is None or min(shape, default=1) < 1 or (isinstance(stddev, (int, float)) and stddev < 0):
        return NotImplemented
    return (generator.normal(shape, next_key(seed)) * _number(stddev) + _number(mean)).to(kind)


@fast_path("random", "uniform", why=_ON_DEVICE)
def uniform(shape: Any, minval: Any = 0.0, maxval: Any = 1.0, dtype: str | None = None, seed: Seed = None) -> Any:
    kind = _float_dtype(dtype)
    shape = _sizes(shape)
    if kind is None or min(shape, default=1) < 1:
        return NotImplemented
    values = generator.uniform(shape, next_key(seed))
    low = _number(minval)
    if kind is torch.float16:  # Rounding must not reach the upper bound.
        values = (values * 2048).floor() / 2048
    return (values * (_number(maxval) - low) + low).to(kind)


@fast_path("random", "randint", why=_ON_DEVICE)
def randint(shape: Any, minval: TensorLike, maxval: TensorLike, dtype: str = "int32", seed: Seed = None) -> Any:
    shape = _sizes(shape)
    small = isinstance(minval, int) and isinstance(maxval, int) and abs(minval) < 2**30
    if not small or not 0 < maxval - minval <= _MAX_RANGE or min(shape, default=1) < 1:
        return NotImplemented
    values = (generator.uniform(shape, next_key(seed)) * (maxval - minval)).int()
    return (values.clamp_max(maxval - minval - 1) + minval).to(core.to_torch_dtype(dtype))


def _log_gamma(shape: list[int], concentration: TensorLike, key: Tensor) -> Tensor:
    concentration = core.convert_to_tensor(concentration, "float32").detach().expand(shape)
    bounds.require(concentration > 0, "a concentration of a gamma or beta distribution that is not positive")
    return generator.log_gamma(concentration, key)


@fast_path("random", "gamma", why=_ON_DEVICE)
def gamma(shape: Sequence[int], alpha: TensorLike, dtype: str | None = None, seed: Seed = None) -> Any:
    kind = _float_dtype(dtype)
    shape = _sizes(shape)
    if kind is None or min(shape, default=1) < 1:
        return NotImplemented
    return _log_gamma(shape, alpha, next_key(seed)).exp().clamp_min(torch.finfo(torch.float32).tiny).to(kind)


@fast_path("random", "beta", why=_ON_DEVICE)
def beta(shape: Sequence[int], alpha: TensorLike, beta: TensorLike, dtype: str | None = None, seed: Seed = None) -> Any:
    kind = _float_dtype(dtype)
    shape = _sizes(shape)
    if kind is None or min(shape, default=1) < 1:
        return NotImplemented
    key = next_key(seed)
    return (_log_gamma(shape, alpha, key) - _log_gamma(shape, beta, generator.branch(key, 2))).sigmoid().to(kind)


@fast_path("random", "categorical", why=_ON_DEVICE)
def categorical(logits: TensorLike, num_samples: int, dtype: str = "int32", seed: Seed = None) -> Any:
    """The largest logit once Gumbel noise is added."""
    logits = core.convert_to_tensor(logits)
    if logits.dim() != 2 or not 0 < logits.numel() * num_samples <= _MAX_DRAWS:
        return NotImplemented
    values = generator.uniform((len(logits), num_samples, logits.shape[1]), next_key(seed))
    noise = (values.clamp_min(2.0**-25).log().abs() + 2.0**-26).log()
    largest, chosen = (logits.detach().float()[:, None] - noise).max(-1)
    bounds.require(largest.abs() < math.inf, "logits to draw from that hold NaN or infinity, or only -infinity")
    return chosen.to(core.to_torch_dtype(dtype))


@fast_path("random", "dropout", why=_ON_DEVICE)
def dropout(inputs: TensorLike, rate: float, noise_shape: Sequence[int | None] | None = None, seed: Seed = None) -> Any:
    inputs = core.convert_to_tensor(inputs)
    if not isinstance(rate, (int, float)) or not 0 < rate < 1 or not inputs.is_floating_point() or not inputs.numel():
        return NotImplemented
    shape = _sizes(versions.backend_module("random")._get_concrete_noise_shape(inputs, noise_shape))
    if torch.broadcast_shapes(shape, inputs.shape) != inputs.shape:
        return NotImplemented
    # Images are channels-first in memory, and the mask is made to match.
    order = sorted(range(inputs.dim()), key=lambda axis: -inputs.stride(axis)) if len(shape) == inputs.dim() else None
    factors = generator.dropout_factors([shape[axis] for axis in order] if order else shape, rate, next_key(seed))
    factors = factors.permute([*map(order.index, range(len(order)))]) if order else factors
    selects = noise_shape is not None or getattr(seed, "_initial_seed", seed) is not None  # Only then does Keras.
    return (inputs.masked_fill(factors == 0, 0) if selects else inputs) * factors.to(inputs.dtype)


@fast_path("random", "shuffle", why=_ON_DEVICE)
def shuffle(x: TensorLike, axis: int = 0, seed: Seed = None) -> Any:
    """Shuffle along an axis. As in Keras on torch, each index of the earlier axes gets another order."""
    x = core.convert_to_tensor(x)
    if not x.numel() or not -x.dim() <= axis < x.dim():
        return NotImplemented
    axis %= x.dim()
    order = generator.bits(x.shape[: axis + 1], next_key(seed)).argsort(axis)
    rows = x.reshape(*order.shape, math.prod(x.shape[axis + 1 :]))
    return rows.gather(axis, order[..., None].expand(rows.shape)).view(x.shape)
