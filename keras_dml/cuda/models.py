"""`DataParallel`, which only makes a model faster on CUDA. Here the model runs as it is."""

from typing import Any

import torch

from keras_dml import reporting
from keras_dml.device_module import naming
from keras_dml.patching import replace


def _parallel(self: Any, module: Any, device_ids: Any = None, output_device: Any = None, dim: int = 0) -> None:
    reporting.warn_once("DataParallel runs each whole batch on one DirectML adapter.")
    torch.nn.Module.__init__(self)
    self.src_device_obj = naming.checked(device_ids[0] if device_ids else None)
    self.module = module.to(self.src_device_obj)
    self.dim = dim
    self.output_device = self.src_device_obj.index or 0
    self.device_ids = [] if naming.on_cpu() else [self.output_device]


replace(torch.nn.DataParallel, "__init__", _parallel, why="The whole batch runs on one adapter.")
