"""Sends each bucket of gradients as soon as it can be filled, so that it travels while the backward pass goes on."""

from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.compiler.passes.simplify import scope
from keras_dml.operands import Role


def send_early(graph: Graph) -> Graph:
    """Move each send up, with the run of instructions before it that serve nothing else."""
    if not any(each.is_on_host for each in graph.instructions):
        return graph
    last = graph.last_uses()
    ordered: list[Instruction] = []
    for at, each in enumerate(graph.instructions):
        block = [each]
        if not (each.is_on_host and each.reads):
            ordered.append(each)
            continue
        bucket = each.reads[0].buffer
        while ordered and not ordered[-1].is_on_host:
            written = [x.buffer for x in ordered[-1].writes]
            wanted = {x.buffer for member in block for x in member.reads}
            if not all(x is bucket or (x.role is Role.TEMPORARY and x in wanted and last[x] <= at) for x in written):
                break
            block.insert(0, ordered.pop())
        used = {scope(x) for member in block for x in member.buffers}
        changed = {x.buffer for member in block for x in member.writes}
        place = len(ordered)
        while place and not _conflicts(ordered[place - 1], used, changed):
            place -= 1
        ordered[place:place] = block
    return graph._replace(instructions=ordered)


def _conflicts(earlier: Instruction, used: set, changed: set) -> bool:
    return any(scope(x.buffer) in used for x in earlier.writes) or any(x.buffer in changed for x in earlier.reads)
