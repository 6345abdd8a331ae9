"""Offers kernels of our own for matmuls and convolutions, with the loop after each as its epilogue."""

import bisect
import collections
from collections.abc import Callable
from typing import NamedTuple

from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.compiler.passes.fusion import binding, lowerings, matvec, split_k
from keras_dml.engines.base import Target
from keras_dml.kernels.ir import indices
from keras_dml.kernels.ir.expressions import substitute
from keras_dml.kernels.ir.program import TILE, FusionGroup, Matmul, Store
from keras_dml.operands import Buffer, Operand, Role
from keras_dml.primitives.lowering import load

_MAX_EPILOGUE = 40  # In nodes. They are repeated for each of a thread's results.


class Candidate(NamedTuple):
    """A tiled or a matrix-vector kernel that could take the place of a matmul and its epilogue."""

    matmul: Matmul
    splits: int  # Into how many parts k is cut.
    is_matvec: bool = False

    def instructions(self) -> list[Instruction]:
        first, *sums = split_k.split(self.matmul, self.splits) if self.splits > 1 else (self.matmul,)
        kernel = Instruction.of(matvec.as_loop(first)) if self.is_matvec else binding.matmul_kernel(first)
        return [kernel, *map(Instruction.of, sums)]


class MatmulSite(NamedTuple):
    """A matmul of a graph, for which there is a choice."""

    instructions: list[Instruction]  # DirectML's, and then any epilogue.
    candidates: list[Candidate]  # With ever larger tiles.

    @property
    def default(self) -> Candidate | None:
        """The choice where nothing is timed."""
        middle = self.candidates[len(self.candidates) // 2]
        return middle if middle.is_matvec or needs_shader(self.instructions[0]) else None


Choose = Callable[[MatmulSite], Candidate | None]  # None keeps DirectML's kernel.


def needs_shader(each: Instruction) -> bool:
    """Whether it is a matmul that DirectML cannot do, as one with quantized weights is."""
    return bool(each.primitive and each.primitive.matmul and each.primitive.kernel and not each.primitive.directml)


def own_kernels(graph: Graph) -> Graph:
    """The pass that gives kernels to the matmuls that DirectML cannot do, and leaves all else as it is."""

    def kernels(each: Instruction) -> list[Instruction]:
        if not (needs_shader(each) and (matmul := lowerings.as_matmul(each))):
            return [each]
        chosen = MatmulSite([each], _candidates(matmul, graph.target())).default
        assert chosen
        return binding.kernels(chosen.instructions(), graph.target())

    return graph._replace(instructions=[x for each in graph.instructions for x in kernels(each)])


def select(graph: Graph, choose: Choose) -> Graph:
    """Replace the matmuls for which a candidate is chosen."""
    uses = _Uses(graph)
    absorbed: set[Instruction] = set()
    kept = []
    for at, each in enumerate(graph.instructions):
        if matmul := lowerings.as_matmul(each):
            theirs = list(each.expansion or [each])
            if group := uses.epilogue(each.writes[0], at):
                matmul = _with_epilogue(matmul, group[1])
                theirs.append(group[0])
            if chosen := choose(MatmulSite(theirs, _candidates(matmul, graph.target()))):
                absorbed.update(theirs)
                kept += chosen.instructions()
                continue
        if each not in absorbed:
            kept.append(each)
    return graph._replace(instructions=kept)


def sites(graph: Graph) -> list[MatmulSite]:
    """What `select` will ask about, in its order."""
    found: list[MatmulSite] = []
    select(graph, found.append)
    return found


class _Uses:
    """Which instructions read and write each buffer."""

    def __init__(self, graph: Graph) -> None:
        self._instructions = graph.instructions
        self._leaving = {x.buffer for x in graph.outputs}
        self._reads: dict[Buffer, list[int]] = collections.defaultdict(list)
        self._writes: dict[Buffer, list[int]] = collections.defaultdict(list)
        for at, each in enumerate(graph.instructions):
            for side, times in ((each.reads, self._reads), (each.writes, self._writes)):
                for x in side:
                    times[x.buffer].append(at)

    def epilogue(self, x: Operand, at: int) -> tuple[Instruction, FusionGroup] | None:
        """The only reader of a result, if it takes each element once and could run as soon as that is made."""
        is_own = x.buffer.role is Role.TEMPORARY and x.buffer not in self._leaving and self._writes[x.buffer] == [at]
        if not is_own or not x.is_whole() or len(self._reads[x.buffer]) != 1:
            return None
        group = self._instructions[later := self._reads[x.buffer][0]].op
        if not isinstance(group, FusionGroup) or group.size != x.elements:
            return None
        is_light = not group.plans and len(group.nodes) <= _MAX_EPILOGUE
        is_in_order = group.reads[x.buffer] == [indices.variable("i", x.elements)]
        are_new = all(each.role is Role.TEMPORARY and self._writes[each][0] == later for each in group.writes)
        others = [self._writes[each] for each in group.reads if each is not x.buffer]
        are_ready = all(bisect.bisect(times, at) == bisect.bisect(times, later) for times in others)
        return (self._instructions[later], group) if is_light and is_in_order and are_new and are_ready else None


def _with_epilogue(matmul: Matmul, group: FusionGroup) -> Matmul:
    (result,) = matmul.stores
    i = indices.variable("i", group.size)
    changes = {load(result.buffer, i): result.value, i: result.address}
    stores = (Store(x.target, substitute(x.address, changes), substitute(x.value, changes)) for x in group.stores)
    return matmul._replace(stores=tuple(stores))


def _candidates(matmul: Matmul, target: Target) -> list[Candidate]:
    if matvec.suits(matmul):
        return [Candidate(matmul, matvec.parts(matmul, target), is_matvec=True)]

    def side(size: int, most: int) -> int:
        return min(most, max(TILE, 1 << (size - 1).bit_length()))

    tiles = dict.fromkeys((side(matmul.sizes.m, rows), side(matmul.sizes.n, columns)) for rows, columns in target.tiles)
    return [Candidate(tiled := matmul._replace(tile=tile), split_k.count(tiled, target)) for tile in tiles]
