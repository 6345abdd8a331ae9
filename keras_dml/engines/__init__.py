"""The engines, of which a process has one, since torch has one slot for a device of another's making."""

import functools
import importlib

from keras_dml.engines.base import Engine


@functools.cache
def current() -> Engine:
    """The engine for the installed torch. Its first use loads it, so Direct3D must be there by then."""
    return importlib.import_module("keras_dml.engines.torch_directml.engine").TorchDirectML()
