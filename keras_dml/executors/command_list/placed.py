"""A schedule with addresses: its recorded lists, and the binding of each call's tensors."""

import contextlib
import functools
from collections.abc import Sequence

from keras_dml import profiling
from keras_dml.compiler import evaluation
from keras_dml.compiler.graph import Instruction
from keras_dml.d3d12 import Region, com
from keras_dml.d3d12.commands import Commands, Dispatch
from keras_dml.executors.command_list import arena, schedule
from keras_dml.executors.command_list.schedule import BlockRange, Launch, Schedule
from keras_dml.operands import Operand


class PlacedSchedule:
    """A schedule whose blocks have their places in the arena."""

    def __init__(self, places: arena.Places, plan: Schedule, barrier_groups: list[list[Launch]]) -> None:
        self._queue = plan.queue
        self._launches = [launch for group in barrier_groups for launch in group]
        self._transfers = [
            (number, *launch.transfer) for number, launch in enumerate(self._launches) if launch.transfer
        ]
        self.parts = {part for part, _ in places.values()}
        self.left = {x: places[plan.blocks[x]][1] for x in plan.left}
        self.left_parts = {places[plan.blocks[x]][0] for x in plan.left}

        def region(use: BlockRange | None) -> Region | None:
            return use and (use.block.home or places[use.block][1]).part(use.offset, use.size)

        def dispatch(launch: Launch) -> Dispatch:
            inputs = [*map(region, launch.inputs)]
            outputs = [*map(region, launch.outputs)]
            if launch.transfer:  # It has one side, which stands in for the other until a call gives that.
                inputs = outputs = inputs or outputs
            return Dispatch(launch.kernel, inputs, outputs, region(launch.temporary))

        cut = schedule.submissions(barrier_groups, plan.pauses)
        self._submissions = [[[*map(dispatch, group)] for group in each] for each in cut]
        self._pauses = {count: functools.partial(_on_host, work) for count, work in plan.pauses.items()}
        self._turns = [Commands(self._queue, self._submissions)]
        self._timed: Commands | None = None
        self.runs = 0

    def _next(self) -> Commands:
        """The lists to submit. Two copies take turns, so that the next step is in the queue before this one ends."""
        self.runs += 1
        if self.runs == 2:
            with contextlib.suppress(com.ComError):
                self._turns.append(Commands(self._queue, self._submissions))
        self._turns.reverse()
        return self._turns[0]

    def timed(self) -> Commands:
        self._timed = self._timed or Commands(self._queue, self._submissions, timed=True)
        return self._timed

    def run(self, regions: Sequence[Region], is_timed: bool) -> None:
        commands = self.timed() if is_timed else self._next()
        rebound = []
        for number, tensor, inward in self._transfers:
            kernel, own, _, temporary = commands.dispatches[number]
            theirs = [regions[tensor].part(0, own[0].size)]  # type: ignore[union-attr]
            source, target = (theirs, own) if inward else (own, theirs)
            rebound.append((number, Dispatch(kernel, source, target, temporary)))
        commands.run(rebound, self._pauses)
        if is_timed:
            with contextlib.suppress(com.ComError):  # The step has run, so this call must not fail.
                timed = zip(self._launches, commands.seconds(), strict=True)
                profiling.add((x.label[0], _shapes(x.label[1]), x.bytes, seconds) for x, seconds in timed)


def _on_host(instructions: Sequence[Instruction]) -> None:
    for each in instructions:
        evaluation.evaluate(each, {})


def _shapes(operands: Sequence[Operand]) -> str:
    texts = [f"{str(x.buffer.dtype).removeprefix('torch.')}{list(x.shape)}" for x in operands]
    return ", ".join(texts if len(texts) <= 4 else [*texts[:2], "...", texts[-1]])
