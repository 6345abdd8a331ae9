"""The running total of a reduction: one scalar, or for squared deviations their sum, count and mean."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from keras_dml.kernels.codegen.formulas import FORMULAS
from keras_dml.kernels.dxil.builder import Scalar
from keras_dml.kernels.ir.nodes import REDUCTIONS, Node, Op, scalars

Item = TypeVar("Item")


def of_terms(reductions: Sequence[Node], values: Mapping[Node, Scalar]) -> list[Scalar]:
    """The totals of one turn's terms. Like all here, those of several reductions follow one another in one list."""
    found = []
    for each in reductions:
        terms = [values[x] for x in each.args]
        found += _squares(terms) if each.op is Op.REDUCE_SQUARES else terms
    return found


def _squares(terms: Sequence[Scalar]) -> list[Scalar]:
    """The total of a few terms, by Welford's formula."""
    first, *rest = terms
    total, mean = first.constant(0), first
    for count, x in enumerate(rest, 2):
        gap = x - mean
        mean = gap.times_plus(x.constant(1 / count), mean)
        total = (gap * (1 - 1 / count)).times_plus(gap, total)
    return [total, first.constant(len(terms)), mean]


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
