"""Makes Keras's default device and `keras.device` mean DirectML, not CUDA."""

from collections.abc import Callable
from typing import Any

import torch

from keras_dml import patching
from keras_dml.keras_patches import versions
from keras_dml.keras_patches.fast_paths import core
from keras_dml.patching import Function, patch

resolve: Callable[[Any], str] = str  # Turns an argument of `keras.device` into a torch device. `activation` sets it.


def set_default(device: str) -> None:
    """Set Keras's default device. Name it as tensors do ("cpu", never "cpu:0"), or weights become non-leaf."""
    global _default
    _default = _DEFAULT.new = core.DEFAULT_DEVICE = device


_default = core.DEFAULT_DEVICE
_DEFAULT = patching.derive(core, "DEFAULT_DEVICE", lambda _: _default, why="It is the chosen device.")


@patch(core, "_parse_device_input", why='"gpu" must mean an adapter.', aliases="keras")
def _parse_device_input(original: Function, device_name: Any) -> str:
    if device_name in ("meta", core.DEFAULT_DEVICE):  # Keras asks for these whenever it infers a shape.
        return device_name
    return resolve(device_name) if isinstance(device_name, str | torch.device) else original(device_name)


@patch(versions.backend_module("rnn"), "_is_cuda_cudnn_available", why="It asks of the machine, not of the device.")
def _cudnn_is_available(original: Function) -> bool:
    return str(core.get_device()).startswith("cuda") and original()
