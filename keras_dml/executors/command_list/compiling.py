"""Makes the kernels of a graph: DirectML's operators and our shaders, several at once."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.d3d12 import Refused, com
from keras_dml.d3d12.commands import Kernel
from keras_dml.d3d12.descriptions import Operator
from keras_dml.d3d12.queues import Queue
from keras_dml.executors import background
from keras_dml.executors.background import Task, Work
from keras_dml.executors.command_list import programs
from keras_dml.executors.validation import meta_commands, verdicts
from keras_dml.executors.validation.verdicts import Way
from keras_dml.kernels.ir.program import FusedKernel, Program
from keras_dml.operands import Buffer
from keras_dml.primitives import directml, movement
from keras_dml.primitives.directml import DirectMLCall
from keras_dml.runtime import queues


def _translate(each: Instruction, is_generic: bool) -> DirectMLCall:
    """DirectML's operator for an instruction, without a kernel that the driver is known to get wrong."""
    assert each.primitive and each.primitive.directml
    call = each.primitive.directml(*each.args, *each.writes)
    way = verdicts.way_for(each)
    if way not in (Way.DRIVER, Way.GENERIC):
        raise Refused(f"the driver gets one of its operators wrong ({each.name})")
    return call._replace(operator=call.operator._replace(is_generic=is_generic or way is Way.GENERIC))


class Compiled(NamedTuple):
    """All the kernels of a graph."""

    calls: Mapping[Instruction, DirectMLCall]
    operators: Mapping[Operator, Kernel]
    programs: Mapping[Program, Kernel]
    is_generic: bool

    def call(self, each: Instruction) -> DirectMLCall:
        """DirectML's operator for one of the graph's instructions, or for the same on other buffers."""
        return self.calls.get(each) or _translate(each, self.is_generic)


def copier(buffer: Buffer) -> Operator:
    """The operator that copies an input in, or an output out."""
    return directml.copier(buffer.bytes, rebindable=True)


def _batches(operators: Sequence[Operator], calls: Iterable[DirectMLCall]) -> list[list[Operator]]:
    """Operators by their kind and window. Those that share a shader would each compile it, if they came at once."""
    windows = {x.operator: x.inputs[1].shape[2:] for x in calls if x.multiplications and x.inputs[1:] and x.inputs[1]}
    found = collections.defaultdict(list)
    for each in operators:
        found[each.kind, windows.get(each)].append(each)
    return list(found.values())


def _call_each(functions: Sequence[Callable[[], com.Object]]) -> list[com.Object]:
    return [each() for each in functions]


def compile(graph: Graph, queue: Queue, is_generic: bool = False) -> Work[Compiled]:
    """Make a graph's kernels, several at once."""
    is_generic |= not meta_commands.are_allowed(queue.device)
    work = [x for x in graph.instructions if x.op is not movement.empty and not x.is_on_host]
    calls = {x: _translate(x, is_generic) for x in work if not isinstance(x.op, FusedKernel)}
    used = graph.last_uses()
    edges = [x.buffer for x in (*graph.inputs, *graph.usual_outputs)]
    compiler = queues.compiler_of(queue)
    wanted = [*(x.operator for x in calls.values()), *(copier(x) for x in edges if x in used)]
    known = {each: compiler.known(each) for each in wanted}
    tasks = {}
    for alike in _batches([each for each, kernel in known.items() if kernel is None], calls.values()):
        steps = [*map(compiler.compiling, alike)]
        tasks[Task(functools.partial(_call_each, steps), is_urgent=True)] = alike  # A step may be waiting for it.
        yield None
    fused = yield from programs.compile(queue, [x.op.program for x in work if isinstance(x.op, FusedKernel)])
    for task in tasks:
        yield from background.result_of(task)
    pairs = (zip(alike, task.result(), strict=True) for task, alike in tasks.items())
    new = compiler.adopt(dict(itertools.chain(*pairs)))
    return Compiled(calls, {each: kernel or new[each] for each, kernel in known.items()}, fused, is_generic)
