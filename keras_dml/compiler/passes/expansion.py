"""Lowers the primitives that DirectML lacks, by putting their recorded expansions in their place."""

from collections.abc import Callable, Iterable, Iterator

from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.compiler.passes.fusion import lowerings


def expand(graph: Graph) -> Graph:
    """Expand them all, which leaves only what DirectML and shaders run."""
    return graph._replace(instructions=list(_expanded(graph.instructions, lambda each: False)))


def expand_unfusable(graph: Graph) -> Graph:
    """Expand those that cannot become a shader as they are."""

    def stays(each: Instruction) -> bool:
        return bool(lowerings.as_expressions(each) or lowerings.as_matmul(each))

    return graph._replace(instructions=list(_expanded(graph.instructions, stays)))


def _expanded(instructions: Iterable[Instruction], stays: Callable[[Instruction], bool]) -> Iterator[Instruction]:
    for each in instructions:
        if each.expansion and not stays(each):
            yield from _expanded(each.expansion, stays)
        else:
            yield each
