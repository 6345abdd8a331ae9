"""Recorded functions that the user calls: a model, an optimizer's `apply`, or a function under `keras_dml.jit`."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from keras.src.backend.common.masking import get_keras_mask
from torch import Tensor

from keras_dml import layout, torch_compat
from keras_dml.compiler.record import backward, border, spent
from keras_dml.compiler.record.recording import Attempt
from keras_dml.compiler.record.tape import WRITES_AN_ARGUMENT
from keras_dml.engines.base import DEVICE_TYPE
from keras_dml.executors import tiered
from keras_dml.keras_patches.training import signatures
from keras_dml.keras_patches.training.guards import Snapshot
from keras_dml.keras_patches.training.recordings import ClosureGuard, Entry
from keras_dml.keras_patches.training.replayed import DEBUGGED, Replayed
from keras_dml.keras_patches.training.signatures import Arguments
from keras_dml.keras_patches.training.user_code import trace
from keras_dml.keras_patches.training.user_code.reach import Models, ReachableState

_FAMILIAR = 4  # A recording costs about ten calls, so it waits for some sign that there will be many.
_MAX_COUNTED, _RECENT = 1024, 8


class Call(Replayed):
    """Its data is the arguments and the keyword arguments. Its results may be differentiated."""

    def __init__(self, root: Any, name: str, function: Callable[..., Any], mode: Callable[[], Any]) -> None:
        super().__init__(root, name, lambda data: function(*data[0], **data[1]), mode)
        self._counts: collections.Counter[Any] = collections.Counter()
        self._calls = 2  # A model that is called a few times is not spared its pool.

    def _arguments(self, data: Any) -> Arguments:
        if (
            torch.is_grad_enabled() and torch_compat.has_saved_tensor_hooks()
        ):  # A checkpoint counts on the same tensors twice.
            raise signatures.Unrecordable
        arguments = Arguments(data, is_call=True)
        if sum(map(_bytes_copied, arguments.tensors)) > backward.MOST_KEPT:
            raise signatures.Unrecordable
        return arguments

    def _is_hot(self, arguments: Arguments) -> bool:
        if (count := self._counts[arguments.signature]) >= _FAMILIAR:
            return True
        if len(self._counts) >= _MAX_COUNTED:
            self._counts.clear()
        self._counts[arguments.signature] = count + 1
        return False

    def _finish(self, attempt: Attempt, outside: ClosureGuard | None) -> Any:
        """A step's results go to Keras, which takes their values. These go to the user, who can see all of them."""
        tape, returned = attempt.tape, attempt.returned
        if any(tape.has_written(x.buffer) for x in attempt.graph.inputs[: len(attempt.inputs)]):
            tape.refuse(WRITES_AN_ARGUMENT)
        if any(get_keras_mask(x) is not None for x in returned):
            tape.refuse("its result has a mask")
        if not all(map(border.is_plain, returned)):
            tape.refuse("its result has a class, attributes or hooks of its own")
        if attempt.is_aliased:
            tape.refuse("its result shares memory with another, with an argument or with a weight; clone() it")
        differentiable = [x for x in returned if x.requires_grad]
        if not differentiable:
            return attempt.finish(tiered.compile)
        if all(map(tape.gradients.is_spent, differentiable)):
            return spent.finish(attempt, tiered.compile)
        effects = attempt.gradients
        if effects.cleared or effects.marked or any(x.requires_grad for x in tape.state(written=True) if x is not None):
            tape.refuse("its result can still be differentiated, and it changes weights or gradients; detach() it")
        if torch.is_autocast_enabled(DEVICE_TYPE):
            tape.refuse("its result has a gradient, and it runs under autocast")
        if outside and "register_hook" in outside.snapshot.trace.called:
            tape.refuse("it puts hooks on its tensors")
        if not trace.Trace.is_possible():
            tape.refuse(DEBUGGED)
        return backward.finish(attempt, tiered.compile, trace.forbidden())

    def _run(self, entry: Entry, arguments: Arguments) -> list[Any]:
        if not isinstance(entry.recording, backward.Differentiable):
            return super()._run(entry, arguments)
        version, had_grad = self.guard.last_version, torch.is_grad_enabled()

        def again(inputs: Sequence[Tensor]) -> list[Any]:
            with torch.set_grad_enabled(had_grad):
                is_same = self.guard.look()[1] is version and (entry.outside is None or entry.outside.holds())
                if not is_same or signatures.settings() != arguments.settings:
                    raise backward.changed_since()
                version.refusals, losses = 2, [list(x._losses) for x in entry.layers]
                self._explain("its backward pass is differentiated, is batched, or leaves out some of its results")
                try:
                    return self._leaves(arguments.rebuilt(iter(inputs)), entry.layers)[0]
                finally:
                    for layer, own in zip(entry.layers, losses, strict=True):
                        layer._losses[:] = own

        return entry.recording(arguments.tensors, again)


def _bytes_copied(x: Tensor) -> int:
    """A list works on copies of its inputs, gaps included."""
    return x.nbytes if x.is_contiguous() else layout.span(x.shape, x.stride()) * x.element_size()


class Jitted(Call):
    """Its code is followed only to find the models that it uses."""

    _UNRECORDABLE = "its arguments are over 256 MiB, or hold more than plain tensors, numbers, strings and models"

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function, getattr(function, "__name__", type(function).__name__), function, lambda: True)
        self._calls = 0
        self._recent: collections.deque[tuple] = collections.deque(maxlen=_RECENT)

    def __call__(self, data: Any) -> Any:
        return super().__call__(signatures.on_device(data))

    def _is_hot(self, arguments: Arguments) -> bool:
        """A recording keeps its arguments alive, so when another model comes, those that are not in use go."""
        if (objects := arguments.objects) not in self._recent:
            self._recordings.keep(lambda other: other.objects in self._recent)
        self._recent.append(objects)
        return True

    def _follows(self, snapshot: Snapshot) -> bool:
        return True

    def _watched(self, reach: ReachableState) -> Any:
        return Models(reach)
