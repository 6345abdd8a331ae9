"""Keras builds batch normalization from some forty elementwise operators. These do it in a third of that."""

from typing import Any

import keras
import torch
from keras import layers
from torch import Tensor

from keras_dml.keras_patches.fast_paths import TensorLike, core, fast_path, overrides
from keras_dml.ops.composite.functions import BatchNorm
from keras_dml.ops.elementwise import SMALL
from keras_dml.ops.normalization import affine, standardize
from keras_dml.tensors import recompute


@fast_path(layers.BatchNormalization, "call", why="It takes some forty elementwise operators in training.")
def _train(layer: keras.Layer, inputs: TensorLike, training: bool | None = None, mask: Tensor | None = None) -> Any:
    special = mask is not None or layer.synchronized or getattr(layer, "renorm", False)
    if not (training and layer.trainable) or special or overrides(layer, layers.BatchNormalization, "_moments"):
        return NotImplemented
    x = core.convert_to_tensor(inputs)
    plain = isinstance(layer.momentum, float) and isinstance(layer.epsilon, float)
    if not plain or x.dtype not in (torch.float32, torch.float16) or not x.numel() or x.dim() < 2:
        return NotImplemented
    gamma = core.cast(layer.gamma, "float32") if layer.scale else None
    beta = core.cast(layer.beta, "float32") if layer.center else None
    axis = layer.axis % x.dim()
    eps = layer.epsilon
    result, mean, variance = BatchNorm.apply(x, gamma, beta, axis, eps)
    for moving, value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        old = core.cast(moving, "float32").detach()
        moving.assign(affine(value, 0, old, 1.0 - layer.momentum, old))

    def again(x: Tensor, mean: Tensor, variance: Tensor, gamma: Tensor | None, beta: Tensor | None) -> Tensor:
        return standardize(x.float(), axis, mean, variance, eps, gamma, beta)

    if result.requires_grad and result.numel() > SMALL:
        recompute.note(result, recompute.Recompute(again, (x, mean, variance, gamma, beta)))
    return core.cast(result, layer.compute_dtype)


@fast_path("nn", "batch_normalization", why="With fixed moments, one dispatch is enough.")
def batch_normalization(
    x: Any, mean: Any, variance: Any, axis: int, offset: Any = None, scale: Any = None, epsilon: float = 1e-3
) -> Any:
    x, mean, variance, offset, scale = (
        each if each is None else core.convert_to_tensor(each) for each in (x, mean, variance, offset, scale)
    )
    if x.dim() < 2 or x.dtype is not torch.float32 or not x.numel() or mean.requires_grad or variance.requires_grad:
        return NotImplemented
    vectors = [each for each in (mean, variance, offset, scale) if each is not None]
    if any(each.dtype is not x.dtype or each.shape != (x.shape[axis],) for each in vectors):
        return NotImplemented
    if torch.is_grad_enabled() and any(each.requires_grad for each in (x, *vectors)):
        mean = mean.clone()  # The backward pass needs these values, and a call in training may assign others first.
        variance = variance.clone()
    result = torch.native_batch_norm(x.movedim(axis, 1), scale, offset, mean, variance, False, 0.0, epsilon)[0]
    return result.movedim(1, axis)
