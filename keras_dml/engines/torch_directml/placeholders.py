"""The tensors of a step that is traced without running. torch-directml can make no tensor without memory.

No kernel touches them, so the large ones all view one scratch buffer. The few that outlive the step are rebound to
buffers of their own before it runs.
"""

import contextlib
import gc
import math
import threading
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from keras_dml import torch_compat, weak
from keras_dml.d3d12 import Refused, Region
from keras_dml.engines.base import Placeholders
from keras_dml.engines.torch_directml import offset_views, private_layout
from keras_dml.operands import Buffer
from keras_dml.primitives import movement
from keras_dml.runtime import native
from keras_dml.tensors import buffers, sharing

_SHARED = 256 << 10  # From this many bytes.
_GROWTH = 1.25
# The bytes that are left free before a scratch buffer. What the step makes for good, such as its constants, then lands
# there. Behind the buffer it would cut in two the stretch of the pool that the arena is about to need.
_GAP = 96 << 20
_in_use: weak.Set["InScratch"] = weak.Set()


def region(x: Tensor) -> Region:
    """A plain tensor's allocation. A placeholder has none of its own until its step has run, so that runs first."""
    found = private_layout.region(x)
    for each in list(_in_use) if _in_use else ():
        if found[:2] in each.regions:
            each.run()
            return private_layout.region(x)
    return found


def settle(x: Tensor) -> None:
    """Run the step of which x is a placeholder, if it is one."""
    if _in_use:
        region(x)


class InScratch(Placeholders):
    """One step's placeholders."""

    def __init__(self, run: Callable[[], None]) -> None:
        self.run = run
        self.regions: set[tuple[int, int]] = set()
        self._scratch: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}  # Each is larger than the last.
        self._collections = gc.get_stats()

    def make(self, shape: Sequence[int], strides: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        if (count := math.prod(shape)) * dtype.itemsize >= _SHARED:
            with contextlib.suppress(Refused):  # Then nothing could tell a placeholder from other tensors.
                return _view(self._scratch_for(count, dtype, device), shape, strides)
        return movement.empty(shape, strides, dtype=dtype, device=device)

    def _scratch_for(self, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        made = self._scratch.setdefault((dtype, device), [])
        if not made or len(made[-1]) < count:
            private_layout.require_known_build()
            roomy = min(int(_GROWTH * len(made[-1])), (1 << 27) // dtype.itemsize) if made else 0
            gap = movement.empty((min(count, _GAP // dtype.itemsize),), (1,), dtype=dtype, device=device)
            made.append(movement.empty((max(count, roomy),), (1,), dtype=dtype, device=device))
            del gap
            self.regions.add(private_layout.region(made[-1])[:2])
            _in_use.add(self)
        return made[-1]

    def _shares(self, x: Tensor) -> bool:
        return sharing.has_buffer(x) and private_layout.region(x)[:2] in self.regions

    def claim(self, living: Mapping[Buffer, Sequence[object]]) -> None:
        if not self.regions:
            return
        moved: dict[int, Tensor] = {}
        for buffer, owners in living.items():
            if views := [x for x in owners if isinstance(x, Tensor) and self._shares(x)]:
                own = buffers.empty((buffer.size,), buffer.dtype, buffer.device)
                for x in views:
                    moved[id(x)] = _rebind(x, own)
        for x in self._unseen() if moved else ():
            if (base := id(torch_compat.base_of(x))) in moved:
                _rebind(x, moved[base])
        _in_use.pop(self, None)
        self.regions = set()
        self._scratch = {}

    def _unseen(self) -> list[Tensor]:
        """The views that other threads have made. They are young, as the collector waits for a pending step."""
        if threading.active_count() == 1:
            return []
        young = gc.get_objects(0 if gc.get_stats() == self._collections else None)
        return [x for x in young if issubclass(type(x), Tensor) and self._shares(x)]

    def fill(self, owners: Sequence[object], values: Tensor, size: int) -> Tensor:
        owner = next(x for x in owners if isinstance(x, Tensor))
        source, target = (buffers.restride(offset_views.root(x), (size,), (1,)) for x in (values, owner))
        movement.copy(source, target)
        return target


def _view(x: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """A view for which no pending step is run."""
    return native.run_kernel(native.aten._reshape_alias.default, (x, shape, strides), {})


def _rebind(x: Tensor, own: Tensor) -> Tensor:
    """Make x the same view of another buffer, which is returned."""
    with buffers.viewing(x):
        torch_compat.data_property.__set__(x, _view(own, x.shape, x.stride()))
    return own
