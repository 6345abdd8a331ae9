"""DirectML's float16 matmuls with leave to compute in half precision, which a driver's fastest kernels may need."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.executors.background import Work
from keras_dml.executors.command_list.executor import CommandList
from keras_dml.executors.validation import crashes, made_up, meta_commands, verdicts
from keras_dml.executors.validation.reference import Reference
from keras_dml.executors.validation.verdicts import Way
from keras_dml.primitives import convolutions, linear
from keras_dml.primitives.base import Primitive
from keras_dml.primitives.directml import DirectMLCall

_SCALE = 1 / 8  # Millions of products of such numbers add up to a finite float16.


def _twin(primitive: Primitive) -> Primitive:
    """A primitive's operator with that leave. Only a list can run it."""

    def in_directml(*given: Any) -> DirectMLCall:
        assert primitive.directml
        call = primitive.directml(*given)
        return call._replace(operator=call.operator._replace(allows_half=True))

    return Primitive(f"{primitive.name}_in_half", directml=in_directml, has_meta_command=True)


_TWINS: dict[object, Primitive] = {x: _twin(x) for x in (linear.mm, convolutions.convolution)}


class InHalf(NamedTuple):
    """The choice of DirectML's instructions, with its matmuls in half precision."""

    given: Sequence[Instruction]

    def instructions(self) -> list[Instruction]:
        return [dataclasses.replace(x, op=_TWINS[x.op]) if x in _matmuls(self.given) else x for x in self.given]


def _matmuls(instructions: Sequence[Instruction]) -> list[Instruction]:
    return [x for x in instructions if x.primitive in _TWINS and x.writes[0].dtype is torch.float16]


def suits(instructions: Sequence[Instruction]) -> bool:
    """Whether they have a float16 matmul, and none that the driver is known to get wrong."""
    found = _matmuls(instructions)
    return bool(found) and all(verdicts.way_for(x) is Way.DRIVER for x in found)


def is_accurate(instructions: Sequence[Instruction]) -> Work[bool]:
    """Whether their matmuls give the CPU's results in half precision, as nearly as float32's must.

    Numbers of both signs show a wrong address. Positive ones show a sum in float16, which soon stops growing.
    """
    for each in _matmuls(instructions):
        assert each.primitive and each.primitive.kernel
        for is_signed in (False, True):
            own = made_up.with_numbers(each, is_signed, _SCALE)
            made = yield from CommandList.building(Graph([], InHalf([own]).instructions(), []))
            made.is_profiled = False
            if (reference := Reference.of(each.primitive.kernel, *made_up.arguments(own))) is None:
                return False
            with crashes.attempt(made.device, meta_commands.SUSPECT, str(made.graph), each.name):
                made([])
            if reference.difference(made_up.tensor(own.writes[0]), is_strict=True) or not reference.is_telling:
                return False
    return True
