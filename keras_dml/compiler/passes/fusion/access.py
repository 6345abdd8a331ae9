"""How expressions touch memory."""

from collections.abc import Iterable, Sequence

from keras_dml.compiler.graph import Buffer, Operand
from keras_dml.kernels.ir import expressions, indices
from keras_dml.kernels.ir.nodes import Node
from keras_dml.kernels.ir.program import SECTOR

LARGE = 1 << 16  # In elements. Fewer stay in the GPU's cache.


def load(buffer: Buffer, place: Node) -> Node:
    return expressions.load(buffer, place, buffer.dtype.is_floating_point)


def place(x: Operand, at: Sequence[Node]) -> Node:
    return indices.total(zip(at, x.strides, strict=True))


def sources(nodes: Iterable[Node]) -> list[Buffer]:
    return list({x.detail: None for x in nodes if x.op == "load"})


def reach(load: Node) -> int:
    return load.args[0].high - indices.low(load.args[0]) + 1


def overlap(a: Node, b: Node) -> bool:
    """Whether two indices may meet. Two columns of a matrix do not, though their ranges do."""
    if not _ranges_meet(a, b):
        return False
    rows = ((unit, indices.parted(a, unit)[1], indices.parted(b, unit)[1]) for unit in indices.terms(a).values())
    return a is b or all(max(x.high, y.high) >= unit or _ranges_meet(x, y) for unit, x, y in rows)


def _ranges_meet(a: Node, b: Node) -> bool:
    return indices.low(a) <= b.high and indices.low(b) <= a.high


def is_across(node: Node) -> bool:
    """Whether it is a large load for which neighbouring threads fetch different sectors, as in a transpose."""
    return node.op == "load" and reach(node) >= LARGE and indices.step(node.args[0], "i") > SECTOR


def _contiguous_axis(load: Node) -> tuple[int, int] | None:
    """The digit of i along which a load is contiguous: its unit and its size."""
    for atom, factor in indices.terms(load.args[0]).items():
        while atom.op == "within":
            atom = atom.args[0]
        if factor == 1 and atom.op == "digit" and atom.args[0].op == "variable" and atom.args[0].detail[0] == "i":
            return atom.detail
    return None


def row_to_tile(nodes: Iterable[Node]) -> int:
    """How many elements apart the threads are whose loads are neighbours, or 0 if tiles would not help."""
    axes = filter(None, map(_contiguous_axis, filter(is_across, nodes)))
    return next((unit for unit, _ in axes if unit >= SECTOR), 0)


def better_axis(nodes: Sequence[Node], size: int) -> tuple[int, int] | None:
    """The digit of i that should be its last, if every large load is contiguous along that one."""
    loads = [x for x in nodes if x.op == "load" and reach(x) >= LARGE]
    axes = {_contiguous_axis(x) for x in loads if is_across(x) or indices.step(x.args[0], "i")}
    axis = axes.pop() if len(axes) == 1 and any(map(is_across, loads)) else None
    return axis if axis and axis[0] > 1 and not size % (axis[0] * axis[1]) else None
