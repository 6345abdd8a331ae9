"""Checks what every graph must satisfy, so that a faulty pass gives an error and not a wrong number."""

from keras_dml import layout
from keras_dml.compiler.evaluation import allocates
from keras_dml.compiler.graph import Graph
from keras_dml.operands import Buffer, Operand, Role


class InvalidGraph(Exception):
    """A graph breaks a rule. The message names the place, and the rule."""


def verify(graph: Graph) -> Graph:
    defined = {operand.buffer for operand in graph.inputs}
    for at, each in enumerate(graph.instructions):
        used = *each.reads, *each.writes
        is_bound = bool(each.primitive and each.primitive.kernel)
        rules = [
            (all(map(_fits, used)), "reaches past the end of a buffer"),
            (not is_bound or not any(x.offset for x in used), "has an offset that DirectML cannot bind"),
            (all(_has_data(x.buffer, defined) for x in each.reads), "reads a buffer that holds nothing yet"),
            (not any(x.buffer.is_constant for x in each.writes), "writes to a constant"),
            (not allocates(each) or each.writes[0].buffer.role is Role.TEMPORARY, "returns a buffer that exists"),
        ]
        if broken := next((rule for holds, rule in rules if not holds), None):
            raise InvalidGraph(f"instruction {at}, {each.name}, {broken}")
        defined.update(operand.buffer for operand in each.writes)
    if not all(x.buffer.role is Role.TEMPORARY and x.buffer in defined and _fits(x) for x in graph.outputs):
        raise InvalidGraph("an output is not a temporary that the graph has written")
    return graph


def _fits(x: Operand) -> bool:
    return x.offset + layout.span(x.shape, x.strides) <= x.buffer.size


def _has_data(buffer: Buffer, defined: set[Buffer]) -> bool:
    return buffer.tensor is not None or buffer in defined
