"""A recorded step: native operators over buffers. Views leave no instruction, since each operand has its own layout."""

import dataclasses
import enum
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keras_dml import layout
from keras_dml.kernels.ir.program import Fused
from keras_dml.runtime.native import aten
from keras_dml.tensors import buffers

COPY, ALLOCATE = aten._copy_from.default, aten.empty_strided.default
ON_HOST = "keras_dml"  # The namespace of the operators that run in Python, between two of a step's submissions.


class Role(enum.Enum):
    TEMPORARY = "t"  # Made and used within one step.
    SCRATCH = "k"  # The same, but allocated once and kept between steps.
    INPUT = "i"  # Another in each step.
    STATE = "s"  # Weights and the like, which are read and written where they are.
    CONSTANT = "c"


@dataclasses.dataclass(eq=False, frozen=True)
class Buffer:
    role: Role
    dtype: torch.dtype
    device: torch.device
    size: int
    tensor: Tensor | None = None  # A view of it, for state and constants.

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def kind(self) -> tuple:
        """Buffers of one kind can take each other's place."""
        return self.size, self.dtype, self.device

    @property
    def flat(self) -> "Operand":
        """All of it, as a vector."""
        return Operand(self, (self.size,), (1,))

    @property
    def is_constant(self) -> bool:
        return self.role is Role.CONSTANT


class Operand(NamedTuple):
    buffer: Buffer
    shape: layout.Shape
    strides: layout.Shape

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def is_whole(self) -> bool:
        return layout.is_dense(self.shape, self.strides) and layout.span(self.shape, self.strides) == self.buffer.size

    def renamed(self, names: Mapping[Buffer, Buffer]) -> "Operand":
        return Operand(names.get(self.buffer, self.buffer), self.shape, self.strides)

    def of(self, tensor: Tensor) -> Tensor:
        """This view of a tensor that holds the buffer."""
        return buffers.restride(tensor, self.shape, self.strides)


def substitute(function: Callable[[Operand], Any], value: Any) -> Any:
    """Map over the operands in an instruction's arguments."""
    if isinstance(value, Operand):
        return function(value)
    if isinstance(value, (list, tuple)):
        return type(value)(substitute(function, item) for item in value)
    if isinstance(value, dict):
        return {name: substitute(function, item) for name, item in value.items()}
    return value


def operands(value: Any) -> list[Operand]:
    found: list[Operand] = []
    substitute(found.append, value)
    return found


@dataclasses.dataclass(eq=False)
class Instruction:
    """An operator writes to its keyword arguments, as `out=` does, or it returns `results` in new buffers."""

    op: Any  # A primitive's OpOverload, or a kernel that is `Fused`.
    args: tuple
    kwargs: dict[str, Any]
    results: tuple[Operand | None, ...] = ()

    def __post_init__(self) -> None:
        is_copy = self.op is COPY
        self.reads = operands(self.args[:1] if is_copy else self.args)
        self.writes = operands((self.args[1:] if is_copy else self.kwargs, self.results))

    @property
    def name(self) -> str:
        return self.op.label if isinstance(self.op, Fused) else self.op.overloadpacket.__name__

    @property
    def is_on_host(self) -> bool:
        """Its operands are all state."""
        return getattr(self.op, "namespace", None) == ON_HOST

    @property
    def given(self) -> Sequence[Any]:
        """Its positional arguments, without the target of a copy."""
        return self.reads if self.op is COPY else self.args

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(operand.buffer for operand in (*self.reads, *self.writes)))

    def renamed(self, names: Mapping[Buffer, Buffer]) -> "Instruction":
        if not any(operand.buffer in names for operand in (*self.reads, *self.writes)):
            return self
        return Instruction(self.op, *substitute(lambda x: x.renamed(names), (self.args, self.kwargs, self.results)))


class Graph(NamedTuple):
    inputs: Sequence[Operand]
    instructions: Sequence[Instruction]
    outputs: Sequence[Operand]
    seldom_read: int = 0  # How many of the last outputs are usually dropped unread, as gradients are.

    def device(self) -> torch.device:
        """The adapter of its first instruction. A step that used two would have read a value back."""
        return self.instructions[0].writes[0].buffer.device

    def last_uses(self) -> dict[Buffer, int]:
        uses = {x.buffer: at for at, each in enumerate(self.instructions) for x in (*each.reads, *each.writes)}
        return uses | {operand.buffer: len(self.instructions) for operand in self.outputs}

    def __str__(self) -> str:
        """An operand is its role's letter, its buffer's number, its dtype and shape, and any unusual strides."""
        numbers: dict[Buffer, int] = {}

        def text(x: Any) -> str:
            if not isinstance(x, Operand):
                return f"[{listed(x)}]" if isinstance(x, (list, tuple)) else str(x).removeprefix("torch.")
            name = f"{x.buffer.role.value}{numbers.setdefault(x.buffer, len(numbers))}"
            strides = "" if x.strides == layout.packed(x.shape) else f"@{text(x.strides)}"
            return f"{name}:{text(x.buffer.dtype)}{text(x.shape)}{strides}"

        def listed(values: Sequence[Any]) -> str:
            return ", ".join(map(text, values))

        def line(each: Instruction) -> str:
            is_fused = isinstance(each.op, Fused)
            given = each.reads if is_fused else each.given
            body = ["", *str(each.op.program).splitlines()[1:]] if is_fused else []
            return f"  {listed(each.writes)} = {each.name}({listed(given)})" + "\n  ".join(body)

        header = f"graph({listed(self.inputs)}):"
        return "\n".join([header, *map(line, self.instructions), f"  return {listed(self.outputs)}".rstrip()])
