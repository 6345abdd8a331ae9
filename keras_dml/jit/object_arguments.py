"""The arguments of a call under `torch.compile`: nothing is moved, and they may be objects of any plain class."""

import collections
import copy
import dataclasses
import enum
import functools
import operator
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from keras_dml.compiler.record import backward
from keras_dml.jit import framework, policy
from keras_dml.jit.signatures import Arguments, Same, Unrecordable
from keras_dml.jit.state import structure

_RECORD_BASES = (object, tuple, dict, collections.OrderedDict, types.SimpleNamespace)
_RECORDS = (*_RECORD_BASES[1:], collections.UserDict)
_structure = functools.lru_cache(256)(structure.Structure)


class ObjectArguments(Arguments):
    """A record, such as a dataclass or a named tuple, is taken apart as a list is. Any other object is `held`."""

    def __init__(self, data: object, device: torch.device) -> None:
        self._device = device
        self.held: list[object] = []
        super().__init__(data, is_call=True)
        policy.require_replayable_call(self)

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def given(self) -> list[object]:
        return [*self.held, *self.tensors]

    def _admit(self, x: object) -> Any:
        return x

    def _describe(self, x: Any) -> Any:
        kind = type(x)
        if isinstance(x, Tensor):
            if x.device != self._device:
                raise Unrecordable
            self._require_plain(x)
        elif (value := structure.plain(x)) is not None:
            return value
        elif kind not in (list, tuple, dict) and id(x) not in self._places:
            return self._describe_object(x)
        return super()._describe(x)

    def _describe_object(self, x: Any) -> Any:
        kind: Any = type(x)
        parts = _structure(kind)
        is_python = parts.base is object and parts.has_dict and not parts.is_opaque and not parts.slots(x)
        is_record = isinstance(x, _RECORDS) or dataclasses.is_dataclass(kind)
        if is_record and not callable(x) and parts.base in _RECORD_BASES and not parts.is_opaque:
            self._places[id(x)] = len(self._places) + 1
            items = [*parts.items(x), *parts.slots(x), *(structure.namespace(x).items() if parts.has_dict else ())]
            return self._same(kind), tuple([(label, self._describe(item)) for label, item in items])
        if isinstance(x, enum.Enum):
            return self._same(x)
        is_own = isinstance(x, (*framework.current.parts, *framework.current.layers))
        if is_python and kind.__weakrefoffset__ and not is_own and not hasattr(kind, "__del__"):
            self._places[id(x)] = len(self._places) + 1
            self.held.append(x)
            return object, len(self.held)
        return super()._describe(x)

    def _same(self, x: object) -> Any:
        self._objects.append(Same(x))
        return Same, len(self._objects) - 1

    def are_unchanged(self) -> bool:
        try:
            now = ObjectArguments(self._data, self._device)
        except Unrecordable:
            return False
        return (now.layout, now.objects) == (self.layout, self.objects) and all(
            map(operator.is_, now.given, self.given)
        )

    def rebuilt(self, tensors: Iterator[Tensor]) -> Any:
        if not self.are_unchanged():
            raise backward.changed_since()
        kept = {id(x): x for x in (*self.held, *(each.value for each in self.objects))}
        return copy.deepcopy(self._data, kept | dict(zip(map(id, self.tensors), tensors, strict=True)))
