"""Write a matmul's expressions for many rows, columns and slices, without repeating what those share."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from keras_dml.kernels.dxil.builder import Scalar
from keras_dml.kernels.ir import indices
from keras_dml.kernels.ir.nodes import Node, Op, depends_on, loads, make, walk

Values = dict[Node, Scalar]
_SHORT_BITS = 15


class Writer(Protocol):
    """What writes single nodes and stores."""

    lengths: Mapping[int, int]  # The words in an element of each view that has vectors.

    def value(self, node: Node, args: list[Scalar]) -> Scalar: ...

    def store(self, view: int, place: Scalar, x: Scalar) -> None: ...


class Evaluator:
    """Computes each node once for each set of arguments, so that what depends only on a row serves all of it."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._known: dict[tuple, Scalar] = {}

    def __call__(self, roots: Sequence[Node], given: Values) -> list[Scalar]:
        values = dict(given)
        for node in walk(roots, values):
            values[node] = self._value(node, values)
        return [values[x] for x in roots]

    def _value(self, node: Node, values: Values) -> Scalar:
        key = node, *(args := [values[x] for x in node.args])
        self._known[key] = self._known.get(key) or self._writer.value(node, args)
        return self._known[key]

    def start(self, root: Node, given: Values) -> Callable[[], Scalar]:
        """Asks for its loads. The function does the rest, which waits for them."""
        self(loads(walk([root])), given)
        return lambda: self([root], given)[0]


class Hoister(Evaluator):
    """An evaluator for all the slices. What is the same for each, as most of an address is, comes from the first."""

    def _value(self, node: Node, values: Values) -> Scalar:
        if node.op is Op.AFFINE and (total := self._sum(node, 0, values)):
            return total
        if node.op is Op.INSIDE and (total := self._sum(node.args[0], node.params[0], values)):
            return super()._value(make(Op.INSIDE, node.args, (0, node.params[1])), {node.args[0]: total})
        if _is_short_division(node):
            return self._div_mod(node, values[node.args[0]])
        return super()._value(node, values)

    def _div_mod(self, node: Node, x: Scalar) -> Scalar:
        unit, size = node.params
        if (key := (node, x)) not in self._known:
            whole = self._quotient(x, unit)
            self._known[key] = whole - self._quotient(x, unit * size) * size if indices.wraps(node) else whole
        return self._known[key]

    def _quotient(self, x: Scalar, divisor: int) -> Scalar:
        """A short number divided by a constant. A driver would take a product of 64 bits, at a quarter of the speed."""
        if divisor.bit_count() == 1:
            return x // divisor
        if (key := (x, divisor)) not in self._known:
            shift = _SHORT_BITS + (divisor - 1).bit_length()
            self._known[key] = ((x & (1 << _SHORT_BITS) - 1) * -(-(1 << shift) // divisor)).op("lshr", shift)
        return self._known[key]

    def _sum(self, index: Node, less: int, values: Values) -> Scalar | None:
        """An index less a number, as what is fixed plus what moves with the slice. It is None if it lacks either."""
        if (found := _parted(index)) is None:
            return None
        first, second = self(found[:2], values)
        less += found[2]
        if less:  # It may wrap below zero, as `indices.within` does.
            first = super()._value(make(Op.WITHIN, (index,), (less, 0)), {index: first})
        self._known[first, second] = self._known.get((first, second)) or first + second
        return self._known[first, second]


@functools.lru_cache(1 << 8)
def _parted(index: Node) -> tuple[Node, Node, int] | None:
    """An index as a fixed one, plus one that moves with the slice, less a number."""
    parts, less = [], 0
    for atom, factor in indices.terms(index).items():
        is_shifted = atom.op is Op.WITHIN
        parts.append((atom.args[0] if is_shifted else atom, factor))
        less += atom.params[0] * factor if is_shifted else 0
    whole = indices.affine(parts, indices.min_value(index))
    moving = [(x, factor) for x, factor in indices.terms(whole).items() if depends_on(x, "k")]
    fixed = [x for x in indices.terms(whole).items() if x not in moving]
    return (indices.affine(fixed, indices.min_value(whole)), indices.affine(moving), less) if moving and fixed else None


def _is_short_division(node: Node) -> bool:
    """Whether each slice divides a number of few bits, by one that is no power of two."""
    if node.op is not Op.DIV_MOD or node.args[0].max_value >> _SHORT_BITS:
        return False
    return any(x.bit_count() > 1 for x in node.params[: 1 + indices.wraps(node)]) and depends_on(node, "k")


def bound(pairs: Sequence[tuple[Node, Scalar]]) -> Values:
    """The values of those that are variables. An axis of length 1 has none."""
    return {node: value for node, value in pairs if node.op is Op.VARIABLE}
