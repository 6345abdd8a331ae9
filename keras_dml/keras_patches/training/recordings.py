"""The recordings that a step function keeps, and the budget that limits how often it makes one."""

import collections
import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import keras
from torch import Tensor

from keras_dml.keras_patches.training.guards import Snapshot, Version

MAX_RECORDINGS, _MAX_SEEN = 16, 1024
# A recording and its list take about ten eager steps, following the user's code two, and looking over a changed model
# part of one. Other steps earn the credit. However shapes or the model change, they add about a tenth to the time.
RECORDING, FOLLOWING, CHANGE, EAGER_STEP, REPLAY, _MOST_CREDIT = -100, -20, -4, 1, 10, 800
Key = tuple[Hashable, Version]


@dataclasses.dataclass
class ClosureGuard:
    """What the user's code reaches, for one version of the model and the objects that it was given."""

    key: tuple
    snapshot: Any  # A `ReachableState`, or its `Models`.

    def holds(self) -> bool:
        """A number that has been assigned again is no change."""
        if self.snapshot.holds():
            return True
        if (
            not self.snapshot.rebinding.holds
            or (new := self.snapshot.renewed()).fingerprint != self.snapshot.fingerprint
        ):
            return False
        self.snapshot = new
        return True


class Entry(NamedTuple):
    """A recording, with all that must be true of a call for it to be replayed."""

    recording: Any  # A `Recording`, or one that is `Spent` or `Differentiable`.
    structure: Any  # Of the step's results, and of the losses that these layers add.
    layers: list[keras.Layer]
    snapshot: Snapshot  # It keeps alive the objects by whose ids the version is known.
    outside: ClosureGuard | None
    reachable: dict[int, Tensor]  # What the step can get at without being given it. No argument may be one of them.
    # The recorded arguments that code which was not followed may also have reached in another way. The recording
    # could not tell those uses from the argument's, so it takes no other tensor in the place of one that lives.
    suspects: dict[int, weakref.ref]
    had_losses: list[tuple[keras.Layer, bool]]  # For the layers whose losses the user's code has left as they were.

    @property
    def holds(self) -> bool:
        return self.recording.holds and (self.outside is None or self.outside.holds())

    def accepts(self, tensors: Sequence[Tensor]) -> bool:
        for place, reference in self.suspects.items():
            if (recorded := reference()) is not None and recorded is not tensors[place]:
                return False
        if self.had_losses and any(bool(layer._losses) != had for layer, had in self.had_losses):
            return False
        return self.reachable.keys().isdisjoint(map(id, tensors)) and self.recording.accepts(tensors)

    def may_reach(self, x: Tensor) -> bool:
        """If not, the step has been seen to run without using x."""
        return id(x) in self.reachable or any(reference() is x for reference in self.suspects.values())


class Recordings:
    def __init__(self) -> None:
        self._entries: collections.OrderedDict[Key, Entry] = collections.OrderedDict()
        self._seen: set[Key] = set()
        self._credit = -2 * (RECORDING + CHANGE)  # Enough for a full batch and a short last one.
        self._version: Version | None = None
        self._missed: Key | None = None

    def __len__(self) -> int:
        return len(self._entries)

    def book(self, amount: int) -> None:
        self._credit = min(self._credit + amount, _MOST_CREDIT)

    @property
    def can_pay(self) -> bool:
        return self._credit + RECORDING >= 0

    def find(self, key: Key, tensors: Sequence[Tensor]) -> Entry | None:
        """A call that the recording does not accept runs eagerly. Only a second in a row has it made anew."""
        self._follow(key[1])
        found, missed, self._missed = self._entries.get(key), self._missed, None
        if found is None or not found.holds:
            self._entries.pop(key, None)
            return None
        if not found.accepts(tensors):
            self._missed = key
            if missed != key:
                self._seen.discard(key)
            return None
        with contextlib.suppress(KeyError):
            self._entries.move_to_end(key)
        return found

    def get(self, key: Key) -> Entry | None:
        return self._entries.get(key)

    def is_due(self, key: Key) -> bool:
        """Whether an eager step has left the model in this state, so that what it makes only once is made."""
        return key in self._seen and self.can_pay

    def saw(self, key: Key) -> None:
        self._follow(key[1])
        if len(self._seen) >= _MAX_SEEN:
            self._seen.clear()
        self._seen.add(key)

    def add(self, key: Key, entry: Entry) -> None:
        self._entries[key] = entry
        if len(self._entries) > MAX_RECORDINGS:
            self._entries.popitem(last=False)

    def keep(self, is_wanted: Callable[[Any], bool]) -> None:
        """Forget every other signature."""
        self._missed = None
        self._seen = {key for key in list(self._seen) if is_wanted(key[0])}
        for key in [key for key in list(self._entries) if not is_wanted(key[0])]:
            self._entries.pop(key, None)

    def _follow(self, version: Version) -> None:
        """Once the model changes, its old recordings give their memory back, unless their state is one that recurs."""
        if version is not self._version:
            self.book(CHANGE if self._version else 0)
            self._version = version
            for key, entry in list(self._entries.items()):
                if not key[1].recurs or not entry.snapshot.rebinding.holds:
                    self._entries.pop(key, None)
