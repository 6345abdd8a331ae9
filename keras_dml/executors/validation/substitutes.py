"""Runs one primitive by another way than torch-directml's kernel: from a list of one instruction, or on the CPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keras_dml import layout
from keras_dml.compiler.graph import Buffer, Graph, Instruction, Operand, Role, operands
from keras_dml.d3d12 import Refused
from keras_dml.dispatch import fallback
from keras_dml.executors.command_list.executor import CommandList, FusedList
from keras_dml.executors.validation import crashes
from keras_dml.executors.validation.reference import on_host, to_host
from keras_dml.executors.validation.verdicts import Way
from keras_dml.runtime import native
from keras_dml.runtime.native import aten
from keras_dml.tensors import constants, memory
from keras_dml.torch_compat import OpOverload

Kernel = Callable[[tuple, dict], Any]  # It takes a primitive's arguments, and gives what that returns.


def make(way: Way, op: OpOverload, args: tuple, kwargs: dict) -> Kernel:
    """A kernel for all calls with this one's signature. Make it, and call it, inside `native.raw_mode`."""
    if way is Way.DRIVER:
        return functools.partial(native.run_kernel, op)
    compute = functools.partial(_by_cpu, op) if way is Way.CPU else _by_list(way, op, args, kwargs)

    def kernel(args: tuple, kwargs: dict) -> Any:
        results = compute(args, kwargs)
        if kwargs:
            results = [*map(memory.copy, kwargs.values(), results)]
        elif op is aten.native_batch_norm.default:  # torch-directml gives the statistics back.
            results = [results[0], *args[3:5]]
        return results[0] if len(results) == 1 else tuple(results)

    return kernel


def _by_cpu(op: OpOverload, args: tuple, kwargs: dict) -> list[Tensor]:
    like = fallback.tensors(args)[0]
    results = on_host(op, fallback.each(to_host, args), kwargs)
    return [constants.send(x.to(like.dtype).contiguous(), like.device) for x in results]


def _by_list(way: Way, op: OpOverload, args: tuple, kwargs: dict) -> Callable[[tuple, dict], Any]:
    given = fallback.tensors(args)
    device = given[0].device

    def operand(role: Role, dtype: torch.dtype, shape: layout.Shape, strides: layout.Shape) -> Operand:
        return Operand(Buffer(role, dtype, device, layout.span(shape, strides)), tuple(shape), strides)

    def read(x: Any) -> Any:
        return operand(Role.INPUT, x.dtype, x.shape, x.stride()) if isinstance(x, Tensor) else x

    def written(dtype: torch.dtype, shape: layout.Shape) -> Operand:
        return operand(Role.TEMPORARY, dtype, shape, layout.packed(shape))

    if kwargs:
        outs, results = {name: written(x.dtype, x.shape) for name, x in kwargs.items()}, []
    else:
        abstract = fallback.each(lambda x: torch.empty_like(x, device="meta") if isinstance(x, Tensor) else x, args)
        (result,) = on_host(op, abstract, {})
        outs, results = {}, [written(given[-1].dtype if result.is_floating_point() else result.dtype, result.shape)]
    instruction = Instruction(op, fallback.each(read, args), outs, tuple(results))
    graph = Graph(operands(instruction.args), [instruction], instruction.writes)
    kind = CommandList if way is Way.GENERIC else FusedList
    if reason := crashes.reason_to_avoid(device, kind.name):
        raise Refused(reason)
    with crashes.attempt(device, kind.name, str(graph), op.name()):
        if kind is FusedList:
            made: CommandList = FusedList(graph, judge=lambda _, __, rivals: rivals[0])
        else:
            made = CommandList(graph, is_generic=True)
        made(given)
    return lambda args, kwargs: made(fallback.tensors(args))
