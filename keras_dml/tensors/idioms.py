"""Fixed runs of primitives that make up for what Direct3D leaves to a driver. The fuser makes one step of each."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keras_dml.runtime.native import aten, primitive
from keras_dml.tensors import buffers, constants, layout

SMALL = 1 << 18  # Up to this many elements, an operator costs its dispatch and no more.
_ADD, _MUL, _DIV, _ABS, _ROUND = aten.add.out, aten.mul.out, aten.div.out, aten.abs.out, aten.round.out
_EQ, _GT, _WHERE, _CAST = aten.eq.Tensor_out, aten.gt.Tensor_out, aten.where.self, aten._copy_from.default
CLAMP = aten.clamp.out  # Its bounds stay Python numbers. Any other step's become float32 constants.
_RUN = {op: primitive(op) for op in (_ADD, _MUL, _DIV, _ABS, _ROUND, _EQ, _GT, _WHERE, _CAST, CLAMP)}


class Idiom(NamedTuple):
    """Each step is the name of its result, a primitive, and its operands. The last result is the idiom's."""

    name: str  # That of the fused kernels' formula.
    inputs: str  # A letter for each.
    steps: Sequence[tuple[Any, ...]]


def run(idiom: Idiom, operands: Sequence[Tensor]) -> Tensor:
    """The operands must suit a native kernel. A large result is written over the last one of its name."""
    named = {
        name: x if x.dim() else buffers.restride(x, (1,), (1,)) for name, x in zip(idiom.inputs, operands, strict=True)
    }
    device = operands[0].device
    for name, op, *given in idiom.steps:
        numbers = (
            x if op is CLAMP or isinstance(x, str) else constants.scalar(x, torch.float32, device) for x in given
        )
        args: list[Any] = [named[x] if isinstance(x, str) else x for x in numbers]
        if op is _WHERE:
            named[name] = _RUN[op](*args)
            continue
        shape = layout.broadcast_shapes([x.shape for x in args if isinstance(x, Tensor)])
        dtype = torch.bool if op in (_EQ, _GT) else torch.float32
        dtype = torch.float16 if op is _CAST and args[0].dtype is dtype else dtype
        out = named.get(name)
        if out is None or out.numel() <= SMALL or (out.shape, out.dtype) != (shape, dtype):
            out = buffers.empty(shape, dtype, device)
        _RUN[op](*args, out) if op is _CAST else _RUN[op](*args, out=out)
        named[name] = out
    return named[name]


def _whole_or_not(a: str, b: str) -> list[tuple[Any, ...]]:
    """A product with a reciprocal may just miss a whole number. That one gives the dividend back."""
    return [
        ("q", _DIV, a, b),
        ("n", _ROUND, "q"),
        ("p", _MUL, "n", b),
        ("is whole", _EQ, "p", a),
        ("q", _WHERE, "is whole", "n", "q"),
    ]


QUOTIENT = Idiom("quotient", "ab", _whole_or_not("a", "b"))
LARGE_DIVISOR = 2.0**126  # The reciprocal of a larger one is subnormal, and so may be zero.
ANY_QUOTIENT = Idiom(
    "any_quotient",
    "ab",
    [
        ("size", _ABS, "b"),
        ("is large", _GT, "size", LARGE_DIVISOR),
        ("scale", _WHERE, "is large", 0.25, 1.0),
        ("size", _MUL, "b", "scale"),
        ("top", _MUL, "a", "scale"),
        *_whole_or_not("top", "size"),
    ],
)

# Rounds to the nearest float16 in float32, so that it does not matter how the cast rounds.
TO_HALF = Idiom(
    "round_to_half",
    "x",
    [
        ("y", _ABS, "x"),
        ("m", _MUL, "y", -(2.0**13)),
        ("m", CLAMP, "m", -(2.0**30), -0.75),  # Its last bit is worth as much as the result's.
        ("y", _ADD, "y", "m"),
        ("m", _MUL, "m", -1.0),
        ("y", _ADD, "y", "m"),
        ("y", _MUL, "y", 2.0**112),  # From 65536 it is infinite.
        ("m", CLAMP, "x", -(2.0**-112), 2.0**-112),
        ("y", _MUL, "y", "m"),
        ("half", _CAST, "y"),
    ],
)

_UP = 2.0**128 / 65488  # The divisor lies between the two largest float16 values.
OVERFLOWING = Idiom(
    "overflowing",
    "x",
    [
        ("y", _CAST, "x"),
        ("y", _MUL, "y", _UP),
        ("y", _MUL, "y", (1 + 2**-20) / _UP),  # A little more, as the cast may truncate.
        ("half", _CAST, "y"),
    ],
)

# Their sum is 2 pi. The first three are so short that their products with up to 500,000 turns are exact.
TURN = (*(_parts := (25 / 4, 33 / 1024, 31 / 32768)), math.tau - sum(_parts))
ANGLE = Idiom(
    "angle",
    "x",
    [
        ("turns", _MUL, "x", 1 / math.tau),
        ("turns", _ROUND, "turns"),
        ("turns", _ADD, "turns", 0.0),  # So that a zero keeps its sign.
        *(
            step
            for part, rest in zip(TURN, "xyyy", strict=True)
            for step in (("part", _MUL, "turns", -part), ("y", _ADD, rest, "part"))
        ),
    ],
)

ALL = ANY_QUOTIENT, QUOTIENT, TO_HALF, OVERFLOWING, ANGLE  # One that ends in another comes before it.
