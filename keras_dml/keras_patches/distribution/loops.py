"""Keeps the workers in step through `fit` and `evaluate`. `predict` gives each the whole result, and needs no other."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
from keras import callbacks, tree
from keras.src.distribution import distribution_lib
from keras.src.trainers.epoch_iterator import EpochIterator

from keras_dml import weak
from keras_dml.keras_patches import scopes, versions
from keras_dml.keras_patches.distribution import added_losses, metrics, replicas, shards, steps
from keras_dml.keras_patches.distribution.joining import is_parallel, place, warn_of_sharing
from keras_dml.parallel import buckets, job
from keras_dml.patching import Function, patch

_trainer = versions.trainer_class()
_base = versions.base_trainer_class()
_WRITERS = ("BackupAndRestore", "CSVLogger", "ModelCheckpoint", "OrbaxCheckpoint", "RemoteMonitor", "TensorBoard")
_started: weak.Set[keras.Model] = weak.Set()


class _Epoch:
    """What surrounds the steps of one epoch, or the one of `train_on_batch`."""

    def __init__(self, model: keras.Model, trains: bool) -> None:
        self.state = replicas.State(model, trains)
        self._probe: added_losses.Probe | None = added_losses.Probe(model)

    def begin(self, step: steps.JointStep) -> None:
        self.state.begin_step(step.shares)
        steps.set_current(step)

    def end(self, step: steps.JointStep, is_last: bool = False) -> None:
        steps.set_current(None)
        if probe := self._probe:
            self.close()
            probe.agree()
        self.state.end_step(step.shares, is_last)

    def close(self) -> None:
        if self._probe:
            self._probe.close()
        self._probe = None


class _Loop:
    """One call of `fit` or `evaluate`."""

    def __init__(self, model: keras.Model, trains: bool, is_validation: bool) -> None:
        self.model = model
        self.trains = trains
        self.is_validation = is_validation
        self._totals = metrics.Totals(model)
        self._step: steps.JointStep | None = None
        self._logs: Any = None
        self._exchanges = buckets.counts[buckets.GRADIENTS]

    def agree_on_step(self, batch: object, counts: bool) -> bool:
        """Agree with the other workers on the next step, and tell whether there is one."""
        self._step = steps.agree("train on a batch" if self.trains else "evaluate a batch", self.model, batch, counts)
        return self._step is not None

    def begin_step(self) -> None:
        if self._step:
            _thread.epoch = _thread.epoch or _Epoch(self.model, self.trains)
            self._totals.begin_step()
            _thread.epoch.begin(self._step)

    def end_step(self, logs: object) -> Any:
        if not self._step or not _thread.epoch:
            return logs
        _thread.epoch.end(self._step)
        self._logs = self._totals.end_step(self._step.shares, logs)
        return self._logs

    def end_epoch(self, logs: object) -> Any:
        """The global logs of the last step, if there was one."""
        if not _thread.epoch:
            return logs
        if self.trains:
            if self.model.trainable_weights and buckets.counts[buckets.GRADIENTS] == self._exchanges:
                raise NotImplementedError(
                    "This train_step has not called a Keras optimizer's `apply`, where the workers average their "
                    "gradients, so each has trained alone. Use a Keras optimizer, or run without DataParallel."
                )
            _thread.epoch.state.end_epoch()
        _thread.epoch = None
        return self._logs

    def agree_to_stop(self) -> None:
        flag = "stop_training" if self.trains else "stop_evaluating"
        if any(job.gather("decide whether to go on", bool(getattr(self.model, flag)))):
            setattr(self.model, flag, True)


class _CurrentLoop(threading.local):
    loop: _Loop | None = None
    epoch: _Epoch | None = None


_thread = _CurrentLoop()


@contextmanager
def _inside(loop: _Loop | None, step: steps.JointStep | None = None) -> Iterator[None]:
    outer_loop = _thread.loop
    outer_epoch = _thread.epoch
    outer_step = steps.current()
    _thread.loop = loop
    _thread.epoch = None
    steps.set_current(step)
    try:
        yield
    finally:
        if _thread.epoch:
            _thread.epoch.close()
        _thread.loop = outer_loop
        _thread.epoch = outer_epoch
        steps.set_current(outer_step)


@patch(_trainer, "fit", "evaluate", "predict", why="The workers must stay in step.")
def _run(original: Function, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    if not is_parallel():
        return original(model, *args, **kwargs)
    if original.__name__ == "predict":
        with _inside(None):
            return original(model, *args, **kwargs)
    warn_of_sharing(job.gather(f"call {original.__name__}", place()))
    with _inside(_Loop(model, original.__name__ == "fit", bool(_thread.loop and _thread.loop.model is model))):
        results = original(model, *args, **kwargs)
    job.gather(f"return from {original.__name__}", None)  # By now worker 0 has written its files.
    return results


@patch(_trainer, "train_on_batch", why="Each worker's batch counts by its rows.")
def _train_on_batch(original: Function, model: keras.Model, x: object, *args: Any, **kwargs: Any) -> Any:
    if not is_parallel():
        return original(model, x, *args, **kwargs)
    step = steps.agree("train on a batch", model, (x, args, kwargs))
    with _inside(None, step):
        logs = original(model, x, *args, **kwargs)
        if step and _thread.epoch:
            _thread.epoch.end(step, is_last=True)
    return logs


@patch(_trainer, "make_train_function", why="`train_on_batch` must start from the same weights.")
def _make_train_function(original: Function, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    step = steps.current()
    if is_parallel() and model not in _started:
        _started.add(model)
        if step:
            replicas.copy_from_first(model)
    if step and not _thread.epoch:  # By now `train_on_batch` has built the model.
        _thread.epoch = _Epoch(model, trains=True)
        _thread.epoch.begin(step)
    return original(model, *args, **kwargs)


@patch(EpochIterator, "__init__", why="Only some releases of Keras shard data, and none copes with unequal shards.")
def _shard(original: Function, iterator: EpochIterator, x: object, *args: Any, **kwargs: Any) -> None:
    if not is_parallel():
        return original(iterator, x, *args, **kwargs)
    deals = bool(_thread.loop) and distribution_lib.distribution().auto_shard_dataset and not shards.is_sharded(x)
    source = shards.PyShard(x) if deals and isinstance(x, keras.utils.PyDataset) else x
    with scopes.setting(distribution_lib.GLOBAL_ATTRIBUTE_NAME, None):
        original(iterator, source, *args, **kwargs)
    if deals:
        iterator.data_adapter = shards.Dealt(iterator.data_adapter, _agree_on_step, source, iterator.steps_per_epoch)
        iterator.steps_per_epoch = iterator.data_adapter.steps_per_epoch
    elif _thread.loop:
        iterator.data_adapter = shards.Lockstep(iterator.data_adapter, _agree_on_step)
    if _thread.loop:
        iterator._num_batches = iterator.data_adapter.num_batches
        iterator.steps_per_execution = 1


def _agree_on_step(batch: object, counts: bool) -> bool:
    assert _thread.loop
    return _thread.loop.agree_on_step(batch, counts)


@patch(_trainer, "_symbolic_build", why="One worker's model may be built already.")
def _build(original: Function, model: keras.Model, iterator: Any = None, **kwargs: Any) -> Any:
    if not isinstance(getattr(iterator, "data_adapter", None), shards.Lockstep):
        return original(model, iterator, **kwargs)
    with iterator.data_adapter.alone():
        return original(model, iterator, **kwargs)


@patch(_base, "_get_metrics_result_or_logs", why="An epoch must end with the same model and logs on every worker.")
def _final_logs(original: Function, model: keras.Model, logs: object) -> Any:
    loop = _thread.loop
    return original(model, loop.end_epoch(logs) if loop and loop.model is model and not steps.current() else logs)


@patch(callbacks.CallbackList, "__init__", why="Only worker 0 writes files.")
def _without_writers(original: Function, self: Any, callbacks: Any = None, *args: Any, **kwargs: Any) -> None:
    if callbacks and is_parallel() and job.rank():
        writers = tuple(getattr(keras.callbacks, name) for name in _WRITERS if hasattr(keras.callbacks, name))
        callbacks = [each for each in tree.flatten(callbacks) if not isinstance(each, writers)]
    original(self, callbacks, *args, **kwargs)


@patch(callbacks.CallbackList, "on_train_begin", why="Worker 0 may have restored a backup.")
def _begin(original: Function, self: callbacks.CallbackList, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if _thread.loop:
        replicas.copy_from_first(_thread.loop.model)


@patch(callbacks.CallbackList, "on_test_begin", why="The workers must measure one model.")
def _begin_test(original: Function, self: callbacks.CallbackList, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if _thread.loop and not _thread.loop.is_validation:
        replicas.copy_weights(_thread.loop.model)


@patch(callbacks.CallbackList, "on_train_batch_begin", "on_test_batch_begin", why="A step begins after the callbacks.")
def _begin_step(original: Function, self: callbacks.CallbackList, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if _thread.loop:
        _thread.loop.begin_step()


@patch(callbacks.CallbackList, "on_train_batch_end", "on_test_batch_end", why="Logs are global, and all stop together.")
def _end_step(original: Function, self: callbacks.CallbackList, batch: int, logs: object = None) -> None:
    loop = _thread.loop
    original(self, batch, loop.end_step(logs) if loop else logs)
    if loop:
        loop.agree_to_stop()


@patch(callbacks.CallbackList, "on_epoch_end", why="All workers stop together.")
def _end_epoch(original: Function, self: callbacks.CallbackList, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if _thread.loop:
        _thread.loop.agree_to_stop()


if versions.has_own_data_parallel():

    @patch(_trainer, "_initialize_ddp", why="A step with DistributedDataParallel could not be recorded.")
    def _initialize_ddp(original: Function, model: keras.Model) -> None:
        if not is_parallel():
            original(model)

    @patch(_trainer, "get_metrics_result", why="It exchanges the metrics inside the step.")
    def _get_metrics_result(original: Function, model: keras.Model) -> Any:
        return (_base.get_metrics_result if is_parallel() else original)(model)
