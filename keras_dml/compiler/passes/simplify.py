"""Passes that shorten a recording. None of them reorders instructions, or changes what an operator computes."""

import bisect
import collections
import dataclasses
import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from keras_dml import torch_compat
from keras_dml.compiler.graph import COPY, Buffer, Graph, Instruction, Operand, Role, substitute
from keras_dml.dispatch import fallback
from keras_dml.runtime import native
from keras_dml.runtime.native import aten
from keras_dml.tensors import buffers

# DirectML lets these write over an operand that is laid out like their result.
ELEMENTWISE = {
    getattr(aten, name).out
    for name in ("add", "mul", "div", "neg", "abs", "exp", "log", "sqrt", "sigmoid", "tanh", "erf", "sgn")
} | {aten.maximum.out, aten.minimum.out}
# Sharing a result keeps it alive for longer, and a constant lives as long as the recording.
_MAX_SHARED, _MAX_CONSTANT = 1 << 16, 1 << 20


def overwritable(each: Instruction) -> list[Buffer]:
    """The operands' buffers that the result could be written over, if nothing needs them afterwards."""
    if each.op not in ELEMENTWISE:
        return []
    result = each.writes[0]
    laid_out_otherwise = {x.buffer for x in each.reads if x[1:] != result[1:]}
    return [x for x, _, _ in each.reads if x.kind == result.buffer.kind and x not in laid_out_otherwise]


def _values(graph: Graph) -> set[Buffer]:
    """The temporaries that are written once, and do not leave the step."""
    counts = collections.Counter(operand.buffer for each in graph.instructions for operand in each.writes)
    once = {buffer for buffer, count in counts.items() if count == 1 and buffer.role is Role.TEMPORARY}
    return once - {operand.buffer for operand in graph.outputs}


def drop_dead(graph: Graph) -> Graph:
    """Drop an instruction whose results nothing uses."""
    needed, kept = {operand.buffer for operand in graph.outputs}, []
    for each in reversed(graph.instructions):
        if any(x.buffer in needed or x.buffer.role is not Role.TEMPORARY for x in each.writes):
            needed.update(operand.buffer for operand in each.reads)
            kept.append(each)
    return graph._replace(instructions=kept[::-1])


def _plain_copy(instruction: Instruction) -> tuple[Operand, Operand] | None:
    """The source and the target, if this only duplicates the start of a buffer."""
    if instruction.op is COPY:
        source, target = instruction.args[:2]
        same = source.shape == target.shape and (source.strides == target.strides or target.shape == (1,))
        if same and source.buffer.dtype is target.buffer.dtype:
            return source, target
    elif instruction.op is aten.sum.IntList_out and math.prod(instruction.reads[0].shape) == 1:
        return instruction.reads[0], instruction.writes[0]
    return None


def _widens(instruction: Instruction) -> bool:
    if instruction.op is not COPY:
        return False
    source, target = instruction.args[:2]
    return (source.buffer.dtype, target.buffer.dtype) == (torch.int32, torch.int64) and source[1:] == target[1:]


def scope(buffer: Buffer) -> Hashable:
    """Tensors from outside may be views of one another, so a write to one counts as a write to all of its dtype."""
    return buffer.dtype if buffer.role in (Role.STATE, Role.INPUT) else buffer


def drop_copies(graph: Graph) -> Graph:
    """Use the source in place of a copy, where it does not change while the copy is in use."""
    values, last = _values(graph), graph.last_uses()
    writes = collections.defaultdict(list)
    for at, each in enumerate(graph.instructions):
        for operand in each.writes:
            writes[scope(operand.buffer)].append(at)
    names: dict[Buffer, Buffer] = {}
    narrow: dict[Buffer, Buffer] = {}  # The int32 that an int64 buffer was made from.
    kept = []

    def unchanged(source: Buffer, start: int, copy: Buffer) -> bool:
        places = writes[scope(source)]
        return bisect.bisect(places, start) == bisect.bisect(places, last[copy])

    for at, each in enumerate(graph.instructions):
        each = each.renamed(names)
        if each.op is COPY and not _plain_copy(each) and (source := narrow.get(each.args[0].buffer)):
            each = Instruction(COPY, (each.args[0]._replace(buffer=source), each.args[1]), {})
        if (is_plain := bool(_plain_copy(each))) or _widens(each):
            source, target = each.reads[0].buffer, each.writes[0].buffer
            if target in values and target.size <= source.size and unchanged(source, at, target):
                if is_plain:
                    names[target] = source
                    continue
                narrow[target] = source
        kept.append(each)
    return graph._replace(instructions=kept)


def fold_constants(graph: Graph) -> Graph:
    """Run an instruction that reads only constants now, and make constants of its results."""
    values, kept = _values(graph), []
    names: dict[Buffer, Buffer] = {}
    for each in graph.instructions:
        each = each.renamed(names)
        fixed = all(operand.buffer.role is Role.CONSTANT for operand in each.reads)
        if fixed and all(x.buffer in values and x.buffer.size <= _MAX_CONSTANT for x in each.writes):
            for buffer, tensor in _evaluate(each).items():
                names[buffer] = dataclasses.replace(buffer, role=Role.CONSTANT, tensor=tensor)
        else:
            kept.append(each)
    return graph._replace(instructions=kept)


def _evaluate(each: Instruction) -> dict[Buffer, Tensor]:
    written: dict[Buffer, Any] = (
        {} if each.results else {x: buffers.empty((x.size,), x.dtype, x.device) for x, _, _ in each.writes}
    )
    with torch_compat.below_autograd():
        operands = substitute(
            lambda x: x.of(written[x.buffer] if x.buffer.tensor is None else x.buffer.tensor), (each.args, each.kwargs)
        )
        returned = fallback.tensors(native.execute(each.op, *operands))
    return written | {x.buffer: tensor for x, tensor in zip(each.results, returned, strict=False) if x}


def share_results(graph: Graph) -> Graph:
    """Drop an instruction that repeats an earlier one on unchanged operands."""
    values, kept = _values(graph), []
    versions: collections.Counter[Hashable] = collections.Counter()
    names: dict[Buffer, Buffer] = {}
    earlier: dict[Hashable, Instruction] = {}

    def identity(x: Operand) -> tuple:
        source = (x.buffer.dtype, x.buffer.size) if x in each.writes else (id(x.buffer), versions[scope(x.buffer)])
        return source, x.shape, x.strides

    for each in graph.instructions:
        each = each.renamed(names)
        if all(x.buffer in values and x.buffer.size <= _MAX_SHARED for x in each.writes):
            first = earlier.setdefault((each.op, repr(substitute(identity, (each.args, each.kwargs)))), each)
            if first is not each and len(first.writes) == len(each.writes):
                names.update((x.buffer, y.buffer) for x, y in zip(each.writes, first.writes, strict=True))
                continue
        versions.update(scope(operand.buffer) for operand in each.writes)
        kept.append(each)
    return graph._replace(instructions=kept)


def store_directly(graph: Graph) -> Graph:
    """Where a result is only copied somewhere, by the next instruction, write it there at once."""
    values, last = _values(graph), graph.last_uses()
    kept: list[Instruction] = []
    for at, each in enumerate(graph.instructions):
        pair, previous = _plain_copy(each), kept[-1] if kept else None
        if pair and previous and pair[0].buffer in values and last[pair[0].buffer] == at and pair[0].is_whole():
            source, target = pair
            if not previous.results and [x.buffer for x in previous.writes] == [source.buffer]:
                written = previous.writes[0]._replace(buffer=target.buffer)
                risky = [x for x in previous.reads if scope(x.buffer) == scope(target.buffer)]
                if not risky or (previous.op in ELEMENTWISE and all(x == written for x in risky)):
                    kept[-1] = previous.renamed({source.buffer: target.buffer})
                    continue
        kept.append(each)
    return graph._replace(instructions=kept)


PASSES = (drop_dead, drop_copies, fold_constants, share_results, drop_dead, store_directly)
