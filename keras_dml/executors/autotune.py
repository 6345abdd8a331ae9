"""Chooses between DirectML's kernel and ours by timing both on the adapter. A driver may have far better ones."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from keras_dml import caches, engines
from keras_dml.compiler.graph import Graph, Instruction, Role
from keras_dml.compiler.passes.fusion.rivals import Rival
from keras_dml.executors.command_list.programs import Notice
from keras_dml.executors.validation import meta_commands, verdicts
from keras_dml.executors.validation.verdicts import Way

_KIND = "choices"
_MANY = 1 << 25  # Fewer multiplications are not worth a shader's compilation.
_MARGIN, _HOPELESS = 0.9, 2.5  # As shares of DirectML's time.
_SETBACK = 1.2  # A tile that is less than this much slower than the last may only fill the GPU unevenly.
_LONGEST = 0.1  # In seconds. Ours may be many times slower, and Windows resets a GPU that is busy for two.


class Timed(Protocol):
    def seconds(self) -> float: ...


def circumstances(device: torch.device) -> tuple:
    """What a timing or a trial holds for."""
    return verdicts.device_key(device), verdicts.wrong_kernels(device), meta_commands.are_allowed(device)


class Stopwatch:
    """A `rivals.Judge`. Its choices are cached, so that a later run adds up in the same order."""

    def __init__(self, device: torch.device, prepare: Callable[[Graph], Timed]) -> None:
        self._prepare, self.circumstances = prepare, (circumstances(device), engines.current().is_dry_run())
        self._notice = Notice("timing its kernels against the driver's")

    def __call__(self, theirs: Sequence[Instruction], multiplications: int, rivals: Sequence[Rival]) -> Rival | None:
        if verdicts.way_for(theirs[0]) is Way.OURS:
            return rivals[0]
        if multiplications < _MANY:
            return None
        graph = _apart(theirs)
        key = self.circumstances, str(graph)
        if (choice := caches.read(_KIND, key)) is None:
            try:
                caches.write(_KIND, key, choice := bytes([self._fastest(graph, rivals)]))
            except torch.OutOfMemoryError:
                return None
            self._notice.give_if_due()
        return [None, *rivals][choice[0]]

    def _fastest(self, graph: Graph, rivals: Sequence[Rival]) -> int:
        """A larger tile is tried unless the last was a clear loss. With kernels skipped, all are only compiled."""
        reference = self._prepare(graph)  # While it lives, the others use its memory.
        if reference.seconds() > _LONGEST:
            return 0
        choice, best, last = 0, _MARGIN, math.inf
        for number, rival in enumerate(rivals, 1):
            share = self._prepare(_apart(rival.instructions())).seconds() / max(reference.seconds(), 1e-9)
            if engines.current().is_dry_run():
                continue
            if share > min(last * _SETBACK, _HOPELESS):
                break
            choice, best, last = (number, share, share) if share < best else (choice, best, share)
        return choice


def _apart(instructions: Sequence[Instruction]) -> Graph:
    """On buffers of their own, which hold whatever was there."""
    buffers = {x: None for each in instructions for x in each.buffers}
    names = {x: dataclasses.replace(x, role=Role.TEMPORARY, tensor=None) for x in buffers}
    return Graph([], [each.renamed(names) for each in instructions], [])
