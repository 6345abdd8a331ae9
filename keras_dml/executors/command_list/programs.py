"""Makes kernels of fused programs. Those that differ only in their sizes share a pipeline."""

import collections
import functools
import struct
from collections.abc import Iterable
from typing import NamedTuple

from keras_dml import caches, weak
from keras_dml.d3d12 import pipelines
from keras_dml.d3d12.pipelines import Pipeline, ShaderKernel
from keras_dml.d3d12.queues import Queue
from keras_dml.executors import background
from keras_dml.executors.background import Stage, Task, Work
from keras_dml.executors.validation import crashes, verdicts
from keras_dml.kernels.codegen.loops import generate
from keras_dml.kernels.dxil import container
from keras_dml.kernels.dxil.builder import Shader
from keras_dml.kernels.ir.program import Program

SUSPECT = "fused list"  # What a later run avoids, if the driver's compiler ends the process.
_MAX_PIPELINES = 1024
_DIGEST = 32


class ShaderUse(NamedTuple):
    """Which shader a program has, and what it gives that at each dispatch."""

    digest: bytes
    constants: tuple[int, ...]


_made: weak.ValueDictionary[tuple[Queue, Program], ShaderKernel] = weak.ValueDictionary()
# They outlast their kernels, for the next shape or model. The most recently used are last.
_pipelines: collections.OrderedDict[tuple[Queue, bytes], Task[Pipeline]] = collections.OrderedDict()


@functools.lru_cache(1)
def _generated(program: Program) -> Shader:
    return generate(program)


@functools.lru_cache(1 << 12)
def shader_of(program: Program) -> ShaderUse:
    """It comes from the cache if it can. It is the same for every adapter."""
    key = verdicts.compiler_digest(), str(program)
    if (stored := caches.read("kernels", key)) is None:
        shader = _generated(program)
        caches.write(
            "kernels", key, stored := shader.digest() + struct.pack(f"<{len(shader.constants)}I", *shader.constants)
        )
    return ShaderUse(stored[:_DIGEST], struct.unpack_from(f"<{(len(stored) - _DIGEST) // 4}I", stored, _DIGEST))


def is_started(queue: Queue, digest: bytes) -> bool:
    return (queue, digest) in _pipelines


def start(queue: Queue, program: Program) -> Task[Pipeline]:
    """Have the driver compile a program's shader, unless it has done so."""
    digest, constants = shader_of(program)
    task = _pipelines.pop((queue, digest), None)
    if task is None or task.error:
        key = verdicts.compiler_digest(), digest
        if (code := caches.read("shaders", key)) is None:
            caches.write("shaders", key, code := _generated(program).finish())
            _generated.cache_clear()
        part = pipelines.signature_part(len(program.inputs) + len(program.outputs), len(constants))
        mark = crashes.marked(queue.device, SUSPECT, digest.hex(), queue.is_removed)
        task = Task(functools.partial(mark(Pipeline), queue, code, container.pack({b"RTS0": part})))
    _pipelines[queue, digest] = task
    if len(_pipelines) > _MAX_PIPELINES:
        _pipelines.popitem(last=False)
    return task


def compile(queue: Queue, programs: Iterable[Program]) -> Work[dict[Program, ShaderKernel]]:
    known = {program: _made.get((queue, program)) for program in programs}
    found = {program: kernel for program, kernel in known.items() if kernel}
    tasks: dict[Program, Task[Pipeline]] = {}

    def begin(program: Program) -> Work[None]:
        tasks[program] = start(queue, program)
        yield None

    def end(program: Program) -> Work[None]:
        pipeline = yield from background.result_of(tasks[program])
        kernel = ShaderKernel(queue, pipeline, program.strides, shader_of(program).constants, program.grid)
        found[program] = _made[queue, program] = kernel

    new = [program for program in known if program not in found]
    yield from background.counted(Stage.COMPILING, [*map(begin, new), *map(end, new)])
    return found
