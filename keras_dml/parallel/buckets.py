"""Sums gradients over the workers, in buckets. A recording keeps the sending and the receiving as instructions."""

import collections
import functools
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from keras_dml import torch_compat
from keras_dml.executors import lockstep
from keras_dml.parallel import job
from keras_dml.primitives import movement
from keras_dml.primitives.base import Primitive
from keras_dml.runtime import native
from keras_dml.tensors import checks, memory

_BUCKET = 1 << 22  # In elements.
GRADIENTS = "exchange gradients"
_purposes: dict[int, str] = {}  # By an exchange's check.
_pending: collections.deque[tuple[Tensor, Any]] = collections.deque()
counts: collections.Counter[str] = collections.Counter()  # Of the exchanges so far, by purpose.
_purpose = GRADIENTS  # Of the latest.


def _send(bucket: Tensor, check: int, *, turn: Tensor) -> None:
    """The first of an exchange has a `check` of what will follow."""
    global _purpose
    if check:
        _pending.clear()
        _purpose = _purposes.get(check, GRADIENTS)
        counts[_purpose] += 1
        waiting = job.gather(f"{_purpose} (set {check:x})", lockstep.thread.is_waiting)
        lockstep.thread.was_anyone_waiting = any(waiting)
    with job.waiting(_purpose), native.raw_mode():
        host = memory.fetch(bucket) if native.is_dml(bucket) else bucket
        _pending.append((host, dist.all_reduce(host, async_op=True)))


def _receive(*, out: Tensor, turn: Tensor) -> None:
    host, work = _pending.popleft()
    with job.waiting(_purpose), native.raw_mode():
        job.finish(work)
        if host is not out:
            movement.copy(host, out)


_library = torch_compat.lasting_library("keras_dml", "FRAGMENT")
_library.define("send(Tensor bucket, int check, *, Tensor(a!) turn) -> ()")
_library.define("receive(*, Tensor(a!) out, Tensor(b!) turn) -> ()")
_library.impl("send", _send, "PrivateUse1")
_library.impl("receive", _receive, "PrivateUse1")
_PRIMITIVES = [Primitive(x, getattr(torch.ops.keras_dml, x).default, is_on_host=True) for x in ("send", "receive")]


@functools.cache
def _turn(device: torch.device) -> Tensor:
    """State that every send and receive claims to write, so that no pass drops one or changes their order."""
    return torch.zeros(2, dtype=torch.float32, device=device)


def partition(sizes: Sequence[int]) -> Iterator[list[int]]:
    """The places of each bucket's members. The last layers come first, as their gradients do."""
    members: list[int] = []
    total = 0
    for place in reversed(range(len(sizes))):
        if members and total + sizes[place] > _BUCKET:
            yield members
            members = []
            total = 0
        members.append(place)
        total += sizes[place]
    yield members


class Buckets:
    """Flat buffers for gradients like these. They are made before a step is recorded, and serve all its replays."""

    def __init__(self, like: Sequence[Tensor], name: str, purpose: str = GRADIENTS) -> None:
        self._shapes = [x.shape for x in like]
        device = like[0].device
        self._members = list(partition([x.numel() for x in like]))
        dtype = torch.float64 if any(x.dtype is torch.float64 for x in like) else torch.float32
        sizes = (max(sum(like[at].numel() for at in each), 2) for each in self._members)  # No upload has one element.
        self._flats = [torch.zeros(size, dtype=dtype, device=device) for size in sizes]
        self._check = zlib.crc32(repr((name, self._shapes)).encode()) | 1
        self._turn = _turn(device)
        _purposes[self._check] = purpose
        self._send: Any
        self._receive: Any
        self._send, self._receive = _PRIMITIVES if native.is_dml(self._turn) else (_send, _receive)

    @torch.no_grad()
    def summed(self, grads: Sequence[Tensor], share: Tensor) -> list[Tensor]:
        """The sums of each worker's gradients times its share. They are views, which the next call overwrites.

        The other workers wait for these even after a failed check, so they are not gated.
        """
        return checks.ungated(lambda: self._summed(grads, share))

    def _summed(self, grads: Sequence[Tensor], share: Tensor) -> list[Tensor]:
        for number, (flat, members) in enumerate(zip(self._flats, self._members, strict=True)):
            joined = torch.cat([grads[at].reshape(-1).to(flat.dtype) for at in members])
            flat[: len(joined)].copy_(torch.where(share > 0, joined * share, 0.0))
            self._send(flat, 0 if number else self._check, turn=self._turn)
        sums: dict[int, Tensor] = {}
        for flat, members in zip(self._flats, self._members, strict=True):
            self._receive(out=flat, turn=self._turn)
            ends = itertools.pairwise(itertools.accumulate((self._shapes[at].numel() for at in members), initial=0))
            sums |= {at: flat[a:b].view(self._shapes[at]) for at, (a, b) in zip(members, ends, strict=True)}
        return [sums[at].to(grad.dtype) for at, grad in enumerate(grads)]


@torch.no_grad()
def broadcast(tensors: Sequence[Tensor], group: Any = None) -> None:
    """Give every worker the first one's values, in few messages."""
    first = dist.get_global_rank(group, 0) if group else 0
    for dtype in dict.fromkeys(x.dtype for x in tensors):
        alike = [x for x in tensors if x.dtype is dtype]
        for members in partition([x.numel() for x in alike]):
            parts = [alike[at] for at in members]
            is_source = dist.get_rank() == first
            hosts = [x.cpu() if is_source else torch.empty(x.shape, dtype=dtype, device="cpu") for x in parts]
            flat = torch.cat([x.reshape(-1) for x in hosts])
            with job.waiting("share their weights"):
                job.finish(dist.broadcast(flat.view(torch.uint8), first, group, async_op=True))
            for x, part in () if is_source else zip(parts, flat.split([x.numel() for x in parts]), strict=True):
                x.copy_(part.view(x.shape))
