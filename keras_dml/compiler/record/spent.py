"""The results of a step that has run its own backward pass: they require a gradient, and cannot be given one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keras_dml.compiler.executors import Executable, Executor
from keras_dml.compiler.record.recording import Attempt, Recording, fill


class Spent(NamedTuple):
    """A recording whose results, as in eager, raise if they are differentiated."""

    recording: Recording  # Its results are the distinct tensors.
    template: list[Any]
    places: list[int]  # Of those that require a gradient.

    @property
    def holds(self) -> bool:
        return self.recording.holds

    @property
    def executable(self) -> Executable:
        return self.recording.executable

    def accepts(self, arguments: Sequence[Tensor]) -> bool:
        return self.recording.accepts(arguments)

    def __call__(self, arguments: Sequence[Tensor]) -> list[Any]:
        outputs = self.recording(arguments)
        leaf = torch.empty(0, device="cpu", requires_grad=True)
        with torch.enable_grad():
            for place in self.places:
                outputs[place] = _Freed.apply(leaf, [outputs[place]])
        return fill(self.template, outputs)


def finish(attempt: Attempt, lower: Executor) -> Spent | str:
    if isinstance(recording := attempt.returning(len(attempt.returned)).finish(lower), str):
        return recording
    return Spent(recording, attempt.template, [place for place, x in enumerate(attempt.returned) if x.requires_grad])


class _Freed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor, result: list[Tensor]) -> Tensor:
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        raise RuntimeError(
            "Trying to backward through the graph a second time: the function that returned this tensor has already "
            "freed its saved values in a backward pass of its own. Specify retain_graph=True there, or detach() it."
        )
