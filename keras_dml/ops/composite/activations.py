"""Activations that keep less for the backward pass than their whole input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keras_dml import torch_compat
from keras_dml.ops.activations import is_clipped, relu_gradient
from keras_dml.ops.composite.functions import Gradients, differentiable_gradients
from keras_dml.ops.elementwise import SMALL, constant
from keras_dml.tensors import buffers, wrappers
from keras_dml.tensors.autograd_graph import needs_formula
from keras_dml.tensors.recompute import Recompute


class Relu(torch.autograd.Function):
    """ReLU with its gradient.

    A small tensor takes the fewest dispatches, through a mask. A large one avoids bool, which is slow.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        stopped = x <= 0 if x.numel() <= SMALL else None
        result = x.relu() if stopped is None else x.masked_fill(stopped, 0)
        # Activation checkpointing ends a repeated call while it saves. The result itself would stay in a cycle then.
        is_repeated = stopped is None and torch_compat.is_in_backward()
        ctx.save_for_backward(result.detach() if is_repeated else result if stopped is None else stopped)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (saved,) = ctx.saved_tensors
        if saved.dtype is torch.bool or needs_formula(grad):
            return grad.masked_fill(saved if saved.dtype is torch.bool else saved <= 0, 0)
        return relu_gradient(wrappers.plain(grad), wrappers.plain(saved))


class Relu6(torch.autograd.Function):
    """ReLU6 that keeps only its gradient's mask, which is a quarter of the input's size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(is_clipped(x, 0, 6))
        return torch.nn.functional.relu6(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.masked_fill(ctx.saved_tensors[0], 0)


class RecomputedActivation(torch.autograd.Function):
    """An activation whose backward pass makes the input again, from its recipe.

    The second result is zeros that take no memory. A second derivative reaches the input through them.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, recipe: Recompute, function: Callable[..., Tensor], gradient: Callable[..., Tensor]
    ) -> tuple[Tensor, Tensor]:
        link = buffers.restride(constant(0, x), x.shape, [0] * x.dim())
        ctx.save_for_backward(link, *recipe.ingredients)
        ctx.make = recipe.make
        ctx.function = function
        ctx.gradient = gradient
        ctx.set_materialize_grads(False)
        return function(x), link

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, for_link: Tensor | None) -> Gradients:
        if grad is None:
            return for_link, None, None, None
        link, *ingredients = ctx.saved_tensors
        with torch.no_grad():
            x = ctx.make(*ingredients)
        if needs_formula(grad):
            with torch.enable_grad():
                x = x + link
            for_x: Any = differentiable_gradients(ctx, ctx.function, (x,), (grad,))[0]
        else:
            for_x = ctx.gradient(grad, x)
        return for_x if for_link is None else for_x + for_link, None, None, None
