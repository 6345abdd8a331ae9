"""The interface through which a library of models, such as Keras, says what there is to guard."""

from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from keras_dml.jit.state.bookkeeping import Bookkeeping

TORCH_OPTIMIZERS = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
chosen_device: Callable[[], torch.device | None] = lambda: None  # noqa: E731  # The decorator sets it.


class Layer(Protocol):
    """A part of a model that collects extra losses during a call. A replay puts them back."""

    _losses: list[Tensor]


class Framework:
    """What plain torch needs guarded. A library overrides what differs, and puts an instance in `current`."""

    layers: tuple[type, ...] = ()  # The classes that are a `Layer`.
    variables: tuple[type, ...] = ()  # The classes that keep a model's tensor in `_value`.
    parts: tuple[type, ...] = TORCH_OPTIMIZERS  # The classes that belong to a model, though they cannot be called.
    modules: tuple[type, ...] = (torch.nn.Module,)  # The callable classes that `keras_dml.jit` guards.
    constants: tuple[type, ...] = ()  # The classes of whose instances only the identity counts.
    bookkeeping: type[Bookkeeping] = Bookkeeping

    def device(self) -> torch.device:
        """Where this thread computes."""
        return chosen_device() or torch.device("cpu")

    def to_tensor(self, x: np.ndarray) -> Tensor:
        """A copy of an array on that device. Adapters compute in float32, and torch has little for uint32."""
        dtype = {"float64": "float32", "uint32": "int64"}.get(x.dtype.name, x.dtype.name)
        return torch.from_numpy(np.array(x, dtype)).to(self.device())

    def allows_replay(self) -> bool:
        """Whether this thread computes on an adapter, and is in no scope that changes what a call does."""
        return self.device().type != "cpu"

    def settings(self) -> Hashable:
        """The library's global settings, which a recording has built in."""
        return self.device()

    def supports_jit(self, layers: Sequence[Layer]) -> bool:
        """Whether all of these allow recording."""
        return True


current = Framework()
