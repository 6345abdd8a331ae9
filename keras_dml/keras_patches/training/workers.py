"""Keeps a PyDataset's worker processes off the adapter.

A forked worker hangs as soon as it touches the adapter, and a spawned one would open it once more for each worker.
"""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

from keras.src.trainers.data_adapters import py_dataset_adapter

from keras_dml.patching import Function, patch
from keras_dml.runtime.processes import ForkedProcessError, OnCpu


@patch(py_dataset_adapter, "get_pool_class", why="A worker process must compute on the CPU.")
def _get_pool_class(original: Function, use_multiprocessing: bool) -> Callable[..., Any]:
    pool_class = original(use_multiprocessing)
    return functools.partial(_CpuPool, pool_class) if pool_class is not original(False) else pool_class


@patch(py_dataset_adapter.PyDatasetEnqueuer, "start", why="A worker hangs if it is forked while torch holds a lock.")
def _start(original: Function, enqueuer: Any, *args: Any, **kwargs: Any) -> None:
    """Wait for the workers to exist. Keras forks them in another thread, while this one would go on into torch."""
    if enqueuer.running:
        return original(enqueuer, *args, **kwargs)
    make_pool = enqueuer.executor_fn
    made = threading.Event()

    def executor_fn(datasets: object) -> object:
        pool = make_pool(datasets)
        made.set()
        return pool

    try:
        enqueuer.executor_fn = executor_fn
        original(enqueuer, *args, **kwargs)
        thread = enqueuer.run_thread
        while thread.is_alive() and not made.wait(0.05):  # The thread ends if the dataset or the pool raises.
            pass
    finally:
        enqueuer.executor_fn = make_pool


class _CpuPool:
    """A process pool in which Keras computes on the CPU."""

    def __init__(self, pool_class: Any, workers: int, initializer: Callable[..., None], initargs: tuple) -> None:
        self._pool = pool_class(workers, initializer=OnCpu(initializer), initargs=initargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    def apply_async(self, function: Callable[..., Any], args: tuple) -> "_Batch":
        return _Batch(self._pool.apply_async(function, args), functools.partial(function, *args))


class _Batch:
    """A worker's result. If the worker needed a tensor that is on the adapter, this process makes the batch."""

    def __init__(self, result: Any, make: Callable[[], Any]) -> None:
        self._result = result
        self._make = make

    def __getattr__(self, name: str) -> Any:
        return getattr(self._result, name)

    def get(self, timeout: float | None = None) -> Any:
        try:
            return self._result.get(timeout)
        except ForkedProcessError:
            warnings.warn(
                "This PyDataset uses tensors on the DirectML adapter, which forked workers cannot reach, so the main "
                "process is making its batches. Pass use_multiprocessing=False to make them in threads.",
                stacklevel=1,
            )
            return self._make()
