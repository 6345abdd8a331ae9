"""The net under the guards: it says when to trace a step with the user's code again, and compare the graphs."""

import contextlib
import time
from collections.abc import Iterator

_FREE = 2  # Traces that need not be earned.
_SHARE = 0.02  # Of the program's time, for the others.
_turns = (0, 0)  # The long ones, and all.


def note_turn(is_long: bool) -> None:
    """Note that other code of the user's may have run: between two epochs, or in a short turn, between two batches."""
    global _turns
    _turns = _turns[0] + is_long, _turns[1] + 1


def epoch() -> int:
    """A number that changes with each epoch, and with each call of `fit`, `evaluate` or `predict`."""
    return _turns[0]


class Net:
    """When one function is next traced. A trace that finds the same graph changes no bit, so it can go by the clock."""

    def __init__(self) -> None:
        self.has_caught = False  # Whether a trace has found a change. From then on its cost does not count.
        self._turns = _turns
        self._free = _FREE
        self._earned_at = 0.0

    def is_due(self) -> bool:
        if self._turns == _turns:
            return False
        is_free = self._free > 0 and self._turns[0] != _turns[0]
        return self.has_caught or is_free or time.monotonic() > self._earned_at

    @contextlib.contextmanager
    def tracing(self, is_extra: bool = False) -> Iterator[None]:
        """A block in which the function is traced, to record it or only to compare."""
        self._turns = _turns
        start = time.monotonic()
        yield
        self._free -= is_extra
        self._earned_at = start + (time.monotonic() - start) / _SHARE
