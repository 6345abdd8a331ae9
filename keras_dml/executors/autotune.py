"""Chooses between DirectML's matmul and ours by timing both on the adapter. A driver may have far better kernels."""

import math
from collections.abc import Sequence

import torch

from keras_dml import caches, engines
from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.compiler.passes.fusion import binding, matmuls
from keras_dml.compiler.passes.fusion.matmuls import Candidate, MatmulSite
from keras_dml.executors.command_list.executor import CommandList
from keras_dml.executors.command_list.programs import Notice
from keras_dml.executors.validation import meta_commands, verdicts
from keras_dml.executors.validation.verdicts import Way
from keras_dml.kernels.ir.program import FusionGroup

_KIND = "choices"
_MANY = 1 << 25  # Fewer multiplications are not worth a shader's compilation.
# As shares of DirectML's time.
_MARGIN = 0.9
_HOPELESS = 2.5
_SETBACK = 1.2  # A tile that is less than this much slower than the last may only fill the GPU unevenly.
_LONGEST = 0.1  # In seconds. Ours may be many times slower, and Windows resets a GPU that is busy for two.


def autotune(graph: Graph) -> Graph:
    """The pass that gives each large matmul its fastest kernel."""
    return matmuls.select(graph, Autotuner(graph.device()).choose)


def tuning_key(device: torch.device) -> tuple:
    """What a timing or a trial holds for."""
    engine = engines.current()
    faults = verdicts.wrong_kernels(device), meta_commands.are_allowed(device)
    return verdicts.device_key(device), *faults, engine.target(device), engine.is_dry_run()


class Autotuner:
    """Times an adapter's matmuls. Its choices are cached, so that a later run adds up in the same order."""

    def __init__(self, device: torch.device) -> None:
        self._key = tuning_key(device)
        self._target = engines.current().target(device)
        self._notice = Notice("timing its kernels against the driver's")

    def choose(self, site: MatmulSite) -> Candidate | None:
        if verdicts.way_for(site.instructions[0]) is Way.OURS:
            return site.candidates[0]
        if site.candidates[0].matmul.sizes.multiplications < _MANY:
            return None
        theirs = self._standalone(site.instructions)
        key = self._key, str(theirs)
        if (choice := caches.read(_KIND, key)) is None:
            try:
                caches.write(_KIND, key, choice := bytes([self._fastest(theirs, site.candidates)]))
            except torch.OutOfMemoryError:
                return None
            self._notice.give_if_due()
        return [None, *site.candidates][choice[0]]

    def _fastest(self, theirs: Graph, candidates: Sequence[Candidate]) -> int:
        """A candidate's number from 1, or 0 for DirectML. A larger tile is tried unless the last was a clear loss."""
        reference = CommandList(theirs)  # While it lives, the others use its memory.
        if reference.seconds() > _LONGEST:
            return 0
        choice = 0
        best = _MARGIN
        last = math.inf
        for number, candidate in enumerate(candidates, 1):
            ours = CommandList(self._standalone(candidate.instructions()))
            share = ours.seconds() / max(reference.seconds(), 1e-9)
            del ours
            if engines.current().is_dry_run():  # Then all are only compiled.
                continue
            if share > min(last * _SETBACK, _HOPELESS):
                break
            if share < best:
                choice = number
                best = share
            last = share
        return choice

    def _standalone(self, instructions: Sequence[Instruction]) -> Graph:
        """Instructions as kernels on buffers of their own, which hold whatever was there."""
        kernels = [
            binding.loop_kernel([each.op], self._target) if isinstance(each.op, FusionGroup) else each
            for each in instructions
        ]
        names = {x: x.temporary() for each in kernels for x in each.buffers}
        return Graph([], [each.renamed(names) for each in kernels], [])
