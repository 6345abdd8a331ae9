"""The patches to torch that only torch-directml needs, mostly because its tensors have no storage."""

import functools

from keras_dml import patching
from keras_dml.engines.torch_directml.patches import directml_functions, inference_mode


@functools.cache
def install() -> None:
    patching.install(__name__)
    directml_functions.register()
    inference_mode.register()
