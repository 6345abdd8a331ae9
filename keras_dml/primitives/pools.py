"""The pooling of images, and its gradients. Their kernels take ATen's further options, which keep their defaults."""

import itertools
import math
from typing import NamedTuple

import torch

from keras_dml.kernels.ir import indices
from keras_dml.kernels.ir.expressions import apply, inside, literal, only_if
from keras_dml.kernels.ir.nodes import Node, Op
from keras_dml.operands import Operand
from keras_dml.primitives import directml, movement
from keras_dml.primitives.base import Emit, Primitive
from keras_dml.primitives.directml import Ints
from keras_dml.primitives.lowering import ZERO, At, Lowering, Output, Read, address, over, placed, under
from keras_dml.runtime.native import aten

_UNROLLED_TAPS = 25


class Window(NamedTuple):
    """The window that slides over an image."""

    size: Ints
    stride: Ints
    padding: Ints

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def in_directml(self) -> tuple:
        return 2, tuple(self.stride), tuple(self.size), tuple(self.padding), tuple(self.padding)

    def pixel(self, read: Read, x: Operand, at: At, tap: At, otherwise: Node) -> Node:
        """What is read under one tap of the window for an output pixel."""
        return placed(read, x, [*at[:2], *under(at[2:], self.stride, tap)], [0, 0, *self.padding], otherwise)

    def gathered(self, read: Read, grad: Operand, at: At) -> Node:
        """The sum of what is read for each window that covers an input pixel."""
        counts = [-(-width // step) for width, step in zip(self.size, self.stride, strict=True)]
        padded = [indices.affine([(index, 1)], pad) for index, pad in zip(at[2:], self.padding, strict=True)]

        def term(turn: At) -> Node:
            windows = []
            covers = []
            for index, number, width, step, count in zip(padded, turn, self.size, self.stride, counts, strict=True):
                windows.append(indices.affine([(indices.div_mod(index, step, index.max_value + 1), 1), (number, 1)]))
                tap = indices.affine([(indices.div_mod(index, 1, step), 1), (indices.flipped(number, count), step)])
                covers.append(inside(tap, 0, width))
            share = placed(read, grad, [*at[:2], *windows], [0, 0, *(count - 1 for count in counts)], ZERO)
            return only_if(covers, share, ZERO)

        return over(Op.ADD, counts, term, _UNROLLED_TAPS)


def _argmax_fused(x: Operand, window: Window, out: Operand) -> Lowering | None:
    def value(read: Read, at: At) -> Node:
        best = literal(-math.inf)
        index = literal(-1)
        for offsets in itertools.product(*map(range, window.size)):
            tap = [*map(indices.number, offsets)]
            pixel = window.pixel(read, x, at, tap, literal(-math.inf))
            is_better = apply(Op.LOGICAL_OR, apply(Op.GT, pixel, best), apply(Op.LT, index, literal(0)))
            index = apply(Op.WHERE, is_better, window.pixel(address, x, at, tap, literal(-1)), index)
            best = apply(Op.MAXIMUM, best, pixel)
        return index

    return Lowering([Output(out, value)], [None]) if window.taps <= _UNROLLED_TAPS else None


def _unpool_fused(grad: Operand, chosen: Operand, window: Window, out: Operand) -> Lowering:
    def value(read: Read, at: At) -> Node:
        def if_chosen(grad: Operand, pooled: At) -> Node:
            return apply(Op.WHERE, apply(Op.EQ, read(chosen, pooled), address(out, at)), read(grad, pooled), ZERO)

        return window.gathered(if_chosen, grad, at)

    return Lowering([Output(out, value)], [None, None])


# The two halves of max pooling, which only shaders have. The first gives, as an int32 that counts through all of the
# input, where each window has the first of its maxima, NaN aside.
pool_argmax = Primitive("pool_argmax", fused=_argmax_fused)
unpool = Primitive("unpool", fused=_unpool_fused)


def _decompose_max(emit: Emit, x: Operand, window: Window, values: Operand, wide: Operand) -> None:
    """The eager kernel only narrows the int64 indices, so the pass puts these in their place."""
    chosen = emit(pool_argmax, x, window, out=x.new(values.shape, torch.int32))
    source, index, target = (each._replace(shape=(each.elements,), strides=(1,)) for each in (x, chosen, values))
    emit(movement.index_select, source, 0, index, out=target)


def _decompose_max_gradient(emit: Emit, grad: Operand, x: Operand, window: Window, out: Operand) -> None:
    emit(unpool, grad, emit(pool_argmax, x, window, out=x.new(grad.shape, torch.int32)), window, out=out)


max_pool = Primitive(
    "max_pool",
    aten.max_pool2d_with_indices.out,
    lambda x, *rest: directml.with_indices(91, x, *rest[-2:], *Window(*rest[:3]).in_directml),
    decomposition=lambda emit, x, *rest: _decompose_max(emit, x, Window(*rest[:3]), *rest[-2:]),
    has_meta_command=True,
)
max_pool_gradient = Primitive(
    "max_pool_gradient",
    aten.max_pool2d_with_indices_backward.grad_input,
    lambda grad, x, *rest: directml.call(131, [x, grad], rest[-1], *Window(*rest[:3]).in_directml, (1, 1)),
    decomposition=lambda emit, grad, x, *rest: _decompose_max_gradient(emit, grad, x, Window(*rest[:3]), rest[-1]),
)


class Average(NamedTuple):
    """The arguments and the result of an average pooling of x, or of its gradient for the upstream gradient x."""

    x: Operand
    size: Ints
    stride: Ints
    padding: Ints
    ceil_mode: bool
    counts_padding: bool
    divisor: None
    out: Operand

    @property
    def window(self) -> Window:
        return Window(self.size, self.stride, self.padding)

    def in_directml(self, kind: int) -> directml.DirectMLCall:
        return directml.call(kind, [self.x], self.out, *self.window.in_directml, int(self.counts_padding))

    def fused(self, is_gradient: bool) -> Lowering | None:
        window = self.window
        if any(window.padding) and not self.counts_padding:
            return None

        def value(read: Read, at: At) -> Node:
            if is_gradient:
                total = window.gathered(read, self.x, at)
            else:
                total = over(Op.ADD, window.size, lambda tap: window.pixel(read, self.x, at, tap, ZERO), _UNROLLED_TAPS)
            return apply(Op.DIV, total, literal(float(window.taps)))

        if is_gradient:
            return Lowering([Output(self.out, value)], [None, 0])
        return Lowering([Output(self.out, value)], [self.out.elements * window.taps], window.taps > _UNROLLED_TAPS)


avg_pool = Primitive(
    "avg_pool",
    aten.avg_pool2d.out,
    lambda *given: Average(*given).in_directml(56),
    fused=lambda *given: Average(*given).fused(is_gradient=False),
    has_meta_command=True,
)
avg_pool_gradient = Primitive(
    "avg_pool_gradient",
    aten.avg_pool2d_backward.grad_input,
    lambda grad, x, *rest: Average(grad, *rest).in_directml(130),
    fused=lambda grad, x, *rest: Average(grad, *rest).fused(is_gradient=True),
)
