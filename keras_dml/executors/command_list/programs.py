"""Each fused program as a pipeline, which is shared by all that use it and freed with the last."""

import sys
import time
from collections.abc import Iterable

from keras_dml import caches, weak
from keras_dml.d3d12 import pipelines
from keras_dml.d3d12.pipelines import Pipeline
from keras_dml.d3d12.queues import Queue
from keras_dml.executors.validation import verdicts
from keras_dml.kernels.codegen.loops import generate
from keras_dml.kernels.dxil import container
from keras_dml.kernels.ir.program import Program

_PATIENCE = 5.0  # In seconds.
_made: weak.ValueDictionary[tuple[Queue, Program], Pipeline] = weak.ValueDictionary()


class Notice:
    """Says once, if it takes long, what the user is waiting for."""

    def __init__(self, doing: str) -> None:
        self._doing = doing
        self._due = time.monotonic() + _PATIENCE

    def give_if_due(self) -> None:
        if time.monotonic() > self._due and sys.stderr:
            print(f"\nkeras-dml is {self._doing}. The next run is faster.", file=sys.stderr)
            self._due = float("inf")


def compile(queue: Queue, programs: Iterable[Program]) -> dict[Program, Pipeline]:
    wanted = dict.fromkeys(programs)
    found = {}
    notice = Notice(f"compiling {len(wanted)} kernels")
    for program in wanted:
        found[program] = _made[queue, program] = _made.get((queue, program)) or _pipeline(queue, program)
        if len(wanted) > 1:
            notice.give_if_due()
    return found


def _shader(program: Program) -> bytes:
    """A program's DXIL, from the cache if it can be. It is the same for every adapter."""
    key = verdicts.compiler_digest(), str(program)
    if (code := caches.read("shaders", key)) is None:
        caches.write("shaders", key, code := generate(program))
    return code


def _pipeline(queue: Queue, program: Program) -> Pipeline:
    sizes = [4] * len(program.inputs) + [x.itemsize for x in program.outputs]
    signature = container.pack({b"RTS0": pipelines.signature_part(len(sizes))})
    return Pipeline(queue, _shader(program), signature, sizes, program.grid)
