"""Thread-local settings, Keras's and ours, that hold for the length of a block."""

import contextlib
from collections.abc import Iterator

from keras.src.backend.common import global_state

DEVICE = "torch_device"  # What `keras.device` sets.
LOGITS_UNUSED = "keras_dml_logits_unused"  # True in a pass over a prompt that throws them away.
get = global_state.get_global_attribute


@contextlib.contextmanager
def setting(name: str, value: object) -> Iterator[None]:
    previous = get(name)
    global_state.set_global_attribute(name, value)
    try:
        yield
    finally:
        global_state.set_global_attribute(name, previous)
