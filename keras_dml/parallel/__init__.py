"""Training in several processes, on torch.distributed. Tensors visit the host, where gloo exchanges them."""

import functools

from keras_dml import patching


@functools.cache
def install() -> None:
    patching.install(__name__)
