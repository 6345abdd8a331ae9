"""Names the adapter once, as proof that Keras is using it."""

import sys
from typing import Any

import keras
import torch

from keras_dml import environment
from keras_dml.keras_patches.fast_paths import core, on_adapter
from keras_dml.patching import Function, patch
from keras_dml.runtime import adapters

VARIABLE = "KERAS_DML_QUIET"
_named: set[int] = set()


def announce() -> None:
    if on_adapter() and (index := torch.device(core.get_device()).index or 0) not in _named:
        _named.add(index)
        if sys.stderr and environment.truth(environment.read(VARIABLE) or "0") is False:
            name = adapters.names()[index].encode("ascii", "replace").decode()
            print(f"keras-dml: Keras computes on adapter {index}, {name}. {VARIABLE}=1 hides this.", file=sys.stderr)


@patch(core.Variable, "_initialize", why="The first variable on an adapter is the time to name it.")
def _initialize(original: Function, variable: keras.Variable, *args: Any, **kwargs: Any) -> None:
    original(variable, *args, **kwargs)
    announce()
