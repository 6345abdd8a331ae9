"""A train, test or predict function that is recorded and replayed."""

from collections.abc import Callable
from typing import Any

import keras
import torch

from keras_dml.keras_patches.training import batch_advice
from keras_dml.keras_patches.training.guards import Snapshot
from keras_dml.keras_patches.training.replayed import Replayed


class StepFunction(Replayed):
    _UNRECORDABLE = "its batches hold more than dense tensors of numbers"

    def __init__(self, model: keras.Model, step: str, eager: Callable[[Any], Any], mode: Callable[[], Any]) -> None:
        super().__init__(model, f"{model.name}.{step}", eager, mode)
        self._trains = step == "train_step"

    def __call__(self, data: Any) -> Any:
        try:
            return super().__call__(data)
        except torch.OutOfMemoryError as error:
            batch_advice.note_batch(error, iter(data).__next__)  # Keras gives a step a list of batches.
            raise

    def _before_recording(self, snapshot: Snapshot) -> None:
        """Keras would keep the old gradients until the end of the forward pass, and clear only those that exist."""
        if self._trains and not snapshot.user_code:
            for parameter in self._root.parameters():
                parameter.grad = None
