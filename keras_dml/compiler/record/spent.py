"""The results of a step that has run its own backward pass: they require a gradient, and cannot be given one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keras_dml.compiler.executable import Executable, Executor
from keras_dml.compiler.record.gradients import Owner, owners_of, resolve
from keras_dml.compiler.record.recording import Attempt, Recording, fill
from keras_dml.tensors.autograd_graph import leaves_of, nodes_from


class Spent(NamedTuple):
    """A recording whose results, as in eager, raise if they are differentiated."""

    recording: Recording  # Its results are the distinct tensors.
    template: list[Any]
    places: list[int]  # Of those that require a gradient.
    leaves: list[Owner]  # What they lead to, so that a gradient for one of these raises too.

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
        leaves = resolve(self.leaves, arguments) or [torch.empty(0, device="cpu", requires_grad=True)]
        with torch.enable_grad():
            linked = _Freed.apply([outputs[place] for place in self.places], *leaves)
        for place, x in zip(self.places, linked, strict=True):
            outputs[place] = x
        return fill(self.template, outputs)


def finish(attempt: Attempt, lower: Executor) -> Spent | str:
    """The recording, or why there can be none."""
    if isinstance(recording := attempt.returning(len(attempt.returned)).finish(lower), str):
        return recording
    places = [place for place, x in enumerate(attempt.returned) if x.requires_grad]
    leaves = filter(attempt.tape.outlives, leaves_of(nodes_from(attempt.returned)))
    return Spent(recording, attempt.template, places, owners_of(leaves, attempt.inputs))


class _Freed(torch.autograd.Function):
    """An autograd node whose backward pass raises."""

    @staticmethod
    def forward(ctx: Any, results: list[Tensor], *leaves: Tensor) -> tuple[Tensor, ...]:
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple:
        raise RuntimeError(
            "Trying to backward through the graph a second time: the function that returned this tensor has already "
            "freed its saved values in a backward pass of its own. Specify retain_graph=True there, or detach() it."
        )
