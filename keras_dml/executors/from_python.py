"""The lowest tier as users get it: the interpreter, with the CPU as a last resort, in the memory that there is."""

from collections.abc import Sequence

from torch import Tensor

from keras_dml.compiler.graph import Graph
from keras_dml.compiler.passes import expand
from keras_dml.compiler.verifier import InvalidGraph
from keras_dml.executors import fitting
from keras_dml.executors.command_list import arena
from keras_dml.executors.interpreter import Interpreter
from keras_dml.executors.tiers import PYTHON
from keras_dml.executors.validation import substitutes
from keras_dml.runtime import errors, pool

_UNPLANNED = 0.8  # The share of the room that an allocator can use, if it is asked for one tensor at a time.


class FromPython:
    """Runs a graph from Python, in the memory that the lists and the allocator's pool can spare."""

    name = PYTHON.name
    costs = 0, 0
    extra = 0.0

    def __init__(self, graph: Graph) -> None:
        try:
            self.graph = PYTHON.lower(graph)
        except InvalidGraph:  # A pass is at fault, and the step can do without them.
            self.graph = expand(graph)
        self._peak = fitting.peak(self.graph)
        self._interpreter: Interpreter | None = None

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self.graph.instructions:
            return []
        arena.make_room(device := self.graph.device(), self._peak)
        interpreter = self._interpreter = self._fitted()
        self.costs = interpreter.costs
        with pool.lean(arena.is_tight(device, 2 * self._peak)):
            return interpreter(inputs)

    def _fitted(self) -> Interpreter:
        """The last interpreter if it still fits, or one that recomputes enough."""
        if self._peak <= arena.PRIVATE:
            return self._interpreter or Interpreter(self.graph, substitutes.or_by_cpu)
        last = self._interpreter
        needed = last.costs[1] if last else self._peak
        room = fitting.room_for(self.graph, needed)
        if last and needed <= _UNPLANNED * room.bytes:
            return last
        for attempt in fitting.attempts(self.graph, self._peak, room, _UNPLANNED, is_fused=False, copies_inputs=False):
            if fitting.peak(attempt.graph) <= attempt.allowed:
                self.extra = attempt.extra
                return Interpreter(attempt.graph, substitutes.or_by_cpu)
        raise errors.does_not_fit(self.graph.device())
