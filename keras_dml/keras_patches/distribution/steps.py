"""The step that the workers are taking together: how many rows each has, and sums over all of them."""

import functools
import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

import keras
import torch
from torch import Tensor

from keras_dml.keras_patches.training import guarding
from keras_dml.parallel import buckets, job
from keras_dml.runtime import native

_JOINS_BATCHES = "_keras_dml_joins_batches"  # An attribute of a model whose step may call `joined`.


class JointStep(NamedTuple):
    """One step of all the workers."""

    model: keras.Model
    rows: tuple[int, ...]  # By worker. One that only repeats a batch has none.
    own_rows: int  # In this worker's batch, even if that is a repeated one.
    is_uniform: bool  # Whether the workers' batches differ in nothing but their rows, so that they can be joined.
    losses: list[Tensor]  # Those that it has computed, each of which stands for all the workers' rows.

    @property
    def shares(self) -> list[float]:
        return [each / sum(self.rows) for each in self.rows]


class _CurrentStep(threading.local):
    step: JointStep | None = None  # None in callbacks, in `predict` and in hand-written loops.


class _Share:
    """This worker's part of a step's rows, on a device, where a replay reads it. Outside a step the parts are equal."""

    def __init__(self, device: torch.device) -> None:
        self.tensor = torch.zeros((), dtype=torch.float32, device=device)
        self._value = 0.0

    def update(self) -> None:
        if (value := _thread.step.shares[job.rank()] if _thread.step else 1 / job.size()) != self._value:
            self.tensor.fill_(value)
            self._value = value


_thread = _CurrentStep()
_shares: dict[torch.device, _Share] = {}


def current() -> JointStep | None:
    return _thread.step


def set_current(step: JointStep | None) -> None:
    _thread.step = step
    for each in _shares.values():
        each.update()


def _division() -> Hashable:
    """How the step's rows are divided, where that decides which tensors a recording exchanges."""
    step = _thread.step
    return step and (_JOINS_BATCHES in vars(step.model) and (step.rows, step.is_uniform),)


guarding.MORE_SETTINGS.append(_division)


def agree(purpose: str, model: keras.Model, batch: object, counts: bool = True) -> JointStep | None:
    """The next step, if any worker has a batch that counts."""
    shapes = [tuple(x.shape) for x in keras.tree.flatten(batch) if len(getattr(x, "shape", ()))]
    own_rows = shapes[0][0] if shapes else 1
    found = job.gather(purpose, (own_rows if counts else 0, tuple(shape[1:] for shape in shapes)))
    rows = tuple(each for each, _ in found)
    return JointStep(model, rows, own_rows, len({shape for _, shape in found}) == 1, []) if any(rows) else None


def share(device: torch.device) -> Tensor:
    with native.unrecorded():
        if device not in _shares:
            _shares[device] = _Share(device)
        _shares[device].update()
    return _shares[device].tensor


def inverse_share(device: torch.device) -> Tensor:
    own = share(device)
    return torch.where(own > 0, own.reciprocal(), 0.0)


@functools.lru_cache(32)
def _buckets(shapes: tuple[torch.Size, ...], dtype: torch.dtype, device: torch.device) -> buckets.Buckets:
    with native.unrecorded():
        like = [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
        return buckets.Buckets(like, "", "add up a loss")


class _Sum(torch.autograd.Function):
    """A sum over the workers. Its gradient is divided by the share by which the optimizer will weigh it."""

    @staticmethod
    def forward(ctx: Any, own_share: Tensor, *parts: Tensor) -> tuple[Tensor, ...]:
        ctx.scale = inverse_share(own_share.device)
        dtype = functools.reduce(torch.promote_types, (x.dtype for x in parts))
        exchange = _buckets(tuple(x.shape for x in parts), dtype, own_share.device)
        sums = [x.clone() for x in exchange.summed(parts, own_share.sign())]
        needs = ctx.needs_input_grad[1:]
        ctx.mark_non_differentiable(*(x for x, is_needed in zip(sums, needs, strict=True) if not is_needed))
        return tuple(sums)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[1:]
        return None, *(x * ctx.scale if is_needed else None for x, is_needed in zip(grads, needs, strict=True))


def summed(*parts: Tensor) -> tuple[Tensor, ...]:
    """Each tensor's sum over the workers that have rows, with a gradient."""
    return _Sum.apply(share(parts[0].device), *parts)


def can_join(step: JointStep) -> bool:
    """Whether `joined` may be called. A step that has asked is recorded for each division of the rows."""
    vars(step.model).setdefault(_JOINS_BATCHES, True)
    return step.is_uniform


def joined(step: JointStep, parts: list[Tensor]) -> tuple[Tensor, ...]:
    """Each tensor with the rows of all the workers, with a gradient."""
    before = sum(step.rows[: job.rank()])
    after = sum(step.rows[job.rank() + 1 :])

    def padded(x: Tensor) -> Tensor:
        if not step.rows[job.rank()]:
            return x[:1].expand(before + after, *x.shape[1:])
        start = [x.new_zeros(before, *x.shape[1:])] if before else []
        end = [x.new_zeros(after, *x.shape[1:])] if after else []
        return torch.cat([*start, x, *end])

    return summed(*map(padded, parts))
