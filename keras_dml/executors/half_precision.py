"""The matmuls that compute in float16, and the check of their accuracy.

They are DirectML's with leave to do so, which a driver's fastest kernels may need, and our packed ones.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from keras_dml import engines
from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.compiler.passes.fusion import binding, lowerings, matmuls
from keras_dml.compiler.passes.fusion.matmuls import Candidate
from keras_dml.executors.background import Work
from keras_dml.executors.command_list import programs
from keras_dml.executors.command_list.executor import CommandList
from keras_dml.executors.validation import crashes, made_up, meta_commands, verdicts
from keras_dml.executors.validation.conditions import tuning_key
from keras_dml.executors.validation.reference import Reference
from keras_dml.executors.validation.verdicts import Way
from keras_dml.operands import Buffer, Role
from keras_dml.primitives import convolutions, linear
from keras_dml.primitives.base import Primitive
from keras_dml.primitives.directml import DirectMLCall

_SCALE = 1 / 8  # Millions of products of such numbers add up to a finite float16.
_TINY = 2.0**-9  # Their products are subnormal even once they are scaled, and a driver may flush those.
_HUGE = 32.0  # Some of their scaled sums overflow, and a driver may stop at 65504.
_packs_accurately: dict[str, bool] = {}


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


def unguarded(ours: Candidate) -> Candidate:
    """A kernel that never starts again in float32. It is timed on whatever is in memory, which may overflow."""
    packed = ours.matmul.packed
    return ours._replace(matmul=ours.matmul._replace(packed=packed and packed._replace(is_guarded=False)))


def is_accurate(instructions: Sequence[Instruction]) -> Work[bool]:
    """Whether DirectML's matmuls among these are accurate in half precision."""
    for each in _matmuls(instructions):
        if not (yield from _gives_the_cpus_results(each, lambda x: InHalf([x]).instructions(), meta_commands.SUSPECT)):
            return False
    return True


def packs_accurately(device: torch.device) -> Work[bool]:
    """Whether an adapter's arithmetic serves our packed kernels. They add alike at any size, so one stands for all."""

    def pack(each: Instruction) -> list[Instruction]:
        matmul = lowerings.as_matmul(each)
        assert matmul
        target = engines.current().target(device)
        return binding.kernels(matmuls.packed(matmul, target).instructions(), target)

    if (key := repr(tuning_key(device))) not in _packs_accurately:
        like = Buffer(Role.TEMPORARY, torch.float16, device, 1).flat
        probe = Instruction(linear.mm, (like.new((128, 256)), like.new((256, 64))), (like.new((128, 64)),))
        _packs_accurately[key] = yield from _gives_the_cpus_results(probe, pack, programs.SUSPECT, (_TINY, _HUGE))
    return _packs_accurately[key]


def _gives_the_cpus_results(
    each: Instruction, lower: Callable[[Instruction], list[Instruction]], suspect: str, scales: Sequence[float] = ()
) -> Work[bool]:
    """Whether a lowered matmul does so as nearly as float32's must. `scales` are further sizes of its numbers.

    Numbers of both signs show a wrong address. Positive ones show a long sum in float16, which soon stops growing.
    """
    assert each.primitive and each.primitive.kernel
    for is_signed, scale in [(False, _SCALE), (True, _SCALE), *((True, x) for x in scales)]:
        own = made_up.with_numbers(each, is_signed, scale)
        made = yield from CommandList.building(Graph([], lower(own), []))
        made.is_profiled = False
        if (reference := Reference.of(each.primitive.kernel, *made_up.arguments(own))) is None:
            return False
        with crashes.attempt(made.device, suspect, str(made.graph), each.name):
            made([])
        if reference.difference(made_up.tensor(own.writes[0]), is_strict=True) or not reference.is_telling:
            return False
    return True
