"""The primitives that make buffers and move elements: copies and casts, lookups, padding and joining."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch

from keras_dml.d3d12.descriptions import Operator
from keras_dml.kernels.ir import expressions
from keras_dml.kernels.ir.expressions import apply, literal
from keras_dml.kernels.ir.nodes import Node, Op
from keras_dml.operands import Operand
from keras_dml.primitives import directml
from keras_dml.primitives.base import Primitive
from keras_dml.primitives.directml import DirectMLCall, Ints, axis
from keras_dml.primitives.lowering import FLOATS, At, Lowering, Output, Read, each_element, number, placed, rounded
from keras_dml.runtime.native import aten

_CAST = 61
_CHOSEN_PARTS = 4  # Of up to so many joined parts, each element chooses one. More are stored one by one.

# In a graph it stands for a buffer that is read before anything is written to it.
empty = Primitive("empty", aten.empty_strided.default)
# Given a tensor, a shape and strides. It leaves no instruction, since each operand has its own layout.
restride = Primitive("restride", aten._reshape_alias.default)


def _copy_in_directml(source: Operand, out: Operand) -> DirectMLCall:
    if source.dtype is out.dtype:
        return directml.broadcasting(directml.IDENTITY, (None,), source, out)
    return directml.broadcasting(_CAST, (), source, out)


def _converted(x: Node, source: Operand, out: Operand) -> Node:
    """A value as the CPU would cast it."""
    if source.dtype is out.dtype:
        return x
    if out.dtype is torch.bool:
        return apply(Op.LOGICAL_NOT, apply(Op.EQ, x, number(0, source)))
    if source.dtype is torch.bool:
        return apply(Op.WHERE, x, number(1, out), number(0, out))
    if out.dtype.is_floating_point:
        return rounded(x if x.is_float else apply(Op.TO_FLOAT, x), out)
    if x.is_float:  # NaN becomes the lowest integer.
        x = apply(Op.TO_INTEGER, apply(Op.MAXIMUM, x, literal(-math.inf)))
    if out.dtype is torch.int8:
        return apply(Op.SIGNED_BYTE_OF, x, literal(0))
    return apply(Op.BITWISE_AND, x, literal(255)) if out.dtype is torch.uint8 else x


def copy_fused(source: Operand, out: Operand) -> Lowering:
    """The lowering of a copy, with any cast, between any two layouts."""
    return each_element(out, lambda read, at: _converted(read(source, at), source, out), 1)


# Given a source and then a target, to which it writes. DirectML gets only some casts and layouts right.
copy = Primitive("copy", aten._copy_from.default, _copy_in_directml, fused=copy_fused)


def _looked_up(x: Operand, dim: int, index: Operand, out: Operand, where: Callable[[At], At]) -> Lowering:
    def value(read: Read, at: At) -> Node:
        return read(x, [*at[:dim], expressions.position(read(index, where(at)), x.shape[dim]), *at[dim + 1 :]])

    is_slice = index.elements == 1 and index.buffer.is_constant
    return Lowering([Output(out, value)], [out.elements if is_slice else None, out.elements])


def _index_select_fused(x: Operand, dim: int, index: Operand, out: Operand) -> Lowering:
    dim %= len(x.shape)
    return _looked_up(x, dim, index, out, lambda at: at[dim : dim + 1])


index_select = Primitive(
    "index_select",
    aten.index_select.out,
    lambda x, dim, index, out: directml.call(67, [x, index], out, axis(x, dim), 1),
    fused=_index_select_fused,
)
gather = Primitive(
    "gather",
    aten.gather.out,
    lambda x, dim, index, out: directml.call(107, [x, index], out, axis(x, dim)),
    fused=lambda x, dim, index, out: _looked_up(x, dim % len(x.shape), index, out, lambda at: at),
)
scatter = Primitive(
    "scatter",
    aten.scatter.src_out,
    lambda x, dim, index, source, out: directml.call(94, [x, index, source], out, axis(x, dim)),
)


def _pad_in_directml(x: Operand, amounts: Ints, filler: float, out: Operand) -> DirectMLCall:
    before, after = ((*amounts[side::2], 0, 0, 0)[: directml.RANK][::-1] for side in (0, 1))
    return directml.call(64, [x], out, 0, float(filler), directml.RANK, before, after)


def _pad_fused(x: Operand, amounts: Ints, filler: float, out: Operand) -> Lowering | None:
    if x.dtype not in FLOATS or min(amounts) < 0:
        return None
    starts = (*amounts[::2], 0, 0, 0)[: len(x.shape)][::-1]
    return Lowering([Output(out, lambda read, at: placed(read, x, at, starts, number(filler, x)))], [x.elements])


def _padded(x: Operand, amounts: Ints, filler: float) -> tuple[tuple[int, ...], torch.dtype]:
    last = len(x.shape) - 1
    return tuple(size + sum(amounts[2 * (last - at) :][:2]) for at, size in enumerate(x.shape)), x.dtype


pad = Primitive("pad", aten.constant_pad_nd.default, _pad_in_directml, _padded, fused=_pad_fused)


def _cat_in_directml(parts: Sequence[Operand], dim: int, out: Operand) -> DirectMLCall:
    fields = len(parts), tuple(map(directml.describe, parts)), directml.describe(out), axis(out, dim)
    return DirectMLCall(Operator(63, fields), parts, [out])


def _cat_fused(parts: Sequence[Operand], dim: int, out: Operand) -> Lowering:
    dim %= len(out.shape)
    starts = list(zip(parts, itertools.accumulate((x.shape[dim] for x in parts), initial=0), strict=False))

    def value(read: Read, at: At) -> Node:
        result = number(0, out)
        for x, start in starts:
            result = placed(read, x, at, [start * (each == dim) for each in range(len(at))], result)
        return result

    def part(x: Operand, start: int) -> Output:
        return Output(out._replace(shape=x.shape, offset=start * out.strides[dim]), lambda read, at: read(x, at))

    outputs = [part(*each) for each in starts] if len(parts) > _CHOSEN_PARTS else [Output(out, value)]
    return Lowering(outputs, [x.elements for x in parts])


cat = Primitive("cat", aten.cat.out, _cat_in_directml, fused=_cat_fused)
