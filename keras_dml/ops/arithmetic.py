"""Sums, products, quotients and powers. Promotion is ours, since torch-directml makes float times bool a bool."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keras_dml import layout
from keras_dml.dispatch.registry import kernel
from keras_dml.kernels.ir.nodes import Op
from keras_dml.ops import division
from keras_dml.ops.elementwise import (
    FLOATS,
    Operand,
    apply,
    binary,
    cast,
    computing,
    constant,
    floating,
    in_float32,
    operand,
    promote,
)
from keras_dml.ops.transcendental import signbit
from keras_dml.primitives import lowering, pointwise
from keras_dml.primitives.base import Primitive, expanded
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten
from keras_dml.tensors import memory
from keras_dml.tensors.constants import Number


@expanded("sub", fused=lowering.elementwise(Op.SUB, lowering.NUMBERS, is_exact=False))
def _subtract(a: Tensor, b: Tensor) -> Tensor:
    return apply(pointwise.add, a, apply(pointwise.mul, b, constant(-1, b)))


@kernel(aten.add.Tensor)
def add(a: Operand, b: Operand, alpha: Number = 1) -> Tensor:
    """One dispatch; scalars are held on the device, because each new Python scalar leaks a compiled operator."""
    dtype, device = promote(a, b)
    if alpha != 1:
        if isinstance(alpha, complex) or (isinstance(alpha, float) and not dtype.is_floating_point):
            raise Unsupported("alpha does not suit the dtype")
        if not isinstance(b, Tensor):
            b = (float(b) if dtype.is_floating_point and not b else b) * alpha  # The integer 0 has no sign.
        elif alpha == -1 and dtype is not torch.bool:
            return binary(_subtract, a, b, dtype, device)
        else:
            b = binary(pointwise.mul, b, alpha, torch.float32 if dtype is torch.float16 else dtype, device)
            if b.dtype is not dtype:
                return cast(binary(pointwise.add, a, b, b.dtype, device), dtype)
    return binary(pointwise.add, a, b, dtype, device)


@kernel(aten.sub.Tensor)
def sub(a: Operand, b: Operand, alpha: Number = 1) -> Tensor:
    """The native kernel is three dispatches, and swaps a scalar first operand."""
    if any(isinstance(x, bool) or getattr(x, "dtype", None) is torch.bool for x in (a, b)):
        raise Unsupported("bool cannot be subtracted")
    return add(a, b, -alpha)


@kernel(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(a: Tensor, b: Operand, alpha: Number = 1) -> Tensor:
    """The native kernel needs float64."""
    return sub(b, a, alpha)


@kernel(aten.mul.Tensor)
def mul(a: Operand, b: Operand) -> Tensor:
    """Float times bool would be bool."""
    return binary(pointwise.mul, a, b, *promote(a, b))


@kernel(aten.div.Tensor, aten.div.Tensor_mode)
def div(a: Operand, b: Operand, rounding_mode: str | None = None) -> Tensor:
    """A whole quotient is exact. Natively, a scalar first operand is swapped, and integers go through float32."""
    dtype, device = promote(a, b)
    if rounding_mode is None:
        return division.quotient(a, b, floating(dtype), device)
    return division.rounded(a, b, rounding_mode)


def _updating(run: Primitive, general: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def update(x: Tensor, other: Operand, **options: Any) -> Tensor:
        """One dispatch, where the operand needs no promotion."""
        if x.dtype is torch.float32 and not options and promote(x, other)[0] is x.dtype:
            y = operand(other, x.dtype, x.device)
            plan = layout.walk(((x.shape, x.stride()), (y.shape, y.stride())))
            if plan.shape == x.shape and plan.direct and x.is_contiguous():
                run(x, y, out=x)
                return x
        result = general(x, other, **options)
        if result.shape != x.shape or not torch.can_cast(result.dtype, x.dtype):
            raise Unsupported("the result does not fit")
        return memory.copy(x, cast(result, x.dtype))

    return update


kernel(aten.add_.Tensor)(_updating(pointwise.add, add))
kernel(aten.mul_.Tensor)(_updating(pointwise.mul, mul))


@kernel(aten.neg.default)
def neg(x: Tensor) -> Tensor:
    """A product: the native kernel takes integers through float32, and gives 0.0 for 0.0."""
    if x.dtype is torch.bool:
        raise Unsupported("bool cannot be negated")
    return apply(pointwise.mul, x, constant(-1, x)) if x.dtype in FLOATS else mul(x, -1)


@kernel(aten.abs.default, note="Narrow integers are widened, so that they wrap.")
def absolute(x: Tensor) -> Tensor:
    if x.dtype is torch.bool:
        raise Unsupported("bool has no absolute value")
    return cast(apply(pointwise.absolute, cast(x, computing(x.dtype))), x.dtype)


@kernel(aten.sign.default, aten.sgn.default, note="Narrow integers are widened.")
def sign(x: Tensor) -> Tensor:
    return cast(apply(pointwise.sign, cast(x, computing(x.dtype))), x.dtype)


@kernel(aten.reciprocal.default, note="A division.")
def reciprocal(x: Tensor) -> Tensor:
    return div(1, x)


@kernel(aten.addcmul.default, note="A product and a sum.")
def addcmul(x: Tensor, a: Tensor, b: Tensor, value: Number = 1) -> Tensor:
    if x.dtype is a.dtype is b.dtype is torch.float16:
        return in_float32(addcmul)(x, a, b, value)
    return add(x, mul(a if value == 1 else mul(a, value), b))


@kernel(aten.addcdiv.default, note="A quotient and a sum.")
@division.rough
def addcdiv(x: Tensor, a: Tensor, b: Tensor, value: Number = 1) -> Tensor:
    if not x.dtype is a.dtype is b.dtype:
        raise Unsupported("the dtypes differ")
    return in_float32(lambda x, a, b: add(x, div(a if value == 1 else mul(a, value), b)))(x, a, b)


@kernel(aten.lerp.Scalar, aten.lerp.Tensor, note="Missing natively, though torch's Adam uses it in every step.")
@in_float32
def lerp(start: Tensor, end: Tensor, weight: Operand) -> Tensor:
    difference = end - start
    if isinstance(weight, Tensor):
        return torch.where(weight.abs() < 0.5, start + weight * difference, end + (weight - 1) * difference)
    return start + difference * weight if abs(weight) < 0.5 else end + difference * (weight - 1)


@kernel(aten.pow.Tensor_Scalar)
def power_of_scalar(x: Tensor, exponent: Number) -> Tensor:
    """Small whole powers are products: natively, 100 squared is 9999.998."""
    dtype = promote(x, exponent)[0]
    if dtype is torch.bool or isinstance(exponent, complex) or (exponent < 0 and not dtype.is_floating_point):
        raise Unsupported("the power is not defined for this dtype")
    x = cast(x, torch.float32 if dtype is torch.float16 else computing(dtype))
    if exponent in (0.5, -0.5):
        result = x.sqrt() if exponent > 0 else x.rsqrt()
    elif exponent == 0:
        result = torch.ones_like(x)
    elif abs(exponent) <= 8 and exponent == int(exponent):
        result = memory.clone(x) if exponent == 1 else x
        for bit in f"{abs(int(exponent)):b}"[1:]:
            result = mul(mul(result, result), x) if bit == "1" else mul(result, result)
        result = reciprocal(result) if exponent < 0 else result
    else:
        result = power(x, exponent)
    return cast(result, dtype)


@kernel(aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(x: Operand, exponent: Operand) -> Tensor:
    """Natively, 0 to the power of 0 is NaN, and the sign of a negative base is unreliable."""
    dtype, device = promote(x, exponent)
    if computing(dtype) not in FLOATS:
        raise Unsupported("DirectML has no exact integer power")
    base = operand(x, torch.float32, device)
    y = operand(exponent, torch.float32, device)
    magnitude = apply(pointwise.absolute, base)
    result = torch.where(
        (y == 0) | (magnitude == 1) & (base > 0).logical_or(~y.isnan()), 1.0, apply(pointwise.power, magnitude, y)
    )
    if isinstance(x, Tensor) or x < 0:
        half = y * 0.5
        whole = y.floor() == y
        signed = torch.where(whole & (half.floor() != half), -result, result)
        real = whole | base.isinf() | (base == 0)
        result = torch.where(signbit(base), torch.where(real, signed, constant(torch.nan, base)), result)
    return cast(result, dtype)
