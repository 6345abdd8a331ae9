"""Automatic mixed precision for torch code. Keras casts by its own dtype policies, and does not need this."""

import torch

from keras_dml import activation
from keras_dml.engines.base import DEVICE_TYPE


def autocast(
    enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool | None = None
) -> torch.autocast:
    """A context manager or decorator, the same as `torch.autocast("privateuseone", ...)`.

    If the CPU was chosen it does nothing, so a program can be compared with its float32 self.
    """
    if not isinstance(enabled, bool):
        raise TypeError(
            f"autocast's first argument is `enabled`, True or False, not {enabled!r}. It takes no device, and as a "
            "decorator it needs parentheses: @keras_dml.autocast()."
        )
    device = activation.current_device() or activation.use_device("auto")
    if device.type == "cpu":
        return torch.autocast("cpu", enabled=False)
    return torch.autocast(DEVICE_TYPE, dtype, enabled, cache_enabled)
