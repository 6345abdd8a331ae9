"""Makes instructions of the groups. Stores that nothing loads are dropped."""

from collections.abc import Iterable, Sequence

from keras_dml.compiler.graph import Buffer, Instruction, Operand, Role
from keras_dml.compiler.passes.fusion import access, grouping
from keras_dml.compiler.passes.fusion.grouping import Group, Item
from keras_dml.kernels.ir import expressions, indices, vectorize
from keras_dml.kernels.ir.nodes import Node
from keras_dml.kernels.ir.program import Fused, Loop, Product, Program, Store


def needed(items: Sequence[Item], outputs: Sequence[Operand]) -> list[Item]:
    wanted, kept = {x.buffer for x in outputs}, []
    for item in reversed(items):
        if isinstance(item, Instruction):
            wanted.update(item.buffers)
        else:
            stores = [x for x in item.stores if x.target in wanted or x.target.role is not Role.TEMPORARY]
            if not stores:
                continue
            item = Group(item.size, stores) if len(stores) < len(item.stores) else item
            wanted.update(item.reads)
        kept.append(item)
    return kept[::-1]


class _Views:
    """Those of one kernel. Each starts at a multiple of 16 bytes, which leaves slices of one shape with one shader."""

    def __init__(self, nodes: Iterable[Node], stores: Sequence[Store]) -> None:
        loads = [(x.detail, x.args[0]) for x in nodes if x.op == "load"]
        places = grouping.by_buffer([*loads, *(x[:2] for x in stores)])
        self._outputs = list({x.target: None for x in stores})
        self._inputs = [x for x in places if x not in self._outputs]
        self._changed = [x for x in self._outputs if any(x is buffer for buffer, _ in loads)]
        self._numbers = {buffer: number for number, buffer in enumerate([*self._inputs, *self._outputs])}
        self._starts = {x: min(*map(indices.low, places[x]), x.size - 1) & -16 // x.dtype.itemsize for x in places}
        self._ends = {x: min(max(place.high for place in places[x]) + 1, x.size) for x in places}

    def values(self, roots: Sequence[Node]) -> list[Node]:
        def bound(node: Node, args: tuple[Node, ...]) -> Node | None:
            return self._load(node.detail, *args) if node.op == "load" else None

        return expressions.rewrite(roots, bound)

    def _load(self, buffer: Buffer, place: Node) -> Node:
        """Narrow elements are loaded as words, which every GPU can do."""
        (view, place), share = self._place(buffer, place), 4 // buffer.dtype.itemsize
        if share == 1:
            return expressions.load(view, place, buffer.dtype.is_floating_point)
        word = expressions.load(view, indices.digit(place, share, place.high + 1), False)
        return expressions.apply("half_of" if share == 2 else "byte_of", word, indices.digit(place, 1, share))

    def stores(self, stores: Sequence[Store]) -> tuple[Store, ...]:
        values = self.values([x.value for x in stores])
        return tuple(Store(*self._place(*x[:2]), value) for x, value in zip(stores, values, strict=True))

    def _place(self, buffer: Buffer, place: Node) -> tuple[int, Node]:
        return self._numbers[buffer], indices.total([(place, 1)], -self._starts[buffer])

    def instruction(self, loops: Iterable[Loop | Product]) -> Instruction:
        sides = self._inputs, self._changed, self._outputs
        program = Program(tuple(loops), *(tuple(x.dtype for x in side) for side in sides[::2]))
        spans = [(self._starts[x], self._ends[x], x.dtype.itemsize) for x in self._numbers]
        op = Fused(vectorize.paired(program), tuple((start * size, (end - start) * size) for start, end, size in spans))
        given, also, out = ([x.flat for x in side] for side in sides)
        return Instruction(op, (given, also), {"out": out})


def instruction(groups: Sequence[Group]) -> Instruction:
    views = _Views((x for group in groups for x in group.loads), [x for group in groups for x in group.stores])

    def loop(group: Group) -> Loop:
        team = next(iter(group.teams), None)
        return Loop(group.size, views.stores(group.stores), team, 0 if team else access.row_to_tile(group.nodes))

    return views.instruction(map(loop, groups))


def product_instruction(product: Product) -> Instruction:
    views = _Views(product.nodes, product.stores)
    left, right = views.values(product.operands)
    return views.instruction([product._replace(left=left, right=right, stores=views.stores(product.stores))])
