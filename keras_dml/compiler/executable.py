"""What a graph becomes: something to call."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from keras_dml.compiler.graph import Graph


class Executable(Protocol):
    """A graph that is ready to run."""

    name: str  # For `report()`.
    costs: tuple[int, int]  # The same: its dispatches, and the bytes of its temporaries at their peak.
    extra: float  # The same: the work that it repeats for lack of memory, as a share of the step's.

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Takes plain tensors laid out like the graph's inputs, from any thread, and gives new ones for its outputs."""


Executor = Callable[[Graph], Executable]
