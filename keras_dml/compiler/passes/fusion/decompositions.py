"""Parts a primitive whose elements share some work, such as a row's sum, into steps that have fused lowerings."""

from collections.abc import Hashable

from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.compiler.passes.fusion import lowerings
from keras_dml.compiler.passes.simplify import eliminate_dead_code
from keras_dml.operands import Buffer, Operand
from keras_dml.primitives import pointwise, pools
from keras_dml.primitives.base import Primitive


def decompose(graph: Graph) -> Graph:
    """Replace each primitive that has a decomposition, unless one of its steps could not be fused."""
    kept: list[Instruction] = []
    maxima = _Maxima()
    for each in graph.instructions:
        each = each.renamed(maxima.narrowed)
        steps = _steps(each)
        kept += maxima.shared(each, steps) if steps and all(map(lowerings.as_expressions, steps)) else [each]
        maxima.note_writes(each)
    return eliminate_dead_code(graph._replace(instructions=kept))


def _steps(each: Instruction) -> list[Instruction]:
    steps = []

    def emit(primitive: Primitive, *args: object, out: Operand | None = None) -> Operand:
        first = args[0]
        assert isinstance(first, Operand)
        steps.append(Instruction(primitive, args, (out := out or first.new(first.shape),)))
        return out

    if each.primitive and each.primitive.decomposition:
        each.primitive.decomposition(emit, *each.args, *each.writes)
    return steps


class _Maxima:
    """Lets max pooling and its gradient share one search for the maxima, however large."""

    def __init__(self) -> None:
        self.narrowed: dict[Buffer, Buffer] = {}  # For the int64 indices of a pooling, their int32 form.
        self._found: dict[Buffer, dict[Hashable, Buffer]] = {}  # The searches of a buffer, until it changes.
        self._sources: dict[Buffer, Buffer] = {}  # For a buffer of keys, the one whose elements are in the same order.

    def shared(self, whole: Instruction, steps: list[Instruction]) -> list[Instruction]:
        """An instruction's steps, without a search that has been made."""
        search, *rest = steps
        if search.op is not pools.pool_argmax:
            return steps
        x, window = search.args
        x = x._replace(buffer=self._sources.get(x.buffer, x.buffer))
        own = search.writes[0].buffer
        first = self._found.setdefault(x.buffer, {}).setdefault(repr((x.layout, window)), own)
        if whole.op is pools.max_pool:
            self.narrowed[whole.writes[1].buffer] = first
        if first is own:
            return [Instruction(search.op, (x, window), search.writes), *rest]
        return [each.renamed({own: first}) for each in rest]

    def note_writes(self, each: Instruction) -> None:
        for x in each.writes:
            self._found.pop(x.buffer, None)
            self._sources = {keys: source for keys, source in self._sources.items() if x.buffer not in (keys, source)}
        if each.op is pointwise.leaky_relu:  # The eager kernel pools one of its input, which our search can do without.
            x, slope = each.args
            (out,) = each.writes
            if slope > 0 and x.layout == out.layout and out.is_whole() and x.buffer is not out.buffer:
                self._sources[out.buffer] = x.buffer
