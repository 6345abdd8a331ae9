"""Shares a reduction out among threads. A long one with few results takes two kernels, as groups cannot meet."""

import itertools
from collections.abc import Callable

import torch

from keras_dml.compiler.passes.fusion import matvec
from keras_dml.engines.base import Target
from keras_dml.kernels.ir import expressions, indices
from keras_dml.kernels.ir.expressions import apply, literal
from keras_dml.kernels.ir.nodes import REDUCTIONS, Node, Op, ReductionPlan, loads, reductions, scalars, walk
from keras_dml.kernels.ir.program import MAX_TOTALS, THREADS, Store, power_of_two, reach
from keras_dml.operands import Buffer
from keras_dml.primitives.lowering import load

# The terms of one thread. More would lose accuracy.
_FEWEST = 8
_MOST = 2048


def split_reductions(size: int, store: Store, target: Target) -> list[tuple[int, Store]]:
    """The stores to make in its place, each with its number of elements. A loop has one plan for all its reductions."""
    stores: list[tuple[int, Store]] = []

    def temporary(is_float: bool, count: int) -> Buffer:
        return store.buffer.temporary(count, torch.float32 if is_float else torch.int32)

    def stored_first(value: Node, count: int) -> Buffer:
        buffer = temporary(value.is_float, count)
        stores.append((count, Store(buffer, indices.variable("i", count), value)))
        return buffer

    planned = {x: _planned(x, size, stored_first, target.threads) for x in reductions(walk([store.value]))}
    first = next(map(_plan_of, planned.values()), None)
    sharing = [old for old, new in planned.items() if _plan_of(new) == first]
    counts = itertools.accumulate(sum(map(scalars, reductions(walk([planned[x]])))) for x in sharing)
    kept = [x for x, count in zip(sharing, counts, strict=True) if count <= MAX_TOTALS]
    others = [x for x in planned if x not in kept]
    for is_float in sorted({x.is_float for x in others}):  # They share a buffer, as a kernel has few views.
        alike = [x for x in others if x.is_float == is_float]
        buffer = temporary(is_float, len(alike) * size)
        for number, old in enumerate(alike):
            index = indices.affine([(indices.variable("i", size), 1)], number * size)
            stores.append((size, Store(buffer, index, planned[old])))
            planned[old] = load(buffer, index)
    return [*stores, (size, store._replace(value=expressions.substitute(store.value, planned)))]


def _plan_of(planned: Node) -> ReductionPlan:
    return reductions(walk([planned]))[0].plan


def _planned(reduction: Node, size: int, stored_first: Callable[[Node, int], Buffer], threads: int) -> Node:
    """A reduction with a plan, which is over partial results if it is long."""
    combine = REDUCTIONS[reduction.op]
    extent = reduction.plan.extent
    (term,) = reduction.args
    varying = [x for x in loads(walk([term])) if indices.step(x.args[0], "j")]
    plan = _plan(size, extent, not varying or indices.step(max(varying, key=reach).args[0], "j") <= 2, threads)
    if matvec.streams_weights(size, varying):
        plan = matvec.plan(size, extent, plan.adjacent)
    if (parts := _parts(size, plan, threads)) == 1:
        return expressions.reduce(combine, term, plan)
    own = indices.variable("i", size)
    if reduction.op is Op.REDUCE_SQUARES and extent % parts:  # Parts of several lengths would need weights.

        def summed(x: Node) -> Node:
            return _planned(expressions.reduce(Op.ADD, x, reduction.plan), size, stored_first, threads)

        mean = stored_first(apply(Op.DIV, summed(term), literal(float(extent))), size)
        return summed(apply(Op.MUL, *[apply(Op.SUB, term, load(mean, own))] * 2))
    share = -(-extent // parts)
    i = indices.variable("i", parts * size)
    j = indices.affine([(indices.div_mod(i, size, parts), share), (indices.variable("j", share), 1)])
    moved = {own: indices.div_mod(i, 1, size), indices.variable("j", extent): indices.within(j, 0, extent)}
    nothing = expressions.neutral(combine, term.is_float)
    term = expressions.only_if([expressions.inside(j, 0, extent)], expressions.substitute(term, moved), nothing)
    index = indices.affine([(indices.variable("j", parts), size), (own, 1)])
    last = _plan(size, parts, False, threads)

    def partial(op: Op) -> Node:
        return load(stored_first(expressions.reduce(op, term, plan._replace(extent=share)), parts * size), index)

    if reduction.op is not Op.REDUCE_SQUARES:
        return expressions.reduce(combine, partial(combine), last)
    length = literal(float(share))
    within = expressions.reduce(Op.ADD, partial(combine), last)
    between = expressions.reduce(combine, apply(Op.DIV, partial(Op.ADD), length), last)
    return apply(Op.ADD, within, apply(Op.MUL, between, length))


def _plan(size: int, extent: int, adjacent: bool, threads: int) -> ReductionPlan:
    """The lanes for a reduction. A short one waits for its loads, and takes more. A long one wants whole lines."""
    is_short = size * extent <= threads * _FEWEST
    most = THREADS if adjacent else THREADS // min(power_of_two(2 * size - 1), 8 if is_short else 32)
    if not adjacent and size >= threads:
        most = 1
    wanted = power_of_two(extent * (1 + is_short) // _FEWEST)
    return ReductionPlan(extent, min(most, max(wanted, 8 if adjacent else 1)), adjacent)


def _parts(size: int, plan: ReductionPlan, threads: int) -> int:
    """Into how many parts the terms are cut. It divides them evenly if it can, which saves a test for each."""
    terms = plan.extent // plan.lanes
    if terms <= 16 * _FEWEST:
        return 1
    wanted = max(min(threads // (size * plan.lanes), terms // (2 * _FEWEST)), -(-terms // _MOST))
    return next((parts for parts in range(wanted, wanted // 2, -1) if not plan.extent % parts), wanted)
