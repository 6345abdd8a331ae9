"""Keras's update rules, over flat buffers. Each gives the slots that it needs, and a function for the change.

They work in place where they can: each new flat tensor adds the size of the model to the peak of memory.
"""

import math
import sys
from collections.abc import Callable
from typing import Any, Protocol

import keras
import numpy as np
import torch
from keras.src.backend.torch.optimizers import (
    torch_adadelta,
    torch_adagrad,
    torch_adam,
    torch_adamw,
    torch_lion,
    torch_rmsprop,
    torch_sgd,
)
from torch import Tensor

from keras_dml.keras_patches.fast_paths import core
from keras_dml.ops import reusing
from keras_dml.ops.indexing import take
from keras_dml.tensors import constants


class Slots(Protocol):
    def __getitem__(self, name: str) -> Tensor: ...
    def store(self, name: str, value: Tensor) -> Tensor: ...
    def blend(self, name: str, decay: float, term: Tensor) -> Tensor: ...


Change = Callable[[Tensor, Slots], Tensor]
Rule = Callable[[Any, Tensor], tuple[list[str], Change]]


def _average(slots: Slots, name: str, value: Tensor, decay: float) -> Tensor:
    return slots.blend(name, decay, value * (1 - decay))


def _settling_time(optimizer: keras.Optimizer) -> int:
    """After how many steps Adam's bias corrections round to 1."""
    slowest = float(np.float32(max(optimizer.beta_1, optimizer.beta_2, 0.5)))
    return math.ceil(-18 / math.log(slowest)) if slowest < 1 else sys.maxsize


def _adam(optimizer: keras.Optimizer, rate: Tensor) -> tuple[list[str], Change]:
    betas = (optimizer.beta_1, optimizer.beta_2)

    def corrections() -> Tensor:  # Taken on the host, as a GPU's power is poor near 1.
        steps = torch.arange(1, _settling_time(optimizer) + 1, dtype=torch.float32, device="cpu")
        first, second = (1 - torch.tensor(beta, dtype=torch.float32, device="cpu") ** steps for beta in betas)
        return -second.sqrt() / first

    table = constants.table(("betas", betas), rate.device, corrections)
    done = core.cast(optimizer.iterations, "int32")
    alpha = rate * take(table, 0, done.clamp_max(len(table) - 1).view(1))

    def change(grad: Tensor, slots: Slots) -> Tensor:
        term = grad * (1 - betas[0])
        momentum = slots.blend("_momentums", betas[0], term)
        velocity = slots.blend("_velocities", betas[1], term.mul_(grad).mul_((1 - betas[1]) / (1 - betas[0])))
        if optimizer.amsgrad:
            velocity = slots.store("_velocity_hats", torch.maximum(slots["_velocity_hats"], velocity))
        root = reusing.sqrt(velocity, over=term).add_(optimizer.epsilon)
        return reusing.div(momentum, root, over=root).mul_(alpha)

    return ["_momentums", "_velocities", *["_velocity_hats"] * bool(optimizer.amsgrad)], change


def _sgd(optimizer: keras.Optimizer, rate: Tensor) -> tuple[list[str], Change]:
    descent = -rate

    def change(grad: Tensor, slots: Slots) -> Tensor:
        step = grad * descent
        if not optimizer.momentum:
            return step
        momentum = slots.blend("momentums", optimizer.momentum, step)
        return step + momentum * optimizer.momentum if optimizer.nesterov else momentum

    return ["momentums"] * bool(optimizer.momentum), change


def _rmsprop(optimizer: keras.Optimizer, rate: Tensor) -> tuple[list[str], Change]:
    def change(grad: Tensor, slots: Slots) -> Tensor:
        spread = _average(slots, "_velocities", grad * grad, optimizer.rho) + optimizer.epsilon
        if optimizer.centered:
            spread = spread - _average(slots, "_average_gradients", grad, optimizer.rho).square()
        step = grad * rate / spread.sqrt()
        return -(slots.blend("_momentums", optimizer.momentum, step) if optimizer.momentum else step)

    optional = ["_average_gradients"] * bool(optimizer.centered) + ["_momentums"] * bool(optimizer.momentum)
    return ["_velocities", *optional], change


def _lion(optimizer: keras.Optimizer, rate: Tensor) -> tuple[list[str], Change]:
    def change(grad: Tensor, slots: Slots) -> Tensor:
        direction = (slots["_momentums"] * optimizer.beta_1 + grad * (1 - optimizer.beta_1)).sign()
        _average(slots, "_momentums", grad, optimizer.beta_2)
        return direction * -rate

    return ["_momentums"], change


def _adagrad(optimizer: keras.Optimizer, rate: Tensor) -> tuple[list[str], Change]:
    def change(grad: Tensor, slots: Slots) -> Tensor:
        total = slots.store("_accumulators", slots["_accumulators"] + grad * grad)
        return grad * -rate / (total + optimizer.epsilon).sqrt()

    return ["_accumulators"], change


def _adadelta(optimizer: keras.Optimizer, rate: Tensor) -> tuple[list[str], Change]:
    def change(grad: Tensor, slots: Slots) -> Tensor:
        spread = (_average(slots, "_accumulated_grads", grad * grad, optimizer.rho) + optimizer.epsilon).sqrt()
        step = (slots["_accumulated_delta_vars"] + optimizer.epsilon).sqrt().mul_(grad) / spread
        _average(slots, "_accumulated_delta_vars", step * step, optimizer.rho)
        return step.mul_(-rate)

    return ["_accumulated_grads", "_accumulated_delta_vars"], change


RULES: dict[type, Rule] = {
    torch_adam.Adam: _adam,
    torch_adamw.AdamW: _adam,
    torch_sgd.SGD: _sgd,
    torch_rmsprop.RMSprop: _rmsprop,
    torch_lion.Lion: _lion,
    torch_adagrad.Adagrad: _adagrad,
    torch_adadelta.Adadelta: _adadelta,
}
_SETTINGS = ("beta_1", "beta_2", "epsilon", "rho", "momentum", "weight_decay", "ema_momentum")


def has_rule(optimizer: keras.Optimizer) -> bool:
    plain = all(isinstance(getattr(optimizer, name, None), (int, float, type(None))) for name in _SETTINGS)
    rule = RULES.get(type(optimizer)) if plain else None
    return rule is not None and (rule is not _adam or _settling_time(optimizer) <= 1 << 21)
