"""Bit shifts, which DirectML lacks. Keras unpacks an int4 embedding's rows with them."""

from collections.abc import Callable

import torch
from torch import Tensor

from keras_dml.dispatch.registry import kernel
from keras_dml.ops.elementwise import Operand, apply, cast, operand, promote
from keras_dml.ops.indexing import take
from keras_dml.primitives import pointwise
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten
from keras_dml.tensors import constants


def _shifting(left: bool) -> Callable[[Operand, Operand], Tensor]:
    def shift(a: Operand, b: Operand) -> Tensor:
        """A product or a quotient with a power of two, up to int32."""
        dtype, device = promote(a, b)
        if dtype not in (torch.uint8, torch.int8, torch.int16, torch.int32):
            raise Unsupported(f"DirectML cannot shift {dtype}")
        x, count = (cast(operand(each, dtype, device), torch.int32) for each in (a, b))
        count = torch.where((count < 0) | (count > 32), 32, count)  # As on the CPU, all bits are shifted out.
        powers = constants.table("powers of two", device, lambda: (1 << torch.arange(33, device="cpu")).int())
        if left:
            return cast(x * take(powers, 0, count.reshape(-1)).view(count.shape), dtype)
        power = take(powers, 0, count.clamp(max=30).reshape(-1)).view(count.shape)
        quotient = apply(pointwise.div, x & -power, power)  # Without its low bits, it rounds down.
        return cast(torch.where(count > 30, -(x < 0).int(), quotient), dtype)

    return shift


kernel(aten.bitwise_left_shift.Tensor, aten.__lshift__.Tensor, aten.__lshift__.Scalar)(_shifting(left=True))
kernel(aten.bitwise_right_shift.Tensor, aten.__rshift__.Tensor, aten.__rshift__.Scalar)(_shifting(left=False))
