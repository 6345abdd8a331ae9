"""Each adapter's queue for command lists, and the DirectML device on which their operators are compiled."""

import atexit

import torch

from keras_dml import engines
from keras_dml.d3d12.directml import Compiler
from keras_dml.d3d12.queues import Queue
from keras_dml.engines.base import LOCK
from keras_dml.runtime import native, recovery

_queues: dict[torch.device, Queue] = {}
_compilers: dict[Queue, Compiler] = {}


def of(device: torch.device) -> Queue:
    """An adapter's queue, which is opened on first use."""
    with LOCK:
        if device not in _queues:
            _queues[device] = engines.current().open_queue(device, native.execute)
            atexit.register(_finish, _queues[device])
        return _queues[device]


def opened(device: torch.device) -> Queue | None:
    return _queues.get(device)


def compiler_of(queue: Queue) -> Compiler:
    """A queue's DirectML device. A new one takes the place of one that has been removed."""
    if queue not in _compilers or _compilers[queue].is_removed():
        _compilers[queue] = Compiler(queue, engines.current().directml_library())
    return _compilers[queue]


def _finish(queue: Queue) -> None:
    """Wait for the lists at exit. An engine frees its buffers once its own work has run, and knows nothing of ours."""
    if queue.device not in recovery.lost:
        queue.release_dead(wait=True)
