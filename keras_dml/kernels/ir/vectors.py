"""Joins the loads and stores of neighbouring elements: narrow ones into words, and words into vectors."""

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence

import torch

from keras_dml.kernels.ir import expressions, indices
from keras_dml.kernels.ir.expressions import apply, literal
from keras_dml.kernels.ir.nodes import Node, Op, make
from keras_dml.kernels.ir.program import Store


def _place(index: Node, count: int) -> tuple[Node, int] | None:
    """Which run of so many elements an index lies in, and where, if that is the same for all threads."""
    whole, part = indices.parted(index, count)
    return (whole, part.max_value) if indices.is_number(part) else None


def runs(stores: Iterable[Store], count: int) -> list[tuple[Node, list[Node]]] | None:
    """Stores to one view as whole runs of so many elements, each with its values, unless they leave a gap."""
    found: dict[Node, dict[int, Node]] = collections.defaultdict(dict)
    for x in stores:
        if not (place := _place(x.address, count)):
            return None
        found[place[0]][place[1]] = x.value
    if any(len(values) < count for values in found.values()):
        return None
    return [(whole, [values[part] for part in range(count)]) for whole, values in found.items()]


def in_words(view: int, stores: Iterable[Store], dtype: torch.dtype) -> list[Store] | None:
    """Stores of narrow elements as stores of words, if they fill those."""

    def word(values: Sequence[Node]) -> Node:
        if dtype is torch.float16:
            return apply(Op.HALVES_TO_WORD, *values)
        parts = (
            apply(Op.MUL, apply(Op.BITWISE_AND, x, literal(0xFF)), literal(1 << 8 * k)) for k, x in enumerate(values)
        )
        return functools.reduce(functools.partial(apply, Op.BITWISE_OR), parts)

    found = runs(stores, 4 // dtype.itemsize) if dtype.itemsize < 4 else None
    return None if found is None else [Store(view, whole, word(values)) for whole, values in found]


def length(loaded: Iterable[Node], stores: Sequence[Store], longest: int) -> int:
    """The words in a vector of one view, given the indices that are loaded from it, and its stores of words."""
    used = {*loaded, *(x.address for x in stores)}
    for count in (x for x in (4, 2) if x <= longest):
        places = [_place(x, count) for x in used]
        if all(places) and runs(stores, count) is not None:
            shorter = {indices.parted(x, count // 2)[0] for x in used}
            if len({x[0] for x in places if x}) < len(shorter):
                return count
    return 1


def with_vector_loads(roots: Sequence[Node], lengths: Mapping[int, int]) -> list[Node]:
    """Expressions that take their words from vectors, in the views that have those."""

    def change(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is not Op.LOAD or node.view not in lengths:
            return None
        whole, part = indices.parted(args[0], lengths[node.view])
        vector = expressions.load(node.view, whole, node.is_float)
        return make(Op.COMPONENT, (vector,), (part.max_value,), is_float=node.is_float)

    return expressions.rewrite(roots, change) if lengths else list(roots)


def with_vector_stores(stores: Sequence[Store], lengths: Mapping[int, int]) -> tuple[Store, ...]:
    """Stores that load vectors, and store them."""
    nodes = iter(with_vector_loads([node for x in stores for node in x[1:]], lengths))
    stores = [Store(x.target, next(nodes), next(nodes)) for x in stores]
    joined = [x for x in stores if x.view not in lengths]
    for view, count in lengths.items():
        found = runs((x for x in stores if x.view == view), count)
        assert found is not None
        joined += [Store(view, whole, apply(Op.VECTOR, *values)) for whole, values in found]
    return tuple(joined)
