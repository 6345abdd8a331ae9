"""The matmul primitives, and what describing any primitive as a batch of matmuls needs."""

import math
from collections.abc import Sequence

from keras_dml.kernels.ir import indices
from keras_dml.kernels.ir.expressions import apply, literal
from keras_dml.kernels.ir.nodes import Node, Op
from keras_dml.kernels.ir.program import ACCUMULATOR, Matmul, MatmulSizes, Store
from keras_dml.operands import Operand
from keras_dml.primitives import directml
from keras_dml.primitives.base import Primitive
from keras_dml.primitives.directml import DirectMLCall
from keras_dml.primitives.lowering import FEW_TERMS, UNROLLED, At, Lowering, Output, Read, address, load, over, rounded
from keras_dml.runtime.native import aten

ALWAYS = literal(1)
_GEMM = 54


def element(x: Operand, at: At) -> Node:
    """A `Read` straight from memory."""
    return load(x.buffer, address(x, at))


def matmul_axes(*shapes: Sequence[int]) -> tuple[MatmulSizes, list[list[Node]]]:
    """The sizes of a matmul whose b, m, n and k count through these shapes, and the coordinates in each."""
    sizes = MatmulSizes(*map(math.prod, shapes))
    return sizes, [*map(indices.coordinates, sizes.variables, shapes)]


def epilogue(out: Operand, at: At, bias: Operand | None = None) -> tuple[Store]:
    """The store of a matmul's sum, plus any bias along the second axis."""
    total = apply(Op.ADD, ACCUMULATOR, element(bias, at[1:2])) if bias else ACCUMULATOR
    return (Store(out.buffer, address(out, at), rounded(total, out)),)


def as_matmul(a: Operand, b: Operand, out: Operand) -> Matmul:
    """The product of two matrices, or of two batches of them."""
    sizes, (batch, (m,), (n,), (k,)) = matmul_axes(a.shape[:-2], a.shape[-2:-1], b.shape[-1:], a.shape[-1:])
    return Matmul(sizes, element(a, [*batch, m, k]), element(b, [*batch, k, n]), epilogue(out, [*batch, m, n]), ALWAYS)


def _in_directml(a: Operand, b: Operand, out: Operand) -> DirectMLCall:
    call = directml.call(_GEMM, [a, b, None], out, 0, 0, 1.0, 0.0, None)
    return call._replace(multiplications=out.elements * a.shape[1])


def as_reduction(a: Operand, b: Operand, out: Operand) -> Lowering | None:
    """A small matmul, such as a recurrent cell's, as a reduction. For a large one a driver has its maker's kernels."""

    def value(read: Read, at: At) -> Node:
        *batch, row, column = at
        total = over(
            Op.ADD, a.shape[-1:], lambda k: apply(Op.MUL, read(a, [*batch, row, *k]), read(b, [*batch, *k, column]))
        )
        return rounded(total, out)

    terms = out.elements * a.shape[-1]
    return Lowering([Output(out, value)], [terms] * 2, a.shape[-1] > UNROLLED) if terms <= FEW_TERMS else None


mm = Primitive("mm", aten.mm.out, _in_directml, fused=as_reduction, matmul=as_matmul, has_meta_command=True)
