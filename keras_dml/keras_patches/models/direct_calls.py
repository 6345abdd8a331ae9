"""Records `model(x)` and `optimizer.apply`, where the user's own loop calls them."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import torch
from keras.src.models.functional import Functional
from keras.src.optimizers.base_optimizer import BaseOptimizer
from torch import Tensor

from keras_dml.jit import replayed, signatures
from keras_dml.jit.policy import DIRECT_CALL, Mode
from keras_dml.jit.replayed import Replayed
from keras_dml.keras_patches.fast_paths import overrides
from keras_dml.keras_patches.models import placement
from keras_dml.keras_patches.training import jit_compile
from keras_dml.keras_patches.training.guarding import CALL_ATTRIBUTE
from keras_dml.patching import Function, patch


def _recorded(
    owner: keras.Model | keras.Optimizer, name: str, function: Function, mode: Callable[[], Mode]
) -> Replayed:
    own = vars(owner)
    found = own.get(CALL_ATTRIBUTE)
    if found is None or found.root is not owner:  # A shallow copy has the original's.
        found = own[CALL_ATTRIBUTE] = Replayed(owner, name, function, mode, DIRECT_CALL)
    return found


def _as_keras_takes(model: keras.Model, x: object) -> Any:
    """An argument as Keras would convert it. It raises if the user's code would see it in another form."""
    if x is None or (isinstance(x, Tensor) and not x.is_cpu):
        return x
    graph = getattr(model, "_functional", model) if type(model).call is keras.Sequential.call else model
    is_graph = isinstance(graph, Functional) and not overrides(graph, Functional, "call")
    if isinstance(x, Tensor) and is_graph and x.dtype is not torch.float64:
        return x
    if not isinstance(x, np.ndarray) or not (is_graph or model._convert_input_args):
        raise signatures.Unrecordable
    if x.dtype != np.float64:
        return x
    dtypes = {model.autocast and model.input_dtype} if model._convert_input_args else {y.dtype for y in graph.inputs}
    if dtypes != {"float32"}:  # Not every adapter has float64.
        raise signatures.Unrecordable
    return x.astype(np.float32)


def _call(model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    return super(keras.Model, model).__call__(*args, **kwargs)


def _mode(model: keras.Model) -> Mode:
    """The mode of direct calls. It is never True, since a direct call is how people look inside a model."""
    return jit_compile.mode(model) and "auto"


@patch(keras.Model, "__call__", why="A call that repeats is recorded.")
def _model_call(original: Function, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    is_plain = all(x is None or type(x) is bool or (isinstance(x, Tensor) and not x.is_cpu) for x in kwargs.values())
    if not is_plain or not replayed.is_free() or not vars(model).get("built") or placement.is_away(model):
        return _call(model, *args, **kwargs)
    bound = functools.partial
    try:
        given = signatures.mapped(bound(_as_keras_takes, model), args)
    except signatures.Unrecordable:
        given = None
    if given is None:
        return _call(model, *args, **kwargs)
    return _recorded(model, f"{model.name}.call", bound(_call, model), bound(_mode, model))((given, kwargs))


@patch(BaseOptimizer, "apply", why="A call that repeats is recorded.")
@patch(keras.optimizers.LossScaleOptimizer, "apply", why="A call that repeats is recorded.")
def _apply(original: Function, optimizer: keras.Optimizer, grads: Any, trainable_variables: Any = None) -> Any:
    are_lists = type(grads) in (list, tuple) and isinstance(trainable_variables, list | tuple | None)
    if not are_lists or not replayed.is_free() or not optimizer.built:
        return original(optimizer, grads, trainable_variables)
    if not all(x is None or (isinstance(x, Tensor) and not x.is_cpu and not x.requires_grad) for x in grads):
        return original(optimizer, grads, trainable_variables)
    call = _recorded(optimizer, f"{optimizer.name}.apply", functools.partial(original, optimizer), lambda: "auto")
    return call(((grads, trainable_variables and list(trainable_variables)), {}))
