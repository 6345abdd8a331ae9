"""Each primitive as the DirectML operator that torch-directml makes for it, so that both give the same bits."""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from keras_dml import layout
from keras_dml.compiler.graph import COPY, Instruction, Operand
from keras_dml.d3d12.descriptions import DATA_TYPES, Layout, Operator
from keras_dml.runtime.native import aten
from keras_dml.torch_compat import OpOverload

Ints = Sequence[int]
_RANK = 4
_UNSCALED = (1.0, 0.0)  # A DML_SCALE_BIAS. The numbers below are from DML_OPERATOR_TYPE.
_IDENTITY, _CONVOLUTION, _GEMM, _REDUCE, _CAST = 1, 53, 54, 55, 61


class Call(NamedTuple):
    """An operator, and what is bound to it. None is an optional tensor that is left out."""

    operator: Operator
    inputs: Sequence[Operand | None]
    outputs: Sequence[Operand]
    multiplications: int = 0


# Each takes the primitive's positional arguments, and then the operands that it writes.
TRANSLATIONS: dict[OpOverload, Callable[..., Call]] = {}


def translate(each: Instruction) -> Call:
    return TRANSLATIONS[each.op](*each.given, *each.writes)


def _translates(op: OpOverload) -> Callable[[Callable[..., Call]], Callable[..., Call]]:
    return lambda function: TRANSLATIONS.setdefault(op, function)


def padded(size: int) -> int:
    """DirectML reads and writes whole words."""
    return -(-size // 4) * 4


def reach(x: Operand) -> int:
    return _layout(x.buffer.dtype, x.shape, x.strides).bytes


@functools.lru_cache(4096)
def _layout(dtype: torch.dtype, shape: layout.Shape, strides: layout.Shape) -> Layout:
    missing, size = _RANK - len(shape), layout.span(shape, strides) * dtype.itemsize
    return Layout(dtype, (1,) * missing + shape, (0,) * missing + strides, padded(size))


def _of(x: Operand) -> Layout:
    return _layout(x.buffer.dtype, x.shape, x.strides)


def _axis(x: Operand, dim: int) -> int:
    return dim % len(x.shape) + _RANK - len(x.shape)


def _call(kind: int, inputs: Sequence[Operand | None], out: Operand, *options: Any) -> Call:
    """Most descriptions are the inputs, the output, and then the options."""
    return Call(Operator(kind, (*(x and _of(x) for x in inputs), _of(out), *options)), inputs, [out])


def copier(size: int, rebindable: bool = False) -> Operator:
    """Copies bytes with a shader, so that no buffer has to change its state."""
    words = _layout(torch.uint32, (padded(size) // 4,), (1,))
    return Operator(_IDENTITY, (words, words, None), rebindable)


def _elementwise(kind: int, options: tuple, *operands: Operand) -> Call:
    *inputs, out = operands
    spread = [
        x if x.shape == out.shape else Operand(x.buffer, out.shape, layout.broadcast_strides(x[1:], out.shape))
        for x in inputs
    ]
    return _call(kind, spread, out, *options)


for _options, _kinds in {
    (): {
        **{"add.out": 4, "div.out": 10, "maximum.out": 21, "minimum.out": 23, "mul.out": 24, "sgn.out": 79},
        **{"logical_and.out": 14, "logical_not.out": 18, "logical_or.out": 19, "logical_xor.out": 20},
        **{"eq.Tensor_out": 15, "gt.Tensor_out": 16, "lt.Tensor_out": 17, "ge.Tensor_out": 126, "le.Tensor_out": 127},
        **{"bitwise_and.Tensor_out": 121, "bitwise_or.Tensor_out": 122, "bitwise_not.out": 124},
        **{"sigmoid.out": 47, "isnan.default": 80, "where.self": 88, "remainder.Tensor_out": 102, "gelu.out": 157},
    },
    (None,): {
        **{"abs.out": 2, "ceil.out": 7, "cos.out": 9, "floor.out": 12, "pow.Tensor_Tensor_out": 25},
        **{"sin.out": 28, "sqrt.out": 29, "tan.out": 31, "tanh.out": 84},
    },
    (_UNSCALED,): {"exp.out": 11, "log.out": 13, "erf.out": 81},
    ((-1.0, 0.0),): {"neg.out": _IDENTITY},
    (0,): {"round.out": 99, "isinf.default": 100},  # Halves go to even; either sign counts.
}.items():
    for _name, _kind in _kinds.items():
        _packet, _overload = _name.split(".")
        TRANSLATIONS[getattr(getattr(aten, _packet), _overload)] = functools.partial(_elementwise, _kind, _options)


@_translates(COPY)
def _copy(source: Operand, target: Operand) -> Call:
    same = source.buffer.dtype is target.buffer.dtype
    return _elementwise(_IDENTITY, (None,), source, target) if same else _elementwise(_CAST, (), source, target)


@_translates(aten.leaky_relu.out)
def _leaky_relu(x: Operand, slope: float, out: Operand) -> Call:
    return _call(39, [x], out, float(slope))


@_translates(aten.clamp.out)
def _clamp(x: Operand, low: float, high: float, out: Operand) -> Call:
    dtype = x.buffer.dtype
    code = {torch.float32: "f", torch.float16: "e", torch.int32: "i", torch.int64: "q"}[dtype]
    return _call(153, [x], out, None, DATA_TYPES[dtype], struct.pack(code, low), struct.pack(code, high))


def _reduce(function: int, x: Operand, dims: Ints | int, keepdim: bool, out: Operand) -> Call:
    axes = tuple(_axis(x, dim) for dim in ([dims] if isinstance(dims, int) else dims))
    return Call(Operator(_REDUCE, (function, _of(x), _of(out), len(axes), axes)), [x], [out])


for _op, _function in {
    aten.argmax.out: 0,
    aten.mean.out: 2,
    aten.amax.out: 7,
    aten.prod.int_out: 9,
    aten.sum.IntList_out: 10,
}.items():
    TRANSLATIONS[_op] = functools.partial(_reduce, _function)


@_translates(aten.norm.out)
def _norm(x: Operand, order: int, dims: Ints, keepdim: bool, out: Operand) -> Call:
    return _reduce({1: 3, 2: 4}[order], x, dims, keepdim, out)


@_translates(aten.cumsum.out)
def _cumsum(x: Operand, dim: int, out: Operand) -> Call:
    return _call(105, [x], out, _axis(x, dim), 0, 0)


def _softmax(kind: int, x: Operand, dim: int, half_to_float: bool, out: Operand) -> Call:
    return _call(kind, [x], out, 1, (_axis(x, dim),))


TRANSLATIONS[aten._softmax.out] = functools.partial(_softmax, 158)
TRANSLATIONS[aten._log_softmax.out] = functools.partial(_softmax, 159)


def _with_indices(kind: int, x: Operand, out: Operand, indices: Operand, *options: Any) -> Call:
    """Only the low half of each int64 index is written."""
    whole = _of(indices)
    low = whole._replace(dtype=torch.uint32, strides=tuple(2 * stride for stride in whole.strides))
    return Call(Operator(kind, (_of(x), _of(out), low, *options)), [x], [out, indices])


@_translates(aten.topk.values)
def _topk(x: Operand, count: int, dim: int, largest: bool, ordered: bool, out: Operand, indices: Operand) -> Call:
    return _with_indices(112, x, out, indices, _axis(x, dim), count, int(largest))


@_translates(aten.index_select.out)
def _index_select(x: Operand, dim: int, index: Operand, out: Operand) -> Call:
    return _call(67, [x, index], out, _axis(x, dim), 1)


@_translates(aten.gather.out)
def _gather(x: Operand, dim: int, index: Operand, out: Operand) -> Call:
    return _call(107, [x, index], out, _axis(x, dim))


@_translates(aten.scatter.src_out)
def _scatter(x: Operand, dim: int, index: Operand, source: Operand, out: Operand) -> Call:
    return _call(94, [x, index, source], out, _axis(x, dim))


@_translates(aten.cat.out)
def _cat(parts: Sequence[Operand], dim: int, out: Operand) -> Call:
    return Call(Operator(63, (len(parts), tuple(map(_of, parts)), _of(out), _axis(out, dim))), parts, [out])


@_translates(aten.constant_pad_nd.default)
def _pad(x: Operand, amounts: Ints, value: float, out: Operand) -> Call:
    before, after = (((*amounts[side::2], 0, 0, 0)[:_RANK])[::-1] for side in (0, 1))
    return _call(64, [x], out, 0, float(value), _RANK, before, after)


@_translates(aten.mm.out)
def _mm(a: Operand, b: Operand, out: Operand) -> Call:
    call = _call(_GEMM, [a, b, None], out, 0, 0, 1.0, 0.0, None)
    return call._replace(multiplications=math.prod(out.shape) * a.shape[1])


def _along_channels(x: Operand, strides: layout.Shape) -> Operand:
    return Operand(x.buffer, (1, x.shape[0], 1, 1), tuple(step * x.strides[0] for step in strides))


@_translates(aten.convolution_overrideable.default)
def _convolution(x: Operand, weight: Operand, bias: Operand | None, *rest: Any) -> Call:
    stride, padding, dilation, transposed, output_padding, groups, out = rest
    windows = map(tuple, (stride, dilation, padding, padding, output_padding))
    inputs = [x, weight, bias and _along_channels(bias, (1, 1, 0, 0))]
    call = _call(_CONVOLUTION, inputs, out, 1, int(transposed), 2, *windows, groups, None)  # A cross-correlation.
    return call._replace(multiplications=math.prod((x if transposed else out).shape) * math.prod(weight.shape[1:]))


@_translates(aten.native_batch_norm.default)
def _batch_norm(x: Operand, weight: Operand, bias: Operand, mean: Operand, variance: Operand, *rest: Any) -> Call:
    _, _, epsilon, out, *_ = rest
    vectors = [_along_channels(each, (each.shape[0], 1, 1, 1)) for each in (mean, variance, weight, bias)]
    return _call(72, [x, *vectors], out, 1, float(epsilon), None)


def _windows(size: Ints, stride: Ints, padding: Ints) -> tuple:
    return 2, tuple(stride), tuple(size), tuple(padding), tuple(padding)


@_translates(aten.max_pool2d_with_indices.out)
def _max_pool(x: Operand, size: Ints, stride: Ints, padding: Ints, *rest: Any) -> Call:
    *_, out, indices = rest
    return _with_indices(91, x, out, indices, *_windows(size, stride, padding))


@_translates(aten.max_pool2d_with_indices_backward.grad_input)
def _max_pool_gradient(grad: Operand, x: Operand, size: Ints, stride: Ints, padding: Ints, *rest: Any) -> Call:
    return _call(131, [x, grad], rest[-1], *_windows(size, stride, padding), (1, 1))


@_translates(aten.avg_pool2d.out)
def _average_pool(x: Operand, size: Ints, stride: Ints, padding: Ints, *rest: Any, kind: int = 56) -> Call:
    _, with_padding, _, out = rest
    return _call(kind, [x], out, *_windows(size, stride, padding), int(with_padding))


@_translates(aten.avg_pool2d_backward.grad_input)
def _average_pool_gradient(grad: Operand, x: Operand, *rest: Any) -> Call:
    return _average_pool(grad, *rest, kind=130)
