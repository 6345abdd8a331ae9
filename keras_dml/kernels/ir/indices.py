"""Positions in tensors, as sums of multiples of digits. None is negative.

Going from a position to coordinates and back cancels, so a reshape costs nothing, and equal positions are one node.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence

from keras_dml import layout
from keras_dml.kernels.ir.nodes import Node, make

Terms = dict[Node, int]


def number(value: int) -> Node:
    return make("sum", (), (value,), high=value)


def variable(name: str, size: int) -> Node:
    """A kernel's element is "i", and a reduction's is "j"."""
    return make("variable", (), (name, size), high=size - 1) if size > 1 else number(0)


def low(x: Node) -> int:
    return x.detail[0] if x.op == "sum" else 0


def terms(x: Node) -> Terms:
    return dict(zip(x.args, x.detail[1:], strict=True)) if x.op == "sum" else {x: 1}


def total(parts: Iterable[tuple[Node, int]], start: int = 0) -> Node:
    """The sum of these multiples."""
    found: Terms = {}
    for x, factor in parts:
        start += low(x) * factor
        for atom, own in terms(x).items() if factor else ():
            found[atom] = found.get(atom, 0) + own * factor
    digits = {(x.args[0], x.detail[0], factor): x for x, factor in found.items() if x.op == "digit"}
    for (base, unit, factor), lower in digits.items():
        size = lower.detail[1]
        if upper := digits.get((base, unit * size, factor * size)):
            del found[lower], found[upper]
            return total([*found.items(), (digit(base, unit, size * upper.detail[1]), factor)], start)
    if not start and [*found.values()] == [1]:
        return next(iter(found))
    atoms = tuple(sorted(found, key=lambda x: (-found[x], x.op, x.high, x.serial)))
    return make("sum", atoms, (start, *map(found.get, atoms)), high=start + _high(found))


def _high(parts: Mapping[Node, int]) -> int:
    return sum(x.high * factor for x, factor in parts.items())


@functools.lru_cache(1 << 14)
def digit(x: Node, unit: int, size: int) -> Node:
    """x // unit % size."""
    return _remainder(_quotient(x, unit), size)


@functools.lru_cache(1 << 14)
def parted(x: Node, unit: int) -> tuple[Node, Node]:
    """Two indices, of which x is the first times `unit` plus the second."""
    parts = terms(x).items()
    whole = total([(atom, factor // unit) for atom, factor in parts if not factor % unit], low(x) // unit)
    return whole, total([(atom, factor) for atom, factor in parts if factor % unit], low(x) % unit)


def _common_unit(x: Node, of: int) -> int:
    """A divisor at which x parts with no carry, or 1."""
    units = sorted({math.gcd(factor, of) for factor in terms(x).values()} - {1}, reverse=True)
    return next((unit for unit in units if parted(x, unit)[1].high < unit), 1)


def _atom(base: Node, unit: int, size: int) -> Node:
    size = min(size, base.high // unit + 1)
    return make("digit", (base,), (unit, size), high=size - 1) if size > 1 else number(0)


def _quotient(x: Node, unit: int) -> Node:
    if unit == 1:
        return x
    whole, rest = parted(x, unit)
    if rest.high < unit:
        return whole
    if (common := _common_unit(rest, unit)) > 1:
        more = _quotient(parted(rest, common)[0], unit // common)
    elif rest.op == "digit" and (not wraps(rest) or not rest.detail[1] % unit):
        more = _atom(rest.args[0], rest.detail[0] * unit, -(-rest.detail[1] // unit))
    else:
        more = _atom(rest, unit, rest.high + 1)
    return total([(whole, 1), (more, 1)])


def _remainder(x: Node, size: int) -> Node:
    rest = x if x.high < size else parted(x, size)[1]
    if rest.high < size:
        return rest
    if (common := _common_unit(rest, size)) > 1:
        upper, lower = parted(rest, common)
        return total([(_remainder(upper, size // common), common), (lower, 1)])
    if rest.op == "digit" and (not wraps(rest) or not rest.detail[1] % size):
        return _atom(rest.args[0], rest.detail[0], size)
    return _atom(rest, 1, size)


def wraps(x: Node) -> bool:
    """Whether a digit takes a remainder."""
    return x.args[0].high // x.detail[0] >= x.detail[1]


def within(x: Node, start: int, size: int) -> Node:
    """x - start, where that is known to be below `size`. Elsewhere it is anything, and so is what it loads."""
    if x.high < start or low(x) >= start + size or size == 1:
        return number(0)
    if low(x) >= start and x.high < start + size:
        return total([(x, 1)], -start)
    return make("within", (x,), (start, size), high=min(size - 1, x.high - start))


def flipped(x: Node, size: int) -> Node:
    """size - 1 - x."""
    return number(size - 1 - x.high) if low(x) == x.high else make("flipped", (x,), (size,), high=size - 1 - low(x))


def coordinates(position: Node, shape: Sequence[int], order: Sequence[int] | None = None) -> list[Node]:
    """Those of an element of a gapless tensor, whose axes lie in memory in this order."""
    return [digit(position, unit, size) for size, unit in zip(shape, layout.packed(shape, order), strict=True)]


def transposed(position: Node, rows: int, columns: int) -> Node:
    """Where an element of a stack of such matrices is once each has been transposed."""
    matrix, row, column = coordinates(position, (position.high // (rows * columns) + 1, rows, columns))
    return total([(matrix, rows * columns), (column, rows), (row, 1)])


def step(x: Node, along: str) -> int:
    """How far an index usually moves for one step of a variable, or on average if it repeats a few times."""
    return _moved(x, along, 1) or _moved(x, along, 4) // 4


def _moved(x: Node, along: str, steps: int) -> int:
    if x.op == "sum":
        return sum(_moved(atom, along, steps) * factor for atom, factor in terms(x).items())
    if x.op in ("digit", "within"):
        return _moved(x.args[0], along, steps) // (x.detail[0] if x.op == "digit" else 1)
    return steps * (x.op == "variable" and x.detail[0] == along)


def forget() -> None:
    """An index can hold a load, and so keep a tensor alive."""
    digit.cache_clear()
    parted.cache_clear()
