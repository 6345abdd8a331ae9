"""Keeps a weight's gradient hooks through a backward pass whose saved tensors have hooks, as while recording.

torch then unpacks a saved weight as a second tensor with the same accumulator. If that reaches Python, as it does in
any kernel of ours, its death takes the hooks off the weight itself.
"""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from keras_dml import torch_compat, weak
from keras_dml.patching import Function, patch
from keras_dml.tensors.autograd_graph import nodes_from

_WHY = "Unpacking a saved leaf can remove its hooks."
_hooked: weak.Set[Tensor] = weak.Set()


@patch(Tensor, "register_hook", why=_WHY)
def _register_hook(original: Function, x: Tensor, hook: Function) -> Any:
    if x.is_leaf:
        _hooked.add(x)
    return original(x, hook)


def _restore(leaves: Iterable[Tensor]) -> None:
    for x in leaves:
        torch_compat.reattach_gradient_hooks(x)


@patch(torch.autograd, "_engine_run_backward", why=_WHY)
def _run_backward(original: Function, roots: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
    if not (leaves := {id(x): x for x in _hooked if torch_compat.gradient_hooks(x)}):
        return original(roots, *args, **kwargs)
    _restore(leaves.values())
    with contextlib.ExitStack() as handles:
        for node in nodes_from(roots):
            after = (getattr(each, "variable", None) for each, _ in node.next_functions)
            if own := [x for x in after if id(x) in leaves]:
                handles.enter_context(node.register_hook(lambda *_, own=own: _restore(own)))
        return original(roots, *args, **kwargs)
