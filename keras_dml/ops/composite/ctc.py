"""The CTC loss. Its forward and backward variables advance in one loop, and the lengths stay on the device."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from keras_dml.dispatch.registry import kernel
from keras_dml.ops import bounds
from keras_dml.ops.losses import MEAN, reduced
from keras_dml.runtime import native
from keras_dml.runtime.native import aten
from keras_dml.tensors import constants


def _reversed(x: Tensor, axis: int, lengths: Tensor) -> Tensor:
    """Each sample's first `lengths` entries, backwards. The samples are along axis 1 of three."""
    places = constants.iota(x.shape[axis], x.device).view([-1 if each == axis else 1 for each in range(3)])
    return x.gather(axis, (lengths[:, None] - 1 - places).clamp_min(0).expand(x.shape))


def _paths(emitted: Tensor, labels: Tensor) -> Tensor:
    """The logarithm of the probability of being in each state at each time, that time's own factor included."""
    differs = functional.pad((labels[:, 2:] != labels[:, :-2]).float(), (2, 0))
    barriers = functional.pad(differs[..., None].log(), (0, 2))  # For coming from two states back, one, and none.
    now = emitted[0].masked_fill(constants.iota(labels.shape[1], labels.device) > 1, -math.inf)
    found = [now]
    for row in emitted[1:]:
        before = functional.pad(now, (2, 0), value=-math.inf).unfold(1, 3, 1)
        found.append(now := (before + barriers).logsumexp(2) + row)
    return torch.stack(found)


class _Ctc(torch.autograd.Function):
    """The CTC loss with its gradient, which, like torch's, takes the input to be a log-softmax."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, labels: Tensor, times: Tensor, states: Tensor, zero_infinity: bool) -> Tensor:
        (steps, count, _) = x.shape
        width = labels.shape[1]
        is_state = constants.iota(width, x.device) < states[:, None]
        emitted = x.gather(2, labels.expand(steps, count, width)).masked_fill(~is_state, -math.inf)

        def turned(values: Tensor) -> Tensor:
            return _reversed(_reversed(values, 0, times), 2, states).masked_fill(~is_state, -math.inf)

        if ctx.needs_input_grad[0]:
            both = torch.cat([emitted, turned(emitted)], 1), torch.cat([labels, _reversed(labels[None], 2, states)[0]])
            ahead, behind = _paths(*both).chunk(2, 1)
        else:
            ahead = _paths(emitted, labels)
        last = ahead.gather(0, (times - 1).clamp_min(0)[None, :, None].expand(1, count, width))[0]
        is_end = is_state & (constants.iota(width, x.device) >= states[:, None] - 2)
        losses = -last.masked_fill(~is_end, -math.inf).logsumexp(1)
        losses = torch.where(times > 0, losses, torch.where(states > 1, math.inf, 0.0))
        is_dropped = (losses == math.inf) & zero_infinity
        if ctx.needs_input_grad[0]:
            shares = (ahead + turned(behind) - emitted + losses[:, None]).exp().masked_fill(~is_state, 0)
            slope = x.exp() - torch.zeros_like(x).scatter_add(2, labels.expand(steps, count, width), shares)
            is_over = constants.iota(steps, x.device)[:, None] >= times
            slope = slope.masked_fill((losses == math.inf)[:, None], math.nan)
            ctx.save_for_backward(slope.masked_fill((is_over | is_dropped)[..., None], 0))
        return losses.masked_fill(is_dropped, 0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple:
        return ctx.saved_tensors[0] * grad[:, None], None, None, None, None


@kernel(aten.ctc_loss.Tensor, aten.ctc_loss.IntList, differentiable=True, note="One loop over time, for both passes.")
def ctc_loss(
    x: Tensor, targets: Tensor, times: Any, lengths: Any, blank: int = 0, reduction: int = MEAN, zero: bool = False
) -> Tensor:
    given = [torch.as_tensor(each, device=getattr(each, "device", "cpu")) for each in (times, lengths)]
    is_plain = native.is_dml(x) and x.dim() == 3 and x.dtype is torch.float32 and 0 <= blank < x.shape[2]
    are_whole = targets.numel() and all(each.dtype in (torch.int32, torch.int64) for each in given)
    fits = is_plain and x.numel() and all(each.numel() == x.shape[1] for each in given)
    if not (fits and are_whole and (targets.dim() == 1 or targets.shape[:-1] == x.shape[1:2])):
        op = aten.ctc_loss.Tensor if isinstance(times, Tensor) else aten.ctc_loss.IntList
        return op.decompose(x, targets, times, lengths, blank, reduction, zero)
    times, lengths, targets = (each.to(x.device).long() for each in (*(y.reshape(-1) for y in given), targets))
    if targets.dim() == 1:  # They are end to end. Only the host can say how wide the longest is.
        bounds.require(lengths.sum() == len(targets), "lengths of CTC's targets that do not add up to their size")
        places = (lengths.cumsum(0) - lengths)[:, None] + constants.iota(max(int(given[1].max()), 1), x.device)
        targets = targets[places.clamp(0, len(targets) - 1)]
    are_valid = (times >= 0) & (times <= len(x)) & (lengths >= 0) & (lengths <= targets.shape[1])
    bounds.require(are_valid, "a length for CTC that is negative, or more than its tensor holds")
    targets = targets.masked_fill(constants.iota(targets.shape[1], x.device) >= lengths[:, None], blank)
    labels = functional.pad(functional.pad(targets[..., None], (1, 0), value=blank).flatten(1), (0, 1), value=blank)
    losses = _Ctc.apply(x, labels, times, 2 * lengths + 1, zero)
    return reduced(losses / lengths.clamp_min(1) if reduction == MEAN else losses, reduction)
