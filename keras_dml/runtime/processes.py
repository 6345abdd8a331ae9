"""Worker processes that load data, which compute on the CPU, and forked processes, which cannot use the adapter."""

from collections.abc import Callable
from typing import Any

from keras_dml.engines.base import DeviceError

_MESSAGE = (
    "A DirectML adapter cannot be used in a process that was forked after it was opened. Start the process with "
    "multiprocessing's 'spawn' method (DataLoader: multiprocessing_context='spawn'), or keep its tensors and layers "
    "on the CPU."
)
is_worker = False
on_becoming_worker: list[Callable[[], None]] = []  # `activation` chooses the CPU there.


class ForkedProcessError(DeviceError):
    """A forked process tried to use the adapter."""

    def __init__(self, message: str = _MESSAGE) -> None:
        super().__init__(message)


class Call:
    """Unpickling it calls a function."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Callable[..., object], tuple]:
        return self._call


class OnCpu(Call):
    """A worker process's first function, before which the CPU is chosen.

    A spawned worker unpickles it ahead of its dataset, so the dataset's tensors and layers arrive on the CPU too.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(_become_worker, function)

    def __call__(self, *args: Any) -> Any:
        return _become_worker(*self._call[1])(*args)


def _become_worker(function: Any) -> Any:
    global is_worker
    is_worker = True
    for callback in on_becoming_worker:
        callback()
    return function
