"""Keeps the fused form of a long graph on disk. Making it takes seconds, and would in every run."""

import contextlib
import functools
import io
import pickle
from collections.abc import Callable, Hashable
from typing import Any

import torch

from keras_dml import caches, engines, torch_compat
from keras_dml.compiler.graph import Buffer, Graph
from keras_dml.compiler.passes import fusion
from keras_dml.compiler.passes.fusion import inlining
from keras_dml.kernels.ir import nodes
from keras_dml.torch_compat import OpOverload

_KIND = "plans"
_LONG = 4000  # In instructions.


def cached(graph: Graph, circumstances: Hashable, fuse: Callable[[Graph], Graph]) -> Graph:
    if len(graph.instructions) < _LONG:
        return fuse(graph)
    graph = fusion.one_buffer_for_each_allocation(graph)
    operands = (*graph.inputs, *(x for each in graph.instructions for x in (*each.reads, *each.writes)))
    known = [graph.device(), *{x.buffer: None for x in operands}]
    is_dry = engines.current().is_dry_run()  # Then a constant that was computed holds whatever was there.
    contents = [(x.size, is_dry or inlining.literals(x)) for x in known if isinstance(x, Buffer)]
    key = circumstances, str(graph), contents, graph.seldom_read
    if (stored := caches.read(_KIND, key)) is not None:
        return _Reader(stored, known).load()
    fused = fuse(graph)
    with contextlib.suppress(RecursionError):
        _Writer(file := io.BytesIO(), known).dump(fused)
        caches.write(_KIND, key, file.getvalue())
    return fused


def _operator(*names: str) -> Any:
    return functools.reduce(getattr, names, torch.ops)


class _Writer(pickle.Pickler):
    """What the graph had before is written as its place in a list."""

    def __init__(self, file: io.BytesIO, known: list[Any]) -> None:
        super().__init__(file)
        self._places = {x: at for at, x in enumerate(known)}
        self._device = type(known[0])

    def persistent_id(self, value: Any) -> int | None:
        return self._places.get(value) if type(value) in (Buffer, self._device) else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, OpOverload):
            return _operator, (value.namespace, value.overloadpacket.__name__, torch_compat.overload_name(value))
        if isinstance(value, nodes.Node):
            return nodes.make, (value.op, value.args, value.detail, value.is_float, value.high)
        return NotImplemented


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, known: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._known = known

    def persistent_load(self, place: int) -> Any:
        return self._known[place]
