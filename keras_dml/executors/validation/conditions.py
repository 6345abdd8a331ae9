"""The conditions under which a timing or a check was made, and so holds."""

import torch

from keras_dml import engines
from keras_dml.executors.validation import meta_commands, verdicts


def tuning_key(device: torch.device) -> tuple:
    """The adapter, its driver, its known faults and its target."""
    engine = engines.current()
    faults = verdicts.wrong_kernels(device), meta_commands.are_allowed(device)
    return verdicts.device_key(device), *faults, engine.target(device), engine.is_dry_run()
