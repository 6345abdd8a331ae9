"""A counter-based random generator that runs on the device: a number is a keyed hash of its position.

The key is a tabulation hash of the seed and the counter. A position's number is the high bits of the key times a
random multiplier of its own, modulo 2**32 (multiply-shift hashing). The tables come from PCG64 on the host and are
always the same. An odd key only permutes the multipliers' values, so one row of a draw is as independent as they are.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from keras_dml.ops import reusing
from keras_dml.ops.elementwise import apply, constant
from keras_dml.ops.indexing import pick
from keras_dml.primitives import pointwise
from keras_dml.tensors import constants, wrappers

_PRIMES = (4079, 4091, 4093)  # Their product is above 2**32, so the remainders tell all int32 apart.
_ROW = 1 << 18
_TRIES = 8


def _random(stream: int, shape: Sequence[int]) -> np.ndarray:
    return np.random.PCG64(stream).random_raw(math.prod(shape)).astype(np.int32).reshape(shape)


def key_of(state: Tensor) -> Tensor:
    """Two odd int32 words, as (2, 1, 1), for a Keras seed state, which is an int32 (seed, counter)."""

    def build() -> Tensor:
        entries = _random(0, (2, 2 * len(_PRIMES), max(_PRIMES))) & -2
        entries[:, 0] |= 1
        return torch.from_numpy(entries)

    primes = constants.table("primes", state.device, lambda: torch.tensor([[_PRIMES]] * 2, device="cpu").int())
    places = apply(pointwise.remainder, wrappers.plain(state).view(2, 1), primes).view(2, -1, 1)
    total = pick(constants.table("keys", state.device, build).flatten(0, 1), 1, places.flatten(0, 1))
    total = total.view(2, -1, 1).sum(1, keepdim=True, dtype=torch.int32)
    return total * total  # Or the keys of two seeds would differ by the same amount at every counter.


def branch(key: Tensor, number: int) -> Tensor:
    """The key for one part of a draw that is made in parts. Part 0 has the key itself."""
    return key * (int(_random(3 + number, ())) | 1) if number else key


def _multipliers(stream: int, count: int, device: torch.device) -> Tensor:
    """A hash's multipliers, as odd int32 of shape (2, count)."""
    size = 1 << max(count - 1, 1023).bit_length()
    table = constants.table(
        ("odd", stream, size), device, lambda: torch.from_numpy(_random(stream, (size, 2)) | 1).T.contiguous()
    )
    return table[:, :count]


def bits(shape: Sequence[int], key: Tensor) -> Tensor:
    """Random int32, whose high bits are the best. It sums a hash for each word that `key` has."""
    count = math.prod(shape)
    if count > _ROW:
        key = key * _multipliers(1, -(-count // _ROW), key.device)[: len(key), :, None]
    hashes = _multipliers(2, min(count, _ROW), key.device)[: len(key), None] * key
    return (hashes.sum(0, dtype=torch.int32) if len(key) > 1 else hashes).view(-1)[:count].view(tuple(shape))


def uniform(shape: Sequence[int], key: Tensor) -> Tensor:
    """float32 in [0, 1), in steps of 2**-24."""
    return (bits(shape, key) & -256).float() * 2.0**-32 + 0.5


def normal(shape: Sequence[int], key: Tensor) -> Tensor:
    """Standard normal float32, by the Box-Muller transform."""
    radius, angle = uniform((2, *shape), key)
    return ((1 - radius).log().abs() * 2).sqrt() * ((angle - 0.5) * math.tau).cos()


def log_gamma(concentration: Tensor, key: Tensor) -> Tensor:
    """The logarithms of gamma variates, by Marsaglia and Tsang's method. All tries fail in fewer than 1 of 10**10."""
    boost, *chances = (1 - uniform((_TRIES + 1, *concentration.shape), branch(key, 1))).log()
    third = concentration + 2 / 3  # This draws for a concentration greater by one, and `boost` makes up for it.
    found = torch.zeros_like(concentration)
    for z, chance in zip(normal((_TRIES, *concentration.shape), key), chances, strict=True):
        root = 1 + z / (9 * third).sqrt()
        tried = 3 * root.clamp_min(2.0**-20).log()
        found = torch.where((root > 0) & (chance < z * z / 2 + third * (tried - tried.expm1())), tried, found)
    return found + third.log() + boost / concentration


def dropout_factors(shape: Sequence[int], rate: float, key: Tensor) -> Tensor:
    """float32 that is 0 with probability `rate`, and otherwise 1 / (1 - rate). One word of the key is enough."""
    noise = bits(shape, key[:1])
    threshold = min(round(rate * 2**32), 2**32 - 1) - 2**31
    scale = constants.scalar(1 / (1 - rate), torch.float32, key.device)
    if noise.numel() <= _ROW:
        return torch.where(noise >= threshold, scale, constant(0, scale))
    # Twice the dispatches, but shaders that read or write bool are five times slower for each element.
    return reusing.mul(
        apply(lambda x, out: pointwise.clamp(x, 0, 1, out=out), reusing.add(noise.float(), -threshold)), scale
    )
