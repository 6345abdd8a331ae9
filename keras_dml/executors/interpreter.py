"""Runs a graph from Python, by the engine's eager kernels. It serves until a list is ready, and as the last resort."""

from collections.abc import Sequence

from torch import Tensor

from keras_dml import torch_compat
from keras_dml.compiler import evaluation
from keras_dml.compiler.graph import Graph
from keras_dml.engines.base import LOCK, Runner
from keras_dml.executors import fitting
from keras_dml.operands import Role
from keras_dml.runtime import native


class Interpreter:
    """An executor that makes one call for each instruction, and frees each temporary after its last use."""

    name = "python"
    extra = 0.0

    def __init__(self, graph: Graph, execute: Runner | None = None) -> None:
        """`execute` runs each kernel, in place of `native.execute`."""
        self.graph = graph
        self._execute = execute
        last = graph.last_uses()
        self._dying = [
            [x for x in each.buffers if last[x] == at and x.role is Role.TEMPORARY]
            for at, each in enumerate(graph.instructions)
        ]
        self.costs = len(graph.instructions), fitting.peak(graph)

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        values = {x.buffer: tensor for x, tensor in zip(self.graph.inputs, inputs, strict=True)}
        with LOCK, native.raw_mode(), torch_compat.no_autocast():
            for each, dying in zip(self.graph.instructions, self._dying, strict=True):
                evaluation.evaluate(each, values, self._execute)
                for buffer in dying:
                    del values[buffer]
            return [evaluation.view(x, values[x.buffer], is_new=True) for x in self.graph.outputs]
