"""Shares a reduction out among threads. A long one with few results takes two kernels, as groups cannot meet."""

from collections.abc import Callable

import torch

from keras_dml.compiler.graph import Buffer, Role
from keras_dml.compiler.passes.fusion import access
from keras_dml.kernels.ir import expressions, indices
from keras_dml.kernels.ir.expressions import Team
from keras_dml.kernels.ir.nodes import Node, walk
from keras_dml.kernels.ir.program import ENOUGH, THREADS, Store

MAX_REDUCTIONS = 16  # Those of one kernel. Each takes 1 KiB of shared memory.
_FEWEST, _MOST = 8, 2048  # The terms of one thread. More would lose accuracy.


def share_out(size: int, store: Store) -> list[tuple[int, Store]]:
    """The stores to make in its place, each with its number of elements. A loop has one team for all its reductions."""
    stores: list[tuple[int, Store]] = []

    def temporary(is_float: bool, count: int) -> Buffer:
        return Buffer(Role.TEMPORARY, torch.float32 if is_float else torch.int32, store.target.device, count)

    def aside(value: Node, count: int) -> Buffer:
        buffer = temporary(value.is_float, count)
        stores.append((count, Store(buffer, indices.variable("i", count), value)))
        return buffer

    planned = {x: _planned(x, size, aside) for x in walk([store.value]) if x.op == "reduce"}
    first = next((x.detail[1] for x in planned.values()), None)
    kept = [old for old, new in planned.items() if new.detail[1] == first][:MAX_REDUCTIONS]
    others = [x for x in planned if x not in kept]
    for is_float in sorted({x.is_float for x in others}):  # They share a buffer, as a kernel has few views.
        alike = [x for x in others if x.is_float == is_float]
        buffer = temporary(is_float, len(alike) * size)
        for number, old in enumerate(alike):
            place = indices.total([(indices.variable("i", size), 1)], number * size)
            stores.append((size, Store(buffer, place, planned[old])))
            planned[old] = access.load(buffer, place)
    return [*stores, (size, store._replace(value=expressions.substitute(store.value, planned)))]


def _planned(reduction: Node, size: int, aside: Callable[[Node, int], Buffer]) -> Node:
    (op, (extent, _, _)), (term,) = reduction.detail, reduction.args
    loads = [x for x in walk([term]) if x.op == "load" and indices.step(x.args[0], "j")]
    team = _team(size, extent, not loads or indices.step(max(loads, key=access.reach).args[0], "j") <= 2)
    if (parts := _parts(size, team)) == 1:
        return expressions.reduce(op, term, team)
    share, i, own = -(-extent // parts), indices.variable("i", parts * size), indices.variable("i", size)
    j = indices.total([(indices.digit(i, size, parts), share), (indices.variable("j", share), 1)])
    places = {own: indices.digit(i, 1, size), indices.variable("j", extent): indices.within(j, 0, extent)}
    term, nothing = expressions.substitute(term, places), expressions.neutral(op, term.is_float)
    term = expressions.only_if([expressions.inside(j, 0, extent)], term, nothing)
    partial = aside(expressions.reduce(op, term, team._replace(extent=share)), parts * size)
    place = indices.total([(indices.variable("j", parts), size), (own, 1)])
    return expressions.reduce(op, access.load(partial, place), _team(size, parts, False))


def _power_of_two(at_most: int) -> int:
    return 1 << max(at_most, 1).bit_length() - 1


def _team(size: int, extent: int, adjacent: bool) -> Team:
    """A short reduction waits for its loads, and so takes more lanes. A long one wants whole lines of memory."""
    is_short = size * extent <= ENOUGH * _FEWEST
    most = THREADS if adjacent else THREADS // min(_power_of_two(2 * size - 1), 8 if is_short else 32)
    if not adjacent and size >= ENOUGH:
        most = 1
    wanted = _power_of_two(extent * (1 + is_short) // _FEWEST)
    return Team(extent, min(most, max(wanted, 8 if adjacent else 1)), adjacent)


def _parts(size: int, team: Team) -> int:
    """Into how many the terms are cut. It divides them evenly if it can, which saves a test for each."""
    terms = team.extent // team.lanes
    if terms <= 16 * _FEWEST:
        return 1
    wanted = max(min(ENOUGH // (size * team.lanes), terms // (2 * _FEWEST)), -(-terms // _MOST))
    return next((parts for parts in range(wanted, wanted // 2, -1) if not team.extent % parts), wanted)
