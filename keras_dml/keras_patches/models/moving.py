"""Moves a whole model between devices, with its optimizers and metrics."""

import threading
from typing import Any

import keras
import torch

from keras_dml import torch_compat
from keras_dml.engines.base import DEVICE_TYPE
from keras_dml.keras_patches.fast_paths import core
from keras_dml.keras_patches.models.parts import Parts
from keras_dml.keras_patches.optimizers import flat_state
from keras_dml.keras_patches.training.guarding import CALL_ATTRIBUTE, GENERATION_ATTRIBUTE
from keras_dml.keras_patches.training.step_function import StepFunction
from keras_dml.patching import Function, patch
from keras_dml.tensors import swapping
from keras_dml.torch_patches import modules

_lock = threading.RLock()
count = 0  # How many moves there have been.


@patch(keras.Layer, "add_weight", why="A model that does not fit needs another remedy than a smaller batch.")
def _advising(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Make or move weights, and say what to do if there is no room for them."""
    try:
        return function(*args, **kwargs)
    except torch.OutOfMemoryError as error:
        error.args = (
            f"{error}\nIt was a model's weights that found no room. If the model is too large for this GPU, build or "
            "load it inside `with keras.device('cpu'):`, and call model.quantize('int8') or ('int4') there. It then "
            "moves to the GPU at its first use, in a quarter or a seventh of the memory.",
        )
        raise


def move(parts: Parts, device: torch.device) -> None:
    """Move the parts. All is copied before any is replaced, so running out of memory leaves the model as it was."""
    global count
    with _lock:
        state = parts.state()
        pairs = _advising(parts.copies, state, device)
        if not pairs:
            return
        adapter = device if device.type == DEVICE_TYPE else pairs[0][0].device
        derived = _derived(parts, {id(x) for x in state}, device)
        swapping.commit(pairs)
        for attributes, name, value in derived:
            attributes[name] = value
        count += 1
        for part in (*parts.of(keras.Optimizer), *parts.of(keras.Model)):
            vars(part).pop(CALL_ATTRIBUTE, None)
            vars(part).pop(GENERATION_ATTRIBUTE, None)
        for optimizer in parts.of(keras.Optimizer):
            flat_state.forget(optimizer)
        for module in parts.of(torch.nn.RNNBase):
            module._init_flat_weights()
        for model in parts.of(keras.Model):
            _renew_steps(model, adapter)


def _derived(parts: Parts, state: set[int], device: torch.device) -> list[tuple[dict, str, Any]]:
    """Copies of the plain tensors that Keras keeps: a Normalization's mean, or a constant in a functional graph."""

    def stays(x: object) -> bool:
        return not isinstance(x, torch.Tensor) or id(x) in state or x.is_meta or not modules.crosses(x.device, device)

    def copy(x: Any) -> Any:
        return x if stays(x) else x.detach().to(device)

    own = [vars(part) for part in parts.objects if type(part).__module__.partition(".")[0] in ("keras", "keras_hub")]
    calls = [vars(node.arguments) for node in parts.nodes if not all(map(stays, node.arguments._flat_arguments))]
    return [(each, name, copy(x)) for each in own for name, x in list(each.items()) if not stays(x)] + [
        (call, name, keras.tree.map_structure(copy, call[name]))
        for call in calls
        for name in ("args", "kwargs", "_flat_arguments")
    ]


def _renew_steps(model: keras.Model, adapter: torch.device) -> None:
    """Make the step functions anew. Recordings hold the old adapter's memory, and `torch.compile` needs the CPU."""
    for kind in ("train", "test", "predict"):
        function = getattr(model, f"{kind}_function", None)
        made_by_keras = str(getattr(function, "__module__", "")).startswith(("keras.", torch_compat.DYNAMO))
        if isinstance(function, StepFunction) or made_by_keras:
            with core.device_scope(str(adapter)):  # Steps that are made for an adapter also run on the CPU.
                getattr(model, f"make_{kind}_function")(force=True)
