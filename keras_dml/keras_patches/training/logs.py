"""Reads a step's logs back together, and lets the device run ahead of the callbacks that can wait.

Keras reads each metric by itself after every step, from a pool of threads, and every read waits for the GPU to drain.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

import keras
import torch
from keras.src.callbacks.callback_list import CallbackList
from keras.src.utils import python_utils
from torch import Tensor

from keras_dml import torch_compat
from keras_dml.keras_patches import versions
from keras_dml.keras_patches.fast_paths import core, fast_path, is_open
from keras_dml.patching import Function, patch
from keras_dml.runtime import native
from keras_dml.tensors import checks, constants, memory

# Callbacks that can wait hear of a step after at most this long, or this many steps.
_PATIENCE = 0.1
_BACKLOG = 16


class _LogState(threading.local):
    in_step = False


_thread = _LogState()


@patch(
    versions.trainer_class(),
    *versions.LOOPS,
    why="It reads its own results, so its checks can wait even among threads.",
)
def _loop(original: Function, *args: Any, **kwargs: Any) -> Any:
    with checks.deferring():
        return original(*args, **kwargs)


@patch(core.Variable, "_direct_assign", why="In a loop that reads its own results, a gate saves a read-back.")
def _assign(original: Function, variable: keras.Variable, value: Any) -> None:
    old = variable._value
    can_gate = checks.any_pending() and checks.is_deferring() and not native.thread.tracer
    if not (can_gate and native.is_dml(old) and native.is_dml(value)) or (gate := checks.gate(old.device)) is None:
        return original(variable, value)
    with torch.no_grad():
        checks.ungated(lambda: original(variable, torch.where(gate, value, old)))


@patch(python_utils, "pythonify_logs", why="It reads each log by itself, and swallows any error.", aliases="keras")
def _pythonify(original: Function, logs: Any) -> Any:
    if not is_open():
        return original(logs)
    if _thread.in_step:
        return _flattened(logs)
    return original(_replace(fetched([logs])[0], lambda x: core.convert_to_numpy(x) if native.is_dml(x) else x))


def _flattened(logs: dict[str, Any]) -> dict[str, Any]:
    parts = (_flattened(value) if isinstance(value, dict) else {name: value} for name, value in sorted(logs.items()))
    return {name: value for part in parts for name, value in part.items()}


if versions.reads_metrics_in_step():

    @patch(versions.trainer_class(), "compute_metrics", why="It reads the metrics back inside the step.")
    def _keeping_tensors(original: Function, *args: Any, **kwargs: Any) -> Any:
        before = _thread.in_step
        _thread.in_step = True
        try:
            return original(*args, **kwargs)
        finally:
            _thread.in_step = before


def _is_scalar(value: Any) -> bool:
    return native.is_dml(value) and value.dim() == 0 and value.dtype in (torch.float32, torch.float16)


def _replace(logs: object, function: Callable[[Any], Any]) -> Any:
    if isinstance(logs, dict):
        return {name: _replace(value, function) for name, value in logs.items()}
    return function(logs.value if isinstance(logs, keras.Variable) else logs)


def fetched(all_logs: list[Any]) -> list[Any]:
    """The logs with their scalars as Python floats, for one read-back."""
    values: list[Any] = []
    for logs in all_logs:
        _replace(logs, values.append)
    if not (scalars := list(filter(_is_scalar, values))):
        return all_logs
    device = scalars[0].device
    status = [checks.status(device)] if checks.is_pending(device) else []
    with torch.no_grad():
        values = memory.fetch(torch.cat([x.float().view(1) for x in scalars + status])).tolist()
    checks.settle(device, has_passed=values[-1] == 0)
    following = iter(values)
    return [_replace(logs, lambda x: next(following) if _is_scalar(x) else x) for logs in all_logs]


def _as_it_is_now(x: Any) -> Any:
    """A log that the next step will not change. It may have been a metric's own variable, or a view of it."""
    is_written = isinstance(x, Tensor) and (x.is_inference() or torch_compat.version_of(x))
    return x.detach().clone() if is_written or isinstance(x, torch.nn.Parameter) else x


def _reads_outputs(callback: keras.callbacks.Callback) -> bool:
    is_bar = type(callback) is keras.callbacks.ProgbarLogger
    return not is_bar and not python_utils.is_default(callback.on_predict_batch_end)


@fast_path(CallbackList, "_async_dispatch", why="Its threads would wait for the device after every step.")
def _defer(callbacks: CallbackList, method: Callable[..., None], batch: int, logs: object) -> None:
    if method.__name__ == "_on_predict_batch_end" and not any(map(_reads_outputs, callbacks.callbacks)):
        logs = {}  # They are the predictions, which would be read back twice.
    vars(callbacks).setdefault("_deferred", []).append((time.monotonic(), method, batch, _replace(logs, _as_it_is_now)))


@patch(
    CallbackList,
    *("on_train_batch_begin", "on_test_batch_begin", "on_predict_batch_begin"),
    why="Deferred logs are due once the next batch has been uploaded, while the device was busy with the last.",
)
def _begin(original: Function, callbacks: CallbackList, *args: Any, **kwargs: Any) -> None:
    if waiting := getattr(callbacks, "_deferred", None):
        since, _, batch, _ = waiting[0]
        # The first batch is delivered at once, so that the progress bar appears.
        if len(waiting) >= _BACKLOG or time.monotonic() - since > _PATIENCE or not batch:
            _deliver(callbacks)
    original(callbacks, *args, **kwargs)


@patch(CallbackList, "_flush_futures", why="Deferred logs are due at the end of an epoch.")
def _flush(original: Function, callbacks: CallbackList) -> None:
    _deliver(callbacks)
    original(callbacks)


def _deliver(callbacks: CallbackList) -> None:
    waiting = vars(callbacks).pop("_deferred", [])
    all_logs = [logs for _, _, _, logs in waiting]
    if waiting and not any(all_logs) and is_open():  # The host must not run ahead, and errors must show.
        fetched([constants.scalar(0, torch.float32, torch.device(core.get_device()))])
    for (_, method, batch, _), logs in zip(waiting, fetched(all_logs), strict=True):
        method(batch, logs)
