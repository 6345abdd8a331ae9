"""Keeps freed buffers from filling an adapter whose allocator reuses each only for its own size.

That is torch-directml's without tiled resources. A step's pool there grows to about twice what is ever in use.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch

from keras_dml import engines
from keras_dml.runtime import usage

Pause = TypeVar("Pause")
_HOARD = 64 << 20
_INTERVAL = 1 << 30  # In bytes allocated. A shorter one gains little, and buffers are slow to make.


class _PoolUse(threading.local):
    lean = False
    allocated = 0


thread = _PoolUse()


@contextlib.contextmanager
def lean(is_lean: bool) -> Iterator[None]:
    """A block in which memory counts for more than time, such as a step that will not run eagerly again."""
    before = thread.lean
    thread.lean = is_lean
    try:
        yield
    finally:
        thread.lean = before


def drain(device: torch.device) -> None:
    """Give back all freed buffers. One is of no use until the queue has passed it, so the host must wait too."""
    thread.allocated = 0
    engines.current().is_lost(device)
    engines.current().trim(device)


@functools.cache
def _share_of_budget(device: torch.device) -> float:
    """The most that freed buffers may take up. They must not be what fills a small adapter.

    On Windows, running out of memory inside one of torch-directml's operators leaves a mutex locked for good.
    """
    stats = usage.measure(device.index or 0)
    return stats["budget"] / 8 if stats["budget"] and stats["allocated"] is None else math.inf


def count(size: int, device: torch.device) -> None:
    """Count an allocation in a `lean` block, and drain the pool when enough have been made."""
    thread.allocated += size * thread.lean
    if thread.allocated > min(_INTERVAL, _share_of_budget(device)):
        drain(device)


def not_hoarding(work: Iterable[Pause], device: torch.device) -> Iterator[Pause]:
    """Do some work whose large buffers are of no use afterwards, and give them back at its pauses."""

    def unused() -> int:
        stats = usage.measure(device.index or 0)
        return (stats["reserved"] or 0) - (stats["allocated"] or 0)

    least = 0
    for pause in work:
        if unused() > least + _HOARD:
            drain(device)
            least = unused()
        yield pause
