"""The two operators of `torch.amp.GradScaler`. Neither reads anything back."""

import torch
from torch import Tensor

from keras_dml.dispatch.registry import kernel
from keras_dml.runtime.native import aten


@kernel(aten._amp_foreach_non_finite_check_and_unscale_.default, raw=True, note="Makes GradScaler work.")
def unscale_(grads: list[Tensor], found: Tensor, inverse_scale: Tensor) -> None:
    probe = torch.zeros_like(found)
    for grad in grads:
        if grad.numel():
            probe += (grad * 0).sum()  # NaN if any element is infinite or NaN.
            if grad.dtype is torch.half:  # The inverse of a large scale is zero in float16.
                grad.copy_(grad.float() * inverse_scale.view(()))
            else:
                grad.mul_(inverse_scale.view(()))
    found.masked_fill_(probe.isnan(), 1.0)


@kernel(aten._amp_update_scale_.default, note="Makes GradScaler work.")
def update_scale_(scale: Tensor, streak: Tensor, found: Tensor, growth: float, backoff: float, interval: int) -> Tensor:
    overflowed = found.view(()) != 0
    longer = streak + 1
    grown = scale * growth
    due = longer == interval
    streak.copy_(torch.where(overflowed | due, 0, longer))
    return scale.copy_(torch.where(overflowed, scale * backoff, torch.where(due & grown.isfinite(), grown, scale)))
