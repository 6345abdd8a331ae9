"""The elementwise primitives. Their results for NaN, infinity and zero are DirectML's, on which the kernels rely."""

import functools
import struct
from collections.abc import Callable, Sequence

import torch

from keras_dml import layout
from keras_dml.d3d12.descriptions import DATA_TYPES
from keras_dml.kernels.ir.expressions import apply, literal, value_of
from keras_dml.kernels.ir.nodes import Node, Op
from keras_dml.operands import Operand
from keras_dml.primitives import directml
from keras_dml.primitives.base import Primitive
from keras_dml.primitives.directml import DirectMLCall
from keras_dml.primitives.lowering import (
    BYTES,
    FLOATS,
    FUSABLE,
    NUMBERS,
    ZERO,
    At,
    Lowering,
    Read,
    each_element,
    elementwise,
    number,
    rounded,
)
from keras_dml.runtime.native import aten
from keras_dml.torch_compat import OpOverload

# The options of an operator that takes a DML_SCALE_BIAS.
_NO_SCALE = (None,)
_UNSCALED = ((1.0, 0.0),)
_NEGATED = ((-1.0, 0.0),)
_INTEGERS = (torch.int32,)


def _define(
    kernel: OpOverload,
    kind: int,
    options: tuple = (),
    formula: Op | None = None,
    dtypes: Sequence[torch.dtype] = FLOATS,
    is_exact: bool = True,
    can_overwrite: bool = False,
    result: Callable[..., tuple[layout.Shape, torch.dtype]] | None = None,
) -> Primitive:
    return Primitive(
        kernel.overloadpacket.__name__,
        kernel,
        functools.partial(directml.broadcasting, kind, options),
        result,
        fused=elementwise(formula, dtypes, is_exact) if formula else None,
        can_overwrite=can_overwrite,
    )


def _mask(x: Operand) -> tuple[layout.Shape, torch.dtype]:
    return x.shape, torch.bool


def _choice(condition: Operand, a: Operand, b: Operand) -> tuple[layout.Shape, torch.dtype]:
    return layout.broadcast_shapes([condition.shape, a.shape, b.shape]), a.dtype


add = _define(aten.add.out, 4, (), Op.ADD, NUMBERS, is_exact=False, can_overwrite=True)
mul = _define(aten.mul.out, 24, (), Op.MUL, NUMBERS, is_exact=False, can_overwrite=True)
div = _define(aten.div.out, 10, (), Op.DIV, is_exact=False, can_overwrite=True)
remainder = _define(aten.remainder.Tensor_out, 102, (), Op.REMAINDER, _INTEGERS)
power = _define(aten.pow.Tensor_Tensor_out, 25, _NO_SCALE)
# Where one operand is NaN, these two give the other.
maximum = _define(aten.maximum.out, 21, (), Op.MAXIMUM, NUMBERS, can_overwrite=True)
minimum = _define(aten.minimum.out, 23, (), Op.MINIMUM, NUMBERS, can_overwrite=True)

from_zero = _define(aten.neg.out, directml.IDENTITY, _NEGATED, Op.NEG, can_overwrite=True)  # 0 - x: not -x for 0.0.
absolute = _define(aten.abs.out, 2, _NO_SCALE, Op.ABS, can_overwrite=True)
sign = _define(aten.sgn.out, 79, (), Op.SGN, can_overwrite=True)
rint = _define(aten.round.out, 99, (0,), Op.ROUND)  # Halves go to even.
floor = _define(aten.floor.out, 12, _NO_SCALE, Op.FLOOR)
ceil = _define(aten.ceil.out, 7, _NO_SCALE, Op.CEIL)

sqrt = _define(aten.sqrt.out, 29, _NO_SCALE, Op.SQRT, is_exact=False, can_overwrite=True)
exp = _define(aten.exp.out, 11, _UNSCALED, Op.EXP, is_exact=False, can_overwrite=True)
log = _define(aten.log.out, 13, _UNSCALED, Op.LOG, is_exact=False, can_overwrite=True)
erf = _define(aten.erf.out, 81, _UNSCALED, Op.ERF, is_exact=False, can_overwrite=True)
tanh = _define(aten.tanh.out, 84, _NO_SCALE, Op.TANH, is_exact=False, can_overwrite=True)
sigmoid = _define(aten.sigmoid.out, 47, (), Op.SIGMOID, is_exact=False, can_overwrite=True)
gelu = _define(aten.gelu.out, 157, (), Op.GELU, is_exact=False)
sin = _define(aten.sin.out, 28, _NO_SCALE, Op.SIN, is_exact=False)
cos = _define(aten.cos.out, 9, _NO_SCALE, Op.COS, is_exact=False)
tan = _define(aten.tan.out, 31, _NO_SCALE)

eq = _define(aten.eq.Tensor_out, 15, (), Op.EQ, FUSABLE)
gt = _define(aten.gt.Tensor_out, 16, (), Op.GT, NUMBERS)
lt = _define(aten.lt.Tensor_out, 17, (), Op.LT, NUMBERS)
ge = _define(aten.ge.Tensor_out, 126, (), Op.GE, NUMBERS)
le = _define(aten.le.Tensor_out, 127, (), Op.LE, NUMBERS)
isnan = _define(aten.isnan.default, 80, (), Op.ISNAN, result=_mask)
isinf = _define(aten.isinf.default, 100, (0,), Op.ISINF, result=_mask)  # Either sign counts.
where = _define(aten.where.self, 88, (), Op.WHERE, FUSABLE, result=_choice)

logical_and = _define(aten.logical_and.out, 14, (), Op.LOGICAL_AND, BYTES)
logical_or = _define(aten.logical_or.out, 19, (), Op.LOGICAL_OR, BYTES)
logical_xor = _define(aten.logical_xor.out, 20, (), Op.LOGICAL_XOR, BYTES)
logical_not = _define(aten.logical_not.out, 18, (), Op.LOGICAL_NOT, BYTES)
bitwise_and = _define(aten.bitwise_and.Tensor_out, 121, (), Op.BITWISE_AND, (*_INTEGERS, *BYTES, torch.int8))
bitwise_or = _define(aten.bitwise_or.Tensor_out, 122, (), Op.BITWISE_OR, (*_INTEGERS, *BYTES, torch.int8))
bitwise_not = _define(aten.bitwise_not.out, 124, (), Op.BITWISE_NOT, _INTEGERS)


def _clamp_in_directml(x: Operand, low: float, high: float, out: Operand) -> DirectMLCall:
    code = {torch.float32: "f", torch.float16: "e", torch.int32: "i", torch.int64: "q"}[x.dtype]
    return directml.call(153, [x], out, None, DATA_TYPES[x.dtype], struct.pack(code, low), struct.pack(code, high))


def _clamp_fused(x: Operand, low: float, high: float, out: Operand) -> Lowering:
    least = number(low, x)
    most = number(high, x)
    return each_element(out, lambda read, at: apply(Op.MINIMUM, apply(Op.MAXIMUM, read(x, at), least), most), 1)


clamp = Primitive("clamp", aten.clamp.out, _clamp_in_directml, fused=_clamp_fused)


def _leaky_relu_fused(x: Operand, slope: float, out: Operand) -> Lowering:
    def value(read: Read, at: At) -> Node:
        scaled = rounded(apply(Op.MUL, own := read(x, at), number(slope, x)), out)
        return apply(Op.WHERE, apply(Op.LT, own, ZERO), scaled, own)

    return each_element(out, value, 1)


leaky_relu = Primitive(
    "leaky_relu",
    aten.leaky_relu.out,
    lambda x, slope, out: directml.call(39, [x], out, float(slope)),
    fused=_leaky_relu_fused,
)


def _multiply_add(x: Node, shift: Node, factor: Node, offset: Node) -> Node:
    return apply(Op.ADD, apply(Op.MUL, x if value_of(shift) == 0 else apply(Op.SUB, x, shift), factor), offset)


def multiply_add_fused(x: Operand, shift: Operand, factor: Operand, offset: Operand, out: Operand) -> Lowering:
    """The lowering of (x - shift) * factor + offset, with vectors along the second axis."""
    vectors = shift, factor, offset
    return each_element(out, lambda read, at: _multiply_add(read(x, at), *(read(v, at[1:2]) for v in vectors)), 4)


def _batch_norm_in_directml(
    x: Operand,
    weight: Operand,
    bias: Operand,
    mean: Operand,
    variance: Operand,
    training: bool,
    momentum: float,
    epsilon: float,
    out: Operand,
) -> DirectMLCall:
    vectors = [directml.along_channels(each, (each.shape[0], 1, 1, 1)) for each in (mean, variance, weight, bias)]
    return directml.call(72, [x, *vectors], out, 1, float(epsilon), None)


def _batch_norm_fused(
    x: Operand,
    weight: Operand,
    bias: Operand,
    mean: Operand,
    variance: Operand,
    training: bool,
    momentum: float,
    epsilon: float,
    out: Operand,
) -> Lowering | None:
    def value(read: Read, at: At) -> Node:
        deviation = apply(Op.SQRT, apply(Op.ADD, read(variance, at[1:2]), literal(float(epsilon))))
        factor = apply(Op.DIV, read(weight, at[1:2]), deviation)
        return _multiply_add(read(x, at), read(mean, at[1:2]), factor, read(bias, at[1:2]))

    return each_element(out, value, 5) if x.dtype is torch.float32 else None


# With given statistics, as in inference. Its kernel returns them after the result.
batch_norm = Primitive(
    "batch_norm",
    aten.native_batch_norm.default,
    _batch_norm_in_directml,
    lambda x, *_: (x.shape, x.dtype),
    fused=_batch_norm_fused,
    has_meta_command=True,
)
