"""Lets a failure in a model's first step reach the user as itself, and leave the model fit for another try."""

import functools
from typing import Any

import keras
from keras.src.optimizers.base_optimizer import BaseOptimizer

from keras_dml.jit import policy
from keras_dml.keras_patches import versions
from keras_dml.keras_patches.training import batch_advice, jit_compile
from keras_dml.patching import Function, patch
from keras_dml.runtime import errors


@patch(versions.trainer_class(), "_symbolic_build", why="It reports any error as a model that cannot be built.")
def _build(original: Function, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    unbuilt = [(each, len(each._variables)) for each in _optimizers(model) if not each.built]
    try:
        return original(model, *args, **kwargs)
    except BaseException as error:
        for optimizer, count in unbuilt:
            _unbuild(optimizer, count)
        first_batch = functools.partial(_first_batch, *args, **kwargs)
        eagerness = None if policy.effective_mode(jit_compile.mode(model)) else policy.TURNED_OFF
        if type(error) is RuntimeError and isinstance(error.__context__, errors.FAILURES):
            batch_advice.note_batch(error.__context__, first_batch, eagerness)
            raise error.__context__ from None
        batch_advice.note_batch(error, first_batch, eagerness)
        raise


def _first_batch(iterator: Any = None, data_batch: Any = None) -> Any:
    if data_batch is not None:
        return data_batch
    iterator.reset()
    return next(iter(iterator))[2][0]


def _optimizers(model: keras.Model) -> list[Any]:
    outer = getattr(model, "optimizer", None)
    return [each for each in (outer, getattr(outer, "inner_optimizer", None)) if isinstance(each, BaseOptimizer)]


def _unbuild(optimizer: keras.Optimizer, count: int) -> None:
    """Undo a failed build. An optimizer calls itself built too early, and would go on with half of its state."""
    for variable in optimizer._variables[count:]:
        optimizer._tracker.untrack(variable)
    optimizer.built = False
