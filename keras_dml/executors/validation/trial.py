"""Tries a list's kernels one by one, on made-up numbers, before the list is used. The CPU is the judge.

A driver compiles each shader once, whatever its sizes, so the smallest kernel stands for all that share one. It picks
its matmuls by their sizes, so each of those is tried. A pass is cached.
"""

from collections.abc import Hashable

from keras_dml import engines, layout
from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.executors import background
from keras_dml.executors.background import Stage, Work
from keras_dml.executors.command_list import programs
from keras_dml.executors.command_list.executor import CommandList
from keras_dml.executors.validation import audit, crashes, made_up, meta_commands, shader_trial, verdicts
from keras_dml.executors.validation.conditions import tuning_key
from keras_dml.executors.validation.reference import MATMULS, Reference
from keras_dml.executors.validation.shader_trial import Differs
from keras_dml.kernels.ir.program import FusedKernel
from keras_dml.primitives import movement
from keras_dml.tensors import memory

_MAX_BYTES = 16 << 20  # The CPU repeats all the work of an operator that is no matmul.


def run(graph: Graph) -> Work[None]:
    """Raise `Differs`, unless the kernels of a lowered graph are right."""
    driver = repr(tuning_key(graph.device()))
    largest_first = sorted(graph.instructions, key=_bytes, reverse=True)
    operators = {kind: each for each in largest_first if (kind := _kind(each))}
    shaders = {programs.shader_of(x.op.program).digest: x for x in largest_first if isinstance(x.op, FusedKernel)}
    works = [shader_trial.once((driver, kind), _try_operator(each)) for kind, each in operators.items()]
    yield from background.counted(Stage.CHECKING, [*works, *map(shader_trial.run, shaders.values())])


def _bytes(each: Instruction) -> int:
    if isinstance(each.op, FusedKernel):
        return sum(size for _, size in each.op.spans)
    return sum(x.bytes for x in each.buffers)


def _kind(each: Instruction) -> Hashable:
    """What tells one of DirectML's kernels from the others, as far as can be seen, or None if it is not tried."""
    op = each.primitive
    if not (op and op.kernel and op.directml) or op in (movement.copy, movement.scatter):  # It may write twice.
        return None
    if op.kernel in MATMULS:
        return op.name, verdicts.signature(op.kernel, each.args, {})[1:]
    layouts = [(x.dtype, len(x.shape), x.strides == layout.packed(x.shape)) for x in (*each.reads[:4], *each.writes)]
    return (op.name, *layouts) if _bytes(each) <= _MAX_BYTES else None


def _try_operator(each: Instruction) -> Work[None]:
    """Compare one of DirectML's operators with the CPU. At a difference, the audit judges the engine's kernel."""
    op = each.primitive and each.primitive.kernel
    assert op
    own = made_up.with_numbers(each)
    made = yield from CommandList.building(Graph([], [own], []))
    made.is_profiled = False
    if (reference := Reference.of(op, *made_up.arguments(own))) is None:
        return
    suspect = meta_commands.SUSPECT if op in MATMULS and meta_commands.are_allowed(made.device) else made.name
    with crashes.attempt(made.device, suspect, str(made.graph), op.name()):
        made([])
    if engines.current().is_dry_run() or reference.difference(result := made_up.tensor(own.writes[0])) is None:
        return
    known = verdicts.wrong_kernels(made.device)
    eager = audit.judged(op, *made_up.arguments(made_up.with_numbers(each)))
    found, expected = (memory.fetch(x).double().numpy() for x in (result, eager))
    tolerance = 30 * shader_trial.TOLERANCES.get(result.dtype, 0)
    if verdicts.wrong_kernels(made.device) is not known or not shader_trial.is_close(found, expected, tolerance):
        raise Differs(f"the list gave other numbers on this driver ({each.name})")
