"""A fused kernel as data: loops over elements, which load from views and store to them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from keras_dml.kernels.ir import expressions, indices
from keras_dml.kernels.ir.expressions import Team
from keras_dml.kernels.ir.nodes import Node, make, walk

THREADS = 256
TILE = 16  # The side of a group's square of elements, where a loop transposes.
MAX_GROUPS = 65535
ENOUGH = 1 << 18  # The threads that fill a large GPU.
_MAX_TURNS, _MAX_UNROLLED = 4, 240  # The second is in nodes.
SECTOR = 8  # The elements that a GPU fetches together.
TOTAL = make("total", is_float=True)  # A product's sum, in the expression for what becomes of it.
NEXT_TOTAL = make("next total", is_float=True)  # That of the next column.


class Store(NamedTuple):
    target: Any  # A buffer while kernels are being formed, and then a view's number. So is the source of a load.
    place: Node
    value: Node


def nodes_of(stores: Iterable[Store]) -> list[Node]:
    return walk(node for store in stores for node in store[1:])


class Loop(NamedTuple):
    """Stores for each value of the variable i. All its loads come before them."""

    size: int
    stores: tuple[Store, ...]
    team: Team | None = None  # That of all its reductions.
    row: int = 0  # If not 0, some loads are contiguous across rows of this length, and so a group takes a tile.

    @property
    def turns(self) -> int:
        """The elements of one thread. One alone keeps too few loads on their way to use all the bandwidth."""
        if self.team or self.size < 2 * ENOUGH:
            return 1
        return max(min(self.size // ENOUGH, _MAX_TURNS, _MAX_UNROLLED // len(self.nodes)), 1)

    @property
    def groups(self) -> int:
        return -(-self._shares // self.turns)

    @property
    def _shares(self) -> int:
        if self.row:
            return -(-self.row // TILE) * -(-self.size // (self.row * TILE))
        return -(-self.size * (self.team.lanes if self.team else 1) // THREADS)

    @property
    def nodes(self) -> list[Node]:
        return nodes_of(self.stores)

    @property
    def label(self) -> str:
        return "fused reduction" if self.team else "fused"

    def heading(self, names: Mapping[Node, str]) -> str:
        return f"for i < {self.size}{f' in tiles across rows of {self.row}' * bool(self.row)}:"


class Sizes(NamedTuple):
    batches: int
    rows: int
    columns: int
    terms: int

    @property
    def variables(self) -> list[Node]:
        return [*map(indices.variable, "bmnk", self)]

    @property
    def multiplications(self) -> int:
        return math.prod(self)


class Product(NamedTuple):
    """Stores for each b, m and n where the condition holds. In them `TOTAL` is the sum of left times right over k."""

    sizes: Sizes
    left: Node  # It does not depend on n, nor the right one on m.
    right: Node
    stores: tuple[Store, ...]
    condition: Node
    tile: tuple[int, int] = (TILE, TILE)  # The rows and columns of a group.
    abreast: int = 1  # If 2, the stores serve two neighbouring columns, and their n counts such pairs.

    @property
    def operands(self) -> tuple[Node, Node]:
        return self.left, self.right

    @property
    def blocks(self) -> tuple[int, int]:
        return -(-self.sizes.rows // self.tile[0]), -(-self.sizes.columns // self.tile[1])

    @property
    def groups(self) -> int:
        return self.sizes.batches * math.prod(self.blocks)

    @property
    def nodes(self) -> list[Node]:
        return walk([*self.operands, self.condition, *(node for store in self.stores for node in store[1:])])

    @property
    def label(self) -> str:
        return "fused product"

    def heading(self, names: Mapping[Node, str]) -> str:
        total = f"total = sum({names[self.left]} * {names[self.right]})"
        return f"for b, m, n, k < {_listed(self.sizes)} in tiles of {self.tile}, if {names[self.condition]}, {total}:"


class Program(NamedTuple):
    """Its loops are independent, and each has groups of its own. Offsets are left to the views, so it can be shared."""

    loops: tuple[Loop | Product, ...]
    inputs: tuple[torch.dtype, ...]  # The views that are only read.
    outputs: tuple[torch.dtype, ...]

    @property
    def grid(self) -> tuple[int, int]:
        groups = sum(loop.groups for loop in self.loops)
        rows = -(-groups // MAX_GROUPS)
        return -(-groups // rows), rows

    def __str__(self) -> str:
        lines = [f"kernel({_listed(self.inputs)}) -> ({_listed(self.outputs)}):"]
        for loop in self.loops:
            lines.append("")
            first = len(lines) - 1
            names: dict[Node, str] = {}
            for node in loop.nodes:
                names[node] = text = _text(node, [names[x] for x in node.args])
                if node.args:
                    names[node] = f"x{len(lines)}"
                    lines.append(f"    {names[node]} = {text}")
            lines[first] = f"  {loop.heading(names)}"
            lines += [f"    v{target}[{names[place]}] = {names[value]}" for target, place, value in loop.stores]
        return "\n".join(lines)


class Fused(NamedTuple):
    """An instruction's operator. Its arguments are the buffers that it only reads, and those that it also writes."""

    program: Program
    spans: tuple[tuple[int, int], ...]  # Each view's offset and size in its buffer, in bytes.

    @property
    def label(self) -> str:
        return max(loop.label for loop in self.program.loops)

    @property
    def multiplications(self) -> int:
        return sum(loop.sizes.multiplications for loop in self.program.loops if isinstance(loop, Product))


def _listed(values: Iterable[Any]) -> str:
    return ", ".join(str(x).removeprefix("torch.") for x in values)


def _text(node: Node, args: Sequence[str]) -> str:
    if node.op == "sum":
        parts = [f"{x}{f' * {n}' * (n != 1)}" for x, n in zip(args, node.detail[1:], strict=True)]
        return " + ".join(parts + [str(indices.low(node))] * (indices.low(node) > 0 or not parts))
    if node.op == "digit":
        return f"{args[0]} // {node.detail[0]}{f' % {node.detail[1]}' * indices.wraps(node)}"
    if node.op == "load":
        return f"v{node.detail}[{args[0]}]"
    if node in (TOTAL, NEXT_TOTAL):
        return node.op
    if not node.args:
        return node.detail[0] if node.op == "variable" else repr(expressions.value_of(node))
    details = () if node.detail is None else node.detail if isinstance(node.detail, tuple) else (node.detail,)
    return f"{node.op}({_listed([*args, *details])})"
