"""What the fused lowerings share. Each gives an expression for a result's element at some coordinates."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from keras_dml.kernels.ir import expressions, indices
from keras_dml.kernels.ir.expressions import apply, inside, literal, only_if
from keras_dml.kernels.ir.nodes import Node, Op, ReductionPlan
from keras_dml.operands import Buffer, Operand

At = Sequence[Node]
Read = Callable[[Operand, At], Node]  # Gives an operand's element. It broadcasts.
Value = Callable[[Read, At], Node]

FLOATS = (torch.float32, torch.float16)
BYTES = (torch.bool, torch.uint8)
NUMBERS = (*FLOATS, torch.int32)
FUSABLE = (*NUMBERS, *BYTES, torch.int8)
FEW_TERMS = 1 << 22  # Up to this many in all, a sum of products takes about as long as its dispatch.
FEW_ROWS = 8  # A matmul with up to this many is bound by reading its other operand, as one with a vector is.
UNROLLED = 8  # A reduction of up to this many terms needs no loop.
ZERO = literal(0.0)


class Output(NamedTuple):
    """A result, or a part of one, with the expression for its elements."""

    target: Operand
    value: Value
    place: Value | None = None  # An element's index in the buffer, if that is not its own in the target.


class Lowering(NamedTuple):
    """A primitive as expressions, with what the fuser must know of their cost."""

    outputs: Sequence[Output]
    # How many elements it reads of each operand. None is for one that it reads in windows or at random.
    visits: Sequence[int | None]
    reduces: bool = False


def each_element(out: Operand, value: Value, operands: int) -> Lowering:
    """The lowering of a primitive that reads one element of each of so many operands for each of its result's."""
    return Lowering([Output(out, value)], [out.elements] * operands)


def elementwise(
    formula: Op | Callable[..., Node], dtypes: Sequence[torch.dtype] = FLOATS, is_exact: bool = True
) -> Callable[..., Lowering | None]:
    """The lowering by a formula, for operands of one of these dtypes. Unless it is exact, float16 is rounded."""
    compute = functools.partial(apply, formula) if isinstance(formula, Op) else formula

    def lower(*operands: Operand) -> Lowering | None:
        *inputs, out = operands
        if len({x.dtype for x in inputs[formula is Op.WHERE :]}) > 1 or inputs[-1].dtype not in dtypes:
            return None

        def value(read: Read, at: At) -> Node:
            result = compute(*(read(x, at) for x in inputs))
            return result if is_exact else rounded(result, out)

        return each_element(out, value, len(inputs))

    return lower


def zero_if(comparison: Op, x: Node, value: Node) -> Node:
    """A value, or zero where x compares so with zero."""
    return apply(Op.WHERE, apply(comparison, x, ZERO), ZERO, value)


def rounded(x: Node, out: Operand) -> Node:
    """A value as `out` can hold it."""
    return apply(Op.ROUND_TO_HALF, x) if out.dtype is torch.float16 else x


def number(value: float, like: Operand) -> Node:
    """A literal of an operand's dtype."""
    return literal(torch.tensor(value, dtype=like.dtype, device="cpu").item())


def load(buffer: Buffer, index: Node) -> Node:
    return expressions.load(buffer, index, buffer.dtype.is_floating_point)


def address(x: Operand, at: At) -> Node:
    """The index in its buffer of an operand's element."""
    return indices.affine(zip(at, x.strides, strict=True), x.offset)


def placed(read: Read, x: Operand, at: At, starts: Sequence[int], otherwise: Node) -> Node:
    """An element of x once its corner is put at `starts`, and `otherwise` outside it."""
    axes = list(zip(at, starts, x.shape, strict=True))
    return only_if([inside(*each) for each in axes], read(x, [indices.within(*each) for each in axes]), otherwise)


def over(combine: Op, shape: Sequence[int], term: Callable[[At], Node], unrolled: int = UNROLLED) -> Node:
    """The sum, the product or the maximum of the terms at all the coordinates of a shape."""
    if (extent := math.prod(shape)) <= unrolled:
        terms = (term([*map(indices.number, at)]) for at in itertools.product(*map(range, shape)))
        result = functools.reduce(functools.partial(apply, combine), terms)
        return apply(combine, result, ZERO) if combine is Op.ADD and result.is_float else result  # A sum is never -0.0.
    return expressions.reduce(
        combine, term(indices.coordinates(indices.variable("j", extent), shape)), ReductionPlan(extent)
    )


def under(at: At, strides: Sequence[int], tap: At, dilations: Sequence[int] = (1, 1)) -> list[Node]:
    """Where a tap of the window for an output pixel lies in the padded image."""
    axes = zip(at, strides, tap, dilations, strict=True)
    return [indices.affine([(pixel, stride), (offset, apart)]) for pixel, stride, offset, apart in axes]
