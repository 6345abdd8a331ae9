"""Backend functions that would loop in Python, read values back, or move data for nothing."""

import contextlib
import math
import string
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import torch
from keras import Variable, config, layers
from keras.src.losses import loss
from torch import Tensor

from keras_dml.compiler.record import tracing
from keras_dml.keras_patches import versions
from keras_dml.keras_patches.fast_paths import TensorLike, core, fast_path, is_open
from keras_dml.ops.composite.activations import RecomputedActivation, Relu, Relu6
from keras_dml.ops.composite.functions import IGNORED_LABEL, SparseCrossEntropy
from keras_dml.ops.division import rough
from keras_dml.patching import Function, patch
from keras_dml.runtime import native
from keras_dml.tensors import constants, dtypes, memory, recompute, transfer, wrappers

_AS_THEY_ARE = {np.dtype(name) for name in ("float32", "float16", "int32", "uint8", "bool")}  # Keras may narrow others.
_EXACT = 1 << 24  # float32 holds every integer up to this.


def _cropped(original: Function, layer: keras.Layer, inputs: TensorLike) -> Tensor:
    result = original(layer, inputs)
    return result.clone() if wrappers.is_offset(result) else result


for _layer in (layers.Cropping1D, layers.Cropping2D, layers.Cropping3D):
    patch(_layer, "call", why="A view with an offset would be gathered again at each use.")(_cropped)


@patch(core, "associative_scan", why="It assembles its result in tensors that name no device.", aliases="keras")
def _associative_scan(original: Function, *args: Any, **kwargs: Any) -> Any:
    with torch.device(core.get_device()) if is_open() else contextlib.nullcontext():
        return original(*args, **kwargs)


@fast_path("core", "convert_to_tensor", why="It copies each array, and sends each number through a CPU tensor.")
def convert_to_tensor(x: Any, dtype: str | None = None, sparse: bool | None = None, ragged: bool | None = None) -> Any:
    if sparse or ragged:
        return NotImplemented
    if type(x) in (int, float) and dtype == "float32" and abs(x) <= _EXACT:
        return memory.clone(constants.scalar(x, torch.float32, transfer.checked(torch.device(core.get_device()))))
    if type(x) is not np.ndarray or dtype is not None or x.dtype not in _AS_THEY_ARE:
        return NotImplemented
    if not (x.flags.c_contiguous and x.flags.writeable and x.flags.aligned):
        return NotImplemented
    return transfer.upload(torch.from_numpy(x), torch.device(core.get_device()))


@fast_path("core", "convert_to_numpy", why="It detaches, moves and copies: a quarter of a small model's call.")
def convert_to_numpy(x: TensorLike) -> Any:
    is_plain = type(x) is Tensor and native.is_dml(x) and x.dtype is torch.float32
    return transfer.download(x).numpy() if is_plain and not tracing.is_busy() else NotImplemented


@fast_path("numpy", "repeat", why="Older releases upload the count, and torch then needs it back.")
def repeat(x: TensorLike, repeats: object, axis: int | None = None) -> Any:
    if type(repeats) is not int or repeats < 1 or not native.is_dml(x) or not x.dim() or not x.numel():
        return NotImplemented
    return torch.repeat_interleave(x, repeats, axis)


@fast_path(loss, "reduce_values", why="It uploads the shape, and multiplies its entries on the device, in every step.")
def reduce_values(values: TensorLike, sample_weight: Any = None, reduction: Any = "sum_over_batch_size") -> Any:
    by_count = reduction in ("sum_over_batch_size", "mean") or (
        reduction == "mean_with_sample_weight" and sample_weight is None
    )
    if not by_count or not _is_float32(values) or not values.dim() or not values.numel():
        return NotImplemented
    return rough(torch.mean)(values)


def _is_float32(x: Any) -> bool:
    return native.is_dml(x) and x.dtype is torch.float32


@fast_path("numpy", "divide_no_nan", why="It is every metric's result, where the divisor needs no guard.")
def divide_no_nan(x1: TensorLike, x2: TensorLike) -> Any:
    x1, x2 = (x.value if isinstance(x, Variable) else x for x in (x1, x2))
    if not all(_is_float32(x) and not x.requires_grad for x in (x1, x2)):
        return NotImplemented
    return (x1 / x2).masked_fill(x2 == 0, 0)


@fast_path("numpy", "take", why="It widens an embedding's indices to int64, where DirectML has little.")
def take(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Any:
    x = core.convert_to_tensor(x)
    indices = core.convert_to_tensor(indices)
    if x.dim() != 2 or axis != 0 or indices.dtype is not torch.int32:
        return NotImplemented
    return torch.nn.functional.embedding(torch.where(indices < 0, indices + len(x), indices), x)


@fast_path("numpy", "einsum", why="torch sums in the order of the alphabet, and would copy a weight to suit that.")
def einsum(subscripts: str, *operands: Any, **options: Any) -> Any:
    given, arrow, _ = subscripts.partition("->")
    second = given.partition(",")[2]
    if not arrow or len(operands) != 2 or options or not isinstance(operands[1], Variable | torch.nn.Parameter):
        return NotImplemented
    letters = [x for x in dict.fromkeys(second + subscripts) if x in string.ascii_letters]
    renamed = subscripts.translate(dict(zip(map(ord, letters), sorted(letters), strict=True)))
    return NotImplemented if renamed == subscripts else versions.backend_module("numpy").einsum(renamed, *operands)


@fast_path("numpy", "power", why="It makes a tensor of the exponent, and a square then takes DirectML's general pow.")
def power(x1: TensorLike, x2: TensorLike) -> Any:
    return x1 * x1 if _is_float32(x1) and type(x2) in (int, float) and x2 == 2 else NotImplemented


@fast_path("nn", "relu", why="One mask can serve both passes.")
def relu(x: TensorLike) -> Any:
    x = core.convert_to_tensor(x)
    return Relu.apply(x) if x.requires_grad and x.numel() and x.is_floating_point() else NotImplemented


@fast_path("nn", "relu6", why="It keeps its whole input for the backward pass.")
def relu6(x: TensorLike) -> Any:
    x = core.convert_to_tensor(x)
    return Relu6.apply(x) if _is_traced(x) and x.is_floating_point() else NotImplemented


def _is_traced(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled() and x.numel() > 0


def _remaking(function: Function, gradient: Function) -> Function:
    def activation(x: TensorLike) -> Any:
        x = core.convert_to_tensor(x)
        if (recipe := recompute.find(x)) and _is_traced(x):
            return RecomputedActivation.apply(x, recipe, function, gradient)[0]
        return NotImplemented

    return activation


_REMADE = "It keeps a normalized tensor for the backward pass, where one dispatch can make it again."
fast_path("nn", "silu", why=_REMADE)(_remaking(native.aten.silu, native.aten.silu_backward))
fast_path("nn", "hard_silu", why=_REMADE)(_remaking(native.aten.hardswish, native.aten.hardswish_backward))


@fast_path("core", "scatter", why="Before 3.16 it adds one value at a time, in Python, for every confusion matrix.")
def scatter(indices: TensorLike, values: TensorLike, shape: Sequence[int]) -> Tensor:
    indices = core.convert_to_tensor(indices)
    values = core.convert_to_tensor(values)
    depth = indices.shape[-1]
    shape = [int(size) for size in shape]
    places = (indices if indices.dtype is torch.int32 else indices.long()).reshape(-1, depth).unbind(1)
    return values.new_zeros(shape).index_put_(places, values.reshape(-1, *shape[depth:]), accumulate=True)


@fast_path("math", "segment_sum", why="It reads a shape back, in AUC and its relatives.", under_vmap=True)
def segment_sum(data: Any, segment_ids: Any, num_segments: int | None = None, sorted: bool = False) -> Any:
    data = core.convert_to_tensor(data)
    ids = core.convert_to_tensor(segment_ids)
    if not isinstance(num_segments, int) or num_segments < 1 or ids.shape != data.shape[:1] or ids.is_floating_point():
        return NotImplemented
    ids = torch.where((ids >= 0) & (ids < num_segments), ids, num_segments).int()
    totals = data.new_zeros((num_segments + 1, *data.shape[1:]), dtype=torch.float32).index_add(0, ids, data.float())
    return totals[:num_segments].to(data.dtype)


@fast_path("nn", "sparse_categorical_crossentropy", why="It transposes a language model's largest tensor, twice.")
def sparse_categorical_crossentropy(target: Any, output: Any, from_logits: bool = False, axis: int = -1) -> Any:
    target = core.convert_to_tensor(target)
    output = core.convert_to_tensor(output)
    if target.dim() == output.dim() > 0 and target.shape[-1] == 1:
        target = target.squeeze(-1)
    if not output.dim() or axis not in (-1, output.dim() - 1):
        return NotImplemented
    if target.shape != output.shape[:-1] or not output.numel() or output.dtype not in (torch.float32, torch.float16):
        return NotImplemented
    rows = output.reshape(-1, output.shape[-1])
    labels = target.reshape(math.prod(target.shape))
    labels = labels if labels.dtype is torch.int64 else labels.int()
    if versions.ignores_negative_labels():
        labels = labels.masked_fill(labels < 0, IGNORED_LABEL)
    if from_logits:
        losses = SparseCrossEntropy.apply(rows.float(), labels)
    else:
        shares = rough(torch.div)(rows, rows.sum(1, keepdim=True)).clip(config.epsilon(), 1.0 - config.epsilon())
        losses = torch.nn.functional.nll_loss(shares.log(), labels.long(), reduction="none")
    return losses.to(output.dtype).view(target.shape)


@patch(keras.DTypePolicy, "_should_cast", why="A cast to a dtype that is held as float32 would only drop the mask.")
def _should_cast(original: Function, policy: keras.DTypePolicy, x: Any, autocast: bool, dtype: str) -> bool:
    if not original(policy, x, autocast, dtype):
        return False
    return not native.is_dml(x) or dtypes.stored(core.to_torch_dtype(dtype), x.device) is not x.dtype
