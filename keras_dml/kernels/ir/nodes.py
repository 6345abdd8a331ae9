"""The expressions that kernels are made of. Equal ones are one object, so common parts are computed once."""

import itertools
from collections.abc import Container, Hashable, Iterable
from typing import Any

from keras_dml import weak


class Node:
    """A float32, or a 32-bit integer: bool and uint8 are held as that, and float16 as a float32 that is exactly one."""

    __slots__ = ("__weakref__", "args", "detail", "high", "is_float", "op", "serial")

    def __init__(self, op: str, args: tuple["Node", ...], detail: Any, is_float: bool, high: int) -> None:
        self.op, self.args, self.detail, self.is_float, self.serial = op, args, detail, is_float, next(_serials)
        self.high = high  # The most that an index can be.


_serials = itertools.count()
_made: weak.ValueDictionary[tuple, Node] = weak.ValueDictionary()


def make(op: str, args: tuple[Node, ...] = (), detail: Hashable = None, is_float: bool = False, high: int = -1) -> Node:
    key = op, args, detail, is_float
    if (node := _made.get(key)) is None:
        node = _made[key] = Node(op, args, detail, is_float, high)
    return node


def walk(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """Each node once, after its arguments. It does not go into those that are `known`."""
    ordered: dict[Node, None] = {}
    pending, path = iter(roots), []
    while True:
        for node in pending:
            if node not in ordered and node not in known:
                path.append((node, pending))
                pending = iter(node.args)
                break
        else:
            if not path:
                return list(ordered)
            node, pending = path.pop()
            ordered[node] = None
