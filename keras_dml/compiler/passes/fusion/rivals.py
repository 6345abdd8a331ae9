"""Offers kernels of our own for DirectML's products. Ours also does the work of the elementwise kernel after it."""

import bisect
import collections
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from keras_dml.compiler.graph import Buffer, Instruction, Operand, Role
from keras_dml.compiler.passes.fusion import access, kernels, products, splitting
from keras_dml.compiler.passes.fusion.grouping import Group, Item, touched
from keras_dml.kernels.ir import indices
from keras_dml.kernels.ir.expressions import substitute
from keras_dml.kernels.ir.program import TILE, Product, Store


class Rival(NamedTuple):
    product: Product
    parts: int  # Into how many its terms are cut.

    def items(self) -> list[Item]:
        if self.parts == 1:
            return [kernels.product_instruction(self.product)]
        partial, sums = splitting.split(self.product, self.parts)
        return [kernels.product_instruction(partial), sums]

    def instructions(self) -> list[Instruction]:
        return [kernels.instruction([x]) if isinstance(x, Group) else x for x in self.items()]


# It is given instructions, their multiplications, and rivals with ever larger tiles. None keeps the instructions.
Judge = Callable[[Sequence[Instruction], int, Sequence[Rival]], Rival | None]
_TILES = (64, 64), (128, 64), (128, 128)
_MAX_NODES = 40  # Those after a product are repeated for each of a thread's results.


def compete(items: Sequence[Item], outputs: Sequence[Operand], judge: Judge) -> Iterator[Item]:
    uses, absorbed = _Uses(items, outputs), set()
    for at, item in enumerate(items):
        if isinstance(item, Instruction) and (product := products.describe(item)):
            instructions, later = [item], uses.follower(item.writes[0], at)
            if later:
                instructions.append(kernels.instruction([later]))
                product = _followed_by(product, later)
            if rival := judge(instructions, product.sizes.multiplications, _rivals(product)):
                absorbed.add(later)
                yield from rival.items()
                continue
        if item not in absorbed:
            yield item


class _Uses:
    def __init__(self, items: Sequence[Item], outputs: Sequence[Operand]) -> None:
        self._items, self._leaving = items, {x.buffer for x in outputs}
        self._reads: dict[Buffer, list[int]] = collections.defaultdict(list)
        self._writes: dict[Buffer, list[int]] = collections.defaultdict(list)
        for at, item in enumerate(items):
            for buffers, places in zip(touched(item), (self._reads, self._writes), strict=True):
                for buffer in buffers:
                    places[buffer].append(at)

    def follower(self, x: Operand, at: int) -> Group | None:
        """The only reader of a result, if it takes each element once and could run as soon as that is made."""
        is_own = x.buffer.role is Role.TEMPORARY and x.buffer not in self._leaving and self._writes[x.buffer] == [at]
        if not is_own or not x.is_whole() or len(self._reads[x.buffer]) != 1:
            return None
        group = self._items[later := self._reads[x.buffer][0]]
        if not isinstance(group, Group) or group.size != x.elements or group.teams or len(group.nodes) > _MAX_NODES:
            return None
        is_in_order = group.reads[x.buffer] == [indices.variable("i", x.elements)]
        are_new = all(each.role is Role.TEMPORARY and self._writes[each][0] == later for each in group.writes)
        others = [self._writes[each] for each in group.reads if each is not x.buffer]
        are_ready = all(bisect.bisect(places, at) == bisect.bisect(places, later) for places in others)
        return group if is_in_order and are_new and are_ready else None


def _followed_by(product: Product, group: Group) -> Product:
    ((buffer, place, value),), i = product.stores, indices.variable("i", group.size)
    changes = {access.load(buffer, i): value, i: place}
    stores = (Store(x.target, substitute(x.place, changes), substitute(x.value, changes)) for x in group.stores)
    return product._replace(stores=tuple(stores))


def _rivals(product: Product) -> list[Rival]:
    def side(size: int, most: int) -> int:
        return min(most, max(TILE, 1 << (size - 1).bit_length()))

    tiles = dict.fromkeys((side(product.sizes.rows, a), side(product.sizes.columns, b)) for a, b in _TILES)
    return [Rival(tiled := product._replace(tile=tile), splitting.parts(tiled)) for tile in tiles]
