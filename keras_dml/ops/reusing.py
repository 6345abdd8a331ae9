"""Elementwise operators for the steps of a formula, which may write over a temporary that the formula is done with.

A freed buffer is of no use until the queue has passed it, so a formula would otherwise hold one for each of its steps.
The spent tensor is the first operand, or `over`. The caller must have made it, and must not use it again.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from keras_dml.dispatch.registry import shortcut
from keras_dml.ops.elementwise import SMALL, Operand, apply, operand
from keras_dml.primitives.base import BY_KERNEL
from keras_dml.runtime.native import aten
from keras_dml.torch_compat import OpOverload


def _reusing(op: OpOverload, into: OpOverload) -> Callable[..., Tensor]:
    run = BY_KERNEL[into]

    def afresh(*operands: Operand, over: Tensor | None = None) -> Tensor:
        return op(*operands)

    @shortcut(op, afresh)
    def reuse(first: Tensor, *others: Operand, over: Tensor | None = None) -> Tensor:
        """Run the operator, over a spent tensor if the result is large.

        A small result gets a buffer of its own, since a recording's passes can do more with that.
        """
        operands = (first, *others)
        if first.numel() <= SMALL or any(x.dtype is not torch.float32 for x in operands if isinstance(x, Tensor)):
            return op(*operands)
        plain = [operand(x, first.dtype, first.device) for x in operands]
        return apply(run, *plain, over=plain[0] if over is None else operand(over, over.dtype, over.device))

    return reuse


add, mul, div = (_reusing(op.Tensor, op.out) for op in (aten.add, aten.mul, aten.div))
exp, erf, sqrt, sigmoid = (_reusing(op.default, op.out) for op in (aten.exp, aten.erf, aten.sqrt, aten.sigmoid))
fmin = _reusing(aten.fmin.default, aten.minimum.out)
