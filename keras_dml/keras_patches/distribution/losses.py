"""Reduces a loss over the batches of all the workers, as one worker would over their union.

Gradients and logs are averaged by the workers' rows, which is right for a plain mean. Any other reduction adds up its
numerator and its divisor over the workers. A function that combines rows by itself is given everyone's rows.
"""

import contextlib
from typing import Any

import keras
import numpy as np
import torch
from keras import ops, tree
from keras.src.backend.common import masking
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.losses import loss as keras_loss
from torch import Tensor

from keras_dml.jit.user_code.libraries import foreign_code
from keras_dml.keras_patches import scopes, versions
from keras_dml.keras_patches.distribution import metrics, probing, steps
from keras_dml.parallel import job
from keras_dml.patching import Function, patch

_COMBINES_ROWS = "_keras_dml_combines_rows"  # An attribute of a loss or a metric that has been tried.
_COMBINING = ("circle", "dice", "tversky")
_WHY = "Its function may combine the rows of a batch."
_JOINED = "keras_dml_joined"  # A setting: whether this is inside a call on all the workers' rows.


def _step() -> steps.JointStep | None:
    return None if in_symbolic_scope() else steps.current()


@patch(keras_loss, "reduce_weighted_values", why="A sum or a divisor must cover all the workers.", aliases="keras")
def _reduce(
    original: Function,
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: str | None = None,
) -> Any:
    if not _step() or scopes.get(_JOINED):
        return original(values, sample_weight, mask, reduction, dtype)
    values = ops.convert_to_tensor(values, dtype)
    by_weights = reduction == "mean_with_sample_weight" and (sample_weight is not None or mask is not None)
    by_mask = reduction in ("mean", "sum_over_batch_size") and mask is not None
    if not values.dim() or not (by_weights or by_mask or reduction == "sum"):
        return original(values, sample_weight, mask, reduction, dtype)
    weighted = original(values, sample_weight, mask, "none", dtype)
    wide = "float64" if weighted.dtype is torch.float64 else "float32"
    total = ops.cast(weighted, wide).sum()
    if reduction == "sum":
        return _noted(steps.summed(total)[0].to(weighted.dtype))
    if by_mask:
        valid = ops.cast(mask, wide)
        divisor = valid.sum() * (weighted.numel() / max(valid.numel(), 1))  # The mask may have been broadcast.
    else:
        own = None if sample_weight is None else ops.cast(sample_weight, wide).clone()  # Older releases write to it.
        weights = ops.cast(keras_loss.apply_mask(own, mask, wide, "sum"), wide)
        divisor = weights.sum() if weights.dim() else weights * steps.share(weights.device)
    return ops.divide_no_nan(*steps.summed(total, divisor)).to(weighted.dtype)


@patch(keras.Loss, "__call__", why=_WHY)
def _call_loss(original: Function, loss: keras.Loss, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
    def values(*pair: Any) -> Any:
        return loss.call(*tree.map_structure(lambda x: ops.convert_to_tensor(x, loss.dtype), pair))

    return _noted(_call(original, loss, values, (y_true, y_pred, sample_weight)))


@patch(keras.metrics.MeanMetricWrapper, "update_state", why=_WHY)
def _update_wrapper(original: Function, metric: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
    def values(*pair: Any) -> Any:
        return metric._fn(*pair, **metric._fn_kwargs)

    return _call(original, metric, values, (y_true, y_pred, sample_weight))


def _call(method: Function, owner: object, values: Function, arguments: tuple) -> Any:
    """Call a loss or a metric, on all the workers' rows if need be. `values` gives what it would reduce."""
    step = _step()
    if not step or scopes.get(_JOINED) or not _has_rows(step, arguments[1]):
        return method(owner, *arguments)
    if not _combines_rows(owner, values, arguments[:2], step.own_rows) or not steps.can_join(step):
        return method(owner, *arguments)
    with scopes.setting(_JOINED, True):
        return method(owner, *_joined(step, arguments))


def _combines_rows(owner: object, values: Function, pair: tuple, rows: int) -> bool:
    """Whether its function combines rows. Keras's are known, so a step that makes one anew can still be recorded."""
    function = getattr(owner, "fn", None) or getattr(owner, "_fn", owner)
    is_keras = all(str(getattr(x, "__module__", "")).startswith("keras.") for x in (owner, function))
    if is_keras and not foreign_code(function):
        axis = getattr(owner, "_fn_kwargs", {}).get("axis")
        return getattr(function, "__name__", "") in _COMBINING and (axis is None or 0 in np.ravel(axis))
    if _COMBINES_ROWS not in vars(owner):
        vars(owner)[_COMBINES_ROWS] = _is_seen_to_combine(owner, values, pair, rows)
    return vars(owner)[_COMBINES_ROWS]


def _is_seen_to_combine(owner: object, values: Function, pair: tuple, rows: int) -> bool:
    """Whether the result is one number, or a row's value depends on the other rows, on any worker."""

    def on_host(arguments: tuple) -> np.ndarray:
        with probing.leaving_no_trace(owner):
            return np.asarray(ops.convert_to_numpy(values(*arguments)), np.float64)

    verdict = None  # It takes batches of one size only, or has an error that the real call will show.
    with contextlib.suppress(Exception):
        whole = on_host(pair)
        combines = not whole.ndim
        if not combines:
            part = on_host(probing.map_rows(lambda x: x[: max(rows // 2, 1)], pair)).ravel()
            combines = not np.allclose(part, whole.ravel()[: part.size], 1e-3, 1e-5, equal_nan=True)
        if combines:
            on_host(probing.doubled(pair))
        verdict = combines
    verdicts = job.gather("try a loss or a metric", verdict)
    return any(verdicts) and None not in verdicts


def _has_rows(step: steps.JointStep, x: object) -> bool:
    return all(isinstance(each, Tensor) and each.shape[:1] == (step.own_rows,) for each in tree.flatten(x))


def _joined(step: steps.JointStep, arguments: object) -> Any:
    """The arguments and their masks, with the rows of all the workers."""
    leaves = tree.flatten(arguments)
    masks = [masking.get_keras_mask(x) if isinstance(x, Tensor) else None for x in leaves]
    batched = {id(x): ops.convert_to_tensor(x) for x in leaves + masks if _has_rows(step, x)}
    whole = dict(zip(batched, steps.joined(step, list(batched.values())), strict=True))
    for x, mask in zip(leaves, masks, strict=True):
        if id(x) in whole and mask is not None:
            masking.set_keras_mask(whole[id(x)], whole.get(id(mask), mask))
    return tree.pack_sequence_as(arguments, [whole.get(id(x), x) for x in leaves])


@patch(keras.metrics.Mean, "update_state", why="One number for a batch would count once for each worker.")
def _update_mean(original: Function, metric: keras.Metric, values: Any, sample_weight: Any = None) -> Any:
    if step := _step():
        metrics.note_update(step.model, metric)
        if sample_weight is None and not (own := ops.convert_to_tensor(values)).dim():
            sample_weight = steps.share(own.device)
        elif scopes.get(_JOINED):
            sample_weight = _by_share(ops.convert_to_tensor(values), sample_weight)
    return original(metric, values, sample_weight)


def _by_share(values: Tensor, sample_weight: Any) -> Tensor:
    """The weights for rows that every worker has, and whose counts are added up."""
    own_share = steps.share(values.device)
    return own_share.expand(len(values)) if sample_weight is None else ops.multiply(sample_weight, own_share)


@patch(versions.base_trainer_class(), "compute_loss", "_compute_loss", why="A `Sum` may be given the loss.")
def _compute_loss(original: Function, *args: Any, **kwargs: Any) -> Any:
    return _noted(original(*args, **kwargs))


def _noted(loss: Any) -> Any:
    if (step := _step()) and isinstance(loss, Tensor) and not loss.dim():
        step.losses.append(loss.detach())
    return loss


@patch(keras.metrics.Sum, "update_state", why="A loss stands for all the workers' rows already.")
def _update_sum(original: Function, metric: keras.Metric, values: Any, sample_weight: Any = None) -> Any:
    if (step := _step()) and step.losses and sample_weight is None and isinstance(values, Tensor) and not values.dim():
        is_loss = torch.stack([values == each for each in step.losses]).any()
        sample_weight = torch.where(is_loss, steps.share(values.device), 1.0)
    return original(metric, values, sample_weight)
