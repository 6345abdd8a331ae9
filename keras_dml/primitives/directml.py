"""What the DirectML lowerings share. Each is the operator that torch-directml makes, so that both give the same bits.

A bare number for a kind of operator is from DML_OPERATOR_TYPE.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from keras_dml import layout
from keras_dml.d3d12.descriptions import Layout, Operator
from keras_dml.operands import Operand

Ints = Sequence[int]
RANK = 4
IDENTITY = 1


class DirectMLCall(NamedTuple):
    """A DirectML operator, and what is bound to it. None is an optional tensor that is left out."""

    operator: Operator
    inputs: Sequence[Operand | None]
    outputs: Sequence[Operand]
    multiplications: int = 0


def padded(size: int) -> int:
    """Bytes rounded up to whole words, which is how DirectML reads and writes."""
    return -(-size // 4) * 4


@functools.lru_cache(4096)
def _layout(dtype: torch.dtype, shape: layout.Shape, strides: layout.Shape) -> Layout:
    missing = RANK - len(shape)
    size = layout.span(shape, strides) * dtype.itemsize
    return Layout(dtype, (1,) * missing + shape, (0,) * missing + strides, padded(size))


def describe(x: Operand) -> Layout:
    """An operand as a DirectML tensor, which has four axes."""
    return _layout(x.dtype, x.shape, x.strides)


def axis(x: Operand, dim: int) -> int:
    """An operand's axis among those four."""
    return dim % len(x.shape) + RANK - len(x.shape)


def call(kind: int, inputs: Sequence[Operand | None], out: Operand, *options: object) -> DirectMLCall:
    """An operator whose description is its inputs, its output and then its options, as most are."""
    return DirectMLCall(Operator(kind, (*(x and describe(x) for x in inputs), describe(out), *options)), inputs, [out])


def broadcasting(kind: int, options: tuple, *operands: Operand) -> DirectMLCall:
    """An elementwise operator, whose last operand is its result."""
    *inputs, out = operands
    spread = [
        x if x.shape == out.shape else Operand(x.buffer, out.shape, layout.broadcast_strides(x[1:3], out.shape))
        for x in inputs
    ]
    return call(kind, spread, out, *options)


def with_indices(kind: int, x: Operand, out: Operand, indices: Operand, *options: object) -> DirectMLCall:
    """An operator with a second result of int64 indices, of which it writes only the low halves."""
    whole = describe(indices)
    low = whole._replace(dtype=torch.uint32, strides=tuple(2 * stride for stride in whole.strides))
    return DirectMLCall(Operator(kind, (describe(x), describe(out), low, *options)), [x], [out, indices])


def along_channels(x: Operand, strides: layout.Shape) -> Operand:
    """A vector as the second of four axes."""
    return Operand(x.buffer, (1, x.shape[0], 1, 1), tuple(step * x.strides[0] for step in strides))


def copier(size: int, rebindable: bool = False) -> Operator:
    """An operator that copies bytes with a shader, so that no buffer has to change its state."""
    words = _layout(torch.uint32, (padded(size) // 4,), (1,))
    return Operator(IDENTITY, (words, words, None), rebindable)
