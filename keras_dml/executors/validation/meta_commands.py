"""Whether DirectML may use meta-commands: the kernels that a GPU's maker supplies in its driver."""

import torch

from keras_dml import environment, reporting
from keras_dml.executors.validation import crashes
from keras_dml.runtime import adapters

VARIABLE = "KERAS_DML_META_COMMANDS"
SUSPECT = "meta-command"
_allowed: dict[torch.device, bool] = {}


def are_allowed(device: torch.device) -> bool:
    """Whether an adapter may use them. It is decided once for a process, since the engine keeps its kernels."""
    if device not in _allowed:
        chosen = environment.flag(VARIABLE)
        reason = crashes.reason_to_avoid(device, SUSPECT) if chosen is None else None
        _allowed[device] = chosen is not False and not reason
        if reason:
            reporting.warn_once(
                f"keras-dml does without the driver's own kernels for {adapters.names()[device.index]}, because "
                f"{reason}. The results are right, but may be slower."
            )
    return _allowed[device]
