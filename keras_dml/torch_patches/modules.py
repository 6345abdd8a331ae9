"""Moves modules to an adapter, and runs `DataParallel` on one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keras_dml import reporting, torch_compat
from keras_dml.engines.base import DEVICE_TYPE
from keras_dml.patching import Function, patch
from keras_dml.runtime import native
from keras_dml.tensors import swapping
from keras_dml.torch_compat import pytree

Convert = Callable[[Tensor], Tensor]


@patch(torch.nn.Module, "_apply", why="An adapter cannot hold a sparse buffer.")
def _apply(original: Function, module: torch.nn.Module, fn: Convert, recurse: bool = True) -> Any:
    target = any(map(_is_sparse, torch_compat.own_buffers(module).values())) and destination(fn)
    if not target or target.type != DEVICE_TYPE:
        return original(module, fn, recurse)
    reporting.warn_once(f"DirectML cannot hold sparse tensors, so those of {type(module).__name__} stay on the CPU.")
    return original(module, lambda x: x if _is_sparse(x) else fn(x), recurse)


def _is_sparse(x: Tensor | None) -> bool:
    return x is not None and x.layout is not torch.strided


@patch(torch.nn.DataParallel, "__init__", why="It would take the adapters for CUDA devices.")
def _parallel(original: Function, self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    if torch.cuda.is_available() and not any(map(native.is_dml, module.parameters())):
        return original(self, module, *args, **kwargs)
    torch.nn.Module.__init__(self)
    self.module = module
    self.device_ids = []


@patch(torch.nn.DataParallel, "forward", why="The whole batch runs on one adapter.")
def _parallel_forward(original: Function, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    first: Any = next(self.parameters(), None)
    if torch.cuda.is_available() and self.device_ids and not native.is_dml(first):
        return original(self, *args, **kwargs)
    if native.is_dml(first):
        reporting.warn_once("DataParallel runs each whole batch on one DirectML adapter.")
    if native.is_dml(first) or hasattr(self, "src_device_obj"):  # It has one under `redirect_cuda`.
        device = self.src_device_obj if first is None else first.device
        args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.to(device), (args, kwargs))
    return self.module(*args, **kwargs)


def destination(convert: Convert) -> torch.device | None:
    """Where `convert` sends tensors; None if it leaves them in place, as `module.half()` does."""
    device = convert(torch.empty(0, device="cpu")).device
    if device.type != "cpu":
        return device
    try:
        return None if convert(torch.empty(0, device="meta")).is_meta else device
    except NotImplementedError:  # It tried to copy from a tensor that has no data.
        return device
    except RuntimeError:
        return None


def crosses(source: torch.device, target: torch.device) -> bool:
    """Whether this is a move to or from an adapter."""
    return source != target and DEVICE_TYPE in (source.type, target.type)


@torch.no_grad()
def converted(parameter: Tensor, convert: Convert) -> Tensor:
    """A copy, with its gradient, that can take the parameter's place."""
    if torch.nn.parameter.is_lazy(parameter):
        return swapping.twin(parameter, convert(torch.empty(0, dtype=parameter.dtype, device="cpu")))
    copy = swapping.twin(parameter, convert(parameter))
    if parameter.grad is not None:
        copy.grad = convert(parameter.grad)
    return copy
