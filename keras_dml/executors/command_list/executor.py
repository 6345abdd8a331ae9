"""The command lists' executor: it fits a graph into the arena, and runs it on each call's tensors."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from keras_dml import engines, profiling
from keras_dml.compiler import evaluation
from keras_dml.compiler.graph import Graph
from keras_dml.d3d12 import Refused, Region
from keras_dml.engines.base import LOCK
from keras_dml.executors import background, fitting
from keras_dml.executors.background import Work
from keras_dml.executors.command_list import arena, compiling, packing, schedule
from keras_dml.executors.command_list.lazy_outputs import LazyOutputs
from keras_dml.executors.command_list.placed import PlacedSchedule
from keras_dml.executors.command_list.schedule import Schedule
from keras_dml.executors.fitting import Attempt
from keras_dml.runtime import errors, native, queues, recovery
from keras_dml.tensors import buffers

# A list that is evicted after one run leaves more room the next time: other work between the steps needs it.
_SQUEEZE = 0.9
_LEAST_SHARE = 0.6


class Aliased(Refused):
    """A call has an input that changes through another name. A list works on copies, and so cannot serve it."""


class CommandList:
    """An executor that submits recorded lists. If a call raises, nothing has run, unless another worker is at fault."""

    name = "command list"
    is_profiled = True  # Not if it runs only once, as in a trial.
    is_fused = False
    costs = 0, 0  # These two are known once it has run.
    extra = 0.0
    _placed: PlacedSchedule | None = None

    def __init__(self, graph: Graph, compiled: compiling.Compiled | None = None) -> None:
        self.graph = graph
        self.device = graph.device()
        with LOCK, native.raw_mode():
            self._queue = queues.of(self.device)
            self._compiled = compiled or background.finish(compiling.compile(graph, self._queue))
            self._arena = arena.of(self._queue)
            self._arena.tenants.add(self)
            homes = {x: engines.current().region(x.tensor)[:2] for x in graph.last_uses() if x.tensor is not None}
        written = {x.buffer for each in graph.instructions if not each.is_on_host for x in each.writes}
        self._state = set(homes.values())
        self._written = {home for x, home in homes.items() if x in written}
        self._changed_inputs = [at for at, x in enumerate(graph.inputs) if x.buffer in written]
        self._peak = fitting.peak(graph)
        self._share = 1.0  # Of the room.
        self._last: tuple[Attempt, Schedule] | None = None

    @classmethod
    def building(cls, graph: Graph, is_generic: bool = False) -> Work["CommandList"]:
        """Make one without waiting for the driver's compiler."""
        return cls(graph, (yield from compiling.compile(graph, queues.of(graph.device()), is_generic)))

    @property
    def schedule(self) -> Schedule:
        """Its kernels as they last ran, with those that are repeated to save memory."""
        return self._last[1] if self._last else Schedule(self.graph, self._queue, self._compiled)

    def evict(self) -> None:
        if self._placed and self._placed.runs == 1 and self.extra:
            self._share = max(self._share * _SQUEEZE, _LEAST_SHARE)
        self._placed = None

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if recovery.lost:
            recovery.refuse_if_lost([self.device], "a recorded step", inputs)
        with LOCK, native.raw_mode():
            for tracer in list(native.lazy):  # Another thread's step may have yet to write what this one reads.
                tracer.run_pending()
            regions = self.find(inputs)
            made = {x: buffers.empty((x.size,), x.dtype, x.device) for x in schedule.copied_outputs(self.graph)}
            regions += map(engines.current().region, made.values())
            placed = self._place()
            left = LazyOutputs(self._queue, placed.left, placed.left_parts)
            outputs = [
                evaluation.view(x, made[x.buffer], is_new=True) if x.buffer in made else left.tensor(x)
                for x in self.graph.outputs
            ]
            self._arena.results.add(left)
            placed.run(regions, self.is_profiled and profiling.is_on())
            return outputs

    def _place(self) -> PlacedSchedule:
        placed = self._placed = self._placed or self._fitted()
        self._arena.clear(placed.parts)
        return placed

    def _fitted(self) -> PlacedSchedule:
        """The graph with places in the arena, and with as little recomputation as those allow."""
        failure = None
        for attempt in self._attempts():
            is_known = self._last and self._last[0].graph is attempt.graph
            plan = self.schedule if is_known else Schedule(attempt.graph, self._queue, self._compiled)
            groups = plan.barrier_groups()
            lives = plan.lives(groups)
            try:
                places = self._arena.place(lives, attempt.allowed)
            except torch.OutOfMemoryError as error:  # There are enough bytes, but not in such pieces.
                failure = error.with_traceback(None)
                self._arena.release()
                continue
            if places is not None:
                self._last = attempt, plan
                self.extra = attempt.extra
                self.costs = len(plan.launches), packing.peak([packing.Lifetime(x.size, *lives[x]) for x in lives])
                return PlacedSchedule(places, plan, groups)
        try:
            raise failure or errors.does_not_fit(self.device)
        finally:
            del failure  # It would make a cycle with this frame.

    def _attempts(self) -> Iterator[Attempt]:
        if self._peak <= arena.PRIVATE:
            yield Attempt(self.graph, math.inf)
            return
        room = fitting.room_for(self.graph, self._peak)
        allowed = self._share * fitting.comfortable(self.graph, room.bytes)
        if self._last and (not self.extra or _SQUEEZE * allowed < self._last[0].allowed):
            yield self._last[0]._replace(allowed=allowed)
        yield from fitting.attempts(self.graph, self._peak, room, self._share, self.is_fused, copies_inputs=True)

    def seconds(self) -> float:
        """What the kernels take, at best, for a graph with no inputs or outputs."""
        with LOCK, native.raw_mode():
            commands = self._place().timed()
            times = []
            for _ in range(3):
                commands.run()
                times.append(sum(commands.seconds()))
            return min(times)

    def find(self, inputs: Sequence[Tensor]) -> list[Region]:
        """Where the inputs are, unless they are `Aliased`."""
        regions = list(map(engines.current().region, inputs))
        homes = [region[:2] for region in regions]
        if not self._written.isdisjoint(homes) or any(
            homes[at] in self._state or homes.count(homes[at]) > 1 for at in self._changed_inputs
        ):
            raise Aliased("an input shares its memory with a tensor that the step changes")
        return regions
