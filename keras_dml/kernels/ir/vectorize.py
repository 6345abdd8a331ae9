"""Gives a thread two neighbouring elements of float16, so that it loads and stores them as one word."""

import torch

from keras_dml.kernels.ir import expressions, indices
from keras_dml.kernels.ir.expressions import apply, substitute
from keras_dml.kernels.ir.nodes import REDUCTIONS, Node, Op, ReductionPlan, walk
from keras_dml.kernels.ir.program import ACCUMULATOR, NEXT_ACCUMULATOR, Loop, Matmul, Program, Store


def loads_halves(*roots: Node) -> bool:
    return any(x.op is Op.HALF_OF for x in walk(roots))


def halved(variable: Node) -> Node:
    return indices.variable(str(variable.source), variable.params[0] // 2)


def even_and_odd(root: Node, variable: Node) -> list[Node]:
    """An expression for two values of a variable, in terms of the `halved` one. The words they share are one node."""
    return [substitute(root, {variable: indices.affine([(halved(variable), 2)], odd)}) for odd in (0, 1)]


def vectorize(program: Program) -> Program:
    if torch.float16 not in (dtypes := (*program.inputs, *program.outputs)):
        return program
    loops = [_matmul(x, dtypes) if isinstance(x, Matmul) else _loop(x, dtypes) for x in program.loops]
    loose = {x.view for loop in loops for x in loop.stores if not _partner(x, loop)}
    words = {view for view, dtype in enumerate(dtypes) if dtype is torch.float16 and view not in loose}
    outputs = (torch.int32 if view in words else x for view, x in enumerate(program.outputs, len(program.inputs)))
    return Program(tuple(_packed(x, words) for x in loops), program.inputs, tuple(outputs))


def _loop(loop: Loop, dtypes: tuple[torch.dtype, ...]) -> Loop:
    """A loop with half the threads. Not if it stores float32, as each store would fill half of every sector."""
    stored = {dtypes[x.view] for x in loop.stores}
    has_halves = loads_halves(*(x.value for x in loop.stores))
    if plan := loop.plan:
        suits = has_halves and plan.adjacent and plan.extent >= 2 * plan.lanes and not plan.extent % 2
        return _terms(loop, plan) if suits and all(x.op is not Op.REDUCE_SQUARES for x in loop.nodes) else loop
    if loop.size % 2 or loop.row % 2 or torch.float32 in stored or not (has_halves or torch.float16 in stored):
        return loop
    return Loop(loop.size // 2, _doubled(loop.stores, indices.variable("i", loop.size)), None, loop.row // 2)


def _terms(loop: Loop, plan: ReductionPlan) -> Loop:
    j = indices.variable("j", plan.extent)
    new = plan._replace(extent=plan.extent // 2)

    def change(node: Node, args: tuple[Node, ...]) -> Node | None:
        op = REDUCTIONS.get(node.op)
        return expressions.reduce(op, apply(op, *even_and_odd(args[0], j)), new) if op else None

    stores = (Store(x.target, *expressions.rewrite([x.address, x.value], change)) for x in loop.stores)
    return loop._replace(stores=tuple(stores), plan=new)


def _matmul(matmul: Matmul, dtypes: tuple[torch.dtype, ...]) -> Matmul:
    """A matmul whose epilogue stores pairs. `tiling` pairs the operands."""
    if matmul.sizes.n % 2 or matmul.tile.columns == matmul.tile.across or not expressions.value_of(matmul.condition):
        return matmul
    new = matmul._replace(stores=_doubled(matmul.stores, matmul.sizes.variables[2]), width=2)
    return new if all(dtypes[x.view] is torch.float16 and _partner(x, new) for x in new.stores) else matmul


def _doubled(stores: tuple[Store, ...], variable: Node) -> tuple[Store, ...]:
    doubled = []
    for view, place, value in stores:
        places = even_and_odd(place, variable)
        (even, odd) = even_and_odd(value, variable)
        doubled += [
            Store(view, places[0], even),
            Store(view, places[1], substitute(odd, {ACCUMULATOR: NEXT_ACCUMULATOR})),
        ]
    return tuple(doubled)


def _partner(store: Store, loop: Loop | Matmul) -> Store | None:
    """The one store to the other half of its word."""
    word, part = indices.parted(store.address, 2)
    if part.args:
        return None
    other = indices.affine([(word, 2)], 1 - part.max_value)
    found = [x for x in loop.stores if x.target == store.target and x.address is other]
    return found[0] if len(found) == 1 else None


def _packed(loop: Loop | Matmul, words: set[int]) -> Loop | Matmul:
    stores = [x for x in loop.stores if x.view not in words]
    for x in (x for x in loop.stores if x.view in words):
        word, part = indices.parted(x.address, 2)
        if not part.max_value and (odd := _partner(x, loop)):
            stores.append(Store(x.target, word, apply(Op.HALVES_TO_WORD, x.value, odd.value)))
    return loop._replace(stores=tuple(stores))
