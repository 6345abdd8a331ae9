"""The expression nodes that kernels are made of. Equal ones are one object, so common parts are computed once."""

import enum
import itertools
from collections.abc import Container, Iterable
from typing import NamedTuple, cast

from keras_dml import weak
from keras_dml.operands import Buffer

Source = Buffer | int  # What is loaded or stored: a buffer while kernels are being formed, and then a view's number.


class Op(str, enum.Enum):
    """What a node computes. A comment gives its `params`."""

    # Indices.
    VARIABLE = "variable"  # Its size.
    AFFINE = "affine"  # The constant, and each argument's factor.
    DIV_MOD = "div_mod"  # The divisor and the modulus.
    WITHIN = "within"  # A start and a size.
    FLIPPED = "flipped"  # A size.
    POSITION = "position"  # A size.
    # Values that are no formula of their arguments.
    INSIDE = "inside"  # A start and a size.
    LITERAL = "literal"  # An integer, or a float's bits.
    LOAD = "load"
    ACCUMULATOR = "accumulator"  # Which of a thread's neighbouring columns of a matmul it is for.
    COMPONENT = "component"  # Which word of a vector it is. Only the code generator makes this and the next.
    VECTOR = "vector"
    REDUCE_ADD = "reduce_add"  # A `ReductionPlan`.
    REDUCE_MUL = "reduce_mul"
    REDUCE_MAXIMUM = "reduce_maximum"
    # The sum of the terms' squared deviations from their mean. Its arguments are neighbouring terms.
    REDUCE_SQUARES = "reduce_squares"
    # Scalar operations, each with a line in `codegen.formulas`.
    ADD = "add"
    SUB = "sub"
    MUL = "mul"
    PRODUCT = "product"  # A term of a dot product, which need not be rounded before it is added.
    MULTIPLY_ADD = "multiply_add"
    DIV = "div"
    REMAINDER = "remainder"
    NEG = "neg"
    ABS = "abs"
    SGN = "sgn"
    MAXIMUM = "maximum"
    MINIMUM = "minimum"
    ROUND = "round"
    FLOOR = "floor"
    CEIL = "ceil"
    SQRT = "sqrt"
    EXP = "exp"
    LOG = "log"
    SIN = "sin"
    COS = "cos"
    TANH = "tanh"
    SIGMOID = "sigmoid"
    ERF = "erf"
    GELU = "gelu"
    EQ = "eq"
    GT = "gt"
    GE = "ge"
    LT = "lt"
    LE = "le"
    ISNAN = "isnan"
    ISINF = "isinf"
    SIGNBIT = "signbit"
    WHERE = "where"
    LOGICAL_AND = "logical_and"
    LOGICAL_OR = "logical_or"
    LOGICAL_XOR = "logical_xor"
    LOGICAL_NOT = "logical_not"
    BITWISE_AND = "bitwise_and"
    BITWISE_OR = "bitwise_or"
    BITWISE_NOT = "bitwise_not"
    TO_FLOAT = "to_float"
    TO_INTEGER = "to_integer"
    ROUND_TO_HALF = "round_to_half"
    OVERFLOWING = "overflowing"
    QUOTIENT = "quotient"
    ANY_QUOTIENT = "any_quotient"
    ANGLE = "angle"
    BYTE_OF = "byte_of"
    SIGNED_BYTE_OF = "signed_byte_of"
    NIBBLE_OF = "nibble_of"
    SIGNED_NIBBLE_OF = "signed_nibble_of"
    HALF_OF = "half_of"
    HALVES_TO_WORD = "halves_to_word"


# The operation with which each kind of reduction combines its terms.
REDUCTIONS = {Op.REDUCE_ADD: Op.ADD, Op.REDUCE_MUL: Op.MUL, Op.REDUCE_MAXIMUM: Op.MAXIMUM}
REDUCTIONS[Op.REDUCE_SQUARES] = Op.REDUCE_SQUARES  # No scalar operation does that.


class ReductionPlan(NamedTuple):
    """How threads share the terms of one reduction."""

    extent: int
    lanes: int = 1
    adjacent: bool = False  # Whether its lanes are neighbours in their group, as its terms are in memory.
    is_streaming: bool = False  # Whether its few threads mostly wait for memory, and so take many terms at a time.


class Node:
    """A float32, or a 32-bit integer: bool and bytes are held as that, and float16 as a float32 that is exactly one."""

    __slots__ = ("__weakref__", "args", "is_float", "max_value", "op", "params", "serial", "source", "variables")

    def __init__(
        self,
        op: Op,
        args: tuple["Node", ...],
        params: tuple[int, ...],
        source: Source | str | None,
        is_float: bool,
        max_value: int,
    ) -> None:
        self.op = op
        self.args = args
        self.params = params
        self.source = source  # A load's, or a variable's name.
        self.is_float = is_float
        self.max_value = max_value  # An index's. It is -1 for any other node.
        self.serial = next(_serials)
        self.variables: frozenset[object] = frozenset([source]) if op is Op.VARIABLE else _NONE  # Their names.
        for x in args:
            self.variables = x.variables if x.variables >= self.variables else x.variables | self.variables

    @property
    def buffer(self) -> Buffer:
        """What a load reads, before its kernel has views."""
        return cast(Buffer, self.source)

    @property
    def view(self) -> int:
        """What a load reads, once its kernel has views."""
        return cast(int, self.source)

    @property
    def plan(self) -> ReductionPlan:
        return cast(ReductionPlan, self.params)

    def __reduce__(self) -> tuple:
        return make, (self.op, self.args, self.params, self.source, self.is_float, self.max_value)


_NONE: frozenset[object] = frozenset()
_serials = itertools.count()
_made: weak.ValueDictionary[tuple, Node] = weak.ValueDictionary()


def make(
    op: Op,
    args: tuple[Node, ...] = (),
    params: tuple[int, ...] = (),
    source: Source | str | None = None,
    is_float: bool = False,
    max_value: int = -1,
) -> Node:
    """The one node with these contents."""
    key = op, args, params, source, is_float
    if (node := _made.get(key)) is None:
        node = _made[key] = Node(op, args, params, source, is_float, max_value)
    return node


def walk(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """Each node once, after its arguments. It does not go into those that are `known`."""
    ordered: dict[Node, None] = {}
    pending = iter(roots)
    path = []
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


def depends_on(node: Node, name: str) -> bool:
    """Whether an expression has the variable of this name."""
    return name in node.variables


def loads(nodes: Iterable[Node]) -> list[Node]:
    return [x for x in nodes if x.op is Op.LOAD]


def reductions(nodes: Iterable[Node]) -> list[Node]:
    return [x for x in nodes if x.op in REDUCTIONS]


def scalars(reduction: Node) -> int:
    """How many numbers its running total has. Each takes 1 KiB of shared memory."""
    return 3 if reduction.op is Op.REDUCE_SQUARES else 1
