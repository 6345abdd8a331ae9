"""What each primitive that can be fused computes: an expression for the element at some coordinates."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import float16, float32, int32, uint8

from keras_dml.compiler.graph import COPY, Instruction, Operand
from keras_dml.compiler.shaders import expressions, indices
from keras_dml.compiler.shaders.expressions import Team, apply, inside, literal, only_if
from keras_dml.compiler.shaders.nodes import Node
from keras_dml.runtime.native import aten
from keras_dml.tensors import idioms, layout

At = Sequence[Node]
Read = Callable[[Operand, At], Node]  # It broadcasts.
Value = Callable[[Read, At], Node]
_FLOATS, _BYTES = (float32, float16), (torch.bool, uint8)
_NUMBERS = (*_FLOATS, int32)
_MAX_ELEMENTS = 1 << 27  # What Direct3D promises to a view.
FEW_TERMS = 1 << 22  # Up to this many in all, a sum of products takes about as long as its dispatch.
_UNROLLED, _CHOSEN_PARTS = 8, 4


class Piece(NamedTuple):
    target: Operand
    value: Value
    offset: int = 0


class Definition(NamedTuple):
    pieces: Sequence[Piece]
    # How many elements it reads of each operand. None is for one that it reads in windows or at random.
    visits: Sequence[int | None]
    reduces: bool = False


_DEFINERS: dict[Any, Callable[..., Definition | None]] = {}


def suits(each: Instruction) -> bool:
    return all(x.dtype in (*_NUMBERS, *_BYTES) and x.size <= _MAX_ELEMENTS for x in each.buffers)


def define(each: Instruction) -> Definition | None:
    """None leaves the instruction to DirectML."""
    if not suits(each) or each.op not in _DEFINERS or len(each.writes) != 1:
        return None
    return _DEFINERS[each.op](*each.given, *each.writes)


def defines(op: Any) -> Callable[[Callable[..., Definition | None]], Callable[..., Definition | None]]:
    return lambda function: _DEFINERS.setdefault(op, function)


def _each_element(out: Operand, value: Value, operands: int) -> Definition:
    return Definition([Piece(out, value)], [out.elements] * operands)


def rounded(x: Node, out: Operand) -> Node:
    return apply("round_to_half", x) if out.buffer.dtype is float16 else x


def _number(value: float, like: Operand) -> Node:
    return literal(torch.tensor(value, dtype=like.buffer.dtype, device="cpu").item())


def _elementwise(name: str, dtypes: Sequence[torch.dtype], is_exact: bool, *operands: Operand) -> Definition | None:
    *inputs, out = operands
    if len({x.buffer.dtype for x in inputs[name == "where" :]}) > 1 or inputs[-1].buffer.dtype not in dtypes:
        return None

    def value(read: Read, at: At) -> Node:
        result = apply(name, *(read(x, at) for x in inputs))
        return result if is_exact else rounded(result, out)

    return _each_element(out, value, len(inputs))


for (_dtypes, _is_exact), _names in {
    (_NUMBERS, False): "add.out mul.out",
    (_NUMBERS, True): "maximum.out minimum.out gt.Tensor_out lt.Tensor_out ge.Tensor_out le.Tensor_out",
    ((*_NUMBERS, *_BYTES), True): "eq.Tensor_out where.self",
    (_FLOATS, False): "div.out sqrt.out exp.out log.out sin.out cos.out tanh.out sigmoid.out erf.out gelu.out",
    (_FLOATS, True): "neg.out abs.out sgn.out round.out floor.out ceil.out isnan.default isinf.default",
    (_BYTES, True): "logical_and.out logical_or.out logical_xor.out logical_not.out",
    ((int32, *_BYTES), True): "bitwise_and.Tensor_out bitwise_or.Tensor_out",
    ((int32,), True): "bitwise_not.out remainder.Tensor_out",
}.items():
    for _name, _overload in (each.split(".") for each in _names.split()):
        defines(getattr(getattr(aten, _name), _overload))(functools.partial(_elementwise, _name, _dtypes, _is_exact))

for _idiom in idioms.ALL:
    defines(_idiom.name)(functools.partial(_elementwise, _idiom.name, _FLOATS, True))

_CASTS = {
    **{(float16, float32): "", (float32, float16): "round_to_half", (int32, float32): "to_float"},
    **{(float32, int32): "to_integer", (float16, int32): "to_integer"},
}


@defines(COPY)
def _copy(source: Operand, out: Operand) -> Definition | None:
    pair = source.buffer.dtype, out.buffer.dtype
    if (cast := "" if pair[0] is pair[1] else _CASTS.get(pair)) is None:
        return None
    return _each_element(out, lambda read, at: apply(cast, read(source, at)) if cast else read(source, at), 1)


@defines(aten.clamp.out)
def _clamp(x: Operand, low: float, high: float, out: Operand) -> Definition:
    bounds = _number(low, x), _number(high, x)
    return _each_element(out, lambda read, at: apply("minimum", apply("maximum", read(x, at), bounds[0]), bounds[1]), 1)


@defines(aten.leaky_relu.out)
def _leaky_relu(x: Operand, slope: float, out: Operand) -> Definition:
    def value(read: Read, at: At) -> Node:
        scaled = rounded(apply("mul", own := read(x, at), _number(slope, x)), out)
        return apply("where", apply("lt", own, literal(0.0)), scaled, own)

    return _each_element(out, value, 1)


@defines(aten.native_batch_norm.default)
def _batch_norm(x: Operand, *rest: Any) -> Definition | None:
    """The eager kernels use it as a multiply-add, with constant vectors that change nothing."""
    *vectors, _, _, epsilon, out = rest

    def value(read: Read, at: At) -> Node:
        result, (factor, bias, mean, variance) = read(x, at), (read(each, at[1:2]) for each in vectors)
        if expressions.value_of(mean) != 0:
            result = apply("sub", result, mean)
        if epsilon or expressions.value_of(variance) != 1:
            factor = apply("div", factor, apply("sqrt", apply("add", variance, literal(float(epsilon)))))
        return apply("add", apply("mul", result, factor), bias)

    return _each_element(out, value, 5) if x.buffer.dtype is float32 else None


def over(op: str, shape: Sequence[int], term: Callable[[At], Node], unrolled: int) -> Node:
    """The sum, the product or the maximum of the terms at all these coordinates."""
    if (extent := math.prod(shape)) <= unrolled:
        terms = (term([*map(indices.number, at)]) for at in itertools.product(*map(range, shape)))
        result = functools.reduce(functools.partial(apply, op), terms)
        return apply(op, result, literal(0.0)) if op == "add" and result.is_float else result  # A sum is never -0.0.
    return expressions.reduce(op, term(indices.coordinates(indices.variable("j", extent), shape)), Team(extent))


def _reduction(op: str, averages: bool, x: Operand, dims: Any, keepdim: bool, out: Operand) -> Definition | None:
    if x.buffer.dtype is not out.buffer.dtype or x.buffer.dtype not in (_FLOATS if averages else _NUMBERS):
        return None
    given = {dim % len(x.shape) for dim in ([dims] if isinstance(dims, int) else dims)}
    axes = [axis for axis in layout.memory_order(x.shape, x.strides) if axis in given]
    extent = math.prod(shape := [x.shape[axis] for axis in axes])

    def value(read: Read, at: At) -> Node:
        def term(inner: At) -> Node:
            return read(x, [*(dict(enumerate(at)) | dict(zip(axes, inner, strict=True))).values()])

        total = over(op, shape, term, _UNROLLED)
        return rounded(apply("div", total, literal(float(extent))) if averages else total, out)

    return Definition([Piece(out, value)], [x.elements], extent > _UNROLLED)


defines(aten.sum.IntList_out)(functools.partial(_reduction, "add", False))
defines(aten.mean.out)(functools.partial(_reduction, "add", True))
defines(aten.prod.int_out)(functools.partial(_reduction, "mul", False))
defines(aten.amax.out)(functools.partial(_reduction, "maximum", False))


@defines(aten.mm.out)
def _product(a: Operand, b: Operand, out: Operand) -> Definition | None:
    """Only a small one, such as a recurrent cell's. For a large one a driver has its maker's kernels."""

    def value(read: Read, at: At) -> Node:
        total = over("add", b.shape[:1], lambda k: apply("mul", read(a, [at[0], *k]), read(b, [*k, at[1]])), _UNROLLED)
        return rounded(total, out)

    terms = out.elements * b.shape[0]
    return Definition([Piece(out, value)], [terms] * 2, b.shape[0] > _UNROLLED) if terms <= FEW_TERMS else None


def _looked_up(x: Operand, dim: int, index: Operand, out: Operand, where: Callable[[At], At]) -> Definition:
    def value(read: Read, at: At) -> Node:
        return read(x, [*at[:dim], expressions.position(read(index, where(at)), x.shape[dim]), *at[dim + 1 :]])

    is_slice = index.elements == 1 and index.buffer.is_constant
    return Definition([Piece(out, value)], [out.elements if is_slice else None, out.elements])


@defines(aten.index_select.out)
def _index_select(x: Operand, dim: int, index: Operand, out: Operand) -> Definition:
    dim %= len(x.shape)
    return _looked_up(x, dim, index, out, lambda at: at[dim : dim + 1])


@defines(aten.gather.out)
def _gather(x: Operand, dim: int, index: Operand, out: Operand) -> Definition:
    return _looked_up(x, dim % len(x.shape), index, out, lambda at: at)


def placed(read: Read, x: Operand, at: At, starts: Sequence[int], otherwise: Node) -> Node:
    """x with its corner at these coordinates."""
    axes = list(zip(at, starts, x.shape, strict=True))
    return only_if([inside(*each) for each in axes], read(x, [indices.within(*each) for each in axes]), otherwise)


@defines(aten.constant_pad_nd.default)
def _pad(x: Operand, amounts: Sequence[int], filler: float, out: Operand) -> Definition | None:
    if x.buffer.dtype not in _FLOATS or min(amounts) < 0:
        return None
    starts = (*amounts[::2], 0, 0, 0)[: len(x.shape)][::-1]
    return Definition([Piece(out, lambda read, at: placed(read, x, at, starts, _number(filler, x)))], [x.elements])


@defines(aten.cat.out)
def _cat(parts: Sequence[Operand], dim: int, out: Operand) -> Definition:
    """Of a few parts, each element chooses one. Many are stored one by one."""
    dim %= len(out.shape)
    starts = list(zip(parts, itertools.accumulate((x.shape[dim] for x in parts), initial=0), strict=False))

    def value(read: Read, at: At) -> Node:
        result = _number(0, out)
        for x, start in starts:
            result = placed(read, x, at, [start * (axis == dim) for axis in range(len(at))], result)
        return result

    def piece(x: Operand, start: int) -> Piece:
        return Piece(out._replace(shape=x.shape), lambda read, at: read(x, at), start * out.strides[dim])

    pieces = [piece(*each) for each in starts] if len(parts) > _CHOSEN_PARTS else [Piece(out, value)]
    return Definition(pieces, [x.elements for x in parts])
