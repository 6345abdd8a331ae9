"""The convolution of images, plain or transposed, with all its lowerings."""

import math
from typing import Any, NamedTuple

import torch

from keras_dml.kernels.ir import indices
from keras_dml.kernels.ir.expressions import apply, inside, literal, only_if
from keras_dml.kernels.ir.nodes import Node, Op
from keras_dml.kernels.ir.program import Matmul
from keras_dml.operands import Operand
from keras_dml.primitives import directml
from keras_dml.primitives.base import Primitive
from keras_dml.primitives.directml import DirectMLCall, Ints
from keras_dml.primitives.linear import ALWAYS, element, epilogue, matmul_axes
from keras_dml.primitives.lowering import UNROLLED, ZERO, At, Lowering, Output, Read, over, placed, rounded, under
from keras_dml.runtime.native import aten

_CONVOLUTION = 53
_CROSS_CORRELATION = 1
_UNROLLED_TAPS = 9


class Convolution(NamedTuple):
    """The arguments and the result of one convolution."""

    x: Operand
    weight: Operand
    bias: Operand | None
    strides: Ints
    padding: Ints
    dilations: Ints
    is_transposed: bool
    output_padding: Ints
    groups: int
    out: Operand

    def in_directml(self) -> DirectMLCall:
        windows = map(tuple, (self.strides, self.dilations, self.padding, self.padding, self.output_padding))
        inputs = [self.x, self.weight, self.bias and directml.along_channels(self.bias, (1, 1, 0, 0))]
        options = _CROSS_CORRELATION, int(self.is_transposed), 2, *windows, self.groups, None
        call = directml.call(_CONVOLUTION, inputs, self.out, *options)
        pixels = (self.x if self.is_transposed else self.out).elements
        return call._replace(multiplications=pixels * math.prod(self.weight.shape[1:]))

    def _pixel(self, read: Read, image: Node, channel: Node, at: At, tap: At) -> Node:
        """The input under one tap of the window for an output pixel, or zero in the padding."""
        inner = under(at, self.strides, tap, self.dilations)
        return placed(read, self.x, [image, channel, *inner], [0, 0, *self.padding], ZERO)

    def fused(self) -> Lowering | None:
        """A depthwise one, which has one channel to a group. Both of its gradients are such convolutions too."""
        if self.is_transposed or self.groups == 1 or self.weight.shape[:2] != (self.groups, 1):
            return None

        def value(read: Read, at: At) -> Node:
            def term(tap: At) -> Node:
                pixel = self._pixel(read, at[0], at[1], at[2:], tap)
                return apply(Op.PRODUCT, pixel, read(self.weight, [at[1], indices.number(0), *tap]))

            def row(y: At) -> Node:
                return over(Op.ADD, [width], lambda x: term([*y, *x]))

            height, width = self.weight.shape[2:]
            is_by_rows = width <= UNROLLED and height * width > _UNROLLED_TAPS
            total = (
                over(Op.ADD, [height], row, 1) if is_by_rows else over(Op.ADD, [height, width], term, _UNROLLED_TAPS)
            )
            return rounded(apply(Op.ADD, total, read(self.bias, at[1:2])) if self.bias else total, self.out)

        return Lowering([Output(self.out, value)], [None] * (3 if self.bias else 2))

    def as_matmul(self) -> Matmul | None:
        """An implicit GEMM: a group is a batch, a filter a row, and a pixel of the result a column."""
        if self.is_transposed:
            return self._transposed_as_matmul() if self.groups == 1 else None
        filters = self.weight.shape[0] // self.groups
        shapes = (self.groups,), (filters,), (self.out.shape[0], *self.out.shape[2:]), self.weight.shape[1:]
        sizes, ((group,), (row,), (image, *pixel), (depth, *tap)) = matmul_axes(*shapes)
        made = indices.affine([(group, filters), (row, 1)])
        right = self._pixel(element, image, indices.affine([(group, self.weight.shape[1]), (depth, 1)]), pixel, tap)
        stores = epilogue(self.out, [image, made, *pixel], self.bias)
        return Matmul(
            sizes,
            element(self.weight, [made, depth, *tap]),
            right,
            stores,
            ALWAYS,
            math.prod(shapes[3][1:]),
            math.prod(shapes[2][1:]),
        )

    def _transposed_as_matmul(self) -> Matmul | None:
        """An implicit GEMM in which the pixels with one remainder by the stride are a batch: they share taps."""
        x, weight, bias, strides, padding, dilations, *_, out = self
        if max(strides) > 1 < max(dilations):
            return None
        counts = [-(-size // step) for size, step in zip(weight.shape[2:], strides, strict=True)]
        blocks = [-(-size // step) for size, step in zip(out.shape[2:], strides, strict=True)]
        shapes = strides, weight.shape[1:2], (out.shape[0], *blocks), (weight.shape[0], *counts)
        sizes, (phases, (made,), (image, *block), (seen, *turns)) = matmul_axes(*shapes)
        taps = []
        sources = []
        starts = [0, 0]
        pixel = []
        for axis, (step, count) in enumerate(zip(strides, counts, strict=True)):
            shifted = indices.affine([(phases[axis], 1)], padding[axis])
            first = indices.div_mod(shifted, 1, step)
            taps.append(indices.affine([(first, 1), (indices.flipped(turns[axis], count), step)]))
            ahead = indices.div_mod(shifted, step, shifted.max_value + 1)
            sources.append(indices.affine([(block[axis], 1), (ahead, 1), (turns[axis], dilations[axis])]))
            starts.append((count - 1) * dilations[axis])
            pixel.append(indices.affine([(block[axis], step), (phases[axis], 1)]))
        left = placed(element, weight, [seen, made, *taps], [0] * 4, ZERO)
        exists = [inside(tap, 0, size) for tap, size in zip(taps, weight.shape[2:], strict=True)]
        right = only_if(exists, placed(element, x, [image, seen, *sources], starts, ZERO), ZERO)  # Or NaN would spread.
        axes = [(index, 0, size) for index, size in zip(pixel, out.shape[2:], strict=True)]
        stores = epilogue(out, [image, made, *(indices.within(*each) for each in axes)], bias)
        condition = only_if([inside(*each) for each in axes], ALWAYS, literal(0))
        return Matmul(sizes, left, right, stores, condition, math.prod(counts))


def _result(x: Operand, weight: Operand, bias: Operand | None, *options: Any) -> tuple[tuple[int, ...], torch.dtype]:
    strides, padding, dilations, is_transposed, output_padding, groups = options
    sizes = []
    for axis, step in enumerate(strides):
        size = x.shape[2 + axis]
        reach = dilations[axis] * (weight.shape[2 + axis] - 1) + 1 - 2 * padding[axis]
        sizes.append((size - 1) * step + reach + output_padding[axis] if is_transposed else (size - reach) // step + 1)
    return (x.shape[0], weight.shape[1] * groups if is_transposed else weight.shape[0], *sizes), x.dtype


convolution = Primitive(
    "convolution",
    aten.convolution_overrideable.default,
    lambda *given: Convolution(*given).in_directml(),
    _result,
    fused=lambda *given: Convolution(*given).fused(),
    matmul=lambda *given: Convolution(*given).as_matmul(),
    has_meta_command=True,
)
