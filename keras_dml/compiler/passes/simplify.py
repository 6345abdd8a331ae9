"""Passes that shorten a graph. None of them reorders instructions, or changes what a primitive computes."""

import bisect
import collections
import dataclasses
from collections.abc import Hashable

import torch

from keras_dml import engines
from keras_dml.compiler import evaluation
from keras_dml.compiler.graph import Graph, Instruction, substitute
from keras_dml.d3d12 import Refused
from keras_dml.operands import Buffer, Operand, Role
from keras_dml.primitives import movement, reduction
from keras_dml.runtime import native

# In elements. Sharing a result keeps it alive for longer, and a constant lives as long as the recording.
_MAX_SHARED = 1 << 16
_MAX_CONSTANT = 1 << 20


def scope(buffer: Buffer) -> Hashable:
    """What a write to a buffer may change. Tensors from outside may be views of one another, if of one dtype."""
    return buffer.dtype if buffer.role in (Role.STATE, Role.INPUT) else buffer


def _values(graph: Graph) -> set[Buffer]:
    """The temporaries that are written once, and do not leave the step."""
    counts = collections.Counter(operand.buffer for each in graph.instructions for operand in each.writes)
    once = {buffer for buffer, count in counts.items() if count == 1 and buffer.role is Role.TEMPORARY}
    return once - {operand.buffer for operand in graph.outputs}


def eliminate_dead_code(graph: Graph) -> Graph:
    """Drop an instruction whose results nothing uses."""
    needed = {operand.buffer for operand in graph.outputs}
    kept = []
    for each in reversed(graph.instructions):
        if any(x.buffer in needed or x.buffer.role is not Role.TEMPORARY for x in each.writes):
            needed.update(operand.buffer for operand in each.reads)
            kept.append(each)
    return graph._replace(instructions=kept[::-1])


def _is_plain_copy(each: Instruction) -> bool:
    """Whether it only duplicates the start of a buffer."""
    if each.op is not movement.copy:
        return each.op is reduction.total and each.reads[0].elements == 1
    source, target = *each.reads, *each.writes
    is_alike = source.shape == target.shape and (source.strides == target.strides or target.shape == (1,))
    return is_alike and source.dtype is target.dtype


def _widens(each: Instruction) -> bool:
    """Whether it only turns int32 into int64."""
    if each.op is not movement.copy:
        return False
    source, target = *each.reads, *each.writes
    return (source.dtype, target.dtype) == (torch.int32, torch.int64) and source.layout == target.layout


def eliminate_copies(graph: Graph) -> Graph:
    """Use the source in place of a copy, where it does not change while the copy is in use."""
    values = _values(graph)
    last = graph.last_uses()
    writes = collections.defaultdict(list)
    for at, each in enumerate(graph.instructions):
        for operand in each.writes:
            writes[scope(operand.buffer)].append(at)
    names: dict[Buffer, Buffer] = {}
    narrow: dict[Buffer, Buffer] = {}  # The int32 that an int64 buffer was made from.
    kept = []

    def unchanged(source: Buffer, start: int, copy: Buffer) -> bool:
        times = writes[scope(source)]
        return bisect.bisect(times, start) == bisect.bisect(times, last[copy])

    for at, each in enumerate(graph.instructions):
        each = each.renamed(names)
        if each.op is movement.copy and not _is_plain_copy(each) and (source := narrow.get(each.reads[0].buffer)):
            each = Instruction(movement.copy, (each.reads[0]._replace(buffer=source),), each.writes)
        if (is_plain := _is_plain_copy(each)) or _widens(each):
            source = each.reads[0].buffer
            target = each.writes[0].buffer
            if target in values and target.size <= source.size and unchanged(source, at, target):
                if is_plain:
                    names[target] = source
                    continue
                narrow[target] = source
        kept.append(each)
    return graph._replace(instructions=kept)


def fold_constants(graph: Graph) -> Graph:
    """Run an instruction that reads only constants now, and make constants of its results."""
    values = _values(graph)
    names: dict[Buffer, Buffer] = {}
    kept = []
    for each in graph.instructions:
        each = each.renamed(names)
        is_fixed = all(x.buffer.is_constant for x in each.reads)
        if is_fixed and all(x.buffer in values and x.buffer.size <= _MAX_CONSTANT for x in each.writes):
            results: evaluation.Values = {}
            with native.raw_mode():
                evaluation.evaluate(each, results)
            for x in each.writes:
                names[x.buffer] = dataclasses.replace(x.buffer, role=Role.CONSTANT, tensor=results[x.buffer])
        else:
            kept.append(each)
    return graph._replace(instructions=kept)


def cse(graph: Graph) -> Graph:
    """Eliminate common subexpressions: drop an instruction that repeats an earlier one on unchanged operands."""
    values = _values(graph)
    versions: collections.Counter[Hashable] = collections.Counter()
    names: dict[Buffer, Buffer] = {}
    earlier: dict[Hashable, Instruction] = {}
    kept = []
    for each in graph.instructions:
        each = each.renamed(names)
        if all(x.buffer in values and x.buffer.size <= _MAX_SHARED for x in each.writes):
            args = substitute(lambda x: (id(x.buffer), versions[scope(x.buffer)], x.layout), each.args)
            results = tuple((x.dtype, x.buffer.size, x.layout) for x in each.writes)
            first = earlier.setdefault((each.op, repr(args), results), each)
            if first is not each:
                names.update((x.buffer, y.buffer) for x, y in zip(each.writes, first.writes, strict=True))
                continue
        versions.update(scope(operand.buffer) for operand in each.writes)
        kept.append(each)
    return graph._replace(instructions=kept)


def store_directly(graph: Graph) -> Graph:
    """Where a result is only copied somewhere, by the next instruction, write it there at once."""
    values = _values(graph)
    last = graph.last_uses()
    kept: list[Instruction] = []
    for at, each in enumerate(graph.instructions):
        if kept and _is_plain_copy(each):
            source, target = *each.reads, *each.writes
            is_spent = source.buffer in values and last[source.buffer] == at and source.is_whole()
            if is_spent and _can_redirect(kept[-1], source, target):
                kept[-1] = kept[-1].renamed({source.buffer: target.buffer})
                continue
        kept.append(each)
    return graph._replace(instructions=kept)


def _can_redirect(each: Instruction, source: Operand, target: Operand) -> bool:
    """Whether an instruction makes `source`, and could write to the buffer of `target` instead."""
    if each.expansion or evaluation.allocates(each) or [x.buffer for x in each.writes] != [source.buffer]:
        return False
    written = each.writes[0]._replace(buffer=target.buffer)
    can_overwrite = bool(each.primitive and each.primitive.can_overwrite)
    return all(can_overwrite and x == written for x in each.reads if scope(x.buffer) == scope(target.buffer))


def merge_aliases(graph: Graph) -> Graph:
    """Give one buffer to the tensors from before the step that are views of one another."""
    state = {x: x.tensor for each in graph.instructions for x in each.buffers if x.role is Role.STATE}
    largest: dict[tuple[int, int], Buffer] = {}
    names = {}
    for buffer, tensor in sorted(state.items(), key=lambda item: -item[0].size):
        assert tensor is not None
        names[buffer] = largest.setdefault(engines.current().region(tensor)[:2], buffer)
        if names[buffer].dtype is not buffer.dtype:
            raise Refused("it sees one tensor as two dtypes")
    names = {old: new for old, new in names.items() if old is not new}
    return graph._replace(instructions=[each.renamed(names) for each in graph.instructions])
