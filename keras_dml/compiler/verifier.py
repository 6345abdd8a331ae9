"""Checks what every graph must satisfy, so that a faulty pass gives an error and not a wrong number."""

from keras_dml import layout
from keras_dml.compiler.graph import Buffer, Graph, Operand, Role
from keras_dml.kernels.ir.program import Fused
from keras_dml.runtime import native


class InvalidGraph(Exception):
    """The message names the place, and the rule that it breaks."""


def verify(graph: Graph) -> Graph:
    defined = {operand.buffer for operand in graph.inputs}
    for at, each in enumerate(graph.instructions):
        rules = [
            (isinstance(each.op, Fused) or each.op in native.PRIMITIVES, "is no primitive"),
            (all(map(_fits, (*each.reads, *each.writes))), "reaches past the end of a buffer"),
            (all(_has_data(x.buffer, defined) for x in each.reads), "reads a buffer that holds nothing yet"),
            (all(x.buffer.role is not Role.CONSTANT for x in each.writes), "writes to a constant"),
            (all(x is None or x.buffer.role is Role.TEMPORARY for x in each.results), "returns a buffer that exists"),
        ]
        if broken := next((rule for holds, rule in rules if not holds), None):
            raise InvalidGraph(f"instruction {at}, {each.name}, {broken}")
        defined.update(operand.buffer for operand in each.writes)
    if not all(x.buffer.role is Role.TEMPORARY and x.buffer in defined and _fits(x) for x in graph.outputs):
        raise InvalidGraph("an output is not a temporary that the graph has written")
    return graph


def _fits(x: Operand) -> bool:
    return layout.span(x.shape, x.strides) <= x.buffer.size


def _has_data(buffer: Buffer, defined: set[Buffer]) -> bool:
    return buffer.tensor is not None or buffer in defined
