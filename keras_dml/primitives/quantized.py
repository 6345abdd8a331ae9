"""The matmul with quantized weights, which are unpacked as they are loaded. DirectML lacks it, so it is our shader."""

import dataclasses

import torch

from keras_dml import layout, torch_compat
from keras_dml.kernels.ir import expressions, indices
from keras_dml.kernels.ir.expressions import apply, literal
from keras_dml.kernels.ir.nodes import Node, Op
from keras_dml.kernels.ir.program import ACCUMULATOR, Matmul, Store
from keras_dml.operands import Operand
from keras_dml.primitives.base import Primitive
from keras_dml.primitives.linear import ALWAYS, element, matmul_axes
from keras_dml.primitives.lowering import address, rounded

Axes = tuple[tuple[int, int], ...]  # Each with its size, and its stride among the weights.


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How codes stand for weights: as (code - zero) * scale, or code / scale."""

    shape: layout.Shape  # Of the weights.
    packed_axis: int | None = None  # Along it a byte has two codes, the first in its low half.
    group_axis: int | None = None  # Along it there is a scale and a zero point for each group of weights.
    group_size: int = 0  # Unless this is given, a vector says which group each weight is in.
    divides: bool = False


def _as_float(x: Node) -> Node:
    return x if x.is_float else apply(Op.TO_FLOAT, x)


def _as_matmul(
    x: Operand,
    codes: Operand,
    scale: Operand | None,
    zero: Operand | None,
    groups: Operand | None,
    encoding: Encoding,
    axes: tuple[Axes, Axes, Axes],
    out: Operand,
) -> Matmul:
    """`axes` are those of the weights that make up the batch, the columns and the terms."""
    batch, columns, terms = ([size for size, _ in each] for each in axes)
    sizes, (in_batch, _, in_columns, in_terms) = matmul_axes(batch, x.shape[1:2], columns, terms)
    strides = (stride for each in axes for _, stride in each)
    place = indices.affine(zip([*in_batch, *in_columns, *in_terms], strides, strict=True))
    at = indices.coordinates(place, encoding.shape)
    if (axis := encoding.packed_axis) is None:
        code = element(codes, at)
    else:
        byte = element(codes, [*at[:axis], indices.div_mod(at[axis], 2, codes.shape[axis]), *at[axis + 1 :]])
        nibble = Op.SIGNED_NIBBLE_OF if codes.dtype is torch.int8 else Op.NIBBLE_OF
        code = apply(nibble, byte, indices.div_mod(at[axis], 1, 2))
    if (axis := encoding.group_axis) is not None and encoding.group_size:
        at[axis] = indices.div_mod(at[axis], encoding.group_size, encoding.shape[axis])
    elif axis is not None and groups and scale:
        group = element(groups, [at[axis]])
        at[axis] = expressions.position(apply(Op.TO_INTEGER, group) if group.is_float else group, scale.shape[axis])
    if zero and not zero.dtype.is_floating_point:
        weight = _as_float(apply(Op.SUB, code, element(zero, at)))
    else:
        weight = apply(Op.SUB, _as_float(code), element(zero, at)) if zero else _as_float(code)
    if scale:
        factor = element(scale, at)
        weight = apply(Op.MUL, weight, apply(Op.DIV, literal(1.0), factor) if encoding.divides else factor)
    b, m, n, k = sizes.variables
    total = rounded(ACCUMULATOR, out) if out.dtype.is_floating_point else apply(Op.TO_INTEGER, ACCUMULATOR)
    store = Store(out.buffer, address(out, [b, m, n]), total)
    return Matmul(sizes, _as_float(element(x, [b, m, k])), weight, (store,), ALWAYS)


_library = torch_compat.lasting_library("keras_dml", "FRAGMENT")
_library.define(  # It only names the primitive. `executors.eager_shaders` runs it.
    "quantized_matmul(Tensor x, Tensor codes, Tensor? scale, Tensor? zero, Tensor? groups, Any encoding, Any axes, *, "
    "Tensor(a!) out) -> ()"
)
matmul = Primitive("quantized_matmul", torch.ops.keras_dml.quantized_matmul.default, matmul=_as_matmul)
