"""Makes the allocator for adapters without tiled resources give memory back.

It keeps the 512 buffers that were freed last, and reuses each only for its own size. So a step's pool grows to the sum
of every size's peak, about twice what is ever in use. Freeing 512 tiny buffers pushes all the others out.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator

import torch

from keras_dml.runtime import errors, usage
from keras_dml.runtime.adapters import LOCK

_KEPT = 512
_INTERVAL = 1 << 30  # In bytes allocated. A shorter one gains little, and buffers are slow to make.


class _Thread(threading.local):
    lean = False
    allocated = 0


thread = _Thread()


@contextlib.contextmanager
def lean(is_lean: bool) -> Iterator[None]:
    """A block in which memory counts for more than time, such as a step that will not run eagerly again."""
    before, thread.lean = thread.lean, is_lean
    try:
        yield
    finally:
        thread.lean = before


def release(device: torch.device) -> None:
    """Give back the freed buffers that the queue is done with. The allocator for tiled resources needs no such help."""
    if usage.measure(device.index or 0)["allocated"] is not None:
        return
    allocate, key = torch.ops.aten.empty_strided.default._op_dk, torch._C.DispatchKey.PrivateUse1
    with LOCK, torch._C._DisableTorchDispatch(), contextlib.suppress(RuntimeError, UnicodeDecodeError):
        [allocate(key, (1,), (1,), dtype=torch.uint8, device=device) for _ in range(_KEPT)]


def drain(device: torch.device) -> None:
    """Give back all freed buffers. One is of no use until the queue has passed it, so the host must wait too."""
    thread.allocated = 0
    errors.is_lost(device)
    release(device)


@functools.cache
def _share_of_budget(device: torch.device) -> float:
    """The most that freed buffers may take up. They must not be what fills a small adapter.

    On Windows, running out of memory inside one of torch-directml's operators leaves a mutex locked for good.
    """
    stats = usage.measure(device.index or 0)
    return stats["budget"] / 8 if stats["budget"] and stats["allocated"] is None else math.inf


def count(size: int, device: torch.device) -> None:
    """Hear of allocations."""
    thread.allocated += size * thread.lean
    if thread.allocated > min(_INTERVAL, _share_of_budget(device)):
        drain(device)
