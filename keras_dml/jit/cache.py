"""The recordings that a function keeps, and the budget that limits how often it makes one."""

import collections
import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from keras_dml.compiler.graph import Graph
from keras_dml.jit import net
from keras_dml.jit.framework import Layer
from keras_dml.jit.guards import ModelVersion, Snapshot
from keras_dml.jit.results import AnyRecording
from keras_dml.jit.signatures import Same, Signature
from keras_dml.jit.user_code.reach import ClosureGuard
from keras_dml.torch_compat import pytree

# Text that is padded to each batch's longest has many shapes. The host's memory goes by their instructions.
MAX_RECORDINGS = 256
_MIN_RECORDINGS = 16
_MAX_INSTRUCTIONS = 1 << 18
_MAX_SEEN = 1024
_HOT = 4  # A recording costs about ten calls, so it waits for some sign that there will be many.
_RETURNS = 4  # So does a further shape, unless it comes back in a later epoch.
_RECENT = 8  # In calls.
# A recording and its list take about ten eager steps, following the user's code two, and looking over a changed model
# part of one. Other steps earn the credit. However the model changes, that adds about a tenth to the time.
# A further shape that keeps coming back is free while there is room.
RECORDING = -100
FOLLOWING = -20
CHANGE = -4
EAGER_STEP = 1
REPLAY = 10
_MOST_CREDIT = 800
Key = tuple[Signature, ModelVersion]


class Entry(NamedTuple):
    """A recording, with all that must be true of a call for it to be replayed."""

    recording: AnyRecording
    graph: Graph
    is_lazy: bool  # Whether the recorded call has run from the recording. Then so can another that is traced.
    structure: pytree.TreeSpec  # Of the step's results, and of the losses that these layers add.
    layers: list[Layer]
    snapshot: Snapshot  # It keeps alive the objects by whose ids the version is known.
    closure: ClosureGuard | None
    reachable: dict[int, Tensor]  # What the step can get at without being given it. No argument may be one of them.
    # The recorded arguments that code which was not followed may also have reached in another way. The recording
    # could not tell those uses from the argument's, so it takes no other tensor in the place of one that lives.
    suspects: dict[int, weakref.ref[Tensor]]
    had_losses: list[tuple[Layer, bool]]  # For the layers whose losses the user's code has left as they were.

    @property
    def holds(self) -> bool:
        return self.recording.holds and (self.closure is None or self.closure.holds())

    def accepts(self, tensors: Sequence[Tensor]) -> bool:
        for place, reference in self.suspects.items():
            if (recorded := reference()) is not None and recorded is not tensors[place]:
                return False
        if self.had_losses and any(bool(layer._losses) != had for layer, had in self.had_losses):
            return False
        return self.reachable.keys().isdisjoint(map(id, tensors)) and self.recording.accepts(tensors)

    def may_reach(self, x: Tensor) -> bool:
        """Whether the step may use x without being given it."""
        return id(x) in self.reachable or any(reference() is x for reference in self.suspects.values())


def _remember(known: set, item: object) -> None:
    """Add to a set that starts afresh when it is full."""
    if len(known) >= _MAX_SEEN:
        known.clear()
    known.add(item)


class RecordingCache:
    """The recordings of one function, by signature and version of the model, and the credit for making more."""

    def __init__(self) -> None:
        self.entries: collections.OrderedDict[Key, Entry] = collections.OrderedDict()
        self._signatures: collections.deque[Signature] = collections.deque(maxlen=_RECENT)  # Of the last calls.
        self._seen: set[Key] = set()
        self._left: dict[Signature, int] = {}  # Those after which another has come, and in which epoch.
        self._returns: collections.Counter[Signature] = collections.Counter()
        self._epoch = 0  # That of the last call.
        self._made: set[Key] = set()  # Those that have had a recording.
        self._counts: collections.Counter[Signature] = collections.Counter()
        self._recent: collections.deque[tuple[Same, ...]] = collections.deque(maxlen=_RECENT)
        self._credit = -2 * (RECORDING + CHANGE)  # Enough for a full batch and a short last one.
        self._version: ModelVersion | None = None
        self._missed: Key | None = None

    def _items(self) -> list[tuple[Key, Entry]]:
        """The entries, in any order. OrderedDict's own `items` turns a Ctrl-C in a key's `__hash__` into a KeyError."""
        return list(dict.items(self.entries))

    def book(self, amount: int) -> None:
        self._credit = min(self._credit + amount, _MOST_CREDIT)

    @property
    def can_pay(self) -> bool:
        return self._credit + RECORDING >= 0

    def is_free(self, key: Key) -> bool:
        """Whether this shape keeps coming back to a model that has a recording for another, and there is room."""
        if self._returns[key[0]] < _RETURNS or key in self._made:
            return False
        return any(version is key[1] for _, version in list(self.entries)) and not self._is_full(0)

    def _is_full(self, spare: int) -> bool:
        count = len(self.entries) - spare
        size = sum(len(x.graph.instructions) for _, x in self._items())
        return count >= MAX_RECORDINGS or (count >= _MIN_RECORDINGS and size > _MAX_INSTRUCTIONS)

    def note_call(self, signature: Signature) -> None:
        if self._signatures and (last := self._signatures[-1]) != signature:
            if len(self._left) >= _MAX_SEEN:
                self._left.clear()
                self._returns.clear()
            self._left[last] = self._epoch
            if signature in self._left:
                self._returns[signature] += 1 if self._left[signature] == net.epoch() else _RETURNS
        self._epoch = net.epoch()
        self._signatures.append(signature)

    def usualness(self, signature: Signature) -> Callable[[], bool]:
        """What tells whether at least half of the last calls have had this signature."""
        last = self._signatures
        return lambda: 2 * last.count(signature) >= len(last)

    def find(self, key: Key, tensors: Sequence[Tensor]) -> Entry | None:
        """The recording that serves this call. One that turns down two calls in a row is due to be made anew."""
        self._follow(key[1])
        found = self.entries.get(key)
        missed = self._missed
        self._missed = None
        if found is None or not found.holds:
            self.entries.pop(key, None)
            return None
        if not found.accepts(tensors):
            self._missed = key
            if missed != key:
                self._seen.discard(key)
            return None
        with contextlib.suppress(KeyError):
            self.entries.move_to_end(key)
        return found

    def is_hot(self, signature: Signature) -> bool:
        """Count a call, and tell whether there have been enough like it."""
        if (count := self._counts[signature]) >= _HOT:
            return True
        if len(self._counts) >= _MAX_SEEN:
            self._counts.clear()
        self._counts[signature] = count + 1
        return False

    def is_due(self, key: Key) -> bool:
        """Whether an eager step has left the model in this state, so that what it makes only once is made."""
        return key in self._seen and (self.can_pay or self.is_free(key))

    def saw(self, key: Key) -> None:
        self._follow(key[1])
        _remember(self._seen, key)

    def add(self, key: Key, entry: Entry) -> None:
        self.entries[key] = entry
        _remember(self._made, key)
        if self._is_full(1):
            self.entries.popitem(last=False)

    def drop_unused_objects(self, objects: tuple[Same, ...]) -> None:
        """When other models come as arguments, drop the recordings that keep alive those not used of late."""
        if objects not in self._recent:
            self._missed = None
            for each in (self._made, self._left, self._returns, self._signatures):
                each.clear()
            self._seen = {key for key in list(self._seen) if key[0].objects in self._recent}
            for key in [key for key in list(self.entries) if key[0].objects not in self._recent]:
                self.entries.pop(key, None)
        self._recent.append(objects)

    def _follow(self, version: ModelVersion) -> None:
        """Drop the recordings of a model that has changed, unless their state is one that recurs."""
        if version is not self._version:
            self.book(CHANGE if self._version else 0)
            self._version = version
            for key, entry in self._items():
                if not key[1].recurs or not entry.snapshot.rebinding.holds:
                    self.entries.pop(key, None)
