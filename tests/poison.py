"""Makes every replay find poison in a temporary that it has not yet written, so that a partial write shows."""

import torch

from keras_dml import compiler
from keras_dml.compiler.graph import COPY, Buffer, Instruction, Operand, Role
from keras_dml.compiler.passes import memory_plan
from keras_dml.compiler.passes.memory_plan import plan_memory
from keras_dml.compiler.verifier import verify
from keras_dml.d3d12.descriptions import DATA_TYPES, Layout, Operator
from keras_dml.executors.command_list.schedule import Schedule, Step, Use
from keras_dml.runtime import queues
from keras_dml.runtime.native import aten
from keras_dml.tensors import constants


def _constant(value, dtype, device, shape):
    buffer = Buffer(Role.CONSTANT, dtype, device, 1, constants.scalar(value, dtype, device))
    return Operand(buffer, shape, (0,) * len(shape))


def _fill(buffer):
    dtype, device, whole = buffer.dtype, buffer.device, Operand(buffer, (buffer.size,), (1,))
    value = torch.nan if dtype.is_floating_point else True if dtype is torch.bool else torch.iinfo(dtype).min + 101
    source = _constant(value, dtype, device, whole.shape)
    if dtype.itemsize < 8:
        return Instruction(COPY, (source, whole), {})
    places = _constant(0, torch.int32, device, whole.shape)
    return Instruction(aten.index_select.out, (source, 0, places), {"out": whole})


def plan_with_poison(graph):
    """The plan, with a fill wherever a temporary's life begins, unless that is on top of one of its own operands."""
    planned, born, instructions = plan_memory(graph), set(), []
    for before, after in zip(graph.instructions, planned.instructions, strict=True):
        for old, new in zip(before.writes, after.writes, strict=True):
            is_fresh = old.buffer.role is Role.TEMPORARY and old.buffer not in born and not after.results
            if is_fresh and all(x.buffer is not new.buffer for x in after.reads):
                instructions.append(_fill(new.buffer))
            born.add(old.buffer)
        instructions.append(after)
    return planned._replace(instructions=instructions)


def waves_with_poison(schedule, waves=Schedule.waves):
    """The waves, each after one that fills the blocks whose life begins in it."""
    born, result = set(), []
    fills = {x.block.size: _filler(x.block.size) for step in schedule.steps for x in step.writes if not x.block.home}
    kernels = queues.compiler_of(schedule.queue).compile(fills.values())
    for wave in waves(schedule):
        fresh = {x.block: None for step in wave for x in step.writes if not x.block.home and x.block not in born}
        born.update(fresh)
        poisoning = [Step(kernels[fills[x.size]], [], [Use(x, x.size)], None, ("poison", [])) for x in fresh]
        result += [poisoning, wave] if fresh else [wave]
    return result


def _filler(size):
    """NaN as a float, a negative integer, and true."""
    words = Layout(torch.uint32, (1, 1, 1, size // 4), (0, 0, 0, 1), size)
    return Operator(103, (words, DATA_TYPES[torch.uint32], b"\xfd" * 2 + b"\xff" * 2))


def install(monkeypatch, poisoned):
    """Each pass is given a graph that has been verified."""
    monkeypatch.setattr(compiler, "PASSES", tuple(step for each in compiler.PASSES for step in (verify, each)))
    if poisoned:
        monkeypatch.setattr(memory_plan, "plan_memory", plan_with_poison)
        monkeypatch.setattr(Schedule, "waves", waves_with_poison)
