"""Makes the nodes that are values, and rewrites expressions. Only what is exact for every float is simplified."""

import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence

from keras_dml.kernels.ir import indices
from keras_dml.kernels.ir.nodes import REDUCTIONS, Node, Op, ReductionPlan, Source, make, walk

_TO_INTEGER = {Op.EQ, Op.GT, Op.GE, Op.LT, Op.LE, Op.ISNAN, Op.ISINF, Op.SIGNBIT, Op.TO_INTEGER, Op.HALVES_TO_WORD}
IN_HALF = {Op.ROUND_TO_HALF, Op.OVERFLOWING}  # float16 can hold their results.
_TO_FLOAT = {Op.TO_FLOAT, Op.HALF_OF}
_REDUCING = {combine: op for op, combine in REDUCTIONS.items()}


def literal(value: float | int) -> Node:
    """A constant. A float is held as its bits, which tell -0.0 from 0.0 and equal themselves for NaN."""
    if isinstance(value, float):
        return make(Op.LITERAL, (), struct.unpack("<I", struct.pack("<f", value)), is_float=True)
    return make(Op.LITERAL, (), (int(value),))


def value_of(x: Node) -> float | None:
    """A literal's number, or None for any other node."""
    if x.op is not Op.LITERAL:
        return None
    return struct.unpack("<f", struct.pack("<I", *x.params))[0] if x.is_float else x.params[0]


def load(source: Source, index: Node, is_float: bool) -> Node:
    return make(Op.LOAD, (index,), (), source, is_float)


def apply(op: Op, *args: Node) -> Node:
    """A scalar operation on these arguments."""
    if op is Op.WHERE and (chosen := value_of(args[0])) is not None:
        return args[1] if chosen else args[2]
    if op is Op.ADD and args[1].op is Op.PRODUCT:
        return apply(Op.MULTIPLY_ADD, *args[1].args, args[0])
    if op in IN_HALF and args[0].op in IN_HALF:  # Our own rounding overflows to infinity already.
        return args[0]
    if op is Op.MUL and 1 in map(value_of, args):
        return args[value_of(args[0]) == 1]
    return make(op, args, is_float=op in _TO_FLOAT or (args[-1].is_float and op not in _TO_INTEGER))


def inside(x: Node, start: int, size: int) -> Node:
    """The condition that an index is where `indices.within` holds."""
    never = x.max_value < start or indices.min_value(x) >= start + size
    always = start <= indices.min_value(x) <= x.max_value < start + size
    return literal(always) if never or always else make(Op.INSIDE, (x,), (start, size))


def only_if(conditions: Iterable[Node], value: Node, otherwise: Node) -> Node:
    for condition in conditions:
        value = apply(Op.WHERE, condition, value, otherwise)
    return value


def position(x: Node, size: int) -> Node:
    """An integer as an index. As in DirectML, a negative one counts from the end, and the rest are clamped."""
    if (known := value_of(x)) is not None:
        return indices.number(min(max(int(known) + size * (known < 0), 0), size - 1))
    return make(Op.POSITION, (x,), (size,), max_value=size - 1) if size > 1 else indices.number(0)


def reduce(combine: Op, term: Node, plan: ReductionPlan) -> Node:
    """The sum, the product or the maximum of a term over the variable j."""
    return make(_REDUCING[combine], (term,), plan, is_float=term.is_float)


def neutral(combine: Op, is_float: bool) -> Node:
    """The term that leaves a reduction as it is."""
    if combine is Op.MAXIMUM:
        return literal(-math.inf if is_float else -1 << 31)
    return literal((float if is_float else int)(combine is Op.MUL))


def rewrite(roots: Sequence[Node], change: Callable[[Node, tuple[Node, ...]], Node | None]) -> list[Node]:
    """Rebuild expressions. `change` is given each old node with its new arguments, and may give a replacement."""
    new: dict[Node, Node] = {}
    for node in walk(roots):
        args = tuple(map(new.__getitem__, node.args))
        new[node] = change(node, args) or (node if args == node.args else _with_args(node, args))
    return [new[root] for root in roots]


def substitute(root: Node, replacements: Mapping[Node, Node]) -> Node:
    changes = {old: new for old, new in replacements.items() if old is not new and old.op is not Op.AFFINE}
    if not any(old.variables <= root.variables for old in changes):
        return root
    return rewrite([root], lambda node, _: changes.get(node))[0]


def _with_args(node: Node, args: tuple[Node, ...]) -> Node:
    if node.op is Op.AFFINE:
        return indices.affine(zip(args, node.params[1:], strict=True), node.params[0])
    if node.op in _OF_ONE_INDEX:
        return _OF_ONE_INDEX[node.op](args[0], *node.params)
    if node.op in (Op.LOAD, Op.COMPONENT) or node.op in REDUCTIONS:
        return make(node.op, args, node.params, node.source, node.is_float)
    return apply(node.op, *args)


_OF_ONE_INDEX: dict[Op, Callable[..., Node]] = {
    Op.DIV_MOD: indices.div_mod,
    Op.WITHIN: indices.within,
    Op.FLIPPED: indices.flipped,
    Op.INSIDE: inside,
    Op.POSITION: position,
}
