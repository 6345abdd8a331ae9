"""What tells one call of a step from another, apart from the model: its arguments, and the global settings."""

import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from keras_dml.compiler.record import border
from keras_dml.dispatch import registry
from keras_dml.engines.base import DEVICE_TYPE
from keras_dml.jit import framework
from keras_dml.tensors import dtypes, wrappers
from keras_dml.torch_compat import pytree

_CONTAINERS = (list, tuple, dict)
_CONSTANTS = (bool, int, float, str)


class Unrecordable(Exception):
    """This call has something that a recording cannot take as an input."""


class Same:
    """An argument that counts by its identity, such as a model."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


def mapped(function: Callable[[Any], Any], data: Any) -> Any:
    """Map over nested lists, tuples and dictionaries. One in which nothing changes stays the same object."""
    if type(data) not in _CONTAINERS:
        return function(data)
    old = data.values() if type(data) is dict else data
    new = [mapped(function, item) for item in old]
    if all(map(operator.is_, new, old)):
        return data
    return dict(zip(data, new, strict=True)) if type(data) is dict else type(data)(new)


def _is_elsewhere(x: object) -> bool:
    if isinstance(x, Tensor):
        return x.device != framework.current.device()
    return isinstance(x, np.ndarray) and x.dtype.kind in "biuf"


def _moved(x: Tensor | np.ndarray) -> Tensor | np.ndarray:
    if not _is_elsewhere(x):
        return x
    return x.to(framework.current.device()) if isinstance(x, Tensor) else framework.current.to_tensor(x)


def on_device(data: object) -> Any:
    """The data with its arrays and tensors on the adapter. One that is given twice is moved once."""
    copies: dict[int, Any] = {}

    def move(x: object) -> Any:
        if isinstance(x, (Tensor, np.ndarray)) and id(x) not in copies:
            copies[id(x)] = _moved(x)
        return copies.get(id(x), x)

    def move_within(x: object) -> Any:
        is_nest = not isinstance(x, (Tensor, np.ndarray)) and any(map(_is_elsewhere, pytree.tree_leaves(x)))
        return pytree.tree_map(move, x) if is_nest else move(x)

    return mapped(move_within, data)


class Signature(NamedTuple):
    """All that two calls must have in common to share a recording, apart from the model."""

    layout: Hashable
    requires_grad: tuple[bool, ...]
    settings: Hashable
    objects: tuple[Same, ...]


class Arguments:
    """A batch, or the arguments of a call, on the adapter. It raises `Unrecordable` for all but the plain case.

    Those of a call may also have gradients, and be numbers, strings or parts of a model.
    """

    def __init__(self, data: object, is_call: bool) -> None:
        self._is_call = is_call
        self._places: dict[int, int] = {}  # What is given twice is described by its first place, from 1.
        self.tensors: list[Tensor] = []
        self._objects: list[Same] = []
        self._data = mapped(self._admit, data)
        self.layout = self._describe(self._data)
        self.objects = tuple(self._objects)
        self.settings = settings()
        required = tuple([x.requires_grad for x in self.tensors])
        self.signature = Signature(self.layout, required, self.settings, self.objects)

    @property
    def data(self) -> Any:
        """What the function is given. A step may take its batch apart, so it gets containers of its own."""
        return self._data if self._is_call else self.rebuilt(iter(self.tensors))

    @property
    def device(self) -> torch.device:
        return framework.current.device()

    @property
    def given(self) -> list[object]:
        """Those that may be among the results, where a replay puts its own call's."""
        return []

    def _admit(self, x: Any) -> Any:
        is_data = self._require_plain(x) if isinstance(x, Tensor) else isinstance(x, np.ndarray)
        return _moved(x) if is_data else x

    def _require_plain(self, x: Tensor) -> bool:
        """Refuse a tensor that cannot be an input. Gives false for a parameter, which counts by its identity."""
        if self._is_call and isinstance(x, torch.nn.Parameter):
            return False
        if x.layout is not torch.strided or x.is_meta or not border.is_plain(x):
            raise Unrecordable
        is_stray = x.is_inference() and not torch.is_inference_mode_enabled()
        if is_stray if self._is_call else x.requires_grad:
            raise Unrecordable
        return True

    def _describe(self, x: Any) -> Any:
        kind = type(x)
        if x is None:
            return None
        if kind is tuple:
            return kind, tuple([self._describe(item) for item in x])
        if self._is_call and kind in _CONSTANTS:
            return kind, (x, repr(x))  # -0.0 equals 0.0.
        if id(x) in self._places:
            return self._places[id(x)]
        self._places[id(x)] = len(self._places) + 1
        if kind is list:
            return kind, tuple([self._describe(item) for item in x])
        if kind is dict:
            return kind, tuple([(name, type(name), self._describe(item)) for name, item in x.items()])
        if self._is_call and (isinstance(x, (*framework.current.parts, torch.nn.Parameter)) or callable(x)):
            self._objects.append(Same(x))
            return Same, len(self._objects) - 1
        if not isinstance(x, Tensor) or x.dtype not in dtypes.HELD or not x.numel():
            raise Unrecordable
        self.tensors.append(x)
        return kind, (x.shape, x.stride(), x.dtype, x.is_leaf, wrappers.is_offset(x))

    def are_unchanged(self) -> bool:
        """Whether the call has left them as they were, but for their values and gradients."""
        try:
            now = Arguments(self._data, is_call=True)
        except Unrecordable:
            return False
        are_same = (now.layout, now.objects) == (self.layout, self.objects)
        return are_same and all(map(operator.is_, now.tensors, self.tensors))

    def rebuilt(self, tensors: Iterator[Tensor]) -> Any:
        """The data as it was given, with other tensors."""
        return self._build(self.layout, tensors, [])

    def _build(self, described: Any, tensors: Iterator[Tensor], made: list[Any]) -> Any:
        if described is None or type(described) is int:
            return described and made[described - 1]
        kind, content = described
        if kind in _CONSTANTS:
            return content[0]
        if kind is tuple:
            return tuple([self._build(item, tensors, made) for item in content])
        new: Any = kind() if kind in _CONTAINERS else self.objects[content].value if kind is Same else next(tensors)
        made.append(new)
        if kind is list:
            new.extend([self._build(item, tensors, made) for item in content])
        elif kind is dict:
            new.update({name: self._build(item, tensors, made) for name, _, item in content})
        return new


def settings() -> Hashable:
    """The global settings that a recording has built in."""
    autocast = torch.is_autocast_enabled(DEVICE_TYPE) and torch.get_autocast_dtype(DEVICE_TYPE)
    of_torch = torch.is_grad_enabled(), torch.get_default_dtype(), autocast, frozenset(registry.forced)
    return framework.current.settings(), of_torch, torch.is_inference_mode_enabled()
