"""A fused kernel as data: loops over elements, which load from views and store to them."""

import collections
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import torch

from keras_dml.kernels.ir import expressions, indices
from keras_dml.kernels.ir.nodes import (
    REDUCTIONS,
    Node,
    Op,
    ReductionPlan,
    Source,
    depends_on,
    loads,
    make,
    reductions,
    scalars,
    walk,
)
from keras_dml.kernels.ir.tile import Tile
from keras_dml.operands import Buffer

THREADS = 256  # In a group.
TILE = 16  # The side of a group's square of elements, where a loop transposes.
MAX_GROUPS = 65535  # Along one axis of a dispatch.
MAX_VIEW = 1 << 27  # The elements that Direct3D promises to a view.
SECTOR = 8  # The elements that a GPU fetches together.
MAX_TOTALS = 16  # The running totals of one kernel's reductions. Each takes 1 KiB of shared memory.


def accumulator(column: int) -> Node:
    """A matmul's sum in its epilogue, for one of a thread's neighbouring columns."""
    return make(Op.ACCUMULATOR, (), (column,), is_float=True)


ACCUMULATOR = accumulator(0)


class Store(NamedTuple):
    """target[address] = value."""

    target: Source
    address: Node
    value: Node

    @property
    def buffer(self) -> Buffer:
        return cast(Buffer, self.target)

    @property
    def view(self) -> int:
        return cast(int, self.target)


def power_of_two(at_most: int) -> int:
    """The largest one up to a number, or 1. A reduction's lanes are one."""
    return 1 << max(at_most, 1).bit_length() - 1


def nodes_of(stores: Iterable[Store]) -> list[Node]:
    return walk(node for store in stores for node in (store.address, store.value))


def reach(load: Node) -> int:
    """How many elements a load ranges over."""
    return load.args[0].max_value - indices.min_value(load.args[0]) + 1


def periods(nodes: Iterable[Node]) -> dict[Node, int]:
    """The indices that are a remainder of i, such as a channel, each with the steps after which it repeats."""
    atoms = (x for x in nodes if x.op is Op.DIV_MOD and x.args[0].source == "i" and indices.wraps(x))
    return {x: math.prod(x.params) for x in atoms}


def pieces_fetched(operand: Node, along: Node, variables: Sequence[Node]) -> float:
    """How many pieces of memory neighbouring threads fetch, for each thread, if they differ along this variable."""
    count = min(TILE, along.max_value + 1)
    middle = {x: indices.number(x.max_value // 2 // TILE * TILE) for x in variables}
    start = middle.pop(along).max_value
    places = [expressions.substitute(x.args[0], middle) for x in loads(walk([operand]))]
    points = ({along: indices.number(start + step)} for step in range(count))
    return len({expressions.substitute(x, at).max_value // SECTOR for at in points for x in places}) / count


def by_buffer(pairs: Iterable[tuple[Buffer, Node]]) -> dict[Buffer, list[Node]]:
    found = collections.defaultdict(list)
    for buffer, index in pairs:
        found[buffer].append(index)
    return dict(found)


class FusionGroup:
    """The stores of one loop over buffers, before it is part of a kernel."""

    name = "loop"

    def __init__(self, size: int, stores: Iterable[Store]) -> None:
        self.size = size
        self.stores = tuple(stores)
        self.nodes = nodes_of(self.stores)
        self.loads = loads(self.nodes)
        self.plans = [x.plan for x in reductions(self.nodes) for _ in range(scalars(x))]  # One for each running total.
        self.reads = by_buffer((x.buffer, x.args[0]) for x in self.loads)
        self.writes = by_buffer((x.buffer, x.address) for x in self.stores)
        self.buffers = self.reads.keys() | self.writes.keys()
        self.reach = max([size, *map(reach, self.loads)])


class Loop(NamedTuple):
    """Stores for each value of the variable i. All its loads come before them, but for those of `term_stores`."""

    size: int
    stores: tuple[Store, ...]
    plan: ReductionPlan | None = None  # That of all its reductions.
    row: int = 0  # If not 0, some loads are contiguous across rows of this length, and so a group takes a tile.
    unroll: int = 1  # The elements of one thread.
    apart: int = THREADS  # From one of those to the next, unless it has tiles. It is a multiple of `THREADS`.
    width: int = 1  # How many elements or terms `vectorize` has made into one.

    @property
    def groups(self) -> int:
        if self.row:
            count = -(-self.row // TILE) * -(-self.size // (self.row * TILE))
        else:
            count = -(-self.size * (self.plan.lanes if self.plan else 1) // THREADS)
        together = self.apart // THREADS
        return -(-count // (self.unroll * together)) * together

    @property
    def nodes(self) -> list[Node]:
        return nodes_of(self.stores)

    @property
    def term_stores(self) -> list[Store]:
        """The stores for each term of its reductions. It loads nothing that they write."""
        return [x for x in self.stores if depends_on(x.address, "j") and not reductions(walk([x.address]))]

    @property
    def label(self) -> str:
        return "fused reduction" if self.plan else "fused"

    def heading(self, names: Mapping[Node, str]) -> str:
        tiles = f" in tiles across rows of {self.row}" if self.row else ""
        several = f", {self.unroll} to a thread, {self.apart} apart" if self.unroll > 1 else ""
        return f"for i < {self.size}{f', {self.width} wide' * (self.width > 1)}{tiles}{several}:"


class MatmulSizes(NamedTuple):
    """A batch of b products of an m-by-k and a k-by-n matrix."""

    b: int
    m: int
    n: int
    k: int

    @property
    def variables(self) -> list[Node]:
        return [*map(indices.variable, "bmnk", self)]

    @property
    def multiplications(self) -> int:
        return math.prod(self)


class Packed(NamedTuple):
    """How a matmul of float16 operands multiplies in float16, of which a GPU does two at a time."""

    scale: int  # A power of two. Both operands are multiplied by it, so that small products keep their digits.
    is_guarded: bool = True  # Whether a tile that overflows is done again in float32. Only timing does without.


class Fetch(NamedTuple):
    """How the threads of a matmul share the loads of one operand."""

    is_along_terms: bool = False  # Whether neighbouring threads differ in k, or else in m or n.
    width: int = 1  # The neighbouring elements that one takes.


class Matmul(NamedTuple):
    """Stores for each b, m and n where the condition holds. In them `ACCUMULATOR` is the sum over k of left * right."""

    sizes: MatmulSizes
    left: Node  # It does not depend on n, nor the right one on m.
    right: Node
    stores: tuple[Store, ...]
    condition: Node
    taps: int = 1  # If it is a convolution, k counts through so many for each channel.
    pixels: int = 1  # And n through so many for each image. In the gradient for filters, those are taps.
    tile: Tile = Tile(TILE, TILE)
    width: int = 1  # The stores serve so many neighbouring columns, and their n counts such runs.
    fetches: tuple[Fetch, Fetch] = (Fetch(), Fetch())
    packed: Packed | None = None

    @property
    def operands(self) -> tuple[Node, Node]:
        return self.left, self.right

    @property
    def blocks(self) -> tuple[int, int]:
        return -(-self.sizes.m // self.tile.rows), -(-self.sizes.n // self.tile.columns)

    @property
    def at_once(self) -> int:
        """The terms that one turn of its innermost loop adds. It is 1 for a tile that is short of registers."""
        return min(self.tile.depth, self.tile.unrolled * THREADS // (self.tile.rows * self.tile.columns))

    @property
    def goes_across(self) -> bool:
        """Whether groups start row by row of tiles. They then fetch the right operand again, and not the left."""
        return self.sizes.m > self.sizes.n

    @property
    def groups(self) -> int:
        return self.sizes.b * math.prod(self.blocks)

    @property
    def nodes(self) -> list[Node]:
        return walk([*self.operands, self.condition, *(node for x in self.stores for node in (x.address, x.value))])

    @property
    def label(self) -> str:
        return "fused matmul"

    def heading(self, names: Mapping[Node, str]) -> str:
        total = f"acc0 = sum({names[self.left]} * {names[self.right]})"
        how = f"in tiles of {self.tile}, {_listed(self.fetches)}{f', {self.packed}' * bool(self.packed)}"
        return f"for b, m, n, k < {_listed(self.sizes)} {how}, if {names[self.condition]}, {total}:"


class Program(NamedTuple):
    """A shader's independent loops, each with groups of its own. Offsets are left to the views, so it can be shared."""

    loops: tuple[Loop | Matmul, ...]
    inputs: tuple[torch.dtype, ...]  # The views that are only read.
    outputs: tuple[torch.dtype, ...]
    vectors: tuple[tuple[int, int], ...] = ()  # Views that are accessed several words at a time, and how many.
    cut: int = 0  # If not 0, only so many groups run, which is enough to time it.

    @property
    def grid(self) -> tuple[int, int]:
        groups = self.cut or sum(loop.groups for loop in self.loops)
        rows = -(-groups // MAX_GROUPS)
        return -(-groups // rows), rows

    @property
    def strides(self) -> list[int]:
        """The bytes of one element of each view. Narrow ones are loaded as words."""
        sizes = [4] * len(self.inputs) + [x.itemsize for x in self.outputs]
        return [size * dict(self.vectors).get(view, 1) for view, size in enumerate(sizes)]

    def __str__(self) -> str:
        lines = [f"kernel({_listed(self.inputs)}) -> ({_listed(self.outputs)}):"]
        for loop in self.loops:
            lines += format_loop(loop, "v{}".format)
        lines += [f"  v{view} in vectors of {count}" for view, count in self.vectors]
        return "\n".join(lines + [f"  cut to {self.cut} groups"] * bool(self.cut))


class FusedKernel(NamedTuple):
    """A program with the places of its views. Its arguments are the buffers that it only reads, and also writes."""

    program: Program
    spans: tuple[tuple[int, int], ...]  # Each view's offset and size in its buffer, in bytes.

    @property
    def name(self) -> str:
        return max(loop.label for loop in self.program.loops)

    @property
    def multiplications(self) -> int:
        return sum(loop.sizes.multiplications for loop in self.program.loops if isinstance(loop, Matmul))


def format_loop(loop: Loop | Matmul, name: Callable[[Source], str]) -> list[str]:
    """A loop as lines of text, in which `name` stands for what is loaded and stored."""
    names: dict[Node, str] = {}
    lines: list[str] = []
    for node in loop.nodes:
        args = [names[x] for x in node.args]
        names[node] = text = f"{name(node.view)}[{args[0]}]" if node.op is Op.LOAD else _text(node, args)
        if node.args:
            names[node] = f"x{len(lines)}"
            lines.append(f"    {names[node]} = {text}")
    stores = [f"    {name(target)}[{names[index]}] = {names[value]}" for target, index, value in loop.stores]
    return [f"  {loop.heading(names)}", *lines, *stores]


def _listed(values: Iterable[object]) -> str:
    return ", ".join(str(x).removeprefix("torch.") for x in values)


def _text(node: Node, args: Sequence[str]) -> str:
    if node.op is Op.AFFINE:
        start, *factors = node.params
        parts = [f"{x}{f' * {n}' * (n != 1)}" for x, n in zip(args, factors, strict=True)]
        return " + ".join(parts + [str(start)] * (start > 0 or not parts))
    if node.op is Op.DIV_MOD:
        return f"{args[0]} // {node.params[0]}{f' % {node.params[1]}' * indices.wraps(node)}"
    if node.op is Op.ACCUMULATOR:
        return f"acc{node.params[0]}"
    if node.op is Op.VARIABLE:
        return str(node.source)
    if node.op is Op.LITERAL:
        return repr(expressions.value_of(node))
    return f"{node.op.value}({_listed([*args, *([node.plan] if node.op in REDUCTIONS else node.params)])})"
