"""The values of a graph: buffers, and the strided views of them that instructions read and write."""

import dataclasses
import enum
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from keras_dml import layout


class Role(enum.Enum):
    """How long a buffer lives. The value is its letter in a printed graph."""

    TEMPORARY = "t"  # Made and used within one step.
    INPUT = "i"  # Another in each step.
    STATE = "s"  # Weights and the like, which are read and written where they are.
    CONSTANT = "c"


@dataclasses.dataclass(eq=False, frozen=True)
class Buffer:
    """Memory for `size` elements of one dtype."""

    role: Role
    dtype: torch.dtype
    device: torch.device
    size: int
    tensor: Tensor | None = None  # A view of it, for state and constants.

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def flat(self) -> "Operand":
        """All of it, as a vector."""
        return Operand(self, (self.size,), (1,))

    @property
    def is_constant(self) -> bool:
        return self.role is Role.CONSTANT

    def temporary(self, size: int | None = None, dtype: torch.dtype | None = None) -> "Buffer":
        """A new temporary on the same adapter, by default of the same size and dtype."""
        return Buffer(Role.TEMPORARY, dtype or self.dtype, self.device, size or self.size)


class Operand(NamedTuple):
    """A strided view of a buffer. Strides and the offset count elements."""

    buffer: Buffer
    shape: layout.Shape
    strides: layout.Shape
    offset: int = 0

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def layout(self) -> tuple[tuple[int, ...], tuple[int, ...], int]:
        return self.shape, self.strides, self.offset

    def is_whole(self) -> bool:
        """Whether it has each element of its buffer once."""
        return self.elements == self.buffer.size and layout.is_dense(self.shape, self.strides)

    def renamed(self, names: Mapping[Buffer, Buffer]) -> "Operand":
        return Operand(names.get(self.buffer, self.buffer), self.shape, self.strides, self.offset)

    def new(self, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> "Operand":
        """A contiguous operand in a new temporary on the same adapter."""
        return Operand(self.buffer.temporary(math.prod(shape), dtype), shape, layout.packed(shape))
