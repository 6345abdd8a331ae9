"""Replaces a graph's elementwise operators, copies and sums by kernels of our own, which touch less memory."""

from keras_dml import engines
from keras_dml.compiler.graph import Buffer, Graph, Role
from keras_dml.compiler.passes.fusion import bundling, decompositions, inlining, kernels, rivals
from keras_dml.d3d12 import Refused
from keras_dml.kernels.ir import indices


def fuse(graph: Graph, judge: rivals.Judge) -> Graph:
    graph = one_buffer_for_each_allocation(graph)
    try:
        items, outputs = inlining.inline(decompositions.decompose(graph))
        items = list(rivals.compete(kernels.needed(items, outputs), outputs, judge))
        instructions = [kernels.instruction(x) if isinstance(x, list) else x for x in bundling.bundles(items)]
        return graph._replace(instructions=instructions, outputs=outputs)
    finally:
        indices.forget()


def one_buffer_for_each_allocation(graph: Graph) -> Graph:
    """Tensors from before the step may be views of one another."""
    state = {x: None for each in graph.instructions for x in each.buffers if x.role is Role.STATE}
    largest: dict[tuple[int, int], Buffer] = {}
    names = {}
    for buffer in sorted(state, key=lambda x: -x.size):
        names[buffer] = largest.setdefault(engines.current().region(buffer.tensor)[:2], buffer)  # type: ignore[arg-type]
        if names[buffer].dtype is not buffer.dtype:
            raise Refused("it sees one tensor as two dtypes")
    names = {old: new for old, new in names.items() if old is not new}
    return graph._replace(instructions=[each.renamed(names) for each in graph.instructions])
