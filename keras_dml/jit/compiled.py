"""A function under `torch.compile`. It is recorded by the rules of "auto", once for each object that it is given."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from keras_dml import reporting
from keras_dml.jit import policy, replayed
from keras_dml.jit.guards import Snapshot
from keras_dml.jit.object_arguments import ObjectArguments
from keras_dml.jit.recorder import thread
from keras_dml.jit.replayed import Replayed
from keras_dml.jit.signatures import Unrecordable
from keras_dml.jit.state import structure

_UNSTEADY = (
    "it is given a new {0} each time, or what that holds is replaced; pass the same one, and write its tensors in "
    "place, as a static cache does"
)


@dataclasses.dataclass
class _Objects:
    """What is known of the calls with some objects. It goes when one of those does."""

    references: list[weakref.ref]
    calls: int = 0
    before: Snapshot | None = None  # Of the objects, from before the last call.
    replayed: Replayed | None = None


class Compiled:
    """Runs the calls of one compiled function on an adapter.

    An object among the arguments, such as a cache of keys and values, is state, as a model is: a recording uses its
    tensors where they are.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._name = _name(function)
        self._known: dict[tuple, _Objects] = {}

    def __call__(self, device: torch.device, args: tuple, kwargs: dict[str, Any]) -> Any:
        if thread.is_inside or not policy.effective_mode("auto"):
            return self._function(*args, **kwargs)
        if not replayed.is_free(is_torchs=True):
            return self._eagerly(args, kwargs, None)
        try:
            arguments = ObjectArguments((args, kwargs), device)
        except Unrecordable:
            return self._eagerly(args, kwargs, policy.COMPILE.unrecordable)
        known = self._find(arguments.held)
        before, known.before = known.before, None
        if not known.replayed and (not arguments.held or (before and before.holds())):
            known.replayed = self._begin(arguments.held)
            reporting.note_eager(self._name, None)
        if known.replayed:
            return known.replayed.run(arguments)
        # Following a call takes long. So wait until the objects stay as they are, and look ever more seldom.
        known.calls += 1
        before = Snapshot([*map(_twin, arguments.held)]) if known.calls > 1 and known.calls.bit_count() == 1 else None
        returned = self._eagerly(args, kwargs, _UNSTEADY.format(type(arguments.held[-1]).__name__))
        known.before = before if before and before.holds() else None
        return returned

    def _eagerly(self, args: tuple, kwargs: dict[str, Any], reason: str | None) -> Any:
        if reason:
            reporting.note_eager(self._name, reason)
        reporting.note_call(self._name, is_replayed=False)
        return self._function(*args, **kwargs)

    def _find(self, objects: list[object]) -> _Objects:
        key = tuple([(id(x), type(x), id(structure.namespace(x))) for x in objects])
        if (known := self._known.get(key)) is None:
            forget = functools.partial(self._known.pop, key)
            known = self._known[key] = _Objects([weakref.ref(x, forget) for x in objects])
        return known

    def _begin(self, objects: list[object]) -> Replayed:
        for key, each in list(self._known.items()):  # One that the model has held is kept alive by its old guards.
            if key and each.replayed and each.replayed.is_outdated():
                self._known.pop(key, None)
        root = self._function, *map(_twin, objects)
        return Replayed(root, self._name, self._function, lambda: "auto", policy.COMPILE)


def _twin(x: object) -> object:
    """An object with the very same attributes. The guards hold it, and so do not keep the original alive."""
    twin = object.__new__(type(x))
    object.__setattr__(twin, "__dict__", structure.namespace(x))
    return twin


def _name(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    owner = getattr(function, "__self__", function)
    if isinstance(owner, torch.nn.Module):
        return f"{type(owner).__name__}.{'forward' if name.endswith('_call_impl') or owner is function else name}"
    return name
