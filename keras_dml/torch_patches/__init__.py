"""Patches to torch's Python layer, for the faults that are not in an operator. None of them imports Keras."""

import functools

from keras_dml import patching
from keras_dml.torch_patches import autocast, autograd, exiting, forking, hugging_face
from keras_dml.torch_patches.files import serialization


@functools.cache
def install() -> None:
    hugging_face.install()
    patching.install(__name__)
    for module in (autocast, autograd, exiting, forking, serialization):
        module.register()  # What goes into the dispatcher, or into another registry, replaces no attribute.
