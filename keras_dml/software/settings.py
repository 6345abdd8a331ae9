"""Checks the SOFTDML_* variables, which the libraries read for themselves."""

from keras_dml import environment

RANGES = {
    "SOFTDML_ADAPTERS": (0, 16),
    "SOFTDML_BASIC_RENDER": (0, 1),
    "SOFTDML_STRICT": (0, 1),
    "SOFTDML_ROUND_CASTS": (0, 1),
    "SOFTDML_FLOAT64": (0, 1),
    "SOFTDML_FLOAT16": (0, 1),
    "SOFTDML_INT64": (0, 1),
    "SOFTDML_TILED": (0, 1),
    "SOFTDML_META_COMMANDS": (0, 3),
    "SOFTDML_VIEW_BITS": (27, 32),
    "SOFTDML_LONG_VIEWS": (0, 2),
    "SOFTDML_BROKEN_TILES": (0, 1),
    "SOFTDML_BROKEN_ADAPTERS": (0, 16),
    "SOFTDML_COMPUTE_ONLY": (0, 16),
    "SOFTDML_VENDOR": (0, 0xFFFF),
    "SOFTDML_INTEGRATED": (0, 1),
    "SOFTDML_MEMORY_MB": (1, 1 << 20),
}


def check() -> None:
    """Raises RuntimeError for a value that the libraries would misread. A blank one is unset."""
    for name, (lowest, highest) in RANGES.items():
        text = environment.read(name)
        if text and not (text.isascii() and text.isdigit() and lowest <= int(text) <= highest):
            allowed = "0 or 1" if highest == 1 else f"a whole number from {lowest} to {highest}"
            raise RuntimeError(f"{name} is {text!r}. Set it to {allowed}, or unset it.")
