"""The running total of a reduction: one scalar, or for squared deviations their sum, count and mean."""

from collections.abc import Sequence
from typing import TypeVar

from keras_dml.kernels.codegen.formulas import FORMULAS
from keras_dml.kernels.dxil.builder import Scalar
from keras_dml.kernels.ir.nodes import REDUCTIONS, Node, Op, scalars

Item = TypeVar("Item")


def of_terms(reductions: Sequence[Node], terms: Sequence[Scalar]) -> list[Scalar]:
    """The totals of one term each. Like all here, those of several reductions follow one another in one list."""
    pairs = zip(reductions, terms, strict=True)
    return [
        y for each, x in pairs for y in ((x.constant(0), x.constant(1), x) if each.op is Op.REDUCE_SQUARES else (x,))
    ]


def parted(reductions: Sequence[Node], totals: Sequence[Item]) -> list[list[Item]]:
    """The scalars of each reduction. Its result is the first."""
    rest = iter(totals)
    return [[next(rest) for _ in range(scalars(each))] for each in reductions]


def joined(reductions: Sequence[Node], first: Sequence[Scalar], second: Sequence[Scalar]) -> list[Scalar]:
    """The totals of two sets of terms together."""
    found = []
    for each, a, b in zip(reductions, parted(reductions, first), parted(reductions, second), strict=True):
        found += _joined_squares(a, b) if each.op is Op.REDUCE_SQUARES else [FORMULAS[REDUCTIONS[each.op]](*a, *b)]
    return found


def _joined_squares(a: Sequence[Scalar], b: Sequence[Scalar]) -> list[Scalar]:
    """The formula of Chan, Golub and LeVeque. It adds only what is positive, so nothing cancels."""
    count = a[1] + b[1]
    gap = b[2] - a[2]
    step = gap * (b[1] / count.op("max", 1))
    return [a[0] + b[0] + step * a[1] * gap, count, a[2] + step]
