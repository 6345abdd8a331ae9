"""Comparisons, logic and selection. DirectML's minimum, maximum and clip all drop a NaN, which the CPU keeps."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from keras_dml.dispatch.registry import kernel
from keras_dml.ops import elementwise, wide
from keras_dml.ops.elementwise import FLOATS, Operand, apply, binary, cast, computing, operand, promote, select
from keras_dml.primitives import pointwise
from keras_dml.primitives.base import BY_KERNEL, Primitive
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten
from keras_dml.tensors import memory
from keras_dml.tensors.constants import Number


def _comparing(run: Primitive) -> Callable[[Operand, Operand], Tensor]:
    def compare(a: Operand, b: Operand) -> Tensor:
        """A native comparison of the promoted operands."""
        dtype, device = promote(a, b)
        work = computing(dtype)
        if work is torch.int64 and run is not pointwise.eq:
            if isinstance(b, Tensor) or abs(b) >= 1 << 24:
                return apply(run, *(wide.comparable_operand(x, device) for x in (a, b)), dtype=torch.bool)
            dtype = work = torch.float32  # Rounding cannot carry a value across so small a scalar.
        return apply(run, *(cast(operand(x, dtype, device), work) for x in (a, b)), dtype=torch.bool)

    return compare


eq = kernel(aten.eq.Tensor, aten.eq.Scalar)(_comparing(pointwise.eq))
for _op in (aten.lt, aten.le, aten.gt, aten.ge):
    kernel(_op.Tensor, _op.Scalar)(_comparing(BY_KERNEL[_op.Tensor_out]))


@kernel(aten.ne.Tensor, aten.ne.Scalar, note="The operands are promoted first.")
def ne(a: Operand, b: Operand) -> Tensor:
    return logical_not(eq(a, b))


@kernel(aten.logical_not.default, note="Casts to bool stay on the device.")
def logical_not(x: Tensor) -> Tensor:
    return apply(pointwise.logical_not, x) if x.dtype is torch.bool else eq(x, 0)


def _logical(run: Primitive) -> Callable[[Operand, Operand], Tensor]:
    def logical(a: Operand, b: Operand) -> Tensor:
        """Native logic on the operands, which are cast to bool on the device."""
        device = promote(a, b)[1]
        return apply(run, operand(a, torch.bool, device), operand(b, torch.bool, device))

    return logical


def _bitwise(
    logical: Callable[..., Tensor], on_integers: Callable[..., Tensor]
) -> Callable[[Operand, Operand], Tensor]:
    def bitwise(a: Operand, b: Operand) -> Tensor:
        """A native operator on the promoted operands."""
        dtype, device = promote(a, b)
        if dtype.is_floating_point:
            raise Unsupported("floats have no bitwise operators")
        return logical(a, b) if dtype is torch.bool else on_integers(a, b, dtype, device)

    return bitwise


def _bitwise_xor(a: Operand, b: Operand, dtype: torch.dtype, device: torch.device) -> Tensor:
    operands = [cast(operand(x, dtype, device), computing(dtype)) for x in (a, b)]
    either = apply(pointwise.bitwise_or, *operands)
    both = apply(pointwise.bitwise_and, *operands)
    return cast(apply(pointwise.bitwise_and, either, apply(pointwise.bitwise_not, both)), dtype)


for _name, _native, _bits in (
    ("and", pointwise.logical_and, functools.partial(binary, pointwise.bitwise_and)),
    ("or", pointwise.logical_or, functools.partial(binary, pointwise.bitwise_or)),
    ("xor", pointwise.logical_xor, _bitwise_xor),
):
    _kernel = kernel(getattr(aten, f"logical_{_name}").default)(_logical(_native))
    kernel(getattr(aten, f"bitwise_{_name}").Tensor)(_bitwise(_kernel, _bits))


@kernel(aten.bitwise_not.default, note="Narrow integers are widened.")
def bitwise_not(x: Tensor) -> Tensor:
    if x.is_floating_point():
        raise Unsupported("floats have no bitwise operators")
    return (
        logical_not(x)
        if x.dtype is torch.bool
        else cast(apply(pointwise.bitwise_not, cast(x, computing(x.dtype))), x.dtype)
    )


def _testing(run: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def test(x: Tensor) -> Tensor:
        """A native test, for any rank and layout."""
        if computing(x.dtype) not in FLOATS:
            return torch.zeros_like(x, dtype=torch.bool)
        x = memory.dense(x)
        return run(x.as_strided((x.numel(),), (1,))).as_strided(x.shape, x.stride())

    return test


isnan = kernel(aten.isnan.default)(_testing(pointwise.isnan))
isinf = kernel(aten.isinf.default)(_testing(pointwise.isinf))


@kernel(aten.where.self)
def where(condition: Tensor, yes: Operand, no: Operand) -> Tensor:
    """A selection. The native kernel rejects mixed dtypes, which any masked layer gives it."""
    dtype = promote(yes, no)[0]
    if dtype.is_complex or condition.dtype not in (torch.bool, torch.uint8):
        raise Unsupported("the condition is not bool, or the values are complex")
    return select(condition, operand(yes, dtype, condition.device), operand(no, dtype, condition.device))


@kernel(aten.masked_fill.Scalar, aten.masked_fill.Tensor, note="A selection; a tensor's value is not read back.")
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    if mask.dtype is not torch.bool or isinstance(value, complex) or (isinstance(value, Tensor) and value.dim()):
        raise Unsupported("the mask is not bool, or the value is no real scalar")
    elementwise.require_fit(value, x.dtype)
    return select(mask, operand(value, x.dtype, x.device), x)


def keep_nan(result: Tensor, *sources: Operand | None) -> Tensor:
    """`result`, but NaN wherever a source is."""
    for source in sources:
        if isinstance(source, Tensor) and source.is_floating_point():
            result = select(isnan(source), elementwise.constant(math.nan, result), result)
        elif isinstance(source, float) and math.isnan(source):
            result = result + source
    return result


def _bounded(run: Primitive, a: Operand, b: Operand, dtype: torch.dtype, device: torch.device) -> Tensor:
    if dtype is torch.int64:
        return wide.comparable(apply(run, *(wide.comparable_operand(x, device) for x in (a, b))))
    return binary(run, a, b, dtype, device)


def _extreme(run: Primitive, propagate: bool) -> Callable[[Operand, Operand], Tensor]:
    def extreme(a: Operand, b: Operand) -> Tensor:
        result = _bounded(run, a, b, *promote(a, b))
        return keep_nan(result, a, b) if propagate else result

    return extreme


maximum = kernel(aten.maximum.default, aten.clamp_min.Tensor, note="NaN is kept.")(_extreme(pointwise.maximum, True))
minimum = kernel(aten.minimum.default, aten.clamp_max.Tensor, note="NaN is kept.")(_extreme(pointwise.minimum, True))
kernel(aten.fmax.default, note="The native maximum.")(_extreme(pointwise.maximum, False))
kernel(aten.fmin.default, note="The native minimum.")(_extreme(pointwise.minimum, False))


def _is_number(x: Operand) -> bool:
    return isinstance(x, (int, float)) and not math.isnan(x)


@kernel(aten.clamp.default, aten.clamp.Tensor, aten.clamp_min.default)
def clamp(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    """Selections, or a minimum and a maximum. NaN is kept, and the bounds are held on the device."""
    if (low is None and high is None) or x.dtype is torch.bool:
        raise Unsupported("there is no bound, or the dtype is bool")
    result = x
    if x.dtype in FLOATS and all(bound is None or _is_number(bound) for bound in (low, high)):
        for is_beyond, bound in ((aten.lt, low), (aten.gt, high)):  # Selections keep NaN, and the sign of a zero.
            if bound is not None:
                result = select(is_beyond(result, bound), operand(bound, x.dtype, x.device), result)
        return result
    for run, bound in ((pointwise.maximum, low), (pointwise.minimum, high)):
        if bound is not None:
            dtype, device = promote(result, bound)
            elementwise.require_fit(bound, dtype)
            result = _bounded(run, result, bound, dtype, device)
    return keep_nan(result, x, low, high)


@kernel(aten.clamp_max.default, note="NaN is kept.")
def clamp_max(x: Tensor, high: Number) -> Tensor:
    return clamp(x, None, high)


@kernel(aten.nan_to_num.default, note="Missing natively.")
def nan_to_num(x: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    if not x.is_floating_point():
        return memory.clone(x)
    largest = torch.finfo(x.dtype).max
    result = where(isnan(x), nan or 0.0, x)
    result = where(x == math.inf, largest if posinf is None else posinf, result)
    return where(x == -math.inf, -largest if neginf is None else neginf, result)


@kernel(aten.equal.default, note="One read-back.")
def equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(eq(a, b).all())
