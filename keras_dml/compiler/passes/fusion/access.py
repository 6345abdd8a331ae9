"""How expressions touch memory."""

from collections.abc import Iterable, Sequence

from keras_dml.engines.base import Target
from keras_dml.kernels.ir import indices
from keras_dml.kernels.ir.nodes import Node, Op, loads
from keras_dml.kernels.ir.program import SECTOR, reach
from keras_dml.operands import Buffer


def sources(nodes: Iterable[Node]) -> list[Buffer]:
    """The buffers that are loaded, once each."""
    return list({x.buffer: None for x in loads(nodes)})


def overlap(a: Node, b: Node) -> bool:
    """Whether two indices may meet. Two columns of a matrix do not, though their ranges do."""
    if not _ranges_meet(a, b):
        return False
    rows = ((unit, indices.parted(a, unit)[1], indices.parted(b, unit)[1]) for unit in indices.terms(a).values())
    return a is b or all(max(x.max_value, y.max_value) >= unit or _ranges_meet(x, y) for unit, x, y in rows)


def _ranges_meet(a: Node, b: Node) -> bool:
    return indices.min_value(a) <= b.max_value and indices.min_value(b) <= a.max_value


def large_loads(nodes: Iterable[Node], target: Target) -> list[Node]:
    """The loads that range over more than stays in the cache."""
    return [x for x in loads(nodes) if reach(x) >= target.cached_elements]


def is_strided(load: Node) -> bool:
    """Whether neighbouring threads fetch different sectors, as in a transpose."""
    return indices.step(load.args[0], "i") > SECTOR


def _contiguous_axis(load: Node) -> tuple[int, ...] | None:
    """The axis of i along which a load is contiguous: its divisor and its size."""
    for atom, factor in indices.terms(load.args[0]).items():
        while atom.op is Op.WITHIN:
            atom = atom.args[0]
        if factor == 1 and atom.op is Op.DIV_MOD and atom.args[0].op is Op.VARIABLE and atom.args[0].source == "i":
            return atom.params
    return None


def row_to_tile(large: Sequence[Node]) -> int:
    """How many elements apart the threads are whose large loads are neighbours, or 0 if tiles would not help."""
    axes = filter(None, map(_contiguous_axis, filter(is_strided, large)))
    return next((unit for unit, _ in axes if unit >= SECTOR), 0)


def better_axis(large: Sequence[Node], size: int) -> tuple[int, ...] | None:
    """The axis of i that should be its last, if every large load is contiguous along that one."""
    axes = {_contiguous_axis(x) for x in large if indices.step(x.args[0], "i")}
    axis = axes.pop() if len(axes) == 1 and any(map(is_strided, large)) else None
    return axis if axis and axis[0] > 1 and not size % (axis[0] * axis[1]) else None
