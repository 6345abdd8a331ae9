"""Gives a thread two neighbouring elements of float16, so that it loads and stores them as one word."""

import torch

from keras_dml.kernels.ir import expressions, indices
from keras_dml.kernels.ir.expressions import Team, apply, substitute
from keras_dml.kernels.ir.nodes import Node, walk
from keras_dml.kernels.ir.program import NEXT_TOTAL, TILE, TOTAL, Loop, Product, Program, Store


def loads_halves(*roots: Node) -> bool:
    return any(x.op == "half_of" for x in walk(roots))


def halved(variable: Node) -> Node:
    return indices.variable(variable.detail[0], variable.detail[1] // 2)


def even_and_odd(root: Node, variable: Node) -> list[Node]:
    """An expression for two values of a variable, in terms of the `halved` one. The words they share are one node."""
    return [substitute(root, {variable: indices.total([(halved(variable), 2)], odd)}) for odd in (0, 1)]


def paired(program: Program) -> Program:
    if torch.float16 not in (dtypes := (*program.inputs, *program.outputs)):
        return program
    loops = [_product(x, dtypes) if isinstance(x, Product) else _loop(x, dtypes) for x in program.loops]
    loose = {x.target for loop in loops for x in loop.stores if not _partner(x, loop)}
    words = {view for view, dtype in enumerate(dtypes) if dtype is torch.float16 and view not in loose}
    outputs = (torch.int32 if view in words else x for view, x in enumerate(program.outputs, len(program.inputs)))
    return Program(tuple(_packed(x, words) for x in loops), program.inputs, tuple(outputs))


def _loop(loop: Loop, dtypes: tuple[torch.dtype, ...]) -> Loop:
    """Not one that stores float32, as each of those stores would fill only half of every sector."""
    stored, has_halves = {dtypes[x.target] for x in loop.stores}, loads_halves(*(x.value for x in loop.stores))
    if team := loop.team:
        suits = has_halves and team.adjacent and team.extent >= 2 * team.lanes and not team.extent % 2
        return _terms(loop, team) if suits else loop
    if loop.size % 2 or loop.row % 2 or torch.float32 in stored or not (has_halves or torch.float16 in stored):
        return loop
    return Loop(loop.size // 2, _doubled(loop.stores, indices.variable("i", loop.size)), None, loop.row // 2)


def _terms(loop: Loop, team: Team) -> Loop:
    j, new = indices.variable("j", team.extent), team._replace(extent=team.extent // 2)

    def change(node: Node, args: tuple[Node, ...]) -> Node | None:
        op = node.op == "reduce" and node.detail[0]
        return expressions.reduce(op, apply(op, *even_and_odd(args[0], j)), new) if op else None

    stores = (Store(x.target, *expressions.rewrite(x[1:], change)) for x in loop.stores)
    return loop._replace(stores=tuple(stores), team=new)


def _product(product: Product, dtypes: tuple[torch.dtype, ...]) -> Product:
    """Only the stores. `tiling` pairs the operands."""
    if product.sizes.columns % 2 or product.tile[1] == TILE or not expressions.value_of(product.condition):
        return product
    new = product._replace(stores=_doubled(product.stores, product.sizes.variables[2]), abreast=2)
    return new if all(dtypes[x.target] is torch.float16 and _partner(x, new) for x in new.stores) else product


def _doubled(stores: tuple[Store, ...], variable: Node) -> tuple[Store, ...]:
    doubled = []
    for view, place, value in stores:
        places, (even, odd) = even_and_odd(place, variable), even_and_odd(value, variable)
        doubled += [Store(view, places[0], even), Store(view, places[1], substitute(odd, {TOTAL: NEXT_TOTAL}))]
    return tuple(doubled)


def _partner(store: Store, loop: Loop | Product) -> Store | None:
    """The one store to the other half of its word."""
    word, part = indices.parted(store.place, 2)
    if part.args:
        return None
    other = indices.total([(word, 2)], 1 - part.high)
    found = [x for x in loop.stores if x.target == store.target and x.place is other]
    return found[0] if len(found) == 1 else None


def _packed(loop: Loop | Product, words: set[int]) -> Loop | Product:
    stores = [x for x in loop.stores if x.target not in words]
    for x in (x for x in loop.stores if x.target in words):
        word, part = indices.parted(x.place, 2)
        if not part.high and (odd := _partner(x, loop)):
            stores.append(Store(x.target, word, apply("halves_to_word", x.value, odd.value)))
    return loop._replace(stores=tuple(stores))
