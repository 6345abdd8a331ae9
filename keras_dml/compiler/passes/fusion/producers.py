"""Lets a reduction do the loop that makes its terms, and store them as it goes. That saves reading them again."""

from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.compiler.passes.fusion import access, grouping
from keras_dml.engines.base import Target
from keras_dml.kernels.ir import expressions, indices
from keras_dml.kernels.ir.nodes import Node, Op
from keras_dml.kernels.ir.program import FusionGroup, Store
from keras_dml.operands import Buffer

_MAX_NODES = 120
_IDLE = 4  # A reduction that leaves the adapter emptier than one in so many would slow the loop down.


def absorb_producers(graph: Graph) -> Graph:
    """Move each large reduction up into the loop whose results it takes."""
    target = graph.target()
    kept: list[Instruction] = []
    written: dict[Buffer, int] = {}  # By which of those, last.
    touched: dict[Buffer, int] = {}
    for each in graph.instructions:
        at = max((written.get(x.buffer, -1) for x in each.reads), default=-1)
        can_move = at >= 0 and all(touched.get(x.buffer, -1) < at for x in each.writes)
        if can_move and (joined := _joined(kept[at].op, each.op, target)):
            kept[at] = Instruction.of(joined)
        else:
            at = len(kept)
            kept.append(each)
        written |= {x.buffer: at for x in each.writes}
        touched |= {x: max(at, touched.get(x, -1)) for x in each.buffers}
    return graph._replace(instructions=kept)


def _joined(producer: object, reduction: object, target: Target) -> FusionGroup | None:
    """One loop for both, if the reduction's terms take each of the producer's elements once, and in its order."""
    if not (isinstance(producer, FusionGroup) and isinstance(reduction, FusionGroup) and reduction.plans):
        return None
    if not _suits(producer, target) or producer.size != reduction.size * reduction.plans[0].extent:
        return None
    if _IDLE * reduction.size * reduction.plans[0].lanes < target.threads:
        return None
    index, *others = {x for buffer in producer.writes for x in reduction.reads.get(buffer, ())}
    if others or index.max_value != producer.size - 1 or not _is_injective(index, reduction):
        return None
    i = indices.variable("i", producer.size)
    stores = [Store(x.target, index, expressions.substitute(x.value, {i: index})) for x in producer.stores]
    values = {x.buffer: x.value for x in stores}

    def inlined(node: Node, _: tuple[Node, ...]) -> Node | None:
        return values.get(node.buffer) if node.op is Op.LOAD else None

    stores += [Store(x.target, *expressions.rewrite(x[1:], inlined)) for x in reduction.stores]
    group = FusionGroup(reduction.size, stores)
    is_small = len(group.buffers) <= grouping.MAX_VIEWS and len(group.nodes) <= grouping.MAX_NODES
    reloads_narrow = any(x.dtype.itemsize < 4 for x in group.reads.keys() & group.writes.keys())
    return group if is_small and not reloads_narrow else None


def _suits(producer: FusionGroup, target: Target) -> bool:
    """Whether a loop is large and plain: it changes nothing in place, and transposes nothing."""
    if producer.plans or producer.size < target.cached_elements or len(producer.nodes) > _MAX_NODES:
        return False
    i = indices.variable("i", producer.size)
    are_plain = all(x.address is i and x.buffer not in producer.reads for x in producer.stores)
    return are_plain and not any(map(access.is_strided, access.large_loads(producer.loads, target)))


def _is_injective(index: Node, reduction: FusionGroup) -> bool:
    """Whether no two terms of a reduction's results have the same index."""
    variables = indices.variable("i", reduction.size), indices.variable("j", reduction.plans[0].extent)
    return {x for x in variables if x.max_value} <= indices.recovered(index)
