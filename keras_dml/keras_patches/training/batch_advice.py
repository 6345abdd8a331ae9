"""Adds to a step's out-of-memory error how much the step needs, and what batch would fit."""

import contextlib
import gc
import math
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import keras
import torch

from keras_dml import engines
from keras_dml.compiler.record import tracing
from keras_dml.executors import fitting
from keras_dml.keras_patches import versions
from keras_dml.keras_patches.fast_paths import core, on_adapter
from keras_dml.keras_patches.training import footprint
from keras_dml.patching import Function, patch
from keras_dml.runtime import pool, recovery, usage

_BATCH = "_failed_batch"
_AIM = 0.97
_NEAR = 0.9
_FULL = 0.95  # Of the room. Part of a need does not grow with the batch, so the rest may be a tenth more rows.


def note_batch(error: BaseException, get: Callable[[], Any], eagerness: str | None) -> None:
    """Tell the loop that an error will pass through how to get its batch, and why its step is eager, if it is."""
    if isinstance(error, torch.OutOfMemoryError):
        vars(error)[_BATCH] = get, eagerness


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
    get, eagerness = vars(error).pop(_BATCH)
    if not on_adapter() or tracing.is_busy() or recovery.lost:
        return None
    device = torch.device(core.get_device())
    _clear_frames(error)
    _reclaim(device)
    batch = get()
    batch = footprint.first_rows(batch, rows := footprint.batch_size(batch))
    del get
    engines.current().is_lost(device)  # It waits for the queue, which holds the batch.
    stats = usage.measure(device.index or 0)
    offered = usage.limit(device.index or 0) or stats["budget"] or stats["total"]
    if not offered:
        return None
    own, gradients, others = _fixed(model, training, stats["allocated"])
    held = f"{'the weights, their gradients and the optimizer' if training else 'the weights'} take "
    held += _about(own + gradients) + (f", and other tensors {_about(others)}" if others > offered // 20 else "")
    needs: dict[int, float] = {}

    def need(rows: int) -> float:
        with contextlib.suppress(torch.OutOfMemoryError):
            needs[rows] = footprint.of_step(model, footprint.first_rows(batch, rows), training, not eagerness)
        _reclaim(device)
        return needs.get(rows, math.inf)

    room = fitting.room(device, own).bytes if stats["allocated"] is None else offered - own - others
    fitting_rows = _largest(rows, need, room) if gradients < room else 0
    if not needs:
        return f"Not even one sample fits: the adapter offers {usage.in_units(offered)}, and of that {held}."
    whole = needs[most := max(needs)] * rows / most
    figures = (
        f"With a batch of {rows}, {'training' if training else 'this step'} needs {_about(own + others + whole)}, of "
        f"which {held}. The adapter offers {usage.in_units(offered)}."
    )
    if eagerness:
        figures += f" This step runs eagerly, and so cannot save memory by recomputing: {eagerness}."
    if fitting_rows == rows:  # The cause is one that the estimate does not see.
        return None if rows == 1 else f"{figures} That should have been enough, so try batch_size={rows // 2}."
    return f"{figures} {f'batch_size={fitting_rows} should fit' if fitting_rows else 'Not even one sample fits'}."


def _largest(rows: int, need: Callable[[int], float], room: float) -> int:
    """Nearly the largest batch that fits, or 0. Each `need` takes seconds, so it aims by proportion."""
    fits, too_many = 0, rows + 1
    while fits < _NEAR * (too_many - 1):
        if (found := need(rows)) > room:
            too_many = rows
            rows = int(rows * min(_AIM * room / found, _NEAR)) if found < math.inf else (rows + 2 * fits) // 3
        elif found > _FULL * room:
            return rows
        else:
            fits = rows
            rows = min(int(rows * _AIM * room / found), (rows + too_many) // 2)
        rows = max(min(rows, too_many - 1), fits + 1)
    return fits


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
        _cut_our_frames(error)
        error = error.__context__ if isinstance(error.__context__, torch.OutOfMemoryError) else None


def _cut_our_frames(error: BaseException) -> None:
    """End a traceback where it goes into an operator. A cleared frame still holds its function's closure."""
    entry = last = error.__traceback__
    while entry:
        if entry.tb_frame.f_globals.get("__name__", "").partition(".")[0] not in ("keras_dml", "torch"):
            last = entry
        entry = entry.tb_next
    if last:
        last.tb_next = None


def _reclaim(device: torch.device) -> None:
    """Make the memory of dead tensors fit for use, at any size."""
    gc.collect()
    recovery.reclaimers.get(device, lambda: None)()
    pool.drain(device)


def _fixed(model: keras.Model, training: bool, allocated: int | None) -> tuple[int, int, int]:
    """What a step needs whatever its batch: for the model's state, for gradients, and for other tensors."""
    optimizer = getattr(model, "optimizer", None)
    weights = footprint.size_of(model.variables)
    grads = sum(x.grad.nbytes for x in model.parameters() if x.grad is not None)
    present = weights + grads + (footprint.size_of(optimizer.variables) if optimizer else 0)
    if not training:
        return weights, 0, max(allocated or 0, present) - weights
    gradients = footprint.size_of(model.trainable_variables)
    return weights + footprint.optimizer_state(model), gradients, max((allocated or 0) - present, 0)


def _about(size: float) -> str:
    return f"about {usage.in_units(round(size))}"
