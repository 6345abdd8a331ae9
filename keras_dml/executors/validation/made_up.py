"""Made-up numbers, on which a kernel is tried apart from its step."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from keras_dml.compiler import evaluation
from keras_dml.compiler.graph import Instruction, substitute
from keras_dml.operands import Buffer, Operand, Role
from keras_dml.tensors import buffers, constants, memory

PERIOD = 16381  # It is a prime, so no stride hides a wrong address.


def period(dtype: torch.dtype, size: int, seed: Sequence[int], is_signed: bool = True) -> Tensor:
    """Whole words of numbers, to be repeated. A lone integer is zero and a lone bool true, as when checks pass."""
    draw = np.random.default_rng(seed)
    count = PERIOD * max(4 // dtype.itemsize, 1)
    if dtype.is_floating_point:
        numbers = draw.uniform(0.25, 1.25, count) * (draw.choice([-1, 1], count) if is_signed and size > 1 else 1)
    elif dtype is torch.int8:
        numbers = draw.integers(-128, 128, count)
    else:
        numbers = draw.integers(2 if dtype is torch.bool else 8, size=count)
    if size == 1 and not dtype.is_floating_point:
        numbers[:] = dtype is torch.bool
    return torch.from_numpy(numbers).to(dtype)


def repeating(numbers: Tensor, size: int, device: torch.device) -> Buffer:
    """A buffer that repeats some numbers. A large one is filled on the adapter, from their words."""
    if size <= 4 * len(numbers) or numbers.element_size() != 4:
        filled = constants.send(numbers.repeat(-(-size // len(numbers)))[:size], device)
    else:
        filled = memory.read(
            constants.send(numbers, device), (-(-size // len(numbers)), len(numbers)), (0, 1), 0, False
        )
    return Buffer(Role.STATE, numbers.dtype, device, size, filled)


def tensor(x: Operand) -> Tensor:
    assert x.buffer.tensor is not None
    return evaluation.view(x, x.buffer.tensor)


def with_numbers(each: Instruction, is_signed: bool = True, scale: float = 1) -> Instruction:
    """An instruction on buffers of its own. Those that it reads hold the same numbers each time."""
    read = {x.buffer for x in each.reads}

    def own(number: int, x: Buffer) -> Buffer:
        if x in read:
            numbers = period(x.dtype, x.size, [number], is_signed)
            return repeating(numbers if scale == 1 else numbers * scale, x.size, x.device)
        return Buffer(Role.STATE, x.dtype, x.device, x.size, buffers.empty((x.size,), x.dtype, x.device))

    return each.renamed({x: own(number, x) for number, x in enumerate(each.buffers)})


def arguments(each: Instruction) -> tuple[tuple, dict[str, Tensor]]:
    """The arguments of the engine's kernel for an instruction `with_numbers`."""
    assert each.primitive
    return evaluation.kernel_arguments(each.primitive, *substitute(tensor, (each.args, each.writes)))
