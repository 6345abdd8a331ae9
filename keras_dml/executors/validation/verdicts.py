"""What is known to be wrong with an adapter's driver: its faulty kernels, each with the way that avoids it."""

import enum
import json
import platform
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keras_dml import caches, engines, kernels
from keras_dml.compiler.graph import Graph, Instruction, Operand
from keras_dml.d3d12 import dxcore
from keras_dml.runtime import adapters
from keras_dml.torch_compat import OpOverload

_KIND = "wrong-kernels"
Signature = tuple  # A primitive, and its arguments with a dtype, a shape and strides for each tensor.


class Way(enum.Enum):
    """A way to run a primitive. Each is tried if those before it give wrong numbers."""

    DRIVER = "the driver's kernel"  # Whatever DirectML chooses, which may be a meta-command of the GPU's maker.
    GENERIC = "DirectML's generic shader"
    OURS = "a shader of its own"
    CPU = "the CPU"


_ways: dict[torch.device, dict[str, dict[str, str]]] = {}  # By a primitive's name, and by its signature's text.


def device_key(device: torch.device) -> tuple:
    """What a verdict holds for: the adapter, its driver, torch-directml, the system and this compiler."""
    name = adapters.names()[device.index]
    return name, dxcore.facts(name)[:2], engines.current().identity(), platform.version(), kernels.generator()


def signature(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Signature:
    """It is the same for a call on tensors and for its instruction in a graph."""
    return op, *map(_describe, args), *map(_describe, kwargs.values())


def _describe(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.dtype, tuple(x.shape), x.stride()
    if isinstance(x, Operand):
        return x.buffer.dtype, x.shape, x.strides
    return tuple(map(_describe, x)) if isinstance(x, (list, tuple)) else x


def wrong_kernels(device: torch.device) -> dict[str, dict[str, str]]:
    """For each primitive that has any, by name, the signatures that are wrong and the names of their ways."""
    if device not in _ways:
        _ways[device] = _stored(device)
    return _ways[device]


def _stored(device: torch.device) -> dict[str, dict[str, str]]:
    return json.loads(caches.read(_KIND, device_key(device)) or b"{}")


def convict(device: torch.device, kernel: Signature, way: Way) -> None:
    """Remember that a kernel is wrong, and how to run it instead. `wrong_kernels` then gives a new object."""
    known = [wrong_kernels(device), _stored(device), {kernel[0].name(): {repr(kernel[1:]): way.name}}]
    ways: dict[str, dict[str, str]] = {}
    for name, found in (item for each in known for item in each.items()):
        ways.setdefault(name, {}).update(found)
    _ways[device] = ways
    caches.write(_KIND, device_key(device), json.dumps(ways).encode())


def way_of(device: torch.device, kernel: Signature) -> Way:
    found = wrong_kernels(device).get(kernel[0].name())
    return Way[found.get(repr(kernel[1:]), Way.DRIVER.name)] if found else Way.DRIVER


def way_for(each: Instruction) -> Way:
    device = each.writes[0].buffer.device
    return way_of(device, signature(each.op, each.args, each.kwargs)) if wrong_kernels(device) else Way.DRIVER


def needs_own_shaders(graph: Graph) -> bool:
    """Whether it has a primitive for which, at some size, DirectML has no right kernel."""
    wrong = wrong_kernels(graph.device())
    names = {name for name, ways in wrong.items() if set(ways.values()) != {Way.GENERIC.name}}
    return bool(names) and any(each.op.name() in names for each in graph.instructions)
