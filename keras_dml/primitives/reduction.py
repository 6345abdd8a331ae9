"""The primitives that work along axes: sums and their relatives, softmax, scans and selection."""

import functools
import math

from keras_dml import layout
from keras_dml.d3d12.descriptions import Operator
from keras_dml.kernels.ir import indices
from keras_dml.kernels.ir.expressions import apply, literal
from keras_dml.kernels.ir.nodes import Node, Op
from keras_dml.operands import Operand
from keras_dml.primitives import directml, pointwise
from keras_dml.primitives.base import Emit, Primitive
from keras_dml.primitives.directml import DirectMLCall, Ints
from keras_dml.primitives.lowering import FLOATS, NUMBERS, UNROLLED, ZERO, At, Lowering, Output, Read, over, rounded
from keras_dml.runtime.native import aten
from keras_dml.torch_compat import OpOverload

_REDUCE = 55
_LONG = 1 << 11  # Fewer terms are still in the cache for a second pass.


def _in_directml(function: int, x: Operand, dims: Ints | int, keepdim: bool, out: Operand) -> DirectMLCall:
    """`function` is a DML_REDUCE_FUNCTION."""
    axes = tuple(directml.axis(x, dim) for dim in ([dims] if isinstance(dims, int) else dims))
    fields = function, directml.describe(x), directml.describe(out), len(axes), axes
    return DirectMLCall(Operator(_REDUCE, fields), [x], [out])


def _fused(combine: Op, averages: bool, x: Operand, dims: Ints | int, keepdim: bool, out: Operand) -> Lowering | None:
    if x.dtype is not out.dtype or x.dtype not in (FLOATS if averages else NUMBERS):
        return None
    given = {dim % len(x.shape) for dim in ([dims] if isinstance(dims, int) else dims)}
    axes = [axis for axis in layout.memory_order(x.shape, x.strides) if axis in given]
    extent = math.prod(shape := [x.shape[axis] for axis in axes])

    def value(read: Read, at: At) -> Node:
        def term(inner: At) -> Node:
            return read(x, [*(dict(enumerate(at)) | dict(zip(axes, inner, strict=True))).values()])

        result = over(combine, shape, term)
        return rounded(apply(Op.DIV, result, literal(float(extent))) if averages else result, out)

    return Lowering([Output(out, value)], [x.elements], extent > UNROLLED)


def variance_fused(x: Operand, mean: Operand, axis: int, out: Operand) -> Lowering | None:
    """The biased variance for each place along an axis. Its terms do without the mean, so one pass can make both."""
    axes = [each for each in layout.memory_order(x.shape, x.strides) if each != axis]
    extent = math.prod(shape := [x.shape[each] for each in axes])
    if extent < _LONG:
        return None

    def value(read: Read, at: At) -> Node:
        def element(inner: At) -> Node:
            own = {axis: at[0], **dict(zip(axes, inner, strict=True))}
            return read(x, [own[each] for each in range(len(x.shape))])

        first = element([indices.number(0)] * len(axes))  # Far from zero, a running mean would be too coarse.
        squares = over(Op.REDUCE_SQUARES, shape, lambda inner: apply(Op.SUB, element(inner), first))
        spoilt = apply(Op.MUL, read(mean, at), ZERO)  # An infinity gives NaN, wherever it is among the terms.
        return apply(Op.ADD, apply(Op.DIV, squares, literal(float(extent))), spoilt)

    return Lowering([Output(out, value)], [x.elements, out.elements], True)


def _define(kernel: OpOverload, function: int, combine: Op | None = None, averages: bool = False) -> Primitive:
    return Primitive(
        kernel.overloadpacket.__name__,
        kernel,
        functools.partial(_in_directml, function),
        fused=functools.partial(_fused, combine, averages) if combine else None,
        has_meta_command=True,
    )


total = _define(aten.sum.IntList_out, 10, Op.ADD)
mean = _define(aten.mean.out, 2, Op.ADD, averages=True)
prod = _define(aten.prod.int_out, 9, Op.MUL)
amax = _define(aten.amax.out, 7, Op.MAXIMUM)
argmax = _define(aten.argmax.out, 0)
norm = Primitive(
    "norm", aten.norm.out, lambda x, order, *rest: _in_directml({1: 3, 2: 4}[order], x, *rest), has_meta_command=True
)
cumsum = Primitive(
    "cumsum", aten.cumsum.out, lambda x, dim, out: directml.call(105, [x], out, directml.axis(x, dim), 0, 0)
)


def _topk_in_directml(
    x: Operand, count: int, dim: int, largest: bool, ordered: bool, out: Operand, places: Operand
) -> DirectMLCall:
    return directml.with_indices(112, x, out, places, directml.axis(x, dim), count, int(largest))


topk = Primitive("topk", aten.topk.values, _topk_in_directml)


def _softmax_in_directml(kind: int, rows: Operand, dim: int, half_to_float: bool, out: Operand) -> DirectMLCall:
    return directml.call(kind, [rows], out, 1, (directml.axis(rows, dim),))


def _softmax_parts(emit: Emit, rows: Operand) -> tuple[Operand, Operand, Operand]:
    """The rows less their maxima, the exponentials of those, and their sums."""
    column = (rows.shape[0], 1)
    largest = emit(amax, rows, [1], True, out=rows.new(column))
    shifted = emit(pointwise.add, rows, emit(pointwise.from_zero, largest))
    powers = emit(pointwise.exp, shifted)
    return shifted, powers, emit(total, powers, [1], True, out=rows.new(column))


def _decompose_softmax(emit: Emit, rows: Operand, dim: int, half_to_float: bool, out: Operand) -> None:
    emit(pointwise.div, *_softmax_parts(emit, rows)[1:], out=out)


def _decompose_log_softmax(emit: Emit, rows: Operand, dim: int, half_to_float: bool, out: Operand) -> None:
    shifted, _, totals = _softmax_parts(emit, rows)
    emit(pointwise.add, shifted, emit(pointwise.from_zero, emit(pointwise.log, totals)), out=out)


# These two take a matrix, along whose rows they work.
softmax = Primitive(
    "softmax", aten._softmax.out, functools.partial(_softmax_in_directml, 158), decomposition=_decompose_softmax
)
log_softmax = Primitive(
    "log_softmax",
    aten._log_softmax.out,
    functools.partial(_softmax_in_directml, 159),
    decomposition=_decompose_log_softmax,
)
