"""What all elementwise kernels share: type promotion, scalars, broadcasting, casts and layout."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keras_dml.dispatch import fallback
from keras_dml.ops import rounding
from keras_dml.runtime import adapters
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten, primitive
from keras_dml.tensors import buffers, constants, dtypes, idioms, layout, memory, wrappers
from keras_dml.tensors.buffers import restride
from keras_dml.tensors.constants import Number
from keras_dml.tensors.idioms import SMALL

Operand = Tensor | Number
FLOATS = (torch.float32, torch.float16)
# The device's narrow integers saturate where the CPU's wrap, so they are widened for arithmetic.
_NARROW = (torch.bool, torch.uint8, torch.int8, torch.int16)
_DIRECT_CASTS = {
    torch.float32: (torch.float16, torch.float64, torch.int32, torch.int64),
    torch.float16: (torch.float32, torch.int32),
    torch.float64: (torch.float32,),
    torch.int64: (torch.float32, torch.int32),
    torch.int32: (torch.float32, torch.int64, torch.int16),
    torch.int16: (torch.int32, torch.float32),
    torch.int8: (torch.int32, torch.float32),
}

# Where one operand is NaN, these two return the other.
lesser, greater = primitive(aten.minimum.out), primitive(aten.maximum.out)
multiply = primitive(aten.mul.out)
from_zero = primitive(aten.neg.out)  # 0 - x, which is not -x for 0.0.
equal = primitive(aten.eq.Tensor_out)
logical_not = primitive(aten.logical_not.out)
bitwise_and = primitive(aten.bitwise_and.Tensor_out)
sum_into = primitive(aten.sum.IntList_out)
_where = primitive(aten.where.self)


def _walk(operands: tuple[Tensor, ...]) -> tuple[layout.Walk, tuple[Tensor, ...]]:
    plan = layout.walk(tuple([(x.shape, x.stride()) for x in operands]))
    if plan.direct:
        return plan, operands
    if len(plan.sizes) > layout.MAX_RANK:
        count = math.prod(plan.sizes)
        copies = (memory.read(x, plan.sizes, step, 0, False) for x, step in zip(operands, plan.steps, strict=True))
        return plan._replace(sizes=(count,)), tuple(restride(x, (count,), (1,)) for x in copies)
    return plan, tuple([restride(x, plan.sizes, step) for x, step in zip(operands, plan.steps, strict=True)])


def apply(
    run: Callable[..., Any], *operands: Tensor, dtype: torch.dtype | None = None, over: Tensor | None = None
) -> Tensor:
    """Run a native `out=` kernel over plain operands of one dtype, whatever their rank and layout.

    `over` is a spent temporary of the result's dtype. A large result that is laid out like it takes its place.
    """
    plan, operands = _walk(operands)
    if over is not None and over.numel() > SMALL and (over.shape, over.stride()) == (plan.shape, plan.strides):
        result = over
    else:
        result = buffers.allocate(plan.shape, plan.strides, dtype or operands[0].dtype, operands[0].device)
    run(*operands, out=result if plan.direct else restride(result, plan.sizes, layout.packed(plan.sizes)))
    return result


def select(condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    """`where`, for plain operands of one dtype."""
    plan, (yes, no, condition) = _walk((yes, no, condition))
    buffers.require_fit(plan.shape, yes.dtype, yes.device)
    result = _where(condition, yes, no)
    return result if plan.direct else restride(result, plan.shape, plan.strides)


def follow(idiom: idioms.Idiom, *operands: Tensor) -> Tensor:
    """Run an idiom over plain operands, whatever their rank and layout."""
    plan, operands = _walk(operands)
    result = idioms.run(idiom, operands)
    return result if plan.direct else restride(result, plan.shape, plan.strides)


def constant(value: Number, like: Tensor) -> Tensor:
    return constants.scalar(value, like.dtype, like.device)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A plain tensor of this dtype: x itself if it is one. torch-directml casts bool and uint8 through the host."""
    x = wrappers.plain(x)
    source, device = x.dtype, x.device
    if source is dtype:
        return x
    if dtype is torch.float64 and not adapters.has_float64(device.index):
        raise Unsupported("the adapter has no float64")
    if (source, dtype) == (torch.float32, torch.float16) and not rounding.casts_round(device):
        return follow(idioms.TO_HALF, x)
    if (source, dtype) == (torch.int32, torch.int16):  # Without native 16-bit types the conversion saturates.
        x = apply(
            memory.add,
            apply(bitwise_and, apply(memory.add, x, constant(1 << 15, x)), constant(0xFFFF, x)),
            constant(-1 << 15, x),
        )
    if dtype in _DIRECT_CASTS.get(source, ()):
        if source.is_floating_point and not dtype.is_floating_point:
            x = apply(greater, x, constant(-math.inf, x))  # As on the CPU, NaN becomes the lowest integer: no index.
        wide = 8 in (source.itemsize, dtype.itemsize)
        return apply(lambda y, out: buffers.copy_from(y, out), memory.dense(x) if wide else x, dtype=dtype)
    if source is torch.bool:
        return select(x, constants.scalar(1, dtype, device), constants.scalar(0, dtype, device))
    if source is torch.float64 and dtype is torch.float16:  # The CPU goes through float32 too.
        return cast(cast(x, torch.float32), dtype)
    if dtype not in dtypes.HELD or (torch.float64 in (source, dtype) and source not in (*_NARROW, torch.float16)):
        raise Unsupported(f"DirectML cannot cast {source} to {dtype} exactly")
    if dtype is torch.bool:
        return apply(logical_not, apply(equal, x, constant(0, x), dtype=dtype))
    if source is torch.uint8:
        return cast(_sum_of_bits(x, torch.float32 if dtype.is_floating_point else torch.int32), dtype)
    if dtype.itemsize == 1:
        return _low_byte(cast(x, torch.int32), dtype)
    return cast(cast(x, torch.float32 if dtype.is_floating_point or dtype is torch.int64 else torch.int32), dtype)


def overflowing(result: Tensor) -> Tensor:
    """A native kernel's result, in which a float16 65504 becomes infinite: Direct3D stores that for a larger number."""
    return follow(idioms.OVERFLOWING, result) if result.dtype is torch.float16 else result


def _sum_of_bits(x: Tensor, dtype: torch.dtype) -> Tensor:
    def bits(kind: torch.dtype) -> Tensor:
        return constants.table(("bits", kind), x.device, lambda: (1 << torch.arange(8, device="cpu")).to(kind)[:, None])

    x = memory.dense(x)
    set_bits = apply(bitwise_and, restride(x, (1, x.numel()), (x.numel(), 1)), bits(torch.uint8))
    total = buffers.empty((1, x.numel()), dtype, x.device)
    sum_into(select(set_bits, bits(dtype), constant(0, total)), [0], True, out=total)
    return restride(total, x.shape, x.stride())


def _low_byte(x: Tensor, dtype: torch.dtype) -> Tensor:
    values = constants.table(("bytes", dtype), x.device, lambda: torch.arange(256, device="cpu").to(dtype))
    index = apply(bitwise_and, x, constant(255, x))
    result = buffers.empty((x.numel(),), dtype, x.device)
    memory.index_select(values, 0, restride(index, result.shape, (1,)), out=result)
    return restride(result, index.shape, index.stride())


def operand(x: Operand, dtype: torch.dtype, device: torch.device) -> Tensor:
    return cast(x, dtype) if isinstance(x, Tensor) else constants.scalar(x, dtype, device)


def promote(a: Operand, b: Operand) -> tuple[torch.dtype, torch.device]:
    """The dtype that the CPU would give, and the operands' adapter."""
    if not isinstance(a, Tensor):
        a, b = b, a
    if not isinstance(a, Tensor):
        raise Unsupported("both operands are scalars")
    same = a.dtype is b.dtype if isinstance(b, Tensor) else a.dtype is torch.float32 and not isinstance(b, complex)
    return a.dtype if same else torch.result_type(a, b), a.device


def computing(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which the device gets arithmetic on `dtype` right."""
    if dtype in FLOATS or dtype is torch.int32 or dtype is torch.int64:
        return dtype
    if dtype in _NARROW:
        return torch.int32
    if dtype is torch.float64:
        raise Unsupported("DirectML computes float64 with the precision of float32")
    raise Unsupported(f"DirectML has no {dtype}")


def floating(dtype: torch.dtype) -> torch.dtype:
    """The result's dtype, for an operator that turns integers into floats."""
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.get_default_dtype()


def binary(run: Callable[..., Any], a: Operand, b: Operand, dtype: torch.dtype, device: torch.device) -> Tensor:
    work = computing(dtype)
    is_exact = run in (lesser, greater)
    if work is torch.float16 and not (
        _fits_half(a) and _fits_half(b) and (is_exact or rounding.arithmetic_rounds(device))
    ):
        work = torch.float32
    elif work is not dtype:
        a, b = _wrapped(a, dtype), _wrapped(b, dtype)
    result = apply(run, operand(a, work, device), operand(b, work, device))
    if not is_exact and torch._C._current_graph_task_id() >= 0:
        result = overflowing(result)  # Loss scaling must see an overflow, whatever a driver does in one kernel.
    return cast(result, dtype)


def _wrapped(x: Operand, dtype: torch.dtype) -> Operand:
    """A scalar does not take part in promotion, so it may overflow a narrow dtype."""
    if isinstance(x, Tensor):
        return x if x.dim() else cast(x, dtype)
    return torch.tensor(x, device="cpu").to(dtype).item()


def require_fit(value: Operand | None, dtype: torch.dtype) -> None:
    """Where the CPU converts a scalar with a check, and raises."""
    if isinstance(value, (int, float)) and not dtype.is_floating_point and dtype is not torch.bool:
        limits = torch.iinfo(dtype)
        if not limits.min <= value <= limits.max:
            raise Unsupported(f"a scalar is out of the range of {dtype}")


def _fits_half(x: Operand) -> bool:
    """The CPU does not round a scalar operand to float16."""
    if isinstance(x, Tensor):
        return x.dim() > 0 or x.dtype is torch.float16
    return abs(x) <= 2048 and float(x * 1024).is_integer() and (abs(x) <= 2 or float(x).is_integer())


def in_float32(function: Callable[..., Any], promoting: bool = False) -> Callable[..., Any]:
    """Compute in float32 and round once, as the CPU does for float16. The first argument decides the dtype."""

    @functools.wraps(function)
    def wrapped(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        dtype = floating(first.dtype) if promoting else first.dtype
        if computing(dtype) not in FLOATS:
            raise Unsupported(f"its kernel is for floats, not {dtype}")
        wide = [cast(x, torch.float32) if _is_float(x) else x for x in args]
        result = function(cast(first, torch.float32), *wide, **kwargs)
        return (
            result if dtype is torch.float32 else fallback.each(lambda x: cast(x, dtype) if _is_float(x) else x, result)
        )

    return wrapped


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()
