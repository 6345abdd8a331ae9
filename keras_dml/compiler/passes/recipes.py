"""Finds how each of a graph's temporaries could be made again, at what cost, and until when that gives the same bits.

An instruction that writes state is never repeated, and nor is one whose operands have changed. So a seed advances once,
and so do moving statistics.
"""

import bisect
import collections
import dataclasses
import math
from collections.abc import Callable, Hashable

from keras_dml import engines
from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.compiler.passes.simplify import scope
from keras_dml.d3d12 import Refused
from keras_dml.kernels.ir.program import FusedKernel
from keras_dml.operands import Buffer, Role

# Work is counted in the bytes that a small GPU would move in the same time.
_DISPATCH = 256 << 10
_MULTIPLICATION = 0.1


@dataclasses.dataclass(eq=False)
class Recipe:
    """The instructions that make some temporaries. There are several if one is written in parts, or in place."""

    places: list[int]
    results: list[Buffer]
    sources: list[Buffer] = dataclasses.field(default_factory=list)  # The other temporaries that they read.
    work: float = 0
    expires: float = math.inf  # The last instruction before which they can be repeated.

    @property
    def end(self) -> int:
        return self.places[-1]


class Recipes:
    """The recipes of one graph, and the uses of its temporaries."""

    def __init__(self, graph: Graph, copies_inputs: bool) -> None:
        """Unless its executor `copies_inputs`, those may share memory with the state."""
        self.graph = graph
        self.outputs = {x.buffer for x in graph.outputs}
        self.uses: dict[Buffer, list[int]] = collections.defaultdict(list)  # An output's last is past the end.
        self.of: dict[Buffer, Recipe] = {}
        self._memory = _memories(graph)
        self._copies_inputs = copies_inputs
        self._writes: dict[Hashable, list[int]] = collections.defaultdict(list)
        for at, each in enumerate(graph.instructions):
            self._add(at, each)
        for x in self.outputs:
            self.uses[x].append(len(graph.instructions))
        works = [*map(_work, graph.instructions)]
        self.work = sum(works)
        for recipe in dict.fromkeys(self.of.values()):
            recipe.work = sum(works[at] for at in recipe.places)
            self._complete(recipe)

    def _add(self, at: int, each: Instruction) -> None:
        written = each.buffers if each.is_on_host else [*dict.fromkeys(x.buffer for x in each.writes)]
        for x in written:
            for memory in {self._memory(x), scope(x)}:
                self._writes[memory].append(at)
        for x in (x for x in each.buffers if x.role is Role.TEMPORARY):
            self.uses[x].append(at)
            if x not in self.of:
                self.of[x] = Recipe([], [x]) if x in written else Recipe([at], [x], expires=-1)
        if recipes := [*dict.fromkeys(self.of[x] for x in written if x.role is Role.TEMPORARY)]:
            whole = max(recipes, key=lambda x: len(x.results))
            for other in (x for x in recipes if x is not whole):
                whole.places = sorted(whole.places + other.places)
                whole.results += other.results
                whole.expires = min(whole.expires, other.expires)
                self.of.update(dict.fromkeys(other.results, whole))
            whole.places.append(at)
            if any(x.role is not Role.TEMPORARY for x in written):
                whole.expires = -1

    def _complete(self, recipe: Recipe) -> None:
        """Find its sources, and when it expires."""
        sources: dict[Buffer, None] = {}
        for at in recipe.places:
            for x in (x for x in self.graph.instructions[at].buffers if self.of.get(x) is not recipe):
                is_unknown = x.role is Role.INPUT and not self._copies_inputs
                writes = self._writes[scope(x) if is_unknown else self._memory(x)]
                if writes and writes[-1] > at:
                    recipe.expires = min(recipe.expires, writes[bisect.bisect(writes, at)])
                if x.role is Role.TEMPORARY:
                    sources[x] = None
                    if self.of[x].end >= at:  # Made again, it would be as it is in the end.
                        recipe.expires = -1
        recipe.sources = list(sources)


def _memories(graph: Graph) -> Callable[[Buffer], Hashable]:
    """What stands for a buffer's memory. Several tensors of the state may be views of one allocation."""
    state = {x: x.tensor for each in graph.instructions for x in each.buffers if x.role is Role.STATE}
    try:
        regions = {x: engines.current().region(tensor)[:2] for x, tensor in state.items() if tensor is not None}
    except Refused:
        return scope
    return lambda x: regions.get(x, x)


def _work(each: Instruction) -> float:
    multiplications = 0
    if isinstance(each.op, FusedKernel):
        multiplications = each.op.multiplications
    elif (op := each.primitive) and op.has_meta_command and op.directml:  # Each matmul has.
        multiplications = op.directml(*each.args, *each.writes).multiplications
    return _DISPATCH + sum(x.bytes for x in each.buffers) + _MULTIPLICATION * multiplications
