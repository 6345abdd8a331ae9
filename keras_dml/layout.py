"""The arithmetic of sizes and strides. Nothing here touches a tensor."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

Shape = tuple[int, ...]
Layout = tuple[Shape, Shape]

# Above 5 torch-directml aborts or goes through the host, and at 5 some of its kernels do.
MAX_RANK = 4


def packed(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """The strides of a gapless tensor whose axes lie in memory in `order`, outermost first."""
    return _packed(tuple(shape), None if order is None else tuple(order))


@functools.lru_cache(4096)
def _packed(shape: Shape, order: Shape | None) -> Shape:
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The axes, outermost in memory first. Those of length 1 or stride 0 stay where they are."""
    placed = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    moved = iter(sorted(placed, key=lambda axis: -strides[axis]))
    return [next(moved) if axis in placed else axis for axis in range(len(shape))]


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of its buffer a tensor reaches across."""
    return 0 if 0 in shape else 1 + sum(map(operator.mul, shape, strides)) - sum(strides)


@functools.lru_cache(4096)
def is_dense(shape: Shape, strides: Shape) -> bool:
    """Whether a tensor is a permutation of a contiguous one."""
    expected = packed(shape, memory_order(shape, strides))
    return all(size == 1 or mine == theirs for size, mine, theirs in zip(shape, strides, expected, strict=True))


def compact(shape: Shape, strides: Shape) -> Shape:
    """Strides in the same order that reach across little, and that leave gaps only if these do."""
    step = 1 if is_dense(shape, strides) else 2
    return tuple(step * each for each in packed(shape, memory_order(shape, strides)))


def broadcast_strides(layout: Layout, shape: Shape) -> Shape:
    sizes, strides = layout
    return (0,) * (len(shape) - len(sizes)) + tuple(s if n > 1 else 0 for n, s in zip(sizes, strides, strict=True))


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                if result[axis] not in (1, size):
                    raise RuntimeError(f"The shapes {list(shapes)} do not broadcast.")
                result[axis] = size
    return tuple(result)


def coalesce(shape: Sequence[int], strides: Sequence[Sequence[int]], order: Sequence[int]) -> tuple[Shape, list[Shape]]:
    """The same walk over several tensors, with axes taken in `order`, in as few axes as possible."""
    sizes: list[int] = []
    steps: list[list[int]] = [[] for _ in strides]
    for axis in order:
        if shape[axis] == 1:
            continue
        if sizes and all(new[-1] == old[axis] * shape[axis] for new, old in zip(steps, strides, strict=True)):
            sizes[-1] *= shape[axis]
            for new in steps:
                new.pop()
        else:
            sizes.append(shape[axis])
        for new, old in zip(steps, strides, strict=True):
            new.append(old[axis])
    return tuple(sizes) or (1,), [tuple(new) or (1,) for new in steps]


class Walk(NamedTuple):
    """How an elementwise operator visits its operands."""

    shape: Shape  # The result's.
    strides: Shape
    sizes: Shape  # The same elements, in the result's memory order and coalesced.
    steps: tuple[Shape, ...]  # Each operand's strides along `sizes`.
    direct: bool  # Whether the native kernel can take the operands as they are.


@functools.lru_cache(8192)
def walk(layouts: tuple[Layout, ...]) -> Walk:
    """Plan an elementwise operator. As in torch, the result is laid out like the first operand that has its shape."""
    shape = broadcast_shapes([sizes for sizes, _ in layouts])
    strides = [broadcast_strides(layout, shape) for layout in layouts]
    whole = [each for each in strides if all(step or size == 1 for size, step in zip(shape, each, strict=True))]
    order = memory_order(shape, whole[0]) if whole else list(range(len(shape)))
    sizes, steps = coalesce(shape, strides, order)
    direct = 0 < len(shape) <= MAX_RANK and order == sorted(order)
    return Walk(shape, packed(shape, order), sizes, tuple(steps), direct)


def around(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    """A shape as (everything before an axis, the axis, everything after)."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def wrap_axis(axis: int, rank: int) -> int:
    limit = max(rank, 1)
    if not -limit <= axis < limit:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-limit}, {limit - 1}], but got {axis})")
    return axis % limit
