"""Averages gradients as they enter an optimizer: before clipping and the loss scaler's test, so all take one step."""

import threading
import weakref
from typing import Any

import keras
from keras.src.optimizers.base_optimizer import BaseOptimizer
from torch import Tensor

from keras_dml.keras_patches.distribution import steps
from keras_dml.keras_patches.distribution.joining import is_parallel
from keras_dml.keras_patches.fast_paths import core
from keras_dml.parallel import buckets
from keras_dml.patching import Function, patch
from keras_dml.runtime import native


class _Thread(threading.local):
    is_applying = False


_thread = _Thread()
_buckets: weakref.WeakKeyDictionary[Any, dict[tuple, buckets.Buckets]] = weakref.WeakKeyDictionary()
_WHY = "Every worker must apply the same gradients."


@patch(BaseOptimizer, "apply", why=_WHY)
@patch(keras.optimizers.LossScaleOptimizer, "apply", why=_WHY)
def _apply(original: Function, optimizer: keras.Optimizer, grads: Any, trainable_variables: Any = None) -> Any:
    if _thread.is_applying or not is_parallel():
        return original(optimizer, grads, trainable_variables)
    if not steps.current() and optimizer not in _buckets:  # A hand-written loop, whose weights may differ by worker.
        buckets.broadcast([x.value for x in trainable_variables or optimizer._trainable_variables])
    _thread.is_applying = True
    try:
        return original(optimizer, _averaged(optimizer, list(grads)), trainable_variables)
    finally:
        _thread.is_applying = False


def _averaged(optimizer: keras.Optimizer, grads: list[Any]) -> list[Tensor | None]:
    given = {at: core.convert_to_tensor(grad) for at, grad in enumerate(grads) if grad is not None}
    if not (present := list(given.values())):
        return grads
    known, key = _buckets.setdefault(optimizer, {}), tuple((at, x.shape, x.dtype, x.device) for at, x in given.items())
    if key not in known:
        if listener := native.thread.listener:
            listener.refuse("its optimizer is given other gradients from step to step")
        known[key] = buckets.Buckets(present, repr(list(given)))
    means = dict(zip(given, known[key].summed(present, steps.share(present[0].device)), strict=True))
    return [means.get(at) for at in range(len(grads))]
