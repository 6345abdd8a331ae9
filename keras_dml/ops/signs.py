"""`signbit` and `copysign`. Arithmetic shows the sign of every number, zeros included, but not that of a NaN."""

import math

import torch
from torch import Tensor

from keras_dml.dispatch.registry import kernel
from keras_dml.ops import bounds, transcendental
from keras_dml.ops.elementwise import Operand, cast, computing, floating, operand, promote
from keras_dml.runtime import native
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten


@kernel(aten.signbit.default)
def signbit(x: Tensor) -> Tensor:
    """Comparisons. A tensor that has a NaN goes to the CPU, but in a recorded step a NaN raises."""
    computing(x.dtype)
    if not x.is_floating_point():
        return x < 0
    if native.thread.tracer:
        bounds.require(x == x, "a NaN, whose sign only the CPU can read: set KERAS_DML_CPU_OPS=signbit,copysign")
    elif x.isnan().any():
        raise Unsupported("DirectML cannot read the sign of a NaN")
    return transcendental.signbit(cast(x, torch.float32))


@kernel(aten.copysign.Tensor, note="As signbit.")
def copysign(x: Tensor, sign: Operand) -> Tensor:
    dtype, device = promote(x, sign)
    computing(dtype)
    size = operand(x, floating(dtype), device).abs()
    if isinstance(sign, Tensor):
        return torch.where(signbit(sign), -size, size)
    return -size if math.copysign(1, sign) < 0 else size
