"""Gives a thread several neighbouring elements or terms. They share their index arithmetic, and their loads and stores.

A program stays scalar. It only says which views have vectors, and `vectors.py` joins their accesses in the shader.
"""

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from keras_dml.kernels.ir import expressions, indices, vectors
from keras_dml.kernels.ir.nodes import REDUCTIONS, Node, Op, loads, make, reductions, scalars, walk
from keras_dml.kernels.ir.program import (
    MAX_TOTALS,
    THREADS,
    Fetch,
    Loop,
    Matmul,
    Program,
    Store,
    accumulator,
    nodes_of,
    pieces_fetched,
)

_MAX_NODES = 640
_MAX_WINDOW = 7
_FEWEST_TERMS = 8
_FEWEST_LANES = 8
# What a load or a store costs in instructions: for itself, and for each cache line that 32 threads touch.
_REQUEST = 4
_LINE = 4
_GAIN = 0.9


class _View(NamedTuple):
    """What a program knows of a view."""

    dtype: torch.dtype
    longest: int  # The most words that its size allows in a vector.


def vectorize(program: Program, sizes: Sequence[int], threads: int) -> Program:
    """A program for views of so many bytes, on an adapter that so many threads fill."""
    dtypes = (*program.inputs, *program.outputs)
    views = tuple(_View(x, max(min(size & -size, 16) // 4, 1)) for x, size in zip(dtypes, sizes, strict=True))
    loops = [_matmul(x, views) if isinstance(x, Matmul) else _loop(x, views, threads) for x in program.loops]
    words = {view for view, x in enumerate(dtypes) if _are_words(view, x, [loop.stores for loop in loops])}
    loops = [x._replace(stores=_in_words(x.stores, views, words)) for x in loops]
    outputs = tuple(torch.int32 if view in words else x for view, x in enumerate(program.outputs, len(program.inputs)))
    roots = [node for x in loops if isinstance(x, Matmul) for axis in (0, 1) for node in fetched(x, axis)[1]]
    lengths = _lengths(roots, [x.stores for x in loops], views, words)
    return Program(tuple(loops), program.inputs, outputs, tuple(x for x in lengths.items() if x[1] > 1))


def loads_halves(*roots: Node) -> bool:
    return any(x.op is Op.HALF_OF for x in walk(roots))


def fetched(matmul: Matmul, axis: int) -> tuple[list[Node], list[Node]]:
    """The variables of a matmul's operand, and the elements that a thread fetches together."""
    b, *sides, k = matmul.sizes.variables
    variables = [b, sides[axis], k]
    is_along_terms, width = matmul.fetches[axis]
    along = variables[1 + is_along_terms]
    variables[1 + is_along_terms] = _coarser(along, width)
    return variables, [x for (x,) in _neighbours([matmul.operands[axis]], along, width)]


def _coarser(variable: Node, width: int) -> Node:
    return indices.variable(str(variable.source), (variable.max_value + 1) // width)


def _neighbours(roots: Sequence[Node], variable: Node, width: int) -> list[list[Node]]:
    """Expressions for so many values of a variable, in terms of the `_coarser` one. What they share is one node."""

    def at(part: int) -> list[Node]:
        value = indices.affine([(_coarser(variable, width), width)], part)
        return expressions.rewrite(roots, lambda node, args: value if node is variable else _aligned(node, args))

    return [*map(at, range(width))] if width > 1 else [list(roots)]


def _aligned(node: Node, args: tuple[Node, ...]) -> Node | None:
    """A test of bounds, or an index within them, for a run of elements that is all inside or all outside."""
    if node.op not in (Op.WITHIN, Op.INSIDE):
        return None
    start, size = node.params
    for unit in (x for x in (8, 4, 2) if not size % x):
        whole, part = indices.parted(args[0], unit)
        if indices.is_number(part):
            shift, rest = divmod(part.max_value - start, unit)
            bounds = indices.affine([(whole, 1)], max(shift, 0)), max(-shift, 0), size // unit
            if node.op is Op.INSIDE:
                return expressions.inside(*bounds)
            return indices.affine([(indices.within(*bounds), unit)], rest)
    return None


def _widened(stores: Sequence[Store], variable: Node, width: int) -> tuple[Store, ...]:
    found: list[Store] = []
    for part, nodes in enumerate(_neighbours([node for x in stores for node in x[1:]], variable, width)):
        own = {accumulator(0): accumulator(part)} if variable.source == "n" else {}
        values = (expressions.substitute(x, own) for x in nodes[1::2])
        found += map(Store, (x.target for x in stores), nodes[::2], values)
    return tuple(found)


def _are_words(view: int, dtype: torch.dtype, loops: Iterable[Sequence[Store]]) -> bool:
    """Whether all these loops' stores to a narrow view fill words."""
    found = [vectors.in_words(view, (x for x in stores if x.view == view), dtype) for stores in loops]
    return None not in found and any(found)


def _in_words(stores: Sequence[Store], views: Sequence[_View], words: set[int]) -> tuple[Store, ...]:
    found = [x for x in stores if x.view not in words]
    for view in sorted(words):
        found += vectors.in_words(view, (x for x in stores if x.view == view), views[view].dtype) or ()
    return tuple(found)


def _lengths(
    roots: Sequence[Node], loops: Sequence[Sequence[Store]], views: Sequence[_View], words: set[int]
) -> dict[int, int]:
    """The words in a vector of each view, for these expressions and these loops' stores."""
    loaded = collections.defaultdict(list)
    for load in loads([*walk(roots), *nodes_of(x for stores in loops for x in stores)]):
        loaded[load.view].append(load.args[0])
    lengths = {}
    for view, (dtype, longest) in enumerate(views):
        stores = [own for each in loops if (own := [x for x in each if x.view == view])]
        is_typed = stores and dtype.itemsize < 4 and view not in words
        lengths[view] = 1 if is_typed else min(vectors.length(loaded[view], x, longest) for x in stores or [[]])
    return lengths


def _cost(roots: Sequence[Node], stores: Sequence[Store], views: Sequence[_View], along: str) -> float:
    """About how many instructions a thread takes, if its neighbours differ in one variable."""
    words = {x.view for x in stores if _are_words(x.view, views[x.view].dtype, [stores])}
    stores = _in_words(stores, views, words)
    lengths = {view: count for view, count in _lengths(roots, [stores], views, words).items() if count > 1}
    stores = vectors.with_vector_stores(stores, lengths)
    nodes = walk([*vectors.with_vector_loads(roots, lengths), *(node for x in stores for node in x[1:])])
    requests = [*((x.view, x.args[0]) for x in loads(nodes)), *((x.view, x.address) for x in stores)]
    lines = (min(max(indices.step(index, along) * lengths.get(view, 1), 1), 32) for view, index in requests)
    return sum(x.op not in (Op.COMPONENT, Op.VECTOR) for x in nodes) + sum(_REQUEST + _LINE * x for x in lines)


def _widths(variable: Node, nodes: Iterable[Node]) -> list[int]:
    """Those to try: a vector's, and the length of a short innermost axis, such as a window's row."""
    axes = {x.params[1] for x in nodes if x.op is Op.DIV_MOD and x.args[0] is variable and x.params[0] == 1}
    axes |= {variable.max_value + 1} if variable.source == "j" else set()
    wanted = sorted({4, 2, *(x for x in axes if x <= _MAX_WINDOW)}, reverse=True)
    return [x for x in wanted if x > 1 and not (variable.max_value + 1) % x]


@functools.lru_cache(1 << 9)
def _loop(loop: Loop, views: tuple[_View, ...], threads: int) -> Loop:
    """The cheapest form of a loop. A short one keeps all its threads, unless they would take halves singly."""
    plan = loop.plan
    is_long = loop.size * (plan.extent if plan else 1) >= threads and not (plan and plan.is_streaming)
    stores_halves = any(views[x.view].dtype is torch.float16 for x in loop.stores)
    if not (is_long or stores_halves or loads_halves(*(x.value for x in loop.stores))):
        return loop

    def widths(name: str, count: int) -> list[int]:
        return [x for x in _widths(indices.variable(name, count), loop.nodes) if is_long or x == 2]

    along, most = "i", loop.size
    if plan and plan.adjacent and plan.lanes > 1:
        along, most = "j", 2 * loop.size * plan.lanes // threads  # Half the threads must be left.
        fitting = (x for x in widths("j", plan.extent) if x * min(plan.lanes, _FEWEST_LANES) <= plan.extent)
        loop = _cheapest(loop, [_with_terms(loop, x) for x in fitting], views, along)
    wider = [_with_elements(loop, x) for x in widths("i", loop.size) if x <= most and not loop.row % x]
    return _with_lanes(_cheapest(loop, wider, views, along), threads)


def _cheapest(loop: Loop, wider: Sequence[Loop], views: Sequence[_View], along: str) -> Loop:
    """The best of some wider loops, if that gains enough, and neither its code nor its totals are too many."""
    forms = [x for x in wider if len(x.nodes) <= _MAX_NODES and sum(map(scalars, reductions(x.nodes))) <= MAX_TOTALS]
    return min([loop, *forms], key=lambda x: _cost([], x.stores, views, along) / x.width * (_GAIN if x is loop else 1))


def _with_elements(loop: Loop, width: int) -> Loop:
    """A loop that takes so many neighbouring elements at a time."""
    stores = _widened(loop.stores, indices.variable("i", loop.size), width)
    return loop._replace(size=loop.size // width, stores=stores, row=loop.row // width, width=loop.width * width)


def _with_terms(loop: Loop, width: int) -> Loop:
    """A loop whose reductions take so many neighbouring terms at a time."""
    assert loop.plan
    j = indices.variable("j", loop.plan.extent)
    plan = loop.plan._replace(extent=loop.plan.extent // width)

    def change(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op not in REDUCTIONS:
            return None
        terms = [x for (x,) in _neighbours(args, j, width)]
        if node.op is Op.REDUCE_SQUARES:
            return make(node.op, tuple(terms), plan, is_float=True)
        combine = REDUCTIONS[node.op]
        return expressions.reduce(combine, functools.reduce(functools.partial(expressions.apply, combine), terms), plan)

    for_terms = loop.term_stores
    stores = (Store(x.target, *expressions.rewrite(x[1:], change)) for x in loop.stores if x not in for_terms)
    return loop._replace(stores=(*_widened(for_terms, j, width), *stores), plan=plan, width=width)


def _with_lanes(loop: Loop, threads: int) -> Loop:
    """A widened loop in which each thread has enough terms again, or that has enough threads again."""
    if not (plan := loop.plan) or loop.width == 1 or plan.is_streaming:
        return loop
    lanes = plan.lanes
    if plan.adjacent:
        while lanes > _FEWEST_LANES and (
            lanes > plan.extent or (plan.extent < _FEWEST_TERMS * lanes and loop.size * lanes >= threads)
        ):
            lanes //= 2
    else:
        most = min(plan.lanes * loop.width, plan.extent // _FEWEST_TERMS, THREADS // 2)
        while 2 * lanes <= most and loop.size * lanes < threads:
            lanes *= 2
    plan = plan._replace(lanes=lanes)

    def change(node: Node, args: tuple[Node, ...]) -> Node | None:
        return make(node.op, args, plan, is_float=node.is_float) if node.op in REDUCTIONS else None

    return loop._replace(
        stores=tuple(Store(x.target, *expressions.rewrite(x[1:], change)) for x in loop.stores), plan=plan
    )


@functools.lru_cache(1 << 9)
def _matmul(matmul: Matmul, views: tuple[_View, ...]) -> Matmul:
    """A matmul that fetches its operands along their memory, and whose epilogue serves neighbouring columns."""
    matmul = matmul._replace(fetches=(_fetch(matmul, 0, views), _fetch(matmul, 1, views)))
    n = matmul.sizes.variables[2]
    if not expressions.value_of(matmul.condition):
        return matmul
    least = _GAIN * _cost([], matmul.stores, views, "n")
    for width in (x for x in (4, 2) if not matmul.sizes.n % x and x * matmul.tile.across <= matmul.tile.columns):
        if _cost([], stores := _widened(matmul.stores, n, width), views, "n") / width < least:
            return matmul._replace(stores=stores, width=width)
    return matmul


def _fetch(matmul: Matmul, axis: int, views: Sequence[_View]) -> Fetch:
    operand = matmul.operands[axis]
    variables = matmul.sizes.variables
    own, terms = (pieces_fetched(operand, x, variables) for x in (variables[1 + axis], variables[3]))
    along = variables[3 if terms < own else 1 + axis]
    name = str(along.source)
    elements = matmul.tile[axis] * matmul.tile.depth // THREADS
    least = _GAIN * _cost([operand], [], views, name)
    for width in (x for x in (8, 4, 2) if x <= min(elements, 4 << loads_halves(operand))):
        together = [x for (x,) in _neighbours([operand], along, width)] if not (along.max_value + 1) % width else []
        if together and _cost(together, [], views, name) / width < least:
            return Fetch(terms < own, width)
    return Fetch(terms < own, 1)
