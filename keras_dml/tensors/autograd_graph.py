"""Walks autograd's graph, and tells what kind of backward pass is running."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from keras_dml import torch_compat


def needs_formula(*grads: Tensor | None) -> bool:
    """Whether a backward pass is itself differentiated, or is given a batch of gradients as by `vectorize=True`."""
    return torch.is_grad_enabled() or any(torch_compat.is_batched(grad) for grad in grads if grad is not None)


def nodes_from(roots: Sequence[Tensor]) -> set[Any]:
    """The nodes that a backward pass from these tensors can reach."""
    return {*nodes_after(roots), *(x.grad_fn for x in roots if x.grad_fn)}


def leaves_of(nodes: Iterable[Any]) -> list[Tensor]:
    """The tensors whose gradients these nodes accumulate."""
    return [node.variable for node in nodes if hasattr(node, "variable")]


def nodes_after(outputs: Sequence[Tensor], inputs: Sequence[Tensor] = ()) -> Iterator[Any]:
    """The nodes that the outputs' own nodes lead to, as far as the inputs."""
    ends = {x.grad_fn for x in inputs}
    seen = set()
    pending = [x.grad_fn for x in outputs]
    while pending:
        if (node := pending.pop()) not in ends and node is not None:
            new = [each for each, _ in node.next_functions if each is not None and each not in seen]
            seen.update(new)
            pending += new
            yield from new
