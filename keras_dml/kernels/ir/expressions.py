"""Makes the nodes that are values, and rewrites expressions. Only what is exact for every float is simplified."""

import math
import struct
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from keras_dml.kernels.ir import indices
from keras_dml.kernels.ir.nodes import Node, make, walk

_TO_INTEGER = {"eq", "gt", "ge", "lt", "le", "isnan", "isinf", "to_integer", "halves_to_word"}
_TO_FLOAT = {"to_float", "half_of"}


class Team(NamedTuple):
    """How threads share the terms of one reduction."""

    extent: int
    lanes: int = 1
    adjacent: bool = False  # Whether its lanes are neighbours in their group, as its terms are in memory.


def literal(value: float | int) -> Node:
    """A float is held as its bits, which tell -0.0 from 0.0 and equal themselves for NaN."""
    is_float = isinstance(value, float)
    return make("literal", (), struct.pack("<f", value) if is_float else int(value), is_float)


def value_of(x: Node) -> Any:
    """A literal's number, or None."""
    if x.op != "literal":
        return None
    return struct.unpack("<f", x.detail)[0] if x.is_float else x.detail


def load(source: Hashable, index: Node, is_float: bool) -> Node:
    return make("load", (index,), source, is_float)


def apply(op: str, *args: Node) -> Node:
    """One of `formulas`."""
    if op == "where" and (chosen := value_of(args[0])) is not None:
        return args[1] if chosen else args[2]
    if op == "mul" and 1 in map(value_of, args):
        return args[value_of(args[0]) == 1]
    return make(op, args, None, op in _TO_FLOAT or (args[-1].is_float and op not in _TO_INTEGER))


def inside(x: Node, start: int, size: int) -> Node:
    """Whether an index is where `indices.within` holds."""
    never, always = x.high < start or indices.low(x) >= start + size, start <= indices.low(x) <= x.high < start + size
    return literal(always) if never or always else make("inside", (x,), (start, size))


def only_if(conditions: Iterable[Node], value: Node, otherwise: Node) -> Node:
    for condition in conditions:
        value = apply("where", condition, value, otherwise)
    return value


def position(x: Node, size: int) -> Node:
    """An integer as an index. As in DirectML, a negative one counts from the end, and the rest are clamped."""
    if (known := value_of(x)) is not None:
        return indices.number(min(max(known + size * (known < 0), 0), size - 1))
    return make("position", (x,), size, high=size - 1) if size > 1 else indices.number(0)


def reduce(op: str, term: Node, team: Team) -> Node:
    """The sum ("add"), the product ("mul") or the "maximum" over the variable j."""
    return make("reduce", (term,), (op, team), term.is_float)


def neutral(op: str, is_float: bool) -> Node:
    if op == "maximum":
        return literal(-math.inf if is_float else -1 << 31)
    return literal((float if is_float else int)(op == "mul"))


def rewrite(roots: Sequence[Node], change: Callable[[Node, tuple[Node, ...]], Node | None]) -> list[Node]:
    """`change` is given each node as it was, with its new arguments, and may give one to take its place."""
    new: dict[Node, Node] = {}
    for node in walk(roots):
        args = tuple(map(new.__getitem__, node.args))
        new[node] = change(node, args) or (node if args == node.args else _remade(node, args))
    return [new[root] for root in roots]


def substitute(root: Node, replacements: Mapping[Node, Node]) -> Node:
    changes = {old: new for old, new in replacements.items() if old is not new and old.op != "sum"}
    return rewrite([root], lambda node, _: changes.get(node))[0] if changes else root


def _remade(node: Node, args: tuple[Node, ...]) -> Node:
    if node.op == "sum":
        return indices.total(zip(args, node.detail[1:], strict=True), node.detail[0])
    if node.op in _OF_INDICES:
        return _OF_INDICES[node.op](args[0], *node.detail)
    if node.op == "position":
        return position(args[0], node.detail)
    return apply(node.op, *args) if node.detail is None else make(node.op, args, node.detail, node.is_float)


_OF_INDICES: dict[str, Callable[..., Node]] = {
    "digit": indices.digit,
    "within": indices.within,
    "flipped": indices.flipped,
    "inside": inside,
}
