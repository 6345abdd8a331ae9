"""The quick test before each replay: whether some objects still refer to the very same things."""

import ctypes
import gc
import itertools
import operator
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

MISSING = object()
_BOUNDARY = (object(),)  # Without it, an item could move unseen from the end of one list to the start of the next.
_TENSOR_REFERENCES = operator.attrgetter("__class__", "__dict__", "_backward_hooks", "_post_accumulate_grad_hooks")
TENSOR_STATE = operator.attrgetter("_cdata", "requires_grad")
_POINTER = ctypes.sizeof(ctypes.c_void_p)
_joined = itertools.chain.from_iterable


def _addresses(objects: list[Any]) -> bytes:
    """The ids of a list's items. Comparing these is ten times as fast as `is` on each pair."""
    items = ctypes.c_void_p.from_address(id(objects) + list.__basicsize__ - 2 * _POINTER)  # `ob_item`, in CPython.
    return ctypes.string_at(items, len(objects) * _POINTER)


class Baseline:
    """What some objects referred to when `freeze` was called. It keeps all of that alive, so that no id is reused.

    It asks the garbage collector what an object refers to. That needs no loop in Python and runs none of the object's
    methods, and it covers its class, its slots, the identity of its `__dict__`, and its items in their order.
    What another baseline watches, which is compared anyway, is left to that one.
    """

    def __init__(self, other: "Baseline | None" = None) -> None:
        self._watched: dict[int, frozenset[str]] = dict(other._watched) if other else {}  # With the skipped names.
        self._objects: list[Any] = []
        self._views: list[Collection[Any]] = []  # Of what the collector leaves out, such as keys that are strings.
        self._values: list[Collection[Any]] = []  # Of the dictionaries that are watched only in part.
        self._empty: list[Collection[Any]] = []  # Most of a model's collections are, and need only stay so.
        self._is_watched: list[bool] = []
        self._namespaces: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._tensors: list[Tensor] = []
        self._measures: list[Callable[[], Any]] = []

    def _is_new(self, value: object, skipped: frozenset[str] = frozenset()) -> bool:
        if id(value) in self._watched and self._watched[id(value)] <= skipped:
            return False
        self._watched[id(value)] = skipped
        return True

    def add(self, value: object) -> None:
        if self._is_new(value):
            self._objects += value, _BOUNDARY

    def add_empty(self, collection: Collection[Any]) -> None:
        """Watch a built-in collection that has neither items nor attributes."""
        if hasattr(collection, "__dict__"):  # That can be replaced.
            self.add(collection)
            collection = vars(collection)
        if self._is_new(collection):
            self._empty.append(collection)

    def add_dict(self, mapping: dict[Any, Any], skipped: Collection[str]) -> None:
        if type(mapping) is dict and not (mapping or skipped):
            return self.add_empty(mapping)
        if not self._is_new(mapping, frozenset(skipped)):
            return
        self._views.append(dict.keys(mapping))
        if skipped:
            self._values.append(dict.values(mapping))
            self._is_watched += [name not in skipped for name in dict.keys(mapping)]
            return
        self._objects += mapping, _BOUNDARY
        if len(gc.get_referents(mapping)) < dict.__len__(mapping):  # Python 3.13 hides a `__dict__`'s values.
            self._views.append(dict.values(mapping))

    def add_variable(self, namespace: dict[str, Any], name: str) -> Any:
        """Watch one name, and give its value or `MISSING`."""
        self._namespaces.append(namespace)
        self._names.append(name)
        return dict.get(namespace, name, MISSING)

    def add_tensor(self, x: Tensor) -> None:
        if self._is_new(x):
            self._tensors.append(x)

    def add_measure(self, measure: Callable[[], Any]) -> None:
        """Watch something that is compared by value."""
        self._measures.append(measure)

    def freeze(self) -> None:
        self._references = self._read_references()
        self._addresses = _addresses(self._references)
        self._figures = self._read_figures()

    def _read_references(self) -> list[Any]:
        found = gc.get_referents(*self._objects)
        found += itertools.compress(_joined(self._values), self._is_watched)
        found += _joined(self._views)
        found += map(dict.get, self._namespaces, self._names, itertools.repeat(MISSING))
        found += _joined(map(_TENSOR_REFERENCES, self._tensors))
        return found

    def _read_figures(self) -> list[Any]:
        return [*map(TENSOR_STATE, self._tensors), *[measure() for measure in self._measures]]

    def holds(self, same: Callable[[Any, Any], bool] | None = None) -> bool:
        """Whether nothing has changed. `same` may pass a new reference in place of the old one."""
        references = self._read_references()
        if _addresses(references) != self._addresses:
            if not same or len(references) != len(self._references):
                return False
            changed = itertools.compress(itertools.count(), map(operator.is_not, references, self._references))
            if not all(same(references[at], self._references[at]) for at in changed):
                return False
        return not any(self._empty) and self._read_figures() == self._figures
