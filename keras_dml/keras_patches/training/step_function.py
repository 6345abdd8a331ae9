"""A train, test or predict function that is recorded and replayed."""

from collections.abc import Callable
from typing import Any

import keras
import torch

from keras_dml.jit import net
from keras_dml.jit.guards import Snapshot
from keras_dml.jit.policy import STEP, Mode
from keras_dml.jit.replayed import Replayed
from keras_dml.keras_patches import versions
from keras_dml.keras_patches.training import batch_advice
from keras_dml.patching import Function, patch


class StepFunction(Replayed):
    """One of a model's steps. It is given a list of batches."""

    def __init__(self, model: keras.Model, step: str, eager: Callable[..., object], mode: Callable[[], Mode]) -> None:
        super().__init__(model, f"{model.name}.{step}", eager, mode, STEP)
        self._model = model
        self._trains = step == "train_step"

    def __call__(self, data: Any) -> Any:
        try:
            return super().__call__(data)
        except torch.OutOfMemoryError as error:
            batch_advice.note_batch(error, iter(data).__next__, self.why_eager())
            raise

    def _before_recording(self, snapshot: Snapshot) -> None:
        """Clear the gradients. Keras would keep them through the forward pass, and clear only those that exist."""
        if self._trains and not snapshot.user_code:
            for parameter in self._model.parameters():
                parameter.grad = None


@patch(keras.callbacks.CallbackList, "on_epoch_begin", why="A step with the user's code is traced again after theirs.")
@patch(versions.trainer_class(), *versions.LOOPS, why="A step with the user's code is traced again after theirs.")
def _after_a_turn(original: Function, *args: Any, **kwargs: Any) -> Any:
    net.note_turn(is_long=not original.__name__.endswith("_on_batch"))
    return original(*args, **kwargs)
