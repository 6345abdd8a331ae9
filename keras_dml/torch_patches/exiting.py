"""Brings the other threads to rest when the program ends.

Python kills a thread when it next asks for the GIL. If that is inside torch's C++, the process aborts or hangs. gloo's
threads ask once more after a collective has ended, to free its tensors, so they get a moment for that. Daemon threads
that still use the adapter are parked: one that waits for a lock which is never released does not ask again.
"""

import atexit
import sys
import threading
import time

from keras_dml.engines.base import LOCK

_PATIENCE = 1.0  # In seconds.
_STILL_FOR = 0.1


class _Parking:
    """Takes the engine's lock for good when atexit drops it, which is after the handlers that wait for threads."""

    exiting = False

    def arm(self) -> None:
        self.exiting = True

    def __del__(self) -> None:
        if not self.exiting:
            return
        time.sleep(_STILL_FOR)  # Python cannot see whether a thread of C++ is waiting for the GIL.
        if _places() and LOCK.acquire(timeout=10 * _PATIENCE):
            deadline = time.monotonic() + _PATIENCE
            before = None
            while (now := _places()) != before and time.monotonic() < deadline:
                before = now
                time.sleep(_STILL_FOR)


def _places() -> list[tuple[object, int]]:
    """Where the other threads are. Only a daemon thread is still there."""
    frames = sys._current_frames()
    return [(frame, frame.f_lasti) for thread, frame in frames.items() if thread != threading.get_ident()]


def register() -> None:
    atexit.register(_Parking().arm)
