"""Follows what each buffer holds: every write makes a version of it, and each version knows its uses."""

import dataclasses
from typing import NamedTuple

from keras_dml import layout
from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.compiler.passes.fusion import lowerings
from keras_dml.kernels.ir.nodes import Node
from keras_dml.operands import Buffer, Operand, Role
from keras_dml.primitives.lowering import Lowering

_REWRITTEN = 8  # A write to this share of a temporary, or more, may rewrite all of it.


class VersionUse(NamedTuple):
    """One instruction's use of a version."""

    at: int
    elements: int | None = None  # How many it reads. None is for a use that needs the version in memory.
    reduces: bool = False
    is_fused: bool = False  # If not, it needs the version in its own layout too.


@dataclasses.dataclass(eq=False)
class BufferVersion:
    """What a buffer holds from one write to the next."""

    buffer: Buffer  # Where it is, once it is in memory.
    previous: "BufferVersion | None" = None  # The one before, if this write does not replace all of it.
    is_free: bool = False  # Whether it can have a buffer of its own, or none.
    uses: list[VersionUse] = dataclasses.field(default_factory=list)
    is_stored: bool = False
    value: Node | None = None  # Its element i, unless that is simply in its buffer.
    size: int = 0  # How many elements that is for.

    @property
    def last_use(self) -> int:
        return self.uses[-1].at if self.uses else -1


class Definition(NamedTuple):
    """An instruction, with its fused lowering if it has one, and the versions that it reads and makes."""

    instruction: Instruction
    lowering: Lowering | None
    reads: dict[Buffer, BufferVersion]
    writes: dict[Buffer, BufferVersion]


def trace(graph: Graph) -> tuple[list[Definition], dict[Buffer, BufferVersion]]:
    """The graph in single-assignment form, and each buffer's last version."""
    current: dict[Buffer, BufferVersion] = {}
    replaceable: set[BufferVersion] = (
        set()
    )  # State that need not be stored, if the next write is fused and covers it too.
    definitions = []
    for at, each in enumerate(graph.instructions):
        lowering = _lowering(each, current)
        reads = {x.buffer: current.setdefault(x.buffer, BufferVersion(x.buffer)) for x in each.reads}
        visits = lowering.visits if lowering else [None] * len(each.reads)
        for x, elements in dict.fromkeys(zip(each.reads, visits, strict=True)):
            reads[x.buffer].uses.append(VersionUse(at, elements, bool(lowering and lowering.reduces), bool(lowering)))
        writes = {}
        for x in each.writes:
            old = current.get(x.buffer)
            covers = bool(lowering and not lowering.outputs[0].place) and x.is_whole()
            is_free = bool(lowering) and _can_be_free(x, old)
            new = current[x.buffer] = writes[x.buffer] = BufferVersion(x.buffer, None if covers else old, is_free)
            if old and not covers:
                old.uses.append(
                    VersionUse(at, x.buffer.size - x.elements, is_fused=True) if is_free else VersionUse(at)
                )
            if covers and x.buffer.role is not Role.TEMPORARY:
                replaceable.add(new)
                if old and old in replaceable:
                    old.is_free = True
        definitions.append(Definition(each, lowering, reads, writes))
    for x in graph.outputs:
        current[x.buffer].uses.append(VersionUse(len(definitions)))
    return definitions, current


def _can_be_free(x: Operand, old: BufferVersion | None) -> bool:
    """Whether a write can be an expression for its whole buffer, and so need not be stored there."""
    is_enough = x.buffer.size <= _REWRITTEN * x.elements or (old is None and layout.is_dense(x.shape, x.strides))
    return x.buffer.role is Role.TEMPORARY and not x.offset and is_enough and _is_nested(x)


def _is_nested(x: Operand) -> bool:
    """Whether dividing a position by the strides, from the longest, gives its coordinates."""
    axes = sorted((stride, size) for size, stride in zip(x.shape, x.strides, strict=True) if size > 1)
    return all(stride >= 1 + sum(step * (size - 1) for step, size in axes[:at]) for at, (stride, _) in enumerate(axes))


def _lowering(each: Instruction, current: dict[Buffer, BufferVersion]) -> Lowering | None:
    """A fused lowering, unless it would change narrow elements in place: their loads and stores use two views."""
    if not (lowering := lowerings.as_expressions(each)):
        return None
    (out,) = each.writes
    is_free = _can_be_free(out, current.get(out.buffer))
    if len(lowering.outputs) > 1:
        return lowering if is_free and out.is_whole() else None
    return lowering if is_free or out.buffer.dtype.itemsize == 4 else None
