"""Keeps the fused form of a long graph on disk. Making it takes seconds, and would in every run."""

import contextlib
import io
import pickle
from collections.abc import Callable, Sequence

import torch

from keras_dml import caches, engines
from keras_dml.compiler.graph import Graph
from keras_dml.compiler.passes.fusion import literals
from keras_dml.executors.background import Work
from keras_dml.executors.validation.conditions import tuning_key
from keras_dml.operands import Buffer

SlowPass = Callable[[Graph], Graph | Work[Graph]]  # One that takes long has pauses.
_KIND = "plans"
_LONG = 500  # In instructions.


def cached(
    graph: Graph, passes: Sequence[SlowPass], run: Callable[[Sequence[SlowPass], Graph], Work[Graph]]
) -> Work[Graph]:
    """What `run` makes of a graph with these passes, which must add no constants."""
    if len(graph.instructions) < _LONG:
        return (yield from run(passes, graph))
    operands = (*graph.inputs, *(x for each in graph.instructions for x in (*each.reads, *each.writes)))
    buffers = list({x.buffer: None for x in operands})
    is_dry = engines.current().is_dry_run()  # Then a constant that was computed holds whatever was there.
    contents = [(x.size, is_dry or literals.contents(x)) for x in buffers]
    key = tuning_key(graph.device()), [each.__name__ for each in passes], str(graph), contents, graph.seldom_read
    known: list[object] = [graph.device(), *buffers]
    if (stored := caches.read(_KIND, key)) is not None:
        return _PlanReader(stored, known).load()
    fused = yield from run(passes, graph)
    with contextlib.suppress(RecursionError):
        _PlanWriter(file := io.BytesIO(), known).dump(fused)
        caches.write(_KIND, key, file.getvalue())
    return fused


class _PlanWriter(pickle.Pickler):
    """Writes what the graph had before fusion as its place in a list."""

    def __init__(self, file: io.BytesIO, known: list[object]) -> None:
        super().__init__(file)
        self._places = {x: at for at, x in enumerate(known)}
        self._device: type[torch.device] = type(known[0])  # type: ignore[assignment]

    def persistent_id(self, value: object) -> int | None:
        return self._places.get(value) if type(value) in (Buffer, self._device) else None


class _PlanReader(pickle.Unpickler):
    """Reads such a plan, for the buffers of a new graph."""

    def __init__(self, data: bytes, known: list[object]) -> None:
        super().__init__(io.BytesIO(data))
        self._known = known

    def persistent_load(self, place: int) -> object:
        return self._known[place]
