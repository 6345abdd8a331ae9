"""What an engine gives the rest of the package: adapters, eager kernels, memory and a queue. It loads no torch."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypedDict, TypeVar

from keras_dml.kernels.ir.tile import Tile

if TYPE_CHECKING:
    import torch

    from keras_dml.d3d12 import Region
    from keras_dml.d3d12.queues import Queue
    from keras_dml.operands import Buffer
    from keras_dml.torch_compat import OpOverload

Runner = Callable[["OpOverload", tuple, dict], Any]  # Runs an operator on its arguments and keyword arguments.
Result = TypeVar("Result")
DEVICE_TYPE = "privateuseone"
# Every call into the engine holds it: a cached DirectML operator holds its bindings, so two must not run at once.
LOCK = threading.RLock()


class DeviceError(RuntimeError, ValueError):
    """The device asked for cannot be used. The message lists the adapters, or names the remedy."""


class NoAdapterError(DeviceError):
    """This machine offers no adapter at all, or the one asked for cannot be opened."""


class MemoryStats(TypedDict):
    """An adapter's memory, in bytes. None is a figure that cannot be known."""

    allocated: int | None  # Held by this process's tensors.
    reserved: int | None  # Taken from the driver.
    budget: int | None  # What the system allows this process.
    total: int | None


class Target(NamedTuple):
    """The sizes that suit an adapter, by which the compiler shapes its kernels."""

    max_buffer_bytes: int
    threads: int = 1 << 18  # So many fill it.
    matmul_groups: int = 512  # So many tiles of a matmul fill it. One with fewer is split along k.
    # Those to try, smallest first.
    tiles: tuple[Tile, ...] = (Tile(64, 64, unrolled=256), Tile(128, 64), Tile(128, 128))
    packed_tile: Tile = Tile(128, 64, depth=32)  # That of a matmul in float16 arithmetic.
    cached_elements: int = 1 << 16  # Fewer stay in its cache, in whatever order they are read.
    has_vendor: bool = False  # Whether a GPU's maker wrote its driver, which may then have kernels in half precision.


class Tracking(Protocol):
    """Tells which buffer each tensor views, while one step is recorded."""

    def owner(self, x: torch.Tensor) -> object:
        """The object that stands for x's buffer, and that lives at least as long as x."""

    def add_input(self, x: torch.Tensor) -> None:
        """Give an argument an owner of its own: what shares its memory now may not in the next step."""

    def run(self, work: Callable[[], Result]) -> Result:
        """Run part of the step, and tell the thread's tracer of each view that `owner` would not know."""


class Placeholders(Protocol):
    """Makes the tensors of a step that is traced without running. They take next to no memory."""

    def make(
        self, shape: Sequence[int], strides: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """A dense plain tensor whose values come later."""

    def claim(self, living: Mapping[Buffer, Sequence[object]]) -> None:
        """Prepare for the step to run. These are the ones that live on, by the owners of their views."""

    def fill(self, owners: Sequence[object], values: torch.Tensor, size: int) -> torch.Tensor:
        """Give one of those the first so many elements of another tensor's buffer. The result views its memory."""


class Views(Protocol):
    """How an engine's tensors share buffers. An *offset view* is one that starts inside its buffer."""

    kinds: tuple[type, ...]  # The classes of its ordinary tensors.

    def root(self, x: torch.Tensor) -> torch.Tensor:
        """A plain tensor that starts where x's buffer does."""

    def whole(self, x: torch.Tensor) -> torch.Tensor:
        """All of x's buffer, as a plain vector."""

    def keep(self, x: torch.Tensor) -> torch.Tensor:
        """A plain tensor that holds x's buffer and reaches all that x does, but does not keep x's owner alive."""

    def deferred(
        self,
        fetch: Callable[[], torch.Tensor],
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> torch.Tensor:
        """A view from the start of the buffer that `fetch` gives when it is first needed."""

    def placeholders(self, run: Callable[[], None]) -> Placeholders:
        """Those of one step. They call `run` if their values are needed before they have been filled."""

    def resize(self, x: torch.Tensor, shape: torch.Size) -> None:
        """Make x contiguous with another shape, keeping its leading elements. Its views stay views of it."""

    def owner(self, x: torch.Tensor) -> object:
        """What `Tracking.owner` gives outside a recording."""

    def unwrapped(self, x: Any) -> Any:
        """The tensor that a `Tracking` has made x to stand for. Anything else is returned as it is."""

    def released(self, x: Any) -> Any:
        """The same for a tensor that leaves the step, unless the step has given it more than its values."""

    def tracking(self) -> Tracking:
        """The tracking for one recording."""


class Engine(Protocol):
    """Holds tensors on the adapters, and runs primitives on them one at a time."""

    name: str
    follows_budget: bool  # Whether its limit rises when other programs give memory back.
    own_operators: Set[OpOverload]  # The dispatcher reaches its kernels for these directly: views, and transfers.
    views: Views

    def attach(self) -> None:
        """Tell torch of the device, and declare the engine's own kernels. Listing the adapters must do neither."""

    def register(self, op: OpOverload, entry: Callable[..., Any]) -> None:
        """Make the dispatcher call `entry`, with no offset view, for an operator on an adapter.

        For a primitive, `execute` still runs the engine's kernel.
        """

    def install(self) -> None:
        """Apply the patches to torch that only this engine needs, on top of those of `torch_patches`."""

    def adapter_count(self) -> int:
        """How many adapters there are, with those that cannot be opened."""

    def open(self, index: int) -> str:
        """Open an adapter, and give its name. A `NoAdapterError` says why it cannot be, and the remedy."""

    def has_float64(self, index: int) -> bool:
        """Whether an open adapter's shaders can compute in float64."""

    def target(self, device: torch.device) -> Target:
        """The sizes that suit an adapter."""

    def identity(self) -> str:
        """What tells this build of the engine from others, for the keys of caches."""

    def is_dry_run(self) -> bool:
        """Whether kernels are being skipped, so that results and times mean nothing."""

    def execute(self, op: OpOverload, args: tuple, kwargs: dict) -> Any:
        """Queue the eager kernel of a primitive. An error is left as it comes: `runtime.recovery` explains it."""

    def reading(self) -> AbstractContextManager[None]:
        """A block to put around a read-back, so that one which fails halfway corrupts no memory of the host's."""

    def is_lost(self, device: torch.device) -> bool:
        """Wait for an adapter's work, and say whether the adapter has stopped answering."""

    def memory_stats(self, index: int) -> MemoryStats:
        """An open adapter's memory figures."""

    def memory_peaks(self, index: int, reset: bool = False) -> tuple[int | None, int | None]:
        """The most bytes that have been allocated, and reserved. `reset` starts anew, if the allocator can."""

    def memory_limit(self, index: int) -> int | None:
        """The bytes at which the allocator stops growing, if it has such a limit."""

    def trim(self, device: torch.device) -> None:
        """Give the driver back the freed memory that the queue is done with, as far as the allocator can."""

    def require_lists(self) -> None:
        """Raise `Refused`, unless command lists can work on this engine's tensors."""

    def region(self, x: torch.Tensor) -> Region:
        """The whole allocation that a plain tensor views. It is x's while x or a view of it lives."""

    def open_queue(self, device: torch.device, execute: Runner) -> Queue:
        """The queue in which command lists run in order with eager work. It runs its own kernels by `execute`."""

    def directml_library(self) -> Path:
        """The DirectML library with which command lists compile their operators."""
