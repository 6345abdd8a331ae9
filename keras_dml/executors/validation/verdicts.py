"""What is known to be wrong with an adapter's driver: its faulty kernels, each with the way that avoids it."""

import enum
import functools
import hashlib
import json
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from keras_dml import caches, engines
from keras_dml.compiler.evaluation import kernel_arguments
from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.compiler.passes import expand
from keras_dml.d3d12 import dxcore
from keras_dml.operands import Operand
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


@functools.cache
def compiler_digest() -> str:
    """What tells this compiler from any other, even under one version number."""
    folders = (Path(__file__).parents[2] / name for name in ("executors", "compiler", "ops", "primitives", "kernels"))
    return hashlib.sha256(b"".join(x.read_bytes() for each in folders for x in sorted(each.rglob("*.py")))).hexdigest()


def device_key(device: torch.device) -> tuple:
    """What a verdict holds for: the adapter, its driver, the engine, the system and this compiler."""
    name = adapters.names()[device.index]
    return name, dxcore.facts(name)[:2], engines.current().identity(), platform.version(), compiler_digest()


def signature(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Signature:
    """What a driver picks a kernel by. It is the same for a call on tensors and for its instruction in a graph."""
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
    """How an instruction for DirectML must be run."""
    device = each.writes[0].buffer.device
    if not (wrong_kernels(device) and (op := each.primitive) and op.kernel):
        return Way.DRIVER
    return way_of(device, signature(op.kernel, *kernel_arguments(op, each.args, each.writes)))


def needs_own_shaders(graph: Graph) -> bool:
    """Whether it has a primitive for which, at some size, DirectML has no right kernel."""
    wrong = wrong_kernels(graph.device())
    names = {name for name, ways in wrong.items() if set(ways.values()) != {Way.GENERIC.name}}
    used = (each.primitive and each.primitive.kernel for each in expand(graph).instructions) if names else ()
    return any(kernel and kernel.name() in names for kernel in used)
