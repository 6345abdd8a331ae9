"""The one setting for all recording."""

from typing import Any

from keras_dml import environment

VARIABLE = "KERAS_DML_RECORD"


def mode(own: Any) -> Any:
    """What a `jit_compile` of True, False or "auto" comes to. False is always obeyed."""
    text = environment.read(VARIABLE)
    if (chosen := environment.truth(text)) is None and text.lower() not in ("", "auto"):
        raise ValueError(f"{VARIABLE} must be 'auto', 'on' or 'off', not {text!r}.")
    return own if chosen is None or not own else chosen
