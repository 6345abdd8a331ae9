"""`ops.cond` without reading its condition back, where Keras's own branches have no effects: both run."""

from collections.abc import Callable
from typing import Any

import torch
from keras import tree

from keras_dml.keras_patches.fast_paths import TensorLike, core, fast_path
from keras_dml.runtime import native

_WITHOUT_EFFECTS = {
    "keras.src.layers.normalization.spectral_normalization",
    "keras.src.losses.losses",
    "keras.src.optimizers.schedules.learning_rate_schedule",
}


@fast_path("core", "cond", why="It reads its condition back, in schedules and hinge losses too.")
def cond(pred: TensorLike, true_fn: Callable[[], Any], false_fn: Callable[[], Any]) -> Any:
    known = all(
        getattr(branch, "__globals__", {}).get("__name__") in _WITHOUT_EFFECTS for branch in (true_fn, false_fn)
    )
    if not known or not native.is_dml(pred):
        return NotImplemented
    otherwise = false_fn()  # The true branch of CosineDecayRestarts changes a tensor in place, so it goes last.
    return tree.map_structure(lambda *pair: torch.where(pred, *map(core.convert_to_tensor, pair)), true_fn(), otherwise)
