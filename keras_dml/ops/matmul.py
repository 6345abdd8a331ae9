"""Matrix products."""

import functools

import torch
from torch import Tensor

from keras_dml import layout
from keras_dml.dispatch.registry import kernel, shortcut
from keras_dml.operands import Operand
from keras_dml.ops.elementwise import FLOATS, cast, computing, overflowing
from keras_dml.primitives import convolutions, linear
from keras_dml.primitives.base import expanded
from keras_dml.primitives.lowering import FEW_ROWS
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten
from keras_dml.tensors import buffers, memory, wrappers
from keras_dml.tensors.constants import Number


def _check(a: Tensor, b: Tensor, rank: int) -> None:
    if computing(a.dtype) not in FLOATS and a.dtype is torch.bool:
        raise Unsupported("matrices of bool cannot be multiplied")
    if a.dtype is not b.dtype or (a.dim(), b.dim()) != (rank, rank):
        raise Unsupported("the dtypes or the ranks differ")
    if a.shape[-1] != b.shape[-2] or a.shape[:-2] != b.shape[:-2]:
        raise Unsupported("the shapes do not match")


def _bytes(x: Tensor) -> list[Tensor]:
    """The digits of an integer tensor in base 256, lowest first, as float32."""
    if x.element_size() == 1:
        return [cast(x, torch.float32)]
    digits = []
    rest = cast(x, torch.int32)
    for _ in range(x.element_size()):
        digits.append(rest & 255)
        rest = torch.div(rest - digits[-1], 256, rounding_mode="trunc")
    return [digit.float() for digit in digits]


def _integer_product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """A batch of exact products. DirectML multiplies only floats, which can add up 256 products of bytes exactly."""
    (batch, rows, inner) = a.shape
    columns = b.shape[2]
    if a.numel() * columns <= 1 << 22:
        work = computing(dtype)
        return cast((cast(a, work)[..., None] * cast(b, work)[:, None]).sum(2, dtype=work), dtype)
    runs = -(-inner // 256)
    if dtype is torch.int64 or batch * runs * rows * columns > 1 << 28:
        raise Unsupported("an exact product of integer matrices this large has no device kernel")
    spare = -inner % 256 if runs > 1 else 0
    left = torch.constant_pad_nd(a, [0, spare]).unflatten(2, (runs, -1)).transpose(1, 2).flatten(0, 1)
    right = torch.constant_pad_nd(b, [0, 0, 0, spare]).reshape(batch * runs, -1, columns)
    lefts = _bytes(left)
    rights = _bytes(right)
    terms = (product(x, y).int() * 256 ** (i + j) for i, x in enumerate(lefts) for j, y in enumerate(rights[: 4 - i]))
    return cast(functools.reduce(torch.add, terms).reshape(batch, runs, rows, columns).sum(1, dtype=torch.int32), dtype)


@kernel(aten._int_mm.default, note="Exact, through products of floats.")
def int_mm(a: Tensor, b: Tensor) -> Tensor:
    _check(a, b, 2)
    if a.dtype is not torch.int8:
        raise Unsupported("the matrices are not int8")
    return _integer_product(a[None], b[None], torch.int32)[0]


@kernel(aten.mm.default, note="Native for floats, and exact for integers.")
def mm(a: Tensor, b: Tensor) -> Tensor:
    _check(a, b, 2)
    if a.dtype not in FLOATS:
        return _integer_product(a[None], b[None], a.dtype)[0]
    result = buffers.empty((a.shape[0], b.shape[1]), a.dtype, a.device)
    linear.mm(wrappers.plain(a), wrappers.plain(b), out=result)
    return overflowing(result)


def _has_vectors(a: Tensor | Operand, b: Tensor | Operand) -> bool:
    """Whether one of two batches has only a few vectors in each place."""
    return min(a.shape[1], b.shape[2]) <= FEW_ROWS


def _packed(x: Tensor, shape: layout.Shape) -> Tensor:
    """x in another shape, with the usual stride even for an axis of length 1."""
    return buffers.restride(memory.contiguous(x), shape, layout.packed(shape))


@expanded(
    "bmm",
    fused=lambda a, b, out: linear.as_reduction(a, b, out) if _has_vectors(a, b) else None,
    matmul=linear.as_matmul,
)
def _bmm(a: Tensor, b: Tensor) -> Tensor:
    """A batch of products as one grouped 1x1 convolution: the native `bmm` takes a dispatch for each."""
    batch, rows, inner = a.shape
    columns = b.shape[2]
    image = _packed(b, (1, batch * inner, 1, columns))
    weight = _packed(a, (batch * rows, inner, 1, 1))
    result = convolutions.convolution(image, weight, None, [1, 1], [0, 0], [1, 1], False, [0, 0], batch)
    return result.view(batch, rows, columns)


def _batched(a: Tensor, b: Tensor) -> Tensor:
    buffers.require_fit((*a.shape[:2], b.shape[2]), a.dtype, a.device)
    if not _has_vectors(a, b):  # Otherwise a shader reads each element once, wherever it lies.
        a = memory.contiguous(a)
        b = memory.contiguous(b)
    return overflowing(_bmm(a, b))


@shortcut(aten.bmm.default, lambda a, b, any_layout=False: torch.bmm(a, b))
def product(a: Tensor, b: Tensor, any_layout: bool = False) -> Tensor:
    """A batch of products, or the transposes' product transposed if that copies less."""
    a = wrappers.plain(a)
    b = wrappers.plain(b)
    if len(a) == 1:
        return mm(a[0], b[0])[None]
    if not b.stride(0):
        return mm(a.reshape(-1, a.shape[2]), b[0]).view(*a.shape[:2], -1)

    def copied(*operands: Tensor) -> int:
        return sum(x.numel() for x in operands if not x.is_contiguous())

    afterwards = 0 if any_layout else a.numel() // a.shape[2] * b.shape[2]
    if not _has_vectors(a, b) and copied(a.mT, b.mT) + afterwards < copied(a, b):
        result = _batched(b.mT, a.mT).mT
        return result if any_layout else memory.contiguous(result)
    return _batched(a, b)


@kernel(aten.bmm.default, note="One grouped convolution, instead of a dispatch for each batch element.")
def bmm(a: Tensor, b: Tensor) -> Tensor:
    _check(a, b, 3)
    return product(a, b) if a.dtype in FLOATS else _integer_product(a, b, a.dtype)


def _plus(base: Tensor, result: Tensor, beta: Number, alpha: Number) -> Tensor:
    if base.dtype is not result.dtype or base.expand(result.shape).shape != result.shape:
        raise Unsupported("the addend does not match")
    if not result.is_floating_point():
        alpha = int(alpha)
        beta = int(beta)
    result = result if alpha == 1 else result * alpha
    return torch.add(result, base, alpha=beta) if beta else result


@kernel(aten.addmm.default, note="A product and a sum.")
def addmm(base: Tensor, a: Tensor, b: Tensor, beta: Number = 1, alpha: Number = 1) -> Tensor:
    return _plus(base, mm(a, b), beta, alpha)


@kernel(aten.baddbmm.default, note="A product and a sum.")
def baddbmm(base: Tensor, a: Tensor, b: Tensor, beta: Number = 1, alpha: Number = 1) -> Tensor:
    return _plus(base, bmm(a, b), beta, alpha)


@kernel(aten.mv.default, note="Missing natively.")
def mv(a: Tensor, vector: Tensor) -> Tensor:
    return mm(a, vector[..., None]).view(-1)


@kernel(aten.addmv.default, note="Missing natively.")
def addmv(base: Tensor, a: Tensor, vector: Tensor, beta: Number = 1, alpha: Number = 1) -> Tensor:
    return _plus(base, mv(a, vector), beta, alpha)


@kernel(aten.dot.default, aten.vdot.default, note="A matrix product.")
def dot(a: Tensor, b: Tensor) -> Tensor:
    return mv(a[None], b).view(())
