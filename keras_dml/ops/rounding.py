"""Finds out, once for each adapter, whether DirectML's float16 results are rounded as the CPU's are.

Direct3D converts toward zero, and without native 16-bit types all arithmetic ends in such a conversion. Some drivers'
casts round to nearest all the same.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keras_dml.primitives import movement, pointwise
from keras_dml.runtime import native
from keras_dml.tensors import buffers, constants, memory

_STEP = 2.0**-10
_LEAST = 2.0**-24


@functools.cache
def casts_round(device: torch.device) -> bool:
    """Whether a cast from float32 does."""
    values = [1 + 0.75 * _STEP, 1 + 0.5 * _STEP, -1 - 1.5 * _STEP, 0.75 * _LEAST, 2.5 * _LEAST, 65519, 65520, -1e9]
    x = torch.tensor(values, dtype=torch.float32, device="cpu")
    return _gives(x.half(), lambda y, out: movement.copy(y, out), [x], device)


@functools.cache
def arithmetic_rounds(device: torch.device) -> bool:
    """Whether sums and products do."""
    pairs = [(1, 0.75 * _STEP), (1, 0.5 * _STEP), (-1, -1.5 * _STEP), (65504, 16), (1.5, 1 + _STEP), (0.75, _LEAST)]
    x, y = torch.tensor([*pairs, (1.5, 1 + 3 * _STEP), (-300, 300)], dtype=torch.float16, device="cpu").T.contiguous()
    return _gives(x + y, pointwise.add, [x, y], device) and _gives(x * y, pointwise.mul, [x, y], device)


def _gives(expected: Tensor, run: Callable[..., Any], operands: list[Tensor], device: torch.device) -> bool:
    """Whether a kernel gives these eight elements. DirectML has other shaders for strided or odd ones."""
    with native.raw_mode():
        sent = [constants.send(x, device) for x in operands]
        for shape, strides in (((8,), (1,)), ((7,), (1,)), ((2, 4), (1, 2))):
            run(
                *(buffers.restride(x, shape, strides) for x in sent),
                out=(out := buffers.empty(shape, expected.dtype, device)),
            )
            if not torch.equal(memory.fetch(out), expected.as_strided(shape, strides)):
                return False
    return True
