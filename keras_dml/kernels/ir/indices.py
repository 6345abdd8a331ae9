"""Index expressions: affine sums of quotients and remainders, none of them negative.

Going from a position to coordinates and back cancels, so a reshape costs nothing, and equal positions are one node.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence

from keras_dml import layout
from keras_dml.kernels.ir.nodes import Node, Op, make

Terms = dict[Node, int]


@functools.lru_cache(1 << 10)
def number(value: int) -> Node:
    return make(Op.AFFINE, (), (value,), max_value=value)


def is_number(x: Node) -> bool:
    return x.op is Op.AFFINE and not x.args


def variable(name: str, size: int) -> Node:
    """A loop's counter. A kernel's is "i", a reduction's is "j", and a matmul has "b", "m", "n" and "k"."""
    return make(Op.VARIABLE, (), (size,), name, max_value=size - 1) if size > 1 else number(0)


def min_value(x: Node) -> int:
    return x.params[0] if x.op is Op.AFFINE else 0


def terms(x: Node) -> Terms:
    """The factor of each part of an index, without its constant."""
    return dict(zip(x.args, x.params[1:], strict=True)) if x.op is Op.AFFINE else {x: 1}


def affine(parts: Iterable[tuple[Node, int]], start: int = 0) -> Node:
    """`start` plus the sum of these multiples."""
    found: Terms = {}
    for x, factor in parts:
        start += min_value(x) * factor
        for atom, own in terms(x).items() if factor else ():
            found[atom] = found.get(atom, 0) + own * factor
    atoms_by_base = {(x.args[0], x.params[0], factor): x for x, factor in found.items() if x.op is Op.DIV_MOD}
    for (base, unit, factor), lower in atoms_by_base.items():
        size = lower.params[1]
        if upper := atoms_by_base.get((base, unit * size, factor * size)):
            del found[lower], found[upper]
            return affine([*found.items(), (div_mod(base, unit, size * upper.params[1]), factor)], start)
    if not start and [*found.values()] == [1]:
        return next(iter(found))
    atoms = tuple(sorted(found, key=lambda x: (-found[x], x.op, x.max_value, x.serial)))
    return make(Op.AFFINE, atoms, (start, *map(found.__getitem__, atoms)), max_value=start + _max_value(found))


def _max_value(parts: Mapping[Node, int]) -> int:
    return sum(x.max_value * factor for x, factor in parts.items())


@functools.lru_cache(1 << 14)
def div_mod(x: Node, unit: int, size: int) -> Node:
    """x // unit % size."""
    return _remainder(_quotient(x, unit), size)


@functools.lru_cache(1 << 14)
def parted(x: Node, unit: int) -> tuple[Node, Node]:
    """Two indices, of which x is the first times `unit` plus the second."""
    parts = terms(x).items()
    whole = affine([(atom, factor // unit) for atom, factor in parts if not factor % unit], min_value(x) // unit)
    return whole, affine([(atom, factor) for atom, factor in parts if factor % unit], min_value(x) % unit)


def _common_unit(x: Node, of: int) -> int:
    """A divisor at which x parts with no carry, or 1."""
    units = sorted({math.gcd(factor, of) for factor in terms(x).values()} - {1}, reverse=True)
    return next((unit for unit in units if parted(x, unit)[1].max_value < unit), 1)


def _atom(base: Node, unit: int, size: int) -> Node:
    size = min(size, base.max_value // unit + 1)
    return make(Op.DIV_MOD, (base,), (unit, size), max_value=size - 1) if size > 1 else number(0)


def _quotient(x: Node, unit: int) -> Node:
    if unit == 1:
        return x
    whole, rest = parted(x, unit)
    if rest.max_value < unit:
        return whole
    if (common := _common_unit(rest, unit)) > 1:
        more = _quotient(parted(rest, common)[0], unit // common)
    elif rest.op is Op.DIV_MOD and (not wraps(rest) or not rest.params[1] % unit):
        more = _atom(rest.args[0], rest.params[0] * unit, -(-rest.params[1] // unit))
    else:
        more = _atom(rest, unit, rest.max_value + 1)
    return affine([(whole, 1), (more, 1)])


def _remainder(x: Node, size: int) -> Node:
    rest = x if x.max_value < size else parted(x, size)[1]
    if rest.max_value < size:
        return rest
    if (common := _common_unit(rest, size)) > 1:
        upper, lower = parted(rest, common)
        return affine([(_remainder(upper, size // common), common), (lower, 1)])
    if rest.op is Op.DIV_MOD and (not wraps(rest) or not rest.params[1] % size):
        return _atom(rest.args[0], rest.params[0], size)
    return _atom(rest, 1, size)


def wraps(x: Node) -> bool:
    """Whether a `div_mod` takes a remainder."""
    return x.args[0].max_value // x.params[0] >= x.params[1]


def within(x: Node, start: int, size: int) -> Node:
    """x - start, where that is known to be below `size`. Elsewhere it is anything, and so is what it loads."""
    if x.max_value < start or min_value(x) >= start + size or size == 1:
        return number(0)
    if min_value(x) >= start and x.max_value < start + size:
        return affine([(x, 1)], -start)
    return make(Op.WITHIN, (x,), (start, size), max_value=min(size - 1, x.max_value - start))


def flipped(x: Node, size: int) -> Node:
    """size - 1 - x."""
    return (
        number(size - 1 - x.max_value)
        if min_value(x) == x.max_value
        else make(Op.FLIPPED, (x,), (size,), max_value=size - 1 - min_value(x))
    )


def coordinates(position: Node, shape: Sequence[int], order: Sequence[int] | None = None) -> list[Node]:
    """The coordinates of an element of a gapless tensor, whose axes lie in memory in this order."""
    return [div_mod(position, unit, size) for size, unit in zip(shape, layout.packed(shape, order), strict=True)]


def transposed(position: Node, rows: int, columns: int) -> Node:
    """Where an element of a stack of such matrices is once each has been transposed."""
    matrix, row, column = coordinates(position, (position.max_value // (rows * columns) + 1, rows, columns))
    return affine([(matrix, rows * columns), (column, rows), (row, 1)])


def recovered(x: Node) -> set[Node]:
    """Those parts of an index that can be told from its value. It is injective if they include all its variables."""
    known = {x}
    while True:
        found = {atom for each in known if each.op is Op.AFFINE and _is_positional(each) for atom in each.args}
        digits = [each for each in known if each.op is Op.DIV_MOD]
        found |= {base for base in {each.args[0] for each in digits} if _spell(digits, base)}
        if found <= known:
            return known
        known |= found


def _is_positional(x: Node) -> bool:
    """Whether each factor of a sum exceeds all that the smaller ones add up to."""
    parts = list(terms(x).items())
    return all(factor > _max_value(dict(parts[at + 1 :])) for at, (_, factor) in enumerate(parts))


def _spell(digits: Iterable[Node], base: Node) -> bool:
    """Whether some of these `div_mod`s are all the digits of an index."""
    reached = 1
    for unit, size in sorted(x.params for x in digits if x.args[0] is base):
        reached *= size if unit == reached else 1
    return reached > base.max_value


def step(x: Node, along: str) -> int:
    """How far an index usually moves for one step of a variable, or on average if it repeats a few times."""
    return _moved(x, along, 1) or _moved(x, along, 4) // 4


def _moved(x: Node, along: str, steps: int) -> int:
    if x.op is Op.AFFINE:
        return sum(_moved(atom, along, steps) * factor for atom, factor in terms(x).items())
    if x.op in (Op.DIV_MOD, Op.WITHIN):
        return _moved(x.args[0], along, steps) // (x.params[0] if x.op is Op.DIV_MOD else 1)
    return steps * (x.op is Op.VARIABLE and x.source == along)


def forget() -> None:
    """Empty the caches. An index can hold a load, and so keep a tensor alive."""
    div_mod.cache_clear()
    parted.cache_clear()
