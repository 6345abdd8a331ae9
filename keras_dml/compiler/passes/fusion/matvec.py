"""Matrix-vector kernels: a matmul with few rows, as reductions that read each word of the matrix once."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from keras_dml.engines.base import Target
from keras_dml.kernels.ir import expressions, indices
from keras_dml.kernels.ir.expressions import apply, substitute
from keras_dml.kernels.ir.nodes import Node, Op, ReductionPlan, loads, walk
from keras_dml.kernels.ir.program import (
    ACCUMULATOR,
    SECTOR,
    THREADS,
    TILE,
    FusionGroup,
    Matmul,
    Store,
    pieces_fetched,
    power_of_two,
    reach,
)
from keras_dml.operands import Role
from keras_dml.primitives.lowering import FEW_ROWS

_LEAST_SIDE = 64  # Of the matrix.
_MOST_SUMS = 16  # Of one thread. Each takes 1 KiB of shared memory.
_NARROW = 4096  # In results. So few make too few groups, unless each group has as few as can be.
_FEWEST_TERMS = 8  # Of one thread.
_MOST_TERMS = 2048  # More would lose accuracy.
_MOST_PARTS = 32
_SHARING = 4  # So many terms are taken together where they have one scale, which is then loaded once.
_NIBBLES = (Op.NIBBLE_OF, Op.SIGNED_NIBBLE_OF)


def suits(matmul: Matmul) -> bool:
    """Whether one operand is a few vectors, and the other a matrix."""
    few, many = sorted(matmul.sizes[1:3])
    return few <= FEW_ROWS and min(many, matmul.sizes.k) >= _LEAST_SIDE and bool(expressions.value_of(matmul.condition))


def streams_weights(size: int, loaded: Sequence[Node]) -> bool:
    """Whether a reduction with so many results, whose terms have these loads, multiplies state by a few vectors."""
    if not loaded[1:] or size < _LEAST_SIDE or (weights := max(loaded, key=reach)).buffer.role is not Role.STATE:
        return False
    extent = max(x.max_value + 1 for x in walk([weights]) if x.op is Op.VARIABLE and x.source == "j")
    return extent >= _LEAST_SIDE and size * extent <= FEW_ROWS * reach(weights)


def plan(size: int, terms: int, adjacent: bool, together: int = 1) -> ReductionPlan:
    """Many lanes, with many loads on their way. Each word is read once, so a thread waits for every load."""
    extent = terms // together
    wanted = power_of_two((extent if adjacent else terms) // _FEWEST_TERMS)
    if adjacent:
        return ReductionPlan(extent, min(max(wanted, SECTOR), THREADS), adjacent=True, is_streaming=True)
    side = SECTOR if size <= _NARROW else 2 * SECTOR  # So many neighbours read neighbouring words.
    return ReductionPlan(extent, min(wanted, THREADS // side), is_streaming=True)


class _Blocking(NamedTuple):
    """What one thread takes at a time: one word of the matrix, and as many vectors as it has sums for."""

    vector: int  # The places among a matmul's sizes of the axis that counts the vectors,
    column: int  # and of the matrix's own.
    vectors: int
    columns: int
    terms: int
    outputs: int  # How many such blocks there are.
    plan: ReductionPlan


def _largest_divisor(number: int, at_most: int) -> int:
    return next(x for x in range(max(at_most, 1), 0, -1) if not number % x)


def _blocking(matmul: Matmul) -> _Blocking:
    sizes = matmul.sizes
    variables = sizes.variables
    vector, column = (1, 2) if sizes.m <= sizes.n else (2, 1)
    nodes = walk([matmul.operands[column - 1]])
    weights = max(loads(nodes), key=reach)
    is_along_k = pieces_fetched(weights, variables[3], variables) <= pieces_fetched(
        weights, variables[column], variables
    )
    in_a_word = 4 // weights.buffer.dtype.itemsize * (1 + any(x.op in _NIBBLES for x in nodes))
    width = min(in_a_word, (side := sizes[3 if is_along_k else column]) & -side)
    columns, terms = (1, width) if is_along_k else (width, 1)
    if not is_along_k and any(
        x.op is Op.DIV_MOD and x.args[0] is variables[3] and not x.params[0] % _SHARING for x in nodes
    ):
        terms = min(_SHARING, sizes.k & -sizes.k)
    vectors = _largest_divisor(sizes[vector], _MOST_SUMS // columns)
    outputs = sizes.b * sizes.m * sizes.n // (vectors * columns)
    return _Blocking(vector, column, vectors, columns, terms, outputs, plan(outputs, sizes.k, is_along_k, terms))


def parts(matmul: Matmul, target: Target) -> int:
    """Into how many parts k is cut, to fill the adapter. They are equal, so that no term needs a test."""
    block = _blocking(matmul)
    terms = block.plan.extent // block.plan.lanes * (1 if block.plan.adjacent else block.terms)
    filling = min(target.threads // (block.outputs * block.plan.lanes), terms // _FEWEST_TERMS, _MOST_PARTS)
    even = _largest_divisor(matmul.sizes.k // TILE, filling) if not matmul.sizes.k % TILE else 1
    return max(even if even > 2 else 1, -(-terms // _MOST_TERMS))


def as_loop(matmul: Matmul) -> FusionGroup:
    """The loop that does a matmul with its epilogue."""
    block = _blocking(matmul)
    sizes = matmul.sizes
    variables = sizes.variables
    shape = sizes.b, sizes[block.vector] // block.vectors, sizes[block.column] // block.columns
    batch, vectors, columns = indices.coordinates(indices.variable("i", block.outputs), shape)
    j = indices.variable("j", block.plan.extent)
    product = apply(Op.MUL, *matmul.operands)
    stores = []
    for vector, column in itertools.product(range(block.vectors), range(block.columns)):
        at: dict[Node, Node] = {
            variables[0]: batch,
            variables[block.vector]: indices.affine([(vectors, block.vectors)], vector),
            variables[block.column]: indices.affine([(columns, block.columns)], column),
        }
        places = (indices.affine([(j, block.terms)], each) for each in range(block.terms))
        terms = (substitute(product, {**at, variables[3]: k}) for k in places)
        at[ACCUMULATOR] = expressions.reduce(
            Op.ADD, functools.reduce(functools.partial(apply, Op.ADD), terms), block.plan
        )
        stores += [Store(x.target, substitute(x.address, at), substitute(x.value, at)) for x in matmul.stores]
    return FusionGroup(block.outputs, stores)
