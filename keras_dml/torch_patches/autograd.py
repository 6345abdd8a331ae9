"""Runs backward passes on the calling thread, and keeps a batch that has failed a check out of every update.

The autograd engine makes one thread for each device at the first `backward()`, and trips an assert on a device that
was loaded later. The calling thread needs none of them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from keras_dml.patching import Function, patch
from keras_dml.runtime import native
from keras_dml.tensors import checks


@patch(torch.autograd, "_engine_run_backward", why="The engine asserts on a device loaded after its first use.")
def _run_here(original: Function, *args: Any, **kwargs: Any) -> Any:
    with torch.autograd.set_multithreading_enabled(False):
        return original(*args, **kwargs)


@patch(torch.autograd, "_engine_run_backward", why="A batch that has failed a check must add nothing to a gradient.")
def _run_gated(
    original: Function, roots: Sequence[Tensor], upstream: Sequence[Any], keeps: bool, *args: Any, **kwargs: Any
) -> Any:
    """Run a backward pass whose upstream gradient is zero if a check has failed, and tell the tracer of it."""
    adds = kwargs.get("accumulate_grad", False)
    if tracer := native.thread.tracer:
        adds = tracer.gradients.backward(roots, not keeps, adds)
    if adds and (tracer or checks.any_pending()):
        upstream = tuple(map(_gated, upstream))
    return original(roots, upstream, keeps, *args, **kwargs)


def _gated(grad: Any) -> Any:
    gate = checks.gate(grad.device) if native.is_dml(grad) else None
    return grad if gate is None else torch.where(gate, grad, 0)


def _before_step(optimizer: torch.optim.Optimizer, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """Raise for a failed check before a torch optimizer counts its step on the host, and after its closure."""
    checks.settle_all()
    if "closure" in kwargs:
        return args, {**kwargs, "closure": _settling(kwargs["closure"])}
    return (*args[:1], *map(_settling, args[1:2]), *args[2:]), kwargs


def _settling(closure: Any) -> Callable[[], Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        checks.settle_all()
        return loss

    return run if callable(closure) else closure


def register() -> None:
    register_optimizer_step_pre_hook(_before_step)
