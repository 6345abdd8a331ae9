"""Follows what each buffer holds. Every write makes a version of it, and each version knows its uses."""

import dataclasses
from typing import NamedTuple

from keras_dml import layout
from keras_dml.compiler.graph import Buffer, Graph, Instruction, Operand, Role
from keras_dml.compiler.passes.fusion.definitions import Definition, define
from keras_dml.kernels.ir.nodes import Node

_REWRITTEN = 8  # A write to this share of a temporary, or more, may rewrite all of it.


class Use(NamedTuple):
    at: int
    elements: int | None = None  # How many it reads. None is for a use that needs the version in memory.
    reduces: bool = False
    is_fused: bool = False  # If not, it needs the version in its own layout too.


@dataclasses.dataclass(eq=False)
class Version:
    buffer: Buffer  # Where it is, once it is in memory.
    previous: "Version | None" = None  # What the write leaves some of, or needs the buffer of.
    is_free: bool = False  # Whether it can have a buffer of its own, or none.
    uses: list[Use] = dataclasses.field(default_factory=list)
    is_stored: bool = False
    value: Node | None = None  # Its element i, unless that is simply in its buffer.
    size: int = 0  # How many elements that is for.

    @property
    def last_use(self) -> int:
        return self.uses[-1].at if self.uses else -1


class Action(NamedTuple):
    instruction: Instruction
    definition: Definition | None
    reads: dict[Buffer, Version]
    writes: dict[Buffer, Version]


def trace(graph: Graph) -> tuple[list[Action], dict[Buffer, Version]]:
    """The instructions, and each buffer's last version."""
    current: dict[Buffer, Version] = {}
    replaceable: set[Version] = set()  # State that need not be stored, if the next write is fused and covers it too.
    actions = []
    for at, each in enumerate(graph.instructions):
        definition = _definition(each, current)
        reads = {x.buffer: current.setdefault(x.buffer, Version(x.buffer)) for x in each.reads}
        visits = definition.visits if definition else [None] * len(each.reads)
        for x, elements in dict.fromkeys(zip(each.reads, visits, strict=True)):
            reads[x.buffer].uses.append(Use(at, elements, bool(definition and definition.reduces), bool(definition)))
        writes = {}
        for x in each.writes:
            old, covers = current.get(x.buffer), bool(definition) and x.is_whole()
            is_free = bool(definition) and _can_be_free(x, old)
            new = current[x.buffer] = writes[x.buffer] = Version(x.buffer, None if covers else old, is_free)
            if old and not covers:
                old.uses.append(Use(at, x.buffer.size - x.elements, is_fused=True) if is_free else Use(at))
            if covers and x.buffer.role is not Role.TEMPORARY:
                replaceable.add(new)
                if old and old in replaceable:
                    old.is_free = True
        actions.append(Action(each, definition, reads, writes))
    for x in graph.outputs:
        current[x.buffer].uses.append(Use(len(actions)))
    return actions, current


def _can_be_free(x: Operand, old: Version | None) -> bool:
    is_enough = x.buffer.size <= _REWRITTEN * x.elements or (old is None and layout.is_dense(x.shape, x.strides))
    return x.buffer.role is Role.TEMPORARY and is_enough and _is_nested(x)


def _is_nested(x: Operand) -> bool:
    """Whether dividing a position by the strides, from the longest, gives its coordinates."""
    axes = sorted((stride, size) for size, stride in zip(x.shape, x.strides, strict=True) if size > 1)
    return all(stride >= 1 + sum(step * (size - 1) for step, size in axes[:at]) for at, (stride, _) in enumerate(axes))


def _definition(each: Instruction, current: dict[Buffer, Version]) -> Definition | None:
    """Narrow elements are loaded through one view and stored through another, so they are never changed in place."""
    if not (definition := define(each)):
        return None
    (out,) = each.writes
    is_free = _can_be_free(out, current.get(out.buffer))
    if len(definition.pieces) > 1:
        return definition if is_free and out.is_whole() else None
    return definition if is_free or out.buffer.dtype.itemsize == 4 else None
