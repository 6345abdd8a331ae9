"""Runs code under a tracer, which is told of every primitive that the thread runs and of every view that it makes."""

from collections.abc import Callable
from typing import Any

import torch

from keras_dml import torch_compat
from keras_dml.dispatch import registry
from keras_dml.engines.base import Result
from keras_dml.runtime import native
from keras_dml.torch_compat import OpOverload


def traced(tracer: native.Tracer, work: Callable[[], Result]) -> Result:
    """Run `work` under a tracer. A Ctrl-C may come between any two steps, and leaves none of this on."""
    try:
        native.thread.tracer = tracer
        return tracer.tracking.run(work)
    finally:
        native.thread.tracer = None


def run_untraced(op: OpOverload, args: tuple, kwargs: dict) -> Any:
    """Run a native kernel for a tracer. What it does inside is its own business, and it will do it again."""
    with native.unrecorded(), torch_compat.no_dispatch_modes():
        return native.execute(op, args, kwargs)


def is_busy(may_infer: bool = False) -> bool:
    """Whether something else is watching or changing this thread's operators, which a replay would pass by."""
    watched = torch_compat.dispatch_mode_count() or torch_compat.function_mode_count() or torch.jit.is_tracing()
    is_traced = native.thread.tracer or registry.observer or not torch_compat.allows_saved_tensor_hooks()
    infers = torch.is_inference_mode_enabled() and not may_infer
    return bool(watched or is_traced or torch.is_anomaly_enabled() or infers)
