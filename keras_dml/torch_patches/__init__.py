"""Patches to torch's Python layer, for the faults that are not in an operator. None of them imports Keras."""

import functools

from keras_dml import patching
from keras_dml.torch_patches import autocast, autograd, exiting, forking, inference_mode
from keras_dml.torch_patches.files import serialization


@functools.cache
def install() -> None:
    patching.load(__name__)
    patching.apply(__name__)
    for module in (autocast, autograd, exiting, forking, inference_mode, serialization):
        module.register()  # What goes into the dispatcher, or into another registry, replaces no attribute.
