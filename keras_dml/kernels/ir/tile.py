"""The shape of a matmul kernel. An engine names some for its adapter, so this imports nothing heavy."""

from typing import NamedTuple


class Tile(NamedTuple):
    """How a group of 256 threads makes its part of a matmul. All its numbers are powers of two."""

    rows: int
    columns: int
    depth: int = 16  # The terms of one slice of the operands, in shared memory.
    unrolled: int = 128  # The multiply-adds in the innermost loop. More take more registers.
    across: int = 16  # The threads that share a row.
