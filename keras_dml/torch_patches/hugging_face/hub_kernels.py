"""Keeps transformers on its own layers on an adapter. By default it swaps in compiled kernels from the Hub.

It would refuse the adapter's type, and while CUDA is redirected it would fetch CUDA's kernels.
"""

import sys
from typing import Any

import torch

from keras_dml import patching
from keras_dml.engines.base import DEVICE_TYPE
from keras_dml.patching import Function, patch


def _kernelize(original: Function, model: Any, *, device: Any = None, **options: Any) -> Any:
    """Name an adapter by a device. That library then finds no kernel for it, and puts the layers' own code back."""
    return original(model, device=torch.device(DEVICE_TYPE) if device == DEVICE_TYPE else device, **options)


def install() -> None:
    module = sys.modules.get("transformers.integrations.hub_kernels")
    if hasattr(module, "_kernels_kernelize") and not patching.declared(__name__):
        patch(module, "_kernels_kernelize", why="It has no kernels for an adapter.", group=__name__)(_kernelize)
        patching.apply(__name__)
