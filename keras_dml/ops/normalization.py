"""Batch, layer and group normalization. The native kernels are slower, and frozen weights remove the device."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keras_dml import layout
from keras_dml.dispatch.registry import kernel, shortcut
from keras_dml.layout import Shape
from keras_dml.ops import reusing
from keras_dml.ops.division import rough
from keras_dml.ops.elementwise import FLOATS, cast, computing
from keras_dml.primitives import pointwise, reduction
from keras_dml.primitives.base import expanded
from keras_dml.runtime.errors import Unsupported
from keras_dml.runtime.native import aten
from keras_dml.tensors import buffers, constants, memory, wrappers
from keras_dml.tensors.buffers import restride

Gradients = tuple[Tensor | None, ...]
Vector = Tensor | float | None


def _through_torch(x: Tensor, axis: int, *vectors: Any) -> Tensor:
    mean, variance, eps, weight, bias = vectors
    filled = _vectors(x, axis, weight, bias, mean, variance)
    return aten.native_batch_norm(x.reshape(layout.around(x.shape, axis)), *filled, False, 0.0, eps)[0].reshape(x.shape)


def _vectors(x: Tensor, axis: int, weight: Vector, bias: Vector, mean: Vector, variance: Vector) -> list[Tensor]:
    return [_filled(v, n, x.shape[axis], x.device) for v, n in ((weight, 1), (bias, 0), (mean, 0), (variance, 1))]


def _filled(given: Vector, neutral: float, size: int, device: torch.device) -> Tensor:
    if isinstance(given, Tensor):
        return memory.contiguous(wrappers.plain(given)).view(size)
    value = float(neutral if given is None else given)
    return constants.table(
        ("full", value, size), device, lambda: torch.full((size,), value, dtype=torch.float32, device="cpu")
    )


@shortcut(aten.native_batch_norm.default, _through_torch)
def standardize(
    x: Tensor, axis: int, mean: Vector, variance: Vector, eps: float, weight: Vector, bias: Vector
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias in one dispatch, with float32 vectors along one axis.

    A vector that is None changes nothing.
    """
    x = memory.dense(wrappers.plain(x))
    order = layout.memory_order(x.shape, x.stride())
    sizes = [x.shape[each] for each in order]
    place = order.index(axis)
    shape = sizes if (len(sizes), place) == (4, 1) else [*layout.around(sizes, place), 1]
    channels = restride(x, shape, layout.packed(shape))
    factor, offset, shift, spread = _vectors(x, axis, weight, bias, mean, variance)
    if variance is None and not eps:
        result = _multiply_add(channels, shift, factor, offset)
    else:
        result = pointwise.batch_norm(channels, factor, offset, shift, spread, False, 0.0, eps)[0]
    return restride(result, x.shape, x.stride())


@expanded("multiply_add", fused=pointwise.multiply_add_fused)
def _multiply_add(x: Tensor, shift: Tensor, factor: Tensor, offset: Tensor) -> Tensor:
    """(x - shift) * factor + offset along the second of four axes. A batch norm is the engine's only such kernel."""
    return pointwise.batch_norm(x, factor, offset, shift, _filled(None, 1, len(shift), x.device), False, 0.0, 0.0)[0]


def affine(x: Tensor, axis: int, shift: Vector = None, factor: Vector = None, offset: Vector = None) -> Tensor:
    """(x - shift) * factor + offset."""
    return standardize(x, axis, shift, None, 0.0, factor, offset)


def _others(x: Tensor, axis: int) -> Shape:
    return tuple(each for each in range(x.dim()) if each != axis)


@rough
def moments(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of each channel of a float32 tensor."""
    mean = x.mean(_others(x, axis))
    return mean, _variance(memory.dense(wrappers.plain(x)), mean, axis)


@expanded("variance", fused=reduction.variance_fused)
def _variance(x: Tensor, mean: Tensor, axis: int) -> Tensor:
    centred = affine(x, axis, mean)
    return reusing.mul(centred, centred).mean(_others(x, axis))


def _scaled_plus(spent: Tensor, axis: int, factor: Tensor, term: Tensor) -> Tensor:
    """spent * factor + term, with a factor for each place along the axis."""
    return reusing.add(reusing.mul(spent, factor.view(-1, *[1] * (spent.dim() - 1 - axis))), term)


def training_gradients(
    grad: Tensor, x: Tensor, axis: int, mean: Tensor, variance: Tensor, eps: float, weight: Tensor | None, for_x: bool
) -> Gradients:
    """The gradients of `standardize` for x, the weight and the bias, where the moments are x's own."""
    axes = _others(x, axis)
    share = x.shape[axis] / x.numel()
    unit = standardize(x, axis, mean, variance, eps, None, None)
    for_weight = (unit * grad).sum(axes)
    for_bias = grad.sum(axes)
    if not for_x:
        return None, for_weight, for_bias
    residual = _scaled_plus(unit, axis, for_weight * -share, grad)
    return standardize(residual, axis, for_bias * share, variance, eps, weight, None), for_weight, for_bias


def _wide(*tensors: Tensor | None) -> list:
    if any(x is not None and computing(x.dtype) not in FLOATS for x in tensors):
        raise Unsupported("only floats can be normalized")
    return [x if x is None else cast(x, torch.float32) for x in tensors]


def _narrow(gradients: Gradients, wanted: Sequence[bool], x: Tensor, weight: Tensor | None) -> Gradients:
    dtypes = (x.dtype, *[x.dtype if weight is None else weight.dtype] * 2)
    return tuple(
        cast(g, dtype) if g is not None and w else None for g, w, dtype in zip(gradients, wanted, dtypes, strict=True)
    )


def _kind(x: Tensor, *parameters: Tensor | None) -> torch.dtype:
    """The dtype of the saved statistics."""
    return next((each.dtype for each in parameters if each is not None), x.dtype)


@kernel(aten.native_batch_norm.default)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Any rank and layout; the running statistics are the CPU's."""
    vectors = (weight, bias, running_mean, running_var)
    if x.dim() < 2 or any(each is not None and each.shape != (x.shape[1],) for each in vectors):
        raise Unsupported("the parameters do not match the channels")
    y, weight, bias, mean, variance = _wide(x, *vectors)
    kind = _kind(x, *vectors)
    count = x.numel() // x.shape[1]
    if not training:
        if mean is None or variance is None:
            raise Unsupported("there are no running statistics")
        nothing = buffers.allocate((0,), (1,), kind, x.device)
        return cast(standardize(y, 1, mean, variance, eps, weight, bias), x.dtype), nothing, nothing.clone()
    if count == 1 or eps <= 0:
        raise Unsupported("a channel has one element, or eps is not positive")
    mean, variance = moments(y, 1)
    for running, value, factor in ((running_mean, mean, 1), (running_var, variance, count / (count - 1))):
        if running is not None:
            running.copy_(running * (1 - momentum) + value * (momentum * factor))
    result = standardize(y, 1, mean, variance, eps, weight, bias)
    return cast(result, x.dtype), cast(mean, kind), cast((variance + eps).rsqrt(), kind)


@kernel(aten.native_batch_norm_backward.default, note="The native kernel fails for one channel.")
def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    saved_mean: Tensor | None,
    saved_scale: Tensor | None,
    training: bool,
    eps: float,
    wanted: list[bool],
) -> Gradients:
    moments = (saved_mean, saved_scale) if training else (running_mean, running_var)
    grad, y, factor, mean, spread = _wide(grad, x, weight, *moments)
    if training:
        gradients = training_gradients(grad, y, 1, mean, spread**-2, 0.0, factor, wanted[0])
    else:
        for_x = standardize(grad, 1, None, spread, eps, factor, None) if wanted[0] else None
        gradients = (
            (for_x, *training_gradients(grad, y, 1, mean, spread, eps, None, False)[1:])
            if any(wanted[1:])
            else (for_x, None, None)
        )
    return _narrow(gradients, wanted, x, weight)


def _normalize_rows(rows: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each row with mean 0 and variance 1, and the rows' means and reciprocal deviations."""
    mean, variance = moments(rows, 0)
    scale = (variance + eps).rsqrt()
    return affine(rows, 0, mean, scale), mean, scale


def _rows_gradient(grad: Tensor, unit: Tensor, scale: Tensor) -> Tensor:
    """The gradient of standardizing rows. It may write over `unit`."""
    slope = (grad * unit).sum(1) * (-1 / grad.shape[1])
    return affine(_scaled_plus(unit, 0, slope, grad), 0, grad.mean(1), scale)


def _affine(unit: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return unit if weight is None and bias is None else affine(unit, 1, None, weight, bias)


@kernel(aten.native_layer_norm.default, note="The native kernel reads a view in the wrong order.")
def layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    lead = x.dim() - len(shape)
    if not shape or any(
        each is not None and list(each) != shape
        for each in (x.shape[lead:], *(p.shape for p in (weight, bias) if p is not None))
    ):
        raise Unsupported("the shapes do not match")
    kind = _kind(x, weight, bias)
    kept = [*x.shape[:lead], *[1] * len(shape)]
    y, weight, bias = _wide(x, weight, bias)
    unit, mean, scale = _normalize_rows(y.reshape(-1, math.prod(shape)), eps)
    result = _affine(unit, weight, bias).contiguous().view(x.shape)
    return cast(result, x.dtype), cast(mean.view(kept), kind), cast(scale.view(kept), kind)


@kernel(aten.native_layer_norm_backward.default, note="With frozen weights the native kernel removes the device.")
def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: list[int],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: list[bool],
) -> Gradients:
    grad, y, mean, scale, factor = _wide(grad, x, mean, scale, weight)
    grad = grad.reshape(-1, math.prod(shape))
    unit = affine(y.reshape(grad.shape), 0, mean, scale)
    for_weight = (grad * unit).sum(0).view(shape) if wanted[1] else None
    for_x = _rows_gradient(_affine(grad, factor, None), unit, scale).reshape(x.shape) if wanted[0] else None
    gradients = for_x, for_weight, grad.sum(0).view(shape) if wanted[2] else None
    return _narrow(gradients, wanted, x, bias if weight is None else weight)


@kernel(aten.native_group_norm.default, note="Any layout.")
def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Tensor, ...]:
    kind = _kind(x, weight, bias)
    y, weight, bias = _wide(x, weight, bias)
    unit, mean, scale = _normalize_rows(y.reshape(batch * groups, -1), eps)
    result = _affine(unit.reshape(batch, channels, area), weight, bias).reshape(x.shape)
    return cast(result, x.dtype), cast(mean.view(batch, groups), kind), cast(scale.view(batch, groups), kind)


@kernel(aten.native_group_norm_backward.default, note="Missing natively.")
def group_norm_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    wanted: list[bool],
) -> Gradients:
    grad, y, mean, scale, factor = _wide(grad, x, mean, scale, weight)
    grad = grad.reshape(batch, channels, area)
    unit = affine(y.reshape(batch * groups, -1), 0, mean, scale)
    for_weight = (grad * unit.reshape(grad.shape)).sum((0, 2)) if wanted[1] else None
    for_x = _rows_gradient(_affine(grad, factor, None).reshape(unit.shape), unit, scale) if wanted[0] else None
    gradients = for_x if for_x is None else for_x.reshape(x.shape), for_weight, grad.sum((0, 2)) if wanted[2] else None
    return _narrow(gradients, wanted, x, weight)
