"""Takes Python's objects apart. An object is opaque unless it is built on one of the types that are listed here."""

import array
import collections
import contextlib
import functools
import gc
import re
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from keras_dml import torch_compat
from keras_dml.jit.user_code import libraries

Items = Iterable[tuple[Any, Any]]  # Each is a label, such as an index or a name, and a value.

_DEVICE = type(torch.empty(0, device="meta").device)
_SCALARS = frozenset((type(None), bool, int, str, bytes, torch.dtype, _DEVICE))
_NUMPY_SCALARS = frozenset(np.sctypeDict.values()) - {np.void, np.object_}
_BY_VALUE = _SCALARS | _NUMPY_SCALARS | {float, complex, range}
# Nothing in these can change, so their identity says it all.
CONSTANTS = (
    *(types.EllipsisType, types.NotImplementedType, types.GenericAlias, types.CodeType, re.Pattern),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, type(vars(collections.namedtuple("Pair", "x"))["x"])),
    *(np.dtype, np.finfo, np.iinfo, torch.finfo, torch.iinfo, torch.layout, torch.memory_format),
)
COLLECTIONS = (list, tuple, set, frozenset, dict, collections.deque)
_NATIVE_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)


def plain(value: Any) -> tuple | None:
    """A description of a number, a string or a tuple of those, and None for anything else.

    It tells 1 from 1.0 and True, and -0.0 from 0.0, and a NaN's equals another's.
    """
    kind = type(value)
    if kind in _SCALARS:
        return kind, value
    if kind in _BY_VALUE:
        return kind, (value.dtype, value.tobytes()) if kind in _NUMPY_SCALARS else repr(value)
    if (kind is tuple or kind is torch.Size) and _BY_VALUE.issuperset(map(type, value)):
        return kind, *map(plain, value)
    return None


def _fields(*names: str) -> Callable[[Any], Items]:
    return lambda value: [(name, getattr(value, name)) for name in names]


def _listed(base: Any) -> Callable[[Any], Items]:
    return lambda value: enumerate(list(base.__iter__(value)))


def _entries(base: Any, mapping: Any) -> list[tuple[Any, Any]]:
    """A mapping's items. A string key is its value's label. Any other is an item too, as it may have state."""
    found: list[tuple[Any, Any]] = []
    for at, (key, value) in enumerate(list(base.items(mapping))):
        found += [(key, value)] if type(key) is str else [(at, key), (at, value)]
    return found


def _referents(value: object) -> Items:
    return enumerate(gc.get_referents(value))


def _nothing(value: object) -> Items:
    return ()


# What an instance holds besides its attributes. A subclass's own methods are passed over, as they may hide some of it.
_ITEMS: dict[type, Callable[[Any], Items]] = {
    **dict.fromkeys((object, types.SimpleNamespace, int, float, complex, str, bytes, bytearray, array.array), _nothing),
    **{base: _listed(base) for base in (list, tuple, set, frozenset)},
    dict: functools.partial(_entries, dict),
    collections.OrderedDict: functools.partial(_entries, collections.OrderedDict),
    collections.defaultdict: lambda value: [(-1, value.default_factory), *_entries(dict, value)],
    collections.deque: lambda value: [(-1, value.maxlen), *_listed(collections.deque)(value)],
    types.MappingProxyType: _referents,
    types.CellType: _referents,
    types.MethodType: _fields("__func__", "__self__"),
    functools.partial: _fields("func", "args", "keywords"),
    property: _fields("fget", "fset", "fdel"),
    staticmethod: _fields("__func__"),
    classmethod: _fields("__func__"),
    slice: _fields("start", "stop", "step"),
    np.ndarray: lambda x: enumerate(np.asarray(x).flat) if x.dtype == object else (),
    torch_compat.TensorBase: _fields("_backward_hooks", "_post_accumulate_grad_hooks"),
}


def is_python(kind: type) -> bool:
    """Whether a class statement made this class, so that it adds no state but a `__dict__` and slots."""
    members = vars(kind)
    natives = _NATIVE_METHODS if "__slots__" in members else (*_NATIVE_METHODS, types.MemberDescriptorType)
    if not kind.__flags__ & libraries.HEAP_TYPE or type(members.get("__new__")) is types.BuiltinFunctionType:
        return False
    return not any(type(x) in natives and x.__objclass__ is kind for x in members.values())


def namespace(value: object) -> dict[str, Any]:
    """The dictionary that holds an object's or a class's attributes."""
    if issubclass(type(value), type):
        return gc.get_referents(vars(value))[0]
    return object.__getattribute__(value, "__dict__")


class Structure:
    """Where the instances of one class keep their state."""

    def __init__(self, kind: type) -> None:
        own = [x for x in kind.__mro__ if is_python(x)]
        members = [x for each in own if vars(each).get("__slots__") for x in vars(each).values()]
        self.base: Any = tuple if issubclass(kind, tuple) else next(x for x in kind.__mro__ if x not in own)
        self._slots = [x for x in members if type(x) is types.MemberDescriptorType]
        hides_dict = any(type(vars(x).get("__dict__")) not in (type(None), types.GetSetDescriptorType) for x in own)
        self.has_dict = bool(kind.__dictoffset__) and not hides_dict
        # The garbage collector is not always told of a tensor's slots.
        self.is_opaque = self.base not in _ITEMS or hides_dict or bool(self._slots and issubclass(kind, torch.Tensor))
        self.items = _ITEMS.get(self.base, _nothing)

    def slots(self, value: object) -> Items:
        """The names and values of an instance's slots that are filled."""
        found = []
        for slot in self._slots:
            with contextlib.suppress(AttributeError):
                found.append((slot.__name__, slot.__get__(value)))
        return found
