"""Lets a Ctrl-C through the two places where Keras spends time under a bare `except`."""

import sys
from typing import Any

from keras.src.models.functional import Functional

from keras_dml.keras_patches.fast_paths import core
from keras_dml.patching import Function, patch

_WHY = "It would swallow a Ctrl-C."


@patch(core, "compute_output_spec", why=_WHY, aliases="keras")
def _compute_output_spec(original: Function, fn: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Raise a Ctrl-C anew. After any exception Keras calls the function again, from the handler."""
    outer = sys.exc_info()[1]

    def call(*args: Any, **kwargs: Any) -> Any:
        if isinstance(handled := sys.exc_info()[1], KeyboardInterrupt) and handled is not outer:
            raise handled
        return fn(*args, **kwargs)

    return original(call, *args, **kwargs)


@patch(Functional, "_maybe_warn_inputs_struct_mismatch", why=_WHY)
def _check_structure(original: Function, model: Any, inputs: Any, raise_exception: bool = False) -> None:
    try:
        return original(model, inputs, raise_exception=True)
    except ValueError as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
    return original(model, inputs, raise_exception)
