"""A breadth-first walk over Python's objects, which leaves a description that can be compared."""

import collections
from collections.abc import Hashable, Iterator
from typing import Any

from keras_dml.jit.state import structure
from keras_dml.jit.state.baseline import Baseline
from keras_dml.jit.state.kinds import ClassTraits

Path = tuple[Any, ...]  # How an object was reached: its holder's path and its label there, or () for a root.
_BUILT_IN = frozenset((list, set, dict, collections.OrderedDict))


def labels(path: Path) -> Iterator[Any]:
    """The names and indices along a path, the innermost first."""
    while path:
        path, label = path
        yield label


class ObjectWalk:
    """Describes objects as a list of records. Each gives, for what one object holds, pairs of a label and a token.

    A token is a plain value's description, a collection's number in the walk, so that a copy is no change, or any
    other object's id. The walk keeps those objects alive.

    An object is *used* if code in a step may get at it. One that turns out to be used after its visit is visited again.
    """

    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline
        self._records: list[tuple[tuple[Any, Hashable], ...]] = []
        self._paths: list[Path] = []  # One for each record.
        self._kinds: dict[type, ClassTraits] = {}
        self._seen: dict[int, Any] = {}
        self._tokens: dict[int, Any] = {}
        self._used: set[int] = set()
        self._queue: collections.deque[tuple[Any, Path, bool, bool]] = collections.deque()
        # Of the present visit:
        self._path: Path = ()
        self._is_used = True
        self._is_first = True

    def _visit(self, value: object) -> None:
        """Note what an object holds, and add it to the baseline."""
        raise NotImplementedError

    def _finish(self) -> None:
        while self._queue:
            value, self._path, self._is_used, self._is_first = self._queue.popleft()
            self._visit(value)
        self._baseline.freeze()

    def _kind(self, kind: type) -> ClassTraits:
        return self._kinds.get(kind) or self._kinds.setdefault(kind, ClassTraits(kind))

    def _note(self, *pairs: tuple[Any, Hashable]) -> None:
        self._records.append(pairs)
        self._paths.append(self._path)

    def _items(self, items: structure.Items, is_used: bool | None = None) -> None:
        """Note and follow some items. By default they are used if their holder is."""
        is_used = self._is_used if is_used is None else is_used
        self._note(*[(label, structure.plain(x) or self._follow(label, x, is_used)) for label, x in items])

    def _follow(self, label: object, value: Any, is_used: bool) -> Hashable:
        """Have an object visited, and give its token."""
        key = id(value)
        is_first = key not in self._seen
        if is_first:
            self._seen[key] = value
            if type(value) in _BUILT_IN and not (value or getattr(value, "__dict__", None)):  # A layer has twenty.
                self._baseline.add_empty(value)
                self._used.add(key)
                self._tokens[key] = len(self._seen), type(value)
                return self._tokens[key]
            self._tokens[key] = (len(self._seen),) if self._kind(type(value)).is_replaceable else key
        if is_first or (is_used and key not in self._used):
            self._queue.append((value, (self._path, label), is_used, is_first))
            if is_used:
                self._used.add(key)
        return self._tokens[key]
