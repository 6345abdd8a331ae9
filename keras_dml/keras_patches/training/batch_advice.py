"""Adds to a step's out-of-memory error how much the step needs, and what batch would fit."""

import bisect
import contextlib
import gc
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import keras
import torch

from keras_dml import engines
from keras_dml.compiler.record import tracing
from keras_dml.keras_patches import versions
from keras_dml.keras_patches.fast_paths import core, on_adapter
from keras_dml.keras_patches.training import footprint
from keras_dml.patching import Function, patch
from keras_dml.runtime import pool, recovery, usage

_BATCH = "_failed_batch"


def note_batch(error: BaseException, get: Callable[[], Any]) -> None:
    """Tell the loop that an error will pass through how to get the batch that caused it."""
    if isinstance(error, torch.OutOfMemoryError):
        vars(error)[_BATCH] = get


@patch(versions.trainer_class(), *versions.LOOPS, why="Running out of memory must say what batch would fit.")
def _loop(original: Function, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(model, *args, **kwargs)
    except torch.OutOfMemoryError as error:
        with contextlib.suppress(Exception):  # The error stands as it is.
            if _BATCH in vars(error):
                advice = _advice(error, model, training=original.__name__ in versions.TRAINING_LOOPS)
                error.args = (f"{error}\n{advice}",) if advice else error.args
        raise


def _advice(error: BaseException, model: keras.Model, training: bool) -> str | None:
    get = vars(error).pop(_BATCH)
    if not on_adapter() or tracing.is_busy() or recovery.lost:
        return None
    device = torch.device(core.get_device())
    _clear_frames(error)
    _reclaim(device)
    batch = get()
    rows = footprint.batch_size(batch)
    sample = footprint.first_rows(batch, max(footprint.ROWS))
    del get, batch
    engines.current().is_lost(device)  # It waits for the queue, which holds the batch.
    stats = usage.measure(device.index or 0)
    offered = usage.limit(device.index or 0) or stats["budget"] or stats["total"]
    if not offered:
        return None
    grown = footprint.growth(model, sample, training)
    _reclaim(device)
    own, others = _fixed(model, training, stats["allocated"])
    held = f"{'the weights, their gradients and the optimizer' if training else 'the weights'} take {_about(own)}"
    held += f", and other tensors {_about(others)}" if others > offered // 20 else ""
    if grown is None:
        return f"Not even one sample fits: the adapter offers {usage.in_units(offered)}, and of that {held}."

    def need(rows: int) -> float:
        return own + others + grown.at(rows).need(training)

    def is_too_many(rows: int) -> bool:
        return need(rows) > offered or grown.at(rows).largest > engines.current().target(device).max_buffer_bytes

    figures = (
        f"With a batch of {rows}, {'training' if training else 'this step'} needs {_about(need(rows))}, of which "
        f"{held}. The adapter offers {usage.in_units(offered)}."
    )
    if not is_too_many(rows):  # The cause is one that the estimate does not see.
        return None if rows == 1 else f"{figures} That should have been enough, so try batch_size={rows // 2}."
    if fitting := bisect.bisect(range(1, rows), False, key=is_too_many):
        return f"{figures} batch_size={fitting} should fit."
    return f"{figures} Probably not even one sample fits: it needs {_about(need(1))}."


def _clear_frames(error: BaseException | None) -> None:
    """Clear the frames of an error's traceback, which hold the failed step's tensors."""
    seen: set[FrameType] = set()
    while error is not None:
        for innermost, _ in traceback.walk_tb(error.__traceback__):
            frame: FrameType | None = innermost
            with contextlib.suppress(RuntimeError):  # From here on they are still running.
                while frame and frame not in seen:  # Keras takes its own out of the traceback.
                    seen.add(frame)
                    frame.clear()
                    frame = frame.f_back
        error = error.__context__ if isinstance(error.__context__, torch.OutOfMemoryError) else None


def _reclaim(device: torch.device) -> None:
    """Make the memory of dead tensors fit for use, at any size."""
    gc.collect()
    pool.drain(device)


def _fixed(model: keras.Model, training: bool, allocated: int | None) -> tuple[int, int]:
    """What a step needs whatever its batch: for the model's own state, and for the process's other tensors."""
    optimizer = getattr(model, "optimizer", None)
    weights = footprint.size_of(model.variables)
    grads = sum(x.grad.nbytes for x in model.parameters() if x.grad is not None)
    present = weights + grads + (footprint.size_of(optimizer.variables) if optimizer else 0)
    if not training:
        return weights, max(allocated or 0, present) - weights
    sizes = [footprint.size_of([x]) for x in model.trainable_variables]
    update = sum(sizes) + 2 * max(sizes, default=0)
    return weights + update + footprint.optimizer_state(model), max((allocated or 0) - present, 0)


def _about(size: float) -> str:
    return f"about {usage.in_units(round(size))}"
