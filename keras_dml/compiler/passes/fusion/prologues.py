"""Lets a matrix-vector kernel compute its own vector, such as a normalized one, or a softmax's weights.

Every group then repeats that work. It is less than a dispatch costs, and a language model has half as many of those.
"""

import collections

from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.compiler.passes.fusion import grouping, matvec
from keras_dml.kernels.ir import expressions, indices
from keras_dml.kernels.ir.nodes import REDUCTIONS, Node, Op, depends_on
from keras_dml.kernels.ir.program import MAX_TOTALS, FusionGroup, Store
from keras_dml.operands import Buffer, Role
from keras_dml.primitives.lowering import FEW_TERMS

_MAX_NODES = 48
_MAX_TERMS = 1 << 17
_MAX_DISTANCE = 16  # In instructions.


def inline_prologues(graph: Graph) -> Graph:
    """Drop each small loop whose results only such kernels use, and have them compute those."""
    instructions = dict(enumerate(graph.instructions))
    readers: dict[Buffer, set[int]] = collections.defaultdict(set)
    for at, each in instructions.items():
        for x in each.reads:
            readers[x.buffer].add(at)
    writes = collections.Counter(x.buffer for each in graph.instructions for x in each.writes)
    writes.update(x.buffer for x in graph.outputs)
    for at in reversed(range(len(instructions))):
        if not isinstance(loop := instructions[at].op, FusionGroup) or not _is_small(loop):
            continue
        users = {user for x in loop.writes for user in readers[x]}
        if (
            not users
            or not at < min(users) <= max(users) <= at + _MAX_DISTANCE
            or any(writes[x] > 1 for x in loop.writes)
        ):
            continue
        changed = {x.buffer for each in graph.instructions[at : max(users) + 1] for x in each.writes}
        new = {user: _with_prologue(instructions[user], loop) for user in users}
        if all(new.values()) and changed.isdisjoint(loop.reads):
            del instructions[at]
            instructions |= {user: Instruction.of(each) for user, each in new.items() if each}
            readers |= {source: readers[source] - {at} | users for source in loop.reads}
    return graph._replace(instructions=list(instructions.values()))


def _is_small(loop: FusionGroup) -> bool:
    i = indices.variable("i", loop.size)
    are_plain = all(x.address is i and x.buffer.role is Role.TEMPORARY for x in loop.stores)
    terms = loop.size * (loop.plans[0].extent if loop.plans else 1)
    return are_plain and terms <= _MAX_TERMS and len(loop.nodes) <= _MAX_NODES


def _varies(node: Node) -> bool:
    return depends_on(node, "j")


def _with_prologue(user: Instruction, prologue: FusionGroup) -> FusionGroup | None:
    """A loop that computes what it has loaded from another, unless it is no matrix-vector kernel, or cannot."""
    if not isinstance(loop := user.op, FusionGroup) or not loop.plans:
        return None
    plan = loop.plans[0]
    if loop.size * plan.extent > FEW_TERMS or not matvec.streams_weights(loop.size, [*filter(_varies, loop.loads)]):
        return None
    used = [x for x in loop.loads if x.buffer in prologue.writes]
    if prologue.plans and (prologue.plans[0].extent != plan.extent or any(map(_varies, used))):
        return None  # The lanes that share a result of its own must share one of the prologue's too.

    def replanned(node: Node, args: tuple[Node, ...]) -> Node | None:
        return expressions.reduce(REDUCTIONS[node.op], args[0], plan) if node.op in REDUCTIONS else None

    values = dict(zip(prologue.writes, expressions.rewrite([x.value for x in prologue.stores], replanned), strict=True))
    i = indices.variable("i", prologue.size)

    def inlined(node: Node, args: tuple[Node, ...]) -> Node | None:
        is_used = node.op is Op.LOAD and node.buffer in values
        return expressions.substitute(values[node.buffer], {i: args[0]}) if is_used else None

    new = FusionGroup(loop.size, [Store(x.target, *expressions.rewrite(x[1:], inlined)) for x in loop.stores])
    fits = len(new.buffers) <= grouping.MAX_VIEWS and len(new.plans) <= 3 * MAX_TOTALS // 2
    return new if fits else None
