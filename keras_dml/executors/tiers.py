"""The tiers: each way of running a graph, as its passes and its executor.

To see a graph after each pass, turn this module's logger to DEBUG, or print what `Tier.stages` gives.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from keras_dml.compiler.executable import Executable
from keras_dml.compiler.graph import Graph
from keras_dml.compiler.passes import (
    SIMPLIFY,
    Pass,
    absorb_producers,
    batch_kernels,
    decompose,
    expand,
    expand_unfusable,
    fuse,
    inline_prologues,
    merge_aliases,
    own_kernels,
    update_in_place,
)
from keras_dml.compiler.passes.fusion import matmuls
from keras_dml.compiler.verifier import verify
from keras_dml.engines.base import LOCK
from keras_dml.executors import background, plan_cache
from keras_dml.executors.autotune import autotune
from keras_dml.executors.background import Work
from keras_dml.executors.command_list.executor import CommandList
from keras_dml.executors.interpreter import Interpreter
from keras_dml.executors.plan_cache import SlowPass
from keras_dml.kernels.ir import indices
from keras_dml.runtime import native

_log = logging.getLogger(__name__)


class Tier(NamedTuple):
    """One way of running a graph."""

    name: str
    passes: tuple[Pass, ...]
    executor: Callable[[Graph], Executable]
    # The last passes. They are slow, so their result is cached. Their shaders round otherwise than eager work.
    fusion: tuple[SlowPass, ...] = ()

    def stages(self, graph: Graph) -> Iterator[tuple[str, Graph]]:
        """The name of each pass, with the graph that it gives."""
        for rewrite in (*self.passes, *self.fusion):
            yield rewrite.__name__, (graph := _now(_run([rewrite], graph)))

    def lowering(self, graph: Graph) -> Work[Graph]:
        """Make the graph that the executor takes, with a pause after each pass."""
        _log.debug("%s, as recorded:\n%s", self.name, graph)
        graph = yield from _run(self.passes, graph)
        return verify((yield from plan_cache.cached(graph, self.fusion, _run)) if self.fusion else graph)

    def lower(self, graph: Graph) -> Graph:
        return _now(self.lowering(graph))

    def build(self, graph: Graph) -> Executable:
        """The graph, lowered and ready to be called."""
        made = self.executor(self.lower(graph))
        made.name = self.name
        return made

    def choosing(self, choose: matmuls.Choose) -> "Tier":
        """The same tier, with this choice of matmul kernels in place of autotuning."""

        def select_matmuls(graph: Graph) -> Graph:
            return matmuls.select(graph, choose)

        return self._replace(fusion=tuple(select_matmuls if each is autotune else each for each in self.fusion))


FUSED_LIST = Tier(
    "fused list",
    (expand_unfusable, *SIMPLIFY, merge_aliases, update_in_place),
    CommandList,
    fusion=(decompose, fuse, autotune, expand, inline_prologues, absorb_producers, batch_kernels),
)
COMMAND_LIST = Tier("command list", (expand, *SIMPLIFY, own_kernels), CommandList)
PYTHON = Tier("python", (expand, *SIMPLIFY), Interpreter)
TIERS = FUSED_LIST, COMMAND_LIST, PYTHON  # The fastest first.


def _now(work: Work[Graph]) -> Graph:
    with LOCK, native.raw_mode():
        return background.finish(work)


def _run(passes: Sequence[SlowPass], graph: Graph) -> Work[Graph]:
    for rewrite in passes:
        try:
            graph = result if isinstance(result := rewrite(graph), Graph) else (yield from result)
        finally:
            indices.forget()
        _log.debug("after %s:\n%s", rewrite.__name__, graph)
        yield None
    return graph
