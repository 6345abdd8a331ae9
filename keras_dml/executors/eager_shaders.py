"""Runs the matmul with quantized weights outside a list: by the shader that a list has for it, on the spot."""

import collections
import dataclasses
import functools

import torch
from torch import Tensor

from keras_dml import layout, reporting, torch_compat
from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.d3d12 import Refused
from keras_dml.dispatch import fallback
from keras_dml.engines.base import LOCK
from keras_dml.executors import background, tiered
from keras_dml.executors.command_list.executor import CommandList
from keras_dml.executors.tiers import COMMAND_LIST, FUSED_LIST
from keras_dml.executors.validation import crashes, self_test, trial, verdicts
from keras_dml.operands import Buffer, Operand, Role
from keras_dml.ops import quantized
from keras_dml.primitives.base import BY_KERNEL
from keras_dml.primitives.quantized import matmul
from keras_dml.runtime import native, recovery
from keras_dml.tensors import checks
from keras_dml.torch_compat import OpOverload

_MAX_GRAPHS = 256
_graphs: collections.OrderedDict[tuple, Graph] = collections.OrderedDict()  # The most recently used are last.
_failed: set[torch.device] = set()


def are_usable(device: torch.device) -> bool:
    """Whether our shaders may run here. The first call on a new driver waits for their self-test."""
    return device not in _failed and tiered.choice() != "python" and _has_passed(device)


@functools.cache
def _has_passed(device: torch.device) -> bool:
    try:
        if reason := crashes.reason_to_avoid(device, FUSED_LIST.name):
            raise Refused(reason)
        self_test.require(device, FUSED_LIST)
    except Refused as error:
        _give_up(device, error)
    return device not in _failed


def _give_up(device: torch.device, error: Exception) -> None:
    _failed.add(device)
    reporting.warn_once(
        f"keras-dml does without its own shaders for quantized weights, because {error}. The results are right, but "
        "each layer's weights are unpacked in every call."
    )


def _run(op: OpOverload, args: tuple, kwargs: dict) -> None:
    tensors = fallback.tensors((args, kwargs))
    device = tensors[0].device
    with LOCK, native.raw_mode(), torch_compat.no_autocast(), torch_compat.no_torch_function():
        if device not in _failed:
            try:
                return _run_shader(op, args, kwargs, tensors)
            except (Refused, OSError) as error:
                recovery.require_present(device, op.name())
                _give_up(device, error)
        checks.ungated(lambda: quantized.by_directml(*args, **kwargs))


def _run_shader(op: OpOverload, args: tuple, kwargs: dict, tensors: list[Tensor]) -> None:
    key = tensors[0].device, verdicts.signature(op, args, kwargs)
    graph = _graphs[key] = _graphs.pop(key) if key in _graphs else _lowered(op, args, kwargs)
    if len(_graphs) > _MAX_GRAPHS:
        _graphs.popitem(last=False)
    names = {  # As state they are used where they lie. An input would be copied.
        x.buffer: dataclasses.replace(x.buffer, role=Role.STATE, tensor=tensor)
        for x, tensor in zip(graph.inputs, tensors, strict=True)
    }
    made = CommandList(Graph([], [each.renamed(names) for each in graph.instructions], []))
    made.is_profiled = False
    made([])


def _lowered(op: OpOverload, args: tuple, kwargs: dict) -> Graph:
    """A call's kernels, which have passed their trial. The graph's inputs stand for its tensors."""
    stand_ins = []

    def operand(x: Tensor) -> Operand:
        stand_ins.append(Buffer(Role.INPUT, x.dtype, x.device, layout.span(x.shape, x.stride())))
        return Operand(stand_ins[-1], tuple(x.shape), x.stride())

    reads, writes = fallback.each(operand, (args, tuple(kwargs.values())), Tensor)
    graph = COMMAND_LIST.lower(Graph([x.flat for x in stand_ins], [Instruction(BY_KERNEL[op], reads, writes)], []))
    background.finish(trial.run(graph))
    return graph


assert matmul.kernel
native.watched[matmul.kernel] = _run
