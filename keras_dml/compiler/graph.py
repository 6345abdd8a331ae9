"""A recorded step: primitives over buffers. Views leave no instruction, since each operand has its own layout."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from keras_dml import engines, layout
from keras_dml.engines.base import Target
from keras_dml.kernels.ir.nodes import Source
from keras_dml.kernels.ir.program import FusedKernel, FusionGroup, Loop, format_loop
from keras_dml.operands import Buffer, Operand
from keras_dml.primitives.base import Primitive


def substitute(function: Callable[[Operand], object], value: Any) -> Any:
    """Map over the operands in an instruction's arguments."""
    if type(value) is Operand:
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([substitute(function, item) for item in value])
    return value


def operands(value: object) -> list[Operand]:
    found: list[Operand] = []
    substitute(found.append, value)
    return found


@dataclasses.dataclass(eq=False)
class Instruction:
    """One operation, which reads the operands among its arguments and writes to others."""

    op: Primitive | FusionGroup | FusedKernel
    args: tuple
    writes: tuple[Operand, ...]
    # For a primitive that DirectML lacks: the same work, by primitives that it has and on the same buffers.
    expansion: tuple["Instruction", ...] = ()

    def __post_init__(self) -> None:
        self.reads = operands(self.args)
        self.buffers = list({x.buffer: None for x in (*self.reads, *self.writes)})

    @classmethod
    def of(cls, group: FusionGroup) -> "Instruction":
        return cls(group, tuple(x.flat for x in group.reads), tuple(x.flat for x in group.writes))

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def primitive(self) -> Primitive | None:
        return self.op if isinstance(self.op, Primitive) else None

    @property
    def is_on_host(self) -> bool:
        return isinstance(self.op, Primitive) and self.op.is_on_host

    def renamed(self, names: Mapping[Buffer, Buffer]) -> "Instruction":
        """The same on other buffers. It is not for a `FusionGroup`, whose expressions name their buffers."""
        if not any(x in names for x in self.buffers):
            return self
        args, writes = substitute(lambda x: x.renamed(names), (self.args, self.writes))
        return Instruction(self.op, args, writes, tuple(each.renamed(names) for each in self.expansion))


class Graph(NamedTuple):
    """Instructions in the order in which they run. `str` prints it."""

    inputs: Sequence[Operand]
    instructions: Sequence[Instruction]
    outputs: Sequence[Operand]
    seldom_read: int = 0  # How many of the last outputs are usually dropped unread, as gradients are.

    @property
    def usual_outputs(self) -> Sequence[Operand]:
        return self.outputs[: len(self.outputs) - self.seldom_read]

    def device(self) -> torch.device:
        """The adapter of its first instruction. A step that used two would have read a value back."""
        return self.instructions[0].writes[0].buffer.device

    def target(self) -> Target:
        return engines.current().target(self.device())

    def last_uses(self) -> dict[Buffer, int]:
        """The last instruction that uses each buffer. An output's is past the end."""
        uses = {x: at for at, each in enumerate(self.instructions) for x in each.buffers}
        return uses | {x.buffer: len(self.instructions) for x in self.outputs}

    def __str__(self) -> str:
        return "\n".join(_Printer().lines(self))


class _Printer:
    """Writes an operand as its role's letter, its buffer's number, its dtype and shape, any odd strides and offset."""

    def __init__(self) -> None:
        self._numbers: dict[Buffer, int] = {}

    def lines(self, graph: Graph) -> list[str]:
        lines = [f"graph({self._listed(graph.inputs)}):"]
        for each in graph.instructions:
            args = each.args if each.primitive else each.reads
            lines.append(f"  {self._listed(each.writes)} = {each.name}({self._listed(args)})")
            if isinstance(each.op, FusionGroup):
                lines += [f"  {line}" for line in format_loop(Loop(each.op.size, each.op.stores), self._name)]
            elif isinstance(each.op, FusedKernel):
                lines += [f"  {line}" for line in str(each.op.program).splitlines()[1:]]
        return [*lines, f"  return {self._listed(graph.outputs)}".rstrip()]

    def _name(self, buffer: Source) -> str:
        assert isinstance(buffer, Buffer)
        return f"{buffer.role.value}{self._numbers.setdefault(buffer, len(self._numbers))}"

    def _listed(self, values: Sequence[object]) -> str:
        return ", ".join(map(self._text, values))

    def _text(self, x: object) -> str:
        if not isinstance(x, Operand):
            return f"[{self._listed(x)}]" if isinstance(x, (list, tuple)) else str(x).removeprefix("torch.")
        strides = "" if x.strides == layout.packed(x.shape) else f"@{self._text(x.strides)}"
        offset = f"+{x.offset}" if x.offset else ""
        return f"{self._name(x.buffer)}:{self._text(x.dtype)}{self._text(x.shape)}{strides}{offset}"
