"""Decides where a model computes, and keeps its variables there.

Keras computes on its current device wherever the weights are, and then cannot update them. Here the device is that of
the `keras.device` scope, or else the model's home, which `to_device` and `model.to` set, or else the default.
"""

import functools
import types
from typing import Any

import keras
import torch
from keras.src.backend.common import global_state
from keras.src.backend.torch.layer import TorchLayer

from keras_dml import patching, torch_compat, weak
from keras_dml.engines.base import DEVICE_TYPE
from keras_dml.keras_patches import scopes, versions
from keras_dml.keras_patches.fast_paths import core
from keras_dml.keras_patches.models import announcing, default_device, moving
from keras_dml.keras_patches.models.parts import PARTS, Parts
from keras_dml.patching import Function, patch, replace
from keras_dml.runtime.adapters import Adapter
from keras_dml.torch_patches import modules


class _Home(str):
    """A device scope that this module entered, and not the user."""


# Beside the layers and not in them, so that copies and saved files have no home.
_homes: weak.KeyDictionary[Any, _Home] = weak.KeyDictionary()
_checked: weak.KeyDictionary[Any, tuple] = weak.KeyDictionary()


def _to(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        args = (kwargs.pop("device"), *args)
    if args and _is_choice(args[0]):
        args = (default_device.resolve(f"gpu:{args[0]}" if isinstance(args[0], int) else args[0]), *args[1:])
    return torch.nn.Module.to(layer, *args, **kwargs)


def place(holder: object, device: torch.device) -> None:
    """Move a model, layer, optimizer or metric, or a list of them, and make `device` the home of its layers."""
    given = holder if isinstance(holder, (list, tuple)) else [holder]
    if wrong := [each for each in given if not isinstance(each, PARTS)]:
        raise TypeError(
            f"to_device moves models, layers, optimizers, metrics and variables, and not a {type(wrong[0]).__name__}. "
            "The model comes first: to_device(model, device). For a tensor, use tensor.to(device)."
        )
    parts = Parts(given)
    moving.move(parts, device)
    for layer in parts.of(keras.Layer):
        _homes[layer] = _Home(device)
        _checked.pop(layer, None)
        if maker := next((kind for kind in type(layer).__mro__ if "generate" in vars(kind)), None):
            _generate_at_home(maker)
    patching.apply("homes")


def _is_choice(value: object) -> bool:
    if isinstance(value, str):
        return value.lower().startswith(("gpu", "dml"))
    return type(value) is int or isinstance(value, Adapter)


def _apply(layer: keras.Layer, convert: modules.Convert, recurse: bool = True) -> Any:
    device = modules.destination(convert) if recurse and not global_state.get_global_attribute("moving") else None
    if device is None:
        return torch_compat.convert_tensors(layer, convert, recurse)
    if device.type in ("cpu", DEVICE_TYPE):
        place(layer, device)
    else:
        for each in Parts(layer).of(keras.Layer):
            _homes.pop(each, None)
    with scopes.setting("moving", True):  # The layers inside have been dealt with.
        return torch_compat.convert_tensors(layer, convert, recurse)


replace(TorchLayer, "to", _to, why="It must take Keras's names for an adapter too.")
replace(TorchLayer, "_apply", _apply, why="torch does not know of the metrics' and the optimizers' variables.")


def _in_users_scope() -> bool:
    return not isinstance(global_state.get_global_attribute(scopes.DEVICE), _Home | None)


def is_away(layer: keras.Layer) -> bool:
    """Whether a call to the layer computes on another device than the current one."""
    home = _homes.get(layer) if _homes else None
    return home is not None and home != core.get_device() and not _in_users_scope()


_AT_HOME = "A layer computes on its home. Only a program that gives one a home pays for this."


@patch(keras.Layer, "__call__", why=_AT_HOME, group="homes")
def _at_home(original: Function, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
    if not is_away(layer):
        return original(layer, *args, **kwargs)
    with scopes.setting(scopes.DEVICE, _homes[layer]):
        return original(layer, *args, **kwargs)


@functools.cache
def _generate_at_home(owner: type) -> None:
    if isinstance(vars(owner)["generate"], types.FunctionType):
        patch(owner, "generate", why=_AT_HOME, group="homes")(_at_home)


@patch(versions.trainer_class(), *versions.LOOPS, why="The variables must be where the model computes.")
def settling(original: Function, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    def run(model: keras.Model) -> Any:
        announcing.announce()
        if original.__name__ == "fit" and not _is_known_to_be_here(model):
            _checked.pop(model, None)
        # Inference in a scope is a visit: nothing moves.
        if original.__name__ in versions.TRAINING_LOOPS or not _in_users_scope():
            _settle(model)
        return original(model, *args, **kwargs)

    return _at_home(run, model)


def _is_known_to_be_here(model: keras.Model) -> bool:
    """Whether the step's guard shows that the model is on this device, which is much quicker than a walk."""
    guard = getattr(getattr(model, "train_function", None), "guard", None)
    return guard is not None and guard.is_unchanged_on(str(core.get_device()))


def _settle(model: keras.Model) -> None:
    """Bring the model to the current device, but for layers that have a home elsewhere."""
    device = str(core.get_device())
    if _checked.get(model) == _circumstances(model, device):
        return
    if device == "cpu" or device.startswith(DEVICE_TYPE):
        away = [] if _in_users_scope() else [layer for layer, home in list(_homes.items()) if home != device]
        theirs = [each for layer in away for each in (*layer._trainable_variables, *layer._non_trainable_variables)]
        moving.move(Parts(model, excluded=away + theirs), torch.device(device))
    _checked[model] = _circumstances(model, device)


def _circumstances(model: keras.Model, device: str) -> tuple:
    return device, moving.count, id(getattr(model, "optimizer", None)), model.built
