"""Weak containers that run no Python when an entry dies.

The callbacks of `weakref`'s own containers are Python functions, and a Ctrl-C that arrives in one is lost.
"""

import functools
import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class _Dictionary(MutableMapping[Key, Value]):
    def __init__(self) -> None:
        self._entries: dict[object, Any] = {}

    def _reference(self, target: object, slot: object) -> weakref.ref:
        return weakref.ref(target, functools.partial(self._entries.pop, slot))

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        self._entries.clear()


class KeyDictionary(_Dictionary[Key, Value]):
    """A dictionary that knows its keys by identity, and drops an entry when its key dies."""

    def __getitem__(self, key: Key) -> Value:
        return self._entries[id(key)][1]

    def __setitem__(self, key: Key, value: Value) -> None:
        self._entries[id(key)] = self._reference(key, id(key)), value

    def __delitem__(self, key: Key) -> None:
        del self._entries[id(key)]

    def __contains__(self, key: object) -> bool:
        return id(key) in self._entries

    def __iter__(self) -> Iterator[Key]:
        keys = [reference() for reference, _ in self._entries.copy().values()]
        return iter([key for key in keys if key is not None])


class Set(KeyDictionary[Key, None]):
    """A set that knows its members by identity, and does not keep them alive."""

    def add(self, member: Key) -> None:
        self[member] = None


class ValueDictionary(_Dictionary[Key, Value]):
    """A dictionary that drops an entry when its value dies. Hashing a key must run no Python, as for a tuple."""

    def get(self, key: Key, default: Any = None) -> Any:
        reference = self._entries.get(key)
        value = None if reference is None else reference()
        return default if value is None else value

    def __getitem__(self, key: Key) -> Value:
        if (value := self.get(key)) is None:
            raise KeyError(key)
        return value

    def __setitem__(self, key: Key, value: Value) -> None:
        self._entries[key] = self._reference(value, key)

    def __delitem__(self, key: Key) -> None:
        del self._entries[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._entries.copy())
