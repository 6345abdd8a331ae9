"""The definitions of what slides a window over images: depthwise convolution, and pooling with its gradients."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from keras_dml.compiler.graph import Operand
from keras_dml.compiler.passes.fusion import access
from keras_dml.compiler.passes.fusion.definitions import At, Definition, Piece, Read, defines, over, placed, rounded
from keras_dml.kernels.ir import indices
from keras_dml.kernels.ir.expressions import apply, inside, literal, only_if
from keras_dml.kernels.ir.nodes import Node
from keras_dml.runtime.native import aten

Ints = Sequence[int]
# The halves of max pooling, which are no primitives. A place counts through all of the input.
PLACES, ROUTED = "places of maxima", "gradient to places"
_UNROLLED = 25


def under(at: At, strides: Ints, tap: At, dilations: Ints = (1, 1)) -> list[Node]:
    """Where a window's tap lies in the padded image."""
    axes = zip(at, strides, tap, dilations, strict=True)
    return [indices.total([(place, stride), (offset, apart)]) for place, stride, offset, apart in axes]


@defines(aten.convolution_overrideable.default)
def _depthwise(x: Operand, weight: Operand, bias: Operand | None, *rest: Any) -> Definition | None:
    """A convolution with one channel to a group. Both of its gradients are such convolutions too."""
    strides, padding, dilations, transposed, _, groups, out = rest
    if transposed or groups == 1 or weight.shape[:2] != (groups, 1):
        return None

    def value(read: Read, at: At) -> Node:
        def term(tap: At) -> Node:
            pixel = placed(read, x, [*at[:2], *under(at[2:], strides, tap, dilations)], [0, 0, *padding], literal(0.0))
            return apply("mul", pixel, read(weight, [at[1], indices.number(0), *tap]))

        total = over("add", weight.shape[2:], term, _UNROLLED)
        return rounded(apply("add", total, read(bias, at[1:2])) if bias else total, out)

    return Definition([Piece(out, value)], [None] * (3 if bias else 2))


@defines(PLACES)
def _places(x: Operand, size: Ints, stride: Ints, padding: Ints, out: Operand) -> Definition | None:
    """The first of equal maxima, NaN aside."""

    def value(read: Read, at: At) -> Node:
        best, place = literal(-math.inf), literal(-1)
        for tap in itertools.product(*map(range, size)):
            where = [*at[:2], *under(at[2:], stride, [*map(indices.number, tap)])], [0, 0, *padding]
            pixel = placed(read, x, *where, literal(-math.inf))
            is_better = apply("logical_or", apply("gt", pixel, best), apply("lt", place, literal(0)))
            place = apply("where", is_better, placed(access.place, x, *where, literal(-1)), place)
            best = apply("maximum", best, pixel)
        return place

    return Definition([Piece(out, value)], [None]) if math.prod(size) <= _UNROLLED else None


def _gathered(at: At, size: Ints, stride: Ints, padding: Ints, read: Read, grad: Operand) -> Node:
    """The sum of what is read for each window that covers a pixel."""
    counts = [-(-width // step) for width, step in zip(size, stride, strict=True)]
    padded = [indices.total([(place, 1)], pad) for place, pad in zip(at[2:], padding, strict=True)]

    def term(turn: At) -> Node:
        windows, covers = [], []
        for place, number, width, step, count in zip(padded, turn, size, stride, counts, strict=True):
            windows.append(indices.total([(indices.digit(place, step, place.high + 1), 1), (number, 1)]))
            tap = indices.total([(indices.digit(place, 1, step), 1), (indices.flipped(number, count), step)])
            covers.append(inside(tap, 0, width))
        share = placed(read, grad, [*at[:2], *windows], [0, 0, *(count - 1 for count in counts)], literal(0.0))
        return only_if(covers, share, literal(0.0))

    return over("add", counts, term, _UNROLLED)


@defines(ROUTED)
def _routed(grad: Operand, places: Operand, size: Ints, stride: Ints, padding: Ints, out: Operand) -> Definition:
    def value(read: Read, at: At) -> Node:
        def if_chosen(grad: Operand, window: At) -> Node:
            return apply(
                "where", apply("eq", read(places, window), access.place(out, at)), read(grad, window), literal(0.0)
            )

        return _gathered(at, size, stride, padding, if_chosen, grad)

    return Definition([Piece(out, value)], [None, None])


@defines(aten.avg_pool2d.out)
def _average(x: Operand, size: Ints, stride: Ints, padding: Ints, *rest: Any) -> Definition | None:
    _, with_padding, _, out = rest
    if any(padding) and not with_padding:
        return None

    def value(read: Read, at: At) -> Node:
        def term(tap: At) -> Node:
            return placed(read, x, [*at[:2], *under(at[2:], stride, tap)], [0, 0, *padding], literal(0.0))

        return apply("div", over("add", size, term, _UNROLLED), literal(float(math.prod(size))))

    return Definition([Piece(out, value)], [out.elements * math.prod(size)], math.prod(size) > _UNROLLED)


@defines(aten.avg_pool2d_backward.grad_input)
def _spread(grad: Operand, x: Operand, size: Ints, stride: Ints, padding: Ints, *rest: Any) -> Definition | None:
    _, with_padding, _, out = rest
    if any(padding) and not with_padding:
        return None

    def value(read: Read, at: At) -> Node:
        return apply("div", _gathered(at, size, stride, padding, read, grad), literal(float(math.prod(size))))

    return Definition([Piece(out, value)], [None, 0])
