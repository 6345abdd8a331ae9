"""Tries the user's code on parts and repeats of a batch, to see how its result depends on the rows."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import torch
from keras import tree
from keras.src.backend.common import masking
from torch import Tensor

from keras_dml import torch_compat
from keras_dml.keras_patches import scopes
from keras_dml.keras_patches.distribution import steps
from keras_dml.keras_patches.models.parts import Parts


def map_rows(function: Callable[[Tensor], Tensor], arguments: object) -> Any:
    """Apply a function to the tensors that have as many rows as the first, and to their masks."""
    rows = next(x.shape[:1] for x in tree.flatten(arguments) if isinstance(x, Tensor) and x.dim())

    def mapped(x: object) -> Any:
        if not isinstance(x, Tensor) or x.shape[:1] != rows:
            return x
        result = function(x)
        if (mask := masking.get_keras_mask(x)) is not None:
            masking.set_keras_mask(result, mapped(mask))
        return result

    return tree.map_structure(mapped, arguments)


def doubled(arguments: object) -> Any:
    return map_rows(lambda x: torch.cat([x, x]), arguments)


@contextlib.contextmanager
def leaving_no_trace(owner: object) -> Iterator[None]:
    """A block in which a layer, loss or metric runs on this worker alone, and keeps its state and random numbers."""
    parts = Parts(owner)
    losses = [(x._losses, list(x._losses)) for x in parts.of(keras.Layer)]
    holders = [torch_compat.own_buffers(x) for x in parts.of(torch.nn.Module)]
    buffers = [(holder, name, x) for holder in holders for name, x in holder.items() if x is not None]
    step = steps.current()
    try:
        steps.set_current(None)
        for holder, name, x in buffers:
            holder[name] = x.clone()
        with (
            torch.no_grad(),
            torch.random.fork_rng([]),
            keras.StatelessScope(),
            scopes.setting("current_call_ctx", None),
        ):
            yield
    finally:
        steps.set_current(step)
        for holder, name, x in buffers:
            holder[name] = x
        for own, before in losses:
            own[:] = before
