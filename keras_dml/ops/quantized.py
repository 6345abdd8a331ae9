"""Quantized weights as a tensor that is never unpacked, and their product with an ordinary one."""

import dataclasses
import math
import string
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keras_dml import layout
from keras_dml.kernels.ir.program import MAX_VIEW
from keras_dml.primitives import quantized
from keras_dml.primitives.lowering import FLOATS
from keras_dml.primitives.quantized import Axes, Encoding
from keras_dml.tensors import buffers, wrappers

_MOST_WORK = 1 << 35  # The multiplications of one dispatch. Windows resets a GPU that is busy for two seconds.


@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """A view of the weights that some codes stand for. The scale and the zero point have as many axes as those."""

    codes: Tensor
    encoding: Encoding
    dtype: torch.dtype
    shape: torch.Size
    strides: layout.Shape
    scale: Tensor | None = None
    zero: Tensor | None = None
    groups: Tensor | None = None

    @classmethod
    def of(cls, codes: Tensor, packed_axis: int | None = None, length: int = 0) -> "QuantizedTensor":
        """The codes themselves. There are `length` of them along a packed axis."""
        shape = tuple(length if axis == packed_axis else size for axis, size in enumerate(codes.shape))
        return cls(codes, Encoding(shape, packed_axis), codes.dtype, torch.Size(shape), layout.packed(shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_plain(self) -> bool:
        """Whether it is no more than the codes, in their own shape."""
        return self.scale is None and (self.shape, self.strides) == (self.encoding.shape, layout.packed(self.shape))

    def viewed(self, shape: Sequence[int], strides: Sequence[int]) -> "QuantizedTensor":
        return dataclasses.replace(self, shape=torch.Size(shape), strides=tuple(strides))

    def permuted(self, order: Sequence[int]) -> "QuantizedTensor":
        return self.viewed([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def scaled(self, scale: Tensor, zero: Tensor | None, groups: Tensor | None, **encoding: Any) -> "QuantizedTensor":
        """Plain codes with their scale."""
        changed = dataclasses.replace(self.encoding, **encoding)
        dtype = torch.promote_types(self.dtype, scale.dtype)
        return dataclasses.replace(self, encoding=changed, dtype=dtype, scale=scale, zero=zero, groups=groups)

    def dequantize(self) -> Tensor:
        """All of it, as an ordinary tensor."""
        values = self.codes
        if (axis := self.encoding.packed_axis) is not None:
            byte = values.int()
            halves = torch.stack([(byte & 15).float(), (byte & 240).float() / 16], axis + 1)
            values = halves.flatten(axis, axis + 1).narrow(axis, 0, self.encoding.shape[axis])
            values = torch.where(values < 8, values, values - 16) if self.codes.dtype is torch.int8 else values
        if self.scale is not None:
            scale, zero = (self._for_each_weight(x) for x in (self.scale, self.zero))
            values = values.float() if zero is None else values.float() - zero.float()
            values = values / scale if self.encoding.divides else values * scale
        return values.to(self.dtype).contiguous().as_strided(self.shape, self.strides)

    def _for_each_weight(self, x: Tensor | None) -> Any:
        if x is None or (axis := self.encoding.group_axis) is None:
            return x
        if self.groups is not None:
            return x.index_select(axis, self.groups.int())
        return x.repeat_interleave(self.encoding.group_size, axis).narrow(axis, 0, self.encoding.shape[axis])


def result_dtype(x: Tensor, weights: QuantizedTensor) -> torch.dtype | None:
    """That of their product, or None if there is no kernel for it. Bytes give int32, which is exact up to 2^24."""
    if x.dtype is weights.dtype is torch.int8:
        return torch.int32 if weights.scale is None else None
    dtype = torch.promote_types(x.dtype, weights.dtype)
    return dtype if dtype in FLOATS and x.dtype in (*FLOATS, torch.int8) else None


def einsum(equation: str, x: Tensor, weights: QuantizedTensor) -> Tensor | None:
    """A product that is a batch of matmuls, or None for any other."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    left, _, right = given.partition(",")
    unused = [letter for letter in string.ascii_letters if letter not in equation]
    spelled = "".join(unused[: max(x.dim() - len(left.replace("...", "")), 0)]) if "..." in left else ""
    left, result = (each.replace("...", spelled) for each in (left, result))
    sizes = dict(zip(left + right, (*x.shape, *weights.shape), strict=False))
    if not (arrow and (len(left), len(right)) == (x.dim(), weights.ndim) and result_dtype(x, weights)):
        return None
    if any(len(set(each)) < len(each) for each in (left, right, result)) or [*map(sizes.get, left)] != [*x.shape]:
        return None
    if any((left + right + result).count(letter) < 2 for letter in left + right + result) or not x.numel():
        return None
    if weights.codes.numel() > 4 * MAX_VIEW or x.numel() > MAX_VIEW:
        return None
    batch = [letter for letter in right if letter in left and letter in result]
    terms = [letter for letter in right if letter not in result]
    columns = [letter for letter in right if letter not in left]
    rows = [letter for letter in left if letter not in right]
    x = x.permute([*map(left.index, batch + rows + terms)])
    x = x.reshape([math.prod(sizes[letter] for letter in each) for each in (batch, rows, terms)])
    strides = dict(zip(right, weights.strides, strict=True))
    axes = tuple(tuple((sizes[letter], strides[letter]) for letter in each) for each in (batch, columns, terms))
    order = batch + rows + columns
    product = _Matmul.apply(x, weights, axes) if x.requires_grad else _matmul(x, weights, axes)
    return product.view([sizes[letter] for letter in order]).permute([*map(order.index, result)])


def _matmul(x: Tensor, weights: QuantizedTensor, axes: Sequence[Axes]) -> Tensor:
    dtype = result_dtype(x, weights)
    assert dtype
    columns = math.prod(size for size, _ in axes[1])
    encoding = weights.encoding

    def spread(part: Tensor | None) -> Tensor | None:
        sizes = [-1 if axis == encoding.group_axis else size for axis, size in enumerate(encoding.shape)]
        return None if part is None else wrappers.plain(part).expand(sizes)

    codes, groups = (None if each is None else wrappers.plain(each) for each in (weights.codes, weights.groups))
    operands = codes, spread(weights.scale), spread(weights.zero), groups, encoding, tuple(axes)
    at_once = max(min(_MOST_WORK // x.shape[2], MAX_VIEW) // (len(x) * columns), 1)
    results = []
    for part in x.split(at_once, 1) if x.shape[1] > at_once else [x]:
        results.append(buffers.empty((*part.shape[:2], columns), dtype, x.device))
        quantized.matmul(wrappers.plain(part), *operands, out=results[-1])
    return torch.cat(results, 1) if results[1:] else results[0]


class _Matmul(torch.autograd.Function):
    """That product, with a gradient for its first operand."""

    @staticmethod
    def forward(context: Any, x: Tensor, weights: QuantizedTensor, axes: Sequence[Axes]) -> Tensor:
        context.given = x.dtype, weights, (axes[0], axes[2], axes[1])
        return _matmul(x, weights, axes)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        dtype, weights, axes = context.given
        return _Matmul.apply(grad, weights, axes).to(dtype), None, None


def by_directml(
    x: Tensor,
    codes: Tensor,
    scale: Tensor | None,
    zero: Tensor | None,
    groups: Tensor | None,
    encoding: Encoding,
    axes: Sequence[Axes],
    *,
    out: Tensor,
) -> None:
    """The primitive by ordinary operators, on a float copy of the weights. It is for a driver that fails our shader."""
    shape, strides = zip(*axes[0], *axes[2], *axes[1], strict=True)
    weights = QuantizedTensor(codes, encoding, torch.float32, torch.Size(shape), strides, scale, zero, groups)
    out.copy_(x.float() @ weights.dequantize().reshape(len(x), x.shape[2], -1))
