"""Finds all that a model holds: layers, optimizers, metrics, their variables, and the tensors in their attributes."""

from typing import Any

import keras
import torch
from keras.src.ops.node import Node
from torch import Tensor

from keras_dml import torch_compat
from keras_dml.torch_patches import modules

PARTS = (torch.nn.Module, keras.Optimizer, keras.Metric, keras.Loss, keras.Variable, keras.random.SeedGenerator)
# They lead to other models, or hold batches and results.
_PASSED_OVER = frozenset(["_inbound_nodes", "_outbound_nodes", "_losses", "_losses_override", "_torch_params"])


class Parts:
    """All that `root` holds, found without entering the objects in `excluded`."""

    def __init__(self, root: object, excluded: Any = ()) -> None:
        self.objects: list[Any] = []
        self.tensors: list[Tensor] = []
        self.nodes: list[Any] = []
        self._seen = {id(part) for part in excluded}
        self._visit(root)
        for part in self.objects:  # The list grows meanwhile.
            self._visit(vars(part))

    def _visit(self, value: object) -> None:
        if value is None or isinstance(value, (str, int, float)) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, PARTS) or isinstance(getattr(value, "__dict__", {}).get("_seed_generators"), list):
            self.objects.append(value)  # The second kind is a sampler of KerasHub.
        elif isinstance(value, Node):
            self.nodes.append(value)
            self._visit(value.arguments._flat_arguments)
        elif isinstance(value, dict):
            for name, item in list(value.items()):  # Another thread may be using the model.
                if name not in _PASSED_OVER:
                    self._visit(item)
        elif isinstance(value, (list, tuple, set)):
            for item in list(value):
                self._visit(item)

    def of(self, kind: Any) -> list[Any]:
        return [part for part in self.objects if isinstance(part, kind)]

    def state(self) -> list[Tensor]:
        """The values of the variables, and the parameters and buffers of torch modules."""
        found = [variable._value for variable in self.of(keras.Variable)]
        for module in self.of(torch.nn.Module):
            found += [*torch_compat.own_parameters(module).values(), *torch_compat.own_buffers(module).values()]
        return list({id(x): x for x in found if x is not None and not torch.nn.parameter.is_lazy(x)}.values())

    def copies(self, tensors: list[Tensor], device: torch.device) -> list[tuple[Tensor, Tensor]]:
        """Each of the tensors that is elsewhere, paired with a copy on the device."""
        # An adapter holds bfloat16, and perhaps float64, as float32. Such a variable gets its own dtype back.
        widened = {
            id(variable._value): getattr(torch, variable.dtype)
            for variable in self.of(keras.Variable)
            if variable.dtype in ("bfloat16", "float64") and device.type == "cpu"
        }
        return [
            (x, modules.converted(x, lambda y, x=x: y.to(device).to(widened.get(id(x)))))  # type: ignore[misc]
            for x in tensors
            if modules.crosses(x.device, device) and not x.is_meta
        ]
