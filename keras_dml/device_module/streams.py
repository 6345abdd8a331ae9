"""Streams and events. An adapter has one queue, which runs in order, so nothing ever has to wait for a stream."""

import contextlib
import time
from typing import Any

from keras_dml.device_module import naming
from keras_dml.patching import nothing
from keras_dml.runtime import usage


class Stream(contextlib.nullcontext):
    def __init__(self, device: Any = None, priority: int = 0, **_: Any) -> None:
        super().__init__(self)
        self.device = naming.checked(device)
        self.priority = priority

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.device == self.device

    def __hash__(self) -> int:
        return hash(self.device)

    wait_event = wait_stream = nothing

    def synchronize(self) -> None:
        usage.synchronize(self.device)

    def query(self) -> bool:
        """Wait for the work, and say that it is done. DirectML cannot be asked without waiting."""
        self.synchronize()
        return True

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event


class Event:
    """An event. A timed one waits for the adapter when it is recorded, and reads the host's clock."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self._timed = enable_timing
        self._stream: Stream | None = None
        self._time: float | None = None

    wait = nothing

    def record(self, stream: Stream | None = None) -> None:
        self._stream = stream or Stream()
        if self._timed:
            self._stream.synchronize()
            self._time = time.perf_counter()

    def synchronize(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        """The milliseconds from this event to a later one."""
        if self._time is None or end_event._time is None:
            raise RuntimeError("Both events must be made with enable_timing=True, and recorded, to time anything.")
        return (end_event._time - self._time) * 1e3


def _inside(stream: Stream | None) -> contextlib.nullcontext:
    return contextlib.nullcontext()


MEMBERS: dict[str, Any] = {
    **dict.fromkeys(("Stream", "current_stream", "default_stream"), Stream),
    **dict.fromkeys(("stream", "StreamContext"), _inside),
    "Event": Event,
    "set_stream": nothing,
    "is_current_stream_capturing": lambda: False,
}
