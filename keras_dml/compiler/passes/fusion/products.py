"""Says what DirectML's products and convolutions compute, as batches of matrix products."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from keras_dml.compiler.graph import Instruction, Operand
from keras_dml.compiler.passes.fusion import access
from keras_dml.compiler.passes.fusion.definitions import At, placed, rounded, suits
from keras_dml.compiler.passes.fusion.windows import under
from keras_dml.kernels.ir import indices
from keras_dml.kernels.ir.expressions import apply, inside, literal, only_if
from keras_dml.kernels.ir.nodes import Node
from keras_dml.kernels.ir.program import TOTAL, Product, Sizes, Store
from keras_dml.runtime.native import aten

_ZERO, _ALWAYS = literal(0.0), literal(1)


def describe(each: Instruction) -> Product | None:
    return _RULES[each.op](*each.args, *each.writes) if each.op in _RULES and suits(each) else None


def _read(x: Operand, at: At) -> Node:
    return access.load(x.buffer, access.place(x, at))


def _axes(*shapes: Sequence[int]) -> tuple[Any, ...]:
    """The sizes, and the coordinates that a batch, a row, a column and a term stand for."""
    sizes = Sizes(*map(math.prod, shapes))
    return sizes, *map(indices.coordinates, sizes.variables, shapes)


def _stores(out: Operand, at: At, bias: Operand | None = None) -> tuple[Store]:
    total = apply("add", TOTAL, _read(bias, at[1:2])) if bias else TOTAL
    return (Store(out.buffer, access.place(out, at), rounded(total, out)),)


def _matrices(a: Operand, b: Operand, out: Operand) -> Product:
    sizes, _, (row,), (column,), (term,) = _axes((), a.shape[:1], b.shape[1:], b.shape[:1])
    return Product(sizes, _read(a, [row, term]), _read(b, [term, column]), _stores(out, [row, column]), _ALWAYS)


def _convolution(x: Operand, weight: Operand, bias: Operand | None, *rest: Any) -> Product | None:
    """A group is a batch, a filter a row, and a pixel of the result a column."""
    strides, padding, dilations, transposed, _, groups, out = rest
    if transposed:
        return _transposed(x, weight, bias, strides, padding, dilations, out) if groups == 1 else None
    filters, pixels = weight.shape[0] // groups, (out.shape[0], *out.shape[2:])
    sizes, (group,), (row,), (image, *pixel), (depth, *tap) = _axes((groups,), (filters,), pixels, weight.shape[1:])
    made, seen = indices.total([(group, filters), (row, 1)]), indices.total([(group, weight.shape[1]), (depth, 1)])
    right = placed(_read, x, [image, seen, *under(pixel, strides, tap, dilations)], [0, 0, *padding], _ZERO)
    return Product(sizes, _read(weight, [made, depth, *tap]), right, _stores(out, [image, made, *pixel], bias), _ALWAYS)


def _transposed(x: Operand, weight: Operand, bias: Operand | None, *rest: Any) -> Product | None:
    """The pixels with one remainder by the stride meet the same taps, and so are a batch."""
    strides, padding, dilations, out = rest
    if max(strides) > 1 < max(dilations):
        return None
    counts = [-(-size // step) for size, step in zip(weight.shape[2:], strides, strict=True)]
    blocks = [-(-size // step) for size, step in zip(out.shape[2:], strides, strict=True)]
    shapes = strides, weight.shape[1:2], (out.shape[0], *blocks), (weight.shape[0], *counts)
    sizes, phases, (made,), (image, *block), (seen, *turns) = _axes(*shapes)
    taps, sources, starts, pixel = [], [], [0, 0], []
    for axis, (step, count) in enumerate(zip(strides, counts, strict=True)):
        shifted = indices.total([(phases[axis], 1)], padding[axis])
        taps.append(indices.total([(indices.digit(shifted, 1, step), 1), (indices.flipped(turns[axis], count), step)]))
        ahead = indices.digit(shifted, step, shifted.high + 1)
        sources.append(indices.total([(block[axis], 1), (ahead, 1), (turns[axis], dilations[axis])]))
        starts.append((count - 1) * dilations[axis])
        pixel.append(indices.total([(block[axis], step), (phases[axis], 1)]))
    left = placed(_read, weight, [seen, made, *taps], [0] * 4, _ZERO)
    exists = [inside(tap, 0, size) for tap, size in zip(taps, weight.shape[2:], strict=True)]
    right = only_if(exists, placed(_read, x, [image, seen, *sources], starts, _ZERO), _ZERO)  # Or NaN would spread.
    axes = [(place, 0, size) for place, size in zip(pixel, out.shape[2:], strict=True)]
    stores = _stores(out, [image, made, *(indices.within(*each) for each in axes)], bias)
    return Product(sizes, left, right, stores, only_if([inside(*each) for each in axes], _ALWAYS, literal(0)))


_RULES: dict[Any, Callable[..., Product | None]] = {
    aten.mm.out: _matrices,
    aten.convolution_overrideable.default: _convolution,
}
