"""Gives a tensor object another's data, on any device. `x.data = y` cannot cross between the CPU and an adapter."""

from collections.abc import Sequence

import torch
from torch import Tensor

from keras_dml import torch_compat
from keras_dml.runtime import native
from keras_dml.tensors import rebinding

Pairs = Sequence[tuple[Tensor, Tensor]]
# These attributes describe the data, so they go with it.
_WRAPPED = ("root", "fetch_root", "host", "origin", "pairs", "_is_param")


def twin(x: Tensor, values: Tensor) -> Tensor:
    """A leaf that holds `values` and can take x's place."""
    if type(values) is Tensor and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return torch_compat.make_subclass(type(x), values, x.requires_grad)
    if isinstance(x, torch.nn.Parameter):
        return torch.nn.Parameter(values, x.requires_grad)
    return values.detach().requires_grad_(x.requires_grad)


def exchange(pairs: Pairs) -> None:
    """Swap the data of every pair, or, if that fails, of none. Each object keeps its attributes and hooks."""
    if pairs and (tracer := native.thread.tracer):
        tracer.refuse("it moves or rebinds a tensor in place")
    for done, pair in enumerate(pairs):
        try:
            _swap(*pair)
        except RuntimeError:
            for earlier in pairs[:done]:
                _swap(*earlier)
            raise


def commit(pairs: Pairs) -> None:
    """Make the first of each pair become the second, for good."""
    exchange(pairs)
    for x, retired in pairs:
        rebinding.announce(x)
        if retired.requires_grad and not torch.nn.parameter.is_lazy(retired):
            retired.register_hook(_refuse_gradient)


def _refuse_gradient(gradient: Tensor) -> None:
    raise RuntimeError(
        "The model moved to another device after this forward pass, so the gradient would not reach its parameters. "
        "Run the forward pass again, or move the model after backward()."
    )


def _swap(a: Tensor, b: Tensor) -> None:
    """Swap two tensors' data. `torch.utils.swap_tensors` refuses one that a view or a result still refers to."""
    torch_compat.swap_impl(a, b)
    a.__class__, b.__class__ = type(b), type(a)
    of_a, of_b = ({name: vars(x).pop(name) for name in _WRAPPED if name in vars(x)} for x in (a, b))
    vars(a).update(of_b)
    vars(b).update(of_a)
    if not torch.nn.parameter.is_lazy(a) and a.requires_grad:
        if torch_compat.gradient_hooks(a):
            torch_compat.reattach_gradient_hooks(a)
        if torch_compat.accumulation_hooks(a):
            torch_compat.reattach_accumulation_hooks(a)
