"""Whether DirectML may use meta-commands: the kernels that a GPU's maker supplies in its driver."""

import torch

from keras_dml import environment, reporting
from keras_dml.executors.validation import crashes
from keras_dml.runtime import adapters
from keras_dml.runtime.native import aten

VARIABLE, SUSPECT = "KERAS_DML_META_COMMANDS", "meta-command"
# The primitives for which a driver may have one.
PRIMITIVES = (
    *(aten.mm.out, aten.convolution_overrideable.default, aten.native_batch_norm.default),
    *(aten.avg_pool2d.out, aten.max_pool2d_with_indices.out),
    *(aten.sum.IntList_out, aten.mean.out, aten.amax.out, aten.prod.int_out, aten.norm.out, aten.argmax.out),
)
_allowed: dict[torch.device, bool] = {}


def are_allowed(device: torch.device) -> bool:
    """It is decided once for a process, since torch-directml keeps the kernels that it has compiled."""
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
