"""Batch normalization and cross-entropy, and what every fused function does for a second derivative."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from keras_dml.ops import bounds, normalization
from keras_dml.ops.elementwise import cast
from keras_dml.ops.indexing import pick, take
from keras_dml.ops.normalization import Gradients
from keras_dml.ops.scattering import put
from keras_dml.ops.softmax import logarithms_of_numbers
from keras_dml.tensors import constants
from keras_dml.tensors.autograd_graph import needs_formula

IGNORED_LABEL = -100  # torch ignores it, and so Keras does on the CPU.
_FEW_CLASSES = 256


def differentiable_gradients(
    ctx: Any, formula: Callable[..., Any], inputs: Sequence[Tensor | None], grads: Sequence[Tensor | None]
) -> Gradients:
    """What `backward` returns if it `needs_formula`: autograd's gradients of the plain formula.

    `inputs` are the leading arguments of `forward`.
    """
    with torch.enable_grad():
        aliases = [x if x is None else x.view_as(x) for x in inputs]  # One tensor may have been passed twice.
        outputs = formula(*aliases)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    wanted = {place: x for place, x in enumerate(aliases) if x is not None and ctx.needs_input_grad[place]}
    roots = [output for output, grad in zip(outputs, grads, strict=True) if grad is not None]
    upstream = [grad for grad in grads if grad is not None]
    found = torch.autograd.grad(
        roots, list(wanted.values()), upstream, create_graph=torch.is_grad_enabled(), allow_unused=True
    )
    by_place = dict(zip(wanted, found, strict=True))
    return tuple(by_place.get(place) for place in range(len(ctx.needs_input_grad)))


class BatchNorm(torch.autograd.Function):
    """Normalizes a batch along any axis by its own moments, in float32. It returns the mean and biased variance too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, axis: int, eps: float) -> Gradients:
        y = cast(x, torch.float32)
        mean, variance = normalization.moments(y, axis)
        ctx.save_for_backward(x, weight, bias, mean, variance)
        ctx.axis = axis
        ctx.eps = eps
        ctx.mark_non_differentiable(mean, variance)
        ctx.set_materialize_grads(False)
        return normalization.standardize(y, axis, mean, variance, eps, weight, bias), mean, variance

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> Gradients:
        x, weight, bias, mean, variance = ctx.saved_tensors
        axis = ctx.axis
        eps = ctx.eps
        wanted = ctx.needs_input_grad

        def formula(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            y = torch.nn.functional.batch_norm(x.float().movedim(axis, 1), None, None, weight, bias, True, 0.0, eps)
            return y.movedim(1, axis)

        if needs_formula(grad):
            return differentiable_gradients(ctx, formula, (x, weight, bias), (grad,))
        gradients = normalization.training_gradients(grad, x.float(), axis, mean, variance, eps, weight, wanted[0])
        return *(each if needed else None for each, needed in zip(gradients, wanted, strict=False)), None, None


class SparseCrossEntropy(torch.autograd.Function):
    """The unreduced loss of float32 (rows, classes) logits. Its gradient takes two passes over them, not six."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor) -> Tensor:
        ignored = target[:, None] == IGNORED_LABEL
        index = bounds.index(target[:, None].masked_fill(ignored, 0), logits.shape[1], "a class label")
        log_p = logarithms_of_numbers(logits)
        shares = log_p.exp()
        totals = shares.sum(1)
        ctx.save_for_backward(logits, target, shares, totals, index, ignored)
        return _scaled(pick(log_p, 1, index), -1.0, totals).masked_fill(ignored, 0).view(-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        logits, target, shares, totals, index, ignored = ctx.saved_tensors
        if needs_formula(grad):
            loss = torch.nn.CrossEntropyLoss(reduction="none")
            return differentiable_gradients(ctx, lambda x: loss(x, target.long()), (logits,), (grad,))
        factor = grad[:, None].masked_fill(ignored, 0)
        classes = logits.shape[1]
        if classes <= _FEW_CLASSES:
            rows = constants.table(("minus one-hot", classes), grad.device, lambda: -torch.eye(classes, device="cpu"))
            return _scaled(shares + take(rows, 0, index.reshape(-1)), factor, totals), None
        chosen = _scaled(pick(shares, 1, index) - 1, factor, totals)
        return put(_scaled(shares, factor, totals), 1, index, chosen), None


def _scaled(rows: Tensor, factor: Tensor | float, totals: Tensor) -> Tensor:
    """Each row of shares times its factor.

    A row's shares add up to 1, or to NaN. So dividing by their total's root, in the same dispatch, spreads a NaN.
    """
    return normalization.standardize(rows, 0, None, totals, 0.0, factor, None)
