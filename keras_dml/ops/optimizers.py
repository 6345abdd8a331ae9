"""The updates of torch's optimizers with `fused=True`. Whether to skip one is decided on the device."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from keras_dml.dispatch.registry import kernel
from keras_dml.ops.division import rough
from keras_dml.runtime.native import aten

_NOTE = "A formula for each tensor, which a recorded step fuses."


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype is torch.float16 else x


class _Step:
    """What a `GradScaler` asks of an update."""

    def __init__(self, maximize: bool, grad_scale: Tensor | None = None, found_inf: Tensor | None = None) -> None:
        self._maximize = maximize
        self._scale = grad_scale
        self._skips = None if found_inf is None else found_inf.reshape(()) == 1

    def store(self, target: Tensor, value: Tensor) -> Tensor:
        target.copy_(value if self._skips is None else torch.where(self._skips, _wide(target), value))
        return value

    def gradients(self, grads: Sequence[Tensor]) -> Iterator[Tensor]:
        for grad in grads:
            value = _wide(grad) if self._scale is None else self.store(grad, _wide(grad) / self._scale.reshape(()))
            yield -value if self._maximize else value


def _corrections(steps: Tensor, decay: float) -> Tensor:
    return -(steps * math.log(decay)).expm1() if decay else torch.ones_like(steps)


@rough
def _adam(is_decoupled: bool, weights: list[Tensor], grads: list[Tensor], *state: list[Tensor], **given: Any) -> None:
    (means, squares, largest, steps) = state
    rate = given.pop("lr")
    decay = given.pop("weight_decay")
    first, second, epsilon, amsgrad = map(given.pop, ("beta1", "beta2", "eps", "amsgrad"))
    if not weights:
        return
    step = _Step(**given)
    counts = torch.stack([x.reshape(()) for x in steps]).to(weights[0].device)
    sizes = rate / _corrections(counts, first)
    roots = _corrections(counts, second).sqrt()
    for at, grad in enumerate(step.gradients(grads)):
        weight = _wide(weights[at])
        if decay:
            weight, grad = (weight * (1 - rate * decay), grad) if is_decoupled else (weight, grad + weight * decay)
        mean = step.store(means[at], _wide(means[at]) * first + grad * (1 - first))
        square = step.store(squares[at], _wide(squares[at]) * second + grad * grad * (1 - second))
        if amsgrad:
            square = step.store(largest[at], torch.maximum(_wide(largest[at]), square))
        step.store(weights[at], weight - sizes[at] * mean / (square.sqrt() / roots[at] + epsilon))


for _packet in (aten._fused_adam_, aten._fused_adamw_):
    kernel(_packet.default, _packet.tensor_lr, raw=True, note=_NOTE)(
        functools.partial(_adam, _packet is aten._fused_adamw_)
    )


@kernel(aten._fused_sgd_.default, aten._fused_sgd_.tensor_lr, raw=True, note=_NOTE)
def sgd(weights: list[Tensor], grads: list[Tensor], velocities: list[Tensor], **given: Any) -> None:
    names = "lr", "weight_decay", "momentum", "dampening", "nesterov", "is_first_step"
    rate, decay, momentum, dampening, nesterov, is_first = map(given.pop, names)
    step = _Step(**given)
    for at, grad in enumerate(step.gradients(grads)):
        weight = _wide(weights[at])
        grad = grad + weight * decay if decay else grad
        if momentum:
            velocity = grad if is_first else _wide(velocities[at]) * momentum + grad * (1 - dampening)
            grad = grad + velocity * momentum if nesterov else velocity
            step.store(velocities[at], velocity)
        step.store(weights[at], weight - rate * grad)
